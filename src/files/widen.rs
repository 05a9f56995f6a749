//! Finds a type that holds the values of two types.
//!
//! DataFusion's coercion rules will not do: they make text of numbers, round decimals to floats and
//! take the coarser of two time units. Two widenings here hold most values but not all, and
//! `convert` checks each: integers to `Float64`, and times to a finer unit.

use std::sync::Arc;

use arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, Field, FieldRef, Fields, TimeUnit,
};

/// `None` if the types clash.
pub(super) fn widen(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        (Dictionary(_, values), _) => widen(values, b)?,
        (_, Dictionary(_, values)) => widen(a, values)?,
        _ if a.is_numeric() && b.is_numeric() => widen_numbers(a, b)?,
        _ if a.is_string() && b.is_string() => [LargeUtf8, Utf8View, Utf8]
            .into_iter()
            .find(|wide| wide == a || wide == b)?,
        _ if is_binary(a) && is_binary(b) => [LargeBinary, BinaryView]
            .into_iter()
            .find(|wide| wide == a || wide == b)
            .unwrap_or(Binary),
        (Date32, Date64) | (Date64, Date32) => Date64,
        (Date32, Timestamp(unit, None)) | (Timestamp(unit, None), Date32) => Timestamp(*unit, None),
        (Date64, Timestamp(unit, None)) | (Timestamp(unit, None), Date64) => {
            Timestamp(TimeUnit::Millisecond.max(*unit), None)
        }
        (Timestamp(a_unit, a_zone), Timestamp(b_unit, b_zone)) => {
            let zone = match (a_zone, b_zone) {
                _ if a_zone == b_zone => a_zone.clone(),
                (Some(_), Some(_)) => Some("UTC".into()),
                // A wall-clock time is not an instant.
                _ => return None,
            };
            Timestamp(*a_unit.max(b_unit), zone)
        }
        (Time32(a) | Time64(a), Time32(b) | Time64(b)) => match *a.max(b) {
            unit @ (TimeUnit::Second | TimeUnit::Millisecond) => Time32(unit),
            unit => Time64(unit),
        },
        (Duration(a), Duration(b)) => Duration(*a.max(b)),
        (Struct(a), Struct(b)) => Struct(widen_struct(a, b)?),
        (Map(a, _), Map(b, _)) => Map(widen_entries(a, b)?, false),
        _ => {
            let item = widen_field(list_item(a)?, list_item(b)?)?;
            match (a, b) {
                (FixedSizeList(_, a), FixedSizeList(_, b)) if a == b => FixedSizeList(item, *a),
                (LargeList(_), _) | (_, LargeList(_)) => LargeList(item),
                _ => List(item),
            }
        }
    })
}

/// Has the name of `a`.
pub(super) fn widen_field(a: &Field, b: &Field) -> Option<FieldRef> {
    let data_type = widen(a.data_type(), b.data_type())?;
    let is_nullable = |field: &Field| field.is_nullable() || field.data_type().is_null();
    let field = Field::new(a.name(), data_type, is_nullable(a) || is_nullable(b));
    // An extension type holds only for its own storage type.
    let is_same = a.metadata() == b.metadata() && a.data_type() == b.data_type();
    Some(Arc::new(match is_same {
        true => field.with_metadata(a.metadata().clone()),
        false => field,
    }))
}

pub(super) fn list_item(data_type: &DataType) -> Option<&FieldRef> {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            Some(item)
        }
        _ => None,
    }
}

fn is_binary(data_type: &DataType) -> bool {
    use DataType::{Binary, BinaryView, FixedSizeBinary, LargeBinary};
    matches!(
        data_type,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_)
    )
}

fn widen_struct(a: &Fields, b: &Fields) -> Option<Fields> {
    let nullable = |field: &FieldRef| Arc::new(field.as_ref().clone().with_nullable(true));
    let mut fields = Vec::new();
    for field in a {
        fields.push(match b.find(field.name()) {
            Some((_, other)) => widen_field(field, other)?,
            None => nullable(field),
        });
    }
    let added = b.iter().filter(|field| a.find(field.name()).is_none());
    fields.extend(added.map(nullable));
    Some(fields.into())
}

/// Writers name a map's key and value differently, so these match by position.
fn widen_entries(a: &Field, b: &Field) -> Option<FieldRef> {
    let (DataType::Struct(a_parts), DataType::Struct(b_parts)) = (a.data_type(), b.data_type())
    else {
        return None;
    };
    let parts = a_parts.iter().zip(b_parts).map(|(a, b)| widen_field(a, b));
    let entries = DataType::Struct(parts.collect::<Option<Fields>>()?);
    Some(Arc::new(Field::new(a.name(), entries, false)))
}

fn widen_numbers(a: &DataType, b: &DataType) -> Option<DataType> {
    let wider = if a.primitive_width() >= b.primitive_width() {
        a
    } else {
        b
    };
    match (digits(a), digits(b)) {
        (None, None) => Some(wider.clone()),
        // No float is exactly 0.1.
        (Some((_, scale)), None) | (None, Some((_, scale))) => {
            (scale == 0).then_some(DataType::Float64)
        }
        _ if a.is_signed_integer() && b.is_signed_integer() => Some(wider.clone()),
        _ if a.is_unsigned_integer() && b.is_unsigned_integer() => Some(wider.clone()),
        _ if a.is_integer() && b.is_integer() && ![a, b].contains(&&DataType::UInt64) => {
            Some(DataType::Int64)
        }
        (Some((a_whole, a_scale)), Some((b_whole, b_scale))) => {
            let scale = a_scale.max(b_scale);
            let precision = u8::try_from(a_whole.max(b_whole) + i16::from(scale)).ok()?;
            if precision <= DECIMAL128_MAX_PRECISION {
                Some(DataType::Decimal128(precision, scale))
            } else {
                (precision <= DECIMAL256_MAX_PRECISION)
                    .then_some(DataType::Decimal256(precision, scale))
            }
        }
    }
}

/// The digits before and after the decimal point, or `None` for a float.
fn digits(number: &DataType) -> Option<(i16, i8)> {
    use DataType::*;
    Some(match number {
        Int8 | UInt8 => (3, 0),
        Int16 | UInt16 => (5, 0),
        Int32 | UInt32 => (10, 0),
        Int64 => (19, 0),
        UInt64 => (20, 0),
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => (i16::from(*precision) - i16::from(*scale), *scale),
        _ => return None,
    })
}
