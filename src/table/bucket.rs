//! The hash that puts a value in its bucket. It is part of the stored format and never changes.
//!
//! The bucket is `(murmur3_x86_32(bytes, seed 0) & 0x7fffffff) % count`, as in Apache Iceberg.
//! Integers, booleans, dates, times and timestamps are hashed as the eight little-endian bytes of
//! their stored number, decimals as the shortest big-endian two's complement of theirs, and
//! strings and binaries as they are. NULL is in bucket 0.

use arrow::array::{Array, AsArray, UInt32Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Decimal256Type, Int64Type, UInt64Type};
use datafusion::common::{Result, plan_err};

/// Whether values of this type have a bucket. Floats have none: equal ones can differ in bits.
pub(crate) fn can_bucket(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        Dictionary(_, values) => can_bucket(values),
        Boolean | Date32 | Date64 | Time32(_) | Time64(_) | Timestamp(..) | Duration(_) => true,
        Decimal128(..) | Decimal256(..) | FixedSizeBinary(_) => true,
        Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => true,
        other => other.is_integer(),
    }
}

/// The bucket of each value, below `count`. The result has no NULLs.
pub(crate) fn bucket_of(values: &dyn Array, count: u32) -> Result<UInt32Array> {
    use DataType::*;
    let data_type = values.data_type();
    if count == 0 || !can_bucket(data_type) {
        return plan_err!("values of type {data_type} cannot be put in {count} buckets");
    }
    Ok(match data_type {
        Dictionary(_, plain) => bucket_of(&cast(values, plain)?, count)?,
        Utf8 => buckets(values.as_string::<i32>(), count),
        LargeUtf8 => buckets(values.as_string::<i64>(), count),
        Utf8View => buckets(values.as_string_view(), count),
        Binary => buckets(values.as_binary::<i32>(), count),
        LargeBinary => buckets(values.as_binary::<i64>(), count),
        BinaryView => buckets(values.as_binary_view(), count),
        FixedSizeBinary(_) => buckets(values.as_fixed_size_binary(), count),
        Decimal128(..) => {
            let numbers = values.as_primitive::<Decimal128Type>().iter();
            buckets(numbers.map(|n| n.map(|n| Shortest(n.to_be_bytes()))), count)
        }
        Decimal256(..) => {
            let numbers = values.as_primitive::<Decimal256Type>().iter();
            buckets(numbers.map(|n| n.map(|n| Shortest(n.to_be_bytes()))), count)
        }
        UInt64 => {
            let numbers = values.as_primitive::<UInt64Type>().iter();
            buckets(numbers.map(|n| n.map(u64::to_le_bytes)), count)
        }
        Date32 | Time32(_) => bucket_of(&cast(values, &Int32)?, count)?,
        _ => {
            let numbers = cast(values, &Int64)?;
            let numbers = numbers.as_primitive::<Int64Type>().iter();
            buckets(numbers.map(|n| n.map(i64::to_le_bytes)), count)
        }
    })
}

fn buckets(values: impl IntoIterator<Item = Option<impl AsRef<[u8]>>>, count: u32) -> UInt32Array {
    UInt32Array::from_iter_values(values.into_iter().map(|value| {
        // Reading from a slice cannot fail.
        let hash = value.and_then(|value| murmur3::murmur3_32(&mut value.as_ref(), 0).ok());
        (hash.unwrap_or(0) & 0x7fff_ffff) % count
    }))
}

/// A big-endian number without the leading bytes that only repeat its sign.
struct Shortest<const N: usize>([u8; N]);

impl<const N: usize> AsRef<[u8]> for Shortest<N> {
    fn as_ref(&self) -> &[u8] {
        let mut bytes = self.0.as_slice();
        while let [0x00, 0x00..=0x7f, ..] | [0xff, 0x80..=0xff, ..] = bytes {
            bytes = &bytes[1..];
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use datafusion::common::ScalarValue;

    use super::*;

    #[test]
    fn hashes_equal_the_examples_in_the_iceberg_specification() {
        let count = i32::MAX.unsigned_abs();
        for (value, hash) in [
            (ScalarValue::Int32(Some(34)), 2017239379),
            (ScalarValue::UInt64(Some(34)), 2017239379),
            (ScalarValue::Decimal128(Some(1420), 9, 2), -500754589),
            (ScalarValue::Date32(Some(17486)), -653330422),
            (ScalarValue::from("iceberg"), 1210000089),
            (ScalarValue::new_utf8view("iceberg"), 1210000089),
            (ScalarValue::Binary(Some(vec![0, 1, 2, 3])), -188683207),
            (ScalarValue::Utf8(None), 0),
        ] {
            let buckets = bucket_of(&value.to_array().unwrap(), count).unwrap();
            assert_eq!(buckets.value(0), (hash & i32::MAX) as u32, "{value:?}");
        }
        assert!(bucket_of(&ScalarValue::from(1.0).to_array().unwrap(), 4).is_err());
    }
}
