//! Searches one column for words or a phrase, where Lance alone would give a wrong answer.
//!
//! For rows that an index does not cover, Lance 14.0.2's `FlatMatchQueryExec` ignores fuzziness,
//! and scores them by other statistics than the covered rows. Without an index it does not
//! lower-case or stem. So those rows are counted here, and the index is then searched with the terms
//! and the statistics of all rows.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::{Result, not_impl_err};
use futures::FutureExt;
use lance_index::scalar::InvertedIndexParams;
use lance_index::scalar::inverted::document_tokenizer::DocType;
use lance_index::scalar::inverted::query::{
    FtsSearchParams, MatchQuery, Operator, Tokens, try_collect_query_tokens,
};
use lance_index::scalar::inverted::{InvertedIndex, MemBM25Scorer, Scorer, prepare_bm25_query};
use lance_table::format::Fragment;

use super::counts::{Counts, Match, WordCounter};
use super::index::TextIndex;
use super::{documents, keep_best};
use crate::error::At;
use crate::search::rank::{Ranker, Ranking};

/// The fewest rows that are read at once to see whether they hold a phrase.
const MIN_ROWS_PER_READ: usize = 1024;

/// The terms that count as each word of the query, by the word's position.
type Terms = BTreeMap<u32, Vec<String>>;

/// Whether an index loses rows that have this phrase. Lance 14.0.2's `Wand::check_positions` moves
/// on from the first word when only a later one is out of place.
pub(super) fn index_misses_phrase(words: &Tokens, slop: u32) -> bool {
    slop > 0 && words.len() > 2
}

pub(super) struct WordSearch<'a> {
    pub(super) ranker: &'a Ranker<'a>,
    pub(super) column: &'a str,
    pub(super) index: Option<&'a TextIndex>,
    pub(super) query: &'a MatchQuery,
    /// Set if the words are a phrase.
    pub(super) slop: Option<u32>,
    pub(super) limit: Option<usize>,
}

impl WordSearch<'_> {
    pub(super) async fn run(&self) -> Result<Ranking> {
        let dataset = self.ranker.dataset();
        let mut segments = match self.index {
            Some(index) => index.open(dataset).await?,
            None => Vec::new(),
        };
        let counter = Arc::new(self.counter(segments.first())?);
        if counter.words.is_empty() {
            return Ok(Vec::new());
        }
        let (index, scanned) = self.sources();
        if index.is_none() {
            segments.clear();
        }
        let mut counts = Counts::default();
        if !scanned.is_empty() {
            let documents = documents::of_fragments(dataset, self.column, scanned).boxed();
            counts = counter.count(documents.await?, self.threads()).await?;
        }
        let terms = self.terms(&counter, &segments, &counts)?;
        let has_terms = |terms: &Vec<String>| !terms.is_empty();
        if !self.combine(terms.values().map(has_terms)) {
            return Ok(Vec::new());
        }
        let scorer = self.scorer(&terms, &segments, &counts).await?;

        let mut scored = Vec::new();
        for found in &counts.matches {
            if (self.ranker.candidates).is_none_or(|ids| ids.contains(found.row)) {
                scored.extend(self.score(found, &terms, &scorer).map(|it| (found.row, it)));
            }
        }
        let mut rows = self.ranker.by_address(scored).await?;
        if let Some(index) = index {
            let indexed = self.in_index(index, &segments, &counter, terms, scorer);
            rows.extend(indexed.boxed().await?);
        }
        (rows.iter_mut()).for_each(|(_, score)| *score *= self.query.boost);
        keep_best(&mut rows, self.limit);
        Ok(rows)
    }

    fn threads(&self) -> usize {
        self.ranker.reader.task.session_config().target_partitions()
    }

    /// Whether a row matches, given whether it has each word.
    fn combine(&self, mut has_words: impl Iterator<Item = bool>) -> bool {
        match self.query.operator {
            Operator::And => has_words.all(|has| has),
            Operator::Or => has_words.any(|has| has),
        }
    }

    /// The index, if it is of use, and the fragments to read beside it.
    fn sources(&self) -> (Option<&TextIndex>, Vec<Fragment>) {
        let all = self.ranker.dataset().fragments().as_slice();
        let uncovered = self.index.map_or(all, |index| &index.uncovered);
        let ids: HashSet<u64> = uncovered.iter().map(|fragment| fragment.id).collect();
        let covered = all.iter().filter(|fragment| !ids.contains(&fragment.id));
        // An overlay may have changed a text since it was indexed.
        let is_stale = (covered.clone()).any(|fragment| !fragment.overlays.is_empty());
        let mut scanned = Vec::from_iter(covered.filter(|_| is_stale).cloned());
        if !self.ranker.search.fast_search {
            scanned.extend_from_slice(uncovered);
        }
        let is_of_use = !is_stale && uncovered.len() < all.len();
        (self.index.filter(|_| is_of_use), scanned)
    }

    fn counter(&self, segment: Option<&Arc<InvertedIndex>>) -> Result<WordCounter> {
        let (uri, default) = (self.ranker.dataset().uri(), InvertedIndexParams::default());
        let tokenizer = match segment {
            Some(segment) => segment.tokenizer(),
            None => default.build().at(uri)?,
        };
        let fuzziness = self.query.fuzziness.unwrap_or(0) as usize;
        let mut for_query = tokenizer.clone();
        if fuzziness > 0 {
            if matches!(tokenizer.doc_type(), DocType::Json) {
                return not_impl_err!(
                    "fuzziness on an index of JSON needs it to cover every row; run OPTIMIZE INDEXES"
                );
            }
            // Lance only splits a fuzzy query.
            let plain = default.lower_case(false).stem(false).ascii_folding(false);
            let plain = plain.remove_stop_words(false).max_token_length(None);
            for_query = plain.build().at(uri)?;
        }
        Ok(WordCounter {
            tokenizer,
            words: try_collect_query_tokens(&self.query.terms, &mut for_query).at(uri)?,
            fuzziness,
            prefix_length: self.query.prefix_length as usize,
            slop: self.slop,
        })
    }

    /// As in Lance, fuzzy words share `max_expansions` terms, which they take in alphabetical order.
    fn terms(
        &self,
        counter: &WordCounter,
        segments: &[Arc<InvertedIndex>],
        counts: &Counts,
    ) -> Result<Terms> {
        let (mut terms, mut left) = (Terms::new(), self.query.max_expansions);
        for (at, word) in (&counter.words).into_iter().enumerate() {
            let own = terms.entry(counter.words.position(at)).or_default();
            if counter.fuzziness == 0 {
                own.push(word.clone());
                continue;
            }
            let scanned = counts.documents_with.keys();
            let near = scanned.filter(|term| counter.is_near(word, term));
            let mut near: BTreeSet<String> = near.map(|term| term.to_string()).collect();
            let params = FtsSearchParams::new()
                .with_fuzziness(self.query.fuzziness)
                .with_prefix_length(self.query.prefix_length)
                .with_max_expansions(left);
            let word = Tokens::new(vec![word.clone()], DocType::Text);
            for segment in segments {
                let indexed = segment.expand_fuzzy_tokens(&word, &params);
                near.extend(indexed.at(self.ranker.dataset().uri())?);
            }
            own.extend(near.into_iter().take(left));
            left = left.saturating_sub(own.len());
        }
        Ok(terms)
    }

    async fn scorer(
        &self,
        terms: &Terms,
        segments: &[Arc<InvertedIndex>],
        counts: &Counts,
    ) -> Result<MemBM25Scorer> {
        let mut with_term = HashMap::new();
        for term in terms.values().flatten() {
            let documents = counts.documents_with.get(term.as_str());
            with_term.insert(term.clone(), documents.copied().unwrap_or(0));
        }
        let terms = Vec::from_iter(with_term.keys().cloned());
        let (mut length, mut documents) = (counts.length, counts.documents);
        for segment in segments {
            let own = segment.bm25_stats_for_terms(&terms, None).boxed().await;
            let (own_length, own_documents, with_terms) = own.at(self.ranker.dataset().uri())?;
            length += own_length;
            documents += own_documents;
            for (term, count) in terms.iter().zip(with_terms) {
                *with_term.entry(term.clone()).or_default() += count;
            }
        }
        Ok(MemBM25Scorer::new(length, documents, with_term))
    }

    /// `None` if the row lacks a word that it needs.
    fn score(&self, found: &Match, terms: &Terms, scorer: &MemBM25Scorer) -> Option<f32> {
        let has_word = |terms: &Vec<String>| terms.iter().any(|it| found.frequency(it).is_some());
        let scores = terms.values().flatten().filter_map(|term| {
            let weight = scorer.doc_weight(found.frequency(term)?, found.length);
            Some(scorer.query_weight(term) * weight)
        });
        (self.combine(terms.values().map(has_word))).then(|| scores.sum())
    }

    async fn in_index(
        &self,
        index: &TextIndex,
        segments: &[Arc<InvertedIndex>],
        counter: &Arc<WordCounter>,
        terms: Terms,
        scorer: MemBM25Scorer,
    ) -> Result<Ranking> {
        let (mut texts, mut positions) = (Vec::new(), Vec::new());
        for (position, own) in terms {
            texts.extend(own);
            positions.resize(texts.len(), position);
        }
        let terms = Tokens::with_positions(texts, positions, counter.words.token_type().clone());
        let exact = FtsSearchParams::new();
        let prepared = prepare_bm25_query(segments, terms, &exact, None, Some(Arc::new(scorer)));
        let prepared = prepared.boxed().await.at(self.ranker.dataset().uri())?;

        let query = self.query.clone().with_boost(1.0);
        if (self.slop).is_some_and(|slop| index_misses_phrase(&counter.words, slop)) {
            let with_all_words = index.search(self.ranker, query, exact, prepared).await?;
            return self.with_phrase(counter, with_all_words).await;
        }
        let params = exact.with_limit(self.limit).with_phrase_slop(self.slop);
        index.search(self.ranker, query, params, prepared).await
    }

    /// The best of `rows` whose text holds the phrase.
    async fn with_phrase(&self, counter: &Arc<WordCounter>, mut rows: Ranking) -> Result<Ranking> {
        keep_best(&mut rows, None);
        let (limit, mut found) = (self.limit.unwrap_or(usize::MAX), Vec::new());
        for some in rows.chunks(limit.max(MIN_ROWS_PER_READ)) {
            let addresses = Vec::from_iter(some.iter().map(|(address, _)| *address));
            let documents = documents::of_rows(self.ranker.reader, self.column, addresses);
            let counts = counter.count(documents.await?, self.threads()).await?;
            let confirmed: HashSet<u64> = counts.matches.iter().map(|it| it.row).collect();
            found.extend(
                some.iter()
                    .filter(|(address, _)| confirmed.contains(address)),
            );
            if found.len() >= limit {
                break;
            }
        }
        Ok(found)
    }
}
