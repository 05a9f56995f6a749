//! The size of strings and binary values before compression.

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;

/// About how many bytes the values of `array` take. Zero for other types.
pub(super) fn value_bytes(array: &dyn Array) -> u64 {
    let bytes = match array.data_type() {
        DataType::Utf8View => array.as_string_view().total_bytes_len(),
        DataType::BinaryView => array.as_binary_view().total_bytes_len(),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Binary | DataType::LargeBinary => {
            array.to_data().get_slice_memory_size().unwrap_or(0)
        }
        _ => 0,
    };
    bytes as u64
}
