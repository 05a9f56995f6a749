//! Ranged reads of one data file. Nothing is memory-mapped, so a truncated file is an error.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use arrow::buffer::Buffer;
use datafusion::common::exec_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::physical_plan::metrics::Count;
use futures::future::try_join_all;
use lance_io::traits::Reader;
use lance_table::format::DataFile;
use tokio::sync::{OnceCell, Semaphore};

use super::context::{ColumnKey, ReadContext};
use super::requests;
use crate::error::At;
use crate::format::checksum::BlockChecksums;
use crate::format::paths::{data_file_path, display_path};

/// Ranges closer than this many of the store's blocks share a request.
const BLOCKS_BETWEEN_REQUESTS: u64 = 2;
/// The first guess at the size of a file's metadata, in the store's blocks.
const TAIL_BLOCKS: u64 = 4;

/// What is wrong with bytes that do not decode.
#[derive(Debug)]
pub(crate) struct Damage(String);

pub(super) fn damage(what: &str) -> Damage {
    Damage(what.to_owned())
}

impl<E: std::error::Error> From<E> for Damage {
    fn from(error: E) -> Self {
        Self(crate::error::without_source_positions(&error.to_string()))
    }
}

pub(super) struct FileReader {
    pub(super) name: Arc<str>,
    pub(super) size: u64,
    pub(super) block_size: u64,
    is_local: bool,
    /// Set if reads are verified.
    checksums: Option<Arc<BlockChecksums>>,
    reader: Box<dyn Reader>,
    #[cfg(target_os = "linux")]
    local: Option<std::fs::File>,
    tail: OnceCell<Fetched>,
    bytes_read: Count,
    requests: Arc<Semaphore>,
}

impl FileReader {
    pub(super) async fn open(context: &ReadContext, file: &DataFile) -> Result<Self> {
        let dataset = &context.dataset;
        let store = dataset.object_store(file.base_id).await.at(dataset.uri())?;
        let path = data_file_path(dataset, file)?;
        let name: Arc<str> = display_path(&store, &path).into();
        let size = match file.file_size_bytes.get() {
            Some(size) => size.get(),
            None => store.size(&path).await.at(&path)?,
        };
        let verifier = context.verifier.as_ref();
        let checksums = verifier.and_then(|verifier| verifier.checksums_of(&path));
        if let Some(checksums) = checksums {
            (checksums.check_size(size)).map_err(|what| damaged_file(&name, what))?;
        }
        Ok(Self {
            name,
            checksums: checksums.cloned(),
            size,
            block_size: store.block_size() as u64,
            is_local: store.has_direct_local_paths(),
            reader: store.open_with_size(&path, size as usize).await.at(&path)?,
            #[cfg(target_os = "linux")]
            local: store
                .has_direct_local_paths()
                .then(|| std::fs::File::open(lance_io::local::to_local_path(&path)).ok())
                .flatten(),
            tail: OnceCell::new(),
            bytes_read: context.bytes_read.clone(),
            requests: Arc::clone(&context.requests),
        })
    }

    /// The key of column `slot` in the metadata cache.
    pub(super) fn cache_key(&self, slot: u32) -> ColumnKey {
        ColumnKey {
            file: Arc::clone(&self.name),
            slot,
            is_verified: self.checksums.is_some(),
        }
    }

    pub(super) fn damaged(&self, Damage(what): Damage) -> DataFusionError {
        damaged_file(&self.name, what)
    }

    /// Fetches the end of the file, where its metadata is. Later reads are served from it if they can be.
    pub(super) async fn load_tail(&self) -> Result<()> {
        let range = self.size.saturating_sub(self.block_size * TAIL_BLOCKS)..self.size;
        self.tail
            .get_or_try_init(|| self.fetch(vec![range]))
            .await?;
        Ok(())
    }

    fn coalesce_gap(&self) -> u64 {
        let gap = self.block_size * BLOCKS_BETWEEN_REQUESTS;
        // Two ranges in one checksum block would each read all of it.
        (self.checksums.as_ref()).map_or(gap, |checksums| gap.max(checksums.block()))
    }

    /// Reads `ranges`, in one request where they lie close together.
    pub(super) async fn fetch(&self, ranges: Vec<Range<u64>>) -> Result<Fetched> {
        let ranges = match self.is_local {
            true => requests::for_disk(ranges, self.coalesce_gap()),
            false => requests::for_object_store(ranges, self.coalesce_gap()),
        };
        let mut reads = Vec::with_capacity(ranges.len());
        for range in ranges {
            reads.push(async move {
                self.read(range.clone())
                    .await
                    .map(|bytes| (range.start, bytes))
            });
        }
        Ok(Fetched(try_join_all(reads).await?))
    }

    pub(super) async fn read(&self, range: Range<u64>) -> Result<Buffer> {
        if range.start > range.end || range.end > self.size {
            return Err(self.damaged(damage("it points outside itself")));
        }
        if range.is_empty() {
            return Ok(Buffer::default());
        }
        if let Some(bytes) = self.tail.get().and_then(|tail| tail.get(&range).ok()) {
            return Ok(bytes);
        }
        let Some(checksums) = &self.checksums else {
            return self.read_unverified(range).await;
        };
        let blocks = checksums.covering(&range);
        let bytes = self.read_unverified(blocks.clone()).await?;
        (checksums.verify(&blocks, &bytes)).map_err(|what| damaged_file(&self.name, what))?;
        let (start, len) = (range.start - blocks.start, range.end - range.start);
        Ok(bytes.slice_with_length(start as usize, len as usize))
    }

    async fn read_unverified(&self, range: Range<u64>) -> Result<Buffer> {
        let len = (range.end - range.start) as usize;
        self.bytes_read.add(len);
        if let Some(bytes) = self.read_cached(range.start, len) {
            return Ok(bytes);
        }
        let _permit = self.requests.acquire().await;
        let read = self
            .reader
            .get_range(range.start as usize..range.end as usize)
            .await;
        let bytes = read.map_err(lance::Error::from).at(&self.name)?;
        if bytes.len() != len {
            return Err(self.damaged(damage("it is truncated")));
        }
        Ok(bytes.into())
    }

    /// Reads on this thread if the operating system has the bytes in memory. That saves two
    /// thread switches and leaves the bytes in this core's cache, and it never waits for a disk.
    #[cfg(target_os = "linux")]
    fn read_cached(&self, offset: u64, len: usize) -> Option<Buffer> {
        use rustix::io::{ReadWriteFlags, preadv2};
        let file = self.local.as_ref()?;
        let mut bytes = arrow::buffer::MutableBuffer::from_len_zeroed(len);
        let into = &mut [std::io::IoSliceMut::new(&mut bytes)];
        let read = preadv2(file, into, offset, ReadWriteFlags::NOWAIT).ok()?;
        (read == len).then(|| bytes.into())
    }

    #[cfg(not(target_os = "linux"))]
    fn read_cached(&self, _offset: u64, _len: usize) -> Option<Buffer> {
        None
    }
}

pub(crate) fn damaged_file(name: &str, what: impl Display) -> DataFusionError {
    exec_datafusion_err!("data file {name} is damaged: {what}")
}

/// Parts of a file, each with its offset, in order.
#[derive(Debug, Default)]
pub(super) struct Fetched(Vec<(u64, Buffer)>);

impl Fetched {
    pub(super) fn get(&self, range: &Range<u64>) -> Result<Buffer, Damage> {
        let after = self.0.partition_point(|(start, _)| *start <= range.start);
        match self.0[..after].last() {
            Some((start, bytes))
                if range.start <= range.end && range.end - start <= bytes.len() as u64 =>
            {
                let len = (range.end - range.start) as usize;
                Ok(bytes.slice_with_length((range.start - start) as usize, len))
            }
            _ => Err(damage("a page's parts overlap")),
        }
    }

    pub(super) fn memory_size(&self) -> usize {
        self.0.iter().map(|(_, bytes)| bytes.len()).sum()
    }
}
