//! Searches with a vector index for a batch of queries, to find what single searches find.
//!
//! The vectors that refine the results, and those that the index lacks, are read once for the batch.

use std::sync::Arc;

use arrow::array::Array;
use datafusion::error::Result;
use futures::TryStreamExt;

use super::batch::{BatchRanker, VectorQueries};
use super::exact;
use super::probe::OpenIndex;
use super::top_k::TopK;
use crate::search::rank::Ranking;
use crate::search::read::addresses_of;
use crate::table::fragment_sizes;

/// A row that a query found.
struct Pair {
    query: usize,
    address: u64,
    distance: f32,
}

/// The `k` nearest rows of each query, nearest first.
pub(super) async fn nearest(
    ranker: &BatchRanker,
    index: &OpenIndex,
    queries: &Arc<VectorQueries>,
) -> Result<Vec<Ranking>> {
    let search = &ranker.search;
    let sizes = fragment_sizes(&ranker.reader.dataset).await?;
    // Lance allocates for as many rows as it is asked for.
    let rows: usize = sizes.iter().map(|size| size.rows as usize).sum();
    let k = search.k.min(rows).max(1);
    let wanted = k.saturating_mul(search.refine_factor.unwrap_or(1));
    let found = index.search(ranker, queries, wanted.min(rows).max(1));
    let mut pairs = by_address(ranker, found.await?).await?;

    // The index's distances are estimates, which cannot be compared with those of other rows.
    let has_unindexed = !search.fast_search && !index.unindexed.is_empty();
    if search.refine_factor.is_some() || has_unindexed {
        pairs = refine(ranker, queries, pairs).await?;
    }
    let mut nearest = vec![TopK::new(k, search); queries.vectors.len()];
    for pair in pairs {
        nearest[pair.query].add(pair.address, pair.distance);
    }
    if has_unindexed {
        let unindexed = exact::nearest(ranker, queries, Some(&index.unindexed)).await?;
        for (nearest, rows) in nearest.iter_mut().zip(unindexed) {
            for (address, distance) in rows {
                nearest.add(address, distance);
            }
        }
    }
    let mut rankings: Vec<Ranking> = nearest.into_iter().map(TopK::finish).collect();

    // The partitions that were probed may hold too few of the candidates.
    let short = Vec::from_iter((0..rankings.len()).filter(|at| rankings[*at].len() < k));
    if ranker.candidates.is_some() && !search.fast_search && !short.is_empty() {
        let again = Arc::new(queries.select(&short));
        let found = exact::nearest(ranker, &again, None).await?;
        for (at, ranking) in short.into_iter().zip(found) {
            rankings[at] = ranking;
        }
    }
    Ok(rankings)
}

async fn by_address(ranker: &BatchRanker, by_row_id: Vec<Ranking>) -> Result<Vec<Pair>> {
    let row_ids = by_row_id.iter().flatten().map(|(id, _)| *id).collect();
    let mut addresses = ranker.reader.addresses(row_ids).await?.into_iter();
    let mut pairs = Vec::with_capacity(addresses.len());
    for (query, rows) in by_row_id.into_iter().enumerate() {
        let rows = rows.into_iter().zip(&mut addresses);
        pairs.extend(rows.map(|((_, distance), address)| Pair {
            query,
            address,
            distance,
        }));
    }
    Ok(pairs)
}

/// `pairs` with their exact distances.
async fn refine(
    ranker: &BatchRanker,
    queries: &VectorQueries,
    mut pairs: Vec<Pair>,
) -> Result<Vec<Pair>> {
    pairs.sort_unstable_by_key(|pair| pair.address);
    let addresses = pairs.iter().map(|pair| pair.address).collect();
    let batches = ranker.reader.scan(vec![queries.column.clone()], addresses);
    let (mut batches, mut refined) = (batches.await?, Vec::with_capacity(pairs.len()));
    while let Some(rows) = batches.try_next().await? {
        let vectors = queries.vectors_in(&rows)?;
        for (row, address) in addresses_of(&rows).iter().enumerate() {
            if vectors.is_null(row) {
                continue;
            }
            let vector = vectors.slice(row, 1);
            let first = pairs.partition_point(|pair| pair.address < *address);
            let own = pairs[first..].iter();
            for pair in own.take_while(|pair| pair.address == *address) {
                let distance = queries.distances(pair.query, &vector)?.value(0);
                refined.push(Pair { distance, ..*pair });
            }
        }
    }
    Ok(refined)
}
