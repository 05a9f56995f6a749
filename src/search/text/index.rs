//! The text index of a column.

use std::sync::Arc;

use datafusion::common::utils::quote_identifier;
use datafusion::common::{Result, internal_datafusion_err, plan_err};
use datafusion::physical_plan::ExecutionPlan;
use futures::{FutureExt, TryStreamExt};
use lance::Dataset;
use lance::index::DatasetIndexInternalExt;
use lance::index::scalar::load_segments;
use lance::io::exec::PreFilterSource;
use lance::io::exec::fts::MatchQueryExec;
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::scalar::InvertedIndexParams;
use lance_index::scalar::inverted::query::{FtsSearchParams, MatchQuery};
use lance_index::scalar::inverted::{DocumentGranularity, InvertedIndex, PreparedBm25Query};
use lance_table::format::{Fragment, IndexMetadata};
use serde_json::Value;

use crate::error::{At, without_credentials};
use crate::search::SCORE;
use crate::search::rank::{Ranker, Ranking, add_scored_ids};

/// The options of `CREATE INDEX` that decide what the words of a text are.
const TOKENIZER_OPTIONS: [&str; 10] = [
    "base_tokenizer",
    "language",
    "lower_case",
    "stem",
    "remove_stop_words",
    "ascii_folding",
    "max_token_length",
    "min_ngram_length",
    "max_ngram_length",
    "prefix_only",
];

pub(super) struct TextIndex {
    name: String,
    column: String,
    segments: Vec<IndexMetadata>,
    pub(super) uncovered: Vec<Fragment>,
}

impl TextIndex {
    pub(super) async fn of(dataset: &Dataset, column: &str) -> Result<Option<Self>> {
        let segments = load_segments(dataset, column, DocumentGranularity::Row).boxed();
        let segments = segments.await.at(dataset.uri())?.unwrap_or_default();
        let Some(name) = segments.first().map(|segment| segment.name.clone()) else {
            return Ok(None);
        };
        let uncovered = dataset.unindexed_fragments(&name).await.at(dataset.uri())?;
        Ok(Some(Self {
            name,
            column: column.to_owned(),
            segments,
            uncovered,
        }))
    }

    /// The segments, of which there is at least one.
    pub(super) async fn open(&self, dataset: &Dataset) -> Result<Vec<Arc<InvertedIndex>>> {
        let mut segments = Vec::new();
        for segment in &self.segments {
            let opened =
                dataset.open_scalar_index(&self.column, &segment.uuid, &NoOpMetricsCollector);
            let opened = opened.await.at(dataset.uri())?;
            let opened = opened.as_any().downcast_ref::<InvertedIndex>().cloned();
            let wrong_kind = || internal_datafusion_err!("{} is no text index", self.name);
            segments.push(Arc::new(opened.ok_or_else(wrong_kind)?));
        }
        Ok(segments)
    }

    /// Refuses an index with these `params` if it cannot find a phrase.
    pub(super) fn check_positions(
        &self,
        ranker: &Ranker<'_>,
        params: &InvertedIndexParams,
    ) -> Result<()> {
        if params.has_positions() {
            return Ok(());
        }
        let string = |text: &str| format!("'{}'", text.replace('\'', "''"));
        let [own, default] = [params, &InvertedIndexParams::default()]
            .map(|params| serde_json::to_value(params).unwrap_or_default());
        let mut options = vec!["with_position = true".to_owned()];
        for key in TOKENIZER_OPTIONS {
            match &own[key] {
                value if value.is_null() || *value == default[key] => {}
                Value::String(text) => options.push(format!("{key} = {}", string(text))),
                value => options.push(format!("{key} = {value}")),
            }
        }
        let dataset = ranker.dataset();
        let table = (ranker.search.table_name.clone())
            .unwrap_or_else(|| string(&without_credentials(dataset.uri())));
        let fields = dataset.schema().resolve(&self.column).unwrap_or_default();
        let column = Vec::from_iter(fields.iter().map(|field| quote_identifier(&field.name)));
        let name = quote_identifier(&self.name);
        plan_err!(
            "a phrase needs the positions of words, which index {name} lacks; run: \
             CREATE OR REPLACE INDEX {name} ON {table} ({}) USING INVERTED WITH ({})",
            column.join("."),
            options.join(", ")
        )
    }

    /// The candidates that the index finds, given the words and the statistics in `prepared`.
    pub(super) async fn search(
        &self,
        ranker: &Ranker<'_>,
        query: MatchQuery,
        params: FtsSearchParams,
        prepared: PreparedBm25Query,
    ) -> Result<Ranking> {
        let plan = MatchQueryExec::new_with_segments_and_document_granularity(
            Arc::clone(&ranker.reader.dataset),
            query,
            params,
            PreFilterSource::None,
            self.segments.clone(),
            DocumentGranularity::Row,
        )
        .with_prepared_query(Arc::new(prepared))
        .with_external_mask(ranker.mask().map(Arc::new));
        let mut batches = plan.execute(0, Arc::clone(&ranker.reader.task))?;
        let mut found = Vec::new();
        while let Some(batch) = batches.try_next().await? {
            add_scored_ids(&batch, SCORE, &mut found)?;
        }
        ranker.by_address(found).await
    }
}
