//! A set of integer keys as a bitmap, which is several times faster to probe than a hash table.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::compute::{cast, max, min};
use arrow::datatypes::{DataType, Date32Type, Int32Type, Int64Type};
use datafusion::common::internal_err;
use datafusion::error::Result;

/// A bitmap of up to this many bits stays in a core's cache, however few keys it has.
const SMALL_BITS: u64 = 1 << 23;
/// A larger one may take about as much memory for each key as the join's hash table.
const MAX_BITS_PER_KEY: u64 = 128;
const MAX_BITS: u64 = 1 << 28;

#[derive(Debug)]
pub(super) struct KeySet {
    first: i64,
    /// A bit for each value from `first` on. The last word is zero, and stands for all other values.
    words: Vec<u64>,
}

impl KeySet {
    pub(super) fn supports(data_type: &DataType) -> bool {
        use DataType::{Date32, Int32, Int64};
        matches!(data_type, Int32 | Int64 | Date32)
    }

    /// The values of `arrays` other than NULL, or `None` if they lie too far apart.
    pub(super) fn of(arrays: &[ArrayRef]) -> Option<Self> {
        let widened = |array| {
            Some(
                cast(array, &DataType::Int64)
                    .ok()?
                    .as_primitive::<Int64Type>()
                    .clone(),
            )
        };
        let arrays: Vec<_> = arrays
            .iter()
            .map(|array| widened(array))
            .collect::<Option<_>>()?;
        let first = arrays.iter().filter_map(min).min().unwrap_or(0);
        let last = arrays.iter().filter_map(max).max().unwrap_or(0);
        let keys: u64 = arrays.iter().map(|array| array.len() as u64).sum();
        let span = last.abs_diff(first);
        if span >= MAX_BITS.min(SMALL_BITS + MAX_BITS_PER_KEY * keys) {
            return None;
        }
        let mut words = vec![0; span as usize / 64 + 2];
        for key in arrays.iter().flatten().flatten() {
            let bit = key.abs_diff(first) as usize;
            words[bit / 64] |= 1 << (bit % 64);
        }
        Some(Self { first, words })
    }

    /// Which of `values` are in the set. NULL is not.
    pub(super) fn contains(&self, values: &dyn Array) -> Result<BooleanBuffer> {
        let found = match values.data_type() {
            DataType::Int32 => self.look_up(values.as_primitive::<Int32Type>().values()),
            DataType::Date32 => self.look_up(values.as_primitive::<Date32Type>().values()),
            DataType::Int64 => self.look_up(values.as_primitive::<Int64Type>().values()),
            other => return internal_err!("a set of keys cannot hold {other}"),
        };
        Ok(match values.nulls() {
            Some(valid) => &found & valid.inner(),
            None => found,
        })
    }

    fn look_up<T: Copy + Into<i64>>(&self, values: &[T]) -> BooleanBuffer {
        let (words, first) = (&self.words[..], self.first);
        let last = words.len() as u64 - 1;
        let found = |value: &T| {
            let bit = (*value).into().wrapping_sub(first).cast_unsigned();
            words[(bit / 64).min(last) as usize] >> (bit % 64) & 1
        };
        let masks = values.chunks(64).map(|chunk| {
            let mask = chunk
                .iter()
                .rfold(0, |mask, value| mask << 1 | found(value));
            mask.to_le()
        });
        BooleanBuffer::new(Buffer::from_vec(masks.collect()), 0, values.len())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Arc;

    use arrow::array::Int64Array;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_holds_its_keys_and_nothing_else() {
        let mut random = StdRng::seed_from_u64(0);
        let (small, large) = (i64::from(i32::MIN), i64::from(i32::MAX) - 400);
        for (data_type, starts) in [
            (DataType::Int64, [i64::MIN, -200, i64::MAX - 400]),
            (DataType::Int32, [small, -200, large]),
            (DataType::Date32, [small, -200, large]),
        ] {
            let mut near = |start: i64, rows: usize| {
                let value =
                    |_| (random.random_bool(0.9)).then(|| start + random.random_range(0..=400));
                Int64Array::from_iter((0..rows).map(value))
            };
            let typed = |values: &Int64Array| cast(values, &data_type).unwrap();
            for (start, rows) in starts
                .into_iter()
                .flat_map(|start| [(start, 0), (start, 1), (start, 70)])
            {
                let keys = [near(start, rows), near(start, rows)];
                let set = KeySet::of(&keys.each_ref().map(typed)).unwrap();
                let keys: HashSet<_> = keys.iter().flatten().flatten().collect();
                for values in starts.map(|start| near(start, 1000).slice(3, 990)) {
                    let is_key =
                        |value: Option<i64>| value.is_some_and(|value| keys.contains(&value));
                    let expected: BooleanBuffer = values.iter().map(is_key).collect();
                    assert_eq!(set.contains(&typed(&values)).unwrap(), expected);
                }
            }
        }
    }

    #[test]
    fn keys_that_lie_far_apart_get_no_bitmap() {
        for keys in [[0, 1 << 24], [i64::MIN, i64::MAX]] {
            assert!(KeySet::of(&[Arc::new(Int64Array::from_iter_values(keys))]).is_none());
        }
    }
}
