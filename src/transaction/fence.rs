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
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use lance::Dataset;
use lance::dataset::transaction::Operation;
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
use super::target::Target;
use crate::error::At;
use crate::table::stores::{self, VERSIONS_DIR};

pub(super) struct Fence {
    inner: Arc<dyn ObjectStore>,
    root: Path,
    /// The version that was checked, if there is a table.
    parent: Option<Arc<Dataset>>,
    version: u64,
    local: bool,
    sync: bool,
    /// The caller's own wrapper has to see every request.
    wrapped: bool,
    may_have_published: AtomicBool,
    refused: AtomicBool,
    /// The index folders from before a commit that may itself add one, which is then synced.
    old_indexes: Option<HashSet<Path>>,
}

impl Fence {
    pub(super) async fn new(
        target: &Target,
        parent: Option<Arc<Dataset>>,
        operation: &Operation,
    ) -> DataFusionResult<Self> {
        let location = &target.location;
        let local = location.store.has_direct_local_paths();
        let version = match operation {
            Operation::Clone { ref_version, .. } => *ref_version,
            _ => parent.as_ref().map_or(0, |parent| parent.version_id()) + 1,
        };
        let mut fence = Self {
            inner: Arc::clone(&location.store.inner),
            root: location.root.clone(),
            parent,
            version,
            local,
            sync: target.settings().sync_writes && local,
            wrapped: location.params.object_store_wrapper.is_some(),
            may_have_published: AtomicBool::new(false),
            refused: AtomicBool::new(false),
            old_indexes: None,
        };
        // Lance's commit writes the record of a deferred remap again, with its final version.
        if fence.sync
            && matches!(
                operation,
                Operation::Rewrite {
                    frag_reuse_index: Some(_),
                    ..
                }
            )
        {
            let listed = fence.index_folders().await.map_err(lance::Error::from);
            fence.old_indexes = Some(listed.at(target.uri())?);
        }
        Ok(fence)
    }

    /// The one version that may be published.
    pub(super) fn version(&self) -> u64 {
        self.version
    }

    /// Whether the manifest was refused because of another writer.
    pub(super) fn was_refused(&self) -> bool {
        self.refused.load(SeqCst)
    }

    /// Whether the checked version is still there. DROP TABLE and cleanup free the next number.
    async fn has_parent(&self) -> Result<bool> {
        let Some(parent) = &self.parent else {
            return Ok(true);
        };
        let is_stored: BoxFuture<'_, _> = Box::pin(stores::is_stored(parent));
        is_stored.await.map_err(|error| Error::Generic {
            store: "commit",
            source: error.into(),
        })
    }

    /// `store` with this fence around it.
    pub(super) fn around(self: &Arc<Self>, store: &LanceStore) -> Arc<LanceStore> {
        let mut fenced = store.clone();
        fenced.inner = Arc::clone(self) as _;
        Arc::new(fenced)
    }

    /// False only if no manifest can have reached the store, now or later.
    pub(super) fn may_have_published(&self) -> bool {
        self.may_have_published.load(SeqCst)
    }

    /// The version of a manifest's path, or of the temporary name that some handlers write first.
    fn version_at(&self, path: &Path) -> Option<u64> {
        let name = path.filename().filter(|name| name.contains(".manifest"))?;
        let in_versions = *path == self.root.clone().join(VERSIONS_DIR).join(name);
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
        if version < self.version() {
            // An external manifest store finishes earlier commits when it meets them.
            return request.await;
        }
        if version > self.version() || !(self.may_have_published() || self.has_parent().await?) {
            self.refused.store(true, SeqCst);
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
        if let Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) = &result {
            self.refused.store(true, SeqCst);
            // A remote client may have sent the request twice, and be refused because of the first.
            self.may_have_published
                .store(earlier || !self.local, SeqCst);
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
            if self.parent.is_none() {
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
    pub(super) fn failures_are_final(&self) -> bool {
        self.local
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fence({}, version {})", self.inner, self.version())
    }
}

impl fmt::Display for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.inner, f)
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
        if self.version_at(path) == Some(self.version()) && self.has_parent().await? {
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
