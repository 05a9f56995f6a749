//! Gathers the interleaved groups of several batches at once, so that each comes out as one run
//! that is long enough to be written without another copy.

use arrow::array::RecordBatch;
use datafusion::common::Result;

use super::gather::{Block, Gatherer, Share};
use super::{Grouped, Run, without_views};

/// Longer runs than this gain nothing.
const LONG_ENOUGH: usize = 4096;
/// Blocks have this many rows, or more if the average share would otherwise be shorter than this.
pub(super) const BLOCK_ROWS: usize = 8192;
const SHORTEST_SHARE: usize = 16;

#[derive(Default)]
pub(super) struct Window {
    batches: Vec<RecordBatch>,
    /// One for each batch.
    picks: Vec<Vec<u32>>,
    blocks: Vec<Block>,
    pub(super) bytes: usize,
    rows: usize,
    /// The groups that have rows, in order of first appearance, each with their number.
    present: Vec<(usize, u32)>,
    /// For each group its position in `present`, if it has one.
    positions: Vec<Option<u32>>,
}

impl Window {
    /// Adds the rows of `batch` that `picks` lists group after group, as many of each as `counts` says.
    pub(super) fn add(
        &mut self,
        batch: &RecordBatch,
        bytes: usize,
        picks: Vec<u32>,
        counts: impl Iterator<Item = (usize, u32)>,
    ) {
        let (mut left, mut end) = (Vec::new(), 0);
        for (group, rows) in counts {
            self.positions
                .resize(self.positions.len().max(group + 1), None);
            let run = *self.positions[group].get_or_insert_with(|| {
                self.present.push((group, 0));
                self.present.len() as u32 - 1
            });
            let earlier = self.present[run as usize].1;
            self.present[run as usize].1 += rows;
            let picks = end..end + rows;
            end = picks.end;
            left.push(Share {
                run,
                earlier,
                picks,
            });
        }
        let block_rows = BLOCK_ROWS.max(left.len() * SHORTEST_SHARE);
        for start in (0..batch.num_rows()).step_by(block_rows) {
            let rows = start..batch.num_rows().min(start + block_rows);
            let shares = left.iter_mut().map(|it| it.split_off(&picks, rows.end));
            self.blocks.push(Block {
                piece: self.batches.len(),
                shares: shares.collect(),
                rows,
            });
        }
        self.rows += picks.len();
        self.bytes += bytes;
        self.batches.push(batch.clone());
        self.picks.push(picks);
    }

    pub(super) fn has_long_runs(&self) -> bool {
        self.rows >= self.present.len() * LONG_ENOUGH
    }

    /// All the rows as one batch, group after group. `None` if there are none.
    pub(super) fn take(&mut self) -> Result<Option<Grouped>> {
        let batches = std::mem::take(&mut self.batches);
        let picks = std::mem::take(&mut self.picks);
        let blocks = std::mem::take(&mut self.blocks);
        (self.bytes, self.rows) = (0, 0);
        let Some(schema) = batches.first().map(RecordBatch::schema) else {
            return Ok(None);
        };
        let (mut runs, mut end) = (Vec::with_capacity(self.present.len()), 0);
        for (group, count) in self.present.drain(..) {
            self.positions[group] = None;
            let (batch, rows) = (0, end..end + count as usize);
            end = rows.end;
            runs.push(Run { group, batch, rows });
        }
        let gatherer = Gatherer::new(&picks, &blocks, &runs);
        let columns = (0..schema.fields().len()).map(|column| {
            let pieces = batches.iter().map(|batch| batch.column(column).as_ref());
            gatherer.column(&Vec::from_iter(pieces))
        });
        let columns = columns.collect::<Result<_>>()?;
        let batches = vec![RecordBatch::try_new(without_views(&schema), columns)?];
        Ok(Some(Grouped { batches, runs }))
    }
}
