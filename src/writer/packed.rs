//! Prepares packed structs for Lance's encoder.
//!
//! Their fields have no validity of their own, and the packed struct encoders of Lance 14 fail or
//! panic on a field that has any. A NULL field is refused, unless the struct is NULL too.

use arrow::array::{ArrayData, ArrayRef, make_array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use lance_arrow::FieldExt;

/// `column` with no validity inside its packed structs.
pub(super) fn packable(column: ArrayRef, field: &Field) -> Result<ArrayRef, ArrowError> {
    if !has_packed_struct(field) {
        return Ok(column);
    }
    Ok(make_array(prepare(column.to_data(), field, None, None)?))
}

fn children(field: &Field) -> &[FieldRef] {
    use DataType::*;
    match field.data_type() {
        Struct(fields) => &fields[..],
        List(item) | LargeList(item) | FixedSizeList(item, _) | Map(item, _) => {
            std::slice::from_ref(item)
        }
        _ => &[],
    }
}

fn has_packed_struct(field: &Field) -> bool {
    field.is_packed_struct() || children(field).iter().any(|child| has_packed_struct(child))
}

/// `hidden` marks the values under a NULL parent. `packed_field` names the field of a packed struct
/// that `data` is, or is a part of.
fn prepare(
    data: ArrayData,
    field: &Field,
    hidden: Option<&NullBuffer>,
    packed_field: Option<&str>,
) -> Result<ArrayData, ArrowError> {
    let mut nulls = data.nulls().cloned();
    if let Some(name) = packed_field
        && let Some(nulls) = nulls.take().filter(|nulls| nulls.null_count() > 0)
        && !hidden.is_some_and(|hidden| hidden.contains(&nulls))
    {
        return Err(ArrowError::CastError(format!(
            "field \"{name}\" of a packed struct cannot be NULL"
        )));
    }
    let hidden = NullBuffer::union(hidden, nulls.as_ref());
    let hidden = match field.data_type() {
        DataType::Struct(_) => hidden,
        DataType::FixedSizeList(_, size) => hidden.map(|hidden| hidden.expand(*size as usize)),
        _ => None,
    };
    let mut child_data = data.child_data().to_vec();
    for (values, child) in child_data.iter_mut().zip(children(field)) {
        let name = packed_field.or(field.is_packed_struct().then_some(child.name().as_str()));
        if name.is_some() || has_packed_struct(child) {
            *values = prepare(values.clone(), child, hidden.as_ref(), name)?;
        }
    }
    let builder = data.into_builder().nulls(nulls);
    builder.child_data(child_data).build()
}
