//! Reads and copies the strings of a column, whether it has offsets or views.

use std::ops::Range;

use arrow::array::{ByteView, MAX_INLINE_VIEW_LEN, StringArray, StringViewArray};
use arrow::buffer::Buffer;
use arrow::datatypes::ToByteSlice;

use super::prefetch;

pub(super) trait Text: Copy {
    fn length(&self, row: usize) -> usize;
    /// A string with whatever follows it in its buffer, and its length.
    fn value(&self, row: usize) -> (&[u8], usize);
    fn prefetch_lengths(&self, rows: Range<usize>);
    fn prefetch_bytes(&self, rows: Range<usize>);
}

#[derive(Clone, Copy)]
pub(super) struct Strings<'p> {
    offsets: &'p [i32],
    bytes: &'p [u8],
}

impl<'p> Strings<'p> {
    pub(super) fn of(array: &'p StringArray) -> Self {
        Self {
            offsets: array.value_offsets(),
            bytes: array.value_data(),
        }
    }
}

impl Text for Strings<'_> {
    #[inline]
    fn length(&self, row: usize) -> usize {
        (self.offsets[row + 1] - self.offsets[row]) as usize
    }

    #[inline]
    fn value(&self, row: usize) -> (&[u8], usize) {
        (&self.bytes[self.offsets[row] as usize..], self.length(row))
    }

    fn prefetch_lengths(&self, rows: Range<usize>) {
        prefetch(&self.offsets[rows]);
    }

    fn prefetch_bytes(&self, rows: Range<usize>) {
        let [first, end] = [rows.start, rows.end].map(|row| self.offsets[row] as usize);
        prefetch(&self.bytes[first..end]);
    }
}

/// A view is a length, and then up to 12 bytes of text, or a prefix, a buffer and an offset.
#[derive(Clone, Copy)]
pub(super) struct Views<'p> {
    views: &'p [u128],
    buffers: &'p [Buffer],
}

impl<'p> Views<'p> {
    pub(super) fn of(array: &'p StringViewArray) -> Self {
        Self {
            views: array.views(),
            buffers: array.data_buffers(),
        }
    }
}

impl Text for Views<'_> {
    #[inline]
    fn length(&self, row: usize) -> usize {
        ByteView::from(self.views[row]).length as usize
    }

    #[inline]
    fn value(&self, row: usize) -> (&[u8], usize) {
        let view = ByteView::from(self.views[row]);
        let from = match view.length {
            0..=MAX_INLINE_VIEW_LEN => &self.views.to_byte_slice()[16 * row + 4..],
            _ => &self.buffers[view.buffer_index as usize].as_slice()[view.offset as usize..],
        };
        (from, view.length as usize)
    }

    fn prefetch_lengths(&self, rows: Range<usize>) {
        prefetch(&self.views[rows]);
    }

    fn prefetch_bytes(&self, rows: Range<usize>) {
        // Larger buffers than this are likely shared with other rows.
        let held: usize = self.buffers.iter().map(Buffer::len).sum();
        if held <= 4 * size_of_val(&self.views[rows]) {
            self.buffers.iter().for_each(|buffer| prefetch(buffer));
        }
    }
}

/// Copies `rows` to `to` from `at` on, and returns where they end. A copy of fixed size is faster than
/// an exact one, and what it adds after a value is overwritten by the run's later ones.
pub(super) fn copy<const SIZE: usize, T: Text>(
    text: T,
    rows: &[u32],
    ends: &mut [i32],
    to: &mut [u8],
    mut at: usize,
) -> usize {
    for (row, end) in rows.iter().zip(ends) {
        let ((from, length), to) = (text.value(*row as usize), &mut to[at..]);
        match (from.first_chunk::<SIZE>(), to.first_chunk_mut::<SIZE>()) {
            (Some(from), Some(to)) if length <= SIZE => *to = *from,
            _ => copy_exactly(&from[..length], to),
        }
        at += length;
        *end = at as i32;
    }
    at
}

/// Inlined, it would be merged with the copy of fixed size into one of any size.
#[inline(never)]
fn copy_exactly(from: &[u8], to: &mut [u8]) {
    to[..from.len()].copy_from_slice(from);
}
