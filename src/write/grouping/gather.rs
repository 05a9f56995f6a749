//! Puts the rows of a column, which is in several pieces, in the order of their groups.
//!
//! A flat column is gathered piece by piece, so that what is read stays in the processor's cache,
//! and each group's share of a piece is written in one go.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, StringArray, UInt32Array, make_array};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::compute::{concat, take};
use arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::common::{Result, exec_datafusion_err};

use super::spare::{Buffers, Spare};
use super::text::{Strings, Text, Views, copy};
use super::{Run, prefetch, words};

/// The rows to gather from one piece, share after share.
pub(super) struct Picks {
    pub(super) rows: Vec<u32>,
    pub(super) shares: Vec<Share>,
}

/// The rows that one piece adds to one run.
pub(super) struct Share {
    pub(super) run: u32,
    /// The run's rows from earlier pieces.
    pub(super) earlier: u32,
    pub(super) rows: u32,
}

pub(super) struct Gatherer<'a> {
    /// One for each piece.
    picks: &'a [Picks],
    runs: &'a [Run],
    rows: usize,
    /// The row that goes to each place, counted through all the pieces.
    sources: OnceCell<UInt32Array>,
}

impl<'a> Gatherer<'a> {
    pub(super) fn new(picks: &'a [Picks], runs: &'a [Run]) -> Self {
        Self {
            picks,
            runs,
            rows: runs.last().map_or(0, |run| run.rows.end),
            sources: OnceCell::new(),
        }
    }

    /// There is at least one of `pieces`. String views come out as `Utf8`.
    pub(super) fn column(&self, pieces: &[&dyn Array], spare: &mut Spare) -> Result<ArrayRef> {
        let (data_type, buffers) = (pieces[0].data_type(), &mut spare.values);
        let values = match (data_type, data_type.primitive_width()) {
            (DataType::Utf8, _) => {
                return self.text(pieces, spare, |it| Strings::of(it.as_string()));
            }
            (DataType::Utf8View, _) => {
                return self.text(pieces, spare, |it| Views::of(it.as_string_view()));
            }
            (_, Some(1)) => self.words::<u8>(pieces, buffers),
            (_, Some(2)) => self.words::<u16>(pieces, buffers),
            (_, Some(4)) => self.words::<u32>(pieces, buffers),
            (DataType::Decimal128(..), _) => self.words::<i128>(pieces, buffers),
            // An interval is aligned by its parts.
            (other, Some(8)) if !matches!(other, DataType::Interval(_)) => {
                self.words::<u64>(pieces, buffers)
            }
            _ => return Ok(take(&concat(pieces)?, self.sources(pieces), None)?),
        };
        let data = ArrayData::builder(data_type.clone())
            .len(self.rows)
            .add_buffer(values)
            .nulls(self.nulls(pieces));
        Ok(make_array(data.build()?))
    }

    /// For each share of a piece: its run, where it goes, and its rows.
    fn shares(&self, piece: usize) -> impl Iterator<Item = (usize, Range<usize>, &[u32])> {
        let Picks { rows, shares } = &self.picks[piece];
        shares.iter().scan(rows.as_slice(), |left, share| {
            let (run, rows) = (share.run as usize, left.split_off(..share.rows as usize)?);
            let start = self.runs[run].rows.start + share.earlier as usize;
            Some((run, start..start + rows.len(), rows))
        })
    }

    /// Puts the `value` of each picked row of a piece in its place.
    fn place<T>(&self, piece: usize, gathered: &mut [T], value: impl Fn(usize) -> T) {
        for (_, places, rows) in self.shares(piece) {
            for (place, row) in gathered[places].iter_mut().zip(rows) {
                *place = value(*row as usize);
            }
        }
    }

    fn words<T: ArrowNativeType>(&self, pieces: &[&dyn Array], buffers: &mut Buffers) -> Buffer {
        let mut gathered = buffers.take::<T>(self.rows);
        for (number, piece) in pieces.iter().enumerate() {
            let words = words::<T>(*piece);
            let words = &words[..];
            prefetch(words);
            self.place(number, &mut gathered, |row| words[row]);
        }
        buffers.hand_out(gathered)
    }

    fn text<'p, T: Text>(
        &self,
        pieces: &[&'p dyn Array],
        spare: &mut Spare,
        as_text: impl Fn(&'p dyn Array) -> T,
    ) -> Result<ArrayRef> {
        let texts = Vec::from_iter(pieces.iter().map(|piece| as_text(*piece)));
        let mut sizes = vec![0; self.runs.len()];
        for (number, text) in texts.iter().enumerate() {
            text.prefetch_lengths();
            for (run, _, rows) in self.shares(number) {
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
        let mut offsets = spare.offsets.take::<i32>(self.rows + 1);
        let mut gathered = spare.values.take::<u8>(total);
        offsets[0] = 0;
        let copy = match total / self.rows {
            0..8 => copy::<12, T>,
            8..20 => copy::<32, T>,
            _ => copy::<64, T>,
        };
        for (number, text) in texts.iter().enumerate() {
            text.prefetch_lengths();
            text.prefetch_bytes();
            for (run, places, rows) in self.shares(number) {
                let (room, ends) = (&mut room[run], &mut offsets[1..][places]);
                room.start = copy(*text, rows, ends, &mut gathered[..room.end], room.start);
            }
        }
        let offsets = OffsetBuffer::new(spare.offsets.hand_out(offsets).into());
        let (bytes, nulls) = (spare.values.hand_out(gathered), self.nulls(pieces));
        Ok(Arc::new(StringArray::try_new(offsets, bytes, nulls)?))
    }

    fn nulls(&self, pieces: &[&dyn Array]) -> Option<NullBuffer> {
        pieces.iter().find(|piece| piece.null_count() > 0)?;
        let mut is_valid = vec![true; self.rows];
        for (number, piece) in pieces.iter().enumerate() {
            if let Some(nulls) = piece.nulls() {
                self.place(number, &mut is_valid, |row| nulls.is_valid(row));
            }
        }
        Some(is_valid.into())
    }

    fn sources(&self, pieces: &[&dyn Array]) -> &UInt32Array {
        self.sources.get_or_init(|| {
            let (mut sources, mut first) = (vec![0; self.rows], 0);
            for (number, piece) in pieces.iter().enumerate() {
                self.place(number, &mut sources, |row| (first + row) as u32);
                first += piece.len();
            }
            sources.into()
        })
    }
}
