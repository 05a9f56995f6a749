//! Converts a file's column to the table's type, matching nested fields by name.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, FixedSizeListArray, GenericListArray, MapArray,
    OffsetSizeTrait, RecordBatch, StringArray, StructArray, UInt64Array, new_null_array,
};
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::{CastOptions, cast, cast_with_options, filter, take};
use arrow::datatypes::{DataType, FieldRef, SchemaRef, TimeUnit};
use arrow::error::ArrowError;
use arrow::util::display::array_value_to_string;
use datafusion::error::Result;

use super::widen::list_item;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Conversion {
    /// To a type from `widen`: a value that would change is an error.
    Exact,
    /// To a type that the user gave: numbers and times are rounded as by `CAST`.
    Cast,
}

/// Never makes a NULL of a value.
pub(super) fn convert(
    array: &ArrayRef,
    to: &DataType,
    how: Conversion,
) -> Result<ArrayRef, ArrowError> {
    use DataType::*;
    let from = array.data_type();
    Ok(match (from, to, list_item(from)) {
        _ if from == to => Arc::clone(array),
        (Null, ..) => new_null_array(to, array.len()),
        (Dictionary(_, values), ..) => convert(&strict_cast(array, values)?, to, how)?,
        (Struct(_), Struct(fields), _) => {
            let array = array.as_struct();
            let child = |field: &FieldRef| match array.column_by_name(field.name()) {
                Some(child) => convert(child, field.data_type(), how),
                None => Ok(new_null_array(field.data_type(), array.len())),
            };
            let children = fields.iter().map(child).collect::<Result<_, _>>()?;
            let (fields, nulls) = (fields.clone(), array.nulls().cloned());
            let converted = StructArray::try_new_with_length(fields, children, nulls, array.len());
            Arc::new(converted?)
        }
        (Map(..), Map(entries, is_sorted), _) => convert_map(array, entries, *is_sorted, how)?,
        (_, List(item), Some(old)) => {
            convert_items::<i32>(&strict_cast(array, &List(nullable(old)))?, item, how)?
        }
        (_, LargeList(item), Some(old)) => {
            convert_items::<i64>(&strict_cast(array, &LargeList(nullable(old)))?, item, how)?
        }
        (_, FixedSizeList(item, size), Some(old)) => {
            let lists = strict_cast(array, &FixedSizeList(nullable(old), *size))?;
            let lists = lists.as_fixed_size_list();
            let items = convert(lists.values(), item.data_type(), how)?;
            let (item, nulls) = (Arc::clone(item), lists.nulls().cloned());
            Arc::new(FixedSizeListArray::try_new(item, *size, items, nulls)?)
        }
        (Date32 | Date64, Timestamp(..), _) => {
            // Arrow 58's direct cast does not check for overflow.
            let coarse = strict_cast(array, &Timestamp(TimeUnit::Millisecond, None))?;
            strict_cast(&coarse, to)?
        }
        (Utf8, ..) if to.is_integer() => {
            // pandas writes 2.0 in a column of integers that has a NULL.
            let values = array.as_string::<i32>().iter();
            let whole: StringArray = values.map(|v| v.map(without_zero_fraction)).collect();
            strict_cast(&whole, to)?
        }
        (_, Float64, _) if how == Conversion::Exact && !from.is_floating() => exact_floats(array)?,
        _ => strict_cast(array, to)?,
    })
}

/// Casts `columns` to `schema`. Each row with a value that does not fit goes to `reject`, with the
/// cause, and is left out unless that fails.
pub(super) fn cast_rows(
    columns: &[ArrayRef],
    schema: &SchemaRef,
    reject: &mut dyn FnMut(usize, String) -> Result<()>,
) -> Result<RecordBatch> {
    let cast_all = |columns: &[ArrayRef]| -> Vec<Result<ArrayRef, ArrowError>> {
        (columns.iter().zip(schema.fields()))
            .map(|(column, field)| convert(column, field.data_type(), Conversion::Cast))
            .collect()
    };
    let mut converted = cast_all(columns);
    let failed: Vec<_> = (0..columns.len())
        .filter(|column| converted[*column].is_err())
        .map(|column| (&columns[column], schema.field(column)))
        .collect();
    if let Some((first, _)) = failed.first() {
        let mut keep = vec![true; first.len()];
        for (row, keep) in keep.iter_mut().enumerate() {
            for (column, field) in &failed {
                // A slice of a list would keep the other rows' items.
                let value = take(column.as_ref(), &UInt64Array::from(vec![row as u64]), None)?;
                let (name, to) = (field.name(), field.data_type());
                if convert(&value, to, Conversion::Cast).is_err() {
                    let text: String = array_value_to_string(&value, 0)?.chars().take(40).collect();
                    reject(row, format!("{text:?} in column {name:?} is not {to}"))?;
                    *keep = false;
                    break;
                }
            }
        }
        let keep = BooleanArray::from(keep);
        let kept = columns.iter().map(|column| filter(column.as_ref(), &keep));
        converted = cast_all(&kept.collect::<Result<Vec<_>, _>>()?);
    }
    let converted = converted.into_iter().collect::<Result<_, _>>()?;
    Ok(RecordBatch::try_new(Arc::clone(schema), converted)?)
}

fn strict_cast(array: &dyn Array, to: &DataType) -> Result<ArrayRef, ArrowError> {
    let options = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    cast_with_options(array, to, &options)
}

fn nullable(field: &FieldRef) -> FieldRef {
    Arc::new(field.as_ref().clone().with_nullable(true))
}

fn convert_items<O: OffsetSizeTrait>(
    lists: &ArrayRef,
    item: &FieldRef,
    how: Conversion,
) -> Result<ArrayRef, ArrowError> {
    let lists = lists.as_list::<O>();
    let items = convert(lists.values(), item.data_type(), how)?;
    let (offsets, nulls) = (lists.offsets().clone(), lists.nulls().cloned());
    let converted = GenericListArray::try_new(Arc::clone(item), offsets, items, nulls)?;
    Ok(Arc::new(converted))
}

fn convert_map(
    maps: &ArrayRef,
    entries: &FieldRef,
    is_sorted: bool,
    how: Conversion,
) -> Result<ArrayRef, ArrowError> {
    let DataType::Struct(parts) = entries.data_type() else {
        return Err(ArrowError::CastError(format!("{entries} is not a map's")));
    };
    let maps = maps.as_map();
    let columns = (maps.entries().columns().iter().zip(parts))
        .map(|(column, part)| convert(column, part.data_type(), how));
    let pairs = StructArray::try_new(parts.clone(), columns.collect::<Result<_, _>>()?, None)?;
    let (offsets, nulls) = (maps.offsets().clone(), maps.nulls().cloned());
    let converted = MapArray::try_new(Arc::clone(entries), offsets, pairs, nulls, is_sorted)?;
    Ok(Arc::new(converted))
}

fn exact_floats(integers: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let floats = strict_cast(integers, &DataType::Float64)?;
    let changed = distinct(integers, &cast(&floats, integers.data_type())?)?;
    match changed.values().set_indices().next() {
        None => Ok(floats),
        Some(row) => {
            let value = array_value_to_string(integers, row)?;
            Err(ArrowError::CastError(format!("{value} would be rounded")))
        }
    }
}

fn without_zero_fraction(number: &str) -> &str {
    match number.split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole,
        _ => number,
    }
}
