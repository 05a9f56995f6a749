//! Keeps packs in a dataset's `_stats/` folder.
//!
//! Packs never change. A writer merges the small ones into its own, and deletes them only after
//! that is stored, so an entry is always in some pack and the packs stay few.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::error::Result;
use futures::TryStreamExt;
use futures::future::{join_all, try_join_all};
use lance::Dataset;
use lance_io::object_store::ObjectStore;
use lance_object_store::path::Path;
use lance_object_store::{ObjectMeta, ObjectStoreExt};

use super::checksums::{CHECKSUM_SLOT, takes_precedence};
use super::collect::FileStats;
use super::column::{ColumnStats, FileIdentity};
use super::inherited::PackFolder;
use super::pack::{self, Directory, Section, Unreadable};
use crate::error::At;

const FOLDER: &str = "_stats";
const EXTENSION: &str = "pack";
/// Packs below this size are always merged.
const SMALL_PACK_BYTES: u64 = 16 << 10;
/// A pack is left alone if it is this many times the size of all smaller ones together.
const GROWTH_FACTOR: u64 = 4;
/// The size of a reader's first request. Most packs are smaller.
const HEAD_BYTES: u64 = 256 << 10;

/// Stores the statistics of data files of the dataset at `root`. They need not be committed yet.
pub(crate) async fn record(store: &ObjectStore, root: &Path, files: Vec<FileStats>) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    let mut packs = list(store, root).await?;
    packs.sort_by_key(|pack| pack.size);
    let mut total = pack::encode(&files).len() as u64;
    let small = packs.iter().take_while(|pack| {
        let is_small = pack.size <= SMALL_PACK_BYTES.max(total * GROWTH_FACTOR);
        total += pack.size;
        is_small
    });
    let mut merge = Merge::read(store, small.collect()).await;
    for file in files {
        merge.add(file.columns);
    }
    merge.replace_inputs(store, root).await
}

/// The names of the data files that have statistics.
pub(crate) async fn recorded_files(dataset: &Dataset) -> Result<HashSet<String>> {
    let (store, root) = folder_of(dataset).await?;
    let packs = list(&store, &root).await?;
    let merge = Merge::read(&store, packs.iter().collect()).await;
    Ok(merge.files.keys().map(|file| file.name.clone()).collect())
}

/// Drops the statistics of the data files whose names `keep` rejects.
pub(crate) async fn retain(dataset: &Dataset, keep: &(dyn Fn(&str) -> bool + Sync)) -> Result<()> {
    let (store, root) = folder_of(dataset).await?;
    retain_in(&store, &root, keep).await
}

/// [`retain`] for a dataset that may have no version yet.
pub(crate) async fn retain_in(
    store: &ObjectStore,
    root: &Path,
    keep: &(dyn Fn(&str) -> bool + Sync),
) -> Result<()> {
    let packs = list(store, root).await?;
    let mut merge = Merge::read(store, packs.iter().collect()).await;
    let before = merge.files.len();
    merge.files.retain(|file, _| keep(&file.name));
    if merge.files.len() == before {
        return Ok(());
    }
    merge.replace_inputs(store, root).await
}

pub(super) async fn folder_of(dataset: &Dataset) -> Result<(Arc<ObjectStore>, Path)> {
    let store = dataset.object_store(None).await.at(dataset.uri())?;
    Ok((store, dataset.branch_location().path))
}

pub(super) async fn list(store: &ObjectStore, root: &Path) -> Result<Vec<ObjectMeta>> {
    let folder = root.clone().join(FOLDER);
    let listed = store.inner.list(Some(&folder)).try_collect().await;
    let mut packs: Vec<ObjectMeta> = listed.map_err(lance::Error::from).at(&folder)?;
    packs.retain(|pack| pack.location.extension() == Some(EXTENSION));
    Ok(packs)
}

#[derive(Default)]
struct Merge {
    files: BTreeMap<Arc<FileIdentity>, BTreeMap<u32, ColumnStats>>,
    inputs: Vec<Path>,
}

impl Merge {
    /// Leaves out packs of a newer format, and those that cannot be fetched: as a rule, another
    /// writer has just merged them.
    async fn read(store: &ObjectStore, packs: Vec<&ObjectMeta>) -> Self {
        let mut reads = Vec::new();
        for pack in &packs {
            reads.push(async { store.inner.get(&pack.location).await?.bytes().await });
        }
        let mut merge = Self::default();
        for (pack, bytes) in packs.iter().zip(join_all(reads).await) {
            let Ok(bytes) = bytes else { continue };
            match pack::decode(&bytes) {
                Ok(columns) => merge.add(columns),
                Err(Unreadable::Damaged) => {
                    log::warn!("dropping the statistics in damaged {}", pack.location);
                    // Statistics can be collected again, but what a file once held cannot.
                    let checksums = pack::decode_columns(&bytes, |slot| slot == CHECKSUM_SLOT);
                    merge.add(checksums.unwrap_or_default());
                }
                Err(Unreadable::NewerFormat) => continue,
            }
            merge.inputs.push(pack.location.clone());
        }
        merge
    }

    fn add(&mut self, columns: impl IntoIterator<Item = (u32, ColumnStats)>) {
        for (slot, stats) in columns {
            let file = self.files.entry(Arc::clone(&stats.file)).or_default();
            let known = file.get(&slot).filter(|_| slot == CHECKSUM_SLOT);
            if !known.is_some_and(|known| takes_precedence(known, &stats)) {
                file.insert(slot, stats);
            }
        }
    }

    async fn replace_inputs(self, store: &ObjectStore, root: &Path) -> Result<()> {
        let files = self.files.into_iter();
        let files: Vec<_> = files
            .map(|(file, columns)| FileStats { file, columns })
            .collect();
        if !files.is_empty() {
            let name = format!("{}.{EXTENSION}", uuid::Uuid::new_v4().simple());
            let path = root.clone().join(FOLDER).join(name);
            let put = store.inner.put(&path, pack::encode(&files).into()).await;
            put.map_err(lance::Error::from).at(&path)?;
        }
        for input in &self.inputs {
            // A pack that stays only duplicates entries, and the next merge removes it.
            if let Err(error) = store.inner.delete(input).await {
                log::debug!("could not remove {input}: {error}");
            }
        }
        Ok(())
    }
}

pub(super) enum ReadError {
    Unreadable,
    Store(lance_object_store::Error),
}

impl From<Unreadable> for ReadError {
    fn from(_: Unreadable) -> Self {
        Self::Unreadable
    }
}

/// Reads the columns of one pack as they are asked for.
#[derive(Debug)]
pub(super) struct PackReader {
    meta: ObjectMeta,
    head: Bytes,
    /// Lists the columns not read yet.
    directory: Directory,
    files: Vec<Arc<FileIdentity>>,
}

impl PackReader {
    pub(super) async fn open(folder: &PackFolder, meta: &ObjectMeta) -> Result<Self, ReadError> {
        let store = &folder.store;
        let mut pack = Self {
            meta: meta.clone(),
            head: Bytes::new(),
            directory: Directory::default(),
            files: Vec::new(),
        };
        pack.head = pack.read(store, 0..meta.size.min(HEAD_BYTES)).await?;
        let header = Section::of_directory(&pack.head)?;
        pack.directory = header.directory(&pack.read(store, header.range()).await?)?;
        let files = pack.directory.files;
        let files = files.files(&pack.read(store, files.range()).await?)?;
        pack.files = files.into_iter().map(|file| folder.locate(file)).collect();
        Ok(pack)
    }

    /// The columns not read yet.
    pub(super) fn slots(&self) -> Vec<u32> {
        self.directory.columns.keys().copied().collect()
    }

    /// Those of `slots` that no earlier call returned. A damaged column is left out.
    pub(super) async fn take_columns(
        &mut self,
        store: &ObjectStore,
        slots: &[u32],
    ) -> Result<Vec<(u32, ColumnStats)>, ReadError> {
        let sections = slots
            .iter()
            .filter_map(|slot| self.directory.columns.get_key_value(slot));
        let sections: Vec<_> = sections.map(|(slot, section)| (*slot, *section)).collect();
        // Sections that lie close together are fetched in one request.
        let runs =
            sections.chunk_by(|a, b| b.1.range().start.wrapping_sub(a.1.range().end) <= HEAD_BYTES);
        let mut reads = Vec::new();
        for run in runs {
            reads.push(self.read_run(store, run));
        }
        let columns = try_join_all(reads).await?;
        self.directory
            .columns
            .retain(|slot, _| slots.binary_search(slot).is_err());
        Ok(columns.into_iter().flatten().collect())
    }

    async fn read_run(
        &self,
        store: &ObjectStore,
        run: &[(u32, Section)],
    ) -> Result<Vec<(u32, ColumnStats)>, ReadError> {
        let (Some((_, first)), Some((_, last))) = (run.first(), run.last()) else {
            return Ok(Vec::new());
        };
        let span = first.range().start..last.range().end;
        let bytes = self.read(store, span.clone()).await?;
        let mut columns = Vec::new();
        for (slot, section) in run {
            let Range { start, end } = section.range();
            let part =
                start.wrapping_sub(span.start) as usize..end.wrapping_sub(span.start) as usize;
            let entries = bytes
                .get(part)
                .and_then(|part| section.column(part, &self.files).ok());
            columns.extend(entries.into_iter().flatten().map(|stats| (*slot, stats)));
        }
        Ok(columns)
    }

    async fn read(&self, store: &ObjectStore, range: Range<u64>) -> Result<Bytes, ReadError> {
        if range.start > range.end || range.end > self.meta.size {
            return Err(ReadError::Unreadable);
        }
        if range.end <= self.head.len() as u64 {
            return Ok(self.head.slice(range.start as usize..range.end as usize));
        }
        let read = store.inner.get_range(&self.meta.location, range).await;
        read.map_err(ReadError::Store)
    }
}
