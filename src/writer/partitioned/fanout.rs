//! Groups the rows of one input, and buffers them until their partitions are written.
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
use crate::writer::context::{RowIds, WriteContext};
use crate::writer::memory::{Claim, buffer_size};
use crate::writer::rolling::{PartitionId, RollingFileWriter};
use crate::writer::spill::SpillBuffer;

/// Short runs of one group are joined into batches of at most about this size.
const MAX_GATHERED_ROWS: usize = 32 << 10;
const MAX_GATHERED_BYTES: usize = 16 << 20;
/// A run of this length is written as it is.
const LONG_RUN: usize = 1024;
/// Below this average length, copying runs row by row is faster than slicing them.
const SHORT_RUN: usize = 24;
/// A full buffer spills a group with fewer rows than this, which would make poor pages.
const MIN_FLUSHED_ROWS: usize = 8192;
/// How many of an input's open files are finished at a time.
const MAX_CONCURRENT_FINISHES: usize = 4;

/// One input's rows that have not been written yet.
pub(super) struct PartitionBuffer {
    /// The key of each group, once the input has ended.
    pub(super) keys: Vec<Vec<ScalarValue>>,
    pub(super) groups: Vec<Group>,
    /// Each with its average bytes per row.
    batches: Vec<(RecordBatch, usize)>,
    spill_buffer: SpillBuffer,
    /// Counts `keys` and `groups`, which are never spilled.
    group_memory: Claim,
    /// False if concatenating batches could overflow the keys of a dictionary.
    can_concat: bool,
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
    context: Arc<WriteContext>,
    row_ids: RowIds,
    grouper: Grouper,
    window_memory: Claim,
    buffer: PartitionBuffer,
    /// Writes the groups that fill a whole file.
    full_files: RollingFileWriter,
    /// For each group, the writer that it was given when the buffer was full.
    open_writers: Vec<Option<(Box<RollingFileWriter>, SemaphorePermit<'static>)>>,
    open_limit: OpenWriterLimit,
}

impl FanoutWriter {
    /// For one of `inputs`.
    pub(super) fn new(context: &Arc<WriteContext>, inputs: usize, row_ids: RowIds) -> Self {
        let (target, settings) = (&context.target, context.target.settings());
        let budget = buffer_size(settings, &context.task, inputs);
        let mut fields = target.schema.fields().iter();
        let can_concat = !fields.any(|field| has_narrow_dictionary(field.data_type()));
        let window = if can_concat { budget / 4 } else { 0 };
        Self {
            context: Arc::clone(context),
            row_ids,
            grouper: Grouper::new(settings.max_partitions, window),
            window_memory: context.memory.rows.claim(0),
            buffer: PartitionBuffer {
                keys: vec![],
                groups: vec![],
                batches: vec![],
                spill_buffer: SpillBuffer::new(&context.task, budget),
                group_memory: context.memory.overhead.claim(0),
                can_concat,
            },
            full_files: RollingFileWriter::new(context, inputs),
            open_writers: vec![],
            open_limit: OpenWriterLimit::new(context, inputs, row_ids),
        }
    }

    pub(super) async fn read(
        mut self,
        mut input: SendableRecordBatchStream,
    ) -> Result<PartitionBuffer> {
        while let Some(batch) = input.try_next().await? {
            let mut keys = self.context.target.layout.keys(&batch)?;
            if let (RowIds::Mixed, Some(ids)) = (self.row_ids, batch.columns().last()) {
                // Lance numbers the new rows of a fragment only after those that keep their ids.
                keys.push(Arc::new(is_null(ids)?));
            }
            for grouped in self.grouper.push(&batch, batch_bytes(&batch), &keys)? {
                self.add(grouped).await?;
            }
            self.window_memory.resize(self.grouper.buffered_bytes());
            if self.context.memory.rows.is_overdrawn() {
                self.flush_window().await?;
            }
        }
        self.flush_window().await?;
        self.finish().await
    }

    async fn flush_window(&mut self) -> Result<()> {
        if let Some(grouped) = self.grouper.flush()? {
            self.add(grouped).await?;
        }
        self.window_memory.resize(0);
        Ok(())
    }

    async fn add(&mut self, Grouped { batches, runs }: Grouped) -> Result<()> {
        let groups = self.grouper.keys().len();
        // The grouper has each key in its hash table and as scalars, and `finish` copies those.
        let new_keys = self.grouper.keys().iter().skip(self.buffer.groups.len());
        let sizes = new_keys.map(|key| 3 * ScalarValue::size_of_vec(key) + size_of::<Group>());
        self.buffer.group_memory.grow(sizes.sum());
        self.buffer.groups.resize_with(groups, Group::default);
        self.open_writers.resize_with(groups, || None);
        let (first, mut bytes) = (self.buffer.batches.len(), 2 * runs.len() * size_of::<Run>());
        for batch in batches {
            let size = batch_bytes(&batch);
            bytes += size;
            let row_bytes = size / batch.num_rows().max(1);
            self.buffer.batches.push((batch, row_bytes));
        }
        for run in runs {
            // A group's own writer splits its files by itself.
            let file_rows = match self.open_writers[run.group] {
                Some(_) => usize::MAX,
                None => self.context.target.settings().max_rows_per_file,
            };
            let mut rows = run.rows;
            while !rows.is_empty() {
                let group = &mut self.buffer.groups[run.group];
                let taken = rows.len().min(file_rows - group.unwritten_rows);
                group.runs.push(Run {
                    batch: (first + run.batch) as u32,
                    start: rows.start as u32,
                    rows: taken as u32,
                });
                group.unwritten_rows += taken;
                rows.start += taken;
                if group.unwritten_rows == file_rows {
                    let (full, partition) = (std::mem::take(group), self.partition(run.group));
                    self.buffer
                        .write(&full, partition, &mut self.full_files)
                        .await?;
                    self.full_files.roll().await?;
                }
            }
        }
        if !self.buffer.spill_buffer.try_hold(bytes) {
            self.flush_buffer().await?;
        }
        Ok(())
    }

    async fn flush_buffer(&mut self) -> Result<()> {
        for number in 0..self.buffer.groups.len() {
            let group = &self.buffer.groups[number];
            let in_memory: usize = group.runs.iter().map(|run| run.rows as usize).sum();
            if self.open_writers[number].is_none()
                && in_memory >= MIN_FLUSHED_ROWS
                && let Some(permit) = self.open_limit.try_acquire()
            {
                self.open_writers[number] = Some((Box::new(self.full_files.sibling()), permit));
            }
            if group.unwritten_rows < MIN_FLUSHED_ROWS || !self.write_to_open_file(number).await? {
                self.buffer.spill(number)?;
            }
        }
        // Queued rows are slices of the batches, and would keep them alive.
        self.full_files.drain_queue().await?;
        self.buffer.batches.clear();
        self.buffer.spill_buffer.release();
        Ok(())
    }

    /// Passes a group's rows to its own writer. False if it has none.
    async fn write_to_open_file(&mut self, number: usize) -> Result<bool> {
        let partition = self.partition(number);
        let Some((writer, _)) = &mut self.open_writers[number] else {
            return Ok(false);
        };
        let group = std::mem::take(&mut self.buffer.groups[number]);
        self.buffer.write(&group, partition, writer).await?;
        writer.flush_pages().await?;
        Ok(true)
    }

    async fn finish(mut self) -> Result<PartitionBuffer> {
        for number in 0..self.open_writers.len() {
            self.write_to_open_file(number).await?;
        }
        let open = self.open_writers.into_iter().flatten();
        let open = open.map(|(writer, permit)| (*writer, Some(permit)));
        let writers = [(self.full_files, None)].into_iter().chain(open);
        let writers = Vec::from_iter(writers.map(|(writer, permit)| async move {
            let _until_closed = permit;
            writer.finish().await
        }));
        let mut finished = stream::iter(writers).buffered(MAX_CONCURRENT_FINISHES);
        while let Some(fragments) = finished.try_next().await? {
            for (partition, fragment) in fragments {
                self.buffer.groups[partition.group].written.push(fragment);
            }
        }
        self.buffer.keys = self.grouper.keys().to_vec();
        Ok(self.buffer)
    }

    fn partition(&self, group: usize) -> PartitionId {
        PartitionId::of(&self.context, &self.grouper.keys()[group], group)
    }
}

impl PartitionBuffer {
    pub(super) async fn write(
        &self,
        group: &Group,
        partition: PartitionId,
        writer: &mut RollingFileWriter,
    ) -> Result<()> {
        for range in &group.spilled {
            for batch in self.spill_buffer.read(range)? {
                writer.push(partition, batch).await?;
            }
        }
        let mut runs = group.runs.as_slice();
        while !runs.is_empty() {
            writer.push(partition, self.gather(&mut runs)?).await?;
        }
        Ok(())
    }

    fn spill(&mut self, group: usize) -> Result<()> {
        let runs = std::mem::take(&mut self.groups[group].runs);
        let mut runs = runs.as_slice();
        while !runs.is_empty() {
            let batch = self.gather(&mut runs)?;
            self.groups[group]
                .spilled
                .push(self.spill_buffer.spill(&[batch])?);
            self.group_memory.grow(size_of::<Range<u64>>());
        }
        Ok(())
    }

    /// Takes one batch off the front of `runs`. A long run is a slice; short ones are joined.
    fn gather(&self, runs: &mut &[Run]) -> Result<RecordBatch> {
        let (mut count, mut rows, mut bytes) = (0, 0, 0);
        for run in *runs {
            let more = run.rows as usize;
            bytes += more * self.batches[run.batch as usize].1;
            let stands_alone = !self.can_concat || more.max(runs[0].rows as usize) >= LONG_RUN;
            if count > 0
                && (stands_alone || rows + more > MAX_GATHERED_ROWS || bytes > MAX_GATHERED_BYTES)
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
