//! Reads rows of either version in the columns of the newer one.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::stream::{
    RecordBatchReceiverStreamBuilder, RecordBatchStreamAdapter,
};
use futures::StreamExt;
use roaring::RoaringTreemap;

use super::columns::in_type_of;
use crate::scan::ScanSource;

/// Turns the columns that were read, and their length, into the columns of a result.
pub(super) type Convert = Arc<dyn Fn(Vec<ArrayRef>, usize) -> Result<Vec<ArrayRef>> + Send + Sync>;

pub(super) struct VersionReader {
    pub(super) source: ScanSource,
    /// Each column, with its position in `source`. One that has none is NULL.
    pub(super) columns: Vec<(FieldRef, Option<usize>)>,
}

/// What to read, and what to make of it.
pub(super) struct Read<'a> {
    pub(super) rows: &'a RoaringTreemap,
    pub(super) columns: &'a [usize],
    pub(super) filters: &'a [Expr],
    pub(super) convert: Convert,
    /// Of what `convert` gives.
    pub(super) schema: &'a SchemaRef,
}

impl VersionReader {
    /// One stream for each partition of the scan.
    pub(super) async fn read(
        &self,
        state: &SessionState,
        context: &Arc<TaskContext>,
        read: Read<'_>,
    ) -> Result<Vec<SendableRecordBatchStream>> {
        if read.rows.is_empty() {
            return Ok(Vec::new());
        }
        let wanted = read.columns.iter().map(|at| self.columns[*at].clone());
        let wanted: Arc<[_]> = wanted.collect();
        let mut stored: Vec<usize> = wanted.iter().filter_map(|(_, at)| *at).collect();
        stored.sort_unstable();
        stored.dedup();
        let scan = (self.source).plan_addresses(state, &stored, read.filters, read.rows);
        let scan = Box::pin(scan).await?;

        let (convert, schema) = (read.convert, Arc::clone(read.schema));
        let convert = move |batch: Result<RecordBatch>| -> Result<RecordBatch> {
            let batch = batch?;
            let rows = batch.num_rows();
            let columns = wanted.iter().map(|(field, at)| match at {
                Some(at) => in_type_of(
                    field,
                    batch.column(stored.partition_point(|other| other < at)),
                ),
                None => Ok(new_null_array(field.data_type(), rows)),
            });
            let columns = convert(columns.collect::<Result<_>>()?, rows)?;
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            let converted =
                RecordBatch::try_new_with_options(Arc::clone(&schema), columns, &options);
            Ok(converted?)
        };
        let mut streams: Vec<SendableRecordBatchStream> = Vec::new();
        for partition in 0..scan.output_partitioning().partition_count() {
            let rows = scan.execute(partition, Arc::clone(context))?;
            let rows = rows.map(convert.clone());
            let schema = Arc::clone(read.schema);
            streams.push(Box::pin(RecordBatchStreamAdapter::new(schema, rows)));
        }
        Ok(streams)
    }
}

/// Runs `streams` in parallel, and gives their batches as they come.
pub(super) fn merge(
    schema: &SchemaRef,
    streams: Vec<SendableRecordBatchStream>,
) -> SendableRecordBatchStream {
    let mut merged = RecordBatchReceiverStreamBuilder::new(Arc::clone(schema), 2);
    for mut stream in streams {
        let sender = merged.tx();
        merged.spawn(async move {
            while let Some(batch) = stream.next().await {
                if sender.send(Ok(batch?)).await.is_err() {
                    break;
                }
            }
            Ok(())
        });
    }
    merged.build()
}
