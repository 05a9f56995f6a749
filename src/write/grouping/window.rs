//! Gathers the interleaved groups of several batches at once, so that each comes out as one run
//! that is long enough to be written without another copy.

use arrow::array::RecordBatch;
use datafusion::common::Result;

use super::deal::{Dealer, Spare};
use super::{Grouped, Run, without_views};

/// Longer runs than this gain nothing.
const LONG_ENOUGH: usize = 4096;

#[derive(Default)]
pub(super) struct Window {
    batches: Vec<RecordBatch>,
    pub(super) bytes: usize,
    /// The groups that have rows, in order of first appearance, each with their number.
    present: Vec<(usize, u32)>,
    /// For each group its position in `present`, if it has one.
    positions: Vec<Option<u32>>,
    /// For each row the position of its group.
    groups: Vec<u32>,
    /// One for each column.
    pub(super) spare: Vec<Spare>,
}

impl Window {
    /// `groups` has the group of each row, and `counts` the rows of each group that has any.
    pub(super) fn add(
        &mut self,
        batch: &RecordBatch,
        bytes: usize,
        groups: &[usize],
        counts: impl Iterator<Item = (usize, u32)>,
    ) {
        self.batches.push(batch.clone());
        self.bytes += bytes;
        for (group, rows) in counts {
            self.positions
                .resize(self.positions.len().max(group + 1), None);
            let position = self.positions[group].get_or_insert_with(|| {
                self.present.push((group, 0));
                self.present.len() as u32 - 1
            });
            self.present[*position as usize].1 += rows;
        }
        let positions = self.positions.as_slice();
        let position = |group: &usize| positions[*group].unwrap_or_default();
        self.groups.extend(groups.iter().map(position));
    }

    pub(super) fn has_long_runs(&self) -> bool {
        self.groups.len() >= self.present.len() * LONG_ENOUGH
    }

    /// All the rows as one batch, group after group. `None` if there are none.
    pub(super) fn take(&mut self) -> Result<Option<Grouped>> {
        let batches = std::mem::take(&mut self.batches);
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
        let mut next = Vec::from_iter(runs.iter().map(|run| run.rows.start as u32));
        let place = |group: &u32| {
            let next = &mut next[*group as usize];
            *next += 1;
            *next - 1
        };
        let places = Vec::from_iter(self.groups.iter().map(place));
        let dealer = Dealer {
            places: &places,
            groups: &self.groups,
            group_count: runs.len(),
            sources: Default::default(),
        };
        self.spare
            .resize_with(schema.fields().len(), Spare::default);
        let columns = self.spare.iter_mut().enumerate().map(|(column, spare)| {
            let pieces = batches.iter().map(|batch| batch.column(column).as_ref());
            dealer.column(&Vec::from_iter(pieces), spare)
        });
        let columns = columns.collect::<Result<_>>()?;
        self.groups.clear();
        self.bytes = 0;
        let batches = vec![RecordBatch::try_new(without_views(&schema), columns)?];
        Ok(Some(Grouped { batches, runs }))
    }
}
