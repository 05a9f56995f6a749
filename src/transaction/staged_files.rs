//! The files that a write has staged, which are removed unless it commits.
//!
//! Writers report each file through a [`Recorder`]. Removal waits until the last recorder is gone,
//! so a file that is finished while the write is being cancelled is not missed.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use futures::StreamExt;
use lance_io::object_store::ObjectStore;
use lance_object_store::path::Path;
use lance_table::format::DataFile;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::sync::{local_path, sync_file, sync_folders_above};
use super::target::{Target, data_path};
use crate::error::At;
use crate::stats;
use crate::stats::FileStats;

pub(crate) const CONCURRENT_REQUESTS: usize = 32;

pub(crate) type Recorder = UnboundedSender<StagedFile>;

/// What a writer reports when its ledger or its rows have gone.
pub(crate) fn cancelled() -> DataFusionError {
    exec_datafusion_err!("the write was cancelled")
}

pub(crate) struct StagedFile {
    pub(crate) store: Arc<ObjectStore>,
    pub(crate) path: Path,
    pub(crate) stats: Option<FileStats>,
}

pub(crate) struct StagedFiles {
    recorder: Recorder,
    /// `None` once the files have been kept or removed.
    contents: Option<Contents>,
    /// While a commit is under way, dropping the ledger must leave the files alone.
    armed: bool,
}

struct Contents {
    target: Arc<Target>,
    reports: UnboundedReceiver<StagedFile>,
    sealed: Vec<StagedFile>,
    has_statistics: bool,
}

impl StagedFiles {
    pub(crate) fn new(target: &Arc<Target>) -> Self {
        let (recorder, reports) = unbounded_channel();
        let contents = Contents {
            target: Arc::clone(target),
            reports,
            sealed: vec![],
            has_statistics: false,
        };
        Self {
            recorder,
            contents: Some(contents),
            armed: true,
        }
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    pub(crate) fn record(&self, file: StagedFile) {
        // The receiving end lives as long as the ledger.
        let _ = self.recorder.send(file);
    }

    /// Takes over a data file that Lance itself wrote to the table's own folder.
    pub(crate) async fn adopt(&self, file: &DataFile) -> Result<()> {
        let Some(Contents { target, .. }) = &self.contents else {
            return Ok(());
        };
        let base = target.base(file.base_id).await?;
        let (path, store) = (data_path(&base, file), base.object_store);
        let syncs = target.settings().sync_writes && store.has_direct_local_paths();
        let _ = self.recorder.send(StagedFile {
            store,
            path: path.clone(),
            stats: None,
        });
        if syncs {
            sync_file(&path)
                .await
                .map_err(lance::Error::from)
                .at(target.uri())?;
        }
        Ok(())
    }

    /// Ends phase one for the files reported so far: stores their statistics, and makes their
    /// names durable.
    pub(crate) async fn seal(&mut self) -> Result<()> {
        let Some(contents) = &mut self.contents else {
            return Ok(());
        };
        let (mut statistics, first) = (vec![], contents.sealed.len());
        while let Ok(mut file) = contents.reports.try_recv() {
            statistics.extend(file.stats.take());
            contents.sealed.push(file);
        }
        let (target, location) = (&contents.target, &contents.target.location);
        if !statistics.is_empty() {
            contents.has_statistics = true;
            // Statistics are advisory: without them a scan reads the data.
            if let Err(error) = stats::record(&location.store, &location.root, statistics).await {
                log::warn!("no statistics were recorded for a write to {location:?}: {error}");
            }
        }
        let mut folders = HashSet::new();
        for file in &contents.sealed[first..] {
            let folder = local_path(&file.path).parent().map(ToOwned::to_owned);
            if target.settings().sync_writes
                && file.store.has_direct_local_paths()
                && folders.insert(folder)
            {
                let new_levels = if target.dataset.is_some() {
                    1
                } else {
                    usize::MAX
                };
                sync_folders_above(&file.path, new_levels)
                    .await
                    .map_err(lance::Error::from)
                    .at(target.uri())?;
            }
        }
        Ok(())
    }

    /// Whether dropping the ledger removes the files.
    pub(crate) fn set_armed(&mut self, armed: bool) {
        self.armed = armed;
    }

    /// Passes `result` on. If it is an error, the files are first removed, unless a commit may
    /// have published them; if not, they are kept.
    pub(crate) async fn settle<T>(mut self, result: Result<T>) -> Result<T> {
        let contents = self
            .contents
            .take()
            .filter(|_| self.armed && result.is_err());
        drop(self);
        if let Some(contents) = contents {
            // The task goes on if the caller stops waiting.
            let _ = Handle::current().spawn(contents.remove()).await;
        }
        result
    }
}

impl Drop for StagedFiles {
    fn drop(&mut self) {
        // Removal has to outlive the cancelled write.
        if let Some(contents) = self.contents.take().filter(|_| self.armed)
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(contents.remove());
        }
    }
}

impl Contents {
    async fn remove(mut self) {
        while let Some(file) = self.reports.recv().await {
            self.sealed.push(file);
        }
        if let Err(error) = remove_files(&self.target, self.sealed, self.has_statistics).await {
            log::warn!("staged files are left for VACUUM to remove: {error}");
        }
    }
}

/// Removes as many of `files` as it can, with their statistics, and reports the first failure.
pub(crate) async fn remove_files(
    target: &Target,
    files: Vec<StagedFile>,
    has_statistics: bool,
) -> Result<()> {
    let names = files
        .iter()
        .filter_map(|file| file.path.filename().map(str::to_owned));
    let names: HashSet<String> = names.collect();
    let has_blobs = target
        .spec
        .schema
        .fields_pre_order()
        .any(|field| field.is_blob_v2());
    let removals = futures::stream::iter(files).map(|file| async move {
        if let Some(sidecars) = sidecars_of(&file.path).filter(|_| has_blobs) {
            let _ = file.store.remove_dir_all(sidecars).await;
        }
        match file.store.delete(&file.path).await {
            Err(lance::Error::NotFound { .. }) => Ok(()),
            other => other.at(&file.path),
        }
    });
    let mut results: Vec<Result<()>> = removals
        .buffer_unordered(CONCURRENT_REQUESTS)
        .collect()
        .await;
    let location = &target.location;
    if has_statistics {
        results.push(
            stats::retain_in(&location.store, &location.root, &|name| {
                !names.contains(name)
            })
            .await,
        );
    }
    if target.dataset.is_none() && location.store.has_direct_local_paths() {
        // A table that never came to be leaves no folder. Only empty folders can be removed so.
        let root = local_path(&location.root);
        if !root.join("_versions").exists() {
            for folder in [
                root.join("data"),
                root.join("_stats"),
                root.join("_transactions"),
                root,
            ] {
                let _ = std::fs::remove_dir(folder);
            }
        }
    }
    results.into_iter().collect()
}

/// The folder for large blobs that belongs to the data file at `path`.
pub(crate) fn sidecars_of(path: &Path) -> Option<Path> {
    Path::parse(path.as_ref().strip_suffix(".lance")?).ok()
}
