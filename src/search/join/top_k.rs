//! The nearest rows of one query so far.

use crate::search::Search;
use crate::search::nearest::{is_within, keep_nearest};
use crate::search::rank::Ranking;

#[derive(Clone)]
pub(super) struct TopK {
    k: usize,
    lower_bound: Option<f32>,
    upper_bound: Option<f32>,
    rows: Ranking,
    /// No row that is farther than this can be among the nearest.
    threshold: f32,
}

impl TopK {
    /// Keeps `k` rows within the bounds of `search`.
    pub(super) fn new(k: usize, search: &Search) -> Self {
        Self {
            k,
            lower_bound: search.lower_bound,
            upper_bound: search.upper_bound,
            rows: Vec::new(),
            threshold: f32::INFINITY,
        }
    }

    /// Ignores a distance that is NaN.
    #[inline]
    pub(super) fn add(&mut self, row: u64, distance: f32) {
        if distance <= self.threshold && is_within(distance, self.lower_bound, self.upper_bound) {
            self.push(row, distance);
        }
    }

    fn push(&mut self, row: u64, distance: f32) {
        self.rows.push((row, distance));
        if self.rows.len() / 2 >= self.k {
            keep_nearest(&mut self.rows, self.k);
            self.threshold = self.rows.last().map_or(self.threshold, |last| last.1);
        }
    }

    /// Nearest first.
    pub(super) fn finish(mut self) -> Ranking {
        keep_nearest(&mut self.rows, self.k);
        self.rows
    }
}
