//! Stores the checksums of data files in packs, and loads them.
//!
//! They are stored as the statistics of a column that no file has. Release 0.1.0 drops the fields
//! that it does not know when it merges packs, but it carries such a column along unchanged.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::exec_err;
use datafusion::error::Result;
use futures::future::join_all;
use lance::Dataset;
use lance_object_store::ObjectMeta;
use lance_object_store::path::Path;
use lance_table::format::{DataFile, Fragment};
use prost::Message;
use tokio::sync::Mutex;

use super::bound::Bound;
use super::collect::FileStats;
use super::column::{ColumnStats, FileIdentity};
use super::inherited::{PackFolder, bases_with_packs};
use super::min_max::MinMax;
use super::store::{PackReader, ReadError};
use super::zone::{ZONE_ROWS, Zone, zone_rows};
use crate::error::{At, without_credentials};
use crate::format::blob_files::BlobFile;
use crate::format::checksum::{BlockChecksums, Verifier, WrittenChecksums};
use crate::format::paths::{data_file_path, relative_to};

/// The column index under which checksums are stored.
pub(super) const CHECKSUM_SLOT: u32 = u32::MAX;
/// The entry's type, which names its format. An entry of any other type is ignored.
const CHECKSUM_TYPE: &str = "checksums:1";
/// How often to list again when a pack was merged away between listing and reading.
const MAX_LISTINGS: usize = 10;

#[derive(Clone, PartialEq, Message)]
struct ChecksumEntry {
    /// Microseconds since 1970. Of two entries for one file, the earlier one counts.
    #[prost(int64, tag = "1")]
    recorded_at: i64,
    #[prost(message, required, tag = "2")]
    file: BlockChecksums,
    #[prost(message, repeated, tag = "3")]
    blobs: Vec<BlobEntry>,
}

#[derive(Clone, PartialEq, Message)]
struct BlobEntry {
    #[prost(string, tag = "1")]
    path: String,
    #[prost(uint32, optional, tag = "2")]
    base: Option<u32>,
    #[prost(message, required, tag = "3")]
    file: BlockChecksums,
}

impl ChecksumEntry {
    /// The entry is the minimum of the first zone.
    fn to_column(&self, file: &FileIdentity) -> ColumnStats {
        let rows = file.rows.max(1);
        let zones = (0..rows.div_ceil(ZONE_ROWS)).map(|zone| Zone {
            rows: zone_rows(zone, rows).len() as u64,
            nulls: 0,
            min_max: (zone == 0).then(|| MinMax {
                min: Bound::Bytes(self.encode_to_vec().into()),
                max: Bound::Top,
                exact: true,
            }),
        });
        let file = Arc::new(FileIdentity {
            rows,
            ..file.clone()
        });
        ColumnStats::complete(file, CHECKSUM_TYPE.to_owned(), zones.collect())
    }

    fn of_column(column: &ColumnStats) -> Option<Self> {
        let Bound::Bytes(bytes) = &column.zone(0)?.min_max.as_ref()?.min else {
            return None;
        };
        let entry = Self::decode(&bytes[..]).ok()?;
        let is_valid = column.logical_type == CHECKSUM_TYPE
            && entry.file.is_valid()
            && entry.blobs.iter().all(|blob| blob.file.is_valid());
        is_valid.then_some(entry)
    }
}

/// Whether a merge must keep the entry `known` rather than `other`, which is for the same file.
/// If their checksums differ, the later ones were taken from damaged bytes.
pub(super) fn takes_precedence(known: &ColumnStats, other: &ColumnStats) -> bool {
    let time = |column: &ColumnStats| ChecksumEntry::of_column(column).map(|it| it.recorded_at);
    time(known).is_some_and(|known| time(other).is_none_or(|other| known <= other))
}

/// The entry `column` from a pack in `pack_base`, for a copy of its file and blobs in no base.
pub(super) fn for_copy(column: &ColumnStats, pack_base: Option<u32>) -> Option<ColumnStats> {
    let mut entry = ChecksumEntry::of_column(column)?;
    for blob in &mut entry.blobs {
        // A descriptor that names another base than that of its data file still does in the copy.
        blob.base = blob
            .base
            .or(pack_base)
            .filter(|id| Some(*id) != column.file.base);
    }
    Some(entry.to_column(&column.file))
}

impl FileStats {
    /// Adds the checksums of the data file at `path`, and of the blob files that were written with
    /// it. `root` is the folder of their base.
    pub(crate) fn with_written(self, written: &WrittenChecksums, root: &Path, path: &Path) -> Self {
        let mut files = written.finish();
        let Some(file) = files.remove(path) else {
            return self;
        };
        let base = self.file.base;
        let blobs = files.into_iter().filter_map(|(path, checksums)| {
            let path = relative_to(root, &path)?;
            Some((BlobFile { base, path }, checksums))
        });
        self.with_checksums(file, blobs.collect())
    }

    pub(super) fn with_checksums(
        mut self,
        file: BlockChecksums,
        blobs: BTreeMap<BlobFile, BlockChecksums>,
    ) -> Self {
        let blobs = blobs.into_iter();
        let blobs = blobs.map(|(BlobFile { base, path }, file)| BlobEntry { path, base, file });
        let entry = ChecksumEntry {
            recorded_at: chrono::Utc::now().timestamp_micros(),
            file,
            blobs: blobs.collect(),
        };
        let column = entry.to_column(&self.file);
        self.columns.insert(CHECKSUM_SLOT, column);
        self
    }
}

/// The checksums in a table's packs.
#[derive(Debug, Default)]
pub(super) struct RecordedChecksums {
    packs_read: HashSet<(Option<u32>, Path)>,
    /// By base and name.
    files: HashMap<(Option<u32>, String), Recorded>,
    /// Compaction can pass a blob file on to a new data file, so these are not kept by data file.
    blobs: HashMap<BlobFile, Recorded>,
}

#[derive(Debug)]
struct Recorded {
    at: i64,
    checksums: Arc<BlockChecksums>,
}

impl RecordedChecksums {
    pub(super) fn of_file(&self, file: &DataFile) -> Option<&Arc<BlockChecksums>> {
        let recorded = self.files.get(&(file.base_id, file.path.clone()))?;
        Some(&recorded.checksums)
    }

    pub(super) fn of_blob(&self, blob: &BlobFile) -> Option<&Arc<BlockChecksums>> {
        Some(&self.blobs.get(blob)?.checksums)
    }

    /// Reads new packs, unless every data file of this version has a checksum. Unlike statistics,
    /// checksums are not optional to whoever asks for them, so a failing store is an error.
    pub(super) async fn load(&mut self, dataset: &Dataset) -> Result<()> {
        for base in bases_with_packs(dataset) {
            self.load_from(dataset, base).await?;
        }
        Ok(())
    }

    async fn load_from(&mut self, dataset: &Dataset, base: Option<u32>) -> Result<()> {
        for _ in 0..MAX_LISTINGS {
            if self.count_missing(dataset) == 0 {
                return Ok(());
            }
            let folder = PackFolder::of(dataset, base).await?;
            let mut packs = folder.list().await?;
            packs.retain(|pack| !self.packs_read.contains(&(base, pack.location.clone())));
            let mut reads = Vec::new();
            for pack in &packs {
                reads.push(read_pack(&folder, pack));
            }
            let mut was_merged_away = false;
            for (pack, read) in packs.iter().zip(join_all(reads).await) {
                match read {
                    Ok(columns) => columns
                        .iter()
                        .for_each(|(_, column)| self.insert(column, base)),
                    Err(ReadError::Unreadable) => log::warn!("cannot decode {}", pack.location),
                    Err(ReadError::Store(lance_object_store::Error::NotFound { .. })) => {
                        was_merged_away = true;
                    }
                    Err(ReadError::Store(error)) => {
                        return Err(lance::Error::from(error)).at(&pack.location);
                    }
                }
                self.packs_read.insert((base, pack.location.clone()));
            }
            if !was_merged_away {
                return Ok(());
            }
        }
        if self.count_missing(dataset) == 0 {
            return Ok(());
        }
        exec_err!(
            "other writers kept replacing the checksums of {} while they were read; try again",
            without_credentials(dataset.uri())
        )
    }

    /// `column` is from a pack in `pack_base`.
    fn insert(&mut self, column: &ColumnStats, pack_base: Option<u32>) {
        fn keep_earliest<K: Eq + std::hash::Hash>(
            known: &mut HashMap<K, Recorded>,
            key: K,
            at: i64,
            checksums: BlockChecksums,
        ) {
            if known.get(&key).is_none_or(|known| at < known.at) {
                let checksums = Arc::new(checksums);
                known.insert(key, Recorded { at, checksums });
            }
        }
        let Some(entry) = ChecksumEntry::of_column(column) else {
            return;
        };
        let (key, at) = (
            (column.file.base, column.file.name.clone()),
            entry.recorded_at,
        );
        keep_earliest(&mut self.files, key, at, entry.file);
        for BlobEntry { path, base, file } in entry.blobs {
            let base = base.or(pack_base);
            keep_earliest(&mut self.blobs, BlobFile { base, path }, at, file);
        }
    }

    fn count_missing(&self, dataset: &Dataset) -> usize {
        let files = data_files(dataset);
        files.filter(|file| self.of_file(file).is_none()).count()
    }

    fn verifier(&self, dataset: &Arc<Dataset>) -> Result<Verifier> {
        let mut by_path = HashMap::new();
        for file in data_files(dataset) {
            if let Some(checksums) = self.of_file(file) {
                by_path.insert(data_file_path(dataset, file)?, Arc::clone(checksums));
            }
        }
        for (blob, recorded) in &self.blobs {
            // It may belong to another version, with a base that this one lacks.
            if let Ok(path) = blob.full_path(dataset) {
                by_path.insert(path, Arc::clone(&recorded.checksums));
            }
        }
        Ok(Verifier::new(Arc::clone(dataset), by_path))
    }
}

fn data_files(dataset: &Dataset) -> impl Iterator<Item = &DataFile> {
    let fragments = dataset.fragments().iter();
    fragments.flat_map(Fragment::referenced_lance_files)
}

async fn read_pack(
    folder: &PackFolder,
    pack: &ObjectMeta,
) -> Result<Vec<(u32, ColumnStats)>, ReadError> {
    let mut reader = PackReader::open(folder, pack).await?;
    reader.take_columns(&folder.store, &[CHECKSUM_SLOT]).await
}

/// The checksums of one table that are in memory.
#[derive(Debug, Default)]
pub(crate) struct ChecksumCache(Mutex<CacheState>);

#[derive(Debug, Default)]
struct CacheState {
    recorded: RecordedChecksums,
    /// The last verifier, and how many of its data files have no checksum.
    last: Option<(Arc<Verifier>, usize)>,
}

impl ChecksumCache {
    /// The verifier of this version. While some of its files have no checksum, each call looks for
    /// new packs.
    pub(crate) async fn verifier(&self, dataset: &Arc<Dataset>) -> Result<Arc<Verifier>> {
        let mut state = self.0.lock().await;
        let last = state.last.clone();
        let last = last.filter(|(verifier, _)| verifier.is_for(dataset));
        if let Some((verifier, 0)) = last {
            return Ok(verifier);
        }
        state.recorded.load(dataset).await?;
        let missing = state.recorded.count_missing(dataset);
        if let Some((verifier, _)) = last.filter(|(_, before)| *before == missing) {
            return Ok(verifier);
        }
        if missing > 0 {
            let uri = without_credentials(dataset.uri());
            log::warn!("{missing} data files of {uri} have no checksum; ANALYZE TABLE adds them");
        }
        let verifier = Arc::new(state.recorded.verifier(dataset)?);
        state.last = Some((Arc::clone(&verifier), missing));
        Ok(verifier)
    }
}
