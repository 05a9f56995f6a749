//! A table whose rows come from blocking readers, one for each file.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::streaming::PartitionStream;

/// Reads the next batch, or `None` at the end.
pub(super) type NextBatch = Box<dyn FnMut() -> Result<Option<RecordBatch>>>;

/// A file that can be read as batches of a known schema.
pub(super) trait BatchSource: Send + Sync + 'static {
    fn start(&self, schema: SchemaRef, batch_size: usize) -> Result<NextBatch>;
}

pub(super) fn table(
    schema: SchemaRef,
    files: Vec<impl BatchSource>,
) -> Result<Arc<dyn TableProvider>> {
    super::check_width(&schema)?;
    let rows = Arc::new(Rows {
        schema: Arc::clone(&schema),
        files: Arc::new(files),
    });
    Ok(Arc::new(StreamingTable::try_new(schema, vec![rows])?))
}

struct Rows<S> {
    schema: SchemaRef,
    files: Arc<Vec<S>>,
}

impl<S: BatchSource> PartitionStream for Rows<S> {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (schema, files) = (Arc::clone(&self.schema), Arc::clone(&self.files));
        let batch_size = context.session_config().batch_size();
        let mut stream = RecordBatchReceiverStreamBuilder::new(Arc::clone(&schema), 2);
        let sender = stream.tx();
        stream.spawn_blocking(move || {
            for file in files.iter() {
                let mut next_batch = file.start(Arc::clone(&schema), batch_size)?;
                while let Some(batch) = next_batch()? {
                    if sender.blocking_send(Ok(batch)).is_err() {
                        return Ok(());
                    }
                }
            }
            Ok(())
        });
        stream.build()
    }
}

impl<S> fmt::Debug for Rows<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows of {} text files", self.files.len())
    }
}
