//! Splits a stream of rows into data files, in bounded memory.
//!
//! The files are split here and not by Lance, so that every zone of statistics belongs to a known
//! file. A file is still being encoded while the next one fills, so that even a single stream keeps
//! several cores busy.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use arrow::array::{Array, ArrayData, RecordBatch, make_array};
use arrow::compute::concat_batches;
use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, internal_datafusion_err, internal_err};
use lance_table::format::Fragment;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::context::WriteContext;
use super::data_file::{ClosedFile, OpenFile};
use super::memory::{Claim, buffer_size};
use crate::format::batch_bytes;
use crate::table::{has_narrow_dictionary, max_file_bytes};

/// Small batches are coalesced up to this many rows or bytes before they are written.
const COALESCED_ROWS: usize = 2048;
const COALESCED_BYTES: usize = 1 << 20;
/// The most bytes that are queued for the encoders of one writer's files.
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// The most unfinished files over all the writers of a write. Each may have two in any case.
const MAX_UNFINISHED_FILES: usize = 32;
/// How many files that share a queue may be flushing their pages at a time.
const MAX_CONCURRENT_FLUSHES: usize = 4;
/// The highest compression ratio that is assumed when files are split by size.
const MAX_COMPRESSION: f64 = 8.0;

/// Identifies a partition within one write. Rows of different partitions never share a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(super) struct PartitionId {
    pub(super) group: usize,
    pub(super) bucket: Option<u32>,
}

impl PartitionId {
    /// For the rows with `key`, whose first value is their bucket if the table has buckets.
    pub(super) fn of(context: &WriteContext, key: &[ScalarValue], group: usize) -> Self {
        let bucket = match (context.target.layout.bucket, key.first()) {
            (Some(_), Some(ScalarValue::UInt32(bucket))) => *bucket,
            _ => None,
        };
        Self { group, bucket }
    }
}

pub(super) struct RollingFileWriter {
    context: Arc<WriteContext>,
    max_rows: usize,
    max_bytes: usize,
    writers: usize,
    buffer: usize,
    queue: Arc<Semaphore>,
    queue_bytes: u32,
    max_closing: usize,
    partition: PartitionId,
    small: Vec<RecordBatch>,
    small_size: Size,
    small_memory: Claim,
    open: Option<OpenFile>,
    open_size: Size,
    dictionaries: Option<NarrowDictionaries>,
    /// The compression ratio of the last finished file.
    compression: f64,
    closing: VecDeque<(PartitionId, Size, ClosedFile)>,
    finished: Vec<(PartitionId, Fragment)>,
}

#[derive(Clone, Copy, Default)]
struct Size {
    rows: usize,
    bytes: usize,
}

impl RollingFileWriter {
    /// One of `writers` that work side by side.
    pub(super) fn new(context: &Arc<WriteContext>, writers: usize) -> Self {
        let buffer = buffer_size(context.target.settings(), &context.task, writers);
        let queue_bytes = (buffer / 2).clamp(1, MAX_QUEUED_BYTES);
        let mut fields = context.target.schema.fields().iter();
        let narrow = fields.any(|field| has_narrow_dictionary(field.data_type()));
        let (settings, store) = (context.target.settings(), &context.target.location.store);
        Self {
            context: Arc::clone(context),
            max_rows: settings.max_rows_per_file,
            max_bytes: max_file_bytes(store, settings.max_bytes_per_file),
            writers,
            buffer,
            queue: Arc::new(Semaphore::new(queue_bytes)),
            queue_bytes: queue_bytes as u32,
            max_closing: (MAX_UNFINISHED_FILES / writers.max(1)).clamp(2, 8) - 1,
            partition: PartitionId::default(),
            small: vec![],
            small_size: Size::default(),
            small_memory: context.memory.rows.claim(0),
            open: None,
            open_size: Size::default(),
            dictionaries: narrow.then(|| NarrowDictionaries {
                values: vec![],
                memory: context.memory.overhead.claim(0),
            }),
            compression: 1.0,
            closing: VecDeque::new(),
            finished: vec![],
        }
    }

    /// Ends each file after `max_rows`, whatever its size.
    pub(super) fn with_files_of(self, max_rows: usize) -> Self {
        Self {
            max_rows,
            max_bytes: usize::MAX,
            ..self
        }
    }

    /// Another writer, which shares this one's queue.
    pub(super) fn sibling(&self) -> Self {
        Self {
            queue: Arc::clone(&self.queue),
            ..Self::new(&self.context, self.writers)
        }
    }

    pub(super) async fn push(&mut self, partition: PartitionId, batch: RecordBatch) -> Result<()> {
        if partition != self.partition {
            self.roll().await?;
            self.partition = partition;
        }
        let (rows, bytes) = (batch.num_rows(), batch_bytes(&batch));
        if rows >= COALESCED_ROWS / 2 || bytes >= COALESCED_BYTES / 2 || self.dictionaries.is_some()
        {
            self.write_small().await?;
            return self.write(batch).await;
        }
        self.small.push(batch);
        self.small_size.rows += rows;
        self.small_size.bytes += bytes;
        self.small_memory.grow(bytes);
        if self.small_size.rows >= COALESCED_ROWS || self.small_size.bytes >= COALESCED_BYTES {
            self.write_small().await?;
        }
        Ok(())
    }

    /// Tells the current file to write its buffered rows as pages.
    pub(super) async fn flush_pages(&mut self) -> Result<()> {
        self.write_small().await?;
        self.request_flush().await
    }

    async fn request_flush(&mut self) -> Result<()> {
        let permit = self.enqueue((self.queue_bytes as usize).div_ceil(MAX_CONCURRENT_FLUSHES));
        let permit = permit.await?;
        if let Some(file) = &self.open {
            file.flush_pages(permit);
        }
        Ok(())
    }

    /// Waits until the queue that this writer shares with its siblings is empty.
    pub(super) async fn drain_queue(&mut self) -> Result<()> {
        self.enqueue(usize::MAX).await.map(drop)
    }

    /// Closes the current file. The next rows start a new one.
    pub(super) async fn roll(&mut self) -> Result<()> {
        self.write_small().await?;
        self.close().await
    }

    /// The fragments in the order of their rows.
    pub(super) async fn finish(mut self) -> Result<Vec<(PartitionId, Fragment)>> {
        self.roll().await?;
        while self.finish_oldest().await? {}
        Ok(self.finished)
    }

    async fn write_small(&mut self) -> Result<()> {
        self.small_size = Size::default();
        self.small_memory.resize(0);
        match std::mem::take(&mut self.small).as_slice() {
            [] => Ok(()),
            [batch] => self.write(batch.clone()).await,
            all @ [first, ..] => self.write(concat_batches(first.schema_ref(), all)?).await,
        }
    }

    async fn write(&mut self, mut batch: RecordBatch) -> Result<()> {
        let (max_rows, max_bytes) = (self.max_rows, self.max_bytes);
        while batch.num_rows() > 0 {
            let rows = batch.num_rows().min(max_rows - self.open_size.rows);
            let head = batch.slice(0, rows);
            if let Some(dictionaries) = &mut self.dictionaries
                && !dictionaries.try_add(&head)?
                && self.open.is_some()
            {
                self.close().await?;
                continue;
            }
            batch = batch.slice(rows, batch.num_rows() - rows);
            self.send(head).await?;
            if self.open_size.rows >= max_rows {
                self.close().await?;
            } else if self.open_size.bytes as f64 >= max_bytes as f64 * self.compression {
                // Wait for this file's compression ratio, which sizes the next one.
                self.close().await?;
                while self.finish_oldest().await? {}
            }
        }
        Ok(())
    }

    async fn send(&mut self, batch: RecordBatch) -> Result<()> {
        let (rows, bytes) = (batch.num_rows(), batch_bytes(&batch));
        let memory = self.context.memory.rows.claim(bytes);
        let permit = self.enqueue(bytes).await?;
        let file = match &mut self.open {
            Some(file) => file,
            none => none.insert(self.context.start_file(self.partition.bucket, self.buffer)),
        };
        if !file.push(batch, permit, memory)? {
            self.close().await?;
            while self.finish_oldest().await? {}
            return internal_err!("a data file ended before its rows did");
        }
        self.open_size.rows += rows;
        self.open_size.bytes += bytes;
        self.context.metrics.rows.add(rows);
        self.fit_memory_pool().await
    }

    /// Writes out what this writer buffers, if the memory pool does not cover the write's rows.
    async fn fit_memory_pool(&mut self) -> Result<()> {
        while self.context.memory.rows.is_overdrawn() {
            if !self.finish_oldest().await? {
                self.request_flush().await?;
                return self.drain_queue().await;
            }
        }
        Ok(())
    }

    /// Waits until the queue has room for `bytes`, or is empty.
    async fn enqueue(&mut self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let share = bytes.min(self.queue_bytes as usize) as u32;
        let permit = Arc::clone(&self.queue).acquire_many_owned(share).await;
        permit.map_err(|closed| internal_datafusion_err!("{closed}"))
    }

    async fn close(&mut self) -> Result<()> {
        let Some(file) = self.open.take() else {
            return Ok(());
        };
        self.closing.push_back((
            self.partition,
            std::mem::take(&mut self.open_size),
            file.close(),
        ));
        if let Some(dictionaries) = &mut self.dictionaries {
            dictionaries.values.clear();
            dictionaries.memory.resize(0);
        }
        let buffer = self.buffer;
        let buffered = |(_, size, _): &(_, Size, _)| size.bytes.min(buffer);
        while self.closing.len() > self.max_closing
            || self.closing.iter().map(buffered).sum::<usize>() > buffer
        {
            self.finish_oldest().await?;
        }
        Ok(())
    }

    /// False if there was no file to wait for.
    async fn finish_oldest(&mut self) -> Result<bool> {
        let Some((partition, size, file)) = self.closing.pop_front() else {
            return Ok(false);
        };
        let fragment = file.finish().await?;
        if let Some(stored) = fragment
            .files
            .first()
            .and_then(|file| file.file_size_bytes.get())
        {
            self.compression =
                (size.bytes as f64 / stored.get() as f64).clamp(1.0, MAX_COMPRESSION);
        }
        self.finished.push((partition, fragment));
        self.context.metrics.files.add(1);
        Ok(true)
    }
}

/// The values in the current file of each dictionary with 8-bit or 16-bit keys. A file that has
/// more than its keys can count is written without complaint and cannot be read.
struct NarrowDictionaries {
    values: Vec<HashSet<ScalarValue>>,
    memory: Claim,
}

impl NarrowDictionaries {
    /// Adds the values of `batch`, and says whether they all still fit.
    fn try_add(&mut self, batch: &RecordBatch) -> Result<bool> {
        let mut arrays: Vec<ArrayData> = batch.columns().iter().map(|c| c.to_data()).collect();
        let (mut position, mut fits, mut added_bytes) = (0, true, 0);
        while let Some(array) = arrays.pop() {
            let (DataType::Dictionary(key, _), [values]) = (array.data_type(), array.child_data())
            else {
                arrays.extend_from_slice(array.child_data());
                continue;
            };
            let Some(bytes) = key.primitive_width().filter(|bytes| *bytes < 4) else {
                continue;
            };
            self.values
                .resize_with(self.values.len().max(position + 1), HashSet::new);
            let (seen, values) = (&mut self.values[position], make_array(values.clone()));
            for index in 0..values.len() {
                let value = ScalarValue::try_from_array(&values, index)?;
                let size = value.size();
                if seen.insert(value) {
                    added_bytes += size;
                }
            }
            // One key is kept for NULL.
            fits &= seen.len() + 1 < 1 << (8 * bytes - usize::from(key.is_signed_integer()));
            position += 1;
        }
        self.memory.grow(added_bytes);
        Ok(fits)
    }
}
