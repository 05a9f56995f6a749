//! Finds the best rows of a search, and fuses the two rankings of a hybrid one.

use std::collections::HashMap;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Float32Type, UInt64Type};
use datafusion::common::internal_err;
use datafusion::error::Result;
use futures::{FutureExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::scanner::{RowAddrMask, Scanner};
use lance_core::ROW_ID;
use lance_index::scalar::FullTextSearchQuery;
use roaring::RoaringTreemap;

use super::nearest::nearest;
use super::read::RowReader;
use super::{Query, SCORE, Search, unindexed_text};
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
    let ranker = Ranker {
        reader,
        search,
        candidates,
        rows,
        k: search.k.min(rows),
    };
    let ranking = match (&search.vector, &search.text) {
        (Some(vector), Some(text)) => {
            let both = futures::try_join!(nearest(&ranker, vector), ranker.matches(text))?;
            return Ok(fuse(both.into(), search.k));
        }
        (Some(vector), None) => nearest(&ranker, vector).await?,
        (None, Some(text)) => ranker.matches(text).await?,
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
    /// The search's `k`, capped at `rows` because Lance allocates for `k` rows.
    pub(super) k: usize,
}

impl Ranker<'_> {
    pub(super) fn dataset(&self) -> &Dataset {
        &self.reader.dataset
    }

    pub(super) fn scanner(&self) -> Scanner {
        let mut scanner = self.dataset().scan();
        scanner.with_row_id().prefilter(true);
        if let Some(candidates) = self.candidates {
            scanner.with_row_id_prefilter(RowAddrMask::from_allowed(candidates.clone().into()));
        }
        scanner
    }

    async fn matches(&self, query: &Query<String>) -> Result<Ranking> {
        let dataset = self.dataset();
        let has_index = unindexed_text::has_text_index(dataset, &query.column).await?;
        let mut rows = if has_index || self.search.fast_search {
            self.indexed_matches(query).await?
        } else {
            let mut found = unindexed_text::matches(dataset, query).boxed().await?;
            found.retain(|(id, _)| self.candidates.is_none_or(|ids| ids.contains(*id)));
            self.by_address(found).await?
        };
        rows.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        rows.truncate(self.k);
        Ok(rows)
    }

    async fn indexed_matches(&self, query: &Query<String>) -> Result<Ranking> {
        let uri = self.dataset().uri();
        let words = FullTextSearchQuery::new(query.value.clone());
        let words = words.with_column(query.column.clone()).at(uri)?;
        let mut scanner = self.scanner();
        scanner
            .full_text_search(words.limit(i64::try_from(self.k).ok()))
            .at(uri)?;
        self.run(scanner, SCORE).await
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

    async fn by_address(&self, by_row_id: Vec<(u64, f32)>) -> Result<Ranking> {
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

fn fuse(rankings: [Ranking; 2], k: usize) -> Vec<Hit> {
    let mut scores: HashMap<u64, [Option<f32>; 3]> = HashMap::new();
    for (side, ranking) in rankings.into_iter().enumerate() {
        for (position, (address, score)) in ranking.into_iter().enumerate() {
            let scores = scores.entry(address).or_default();
            scores[side] = Some(score);
            *scores[2].get_or_insert(0.0) += 1.0 / (FUSION_OFFSET + 1.0 + position as f32);
        }
    }
    let mut hits: Vec<_> = scores
        .into_iter()
        .map(|(address, scores)| Hit { address, scores })
        .collect();
    let fused = |hit: &Hit| hit.scores[2].unwrap_or_default();
    hits.sort_by(|a, b| (fused(b).total_cmp(&fused(a))).then(a.address.cmp(&b.address)));
    hits.truncate(k);
    hits
}
