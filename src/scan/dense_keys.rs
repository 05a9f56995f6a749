//! Caches the result of a costly condition for every integer in a range.
//!
//! A foreign key repeats the same few values, so probing a join's hash table once for each value
//! beats probing it for each row. The table is made only after as many rows have been
//! evaluated directly as it has entries, which bounds the time that it can waste.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, new_null_array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{cast, max, min};
use arrow::datatypes::{DataType, Int32Type, Int64Type};
use datafusion::error::Result;

use super::runs::once_per_run;

const MAX_ENTRIES: u64 = 1 << 22;
const ENTRIES_AT_ONCE: usize = 8192;
/// The entry after the last, which stands for every value outside the range.
const OUTSIDE: u8 = 2;

#[derive(Debug, Default)]
pub(super) struct DenseKeyFilterCache {
    seen: Option<RangeInclusive<i64>>,
    /// Since `mask` was last filled.
    rows_evaluated: u64,
    first: i64,
    /// For each value from `first` on, 1 if it passes and 0 if not; then [`OUTSIDE`].
    mask: Vec<u8>,
}

impl DenseKeyFilterCache {
    pub(super) fn supports(data_type: &DataType) -> bool {
        matches!(data_type, DataType::Int32 | DataType::Int64)
    }

    /// `evaluate` cannot fail, and gives the same result for a value every time.
    pub(super) fn passes(
        &mut self,
        values: ArrayRef,
        evaluate: impl Fn(ArrayRef) -> Result<BooleanBuffer>,
    ) -> Result<BooleanBuffer> {
        if let Some(passes) = self.look_up(&values) {
            return Ok(match values.nulls() {
                Some(valid) => {
                    let null_passes = evaluate(new_null_array(values.data_type(), 1))?.value(0);
                    with_null_result(&passes, valid, null_passes)
                }
                None => passes,
            });
        }
        if let Some(range) = self.range_worth_caching(&values)? {
            self.fill(range, values.data_type(), &evaluate)?;
        }
        once_per_run(values, evaluate)
    }

    fn look_up(&self, values: &ArrayRef) -> Option<BooleanBuffer> {
        match values.data_type() {
            DataType::Int32 => {
                self.look_up_all(values.as_primitive::<Int32Type>().values(), values)
            }
            _ => self.look_up_all(values.as_primitive_opt::<Int64Type>()?.values(), values),
        }
    }

    /// `None` if a value is outside the table.
    fn look_up_all<T: Copy + Into<i64>>(
        &self,
        values: &[T],
        array: &ArrayRef,
    ) -> Option<BooleanBuffer> {
        let last = self.mask.len().checked_sub(1)?;
        let entry_of = |value: T| {
            let entry = value.into().wrapping_sub(self.first).cast_unsigned();
            self.mask[entry.min(last as u64) as usize]
        };
        let mut all = 0;
        let passes = BooleanBuffer::collect_bool(values.len(), |row| {
            let found = entry_of(values[row]);
            all |= found;
            found == 1
        });
        // The value slot of a NULL row is arbitrary.
        let is_inside = all < OUTSIDE
            || array.nulls().is_some_and(|valid| {
                valid
                    .valid_indices()
                    .all(|row| entry_of(values[row]) != OUTSIDE)
            });
        is_inside.then_some(passes)
    }

    fn range_worth_caching(&mut self, values: &ArrayRef) -> Result<Option<RangeInclusive<i64>>> {
        let entries = |range: &RangeInclusive<i64>| range.end().abs_diff(*range.start());
        if self
            .seen
            .as_ref()
            .is_some_and(|seen| entries(seen) > MAX_ENTRIES)
        {
            return Ok(None);
        }
        let wide = cast(values, &DataType::Int64)?;
        let wide = wide.as_primitive::<Int64Type>();
        let (Some(low), Some(high)) = (min(wide), max(wide)) else {
            return Ok(None);
        };
        self.rows_evaluated += values.len() as u64;
        let before = self.seen.take().unwrap_or(low..=high);
        let seen = self
            .seen
            .insert(low.min(*before.start())..=high.max(*before.end()));
        // A range that still grows suggests a sorted column, whose values will not repeat.
        let repeats = *seen == before && self.rows_evaluated > values.len() as u64;
        let size = entries(seen);
        if !repeats || size > self.rows_evaluated {
            return Ok(None);
        }
        let margin = (size / 32).cast_signed();
        let (least, greatest) = match values.data_type() {
            DataType::Int32 => (i32::MIN.into(), i32::MAX.into()),
            _ => (i64::MIN, i64::MAX),
        };
        Ok(Some(
            seen.start().saturating_sub(margin).max(least)
                ..=seen.end().saturating_add(margin).min(greatest),
        ))
    }

    fn fill(
        &mut self,
        range: RangeInclusive<i64>,
        data_type: &DataType,
        evaluate: impl Fn(ArrayRef) -> Result<BooleanBuffer>,
    ) -> Result<()> {
        let mut mask = Vec::new();
        for start in range.clone().step_by(ENTRIES_AT_ONCE) {
            let end = start
                .saturating_add(ENTRIES_AT_ONCE as i64 - 1)
                .min(*range.end());
            let values: ArrayRef = Arc::new(Int64Array::from_iter_values(start..=end));
            mask.extend(evaluate(cast(&values, data_type)?)?.iter().map(u8::from));
        }
        mask.push(OUTSIDE);
        (self.first, self.mask, self.rows_evaluated) = (*range.start(), mask, 0);
        Ok(())
    }
}

/// Replaces the bits of NULL rows, which were looked up by arbitrary values, with `null_passes`.
pub(super) fn with_null_result(
    passes: &BooleanBuffer,
    valid: &NullBuffer,
    null_passes: bool,
) -> BooleanBuffer {
    match null_passes {
        true => passes | &!valid.inner(),
        false => passes & valid.inner(),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_cache_gives_the_same_mask_with_fewer_evaluations() {
        let direct = |values: &ArrayRef| -> BooleanBuffer {
            let wide = cast(values, &DataType::Int64).unwrap();
            let wide = wide.as_primitive::<Int64Type>().iter();
            wide.map(|value| value.is_none_or(|value| value % 3 == 0))
                .collect()
        };
        let mut random = StdRng::seed_from_u64(0);
        for (data_type, first) in [
            (DataType::Int64, i64::MIN),
            (DataType::Int64, i64::MAX - 300),
            (DataType::Int32, -100),
            (DataType::Int32, i64::from(i32::MAX) - 300),
        ] {
            let (mut table, evaluated) = (DenseKeyFilterCache::default(), Cell::new(0));
            for round in 0..50 {
                let spread = if round < 25 { 100 } else { 300 };
                let value = |_| {
                    random
                        .random_bool(0.9)
                        .then(|| first + random.random_range(0..=spread))
                };
                let values =
                    cast(&(0..500).map(value).collect::<Int64Array>(), &data_type).unwrap();
                let evaluate = |values: ArrayRef| {
                    evaluated.set(evaluated.get() + values.len());
                    Ok(direct(&values))
                };
                assert_eq!(
                    table.passes(Arc::clone(&values), evaluate).unwrap(),
                    direct(&values)
                );
            }
            assert!(evaluated.get() < 5000, "{}", evaluated.get());
        }
    }
}
