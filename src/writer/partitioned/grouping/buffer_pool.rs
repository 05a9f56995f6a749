//! Uses a buffer again once its rows are written, because fresh memory costs more than gathering.

use std::collections::VecDeque;

use arrow::buffer::Buffer;
use arrow::datatypes::ArrowNativeType;

/// The buffers that were handed out for one column, oldest first.
#[derive(Default)]
pub(super) struct BufferPool {
    pub(super) values: Buffers,
    pub(super) offsets: Buffers,
}

#[derive(Default)]
pub(super) struct Buffers(VecDeque<Buffer>);

impl Buffers {
    /// `len` values, which are left over from an earlier use.
    pub(super) fn take<T: ArrowNativeType>(&mut self, len: usize) -> Vec<T> {
        let mut values = match self.0.pop_front().map(Buffer::into_vec) {
            Some(Ok(free)) => free,
            Some(Err(in_use)) => {
                self.0.push_front(in_use);
                Vec::new()
            }
            None => Vec::new(),
        };
        if values.capacity() < len || values.capacity() / 2 > len {
            values = vec![T::default(); len + len / 16];
        }
        values.resize(len, T::default());
        values
    }

    pub(super) fn hand_out<T: ArrowNativeType>(&mut self, values: Vec<T>) -> Buffer {
        let buffer = Buffer::from_vec(values);
        self.0.push_back(buffer.clone());
        buffer
    }
}
