//! Finds the best rows of a search, and fuses the two rankings of a hybrid one.

use std::collections::HashMap;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Float32Type, UInt64Type};
use datafusion::common::internal_err;
use datafusion::error::Result;
use futures::TryStreamExt;
use lance::Dataset;
use lance::dataset::scanner::{RowAddrMask, Scanner};
use lance_core::ROW_ID;
use roaring::RoaringTreemap;

use super::Search;
use super::nearest::nearest;
use super::read::RowReader;
use super::text::matches;
use crate::error::At;
use crate::table::fragment_sizes;

/// The constant of reciprocal rank fusion: a row at rank r, from 1, scores 1 / (60 + r).
const FUSION_OFFSET: f32 = 60.0;

/// The addresses of rows, each with its score.
pub(super) type Ranking = Vec<(u64, f32)>;

/// A row of the result. `scores` are in the order of [`Search::score_fields`].
pub(super) struct Hit {
    pub(super) address: u64,
    pub(super) scores: [Option<f32>; 3],
}

/// The best rows, best first. Equal scores are ordered by address.
///
/// `candidates` are the ids of the rows that a prefilter let through.
pub(super) async fn rank(
    reader: &RowReader,
    search: &Search,
    candidates: Option<&RoaringTreemap>,
) -> Result<Vec<Hit>> {
    let sizes = fragment_sizes(&reader.dataset).await?.into_iter();
    let rows: usize = sizes.map(|size| size.rows as usize).sum();
    if rows == 0 || candidates.is_some_and(RoaringTreemap::is_empty) {
        return Ok(Vec::new());
    }
    let oversampled = (search.k).saturating_mul(search.oversample_factor.unwrap_or(1));
    let ranker = Ranker {
        reader,
        search,
        candidates,
        rows,
        k: oversampled.min(rows),
    };
    let ranking = match (&search.vector, &search.text) {
        (Some(vector), Some(text)) => {
            let both = futures::try_join!(nearest(&ranker, vector), matches(&ranker, text))?;
            return Ok(fuse(both.into(), search.alpha.unwrap_or(0.5), search.k));
        }
        (Some(vector), None) => nearest(&ranker, vector).await?,
        (None, Some(text)) => matches(&ranker, text).await?,
        (None, None) => Vec::new(),
    };
    let hits = ranking.into_iter().map(|(address, score)| Hit {
        address,
        scores: [Some(score), None, None],
    });
    Ok(hits.collect())
}

pub(super) struct Ranker<'a> {
    pub(super) reader: &'a RowReader,
    pub(super) search: &'a Search,
    pub(super) candidates: Option<&'a RoaringTreemap>,
    /// The rows of the table, deleted ones included. There is at least one.
    pub(super) rows: usize,
    /// How many rows to find, capped at `rows` because Lance allocates for that many.
    pub(super) k: usize,
}

impl Ranker<'_> {
    pub(super) fn dataset(&self) -> &Dataset {
        &self.reader.dataset
    }

    pub(super) fn scanner(&self) -> Scanner {
        let mut scanner = self.dataset().scan();
        scanner.with_row_id().prefilter(true);
        if let Some(mask) = self.mask() {
            scanner.with_row_id_prefilter(mask);
        }
        scanner
    }

    /// The candidates, as Lance takes them.
    pub(super) fn mask(&self) -> Option<RowAddrMask> {
        (self.candidates).map(|ids| RowAddrMask::from_allowed(ids.clone().into()))
    }

    /// The rows that the scanner finds, each with its `score`.
    pub(super) async fn run(&self, mut scanner: Scanner, score: &str) -> Result<Ranking> {
        let uri = self.dataset().uri();
        if self.search.fast_search {
            scanner.fast_search();
        }
        scanner.project(&[score]).at(uri)?;
        let mut batches = scanner.try_into_stream().await.at(uri)?;
        let mut found = Vec::new();
        while let Some(batch) = batches.try_next().await.at(uri)? {
            add_scored_ids(&batch, score, &mut found)?;
        }
        self.by_address(found).await
    }

    pub(super) async fn by_address(&self, by_row_id: Vec<(u64, f32)>) -> Result<Ranking> {
        let (row_ids, scores): (_, Vec<_>) = by_row_id.into_iter().unzip();
        let addresses = self.reader.addresses(row_ids).await?;
        Ok(addresses.into_iter().zip(scores).collect())
    }
}

/// Adds the id and the `score` of each row of one of Lance's results to `found`.
pub(super) fn add_scored_ids(
    batch: &RecordBatch,
    score: &str,
    found: &mut Vec<(u64, f32)>,
) -> Result<()> {
    let row_ids = batch
        .column_by_name(ROW_ID)
        .and_then(|ids| ids.as_primitive_opt::<UInt64Type>());
    let scores = batch
        .column_by_name(score)
        .and_then(|scores| scores.as_primitive_opt::<Float32Type>());
    let (Some(row_ids), Some(scores)) = (row_ids, scores) else {
        return internal_err!("Lance's search returned no {ROW_ID} or no {score}");
    };
    // A NULL vector has no distance, and a deleted row no id.
    let rows = row_ids.iter().zip(scores);
    let rows = rows.filter_map(|(id, score)| id.zip(score));
    found.extend(rows.filter(|(_, score)| !score.is_nan()));
    Ok(())
}

/// `alpha` weighs the first ranking against the second. At 0.5, each has a weight of 1.
fn fuse(rankings: [Ranking; 2], alpha: f32, k: usize) -> Vec<Hit> {
    let weights = [2.0 * alpha, 2.0 * (1.0 - alpha)];
    let mut scores: HashMap<u64, [Option<f32>; 3]> = HashMap::new();
    for (side, ranking) in rankings.into_iter().enumerate() {
        for (position, (address, score)) in ranking.into_iter().enumerate() {
            let scores = scores.entry(address).or_default();
            scores[side] = Some(score);
            *scores[2].get_or_insert(0.0) +=
                weights[side] / (FUSION_OFFSET + 1.0 + position as f32);
        }
    }
    let mut hits: Vec<_> = scores
        .into_iter()
        .map(|(address, scores)| Hit { address, scores })
        .collect();
    let fused = |hit: &Hit| hit.scores[2].unwrap_or_default();
    hits.retain(|hit| fused(hit) > 0.0);
    hits.sort_by(|a, b| (fused(b).total_cmp(&fused(a))).then(a.address.cmp(&b.address)));
    hits.truncate(k);
    hits
}
