//! Searches a vector index with Lance's own plan nodes, but without its scanner, whose planning and
//! sorting are a fifth of a quick search.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::execute_stream;
use lance::io::exec::{ANNIvfPartitionExec, ANNIvfSubIndexExec, PreFilterSource};
use lance_index::vector::Query;
use lance_table::format::{Fragment, IndexMetadata};

use super::rank::Ranker;
use crate::error::At;

/// The row ids and distances of the nearest rows in each partition that is probed. `None` if the
/// index alone cannot answer, as when it lacks some rows or holds values that were replaced.
pub(super) fn probe(
    ranker: &Ranker<'_>,
    segments: &[IndexMetadata],
    query: Query,
) -> Result<Option<SendableRecordBatchStream>> {
    let dataset = &ranker.reader.dataset;
    let coverage = segments.iter().map(|it| it.fragment_bitmap.as_ref());
    let Some(coverage) = coverage.collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    let is_indexed = |fragment: &Fragment| {
        fragment.overlays.is_empty() && coverage.iter().any(|ids| ids.contains(fragment.id as u32))
    };
    let column = dataset.schema().field(&query.column);
    let has_one_vector =
        column.is_some_and(|column| matches!(column.data_type(), DataType::FixedSizeList(..)));
    if !has_one_vector || !dataset.fragments().iter().all(is_indexed) {
        return Ok(None);
    }
    let ids = segments.iter().map(|segment| segment.uuid).collect();
    let partitions = ANNIvfPartitionExec::try_new(Arc::clone(dataset), ids, query.clone());
    let rows = ANNIvfSubIndexExec::try_new(
        Arc::new(partitions.at(dataset.uri())?),
        Arc::clone(dataset),
        segments.to_vec(),
        query,
        PreFilterSource::None,
    );
    let rows = rows.at(dataset.uri())?;
    let rows = rows.with_external_mask(ranker.mask().map(Arc::new));
    execute_stream(Arc::new(rows), Arc::clone(&ranker.reader.task)).map(Some)
}
