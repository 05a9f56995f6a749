//! Labels rows without hashing them, where every key is an integer that varies little in the batch,
//! as months, dates and buckets do.

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::{ArrowNativeType, DataType};

use crate::format::words;

/// Each possible label takes a little memory.
const MAX_BITS: u32 = 16;
/// Keys that are far apart are mostly told by their first rows.
const CHUNK_ROWS: usize = 512;

/// Gives two rows the same label exactly if they have the same `keys`, and returns a number above
/// every label. `None` if the keys do not suit.
pub(super) fn label(keys: &[ArrayRef], labels: &mut Vec<usize>) -> Option<usize> {
    let suits = |key: &ArrayRef| {
        let is_date = matches!(key.data_type(), DataType::Date32 | DataType::Date64);
        (key.data_type().is_integer() || is_date) && key.null_count() == 0
    };
    let rows = keys.first().filter(|_| keys.iter().all(suits))?.len();
    labels.clear();
    labels.resize(rows, 0);
    let add = |bits, key: &ArrayRef| match key.data_type().primitive_width()? {
        1 => add_key::<i8>(key, labels, bits),
        2 => add_key::<i16>(key, labels, bits),
        4 => add_key::<i32>(key, labels, bits),
        _ => add_key::<i64>(key, labels, bits),
    };
    keys.iter().try_fold(0, add).map(|bits| 1 << bits)
}

/// Above the `bits` that the labels have, puts how far each value is from the first, with the sign as
/// the lowest bit. Returns how many bits they have then.
fn add_key<T: ArrowNativeType + Into<i64>>(
    key: &dyn Array,
    labels: &mut [usize],
    bits: u32,
) -> Option<u32> {
    let values = words::<T>(key);
    let (first, mut used): (i64, u64) = ((*values.first()?).into(), 0);
    for (labels, values) in labels.chunks_mut(CHUNK_ROWS).zip(values.chunks(CHUNK_ROWS)) {
        for (label, value) in labels.iter_mut().zip(values) {
            let distance = (*value).into().wrapping_sub(first);
            let distance = ((distance << 1) ^ (distance >> 63)).cast_unsigned();
            used |= distance;
            *label |= (distance << bits) as usize;
        }
        if used >> (MAX_BITS - bits) != 0 {
            return None;
        }
    }
    Some(bits + u64::BITS - used.leading_zeros())
}
