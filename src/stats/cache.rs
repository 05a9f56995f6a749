//! The statistics of one table that are in memory: loaded from packs, or learned by scans.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::datatypes::Field;
use futures::future::join_all;
use lance::Dataset;
use lance_object_store::ObjectMeta;
use lance_object_store::path::Path;
use lance_table::format::DataFile;
use tokio::sync::Mutex;

use super::column::{ColumnStats, FileIdentity};
use super::inherited::{PackFolder, bases_with_packs};
use super::store::{PackReader, ReadError};
use crate::table::{ColumnLocation, FragmentSize, StoredColumn};

/// How often to list again when a pack was merged away between listing and reading.
const MAX_LISTINGS: usize = 3;

/// One column's statistics in each fragment, in the manifest's order.
pub(crate) type FragmentStats = Arc<[Option<Arc<ColumnStats>>]>;

#[derive(Debug, Default)]
pub(crate) struct StatsCache(Mutex<CacheState>);

#[derive(Debug, Default)]
struct CacheState {
    /// By column index and file name.
    columns: HashMap<u32, HashMap<String, Vec<Arc<ColumnStats>>>>,
    /// By the base that they are in. `None` for a pack that cannot be read.
    packs: HashMap<Option<u32>, HashMap<Path, Option<PackReader>>>,
}

impl StatsCache {
    /// The statistics of `columns`. Where a file has none stored, the entry is one that scans fill
    /// in. A failure to read packs costs only their statistics.
    pub(crate) async fn load(
        &self,
        dataset: &Dataset,
        sizes: &[FragmentSize],
        columns: &[StoredColumn],
    ) -> Vec<FragmentStats> {
        let mut state = self.0.lock().await;
        for base in bases_with_packs(dataset) {
            let (found, missing) = state.look_up(dataset, sizes, columns);
            if missing.is_empty() {
                return found;
            }
            let missing: Vec<_> = missing.into_iter().collect();
            if let Err(error) = state.read_packs(dataset, base, &missing).await {
                log::warn!("scanning without statistics: {error}");
            }
        }
        state.look_up(dataset, sizes, columns).0
    }
}

impl CacheState {
    /// Returns the cached entries, and the column indexes for which some file has no stored entry.
    fn look_up(
        &mut self,
        dataset: &Dataset,
        sizes: &[FragmentSize],
        columns: &[StoredColumn],
    ) -> (Vec<FragmentStats>, BTreeSet<u32>) {
        let mut missing = BTreeSet::new();
        let mut found = Vec::new();
        for column in columns {
            // A scan sees JSON as text, but its stored statistics have no bounds.
            let can_learn = !lance_arrow::json::is_json_field(&Field::from(&column.field));
            let fragments = dataset.fragments().iter().zip(sizes);
            let stats = fragments.map(|(fragment, size)| match column.locate(fragment) {
                ColumnLocation::File { file, slot } => {
                    let stats = self.entry(file, slot, size.rows, column);
                    if !stats.is_stored {
                        missing.insert(slot);
                    }
                    (stats.is_stored || can_learn).then_some(stats)
                }
                ColumnLocation::Absent => Some(Arc::new(ColumnStats::all_null(size.rows))),
                ColumnLocation::Composite => None,
            });
            found.push(stats.collect());
        }
        (found, missing)
    }

    fn entry(
        &mut self,
        file: &DataFile,
        slot: u32,
        rows: u32,
        column: &StoredColumn,
    ) -> Arc<ColumnStats> {
        let by_name = self.columns.entry(slot).or_default();
        let mut known = by_name.get(&file.path).into_iter().flatten();
        if let Some(stats) = known.find(|stats| stats.describes(file, rows, column)) {
            return Arc::clone(stats);
        }
        let identity = Arc::new(FileIdentity::new(file, rows));
        let blank = Arc::new(ColumnStats::blank(
            identity,
            column.field.logical_type.to_string(),
        ));
        by_name
            .entry(file.path.clone())
            .or_default()
            .push(Arc::clone(&blank));
        blank
    }

    async fn read_packs(
        &mut self,
        dataset: &Dataset,
        base: Option<u32>,
        slots: &[u32],
    ) -> datafusion::error::Result<()> {
        let folder = PackFolder::of(dataset, base).await?;
        for _ in 0..MAX_LISTINGS {
            let listed = folder.list().await?;
            // Taken out while in use: if this future is dropped, the packs are read afresh.
            let mut known = self.packs.remove(&base).unwrap_or_default();
            let mut packs = HashMap::new();
            let mut reads = Vec::new();
            for meta in &listed {
                match known.remove(&meta.location) {
                    Some(None) => drop(packs.insert(meta.location.clone(), None)),
                    reader => reads.push(read_pack(&folder, meta, reader.flatten(), slots)),
                }
            }
            let mut was_merged_away = false;
            for (path, read) in join_all(reads).await {
                match read {
                    Ok((reader, columns)) => {
                        self.insert(columns);
                        packs.insert(path, Some(reader));
                    }
                    Err(ReadError::Unreadable) => drop(packs.insert(path, None)),
                    Err(ReadError::Store(lance_object_store::Error::NotFound { .. })) => {
                        was_merged_away = true
                    }
                    Err(ReadError::Store(error)) => log::warn!("could not read {path}: {error}"),
                }
            }
            self.packs.insert(base, packs);
            if !was_merged_away {
                break;
            }
        }
        Ok(())
    }

    fn insert(&mut self, columns: Vec<(u32, ColumnStats)>) {
        for (slot, stats) in columns {
            let by_name = self.columns.entry(slot).or_default();
            let known = by_name.entry(stats.file.name.clone()).or_default();
            known.retain(|old| old.file != stats.file || old.logical_type != stats.logical_type);
            // First, so that a lookup prefers it to an entry that scans filled in.
            known.insert(0, Arc::new(stats));
        }
    }
}

type PackColumns = (PackReader, Vec<(u32, ColumnStats)>);

async fn read_pack(
    folder: &PackFolder,
    meta: &ObjectMeta,
    reader: Option<PackReader>,
    slots: &[u32],
) -> (Path, Result<PackColumns, ReadError>) {
    let read = async {
        let mut reader = match reader {
            Some(reader) => reader,
            None => PackReader::open(folder, meta).await?,
        };
        let columns = reader.take_columns(&folder.store, slots).await?;
        Ok((reader, columns))
    };
    (meta.location.clone(), read.await)
}
