//! Evaluates a filter on the statistics of a run of rows.
//!
//! The answer is the set of results (true, false, NULL) that the rows may give. Without true the
//! run is skipped; with true alone every row matches. The set may be too large, never too small.

use std::collections::{HashMap, HashSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::RangeBounds;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use parking_lot::Mutex;

use super::bound::Bound;
use super::column::Bucket;
use super::zone::Zone;
use crate::table::bucket_of;

/// The share of rows that a condition is taken to keep when nothing is known, as in DataFusion.
const DEFAULT_SELECTIVITY: f64 = 0.2;
/// The same for one value of a column whose distinct values cannot be counted from its bounds.
const VALUE_SELECTIVITY: f64 = 0.1;

/// One column's statistics for the rows that a predicate is evaluated on.
#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub(crate) zone: &'a Zone,
    pub(crate) bucket: Option<Bucket>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Outcomes {
    pub(crate) may_be_true: bool,
    may_be_false: bool,
    may_be_null: bool,
}

impl Outcomes {
    const ANY: Self = Self {
        may_be_true: true,
        may_be_false: true,
        may_be_null: true,
    };

    fn only(result: Option<bool>) -> Self {
        Self {
            may_be_true: result == Some(true),
            may_be_false: result == Some(false),
            may_be_null: result.is_none(),
        }
    }

    pub(crate) fn is_always_true(self) -> bool {
        !self.may_be_false && !self.may_be_null
    }

    fn not(self) -> Self {
        Self {
            may_be_true: self.may_be_false,
            may_be_false: self.may_be_true,
            ..self
        }
    }

    fn and(self, other: Self) -> Self {
        let null_with = |a: Self, b: Self| a.may_be_null && (b.may_be_null || b.may_be_true);
        Self {
            may_be_true: self.may_be_true && other.may_be_true,
            may_be_false: self.may_be_false || other.may_be_false,
            may_be_null: null_with(self, other) || null_with(other, self),
        }
    }

    fn or(self, other: Self) -> Self {
        self.not().and(other.not()).not()
    }
}

/// A filter, reduced to what statistics can answer. Columns are those of the scan's schema.
#[derive(Debug)]
pub(crate) enum Predicate {
    Unknown,
    Constant(Option<bool>),
    IsNull(usize),
    Within(Operand, ValueSet),
    Not(Box<Self>),
    /// NULL counts as false.
    IsTrue(Box<Self>),
    And(Vec<Self>),
    Or(Vec<Self>),
}

/// A column, perhaps under casts that keep its order.
#[derive(Debug, PartialEq)]
pub(crate) struct Operand {
    pub(super) column: usize,
    pub(super) column_type: DataType,
    pub(super) casts: Vec<DataType>,
}

pub(super) type Interval = (std::ops::Bound<Bound>, std::ops::Bound<Bound>);

#[derive(Debug)]
pub(crate) enum ValueSet {
    Interval(Interval),
    Points {
        sorted: Vec<Bound>,
        values: ArrayRef,
        /// The buckets of `values`, for each bucket count met so far.
        buckets: Mutex<HashMap<u32, Option<HashSet<u32>>>>,
    },
}

impl Predicate {
    pub(crate) fn outcomes<'a>(&self, facts: &dyn Fn(usize) -> Option<Facts<'a>>) -> Outcomes {
        match self {
            Self::Unknown => Outcomes::ANY,
            Self::Constant(result) => Outcomes::only(*result),
            Self::IsNull(column) => facts(*column).map_or(Outcomes::ANY, |facts| Outcomes {
                may_be_true: facts.zone.nulls > 0,
                may_be_false: facts.zone.has_values(),
                may_be_null: false,
            }),
            Self::Within(operand, set) => facts(operand.column)
                .and_then(|facts| operand.within(set, facts))
                .unwrap_or(Outcomes::ANY),
            Self::Not(inner) => inner.outcomes(facts).not(),
            Self::IsTrue(inner) => {
                let inner = inner.outcomes(facts);
                Outcomes {
                    may_be_false: !inner.is_always_true(),
                    may_be_null: false,
                    ..inner
                }
            }
            Self::And(parts) => {
                let parts = parts.iter().map(|part| part.outcomes(facts));
                parts.fold(Outcomes::only(Some(true)), Outcomes::and)
            }
            Self::Or(parts) => {
                let parts = parts.iter().map(|part| part.outcomes(facts));
                parts.fold(Outcomes::only(Some(false)), Outcomes::or)
            }
        }
    }

    /// An estimate of the share of rows that pass, for evenly spread, independent columns.
    pub(crate) fn selectivity<'a>(&self, zone: &dyn Fn(usize) -> Option<&'a Zone>) -> f64 {
        match self {
            Self::Unknown => DEFAULT_SELECTIVITY,
            Self::Constant(result) => f64::from(*result == Some(true)),
            Self::IsNull(column) => zone(*column).map_or(VALUE_SELECTIVITY, |zone| {
                zone.nulls as f64 / zone.rows.max(1) as f64
            }),
            Self::Within(operand, set) => zone(operand.column)
                .and_then(|zone| operand.share(set, zone))
                .unwrap_or(match set {
                    ValueSet::Points { sorted, .. } => VALUE_SELECTIVITY * sorted.len() as f64,
                    ValueSet::Interval(_) => DEFAULT_SELECTIVITY,
                })
                .clamp(0.0, 1.0),
            Self::Not(inner) => 1.0 - inner.selectivity(zone),
            Self::IsTrue(inner) => inner.selectivity(zone),
            Self::And(parts) => parts.iter().map(|part| part.selectivity(zone)).product(),
            Self::Or(parts) => {
                let all_fail = parts.iter().map(|part| 1.0 - part.selectivity(zone));
                1.0 - all_fail.product::<f64>()
            }
        }
    }
}

impl Operand {
    fn within(&self, set: &ValueSet, Facts { zone, bucket }: Facts<'_>) -> Option<Outcomes> {
        if !zone.has_values() {
            return Some(Outcomes::only(None));
        }
        let min_max = zone.min_max.as_ref()?;
        let (some, all) = if self.casts.is_empty() {
            let (some, all) = set.covers(&min_max.min, &min_max.max);
            (
                some && bucket.is_none_or(|bucket| set.may_be_in(bucket)),
                all,
            )
        } else {
            set.covers(&self.cast(&min_max.min)?, &self.cast(&min_max.max)?)
        };
        Some(Outcomes {
            may_be_true: some,
            may_be_false: !all,
            may_be_null: zone.nulls > 0,
        })
    }

    /// If both ends of a zone can be cast, so can every value between them.
    fn cast(&self, bound: &Bound) -> Option<Bound> {
        let mut value = bound.to_scalar(&self.column_type)?;
        for data_type in &self.casts {
            // A cast need not keep the order of NaNs.
            if as_float(&value).is_some_and(f64::is_nan) {
                return None;
            }
            value = value.cast_to(data_type).ok()?;
        }
        Bound::of(&value)
    }

    fn share(&self, set: &ValueSet, zone: &Zone) -> Option<f64> {
        let min_max = zone.min_max.as_ref()?;
        let compared = self.casts.last().unwrap_or(&self.column_type);
        let position = |bound: &Bound| match bound {
            Bound::Int(_) if compared.is_floating() => as_float(&bound.to_scalar(compared)?),
            Bound::Int(value) => Some(*value as f64),
            Bound::Bytes(_) | Bound::Top => None,
        };
        let min = position(&self.cast(&min_max.min)?)?;
        let max = position(&self.cast(&min_max.max)?)?;
        let step = if compared.is_floating() { 0.0 } else { 1.0 };
        let span = max - min + step;
        let share = match set {
            ValueSet::Points { .. } if compared.is_floating() => return None,
            ValueSet::Points { sorted, .. } => sorted.len() as f64 / span.min(zone.rows as f64),
            ValueSet::Interval((low, high)) => {
                let from = match low {
                    Included(low) => position(low)?,
                    Excluded(low) => position(low)? + step,
                    Unbounded => min,
                };
                let to = match high {
                    Included(high) => position(high)?,
                    Excluded(high) => position(high)? - step,
                    Unbounded => max,
                };
                (to.min(max) - from.max(min) + step) / span
            }
        };
        Some(share * (1.0 - zone.nulls as f64 / zone.rows as f64)).filter(|share| share.is_finite())
    }
}

fn as_float(value: &ScalarValue) -> Option<f64> {
    match value {
        ScalarValue::Float16(value) => value.map(f64::from),
        ScalarValue::Float32(value) => value.map(f64::from),
        ScalarValue::Float64(value) => *value,
        ScalarValue::Dictionary(_, value) => as_float(value),
        _ => None,
    }
}

impl ValueSet {
    /// Whether some, and whether all, of the values from `min` to `max` may be in the set.
    fn covers(&self, min: &Bound, max: &Bound) -> (bool, bool) {
        match self {
            Self::Interval(interval @ (low, high)) => {
                let reaches_low = (low.as_ref(), Unbounded).contains(max);
                let reaches_high = (Unbounded, high.as_ref()).contains(min);
                (
                    reaches_low && reaches_high,
                    interval.contains(min) && interval.contains(max),
                )
            }
            Self::Points { sorted, .. } => {
                let next = sorted.get(sorted.partition_point(|point| point < min));
                let some = next.is_some_and(|point| point <= max);
                (some, some && min == max)
            }
        }
    }

    fn may_be_in(&self, bucket: Bucket) -> bool {
        let Self::Points {
            values, buckets, ..
        } = self
        else {
            return true;
        };
        let mut buckets = buckets.lock();
        let hit = buckets.entry(bucket.count).or_insert_with(|| {
            let hit = bucket_of(values, bucket.count).ok()?;
            Some(hit.iter().flatten().collect())
        });
        hit.as_ref().is_none_or(|hit| hit.contains(&bucket.value))
    }
}
