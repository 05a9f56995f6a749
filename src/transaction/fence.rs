//! A store that lets a commit publish one version and no later one.
//!
//! Lance's commit reloads the table and rebases on whatever it finds, so a check made before it
//! would race. Behind the fence it can only publish the version that follows the checked one.
//! The fence wraps the store, not the commit handler, so that a caller's own handler still applies.
//! It also makes a local manifest durable before it becomes visible.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::common::Result as DataFusionResult;
use futures::stream::BoxStream;
use lance::Dataset;
use lance_io::object_store::ObjectStore as LanceStore;
use lance_object_store::local::LocalFileSystem;
use lance_object_store::path::Path;
use lance_object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions,
    Result,
};
use lance_table::io::commit::ManifestNamingScheme;

use super::sync::{sync_contents, sync_file, sync_folder_of, sync_folders_above};
use crate::error::At;
use crate::table::stores::Location;

#[derive(Debug)]
pub(crate) struct Fence {
    inner: Arc<dyn ObjectStore>,
    root: Path,
    last_allowed: u64,
    local: bool,
    sync: bool,
    /// The caller's own wrapper has to see every request.
    wrapped: bool,
    may_have_published: AtomicBool,
    /// The index folders from before an operation that may add some, which are then synced.
    old_indexes: Option<HashSet<Path>>,
}

impl Fence {
    pub(crate) fn new(location: &Location, last_allowed: u64, sync: bool) -> Self {
        let local = location.store.has_direct_local_paths();
        Self {
            inner: Arc::clone(&location.store.inner),
            root: location.root.clone(),
            last_allowed,
            local,
            sync: sync && local,
            wrapped: location.params.object_store_wrapper.is_some(),
            may_have_published: AtomicBool::new(false),
            old_indexes: None,
        }
    }

    /// `store` with this fence around it.
    pub(crate) fn around(self: &Arc<Self>, store: &LanceStore) -> Arc<LanceStore> {
        let mut fenced = store.clone();
        fenced.inner = Arc::clone(self) as _;
        Arc::new(fenced)
    }

    /// False only if no manifest can have reached the store, now or later.
    pub(crate) fn may_have_published(&self) -> bool {
        self.may_have_published.load(SeqCst)
    }

    /// The version of a manifest's path, or of the temporary name that some handlers write first.
    fn version_at(&self, path: &Path) -> Option<u64> {
        let name = path.filename().filter(|name| name.contains(".manifest"))?;
        let in_versions = *path == self.root.clone().join("_versions").join(name);
        ManifestNamingScheme::detect_scheme_staging(name)
            .parse_version(name)
            .filter(|_| in_versions)
    }

    async fn index_folders(&self) -> Result<HashSet<Path>> {
        let indexes = self.root.clone().join("_indices");
        let listed = self.inner.list_with_delimiter(Some(&indexes)).await?;
        Ok(listed.common_prefixes.into_iter().collect())
    }

    /// Runs a `request` that writes `path`, unless that would publish a later version.
    async fn guarded<T>(&self, path: &Path, request: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(version) = self.version_at(path) else {
            return request.await;
        };
        if version > self.last_allowed {
            return Err(Error::Precondition {
                path: path.to_string(),
                source: "another writer committed first".into(),
            });
        }
        if let Some(old) = &self.old_indexes {
            for folder in self.index_folders().await?.difference(old) {
                sync_contents(folder).await?;
                sync_folders_above(folder, 1).await?;
            }
        }
        let earlier = self.may_have_published.swap(true, SeqCst);
        let result = request.await;
        if let Err(
            Error::PermissionDenied { .. }
            | Error::Unauthenticated { .. }
            | Error::NotSupported { .. }
            | Error::NotImplemented { .. },
        ) = &result
        {
            self.may_have_published.store(earlier, SeqCst);
        }
        if result.is_ok() && self.sync && self.wrapped {
            sync_file(path).await?;
            sync_folder_of(path).await?;
        }
        result
    }

    async fn put_manifest(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        // A handler that overwrites would lose a concurrent commit.
        let exclusive = PutOptions {
            mode: PutMode::Create,
            ..options.clone()
        };
        if self.sync && !self.wrapped {
            let synced = LocalFileSystem::new().with_fsync(true);
            let published = synced.put_opts(path, payload, exclusive).await?;
            if self.last_allowed == 1 {
                // A table without rows has staged nothing that would have synced its folder.
                sync_folders_above(path, usize::MAX).await?;
            }
            return Ok(published);
        }
        match self.inner.put_opts(path, payload.clone(), exclusive).await {
            Err(Error::NotImplemented { .. } | Error::NotSupported { .. })
                if options.mode == PutMode::Overwrite =>
            {
                self.inner.put_opts(path, payload, options).await
            }
            result => result,
        }
    }

    /// Whether a request that failed is over, as it is on a local disk, rather than possibly still
    /// on its way.
    pub(crate) fn failures_are_final(&self) -> bool {
        self.local
    }
}

/// `dataset`, on which Lance's own operations sync their new indexes, and then their manifests.
pub(crate) async fn durable(dataset: &Dataset) -> DataFusionResult<Dataset> {
    let location = Location::of(dataset).await?;
    let mut fence = Fence::new(&location, u64::MAX, true);
    if fence.sync {
        let listed = fence.index_folders().await.map_err(lance::Error::from);
        fence.old_indexes = Some(listed.at(dataset.uri())?);
    }
    Ok(dataset.with_object_store(Arc::new(fence).around(&location.store), None))
}

impl fmt::Display for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for Fence {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        if self.version_at(path).is_none() {
            return self.inner.put_opts(path, payload, options).await;
        }
        self.guarded(path, self.put_manifest(path, payload, options))
            .await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        if self
            .version_at(path)
            .is_some_and(|version| version <= self.last_allowed)
        {
            self.may_have_published.store(true, SeqCst);
            return self.inner.put_multipart_opts(path, options).await;
        }
        self.guarded(path, self.inner.put_multipart_opts(path, options))
            .await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.inner.get_opts(path, options).await
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.inner.get_ranges(path, ranges).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list_with_offset(prefix, offset)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.guarded(to, self.inner.copy_opts(from, to, options))
            .await
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        self.guarded(to, self.inner.rename_opts(from, to, options))
            .await?;
        if self.sync && self.version_at(to).is_some() {
            sync_folder_of(to).await?;
        }
        Ok(())
    }
}
