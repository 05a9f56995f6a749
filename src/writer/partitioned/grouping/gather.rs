//! Puts the rows of a column, which is in several pieces, in the order of their groups.
//!
//! A flat column is gathered block by block, so that what is read stays in the processor's cache,
//! and each group's share of a block is written in one go.
//!
//! With Arrow's `take` and `interleave` in place of this module and `text`, a whole `INSERT` of 3 million
//! rows of 17 columns into 64 interleaved partitions takes 13 to 16% longer.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, StringArray, UInt32Array, make_array};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::compute::{concat, take};
use arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::common::{Result, exec_datafusion_err};

use super::text::{Strings, Text, Views, copy};
use super::{Run, prefetch};
use crate::format::words;

/// Consecutive rows of one piece.
pub(super) struct Block {
    pub(super) piece: usize,
    pub(super) rows: Range<usize>,
    pub(super) shares: Vec<Share>,
}

/// The rows that one block adds to one run.
pub(super) struct Share {
    pub(super) run: u32,
    /// How many rows the run has from earlier blocks.
    pub(super) earlier: u32,
    /// Where they are listed among the picks of the piece, in ascending order.
    pub(super) picks: Range<u32>,
}

impl Share {
    /// Takes away the rows before `end`.
    pub(super) fn split_off(&mut self, picks: &[u32], end: usize) -> Self {
        let count = match self.rows(picks) {
            rows @ [.., last] if (*last as usize) < end => rows.len(),
            rows => rows.iter().take_while(|row| (**row as usize) < end).count(),
        } as u32;
        let picks = self.picks.start..self.picks.start + count;
        let taken = Self { picks, ..*self };
        self.picks.start += count;
        self.earlier += count;
        taken
    }

    fn rows<'p>(&self, picks: &'p [u32]) -> &'p [u32] {
        &picks[self.picks.start as usize..self.picks.end as usize]
    }
}

pub(super) struct Gatherer<'a> {
    /// For each piece, the rows to gather.
    picks: &'a [Vec<u32>],
    /// All the rows of all the pieces, in order.
    blocks: &'a [Block],
    runs: &'a [Run],
    rows: usize,
    /// The row that goes to each place, counted through all the pieces.
    sources: OnceCell<UInt32Array>,
}

impl<'a> Gatherer<'a> {
    pub(super) fn new(picks: &'a [Vec<u32>], blocks: &'a [Block], runs: &'a [Run]) -> Self {
        Self {
            picks,
            blocks,
            runs,
            rows: runs.last().map_or(0, |run| run.rows.end),
            sources: OnceCell::new(),
        }
    }

    /// There is at least one of `pieces`. String views come out as `Utf8`.
    pub(super) fn column(&self, pieces: &[&dyn Array]) -> Result<ArrayRef> {
        let data_type = pieces[0].data_type();
        let values = match (data_type, data_type.primitive_width()) {
            (DataType::Utf8, _) => {
                return self.text(pieces, |it| Strings::of(it.as_string()));
            }
            (DataType::Utf8View, _) => {
                return self.text(pieces, |it| Views::of(it.as_string_view()));
            }
            (_, Some(1)) => self.words::<u8>(pieces),
            (_, Some(2)) => self.words::<u16>(pieces),
            (_, Some(4)) => self.words::<u32>(pieces),
            (DataType::Decimal128(..), _) => self.words::<i128>(pieces),
            // An interval is aligned by its parts.
            (other, Some(8)) if !matches!(other, DataType::Interval(_)) => {
                self.words::<u64>(pieces)
            }
            _ => return Ok(take(&concat(pieces)?, self.sources(), None)?),
        };
        let data = ArrayData::builder(data_type.clone())
            .len(self.rows)
            .add_buffer(values)
            .nulls(self.nulls(pieces));
        Ok(make_array(data.build()?))
    }

    /// For each share of `block`: its run, where it goes, and its rows.
    fn shares(&self, block: &'a Block) -> impl Iterator<Item = (usize, Range<usize>, &[u32])> {
        let picks = self.picks[block.piece].as_slice();
        block.shares.iter().map(|share| {
            let (run, rows) = (share.run as usize, share.rows(picks));
            let start = self.runs[run].rows.start + share.earlier as usize;
            (run, start..start + rows.len(), rows)
        })
    }

    /// Puts the `value` of each picked row of `block` in its place.
    fn place<T>(&self, block: &'a Block, gathered: &mut [T], value: impl Fn(usize) -> T) {
        for (_, places, rows) in self.shares(block) {
            for (place, row) in gathered[places].iter_mut().zip(rows) {
                *place = value(*row as usize);
            }
        }
    }

    fn words<T: ArrowNativeType>(&self, pieces: &[&dyn Array]) -> Buffer {
        let pieces = Vec::from_iter(pieces.iter().map(|piece| words::<T>(*piece)));
        let mut gathered = vec![T::default(); self.rows];
        for block in self.blocks {
            let words = &pieces[block.piece][..];
            prefetch(&words[block.rows.clone()]);
            self.place(block, &mut gathered, |row| words[row]);
        }
        Buffer::from_vec(gathered)
    }

    fn text<'p, T: Text>(
        &self,
        pieces: &[&'p dyn Array],
        as_text: impl Fn(&'p dyn Array) -> T,
    ) -> Result<ArrayRef> {
        let mut sizes = vec![0; self.runs.len()];
        for block in self.blocks {
            let text = as_text(pieces[block.piece]);
            text.prefetch_lengths(block.rows.clone());
            for (run, _, rows) in self.shares(block) {
                sizes[run] += (rows.iter()).fold(0, |sum, row| sum + text.length(*row as usize));
            }
        }
        let mut total = 0;
        let mut room = Vec::from_iter(sizes.into_iter().map(|size| {
            total += size;
            total - size..total
        }));
        i32::try_from(total)
            .map_err(|_| exec_datafusion_err!("a batch has too much text to partition"))?;
        let mut offsets = vec![0_i32; self.rows + 1];
        let mut gathered = vec![0_u8; total];
        let copy = match total / self.rows {
            0..8 => copy::<12, T>,
            8..20 => copy::<32, T>,
            _ => copy::<64, T>,
        };
        for block in self.blocks {
            let text = as_text(pieces[block.piece]);
            text.prefetch_lengths(block.rows.clone());
            text.prefetch_bytes(block.rows.clone());
            for (run, places, rows) in self.shares(block) {
                let (room, ends) = (&mut room[run], &mut offsets[1..][places]);
                room.start = copy(text, rows, ends, &mut gathered[..room.end], room.start);
            }
        }
        let offsets = OffsetBuffer::new(offsets.into());
        let (bytes, nulls) = (Buffer::from_vec(gathered), self.nulls(pieces));
        Ok(Arc::new(StringArray::try_new(offsets, bytes, nulls)?))
    }

    fn nulls(&self, pieces: &[&dyn Array]) -> Option<NullBuffer> {
        pieces.iter().find(|piece| piece.null_count() > 0)?;
        let mut is_valid = vec![true; self.rows];
        for block in self.blocks {
            if let Some(nulls) = pieces[block.piece].nulls() {
                self.place(block, &mut is_valid, |row| nulls.is_valid(row));
            }
        }
        Some(is_valid.into())
    }

    fn sources(&self) -> &UInt32Array {
        self.sources.get_or_init(|| {
            let (mut sources, mut passed) = (vec![0; self.rows], 0);
            for block in self.blocks {
                let first = passed - block.rows.start;
                self.place(block, &mut sources, |row| (first + row) as u32);
                passed += block.rows.len();
            }
            sources.into()
        })
    }
}
