//! Full-text search.
//!
//! A query is a tree whose leaves are words or a phrase in one column. Lance runs each part for
//! which its indexes alone give the right answer. `words` runs the other leaves, and their scores
//! are combined here by Lance's rules. So an index changes no result, nor do the rows that it covers.

mod counts;
mod documents;
mod index;
mod json;
mod options;
mod words;

use std::collections::HashMap;

use datafusion::common::{Result, plan_err};
use futures::FutureExt;
use futures::future::BoxFuture;
use lance_index::scalar::FullTextSearchQuery;
use lance_index::scalar::inverted::query::{
    BooleanQuery, FtsQuery, FtsQueryNode, MatchQuery, Operator, PhraseQuery,
    try_collect_query_tokens,
};

use super::rank::{Ranker, Ranking};
use super::{Query, SCORE};
use crate::error::At;
use index::TextIndex;
pub(crate) use options::TextOptions;
use words::{WordSearch, index_misses_phrase};

const MAX_FUZZINESS: u32 = 4;
const MAX_SLOP: u32 = 1_000_000;

/// The upper limit keeps scores finite.
fn is_boost(factor: f64) -> bool {
    (0.0..=1e6).contains(&factor)
}

/// The `k` rows that match best, best first.
pub(super) async fn matches(ranker: &Ranker<'_>, query: &Query<String>) -> Result<Ranking> {
    let dataset = ranker.dataset();
    let queries = (ranker.search.text_options).queries(dataset.schema(), query)?;
    let mut indexes = HashMap::new();
    for (query, _) in &queries {
        for column in query.columns() {
            let index = TextIndex::of(dataset, &column).await?;
            indexes.extend(index.map(|index| (column, index)));
        }
    }
    let search = TextSearch { ranker, indexes };
    search.best_of(&queries, Some(ranker.k)).await
}

struct TextSearch<'a> {
    ranker: &'a Ranker<'a>,
    /// By column.
    indexes: HashMap<String, TextIndex>,
}

impl TextSearch<'_> {
    /// Each row with the best of its scores, each times the factor of its query.
    async fn best_of(&self, queries: &[(FtsQuery, f32)], limit: Option<usize>) -> Result<Ranking> {
        let mut best = HashMap::new();
        for (query, factor) in queries {
            for (address, score) in self.find(query, limit).await? {
                let best = best.entry(address).or_insert(f32::NEG_INFINITY);
                *best = best.max(score * factor);
            }
        }
        let mut rows = Vec::from_iter(best);
        keep_best(&mut rows, limit);
        Ok(rows)
    }

    /// The rows that match, in any order. With a `limit`, at least that many of the best.
    fn find<'a>(
        &'a self,
        query: &'a FtsQuery,
        limit: Option<usize>,
    ) -> BoxFuture<'a, Result<Ranking>> {
        Box::pin(async move {
            if self.is_for_lance(query).await? {
                return self.through_lance(query, limit).boxed().await;
            }
            match query {
                FtsQuery::Match(words) => self.find_words(words, None, limit).await,
                FtsQuery::Phrase(phrase) => {
                    let words = MatchQuery::new(phrase.terms.clone())
                        .with_column(phrase.column.clone())
                        .with_operator(Operator::And);
                    self.find_words(&words, Some(phrase.slop), limit).await
                }
                FtsQuery::MultiMatch(any) => {
                    let mut queries = Vec::new();
                    for words in &any.match_queries {
                        queries.push((FtsQuery::Match(words.clone()), 1.0));
                    }
                    self.best_of(&queries, limit).await
                }
                FtsQuery::Boolean(parts) => self.find_boolean(parts).await,
                FtsQuery::Boost(boost) => {
                    let mut rows = self.find(&boost.positive, None).await?;
                    let negative = self.scores(&boost.negative).await?;
                    for (address, score) in &mut rows {
                        *score -= boost.negative_boost * negative.get(address).unwrap_or(&0.0);
                    }
                    Ok(rows)
                }
                FtsQuery::CombinedFields(fields) => {
                    let lacks_index = |column: &&str| !self.indexes.contains_key(*column);
                    if let Some(column) = fields.column_names().find(lacks_index) {
                        return plan_err!(
                            "a combined_fields query needs an INVERTED index on column '{column}'"
                        );
                    }
                    self.through_lance(query, limit).boxed().await
                }
            }
        })
    }

    async fn scores(&self, query: &FtsQuery) -> Result<HashMap<u64, f32>> {
        Ok(HashMap::from_iter(self.find(query, None).await?))
    }

    async fn find_boolean(&self, parts: &BooleanQuery) -> Result<Ranking> {
        let mut required: Option<HashMap<u64, f32>> = None;
        for part in &parts.must {
            let mut own = self.scores(part).await?;
            if let Some(before) = &required {
                own.retain(|address, score| before.get(address).map(|it| *score += it).is_some());
            }
            required = Some(own);
        }
        let mut rows = required.unwrap_or_default();
        for part in &parts.should {
            for (address, score) in self.find(part, None).await? {
                if parts.must.is_empty() || rows.contains_key(&address) {
                    *rows.entry(address).or_default() += score;
                }
            }
        }
        for part in &parts.must_not {
            for (address, _) in self.find(part, None).await? {
                rows.remove(&address);
            }
        }
        Ok(Vec::from_iter(rows))
    }

    async fn find_words(
        &self,
        query: &MatchQuery,
        slop: Option<u32>,
        limit: Option<usize>,
    ) -> Result<Ranking> {
        let column = query.column.as_deref().unwrap_or_default();
        let search = WordSearch {
            ranker: self.ranker,
            column,
            index: self.indexes.get(column),
            query,
            slop,
            limit,
        };
        search.run().boxed().await
    }

    /// Whether Lance gives the right answer. Refuses a phrase on an index without positions.
    async fn is_for_lance(&self, query: &FtsQuery) -> Result<bool> {
        let (dataset, mut phrases) = (self.ranker.dataset(), Vec::new());
        let mut is_right = query.columns().iter().all(|column| {
            (self.indexes.get(column))
                .is_some_and(|index| self.ranker.search.fast_search || index.uncovered.is_empty())
        });
        add_phrases(query, &mut phrases);
        for phrase in phrases {
            let Some(index) = phrase.column.as_ref().and_then(|it| self.indexes.get(it)) else {
                continue;
            };
            for segment in index.open(dataset).await? {
                index.check_positions(self.ranker, segment.params())?;
                let words = try_collect_query_tokens(&phrase.terms, &mut segment.tokenizer());
                is_right &= !index_misses_phrase(&words.at(dataset.uri())?, phrase.slop);
            }
        }
        Ok(is_right)
    }

    async fn through_lance(&self, query: &FtsQuery, limit: Option<usize>) -> Result<Ranking> {
        let limit = limit.and_then(|limit| i64::try_from(limit).ok());
        let query = FullTextSearchQuery::new_query(query.clone()).limit(limit);
        let mut scanner = self.ranker.scanner();
        (scanner.full_text_search(query)).at(self.ranker.dataset().uri())?;
        self.ranker.run(scanner, SCORE).await
    }
}

fn add_phrases<'a>(query: &'a FtsQuery, phrases: &mut Vec<&'a PhraseQuery>) {
    match query {
        FtsQuery::Phrase(phrase) => phrases.push(phrase),
        FtsQuery::Boost(boost) => {
            add_phrases(&boost.positive, phrases);
            add_phrases(&boost.negative, phrases);
        }
        FtsQuery::Boolean(parts) => {
            let parts = [&parts.must, &parts.should, &parts.must_not];
            (parts.into_iter().flatten()).for_each(|part| add_phrases(part, phrases));
        }
        FtsQuery::Match(_) | FtsQuery::MultiMatch(_) | FtsQuery::CombinedFields(_) => {}
    }
}

/// Sorts `rows`, best first and then by address, and keeps `limit` of them.
fn keep_best(rows: &mut Ranking, limit: Option<usize>) {
    rows.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    rows.truncate(limit.unwrap_or(usize::MAX));
}
