//! The statistics that a branch or clone has from its source.
//!
//! A branch or shallow clone has its source as a base, and reads the packs there. That holds for
//! those that other tools made too. A deep clone gets a copy of the entries of its files.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use datafusion::common::exec_err;
use datafusion::error::Result;
use lance::Dataset;
use lance_io::object_store::ObjectStore;
use lance_object_store::ObjectMeta;
use lance_object_store::path::Path;

use super::checksums::{self, CHECKSUM_SLOT, takes_precedence};
use super::collect::FileStats;
use super::column::{ColumnStats, FileIdentity};
use super::store::{self, PackReader, ReadError};
use crate::error::{At, without_credentials};
use crate::format::paths::base_root;

/// How often to list again when a pack was merged away between listing and reading.
const MAX_LISTINGS: usize = 10;

/// The table's own folder, as `None`, and then each base that is the folder of a table.
pub(super) fn bases_with_packs(dataset: &Dataset) -> Vec<Option<u32>> {
    let bases = dataset.manifest.base_paths.iter();
    let roots = bases.filter(|(_, base)| base.is_dataset_root);
    let mut bases = Vec::from_iter(roots.map(|(id, _)| Some(*id)).chain([None]));
    bases.sort_unstable();
    bases
}

/// The packs of a table, or of one of its bases.
pub(super) struct PackFolder {
    pub(super) store: Arc<ObjectStore>,
    root: Path,
    base: Option<u32>,
}

impl PackFolder {
    pub(super) async fn of(dataset: &Dataset, base: Option<u32>) -> Result<Self> {
        Ok(Self {
            store: dataset.object_store(base).await.at(dataset.uri())?,
            root: base_root(dataset, base)?,
            base,
        })
    }

    pub(super) async fn list(&self) -> Result<Vec<ObjectMeta>> {
        store::list(&self.store, &self.root).await
    }

    /// A file of a pack here, as the table names it. Other bases have the same ids in both tables.
    pub(super) fn locate(&self, mut file: Arc<FileIdentity>) -> Arc<FileIdentity> {
        if file.base.is_none() && self.base.is_some() {
            Arc::make_mut(&mut file).base = self.base;
        }
        file
    }

    /// Every entry. `None` if a pack was merged away meanwhile.
    async fn read_all(&self) -> Result<Option<Vec<(u32, ColumnStats)>>> {
        let mut all = Vec::new();
        for pack in self.list().await? {
            let read = async {
                let mut reader = PackReader::open(self, &pack).await?;
                let slots = reader.slots();
                reader.take_columns(&self.store, &slots).await
            };
            match read.await {
                Ok(columns) => all.extend(columns),
                Err(ReadError::Unreadable) => log::warn!("cannot decode {}", pack.location),
                Err(ReadError::Store(lance_object_store::Error::NotFound { .. })) => {
                    return Ok(None);
                }
                Err(ReadError::Store(error)) => {
                    return Err(lance::Error::from(error)).at(&pack.location);
                }
            }
        }
        Ok(Some(all))
    }
}

/// What is recorded of the data files of `dataset`, by name, for copies of them in no base.
pub(crate) async fn for_copies(dataset: &Dataset) -> Result<HashMap<String, FileStats>> {
    let mut bases = HashMap::new();
    for fragment in dataset.fragments().iter() {
        let files = fragment.referenced_lance_files();
        bases.extend(files.map(|file| (file.path.as_str(), file.base_id)));
    }
    let mut copies = HashMap::new();
    for base in bases_with_packs(dataset) {
        for (slot, column) in entries(dataset, base).await? {
            if bases.get(column.file.name.as_str()) != Some(&column.file.base) {
                continue;
            }
            let column = match slot {
                CHECKSUM_SLOT => checksums::for_copy(&column, base),
                _ => Some(column),
            };
            if let Some(column) = column {
                add(&mut copies, slot, column);
            }
        }
    }
    Ok(copies)
}

async fn entries(dataset: &Dataset, base: Option<u32>) -> Result<Vec<(u32, ColumnStats)>> {
    let folder = PackFolder::of(dataset, base).await?;
    for _ in 0..MAX_LISTINGS {
        if let Some(entries) = folder.read_all().await? {
            return Ok(entries);
        }
    }
    exec_err!(
        "other writers kept replacing the statistics of {} while they were read; try again",
        without_credentials(dataset.uri())
    )
}

fn add(copies: &mut HashMap<String, FileStats>, slot: u32, mut column: ColumnStats) {
    Arc::make_mut(&mut column.file).base = None;
    let copy = (copies.entry(column.file.name.clone())).or_insert_with(|| FileStats {
        file: Arc::clone(&column.file),
        columns: BTreeMap::new(),
    });
    let known = copy.columns.get(&slot).filter(|_| slot == CHECKSUM_SLOT);
    if copy.file.rows == column.file.rows
        && !known.is_some_and(|known| takes_precedence(known, &column))
    {
        copy.columns.insert(slot, column);
    }
}
