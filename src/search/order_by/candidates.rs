//! Keeps the rows that can be among the first `k` by DataFusion's distance.
//!
//! DataFusion computes in `f64` and Lance's kernels in `f32`, so the two can order close rows
//! differently. Each row therefore gets an interval that is sure to hold its sort key, and is
//! dropped only when `k` other rows are sure to come before it. Ties are kept, for later keys.

use arrow::array::{Array, AsArray, FixedSizeListArray};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Float32Type};
use datafusion::error::Result;
use lance_linalg::distance::{DistanceType, dot, l2};

/// Covers what is lost when squares and products underflow in `f32`.
const UNDERFLOW: f64 = 1e-17;
/// Below this length, underflow makes a vector's direction uncertain.
const MIN_NORM: f64 = 1e-12;
/// How many rows beyond `2 * k` are kept before they are passed on.
const MAX_EXTRA_ROWS: usize = 1 << 16;

/// The least and the greatest that a row's sort key can be, where smaller comes first.
type Interval = (f64, f64);

/// For NaN, overflow, zero vectors and NULL items, which are left to DataFusion.
const UNKNOWN: Interval = (f64::NEG_INFINITY, f64::INFINITY);

pub(super) struct Candidates {
    distance: DistanceType,
    options: SortOptions,
    query: Vec<f32>,
    query_norm: f64,
    /// The relative error of a sum over one vector, with room for rounding the inputs to `f32`.
    error: f64,
    k: usize,
    rows: Vec<(u64, Interval)>,
    /// At least `k` rows have a key no greater than this.
    threshold: f64,
    prune_at: usize,
}

impl Candidates {
    /// With a `query` of the wrong length, every row is kept.
    pub(super) fn new(
        distance: DistanceType,
        options: SortOptions,
        query: &[f64],
        k: usize,
    ) -> Self {
        Self {
            distance,
            options,
            query: query.iter().map(|number| *number as f32).collect(),
            query_norm: query.iter().map(|it| it * it).sum::<f64>().sqrt(),
            error: (query.len() + 8) as f64 * f64::from(f32::EPSILON),
            k,
            rows: Vec::new(),
            threshold: f64::INFINITY,
            prune_at: 2 * k,
        }
    }

    pub(super) fn add(&mut self, vectors: &FixedSizeListArray, addresses: &[u64]) -> Result<()> {
        let dimension = vectors.value_length() as usize;
        if dimension != self.query.len() {
            self.rows.extend(addresses.iter().map(|at| (*at, UNKNOWN)));
            return Ok(());
        }
        let items = arrow::compute::cast(vectors.values(), &DataType::Float32)?;
        let items = items.as_primitive::<Float32Type>();
        let null_items = items.nulls().filter(|nulls| nulls.null_count() > 0);
        let has_null_item = |row: usize| {
            null_items.is_some_and(|nulls| nulls.slice(row * dimension, dimension).null_count() > 0)
        };
        let null_key = match self.options.nulls_first {
            true => f64::NEG_INFINITY,
            false => f64::INFINITY,
        };
        let rows = items.values().chunks_exact(dimension).zip(addresses);
        for (row, (vector, address)) in rows.enumerate() {
            let interval = if vectors.is_null(row) {
                (null_key, null_key)
            } else if has_null_item(row) {
                UNKNOWN
            } else {
                self.interval(vector)
            };
            if interval.0 <= self.threshold {
                self.rows.push((*address, interval));
                if self.rows.len() >= self.prune_at {
                    self.prune();
                }
            }
        }
        Ok(())
    }

    /// Whether so many rows tie that they should be passed on now.
    pub(super) fn is_full(&self) -> bool {
        self.rows.len() > 2 * self.k + MAX_EXTRA_ROWS
    }

    /// The addresses of the rows kept since the last call.
    pub(super) fn take(&mut self) -> Vec<u64> {
        self.prune();
        self.prune_at = 2 * self.k;
        self.rows.drain(..).map(|(address, _)| address).collect()
    }

    fn interval(&self, vector: &[f32]) -> Interval {
        let norm = || f64::from(dot(vector, vector)).sqrt();
        let (key, margin) = match self.distance {
            DistanceType::Dot => {
                let scale = (norm() + UNDERFLOW) * (self.query_norm + UNDERFLOW);
                let margin = self.error * scale + UNDERFLOW * UNDERFLOW;
                (f64::from(dot(vector, &self.query)), margin)
            }
            DistanceType::Cosine => {
                let norm = norm();
                if !norm.is_finite() || norm.min(self.query_norm) < MIN_NORM {
                    return UNKNOWN;
                }
                let product = f64::from(dot(vector, &self.query));
                (1.0 - product / (norm * self.query_norm), 2.0 * self.error)
            }
            _ => {
                let distance = f64::from(l2(vector, &self.query)).sqrt();
                let of_inputs = 2.0 * f64::from(f32::EPSILON) * self.query_norm;
                (distance, self.error * distance + of_inputs + UNDERFLOW)
            }
        };
        if !key.is_finite() || !margin.is_finite() {
            return UNKNOWN;
        }
        let key = if self.options.descending { -key } else { key };
        (key - margin, key + margin)
    }

    fn prune(&mut self) {
        if self.rows.len() >= self.k {
            let by_greatest = |a: &(u64, Interval), b: &(u64, Interval)| a.1.1.total_cmp(&b.1.1);
            let (_, (_, kth), _) = self.rows.select_nth_unstable_by(self.k - 1, by_greatest);
            self.threshold = self.threshold.min(kth.1);
            let threshold = self.threshold;
            self.rows.retain(|(_, interval)| interval.0 <= threshold);
        }
        self.prune_at = 2 * self.rows.len().max(self.k);
    }
}
