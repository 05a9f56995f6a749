//! What the readers of one scan partition share.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{DataType, FieldRef};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_plan::metrics::Count;
use lance::Dataset;
use lance_io::object_store::ObjectStore;
use lance_io::scheduler::{ScanScheduler, SchedulerConfig};
use moka::sync::Cache;
use tokio::sync::Semaphore;

use super::layout::ColumnLayout;
use super::page::Page;
use crate::format::checksum::Verifier;
use crate::table::{StoredColumn, SystemColumn};

const CACHED_LAYOUT_BYTES: u64 = 128 << 20;
const CACHED_PAGE_BYTES: u64 = 256 << 20;
const MAX_CONCURRENT_REQUESTS: usize = 64;

/// A column to read, and the field that it becomes.
#[derive(Debug, Clone)]
pub(crate) enum ReadColumn {
    Stored(Box<StoredColumn>, FieldRef),
    System(SystemColumn, FieldRef),
    /// The size of each value of a blob column.
    BlobSize(Box<StoredColumn>, FieldRef),
}

impl ReadColumn {
    pub(crate) fn field(&self) -> &FieldRef {
        match self {
            Self::Stored(_, field) | Self::System(_, field) | Self::BlobSize(_, field) => field,
        }
    }

    pub(crate) fn stored(&self) -> Option<&StoredColumn> {
        match self {
            Self::Stored(column, _) => Some(column),
            Self::System(..) | Self::BlobSize(..) => None,
        }
    }
}

/// Identifies a column of a data file. Data files never change, so entries are never invalidated.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct ColumnKey {
    pub(super) file: Arc<str>,
    pub(super) slot: u32,
    /// A verifying scan must not use what another scan decoded from damaged bytes.
    pub(super) is_verified: bool,
}

/// One table's page layouts, chunk indexes and dictionaries. It holds no rows.
pub(crate) struct MetadataCache {
    pub(super) layouts: Cache<ColumnKey, Arc<ColumnLayout>>,
    /// By the page's position in its column, and the type that its dictionary is decoded to.
    pub(super) pages: Cache<(ColumnKey, usize, DataType), Arc<Page>>,
}

impl Default for MetadataCache {
    fn default() -> Self {
        let weight = |bytes: usize| u32::try_from(bytes).unwrap_or(u32::MAX);
        Self {
            layouts: Cache::builder()
                .weigher(move |_, layout: &Arc<ColumnLayout>| weight(layout.memory_size))
                .max_capacity(CACHED_LAYOUT_BYTES)
                .build(),
            pages: Cache::builder()
                .weigher(move |_, page: &Arc<Page>| weight(page.memory_size()))
                .max_capacity(CACHED_PAGE_BYTES)
                .build(),
        }
    }
}

impl fmt::Debug for MetadataCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MetadataCache").finish_non_exhaustive()
    }
}

pub(crate) struct ReadContext {
    pub(super) dataset: Arc<Dataset>,
    pub(super) columns: Arc<[ReadColumn]>,
    pub(super) cache: Arc<MetadataCache>,
    pub(super) bytes_read: Count,
    pub(super) requests: Arc<Semaphore>,
    pub(super) verifier: Option<Arc<Verifier>>,
    reservation: MemoryReservation,
    io_buffer_size: u64,
    scheduler: OnceLock<Arc<ScanScheduler>>,
    scheduler_bytes_counted: AtomicU64,
}

impl ReadContext {
    pub(crate) fn new(
        dataset: Arc<Dataset>,
        columns: Arc<[ReadColumn]>,
        cache: Arc<MetadataCache>,
        bytes_read: Count,
        reservation: MemoryReservation,
        io_buffer_size: usize,
        verifier: Option<Arc<Verifier>>,
    ) -> Self {
        Self {
            dataset,
            columns,
            cache,
            bytes_read,
            requests: Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS)),
            verifier,
            reservation,
            io_buffer_size: io_buffer_size as u64,
            scheduler: OnceLock::new(),
            scheduler_bytes_counted: AtomicU64::new(0),
        }
    }

    /// The dataset that Lance's readers are opened on.
    pub(super) async fn dataset_for_lance(&self) -> Result<&Arc<Dataset>> {
        match &self.verifier {
            Some(verifier) => verifier.dataset().await,
            None => Ok(&self.dataset),
        }
    }

    /// Counts `bytes` in the memory pool until the result is dropped. It cannot fail: a scan has
    /// nothing to spill, its buffers are bounded, and the operators that can spill make room.
    pub(super) fn reserve(&self, bytes: usize) -> MemoryReservation {
        let reservation = self.reservation.new_empty();
        reservation.grow(bytes);
        reservation
    }

    /// The I/O scheduler that all Lance readers of this partition share.
    pub(super) fn scheduler(&self, store: Arc<ObjectStore>) -> Arc<ScanScheduler> {
        let config = || SchedulerConfig::new(self.io_buffer_size);
        Arc::clone(
            self.scheduler
                .get_or_init(|| ScanScheduler::new(store, config())),
        )
    }

    pub(super) fn count_scheduler_bytes(&self) {
        let total = self
            .scheduler
            .get()
            .map_or(0, |scheduler| scheduler.stats().bytes_read);
        let counted = self
            .scheduler_bytes_counted
            .fetch_max(total, Ordering::Relaxed);
        self.bytes_read.add(total.saturating_sub(counted) as usize);
    }
}
