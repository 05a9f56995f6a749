//! Adapters for the streams and tasks of a write.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::runtime::JoinSet;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::future::BoxFuture;
use futures::{Stream, StreamExt, TryStreamExt};

use super::convert::Converter;
use crate::transaction::Target;

/// `input` in the table's stored types.
pub(crate) fn converted(
    target: &Target,
    input: SendableRecordBatchStream,
) -> Result<SendableRecordBatchStream> {
    Ok(convert_with(
        Converter::for_target(target, &input.schema())?,
        input,
    ))
}

/// Like [`converted`], but leaves string views for a partitioned write to convert after it has grouped
/// the rows, so that their text is copied only once.
pub(crate) fn for_staging(
    target: &Target,
    input: SendableRecordBatchStream,
) -> Result<SendableRecordBatchStream> {
    let (schema, layout) = (input.schema(), &target.layout);
    let keeps_views = |column| {
        layout.is_partitioned()
            && layout.order.is_empty()
            && layout.terms().all(|(key, _)| key != column)
    };
    let converter = Converter::for_target(target, &schema)?.keeping_views(&schema, keeps_views);
    Ok(convert_with(converter, input))
}

fn convert_with(
    converter: Converter,
    input: SendableRecordBatchStream,
) -> SendableRecordBatchStream {
    let schema = Arc::clone(converter.schema());
    let batches = input.map(move |batch| {
        let batches = converter.convert(&batch?)?;
        Ok::<_, DataFusionError>(futures::stream::iter(batches.into_iter().map(Ok)))
    });
    cooperative(schema, batches.try_flatten())
}

/// Lets other tasks run between batches, so that a write from memory can be cancelled.
pub(crate) fn cooperative(
    schema: SchemaRef,
    batches: impl Stream<Item = Result<RecordBatch>> + Send + 'static,
) -> SendableRecordBatchStream {
    let batches = Box::pin(RecordBatchStreamAdapter::new(schema, batches));
    make_cooperative(batches)
}

/// Runs each future on a task of its own, and gives their results in order. The first error, or
/// being dropped, stops the rest.
pub(crate) fn run_all<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    futures: impl Iterator<Item = F>,
) -> BoxFuture<'static, Result<Vec<T>>> {
    let mut tasks = JoinSet::new();
    for (position, future) in futures.enumerate() {
        tasks.spawn(async move { future.await.map(|result| (position, result)) });
    }
    Box::pin(async move {
        let mut results = Vec::with_capacity(tasks.len());
        while let Some(result) = tasks.join_next().await {
            results.push(result.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))??);
        }
        results.sort_by_key(|(position, _)| *position);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    })
}
