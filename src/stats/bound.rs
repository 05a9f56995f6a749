//! One ordered domain for the values of every ordered type.
//!
//! Bounds of one column compare as Arrow's kernels compare its values. For floats that is the
//! total order: -NaN < -inf, -0.0 < 0.0 and inf < NaN.

use arrow::datatypes::{ArrowPrimitiveType, DataType, Float16Type, TimeUnit, i256};
use datafusion::common::ScalarValue;

type Half = <Float16Type as ArrowPrimitiveType>::Native;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Bound {
    Int(i128),
    Bytes(Box<[u8]>),
    /// Above every value.
    Top,
}

/// Turns float bits into an integer of the same total order, and back.
macro_rules! float_order {
    ($name:ident, $signed:ty, $unsigned:ty) => {
        pub(super) fn $name(bits: $signed) -> $signed {
            bits ^ (((bits >> (<$signed>::BITS - 1)) as $unsigned) >> 1) as $signed
        }
    };
}
float_order!(order_f16, i16, u16);
float_order!(order_f32, i32, u32);
float_order!(order_f64, i64, u64);

const SIGN_BIT: u8 = 0x80;

impl Bound {
    pub(super) fn of_i256(value: i256) -> Self {
        let mut bytes = value.to_be_bytes();
        bytes[0] ^= SIGN_BIT;
        Self::Bytes(bytes.into())
    }

    /// `None` for NULL and for a type without an order.
    pub(crate) fn of(value: &ScalarValue) -> Option<Self> {
        use ScalarValue as S;
        Some(Self::Int(match value {
            S::Boolean(v) => (*v)?.into(),
            S::Int8(v) => (*v)?.into(),
            S::Int16(v) => (*v)?.into(),
            S::Int32(v)
            | S::Date32(v)
            | S::Time32Second(v)
            | S::Time32Millisecond(v)
            | S::Decimal32(v, ..) => (*v)?.into(),
            S::Int64(v)
            | S::Date64(v)
            | S::Time64Microsecond(v)
            | S::Time64Nanosecond(v)
            | S::TimestampSecond(v, _)
            | S::TimestampMillisecond(v, _)
            | S::TimestampMicrosecond(v, _)
            | S::TimestampNanosecond(v, _)
            | S::DurationSecond(v)
            | S::DurationMillisecond(v)
            | S::DurationMicrosecond(v)
            | S::DurationNanosecond(v)
            | S::Decimal64(v, ..) => (*v)?.into(),
            S::UInt8(v) => (*v)?.into(),
            S::UInt16(v) => (*v)?.into(),
            S::UInt32(v) => (*v)?.into(),
            S::UInt64(v) => (*v)?.into(),
            S::Decimal128(v, ..) => (*v)?,
            S::Float16(v) => order_f16((*v)?.to_bits().cast_signed()).into(),
            S::Float32(v) => order_f32((*v)?.to_bits().cast_signed()).into(),
            S::Float64(v) => order_f64((*v)?.to_bits().cast_signed()).into(),
            S::Decimal256(v, ..) => return v.map(Self::of_i256),
            S::Utf8(v) | S::LargeUtf8(v) | S::Utf8View(v) => {
                return Some(Self::Bytes(v.as_ref()?.as_bytes().into()));
            }
            S::Binary(v) | S::LargeBinary(v) | S::BinaryView(v) | S::FixedSizeBinary(_, v) => {
                return Some(Self::Bytes(v.as_deref()?.into()));
            }
            S::Dictionary(_, v) => return Self::of(v),
            _ => return None,
        }))
    }

    /// The value of `data_type` that this bound stands for, if there is one.
    pub(crate) fn to_scalar(&self, data_type: &DataType) -> Option<ScalarValue> {
        match (self, data_type) {
            (_, DataType::Dictionary(key, values)) => {
                let value = Box::new(self.to_scalar(values)?);
                Some(ScalarValue::Dictionary(key.clone(), value))
            }
            (Self::Int(value), _) => int_scalar(*value, data_type),
            (Self::Bytes(bytes), _) => bytes_scalar(bytes, data_type),
            (Self::Top, _) => None,
        }
    }

    /// The least bound above every byte string that starts with `prefix`.
    pub(super) fn after_prefix(prefix: &[u8]) -> Self {
        let Some(last) = prefix.iter().rposition(|byte| *byte < u8::MAX) else {
            return Self::Top;
        };
        let mut bytes: Box<[u8]> = prefix[..=last].into();
        bytes[last] += 1;
        Self::Bytes(bytes)
    }
}

fn int_scalar(value: i128, data_type: &DataType) -> Option<ScalarValue> {
    use {DataType as T, ScalarValue as S, TimeUnit as U};
    let (int, long) = (i32::try_from(value).ok(), i64::try_from(value).ok());
    let scalar = match data_type {
        T::Boolean => S::Boolean(Some(value != 0)),
        T::Int8 => S::Int8(value.try_into().ok()),
        T::Int16 => S::Int16(value.try_into().ok()),
        T::Int32 => S::Int32(int),
        T::Int64 => S::Int64(long),
        T::UInt8 => S::UInt8(value.try_into().ok()),
        T::UInt16 => S::UInt16(value.try_into().ok()),
        T::UInt32 => S::UInt32(value.try_into().ok()),
        T::UInt64 => S::UInt64(value.try_into().ok()),
        T::Float16 => {
            let bits = order_f16(value.try_into().ok()?).cast_unsigned();
            S::Float16(Some(Half::from_bits(bits)))
        }
        T::Float32 => f32::from_bits(order_f32(int?).cast_unsigned()).into(),
        T::Float64 => f64::from_bits(order_f64(long?).cast_unsigned()).into(),
        T::Decimal32(precision, scale) => S::Decimal32(int, *precision, *scale),
        T::Decimal64(precision, scale) => S::Decimal64(long, *precision, *scale),
        T::Decimal128(precision, scale) => S::Decimal128(Some(value), *precision, *scale),
        T::Date32 => S::Date32(int),
        T::Date64 => S::Date64(long),
        T::Time32(U::Second) => S::Time32Second(int),
        T::Time32(U::Millisecond) => S::Time32Millisecond(int),
        T::Time64(U::Microsecond) => S::Time64Microsecond(long),
        T::Time64(U::Nanosecond) => S::Time64Nanosecond(long),
        T::Timestamp(U::Second, zone) => S::TimestampSecond(long, zone.clone()),
        T::Timestamp(U::Millisecond, zone) => S::TimestampMillisecond(long, zone.clone()),
        T::Timestamp(U::Microsecond, zone) => S::TimestampMicrosecond(long, zone.clone()),
        T::Timestamp(U::Nanosecond, zone) => S::TimestampNanosecond(long, zone.clone()),
        T::Duration(U::Second) => S::DurationSecond(long),
        T::Duration(U::Millisecond) => S::DurationMillisecond(long),
        T::Duration(U::Microsecond) => S::DurationMicrosecond(long),
        T::Duration(U::Nanosecond) => S::DurationNanosecond(long),
        _ => return None,
    };
    (!scalar.is_null()).then_some(scalar)
}

fn bytes_scalar(bytes: &[u8], data_type: &DataType) -> Option<ScalarValue> {
    use {DataType as T, ScalarValue as S};
    let text = || String::from_utf8(bytes.to_vec()).ok();
    Some(match data_type {
        T::Utf8 => S::Utf8(Some(text()?)),
        T::LargeUtf8 => S::LargeUtf8(Some(text()?)),
        T::Utf8View => S::Utf8View(Some(text()?)),
        T::Binary => S::Binary(Some(bytes.to_vec())),
        T::LargeBinary => S::LargeBinary(Some(bytes.to_vec())),
        T::BinaryView => S::BinaryView(Some(bytes.to_vec())),
        T::FixedSizeBinary(width) if usize::try_from(*width) == Ok(bytes.len()) => {
            S::FixedSizeBinary(*width, Some(bytes.to_vec()))
        }
        T::Decimal256(precision, scale) => {
            let mut bytes = <[u8; 32]>::try_from(bytes).ok()?;
            bytes[0] ^= SIGN_BIT;
            S::Decimal256(Some(i256::from_be_bytes(bytes)), *precision, *scale)
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_keep_the_total_order_and_convert_back() {
        let floats = [
            -f64::NAN,
            f64::NEG_INFINITY,
            -1.0,
            -0.0,
            0.0,
            5e-324,
            f64::NAN,
        ];
        let wide = [i256::MIN, i256::MINUS_ONE, i256::ZERO, i256::MAX];
        for ascending in [
            floats.map(ScalarValue::from).to_vec(),
            wide.map(|v| ScalarValue::Decimal256(Some(v), 76, 0))
                .to_vec(),
            ["", "\0", "a", "é"].map(ScalarValue::from).to_vec(),
        ] {
            let bounds: Vec<_> = ascending.iter().filter_map(Bound::of).collect();
            assert!(bounds.is_sorted_by(|a, b| a < b));
            let data_type = ascending[0].data_type();
            let back = bounds
                .iter()
                .filter_map(|bound| bound.to_scalar(&data_type));
            assert_eq!(back.collect::<Vec<_>>(), ascending);
        }
    }

    #[test]
    fn the_bound_after_a_prefix_carries() {
        assert_eq!(Bound::after_prefix(b"a\xff"), Bound::Bytes((*b"b").into()));
        assert_eq!(Bound::after_prefix(b"\xff\xff"), Bound::Top);
    }
}
