//! Counts the words of a query in documents.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::utils::datafusion_strsim::levenshtein;
use datafusion::error::{DataFusionError, Result};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use lance_index::scalar::inverted::document_tokenizer::LanceTokenizer;
use lance_index::scalar::inverted::query::Tokens;

use super::documents::{DocumentStream, Documents};

pub(super) struct WordCounter {
    /// Splits a document.
    pub(super) tokenizer: Box<dyn LanceTokenizer>,
    pub(super) words: Tokens,
    pub(super) fuzziness: usize,
    /// How many letters at the start of a word must be exact.
    pub(super) prefix_length: usize,
    /// Set if the words are a phrase.
    pub(super) slop: Option<u32>,
}

#[derive(Default)]
pub(super) struct Counts {
    /// The documents that have any word at all, and the sum of their lengths.
    pub(super) documents: usize,
    pub(super) length: u64,
    /// How many documents have each term that matches a word of the query.
    pub(super) documents_with: HashMap<Arc<str>, usize>,
    /// The documents that have such a term, or else the whole phrase.
    pub(super) matches: Vec<Match>,
}

pub(super) struct Match {
    pub(super) row: u64,
    pub(super) length: u32,
    /// Sorted by term.
    frequencies: Vec<(Arc<str>, u32)>,
}

impl Match {
    pub(super) fn frequency(&self, term: &str) -> Option<u32> {
        let at = (self.frequencies).binary_search_by(|(own, _)| (**own).cmp(term));
        Some(self.frequencies[at.ok()?].1)
    }
}

impl WordCounter {
    /// Whether `term` of a document matches `word` of the query.
    pub(super) fn is_near(&self, word: &str, term: &str) -> bool {
        let prefix = word.char_indices().nth(self.prefix_length);
        let prefix = &word[..prefix.map_or(word.len(), |(end, _)| end)];
        term.starts_with(prefix)
            && word.chars().count().abs_diff(term.chars().count()) <= self.fuzziness
            && levenshtein(word, term) <= self.fuzziness
    }

    /// Counts on up to `threads` threads.
    pub(super) async fn count(
        self: &Arc<Self>,
        batches: DocumentStream,
        threads: usize,
    ) -> Result<Counts> {
        let counter = Arc::clone(self);
        let spawn = move |batch: Result<Documents>| -> BoxFuture<'static, Result<Counts>> {
            let counter = Arc::clone(&counter);
            let task = SpawnedTask::spawn_blocking(move || Ok(counter.count_batch(&batch?)));
            let failed = |error| DataFusionError::ExecutionJoin(Box::new(error));
            (task.join_unwind().map(move |done| done.map_err(failed)?)).boxed()
        };
        let mut counted = batches.map(spawn).buffered(threads.max(1)).boxed();
        let mut all = Counts::default();
        while let Some(some) = counted.try_next().await? {
            all.documents += some.documents;
            all.length += some.length;
            all.matches.extend(some.matches);
            for (term, documents) in some.documents_with {
                *all.documents_with.entry(term).or_default() += documents;
            }
        }
        Ok(all)
    }

    fn count_batch(&self, documents: &Documents) -> Counts {
        let (mut tokenizer, mut counts) = (self.tokenizer.clone(), Counts::default());
        // `None` for a term that is known to match no word.
        let mut known: HashMap<String, Option<Arc<str>>> = (&self.words)
            .into_iter()
            .map(|word| (word.clone(), Some(word.as_str().into())))
            .collect();
        let mut found: Vec<(Arc<str>, usize)> = Vec::new();
        for (row, text) in documents.iter() {
            let (mut tokens, mut length) = (tokenizer.token_stream_for_doc(text), 0_u32);
            found.clear();
            while let Some(token) = tokens.next() {
                length = length.saturating_add(1);
                let term = token.text.as_str();
                if self.fuzziness > 0 && !known.contains_key(term) {
                    let is_near = (&self.words)
                        .into_iter()
                        .any(|word| self.is_near(word, term));
                    known.insert(term.to_owned(), is_near.then(|| term.into()));
                }
                if let Some(Some(term)) = known.get(term) {
                    found.push((Arc::clone(term), token.position));
                }
            }
            counts.documents += usize::from(length > 0);
            counts.length += u64::from(length);

            found.sort_unstable();
            let runs = found.chunk_by(|a, b| a.0 == b.0);
            let frequencies = Vec::from_iter(runs.map(|run| (run[0].0.clone(), run.len() as u32)));
            for (term, _) in &frequencies {
                *counts.documents_with.entry(Arc::clone(term)).or_default() += 1;
            }
            if !found.is_empty() && self.slop.is_none_or(|slop| self.has_phrase(&found, slop)) {
                counts.matches.push(Match {
                    row,
                    length,
                    frequencies,
                });
            }
        }
        counts
    }

    /// Whether each word comes at most `slop` places later than the word before it would have it.
    /// `found` has terms with their positions, sorted.
    fn has_phrase(&self, found: &[(Arc<str>, usize)], slop: u32) -> bool {
        let positions = |word: usize| {
            let word = self.words.get_token(word);
            (found.iter()).filter_map(move |(term, at)| (**term == *word).then_some(*at))
        };
        let mut ends = Vec::from_iter(positions(0));
        for word in 1..self.words.len() {
            // A stop word leaves a gap in the query as in the text.
            let step = (self.words.position(word)).saturating_sub(self.words.position(word - 1));
            let follows = |at: &usize| {
                let before = ends.partition_point(|end| end + step as usize <= *at);
                (ends[..before].last()).is_some_and(|end| at - end - step as usize <= slop as usize)
            };
            ends = positions(word).filter(follows).collect();
        }
        !ends.is_empty()
    }
}
