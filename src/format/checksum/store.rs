//! An object store that computes the checksums of what Lance writes, or verifies what it reads.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use lance_io::object_store::{DEFAULT_DOWNLOAD_RETRY_COUNT, ObjectStore as LanceStore};
use lance_object_store::path::Path;
use lance_object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload,
    ObjectMeta, ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions,
    Result, UploadPart,
};
use url::Url;

use super::BlockChecksums;
use super::written::{WrittenChecksums, WrittenFile};
use crate::format::paths::display_path;

pub(super) type ChecksumsByPath = HashMap<Path, Arc<BlockChecksums>>;

pub(super) enum Mode {
    Record(WrittenChecksums),
    /// Other files are read as they are.
    Verify(Arc<ChecksumsByPath>),
}

pub(super) fn wrap(store: &LanceStore, mode: Mode) -> lance::Result<LanceStore> {
    let inner: Arc<dyn ObjectStore> = Arc::new(ChecksumStore {
        store: store.clone(),
        mode,
    });
    if !store.is_local() {
        let mut wrapped = store.clone();
        wrapped.inner = inner;
        return Ok(wrapped);
    }
    // Lance 14's `ObjectStore::{open, create}` bypass `inner` if the scheme is a local one.
    let url = Url::parse("memory:///").map_err(|e| lance::Error::internal(e.to_string()))?;
    let mut wrapped = LanceStore::new(
        inner,
        url,
        Some(store.block_size()),
        None,
        store.use_constant_size_upload_parts,
        store.list_is_lexically_ordered,
        store.io_parallelism(),
        DEFAULT_DOWNLOAD_RETRY_COUNT,
        None,
    );
    wrapped.store_prefix.clone_from(&store.store_prefix);
    Ok(wrapped)
}

struct ChecksumStore {
    store: LanceStore,
    mode: Mode,
}

impl ChecksumStore {
    async fn get_verified(
        &self,
        path: &Path,
        mut options: GetOptions,
        checksums: &BlockChecksums,
    ) -> Result<GetResult> {
        let damaged = |what: String| {
            let name = display_path(&self.store, path);
            Error::Generic {
                store: "checksum",
                source: format!("file {name} is damaged: {what}").into(),
            }
        };
        let range = match &options.range {
            Some(range) => range.as_range(checksums.size),
            None => Ok(0..checksums.size),
        };
        let range = range.map_err(|error| damaged(error.to_string()))?;
        let blocks = checksums.covering(&range);
        // Stores refuse an empty range.
        options.range = (!blocks.is_empty()).then(|| blocks.clone().into());
        let found = self.store.inner.get_opts(path, options).await?;
        checksums.check_size(found.meta.size).map_err(damaged)?;
        let (meta, attributes) = (found.meta.clone(), found.attributes.clone());
        let bytes = found.bytes().await?;
        checksums.verify(&blocks, &bytes).map_err(damaged)?;
        let start = (range.start - blocks.start) as usize;
        let bytes = bytes.slice(start..start + (range.end - range.start) as usize);
        Ok(GetResult {
            payload: GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed()),
            meta,
            range,
            attributes,
            extensions: Default::default(),
        })
    }
}

// The default `get_ranges` goes through `get_opts`, so it is verified too.
#[async_trait]
impl ObjectStore for ChecksumStore {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        if let Mode::Record(written) = &self.mode {
            let file = written.start(path);
            payload.iter().for_each(|bytes| file.append(bytes));
        }
        self.store.inner.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let inner = self.store.inner.put_multipart_opts(path, options).await?;
        let Mode::Record(written) = &self.mode else {
            return Ok(inner);
        };
        let file = written.start(path);
        Ok(Box::new(HashingUpload { inner, file }))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let checksums = match &self.mode {
            Mode::Verify(checksums) if !options.head => checksums.get(path),
            _ => None,
        };
        match checksums {
            Some(checksums) => self.get_verified(path, options, checksums).await,
            None => self.store.inner.get_opts(path, options).await,
        }
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.store.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.store.inner.copy_opts(from, to, options).await
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        self.store.inner.rename_opts(from, to, options).await
    }
}

impl fmt::Display for ChecksumStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.store.inner, f)
    }
}

/// A store's own `Debug` may show credentials.
impl fmt::Debug for ChecksumStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChecksumStore").finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct HashingUpload {
    inner: Box<dyn MultipartUpload>,
    file: WrittenFile,
}

#[async_trait]
impl MultipartUpload for HashingUpload {
    // The parts of a file are in the order of these calls, whenever their uploads end.
    fn put_part(&mut self, part: PutPayload) -> UploadPart {
        part.iter().for_each(|bytes| self.file.append(bytes));
        self.inner.put_part(part)
    }

    async fn complete(&mut self) -> Result<PutResult> {
        self.inner.complete().await
    }

    async fn abort(&mut self) -> Result<()> {
        self.inner.abort().await
    }
}
