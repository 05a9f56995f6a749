//! The sizes and buffers of Arrow arrays, as writers need them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, OffsetSizeTrait, RecordBatch};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{ArrowNativeType, DataType};
use lance_arrow::deepcopy::deep_copy_array_sliced;

/// The bytes of an array's own rows, without the rest of the buffers that it is a slice of.
pub(crate) fn used_bytes(array: &dyn Array) -> usize {
    match array.data_type() {
        DataType::List(_) => items_bytes(
            array.as_list::<i32>().offsets(),
            array.as_list::<i32>().values(),
        ),
        DataType::LargeList(_) => items_bytes(
            array.as_list::<i64>().offsets(),
            array.as_list::<i64>().values(),
        ),
        DataType::Map(..) => items_bytes(array.as_map().offsets(), array.as_map().entries()),
        DataType::Struct(_) => array
            .as_struct()
            .columns()
            .iter()
            .map(|field| used_bytes(field))
            .sum(),
        _ => {
            let used = array.to_data().get_slice_memory_size();
            used.unwrap_or_else(|_| array.get_array_memory_size())
        }
    }
}

/// Copies a short slice out of a long array. Lance sizes pages by whole buffers, so it would make
/// a page of each such slice.
pub(crate) fn without_slack(array: &ArrayRef) -> ArrayRef {
    const SHORT: usize = 4 << 20;
    let used = used_bytes(array);
    if used < SHORT && array.get_buffer_memory_size() > 2 * used + 1024 {
        deep_copy_array_sliced(array)
    } else {
        Arc::clone(array)
    }
}

fn items_bytes<O: OffsetSizeTrait>(offsets: &[O], items: &dyn Array) -> usize {
    let [first, end] = [offsets.first(), offsets.last()].map(|at| at.map_or(0, |at| at.as_usize()));
    size_of_val(offsets) + used_bytes(&items.slice(first, end - first))
}

pub(crate) fn batch_bytes(batch: &RecordBatch) -> usize {
    batch
        .columns()
        .iter()
        .map(|column| used_bytes(column))
        .sum()
}

/// The values of a primitive array of `T`'s width.
pub(crate) fn words<T: ArrowNativeType>(array: &dyn Array) -> ScalarBuffer<T> {
    let data = array.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}
