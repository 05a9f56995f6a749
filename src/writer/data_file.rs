//! Writes one data file: a task of its own encodes it, while the caller collects its statistics.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use datafusion::common::{DataFusionError, Result, internal_err};
use futures::{StreamExt, TryStreamExt};
use lance::dataset::WriteParams;
use lance::dataset::progress::NoopFragmentWriteProgress;
use lance::dataset::write::{PRIMARY_BASE_ID, TargetBaseInfo, write_fragments_internal};
use lance_core::datatypes::Schema;
use lance_io::object_writer::{initial_upload_size, upload_memory_bound_bytes};
use lance_table::format::{Fragment, RowIdMeta};
use lance_table::rowids::{RowIdSequence, write_row_ids};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::memory::{Claim, WriteMemory};
use super::streams::cooperative;
use crate::error::{At, Error};
use crate::format::checksum::WrittenChecksums;
use crate::format::encode::FileEncoder;
use crate::format::{batch_bytes, without_slack};
use crate::stats::{Bucket, StatsCollector};
use crate::transaction::{
    Recorder, StagedFile, Target, cancelled, data_folder, data_path, sync_blob_files, sync_file,
};

/// Lance's own page size.
const BYTES_PER_COLUMN: usize = 8 << 20;
/// The least that Lance's writer may cache, however full the memory pool is.
const MIN_CACHE_BYTES: usize = 1 << 20;
/// The most that a `tokio::fs::File` keeps as its write buffer.
pub(super) const LOCAL_BUFFER_BYTES: usize = 2 << 20;

enum Message {
    /// The permit is the batch's share of the queue.
    Rows(RecordBatch, OwnedSemaphorePermit, Claim),
    /// Write the buffered rows as pages, and then drop the permit.
    FlushPages(OwnedSemaphorePermit),
    /// If the channel closes without this, the write was cancelled.
    End,
}

pub(super) struct OpenFile {
    rows: UnboundedSender<Message>,
    statistics: StatsCollector,
    statistics_sender: oneshot::Sender<StatsCollector>,
    row_ids: Vec<u64>,
    columns: usize,
    task: ClosedFile,
}

/// A file that has all its rows, and may still be on its way to the store.
pub(super) struct ClosedFile {
    task: JoinHandle<Result<Fragment>>,
    row_ids: Vec<u64>,
    row_id_memory: Claim,
}

/// Counts what the task of one file buffers.
struct FileMemory {
    pages: Claim,
    output: Claim,
    is_local: bool,
}

impl FileMemory {
    /// The encoder holds `page_bytes`, and has passed `written` bytes to the store.
    fn update(&mut self, page_bytes: usize, written: usize) {
        self.pages.resize(page_bytes);
        self.output.resize(if self.is_local {
            written.min(LOCAL_BUFFER_BYTES)
        } else {
            // Lance does not say which parts of an upload are still in flight, so count the most.
            let max_bytes = upload_memory_bound_bytes(written as u64, false) as usize;
            max_bytes.min(initial_upload_size() + written)
        });
    }
}

impl OpenFile {
    /// `cache` bounds the bytes that are collected before they are encoded as pages.
    pub(super) fn start(
        target: &Arc<Target>,
        base: TargetBaseInfo,
        recorder: Recorder,
        bucket: Option<u32>,
        cache: usize,
        memory: &WriteMemory,
    ) -> Self {
        let mut statistics = StatsCollector::new(&target.schema);
        if !target.layout.order.is_empty() {
            statistics = statistics.with_order(target.layout.order.clone());
        }
        if let (Some((column, count)), Some(value)) = (target.layout.bucket, bucket) {
            statistics.set_bucket(column, Bucket { count, value });
        }
        let (rows, messages) = unbounded_channel();
        let (statistics_sender, collected) = oneshot::channel();
        let cache = match target.has_own_encoder() {
            true => cache,
            // Lance's writer cannot be told to flush, so its cache has to fit from the start.
            false => cache.min(memory.rows.capacity().max(MIN_CACHE_BYTES)),
        };
        let file_memory = FileMemory {
            pages: memory.rows.claim(0),
            output: memory.overhead.claim(0),
            is_local: base.object_store.has_direct_local_paths(),
        };
        let work = write(
            Arc::clone(target),
            base,
            recorder,
            messages,
            collected,
            cache,
            file_memory,
        );
        // Not aborted with the query: it ends by itself as soon as its rows stop, and aborting it
        // could leave a finished file that nobody knows the name of.
        let task = Handle::current().spawn(work);
        Self {
            rows,
            statistics,
            statistics_sender,
            row_ids: vec![],
            columns: target.schema.fields().len(),
            task: ClosedFile {
                task,
                row_ids: vec![],
                row_id_memory: memory.overhead.claim(0),
            },
        }
    }

    /// Adds rows, whose extra last column, if any, has their stable row ids. False if the file has
    /// failed; [`ClosedFile::finish`] then gives the error.
    pub(super) fn push(
        &mut self,
        mut batch: RecordBatch,
        permit: OwnedSemaphorePermit,
        memory: Claim,
    ) -> Result<bool> {
        if batch.num_columns() > self.columns {
            let ids = batch.remove_column(self.columns);
            let ids = ids.as_primitive_opt::<UInt64Type>().into_iter().flatten();
            self.row_ids.extend(ids.flatten());
            let bytes = self.row_ids.capacity() * size_of::<u64>();
            self.task.row_id_memory.resize(bytes);
        }
        let sent = self.rows.send(Message::Rows(batch.clone(), permit, memory));
        self.statistics.push(&batch)?;
        Ok(sent.is_ok())
    }

    /// A failure is reported by the next [`Self::push`] or by [`ClosedFile::finish`].
    pub(super) fn flush_pages(&self, permit: OwnedSemaphorePermit) {
        let _ = self.rows.send(Message::FlushPages(permit));
    }

    pub(super) fn close(self) -> ClosedFile {
        // If the task has failed, it has its own error to report.
        let _ = self.statistics_sender.send(self.statistics);
        let _ = self.rows.send(Message::End);
        ClosedFile {
            row_ids: self.row_ids,
            ..self.task
        }
    }
}

impl ClosedFile {
    pub(super) async fn finish(self) -> Result<Fragment> {
        let stopped = |error| DataFusionError::ExecutionJoin(Box::new(error));
        let mut fragment = self.task.await.map_err(stopped)??;
        if !self.row_ids.is_empty() {
            if fragment.physical_rows != Some(self.row_ids.len()) {
                return internal_err!("new rows and updated rows were written to one file");
            }
            let ids = write_row_ids(&RowIdSequence::from(self.row_ids.as_slice()));
            fragment.row_id_meta = Some(RowIdMeta::Inline(ids.into()));
        }
        Ok(fragment)
    }
}

async fn write(
    target: Arc<Target>,
    base: TargetBaseInfo,
    recorder: Recorder,
    messages: UnboundedReceiver<Message>,
    collected: oneshot::Receiver<StatsCollector>,
    cache: usize,
    memory: FileMemory,
) -> Result<Fragment> {
    let (uri, progress) = (target.uri(), &target.params.progress);
    progress.begin(&Fragment::new(0)).await.at(uri)?;
    let checksums = WrittenChecksums::default();
    let (mut fragments, written_schema) = if target.has_own_encoder() {
        (
            vec![encode(&target, &base, messages, cache, &checksums, memory).await?],
            None,
        )
    } else {
        let (fragments, schema) =
            encode_with_lance(&target, &base, messages, cache, &checksums, memory).await?;
        (fragments, Some(schema))
    };
    let schema = written_schema.as_ref().unwrap_or(&target.spec.schema);
    let mut statistics = collected.await.ok();
    let mut paths = vec![];
    for file in fragments.iter().flat_map(|fragment| &fragment.files) {
        let path = data_path(&base, file);
        let staged = StagedFile {
            store: Arc::clone(&base.object_store),
            path: path.clone(),
            stats: statistics
                .take()
                .map(|collector| collector.finish(file, schema))
                .map(|stats| stats.with_written(&checksums, &base.base_dir, &path)),
        };
        recorder.send(staged).map_err(|_| cancelled())?;
        paths.push(path);
    }
    let (Some(fragment), [path]) = (fragments.pop(), paths.as_slice()) else {
        return internal_err!("Lance wrote {} files where one was asked for", paths.len());
    };
    if schema.field_ids() != target.spec.schema.field_ids() {
        return Err(Error::conflict(
            uri,
            "the table's columns changed during this write",
        ));
    }
    if target.settings().sync_writes && base.object_store.has_direct_local_paths() {
        sync_file(path).await.map_err(lance::Error::from).at(uri)?;
        if schema.fields_pre_order().any(|field| field.is_blob_v2()) {
            sync_blob_files(&base.base_dir, path).await.at(uri)?;
        }
    }
    progress.complete(&fragment).await.at(uri)?;
    Ok(fragment)
}

async fn encode(
    target: &Target,
    base: &TargetBaseInfo,
    mut messages: UnboundedReceiver<Message>,
    cache: usize,
    checksums: &WrittenChecksums,
    mut memory: FileMemory,
) -> Result<Fragment> {
    let (uri, name) = (target.uri(), target.new_file_name());
    let (store, path) = (&base.object_store, data_folder(base).join(name.as_str()));
    let output = checksums.writer(&path, store.create(&path).await.at(uri)?);
    let (schema, page_bytes) = (&target.spec.schema, page_bytes(target, cache));
    let mut file = FileEncoder::new(output, schema, &target.symbols, page_bytes).at(uri)?;
    loop {
        match messages.recv().await.ok_or_else(cancelled)? {
            Message::Rows(batch, permit, queued) => {
                drop(permit);
                memory.pages.merge(queued);
                file.push(&batch).await.at(uri)?;
                memory.update(file.buffered_bytes(), file.written_bytes());
            }
            Message::FlushPages(_permit) => {
                file.flush_pages().await.at(uri)?;
                memory.update(file.buffered_bytes(), file.written_bytes());
            }
            Message::End => break,
        }
    }
    let base_id = Some(base.base_id).filter(|id| *id != PRIMARY_BASE_ID);
    let finished = file.finish(&name, base_id).await;
    if finished.is_err() {
        // The request that failed may have taken effect.
        let _ = store.delete(&path).await;
    }
    finished.at(uri)
}

/// Lance's own limits and progress reports are turned off, so that it writes exactly one file.
async fn encode_with_lance(
    target: &Target,
    base: &TargetBaseInfo,
    messages: UnboundedReceiver<Message>,
    cache: usize,
    checksums: &WrittenChecksums,
    memory: FileMemory,
) -> Result<(Vec<Fragment>, Schema)> {
    let mut base = base.clone();
    base.object_store = checksums.store(&base.object_store).at(target.uri())?;
    let mut options = (target.params.file_writer_options.clone()).unwrap_or_default();
    let cache = page_bytes(target, cache) * target.schema.fields().len();
    let cache = *options.data_cache_bytes.get_or_insert(cache as u64) as usize;
    // Lance would copy every array, in case it is a slice of a large one.
    options.keep_original_array.get_or_insert(true);
    let batches = futures::stream::try_unfold(messages, |mut messages| async {
        let (batch, queued) = loop {
            match messages.recv().await.ok_or_else(cancelled)? {
                Message::Rows(batch, _, queued) => break (batch, queued),
                Message::FlushPages(_) => {}
                Message::End => return Ok(None),
            }
        };
        let columns = batch.columns().iter().map(without_slack).collect();
        let batch = RecordBatch::try_new(batch.schema(), columns)?;
        Ok::<_, DataFusionError>(Some(((batch, queued), messages)))
    });
    // Shared, so that the claims outlast the stream while Lance finishes the file.
    let memory = Arc::new(Mutex::new(memory));
    let (shared, mut received) = (Arc::clone(&memory), 0_usize);
    let batches = batches.map_ok(move |(batch, queued): (RecordBatch, Claim)| {
        // Lance does not say how full its cache is, so count the most that it can hold.
        let (mut memory, bytes) = (shared.lock(), batch_bytes(&batch));
        memory.pages.merge(queued);
        memory.update(received.min(cache) + bytes, received);
        received += bytes;
        batch
    });
    let params = WriteParams {
        max_rows_per_file: u32::MAX as usize,
        max_rows_per_group: target.settings().max_rows_per_group,
        max_bytes_per_file: usize::MAX,
        progress: Arc::new(NoopFragmentWriteProgress::new()),
        file_writer_options: Some(options),
        ..target.params.clone()
    };
    let written = write_fragments_internal(
        target.file_version,
        target.kept_table(),
        checksums.store(&target.location.store).at(target.uri())?,
        &target.location.root,
        target.spec.schema.clone(),
        cooperative(Arc::clone(&target.schema), batches.fuse()),
        params,
        (base.base_id != PRIMARY_BASE_ID).then(|| vec![base]),
    );
    Box::pin(written).await.at(target.uri())
}

/// Each column's share of `cache`.
fn page_bytes(target: &Target, cache: usize) -> usize {
    (cache / target.schema.fields().len().max(1)).min(BYTES_PER_COLUMN)
}
