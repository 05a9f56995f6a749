//! Has Lance find the best rows of a search, and fuses the two rankings of a hybrid one.

use std::collections::HashMap;

use arrow::array::{AsArray, Float64Array};
use arrow::datatypes::{Float32Type, UInt64Type};
use datafusion::common::internal_err;
use datafusion::error::Result;
use futures::TryStreamExt;
use lance::Dataset;
use lance::dataset::scanner::{RowAddrMask, RowAddrTreeMap, Scanner};
use lance::index::DatasetIndexExt;
use lance_core::ROW_ID;
use lance_index::scalar::FullTextSearchQuery;
use roaring::RoaringBitmap;

use super::{Query, Search, vector_shape};
use crate::error::At;

/// The constant of reciprocal rank fusion: a row at rank r, from 1, scores 1 / (60 + r).
const FUSION_OFFSET: f32 = 60.0;

/// The rows that a prefilter let through.
#[derive(Default)]
pub(super) struct Candidates {
    pub(super) row_ids: RowAddrTreeMap,
    pub(super) fragments: RoaringBitmap,
}

/// A row of the result. `scores` are in the order of [`Search::score_fields`].
pub(super) struct Hit {
    pub(super) row_id: u64,
    pub(super) scores: [Option<f32>; 3],
}

/// The best rows, best first. Equal scores are ordered by row id.
pub(super) async fn rank(
    dataset: &Dataset,
    search: &Search,
    candidates: Option<&Candidates>,
) -> Result<Vec<Hit>> {
    if dataset.fragments().is_empty() || candidates.is_some_and(|rows| rows.fragments.is_empty()) {
        return Ok(Vec::new());
    }
    let ranker = Ranker {
        dataset,
        search,
        candidates,
    };
    let single = |(row_id, score)| Hit {
        row_id,
        scores: [Some(score), None, None],
    };
    Ok(match (&search.vector, &search.text) {
        (Some(vector), Some(text)) => {
            let (nearest, matches) =
                futures::try_join!(ranker.nearest(vector), ranker.matches(text))?;
            fuse([nearest, matches], search.k)
        }
        (Some(vector), None) => ranker
            .nearest(vector)
            .await?
            .into_iter()
            .map(single)
            .collect(),
        (None, Some(text)) => ranker
            .matches(text)
            .await?
            .into_iter()
            .map(single)
            .collect(),
        (None, None) => Vec::new(),
    })
}

struct Ranker<'a> {
    dataset: &'a Dataset,
    search: &'a Search,
    candidates: Option<&'a Candidates>,
}

impl Ranker<'_> {
    fn scanner(&self) -> Result<Scanner> {
        let mut scanner = self.dataset.scan();
        scanner.with_row_id().prefilter(true);
        if let Some(candidates) = self.candidates {
            scanner.with_row_id_prefilter(RowAddrMask::from_allowed(candidates.row_ids.clone()));
        }
        Ok(scanner)
    }

    async fn nearest(&self, query: &Query<Vec<f64>>) -> Result<Vec<(u64, f32)>> {
        let (search, uri) = (self.search, self.dataset.uri());
        let (element, _) = vector_shape(self.dataset.schema(), &query.column)?;
        let vector = arrow::compute::cast(&Float64Array::from(query.value.clone()), &element)?;

        let mut scanner = self.scanner()?;
        if let Some(candidates) = self.candidates
            && !(search.use_index && self.is_indexed(&query.column).await?)
        {
            // Lance applies the mask after it has read the vectors.
            let mut fragments = self.dataset.fragments().to_vec();
            fragments.retain(|fragment| {
                u32::try_from(fragment.id).is_ok_and(|id| candidates.fragments.contains(id))
            });
            scanner.with_fragments(fragments);
        }
        scanner
            .nearest(&query.column, &vector, search.k)
            .at(uri)?
            .use_index(search.use_index);
        if let Some(distance_type) = search.distance_type()? {
            scanner.distance_metric(distance_type);
        }
        if let Some(nprobes) = search.nprobes {
            scanner.nprobes(nprobes);
        }
        if let Some(factor) = search
            .refine_factor
            .and_then(|factor| u32::try_from(factor).ok())
        {
            scanner.refine(factor);
        }
        let mut rows = self.run(scanner, "_distance").await?;
        rows.sort_by(|a, b| a.1.total_cmp(&b.1).then(a.0.cmp(&b.0)));
        Ok(rows)
    }

    async fn matches(&self, query: &Query<String>) -> Result<Vec<(u64, f32)>> {
        let uri = self.dataset.uri();
        let words = FullTextSearchQuery::new(query.value.clone());
        let words = words.with_column(query.column.clone()).at(uri)?;
        let mut scanner = self.scanner()?;
        scanner
            .full_text_search(words.limit(i64::try_from(self.search.k).ok()))
            .at(uri)?;
        let mut rows = self.run(scanner, "_score").await?;
        rows.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        rows.truncate(self.search.k);
        Ok(rows)
    }

    async fn is_indexed(&self, column: &str) -> Result<bool> {
        let field = self.dataset.schema().field(column).map(|field| &field.id);
        let indexes = self.dataset.load_indices().await.at(self.dataset.uri())?;
        Ok(indexes.iter().any(|index| index.fields.first() == field))
    }

    /// The row id and `score` of each row that the scanner finds.
    async fn run(&self, mut scanner: Scanner, score: &str) -> Result<Vec<(u64, f32)>> {
        let uri = self.dataset.uri();
        if self.search.fast_search {
            scanner.fast_search();
        }
        scanner.project(&[score]).at(uri)?;
        let mut batches = scanner.try_into_stream().await.at(uri)?;
        let mut rows = Vec::new();
        while let Some(batch) = batches.try_next().await.at(uri)? {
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
            let found = row_ids
                .iter()
                .zip(scores)
                .filter_map(|(id, score)| id.zip(score));
            rows.extend(found.filter(|(_, score)| !score.is_nan()));
        }
        Ok(rows)
    }
}

fn fuse(rankings: [Vec<(u64, f32)>; 2], k: usize) -> Vec<Hit> {
    let mut scores: HashMap<u64, [Option<f32>; 3]> = HashMap::new();
    for (side, ranking) in rankings.into_iter().enumerate() {
        for (position, (row_id, score)) in ranking.into_iter().enumerate() {
            let scores = scores.entry(row_id).or_default();
            scores[side] = Some(score);
            *scores[2].get_or_insert(0.0) += 1.0 / (FUSION_OFFSET + 1.0 + position as f32);
        }
    }
    let mut hits: Vec<_> = scores
        .into_iter()
        .map(|(row_id, scores)| Hit { row_id, scores })
        .collect();
    let fused = |hit: &Hit| hit.scores[2].unwrap_or_default();
    hits.sort_by(|a, b| fused(b).total_cmp(&fused(a)).then(a.row_id.cmp(&b.row_id)));
    hits.truncate(k);
    hits
}
