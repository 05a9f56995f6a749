//! Groups the rows of one input, and holds them back until their partitions are written.
//!
//! When the buffer is full, a group with enough rows for good pages gets a file of its own, which
//! stays open for its later rows. The other groups are spilled.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::{concat_batches, interleave_record_batch, is_null};
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, stream};
use lance_table::format::Fragment;
use tokio::sync::SemaphorePermit;

use super::grouping::{Grouped, Grouper};
use super::open_writers::OpenWriterLimit;
use crate::format::batch_bytes;
use crate::table::has_narrow_dictionary;
use crate::writer::fragment_writer::{FragmentWriter, RowIds};
use crate::writer::rolling::{Label, RollingFileWriter};
use crate::writer::spill::{SpillBuffer, buffer_size};

/// Short runs of one group are joined into batches of at most about this size.
const GATHERED_ROWS: usize = 32 << 10;
const GATHERED_BYTES: usize = 16 << 20;
/// A run of this length is written as it is.
const LONG_RUN: usize = 1024;
/// Below this average length, copying runs row by row is faster than slicing them.
const SHORT_RUN: usize = 24;
/// The fewest rows that a full buffer writes to a file, as they make a page in each column.
const EARLY_ROWS: usize = 8192;
/// How many of an input's early files are finished at a time.
const FINISHED_AT_ONCE: usize = 4;

/// One input's rows that have not been written yet.
pub(super) struct PartitionBuffer {
    /// The key of each group, once the input has ended.
    pub(super) keys: Vec<Vec<ScalarValue>>,
    pub(super) groups: Vec<Group>,
    /// Each with its average bytes per row.
    batches: Vec<(RecordBatch, usize)>,
    spool: SpillBuffer,
    can_join: bool,
}

/// One input's rows of one key. In order: those written, those spilled, those in memory.
#[derive(Default)]
pub(super) struct Group {
    pub(super) written: Vec<Fragment>,
    spilled: Vec<Range<u64>>,
    runs: Vec<Run>,
    pub(super) unwritten_rows: usize,
}

#[derive(Clone, Copy)]
struct Run {
    batch: u32,
    start: u32,
    rows: u32,
}

/// Reads one input to its end.
pub(super) struct FanoutWriter {
    stage: Arc<FragmentWriter>,
    row_ids: RowIds,
    grouper: Grouper,
    held: PartitionBuffer,
    /// Writes the groups that fill a whole file.
    cutter: RollingFileWriter,
    /// For each group its own cutter, if it has one.
    early: Vec<Option<(Box<RollingFileWriter>, SemaphorePermit<'static>)>>,
    early_files: OpenWriterLimit,
}

impl FanoutWriter {
    /// For one of `inputs`.
    pub(super) fn new(stage: &Arc<FragmentWriter>, inputs: usize, row_ids: RowIds) -> Self {
        let (target, settings) = (&stage.target, stage.target.settings());
        let budget = buffer_size(settings, &stage.context, inputs);
        let mut fields = target.schema.fields().iter();
        let can_join = !fields.any(|field| has_narrow_dictionary(field.data_type()));
        let window = if can_join { budget / 4 } else { 0 };
        Self {
            stage: Arc::clone(stage),
            row_ids,
            grouper: Grouper::new(settings.max_partitions, window),
            held: PartitionBuffer {
                keys: vec![],
                groups: vec![],
                batches: vec![],
                spool: SpillBuffer::new(&stage.context, budget),
                can_join,
            },
            cutter: RollingFileWriter::new(stage, inputs),
            early: vec![],
            early_files: OpenWriterLimit::new(stage, inputs, row_ids),
        }
    }

    pub(super) async fn read(
        mut self,
        mut input: SendableRecordBatchStream,
    ) -> Result<PartitionBuffer> {
        while let Some(batch) = input.try_next().await? {
            let mut keys = self.stage.target.layout.keys(&batch)?;
            if let (RowIds::Mixed, Some(ids)) = (self.row_ids, batch.columns().last()) {
                // Lance numbers the new rows of a fragment only after those that keep their ids.
                keys.push(Arc::new(is_null(ids)?));
            }
            for grouped in self.grouper.push(&batch, batch_bytes(&batch), &keys)? {
                self.add(grouped).await?;
            }
        }
        if let Some(grouped) = self.grouper.flush()? {
            self.add(grouped).await?;
        }
        self.finish().await
    }

    async fn add(&mut self, Grouped { batches, runs }: Grouped) -> Result<()> {
        let groups = self.grouper.keys().len();
        self.held.groups.resize_with(groups, Group::default);
        self.early.resize_with(groups, || None);
        let (first, mut bytes) = (self.held.batches.len(), 2 * runs.len() * size_of::<Run>());
        for batch in batches {
            let size = batch_bytes(&batch);
            bytes += size;
            let row_bytes = size / batch.num_rows().max(1);
            self.held.batches.push((batch, row_bytes));
        }
        for run in runs {
            // A cutter of its own knows where the group's files end.
            let file_rows = match self.early[run.group] {
                Some(_) => usize::MAX,
                None => self.stage.target.settings().max_rows_per_file,
            };
            let mut rows = run.rows;
            while !rows.is_empty() {
                let group = &mut self.held.groups[run.group];
                let taken = rows.len().min(file_rows - group.unwritten_rows);
                group.runs.push(Run {
                    batch: (first + run.batch) as u32,
                    start: rows.start as u32,
                    rows: taken as u32,
                });
                group.unwritten_rows += taken;
                rows.start += taken;
                if group.unwritten_rows == file_rows {
                    let (full, label) = (std::mem::take(group), self.label(run.group));
                    self.held.write(&full, label, &mut self.cutter).await?;
                    self.cutter.cut().await?;
                }
            }
        }
        if !self.held.spool.try_hold(bytes) {
            self.empty_buffer().await?;
        }
        Ok(())
    }

    async fn empty_buffer(&mut self) -> Result<()> {
        for number in 0..self.held.groups.len() {
            let group = &self.held.groups[number];
            let in_memory: usize = group.runs.iter().map(|run| run.rows as usize).sum();
            if self.early[number].is_none()
                && in_memory >= EARLY_ROWS
                && let Some(permit) = self.early_files.take()
            {
                self.early[number] = Some((Box::new(self.cutter.sibling()), permit));
            }
            if group.unwritten_rows < EARLY_ROWS || !self.write_early(number).await? {
                self.held.spill(number)?;
            }
        }
        // The last pages still hold a slice of every batch.
        self.cutter.catch_up().await?;
        self.held.batches.clear();
        self.held.spool.release();
        Ok(())
    }

    /// False if the group has no cutter of its own.
    async fn write_early(&mut self, number: usize) -> Result<bool> {
        let label = self.label(number);
        let Some((cutter, _)) = &mut self.early[number] else {
            return Ok(false);
        };
        let group = std::mem::take(&mut self.held.groups[number]);
        self.held.write(&group, label, cutter).await?;
        cutter.end_pages().await?;
        Ok(true)
    }

    async fn finish(mut self) -> Result<PartitionBuffer> {
        for number in 0..self.early.len() {
            self.write_early(number).await?;
        }
        let early = self.early.into_iter().flatten();
        let early = early.map(|(cutter, permit)| (*cutter, Some(permit)));
        let cutters = [(self.cutter, None)].into_iter().chain(early);
        let cutters = Vec::from_iter(cutters.map(|(cutter, permit)| async move {
            let _until_closed = permit;
            cutter.finish().await
        }));
        let mut finished = stream::iter(cutters).buffered(FINISHED_AT_ONCE);
        while let Some(fragments) = finished.try_next().await? {
            for (label, fragment) in fragments {
                self.held.groups[label.group].written.push(fragment);
            }
        }
        self.held.keys = self.grouper.keys().to_vec();
        Ok(self.held)
    }

    fn label(&self, group: usize) -> Label {
        Label::of(&self.stage, &self.grouper.keys()[group], group)
    }
}

impl PartitionBuffer {
    pub(super) async fn write(
        &self,
        group: &Group,
        label: Label,
        cutter: &mut RollingFileWriter,
    ) -> Result<()> {
        for range in &group.spilled {
            for batch in self.spool.read(range)? {
                cutter.push(label, batch).await?;
            }
        }
        let mut runs = group.runs.as_slice();
        while !runs.is_empty() {
            cutter.push(label, self.gather(&mut runs)?).await?;
        }
        Ok(())
    }

    fn spill(&mut self, group: usize) -> Result<()> {
        let runs = std::mem::take(&mut self.groups[group].runs);
        let mut runs = runs.as_slice();
        while !runs.is_empty() {
            let batch = self.gather(&mut runs)?;
            self.groups[group].spilled.push(self.spool.spill(&[batch])?);
        }
        Ok(())
    }

    /// Takes one batch off the front of `runs`. A long run is a slice; short ones are joined.
    fn gather(&self, runs: &mut &[Run]) -> Result<RecordBatch> {
        let (mut count, mut rows, mut bytes) = (0, 0, 0);
        for run in *runs {
            let more = run.rows as usize;
            bytes += more * self.batches[run.batch as usize].1;
            let stands_alone = !self.can_join || more.max(runs[0].rows as usize) >= LONG_RUN;
            if count > 0 && (stands_alone || rows + more > GATHERED_ROWS || bytes > GATHERED_BYTES)
            {
                break;
            }
            (count, rows) = (count + 1, rows + more);
        }
        let (taken, rest) = runs.split_at(count);
        *runs = rest;
        let source = |run: &Run| &self.batches[run.batch as usize].0;
        let slice = |run: &Run| source(run).slice(run.start as usize, run.rows as usize);
        Ok(match taken {
            [run] => slice(run),
            [first, ..] if rows >= count * SHORT_RUN => concat_batches(
                source(first).schema_ref(),
                &Vec::from_iter(taken.iter().map(slice)),
            )?,
            _ => {
                let positions = taken.iter().enumerate().flat_map(|(number, run)| {
                    (run.start..run.start + run.rows).map(move |row| (number, row as usize))
                });
                interleave_record_batch(
                    &Vec::from_iter(taken.iter().map(source)),
                    &Vec::from_iter(positions),
                )?
            }
        })
    }
}
