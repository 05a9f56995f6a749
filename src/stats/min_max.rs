//! The least and greatest value of an array, in one pass.

use arrow::array::{Array, AsArray, PrimitiveArray, downcast_primitive_array};
use arrow::compute::take;
use arrow::datatypes::{
    ArrowNativeTypeOp, ArrowPrimitiveType, DataType, Decimal256Type, Float16Type, Float32Type,
    Float64Type,
};
use datafusion::common::ScalarValue;

use super::bound::{Bound, order_f16, order_f32, order_f64};

/// Longer strings are truncated: the minimum is rounded down and the maximum up.
const MAX_BOUND_BYTES: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct MinMax {
    pub(crate) min: Bound,
    pub(crate) max: Bound,
    /// Both are values that occur.
    pub(crate) exact: bool,
}

impl MinMax {
    /// `None` if every value is NULL, or the type has no order.
    pub(super) fn of(array: &dyn Array) -> Option<Self> {
        match array.data_type() {
            DataType::Boolean => {
                let array = array.as_boolean();
                let (any_false, any_true) = (array.false_count() > 0, array.true_count() > 0);
                (any_false || any_true).then(|| ints((!any_false, any_true)))
            }
            DataType::Float16 => min_max_by_key(array.as_primitive::<Float16Type>(), |v| {
                order_f16(v.to_bits().cast_signed())
            })
            .map(ints),
            DataType::Float32 => min_max_by_key(array.as_primitive::<Float32Type>(), |v| {
                order_f32(v.to_bits().cast_signed())
            })
            .map(ints),
            DataType::Float64 => min_max_by_key(array.as_primitive::<Float64Type>(), |v| {
                order_f64(v.to_bits().cast_signed())
            })
            .map(ints),
            DataType::Decimal256(..) => {
                let (min, max) = min_max_by_key(array.as_primitive::<Decimal256Type>(), |v| v)?;
                Some(exactly(Bound::of_i256(min), Bound::of_i256(max)))
            }
            DataType::Utf8 => text(array.as_string::<i32>()),
            DataType::LargeUtf8 => text(array.as_string::<i64>()),
            DataType::Utf8View => text(array.as_string_view()),
            DataType::Binary => bytes(array.as_binary::<i32>()),
            DataType::LargeBinary => bytes(array.as_binary::<i64>()),
            DataType::BinaryView => bytes(array.as_binary_view()),
            DataType::FixedSizeBinary(_) => bytes(array.as_fixed_size_binary()),
            DataType::Dictionary(..) => {
                let dictionary = array.as_any_dictionary();
                Self::of(&take(dictionary.values(), dictionary.keys(), None).ok()?)
            }
            _ => downcast_primitive_array!(array => integers(array), _ => None),
        }
    }

    pub(super) fn include(&mut self, other: &Self) {
        if other.min < self.min {
            self.min = other.min.clone();
        }
        if other.max > self.max {
            self.max = other.max.clone();
        }
        self.exact &= other.exact;
    }
}

fn exactly(min: Bound, max: Bound) -> MinMax {
    MinMax {
        min,
        max,
        exact: true,
    }
}

fn ints<K: Into<i128>>((min, max): (K, K)) -> MinMax {
    exactly(Bound::Int(min.into()), Bound::Int(max.into()))
}

fn min_max_by_key<T: ArrowPrimitiveType, K: Ord + Copy>(
    array: &PrimitiveArray<T>,
    key: impl Fn(T::Native) -> K,
) -> Option<(K, K)> {
    fold(array, key, |(min, max), key| (min.min(key), max.max(key)))
}

fn integers<T: ArrowPrimitiveType>(array: &PrimitiveArray<T>) -> Option<MinMax> {
    let (min, max) = fold(
        array,
        |value| value,
        |(min, max), value| {
            let min = if value.is_lt(min) { value } else { min };
            (min, if value.is_gt(max) { value } else { max })
        },
    )?;
    let bound =
        |value| Bound::of(&ScalarValue::new_primitive::<T>(Some(value), array.data_type()).ok()?);
    Some(exactly(bound(min)?, bound(max)?))
}

fn fold<T: ArrowPrimitiveType, K: Copy>(
    array: &PrimitiveArray<T>,
    key: impl Fn(T::Native) -> K,
    widen: impl Fn((K, K), K) -> (K, K),
) -> Option<(K, K)> {
    let first = key(array.iter().flatten().next()?);
    Some(if array.null_count() == 0 {
        // A plain slice lets the compiler vectorise.
        let keys = array.values().iter().copied().map(key);
        keys.fold((first, first), widen)
    } else {
        array.iter().flatten().map(key).fold((first, first), widen)
    })
}

fn text<'a>(values: impl IntoIterator<Item = Option<&'a str>>) -> Option<MinMax> {
    bytes(values.into_iter().map(|value| value.map(str::as_bytes)))
}

fn bytes<'a>(values: impl IntoIterator<Item = Option<&'a [u8]>>) -> Option<MinMax> {
    let mut values = values.into_iter().flatten();
    let first = values.next()?;
    let (mut min, mut max) = ((prefix_key(first), first), (prefix_key(first), first));
    // Values of up to eight bytes are equal if their prefix keys and lengths are.
    let may_differ = |a: &[u8], b: &[u8]| a.len() > size_of::<u64>() || a.len() != b.len();
    for value in values {
        let key = prefix_key(value);
        if key < min.0 || ((key == min.0) & may_differ(value, min.1) && value < min.1) {
            min = (key, value);
        }
        if key > max.0 || ((key == max.0) & may_differ(value, max.1) && value > max.1) {
            max = (key, value);
        }
    }
    let (min, max) = (min.1, max.1);
    Some(MinMax {
        min: Bound::Bytes(min[..min.len().min(MAX_BOUND_BYTES)].into()),
        max: match max.len() {
            ..=MAX_BOUND_BYTES => Bound::Bytes(max.into()),
            _ => Bound::after_prefix(&max[..MAX_BOUND_BYTES]),
        },
        exact: min.len().max(max.len()) <= MAX_BOUND_BYTES,
    })
}

/// The first eight bytes as a number, which decides most comparisons.
fn prefix_key(value: &[u8]) -> u64 {
    match value.first_chunk() {
        Some(prefix) => u64::from_be_bytes(*prefix),
        None => (0..)
            .zip(value)
            .fold(0, |key, (i, byte)| key | u64::from(*byte) << (56 - 8 * i)),
    }
}
