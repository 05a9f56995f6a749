//! The files that a write has staged, which are removed unless it commits.
//!
//! Writers report each file through a [`Recorder`]. Removal waits until the last recorder is gone,
//! so a file that is finished while the write is being cancelled is not missed.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use futures::{StreamExt, TryStreamExt};
use lance_io::object_store::ObjectStore;
use lance_object_store::path::Path;
use lance_object_store::{ObjectMeta, ObjectStoreExt};
use lance_table::format::{DataFile, Fragment};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use uuid::Uuid;

use super::lease::LEASES_DIR;
use super::sync::{local_path, sync_contents, sync_file, sync_folders_above};
use super::target::{Target, data_path};
use crate::error::{At, Error};
use crate::stats;
use crate::stats::FileStats;
use crate::table::stores::VERSIONS_DIR;

pub(crate) const CONCURRENT_REQUESTS: usize = 32;

pub(crate) type Recorder = UnboundedSender<StagedFile>;

/// What a writer reports when its transaction or its input has gone.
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
    /// False while a commit may have published the files.
    removable: bool,
    /// Files and folders that the change no longer needs, even if it commits.
    discarded: Mutex<Vec<Path>>,
}

struct Contents {
    target: Arc<Target>,
    reports: UnboundedReceiver<StagedFile>,
    sealed: Vec<StagedFile>,
    has_statistics: bool,
}

impl StagedFiles {
    pub(super) fn new(target: &Arc<Target>) -> Self {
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
            removable: true,
            discarded: Mutex::default(),
        }
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    /// Takes over a file that Lance wrote, and syncs it.
    pub(super) async fn adopt_file(&self, store: &Arc<ObjectStore>, path: Path) -> Result<()> {
        let file = StagedFile {
            store: Arc::clone(store),
            path,
            stats: None,
        };
        self.write(file, std::future::ready(Ok(()))).await
    }

    /// Stages a small file.
    pub(crate) async fn put(
        &self,
        store: &Arc<ObjectStore>,
        path: Path,
        bytes: &[u8],
    ) -> Result<()> {
        let file = StagedFile {
            store: Arc::clone(store),
            path: path.clone(),
            stats: None,
        };
        self.write(file, Box::pin(store.put(&path, bytes))).await
    }

    /// Stages the `file` that `written` writes, and syncs it. It is recorded first, because a write
    /// that fails may still have taken effect.
    pub(crate) async fn write<T>(
        &self,
        file: StagedFile,
        written: impl Future<Output = lance::Result<T>>,
    ) -> Result<()> {
        let (target, path) = (self.target()?, file.path.clone());
        let syncs = target.settings().sync_writes && file.store.has_direct_local_paths();
        self.recorder.send(file).map_err(|_| cancelled())?;
        written.await.at(target.uri())?;
        if syncs {
            sync_file(&path)
                .await
                .map_err(lance::Error::from)
                .at(target.uri())?;
        }
        Ok(())
    }

    /// Syncs the blob files of an adopted data file.
    pub(crate) async fn sync_blobs(&self, file: &DataFile, path: &Path) -> Result<()> {
        let target = self.target()?;
        let base = target.base(file.base_id).await?;
        if target.settings().sync_writes && base.object_store.has_direct_local_paths() {
            sync_blob_files(&base.base_dir, path)
                .await
                .at(target.uri())?;
        }
        Ok(())
    }

    /// Takes over a data file that Lance wrote, and returns its path.
    pub(crate) async fn adopt(&self, file: &DataFile) -> Result<Path> {
        let base = self.target()?.base(file.base_id).await?;
        let path = data_path(&base, file);
        self.adopt_file(&base.object_store, path.clone()).await?;
        Ok(path)
    }

    /// Takes over the files of an index that Lance built, and returns their folder.
    pub(crate) async fn adopt_index(&self, id: Uuid) -> Result<Path> {
        let target = self.target()?;
        let (store, root) = (&target.location.store, &target.location.root);
        let folder = root.clone().join("_indices").join(id.to_string().as_str());
        let listed = store
            .list(Some(folder.clone()))
            .try_collect::<Vec<ObjectMeta>>();
        let files = listed.await.at(target.uri())?;
        let syncs = target.settings().sync_writes && store.has_direct_local_paths();
        if syncs && !files.is_empty() {
            let synced = sync_folders_above(&folder, 1).await;
            synced.map_err(lance::Error::from).at(target.uri())?;
        }
        for file in files {
            self.adopt_file(store, file.location).await?;
        }
        Ok(folder)
    }

    /// Has the staged file at `path`, or those in that folder, removed when the transaction ends.
    pub(crate) fn discard(&self, path: Path) {
        self.discarded.lock().push(path);
    }

    fn is_discarded(&self, file: &StagedFile) -> bool {
        (self.discarded.lock().iter()).any(|path| file.path.prefix_matches(path))
    }

    fn target(&self) -> Result<&Target> {
        let contents = self.contents.as_ref().ok_or_else(cancelled)?;
        Ok(&contents.target)
    }

    /// Fails if a sealed file has been removed.
    pub(super) async fn check(&self) -> Result<()> {
        let sealed = self.contents.iter().flat_map(|contents| &contents.sealed);
        let needed = sealed.filter(|file| !self.is_discarded(file));
        let files =
            Vec::from_iter(needed.map(|file| (Arc::clone(&file.store), file.path.clone(), None)));
        check_stored(self.target()?, files).await
    }

    /// Stores the statistics of the files reported so far, and makes their names durable.
    pub(super) async fn seal(&mut self) -> Result<()> {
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

    pub(super) fn set_removable(&mut self, removable: bool) {
        self.removable = removable;
    }

    /// After a success, keeps the files that were not discarded. After a failure, removes them all,
    /// unless a commit may have published them.
    pub(super) async fn finish(mut self, succeeded: bool) {
        let Some(mut contents) = self.contents.take() else {
            return;
        };
        if succeeded {
            contents.sealed.retain(|file| self.is_discarded(file));
            if !contents.sealed.is_empty()
                && let Err(error) = remove_files(&contents.target, contents.sealed, false).await
            {
                log::warn!("staged files are left for VACUUM to remove: {error}");
            }
        } else if self.removable {
            drop(self);
            // The task goes on if the caller stops waiting.
            let _ = Handle::current().spawn(contents.remove()).await;
        }
    }
}

impl Drop for StagedFiles {
    fn drop(&mut self) {
        // Removal has to outlive the cancelled write.
        if let Some(contents) = self.contents.take().filter(|_| self.removable)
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
        // Another writer that has a lease is about to use them.
        if !root.join(VERSIONS_DIR).exists() && !root.join(LEASES_DIR).exists() {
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
fn sidecars_of(path: &Path) -> Option<Path> {
    Path::parse(path.as_ref().strip_suffix(".lance")?).ok()
}

/// Syncs the folders that hold the blobs of the local data file at `path`, in the base at `root`.
pub(crate) async fn sync_blob_files(root: &Path, path: &Path) -> lance::Result<()> {
    for folder in sidecars_of(path)
        .into_iter()
        .chain([root.clone().join("_blobs")])
    {
        sync_contents(&folder).await?;
    }
    Ok(())
}

/// The data files of `fragments`, each with the size that it was written with.
pub(crate) async fn locate(
    target: &Target,
    fragments: &[Fragment],
) -> Result<Vec<(StagedFile, Option<u64>)>> {
    let (mut bases, mut files) = (HashMap::new(), vec![]);
    for file in fragments.iter().flat_map(|fragment| &fragment.files) {
        let base = match bases.remove(&file.base_id) {
            Some(base) => base,
            None => target.base_of(file).await?,
        };
        let staged = StagedFile {
            store: Arc::clone(&base.object_store),
            path: data_path(&base, file),
            stats: None,
        };
        files.push((staged, file.file_size_bytes.get().map(u64::from)));
        bases.insert(file.base_id, base);
    }
    Ok(files)
}

/// Fails if a data file of `fragments` is no longer there, whole: a version that names it could
/// not be read.
pub(crate) async fn check_files(target: &Target, fragments: &[Fragment]) -> Result<()> {
    let files = locate(target, fragments).await?.into_iter();
    let files = files.map(|(file, size)| (file.store, file.path, size));
    check_stored(target, files.collect()).await
}

async fn check_stored(
    target: &Target,
    files: Vec<(Arc<ObjectStore>, Path, Option<u64>)>,
) -> Result<()> {
    let checks = futures::stream::iter(files).map(|(store, path, size)| async move {
        let problem = match store.inner.head(&path).await {
            Ok(found) if size.is_none_or(|size| size == found.size) => return Ok(()),
            Ok(_) => "has changed in size",
            Err(lance_object_store::Error::NotFound { .. }) => "has been removed",
            Err(error) => return Err(Error::from_lance(target.uri(), error.into())),
        };
        Err(Error::conflict(
            target.uri(),
            format!("the file {path} {problem}"),
        ))
    });
    checks
        .buffer_unordered(CONCURRENT_REQUESTS)
        .try_collect()
        .await
}
