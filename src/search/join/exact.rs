//! Compares a batch of queries with every vector, in one pass over the column.
//!
//! The queries are divided among tasks. Each task takes the vectors a block at a time, and runs all
//! its queries on a block while that is in the processor's cache.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{FutureExt, TryStreamExt};
use roaring::RoaringBitmap;

use super::batch::{BatchRanker, VectorQueries, in_parallel};
use super::top_k::TopK;
use crate::search::nearest::MAX_ROWS_PER_READ;
use crate::search::rank::Ranking;
use crate::search::read::addresses_of;

/// Half of a small second-level cache.
const BLOCK_BYTES: usize = 128 << 10;

/// The queries of one task, each by its number.
type Share = Vec<(usize, TopK)>;

/// The `k` nearest rows of each query, nearest first. With `fragments`, only among their rows.
pub(super) async fn nearest(
    ranker: &BatchRanker,
    queries: &Arc<VectorQueries>,
    fragments: Option<&RoaringBitmap>,
) -> Result<Vec<Ranking>> {
    let (reader, search, count) = (&ranker.reader, &ranker.search, queries.vectors.len());
    let share = count.div_ceil(ranker.tasks()).max(1);
    let mut shares: Vec<Share> = Vec::new();
    for first in (0..count).step_by(share) {
        let own = first..count.min(first + share);
        shares.push(own.map(|at| (at, TopK::new(search.k, search))).collect());
    }

    let columns = vec![queries.column.clone()];
    match &ranker.candidates {
        None => {
            let batches = reader.scan_fragments(columns, fragments).await?;
            shares = compare(batches, queries, shares).await?;
        }
        Some(candidates) => {
            let mut row_ids = candidates.iter();
            loop {
                let some: Vec<u64> = row_ids.by_ref().take(MAX_ROWS_PER_READ).collect();
                if some.is_empty() {
                    break;
                }
                let mut addresses = reader.addresses(some).await?;
                if let Some(fragments) = fragments {
                    addresses.retain(|address| fragments.contains((address >> 32) as u32));
                }
                let batches = reader.scan(columns.clone(), addresses).await?;
                shares = compare(batches, queries, shares).await?;
            }
        }
    }
    let found = shares.into_iter().flatten();
    Ok(found.map(|(_, nearest)| nearest.finish()).collect())
}

async fn compare(
    mut batches: SendableRecordBatchStream,
    queries: &Arc<VectorQueries>,
    mut shares: Vec<Share>,
) -> Result<Vec<Share>> {
    while let Some(rows) = batches.try_next().await? {
        let (tasks, mut work) = (shares.len(), Vec::new());
        for share in shares {
            work.push(compare_share(rows.clone(), Arc::clone(queries), share).boxed());
        }
        shares = in_parallel(work, tasks).try_collect().await?;
    }
    Ok(shares)
}

async fn compare_share(
    rows: RecordBatch,
    queries: Arc<VectorQueries>,
    mut share: Share,
) -> Result<Share> {
    let vectors = queries.vectors_in(&rows)?;
    let item_bytes = vectors.value_type().primitive_width().unwrap_or(1);
    let block_rows = (BLOCK_BYTES / (vectors.value_length() as usize * item_bytes).max(1)).max(1);
    for (at, addresses) in addresses_of(&rows).chunks(block_rows).enumerate() {
        let block = vectors.slice(at * block_rows, addresses.len());
        let nulls = block.nulls().filter(|nulls| nulls.null_count() > 0);
        for (query, nearest) in &mut share {
            let distances = queries.distances(*query, &block)?;
            for (row, (address, distance)) in addresses.iter().zip(distances.values()).enumerate() {
                if nulls.is_none_or(|nulls| nulls.is_valid(row)) {
                    nearest.add(*address, *distance);
                }
            }
            tokio::task::consume_budget().await;
        }
    }
    Ok(share)
}
