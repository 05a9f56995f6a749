//! A selection of a fragment's physical rows.

use std::ops::Range;

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::{BooleanBuffer, ScalarBuffer};
use roaring::RoaringBitmap;

/// Row offsets in ascending order, each once.
#[derive(Debug, Clone)]
pub(crate) enum Rows {
    Run(Range<u32>),
    Picked(ScalarBuffer<u32>),
}

impl Rows {
    pub(crate) fn from_ranges(ranges: &[Range<u32>]) -> Self {
        match ranges {
            [] => Self::Run(0..0),
            [first, .., last] | [first @ last] if ranges.is_sorted_by(|a, b| a.end == b.start) => {
                Self::Run(first.start..last.end)
            }
            _ => Self::Picked(ranges.iter().flat_map(Range::clone).collect()),
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Run(run) => run.len(),
            Self::Picked(rows) => rows.len(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// From the first row to the last.
    pub(crate) fn span(&self) -> Range<u32> {
        match self {
            Self::Run(run) => run.clone(),
            Self::Picked(rows) => match (rows.first(), rows.last()) {
                (Some(first), Some(last)) => *first..last + 1,
                _ => 0..0,
            },
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        let (run, picked) = match self {
            Self::Run(run) => (run.clone(), &[][..]),
            Self::Picked(rows) => (0..0, &rows[..]),
        };
        run.chain(picked.iter().copied())
    }

    pub(crate) fn ranges(&self) -> Vec<Range<u32>> {
        match self {
            Self::Run(run) => vec![run.clone()],
            Self::Picked(rows) => runs_of(rows).collect(),
        }
    }

    /// At most `len` rows, from the one at position `offset`.
    pub(crate) fn slice(&self, offset: usize, len: usize) -> Self {
        let len = len.min(self.len() - offset);
        match self {
            Self::Run(run) => {
                Self::Run(run.start + offset as u32..run.start + (offset + len) as u32)
            }
            Self::Picked(rows) => Self::Picked(rows.slice(offset, len)),
        }
    }

    /// In pieces of `len` rows; the last may be shorter.
    pub(crate) fn pieces(self, len: usize) -> impl Iterator<Item = Self> {
        let offsets = (0..self.len()).step_by(len.max(1));
        offsets.map(move |offset| self.slice(offset, len.max(1)))
    }

    /// In pieces that end before each of `cuts`, which ascend, and then the rest.
    pub(crate) fn cut_at(self, cuts: Vec<u32>) -> impl Iterator<Item = Self> {
        let mut start = 0;
        let ends = cuts.into_iter().chain([u32::MAX]);
        ends.map(move |end| self.within(&(std::mem::replace(&mut start, end)..end)))
    }

    /// How many rows come before `row`.
    pub(crate) fn rank(&self, row: u32) -> usize {
        match self {
            Self::Run(run) => (row.clamp(run.start, run.end) - run.start) as usize,
            Self::Picked(rows) => rows.partition_point(|picked| *picked < row),
        }
    }

    pub(crate) fn within(&self, range: &Range<u32>) -> Self {
        let offset = self.rank(range.start);
        self.slice(offset, self.rank(range.end) - offset)
    }

    pub(crate) fn without(&self, removed: &RoaringBitmap) -> Self {
        let mut keep = BooleanBufferBuilder::new(self.len());
        keep.append_n(self.len(), true);
        for row in removed.range(self.span()) {
            let position = self.rank(row);
            if self.rank(row + 1) > position {
                keep.set_bit(position, false);
            }
        }
        self.filter(&keep.finish())
    }

    /// The rows whose position is set in `keep`.
    pub(crate) fn filter(&self, keep: &BooleanBuffer) -> Self {
        let kept = keep.count_set_bits();
        if kept == self.len() {
            return self.clone();
        }
        let mut rows = Vec::with_capacity(kept);
        match self {
            Self::Run(run) => rows.extend(keep.set_indices_u32().map(|at| run.start + at)),
            Self::Picked(picked) => rows.extend(keep.set_indices().map(|at| picked[at])),
        }
        Self::Picked(rows.into())
    }
}

fn runs_of(rows: &[u32]) -> impl Iterator<Item = Range<u32>> {
    let runs = rows.chunk_by(|a, b| a + 1 == *b);
    runs.map(|run| run[0]..run[0] + run.len() as u32)
}

/// Some of the values of one chunk or page, by their position in it.
#[derive(Debug, Clone)]
pub(super) enum Picks<'a> {
    Run(Range<usize>),
    Picked { rows: &'a [u32], first_row: u32 },
}

impl<'a> Picks<'a> {
    /// `rows` as positions in something that starts at `first_row`.
    pub(super) fn of(rows: &'a Rows, first_row: u32) -> Self {
        match rows {
            Rows::Run(run) => {
                Self::Run((run.start - first_row) as usize..(run.end - first_row) as usize)
            }
            Rows::Picked(rows) => Self::Picked { rows, first_row },
        }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Run(run) => run.len(),
            Self::Picked { rows, .. } => rows.len(),
        }
    }

    pub(super) fn first(&self) -> Option<usize> {
        self.iter().next()
    }

    pub(super) fn last(&self) -> Option<usize> {
        match self {
            Self::Run(run) => run.clone().next_back(),
            Self::Picked { rows, first_row } => rows.last().map(|row| (row - first_row) as usize),
        }
    }

    /// Those that lie in `part`, as positions in it.
    pub(super) fn within(&self, part: Range<u32>) -> Self {
        match *self {
            Self::Run(ref run) => {
                let (start, end) = (part.start as usize, part.end as usize);
                Self::Run(run.start.clamp(start, end) - start..run.end.clamp(start, end) - start)
            }
            Self::Picked { rows, first_row } => {
                let rank = |at: u32| rows.partition_point(|row| row - first_row < at);
                Self::Picked {
                    rows: &rows[rank(part.start)..rank(part.end)],
                    first_row: first_row + part.start,
                }
            }
        }
    }

    /// Appends whether each picked one of the definition `levels` stands for a value.
    pub(super) fn append_validity(&self, levels: &[[u8; 2]], valid: &mut BooleanBufferBuilder) {
        valid.append_buffer(&match self {
            Self::Run(run) => {
                let levels = &levels[run.clone()];
                BooleanBuffer::collect_bool(levels.len(), |at| levels[at] == [0, 0])
            }
            Self::Picked { rows, first_row } => BooleanBuffer::collect_bool(rows.len(), |at| {
                levels[(rows[at] - first_row) as usize] == [0, 0]
            }),
        });
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = usize> + use<'a> {
        let (run, rows, first_row) = match self {
            Self::Run(run) => (run.clone(), &[][..], 0),
            Self::Picked { rows, first_row } => (0..0, *rows, *first_row),
        };
        run.chain(rows.iter().map(move |row| (row - first_row) as usize))
    }

    pub(super) fn runs(&self) -> Vec<Range<usize>> {
        match self {
            Self::Run(run) => vec![run.clone()],
            Self::Picked { rows, first_row } => {
                let position = |row: u32| (row - first_row) as usize;
                let runs = runs_of(rows).map(|run| position(run.start)..position(run.end));
                runs.collect()
            }
        }
    }

    /// Appends what `read` makes of each picked one of `values`.
    pub(super) fn gather<S: Copy, T>(&self, values: &[S], out: &mut Vec<T>, read: impl Fn(S) -> T) {
        match *self {
            Self::Run(ref run) => out.extend(values[run.clone()].iter().map(|value| read(*value))),
            Self::Picked { rows, first_row } => {
                out.extend(
                    rows.iter()
                        .map(move |row| read(values[(row - first_row) as usize])),
                );
            }
        }
    }

    /// Removes the positions before `part.end`, which are all in `part`, and returns them as
    /// positions in `part`.
    pub(super) fn take_front(&mut self, part: Range<u32>) -> Self {
        match self {
            Self::Run(run) => {
                let (start, end) = (run.start, run.end.min(part.end as usize));
                run.start = end;
                Self::Run(start - part.start as usize..end - part.start as usize)
            }
            Self::Picked { rows, first_row } => {
                let candidates = &rows[..rows.len().min(part.len())];
                let taken = candidates.partition_point(|row| row - *first_row < part.end);
                let (front, rest) = rows.split_at(taken);
                *rows = rest;
                Self::Picked {
                    rows: front,
                    first_row: *first_row + part.start,
                }
            }
        }
    }
}
