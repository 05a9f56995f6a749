//! Replaces the values of a page by codes, where few of them are distinct.

use std::hash::Hash;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, GenericBinaryArray, Int32Array, OffsetSizeTrait,
    UInt64Array,
};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::DataType;
use hashbrown::HashMap;

use crate::format::arrays::words;

/// Kept small, because reading one row of a page reads its whole dictionary.
const MAX_VALUES: usize = 1 << 15;
/// The bounds on the sample, which is the first sixteenth of the rows. If nearly all of its values
/// differ, the page gets no dictionary.
const SAMPLE_ROWS: (usize, usize) = (512, 4096);

pub(super) struct Dictionary {
    /// One for each row. The value in the slot of a NULL gets a code too.
    pub(super) codes: ArrayRef,
    pub(super) values: ArrayRef,
}

impl Dictionary {
    /// `None` if `arrays`, which have `rows` rows in all, are better stored as they are.
    pub(super) fn of(arrays: &[ArrayRef], rows: usize) -> Option<Self> {
        match arrays.first()?.data_type() {
            DataType::Utf8 | DataType::Binary => of_bytes::<i32>(arrays, rows),
            DataType::LargeUtf8 | DataType::LargeBinary => of_bytes::<i64>(arrays, rows),
            DataType::Decimal128(..) => {
                let arrays = Vec::from_iter(arrays.iter().map(|array| words::<i128>(array)));
                let values = arrays.iter().map(|array| array.iter().copied());
                let (codes, values) = intern(values, rows, rows / 4)?;
                let values = Arc::new(Decimal128Array::from(values));
                Some(Self { codes, values })
            }
            DataType::Interval(_) => None,
            other if other.primitive_width() == Some(size_of::<u64>()) => {
                let arrays = Vec::from_iter(arrays.iter().map(|array| words::<u64>(array)));
                let all_bits = |bits: u64, array: &ScalarBuffer<u64>| {
                    array.iter().fold(bits, |bits, value| bits | value)
                };
                // Codes have to be much narrower than the values are when they are bit-packed.
                let width = u64::BITS - arrays.iter().fold(0_u64, all_bits).leading_zeros();
                let limit = (rows / 8).min(1 << (width / 2).min(MAX_VALUES.ilog2()));
                let values = arrays.iter().map(|array| array.iter().copied());
                let (codes, values) = intern(values, rows, limit)?;
                let values = Arc::new(UInt64Array::from(values));
                Some(Self { codes, values })
            }
            _ => None,
        }
    }
}

fn of_bytes<O: OffsetSizeTrait>(arrays: &[ArrayRef], rows: usize) -> Option<Dictionary> {
    let binary = |array: &ArrayRef| match array.as_string_opt::<O>() {
        Some(strings) => Some(GenericBinaryArray::<O>::from(strings.clone())),
        None => array.as_binary_opt::<O>().cloned(),
    };
    let arrays: Vec<_> = arrays.iter().map(binary).collect::<Option<_>>()?;
    let values = arrays
        .iter()
        .map(|array| (0..array.len()).map(move |row| array.value(row)));
    let (codes, values) = intern(values, rows, rows / 4)?;
    let values = Arc::new(GenericBinaryArray::<O>::from_iter_values(values));
    Some(Dictionary { codes, values })
}

/// Numbers the values in order of first appearance, unless there are more than `limit`.
fn intern<T: Hash + Eq + Copy>(
    arrays: impl Iterator<Item = impl Iterator<Item = T>>,
    rows: usize,
    limit: usize,
) -> Option<(ArrayRef, Vec<T>)> {
    let (mut known, mut values) = (HashMap::<T, i32>::with_capacity(SAMPLE_ROWS.0), vec![]);
    let mut codes = Vec::with_capacity(rows);
    let sample_rows = (rows / 16).clamp(SAMPLE_ROWS.0, SAMPLE_ROWS.1);
    for array in arrays {
        for value in array {
            if let Some(code) = known.get(&value) {
                codes.push(*code);
                continue;
            }
            let nearly_all_differ =
                codes.len() >= sample_rows && values.len() > codes.len() / 8 * 7;
            if values.len() >= limit.min(MAX_VALUES) || nearly_all_differ {
                return None;
            }
            known.insert(value, values.len() as i32);
            codes.push(values.len() as i32);
            values.push(value);
        }
    }
    Some((Arc::new(Int32Array::from(codes)), values))
}
