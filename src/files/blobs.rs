//! `read_blob`: one row for each file, with its bytes.
//!
//! The scan applies filters itself. Those on names and sizes then spare files from being read, and
//! no `FilterExec` above gathers thousands of files into one batch. For the same reason it has as
//! many partitions as the session wants, so that no `RepartitionExec` is added.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, Int64Array, LargeBinaryBuilder, RecordBatch, StringArray,
    TimestampMicrosecondArray, new_null_array,
};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use bytes::Bytes;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DFSchema, project_schema};
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::batch_filter;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use object_store::{ObjectStore, ObjectStoreExt};

use super::paths::{DataFile, Object, Source};
use crate::forward::forward_async;
use crate::scan::can_push_down;
use crate::table::blob_field;

const CONTENT: &str = "content";
/// A larger file is a batch of its own.
const BATCH_BYTES: u64 = 8 << 20;
const CONCURRENT_READS: usize = 16;

pub(super) struct BlobTable {
    source: Source,
    schema: SchemaRef,
}

impl BlobTable {
    pub(super) fn new(source: Source) -> Self {
        let instant = DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()));
        let schema = Arc::new(Schema::new(vec![
            Field::new("filename", DataType::Utf8, true),
            blob_field(CONTENT),
            Field::new("size", DataType::Int64, true),
            Field::new("last_modified", instant, true),
        ]));
        Self { source, schema }
    }

    async fn plan_scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let columns = DFSchema::try_from(Arc::clone(&self.schema))?;
        let plan = |filters: Vec<Expr>| {
            let filter = conjunction(filters).map(unnormalize_col);
            (filter.map(|filter| session.create_physical_expr(filter, &columns))).transpose()
        };
        let uses_content = |filter: &Expr| filter.column_refs().iter().any(|c| c.name == CONTENT);
        let (on_content, on_listing) = filters.iter().cloned().partition(uses_content);
        let filter = plan(on_content)?;

        let mut files = self.source.list_any().await?;
        if let Some(filter) = plan(on_listing)? {
            let listing = rows(&self.schema, &files, None)?;
            let passes = filter.evaluate(&listing)?.into_array(files.len())?;
            let mut passes = passes.as_boolean_opt().into_iter().flatten();
            files.retain(|_| passes.next() == Some(Some(true)));
        }
        if let (Some(limit), None) = (limit, &filter) {
            files.truncate(limit);
        }
        let output = project_schema(&self.schema, projection)?;
        let scan = Arc::new(Scan {
            reads_content: filter.is_some() || output.index_of(CONTENT).is_ok(),
            schema: Arc::clone(&self.schema),
            store: Arc::clone(&self.source.store.objects),
            files,
            filter,
        });

        let batches = scan.batches(session.config().batch_size());
        let count = match batches.len() {
            0 | 1 => 1,
            _ => session.config().target_partitions().max(1),
        };
        let partitions = (0..count).map(|at| {
            let share = batches.len() * at / count..batches.len() * (at + 1) / count;
            let (scan, batches) = (Arc::clone(&scan), batches[share].to_vec());
            Arc::new(Share { scan, batches }) as Arc<dyn PartitionStream>
        });
        let (schema, partitions) = (Arc::clone(&self.schema), partitions.collect());
        let scan = StreamingTableExec::try_new(schema, partitions, projection, None, false, limit);
        Ok(Arc::new(scan?))
    }
}

impl TableProvider for BlobTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let answers = filters.iter().map(|filter| match can_push_down(filter) {
            true => TableProviderFilterPushDown::Exact,
            false => TableProviderFilterPushDown::Unsupported,
        });
        Ok(answers.collect())
    }

    forward_async!(BlobTable::plan_scan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}

impl fmt::Debug for BlobTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BlobTable({})", self.source)
    }
}

/// The rows of `files`. Without `content`, that column is NULL.
fn rows(schema: &SchemaRef, files: &[DataFile], content: Option<ArrayRef>) -> Result<RecordBatch> {
    let names = StringArray::from_iter_values(files.iter().map(|file| &file.name));
    let sizes = Int64Array::from_iter_values(files.iter().map(|file| size(file).cast_signed()));
    let times = files.iter().map(|file| match &file.object {
        Object::Local { modified, .. } => chrono::DateTime::from(*modified),
        Object::Remote(meta) => meta.last_modified,
    });
    let times = TimestampMicrosecondArray::from_iter_values(times.map(|at| at.timestamp_micros()));
    let columns: Vec<ArrayRef> = vec![
        Arc::new(names),
        content.unwrap_or_else(|| new_null_array(&DataType::LargeBinary, files.len())),
        Arc::new(sizes),
        Arc::new(times.with_timezone("UTC")),
    ];
    Ok(RecordBatch::try_new(Arc::clone(schema), columns)?)
}

fn size(file: &DataFile) -> u64 {
    match &file.object {
        Object::Local { size, .. } => *size,
        Object::Remote(meta) => meta.size,
    }
}

struct Scan {
    schema: SchemaRef,
    store: Arc<dyn ObjectStore>,
    files: Vec<DataFile>,
    reads_content: bool,
    filter: Option<Arc<dyn PhysicalExpr>>,
}

impl Scan {
    /// The files of each batch.
    fn batches(&self, max_rows: usize) -> Vec<Range<usize>> {
        let (mut batches, mut bytes) = (Vec::<Range<usize>>::new(), 0_u64);
        for (at, file) in self.files.iter().enumerate() {
            let size = if self.reads_content { size(file) } else { 0 };
            bytes = bytes.saturating_add(size);
            match batches.last_mut() {
                Some(last) if last.len() < max_rows && bytes <= BATCH_BYTES => last.end += 1,
                _ => {
                    batches.push(at..at + 1);
                    bytes = size;
                }
            }
        }
        batches
    }

    async fn batch(
        self: Arc<Self>,
        files: Range<usize>,
        memory: MemoryReservation,
    ) -> Result<RecordBatch> {
        let files = &self.files[files];
        let (Some(first), true) = (files.first(), self.reads_content) else {
            return rows(&self.schema, files, None);
        };
        let bytes = usize::try_from(files.iter().map(size).sum::<u64>()).unwrap_or(usize::MAX);
        // Each file is read, and then copied into the batch.
        let reserved = memory.try_grow(bytes.saturating_mul(2));
        reserved.map_err(|error| error.context(format!("reading {}", first.name)))?;
        let reads: Vec<_> = files.iter().map(|file| self.read(file).boxed()).collect();
        let reads = stream::iter(reads).buffered(CONCURRENT_READS);
        let contents: Vec<Bytes> = reads.try_collect().await?;
        let mut content = LargeBinaryBuilder::with_capacity(files.len(), bytes);
        content.extend(contents.into_iter().map(Some));
        let batch = rows(&self.schema, files, Some(Arc::new(content.finish())))?;
        match &self.filter {
            Some(filter) => batch_filter(&batch, filter),
            None => Ok(batch),
        }
    }

    async fn read(&self, file: &DataFile) -> Result<Bytes> {
        let bytes = match &file.object {
            Object::Local { path, .. } => {
                let read = tokio::fs::read(path).await;
                read.map_err(|error| file.error(error))?.into()
            }
            Object::Remote(meta) => {
                let read = async { self.store.get(&meta.location).await?.bytes().await };
                read.await.map_err(|error| file.error(error))?
            }
        };
        match bytes.len() as u64 == size(file) {
            true => Ok(bytes),
            false => Err(file.error("it changed while the statement ran")),
        }
    }
}

/// One partition's batches.
struct Share {
    scan: Arc<Scan>,
    batches: Vec<Range<usize>>,
}

impl PartitionStream for Share {
    fn schema(&self) -> &SchemaRef {
        &self.scan.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let memory = MemoryConsumer::new("read_blob").register(context.memory_pool());
        let scan = Arc::clone(&self.scan);
        let batches = stream::iter(self.batches.clone())
            .then(move |files| Arc::clone(&scan).batch(files, memory.new_empty()));
        let schema = Arc::clone(&self.scan.schema);
        Box::pin(RecordBatchStreamAdapter::new(schema, batches))
    }
}

impl fmt::Debug for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} batches of files", self.batches.len())
    }
}
