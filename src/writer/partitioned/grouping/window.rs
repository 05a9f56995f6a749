//! Gathers the interleaved groups of several batches at once, so that each comes out as one run
//! that is long enough to be written without another copy.

use std::ops::Range;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{interleave_record_batch, take_record_batch};
use datafusion::common::Result;

use super::order::Span;
use super::{Grouped, Run, cast_views};

/// Longer runs than this gain nothing.
const TARGET_RUN_ROWS: usize = 4096;

#[derive(Default)]
pub(super) struct Window {
    batches: Vec<RecordBatch>,
    /// For each batch, the numbers of its rows, group after group.
    sorted: Vec<Vec<u32>>,
    pub(super) bytes: usize,
    rows: usize,
    /// The groups that have rows, in order of first appearance.
    present: Vec<usize>,
    /// For each group, the batches that have its rows, and where those are in `sorted`.
    pieces: Vec<Vec<(usize, Range<usize>)>>,
}

impl Window {
    /// Adds the rows of `batch` that `sorted` lists, which are those of `spans` in turn.
    pub(super) fn add(
        &mut self,
        batch: &RecordBatch,
        bytes: usize,
        sorted: Vec<u32>,
        spans: &[Span],
    ) {
        let mut start = 0;
        for span in spans {
            if self.pieces.len() <= span.group {
                self.pieces.resize_with(span.group + 1, Vec::new);
            }
            let (pieces, end) = (&mut self.pieces[span.group], start + span.rows as usize);
            if pieces.is_empty() {
                self.present.push(span.group);
            }
            pieces.push((self.batches.len(), start..end));
            start = end;
        }
        self.rows += sorted.len();
        self.bytes += bytes;
        self.batches.push(batch.clone());
        self.sorted.push(sorted);
    }

    pub(super) fn has_long_runs(&self) -> bool {
        self.rows >= self.present.len() * TARGET_RUN_ROWS
    }

    /// All the rows as one batch, group after group. `None` if there are none.
    pub(super) fn take(&mut self) -> Result<Option<Grouped>> {
        let batches = std::mem::take(&mut self.batches);
        let mut sorted = std::mem::take(&mut self.sorted);
        let mut indices = Vec::with_capacity(self.rows);
        let mut runs = Vec::with_capacity(self.present.len());
        (self.bytes, self.rows) = (0, 0);
        for group in self.present.drain(..) {
            let start = indices.len();
            for (batch, range) in std::mem::take(&mut self.pieces[group]) {
                indices.extend(
                    sorted[batch][range]
                        .iter()
                        .map(|row| (batch, *row as usize)),
                );
            }
            let (batch, rows) = (0, start..indices.len());
            runs.push(Run { group, batch, rows });
        }
        let gathered = match batches.as_slice() {
            [] => return Ok(None),
            [batch] => take_record_batch(batch, &UInt32Array::from(sorted.remove(0)))?,
            all => interleave_record_batch(&Vec::from_iter(all), &indices)?,
        };
        let batches = vec![cast_views(&gathered)?];
        Ok(Some(Grouped { batches, runs }))
    }
}
