//! Cuts a stream of rows into data files, in bounded memory.
//!
//! We cut, not Lance, so that every zone of statistics belongs to a known file. A file is still
//! being encoded while the next one fills, so that even a single stream keeps several cores busy.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use arrow::array::{Array, ArrayData, RecordBatch, make_array};
use arrow::compute::concat_batches;
use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, internal_datafusion_err, internal_err};
use lance_table::format::Fragment;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::data_file::{ClosedFile, OpenFile};
use super::fragment_writer::FragmentWriter;
use super::spill::buffer_size;
use crate::format::batch_bytes;
use crate::table::has_narrow_dictionary;

/// Smaller batches are joined up to this many rows or bytes before they are written.
const JOINED_ROWS: usize = 2048;
const JOINED_BYTES: usize = 1 << 20;
/// The most that waits for a cutter's files to take it.
const QUEUED_BYTES: usize = 32 << 20;
/// The most files that all the cutters of a write have under way, unless that is fewer than two each.
const FILES_UNDER_WAY: usize = 32;
/// How many files that share a queue may be ending their pages at a time.
const PAGE_ENDS_UNDER_WAY: usize = 4;
/// The most that a file is assumed to shrink in encoding, when it is cut by size.
const BEST_COMPRESSION: f64 = 8.0;

/// Says which rows may share a file, and labels the files that they went to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(super) struct Label {
    pub(super) group: usize,
    pub(super) bucket: Option<u32>,
}

impl Label {
    /// For the rows with `key`, whose first value is their bucket if the table has buckets.
    pub(super) fn of(stage: &FragmentWriter, key: &[ScalarValue], group: usize) -> Self {
        let bucket = match (stage.target.layout.bucket, key.first()) {
            (Some(_), Some(ScalarValue::UInt32(bucket))) => *bucket,
            _ => None,
        };
        Self { group, bucket }
    }
}

pub(super) struct RollingFileWriter {
    stage: Arc<FragmentWriter>,
    cutters: usize,
    buffer: usize,
    queue: Arc<Semaphore>,
    queue_bytes: u32,
    max_closing: usize,
    label: Label,
    small: Vec<RecordBatch>,
    small_size: Size,
    open: Option<OpenFile>,
    open_size: Size,
    dictionaries: Option<NarrowDictionaries>,
    /// Bytes in memory for each byte in a file, as last seen.
    compression: f64,
    closing: VecDeque<(Label, Size, ClosedFile)>,
    finished: Vec<(Label, Fragment)>,
}

#[derive(Clone, Copy, Default)]
struct Size {
    rows: usize,
    bytes: usize,
}

impl RollingFileWriter {
    /// One of `cutters` that work side by side.
    pub(super) fn new(stage: &Arc<FragmentWriter>, cutters: usize) -> Self {
        let buffer = buffer_size(stage.target.settings(), &stage.context, cutters);
        let queue_bytes = (buffer / 2).clamp(1, QUEUED_BYTES);
        let mut fields = stage.target.schema.fields().iter();
        let narrow = fields.any(|field| has_narrow_dictionary(field.data_type()));
        Self {
            stage: Arc::clone(stage),
            cutters,
            buffer,
            queue: Arc::new(Semaphore::new(queue_bytes)),
            queue_bytes: queue_bytes as u32,
            max_closing: (FILES_UNDER_WAY / cutters.max(1)).clamp(2, 8) - 1,
            label: Label::default(),
            small: vec![],
            small_size: Size::default(),
            open: None,
            open_size: Size::default(),
            dictionaries: narrow.then(NarrowDictionaries::default),
            compression: 1.0,
            closing: VecDeque::new(),
            finished: vec![],
        }
    }

    /// Another cutter, which shares this one's queue.
    pub(super) fn sibling(&self) -> Self {
        Self {
            queue: Arc::clone(&self.queue),
            ..Self::new(&self.stage, self.cutters)
        }
    }

    pub(super) async fn push(&mut self, label: Label, batch: RecordBatch) -> Result<()> {
        if label != self.label {
            self.cut().await?;
            self.label = label;
        }
        let (rows, bytes) = (batch.num_rows(), batch_bytes(&batch));
        if rows >= JOINED_ROWS / 2 || bytes >= JOINED_BYTES / 2 || self.dictionaries.is_some() {
            self.write_small().await?;
            return self.write(batch).await;
        }
        self.small.push(batch);
        self.small_size.rows += rows;
        self.small_size.bytes += bytes;
        if self.small_size.rows >= JOINED_ROWS || self.small_size.bytes >= JOINED_BYTES {
            self.write_small().await?;
        }
        Ok(())
    }

    /// Has the rows so far written as pages, so that the current file holds on to none of them.
    pub(super) async fn end_pages(&mut self) -> Result<()> {
        self.write_small().await?;
        let permit = self.enqueue(self.queue_bytes as usize / PAGE_ENDS_UNDER_WAY);
        let permit = permit.await?;
        if let Some(file) = &self.open {
            file.end_pages(permit);
        }
        Ok(())
    }

    /// Waits until the files of this cutter and its siblings have taken all that was sent to them.
    pub(super) async fn catch_up(&mut self) -> Result<()> {
        self.enqueue(usize::MAX).await.map(drop)
    }

    /// Ends the current file.
    pub(super) async fn cut(&mut self) -> Result<()> {
        self.write_small().await?;
        self.close().await
    }

    /// The fragments in the order of their rows.
    pub(super) async fn finish(mut self) -> Result<Vec<(Label, Fragment)>> {
        self.cut().await?;
        while self.finish_oldest().await? {}
        Ok(self.finished)
    }

    async fn write_small(&mut self) -> Result<()> {
        self.small_size = Size::default();
        match std::mem::take(&mut self.small).as_slice() {
            [] => Ok(()),
            [batch] => self.write(batch.clone()).await,
            all @ [first, ..] => self.write(concat_batches(first.schema_ref(), all)?).await,
        }
    }

    async fn write(&mut self, mut batch: RecordBatch) -> Result<()> {
        let target = Arc::clone(&self.stage.target);
        let (max_rows, max_bytes) = (
            target.settings().max_rows_per_file,
            target.settings().max_bytes_per_file,
        );
        while batch.num_rows() > 0 {
            let rows = batch.num_rows().min(max_rows - self.open_size.rows);
            let head = batch.slice(0, rows);
            if let Some(dictionaries) = &mut self.dictionaries
                && !dictionaries.admit(&head)?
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
                // The next file is cut by how well this one compressed.
                self.close().await?;
                while self.finish_oldest().await? {}
            }
        }
        Ok(())
    }

    async fn send(&mut self, batch: RecordBatch) -> Result<()> {
        let (rows, bytes) = (batch.num_rows(), batch_bytes(&batch));
        let permit = self.enqueue(bytes).await?;
        let file = match &mut self.open {
            Some(file) => file,
            none => none.insert(self.stage.start_file(self.label.bucket, self.buffer)),
        };
        if !file.push(batch, permit)? {
            self.close().await?;
            while self.finish_oldest().await? {}
            return internal_err!("a data file ended before its rows did");
        }
        self.open_size.rows += rows;
        self.open_size.bytes += bytes;
        self.stage.metrics.rows.add(rows);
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
            self.label,
            std::mem::take(&mut self.open_size),
            file.close(),
        ));
        if let Some(dictionaries) = &mut self.dictionaries {
            dictionaries.0.clear();
        }
        let buffer = self.buffer;
        let held = |(_, size, _): &(_, Size, _)| size.bytes.min(buffer);
        while self.closing.len() > self.max_closing
            || self.closing.iter().map(held).sum::<usize>() > buffer
        {
            self.finish_oldest().await?;
        }
        Ok(())
    }

    /// False if there was no file to wait for.
    async fn finish_oldest(&mut self) -> Result<bool> {
        let Some((label, size, file)) = self.closing.pop_front() else {
            return Ok(false);
        };
        let fragment = file.finish().await?;
        if let Some(stored) = fragment
            .files
            .first()
            .and_then(|file| file.file_size_bytes.get())
        {
            self.compression =
                (size.bytes as f64 / stored.get() as f64).clamp(1.0, BEST_COMPRESSION);
        }
        self.finished.push((label, fragment));
        self.stage.metrics.files.add(1);
        Ok(true)
    }
}

/// The values in the current file of each dictionary with 8-bit or 16-bit keys. A file that has
/// more than its keys can count is written without complaint and cannot be read.
#[derive(Default)]
struct NarrowDictionaries(Vec<HashSet<ScalarValue>>);

impl NarrowDictionaries {
    /// Adds the values of `batch`, and says whether they all still fit.
    fn admit(&mut self, batch: &RecordBatch) -> Result<bool> {
        let mut arrays: Vec<ArrayData> = batch.columns().iter().map(|c| c.to_data()).collect();
        let (mut position, mut fits) = (0, true);
        while let Some(array) = arrays.pop() {
            let (DataType::Dictionary(key, _), [values]) = (array.data_type(), array.child_data())
            else {
                arrays.extend_from_slice(array.child_data());
                continue;
            };
            let Some(bytes) = key.primitive_width().filter(|bytes| *bytes < 4) else {
                continue;
            };
            self.0
                .resize_with(self.0.len().max(position + 1), HashSet::new);
            let (seen, values) = (&mut self.0[position], make_array(values.clone()));
            for index in 0..values.len() {
                seen.insert(ScalarValue::try_from_array(&values, index)?);
            }
            // One key is kept for NULL.
            fits &= seen.len() + 1 < 1 << (8 * bytes - usize::from(key.is_signed_integer()));
            position += 1;
        }
        Ok(fits)
    }
}
