//! A value as the table format shows it: long lists and binary values are shortened.

use std::fmt::Write;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use arrow::util::display::{ArrayFormatter, FormatOptions};

/// A longer list shows its first items and its length.
const MAX_LIST_ITEMS: usize = 8;
const FIRST_LIST_ITEMS: usize = 3;
/// Enough for a SHA-256 digest.
const MAX_BYTES: usize = 32;
const FIRST_BYTES: usize = 8;

pub fn cell_text(array: &dyn Array, row: usize) -> Result<String, ArrowError> {
    if array.is_null(row) {
        return Ok("NULL".to_owned());
    }
    Ok(match array.data_type() {
        DataType::List(_) => list(&array.as_list::<i32>().value(row))?,
        DataType::LargeList(_) => list(&array.as_list::<i64>().value(row))?,
        DataType::FixedSizeList(..) => list(&array.as_fixed_size_list().value(row))?,
        DataType::Binary => bytes(array.as_binary::<i32>().value(row)),
        DataType::LargeBinary => bytes(array.as_binary::<i64>().value(row)),
        DataType::BinaryView => bytes(array.as_binary_view().value(row)),
        DataType::FixedSizeBinary(_) => bytes(array.as_fixed_size_binary().value(row)),
        DataType::Struct(fields) => {
            let mut parts = Vec::new();
            for (field, column) in fields.iter().zip(array.as_struct().columns()) {
                parts.push(format!("{}: {}", field.name(), cell_text(column, row)?));
            }
            format!("{{{}}}", parts.join(", "))
        }
        _ => {
            let options = FormatOptions::new().with_null("NULL");
            (ArrayFormatter::try_new(array, &options)?.value(row)).try_to_string()?
        }
    })
}

fn list(items: &ArrayRef) -> Result<String, ArrowError> {
    let is_long = items.len() > MAX_LIST_ITEMS;
    let shown = if is_long {
        FIRST_LIST_ITEMS
    } else {
        items.len()
    };
    let shown: Result<Vec<_>, _> = (0..shown).map(|item| cell_text(items, item)).collect();
    let shown = shown?.join(", ");
    Ok(match is_long {
        true => format!("[{shown}, … {} items]", items.len()),
        false => format!("[{shown}]"),
    })
}

fn bytes(value: &[u8]) -> String {
    let hex = |bytes: &[u8]| {
        bytes.iter().fold(String::new(), |mut hex, byte| {
            let _ = write!(hex, "{byte:02x}");
            hex
        })
    };
    match value.len() {
        ..=MAX_BYTES => hex(value),
        length => format!("{}… {length} bytes", hex(&value[..FIRST_BYTES])),
    }
}
