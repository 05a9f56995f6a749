//! Puts the rows of a column, which is in several pieces, in the order of their groups.
//!
//! A flat column is read from start to end and dealt out. Picking each group's rows instead would
//! wait for memory at almost every value.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, StringArray, StringViewArray, UInt32Array, make_array,
};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::{concat, take};
use arrow::datatypes::{ArrowNativeType, DataType, ToByteSlice};
use datafusion::common::{Result, exec_datafusion_err};

/// The buffers that were handed out for one column, oldest first. Each is used again once its rows
/// are written, because fresh memory costs more than dealing does.
#[derive(Default)]
pub(super) struct Spare {
    values: Buffers,
    offsets: Buffers,
}

#[derive(Default)]
struct Buffers(VecDeque<Buffer>);

impl Buffers {
    /// `len` values, which are left over from an earlier use.
    fn take<T: ArrowNativeType>(&mut self, len: usize) -> Vec<T> {
        let mut values = match self.0.pop_front().map(Buffer::into_vec) {
            Some(Ok(free)) => free,
            Some(Err(in_use)) => {
                self.0.push_front(in_use);
                Vec::new()
            }
            None => Vec::new(),
        };
        if values.capacity() < len || values.capacity() / 2 > len {
            values = Vec::with_capacity(len + len / 16);
        }
        values.resize(len, T::default());
        values
    }

    fn hand_out<T: ArrowNativeType>(&mut self, values: Vec<T>) -> Buffer {
        let buffer = Buffer::from_vec(values);
        self.0.push_back(buffer.clone());
        buffer
    }
}

pub(super) struct Dealer<'a> {
    /// Where each row goes, and its group. Here groups are numbered in the order that they come out.
    pub(super) places: &'a [u32],
    pub(super) groups: &'a [u32],
    pub(super) group_count: usize,
    /// The row that goes to each place.
    pub(super) sources: OnceCell<UInt32Array>,
}

impl Dealer<'_> {
    /// There is at least one of `pieces`. String views come out as `Utf8`.
    pub(super) fn column(&self, pieces: &[&dyn Array], spare: &mut Spare) -> Result<ArrayRef> {
        let (data_type, buffers) = (pieces[0].data_type(), &mut spare.values);
        let values = match (data_type, data_type.primitive_width()) {
            (DataType::Utf8, _) => return self.text(pieces, spare, |it| strings(it.as_string())),
            (DataType::Utf8View, _) => {
                return self.text(pieces, spare, |it| views(it.as_string_view()));
            }
            (_, Some(1)) => self.words::<u8>(pieces, buffers),
            (_, Some(2)) => self.words::<u16>(pieces, buffers),
            (_, Some(4)) => self.words::<u32>(pieces, buffers),
            (DataType::Decimal128(..), _) => self.words::<i128>(pieces, buffers),
            // An interval is aligned by its parts.
            (other, Some(8)) if !matches!(other, DataType::Interval(_)) => {
                self.words::<u64>(pieces, buffers)
            }
            _ => return Ok(take(&concat(pieces)?, self.sources(), None)?),
        };
        let data = ArrayData::builder(data_type.clone())
            .len(self.places.len())
            .add_buffer(values)
            .nulls(self.nulls(pieces));
        Ok(make_array(data.build()?))
    }

    /// Each piece with the position of its first row.
    fn numbered<'p>(pieces: &[&'p dyn Array]) -> impl Iterator<Item = (&'p dyn Array, usize)> {
        pieces.iter().scan(0, |next, piece| {
            *next += piece.len();
            Some((*piece, *next - piece.len()))
        })
    }

    fn words<T: ArrowNativeType>(&self, pieces: &[&dyn Array], buffers: &mut Buffers) -> Buffer {
        let mut dealt = buffers.take::<T>(self.places.len());
        for (piece, first) in Self::numbered(pieces) {
            let data = piece.to_data();
            let words = ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len());
            for (word, place) in words.iter().zip(&self.places[first..]) {
                dealt[*place as usize] = *word;
            }
        }
        buffers.hand_out(dealt)
    }

    fn text<'p, I: Iterator<Item = Text<'p>>>(
        &self,
        pieces: &[&'p dyn Array],
        spare: &mut Spare,
        values: impl Fn(&'p dyn Array) -> I,
    ) -> Result<ArrayRef> {
        let mut sizes = vec![0; self.group_count];
        for (piece, first) in Self::numbered(pieces) {
            for (value, group) in values(piece).zip(&self.groups[first..]) {
                sizes[*group as usize] += value.length;
            }
        }
        let mut total = 0;
        let mut room = Vec::from_iter(sizes.into_iter().map(|size| {
            total += size;
            total - size..total
        }));
        i32::try_from(total)
            .map_err(|_| exec_datafusion_err!("a batch has too much text to partition"))?;
        let mut offsets = spare.offsets.take::<i32>(self.places.len() + 1);
        let mut dealt = spare.values.take::<u8>(total);
        offsets[0] = 0;
        for (piece, first) in Self::numbered(pieces) {
            let (values, ends) = (values(piece), &mut offsets[1..]);
            match total / self.places.len() {
                0..8 => self.copy::<12>(values, first, &mut room, ends, &mut dealt),
                8..20 => self.copy::<32>(values, first, &mut room, ends, &mut dealt),
                _ => self.copy::<64>(values, first, &mut room, ends, &mut dealt),
            }
        }
        let offsets = OffsetBuffer::new(spare.offsets.hand_out(offsets).into());
        let (bytes, nulls) = (spare.values.hand_out(dealt), self.nulls(pieces));
        Ok(Arc::new(StringArray::try_new(offsets, bytes, nulls)?))
    }

    /// `room` is the part of `dealt` that each group has yet to fill. A copy of fixed size is faster
    /// than an exact one, and what it adds after a value is overwritten by the group's later ones.
    fn copy<'p, const SIZE: usize>(
        &self,
        values: impl Iterator<Item = Text<'p>>,
        first: usize,
        room: &mut [Range<usize>],
        ends: &mut [i32],
        dealt: &mut [u8],
    ) {
        let rows = self.places[first..].iter().zip(&self.groups[first..]);
        for (Text { from, length }, (place, group)) in values.zip(rows) {
            let room = &mut room[*group as usize];
            let to = &mut dealt[room.clone()];
            match (from.first_chunk::<SIZE>(), to.first_chunk_mut::<SIZE>()) {
                (Some(from), Some(to)) if length <= SIZE => *to = *from,
                _ => to[..length].copy_from_slice(&from[..length]),
            }
            room.start += length;
            ends[*place as usize] = room.start as i32;
        }
    }

    fn nulls(&self, pieces: &[&dyn Array]) -> Option<NullBuffer> {
        pieces.iter().find(|piece| piece.null_count() > 0)?;
        let mut is_valid = vec![true; self.places.len()];
        for (piece, first) in Self::numbered(pieces) {
            let rows = piece.nulls().into_iter().flatten();
            for (valid, place) in rows.zip(&self.places[first..]) {
                is_valid[*place as usize] = valid;
            }
        }
        Some(is_valid.into())
    }

    fn sources(&self) -> &UInt32Array {
        self.sources.get_or_init(|| {
            let mut sources = vec![0; self.places.len()];
            for (row, place) in self.places.iter().enumerate() {
                sources[*place as usize] = row as u32;
            }
            sources.into()
        })
    }
}

/// A string, and whatever follows it in its buffer.
struct Text<'p> {
    from: &'p [u8],
    length: usize,
}

fn strings(array: &StringArray) -> impl Iterator<Item = Text<'_>> {
    let bytes = array.value_data();
    array.value_offsets().windows(2).map(move |ends| Text {
        from: &bytes[ends[0] as usize..],
        length: (ends[1] - ends[0]) as usize,
    })
}

/// A view is a length, and then up to 12 bytes of text, or a prefix, a buffer and an offset.
fn views(array: &StringViewArray) -> impl Iterator<Item = Text<'_>> {
    let (bytes, buffers) = (array.views().to_byte_slice(), array.data_buffers());
    array.views().iter().enumerate().map(move |(row, view)| {
        let length = *view as u32 as usize;
        let from = match length {
            0..=12 => &bytes[16 * row + 4..],
            _ => &buffers[(view >> 64) as u32 as usize].as_slice()[(view >> 96) as usize..],
        };
        Text { from, length }
    })
}
