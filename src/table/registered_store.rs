//! Lets Lance use a store that is registered with DataFusion.
//!
//! The two are on different releases of `object_store`, so every request and reply is translated.
//! Commits depend on conditional puts and on the kinds of errors, which both survive.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use lance_io::object_store::{
    DEFAULT_CLOUD_IO_PARALLELISM, DEFAULT_DOWNLOAD_RETRY_COUNT, ObjectStore, ObjectStoreParams,
    ObjectStoreProvider, ObjectStoreRegistry,
};
use lance_object_store::path::Path;
use lance_object_store::{self as new, Result};
use object_store::{self as old, ObjectStoreExt};
use url::Url;

/// Serves one scheme from DataFusion's registry, and from Lance's own provider for other hosts.
#[derive(Debug)]
pub(super) struct RegisteredProvider {
    registry: Arc<dyn datafusion::execution::object_store::ObjectStoreRegistry>,
    fallback: Option<Arc<dyn ObjectStoreProvider>>,
}

impl RegisteredProvider {
    /// Makes `lance` serve `url` from `runtime`, if a store is registered there. Local paths are
    /// always read directly.
    pub(super) fn install(lance: &ObjectStoreRegistry, runtime: &RuntimeEnv, url: &Url) {
        let registry = Arc::clone(&runtime.object_store_registry);
        if url.scheme() != "file" && registry.get_store(url).is_ok() {
            let fallback = lance.get_provider(url.scheme());
            lance.insert(url.scheme(), Arc::new(Self { registry, fallback }));
        }
    }
}

#[async_trait]
impl ObjectStoreProvider for RegisteredProvider {
    async fn new_store(&self, url: Url, params: &ObjectStoreParams) -> lance::Result<ObjectStore> {
        let store = match (self.registry.get_store(&url), &self.fallback) {
            (Ok(store), _) => store,
            (Err(_), Some(fallback)) => return fallback.new_store(url, params).await,
            (Err(_), None) => {
                let (scheme, host) = (url.scheme(), url.host_str().unwrap_or_default());
                let message = format!("no store is registered for {scheme}://{host}");
                return Err(lance::Error::invalid_input(message));
            }
        };
        // Lance panics on a URL of a cloud scheme that it cannot take apart, so it gets a plain one.
        let plain = Url::parse("memory:///").map_err(|e| lance::Error::internal(e.to_string()))?;
        let mut store = ObjectStore::new(
            Arc::new(Adapter(store)),
            plain,
            Some(params.block_size.unwrap_or(64 * 1024)),
            None,
            true,
            false,
            DEFAULT_CLOUD_IO_PARALLELISM,
            DEFAULT_DOWNLOAD_RETRY_COUNT,
            None,
        );
        store.store_prefix = self.calculate_object_store_prefix(&url, None)?;
        Ok(store)
    }
}

#[derive(Debug)]
struct Adapter(Arc<dyn old::ObjectStore>);

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[async_trait]
impl new::ObjectStore for Adapter {
    async fn put_opts(
        &self,
        location: &Path,
        payload: new::PutPayload,
        options: new::PutOptions,
    ) -> Result<new::PutResult> {
        let mode = match options.mode {
            new::PutMode::Overwrite => old::PutMode::Overwrite,
            new::PutMode::Create => old::PutMode::Create,
            new::PutMode::Update(new::UpdateVersion { e_tag, version }) => {
                old::PutMode::Update(old::UpdateVersion { e_tag, version })
            }
        };
        let (location, payload) = (old_path(location)?, payload.into_iter().collect());
        let put = self.0.put_opts(&location, payload, mode.into()).await;
        put.map(put_result).map_err(error)
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        _: new::PutMultipartOptions,
    ) -> Result<Box<dyn new::MultipartUpload>> {
        let upload = self.0.put_multipart(&old_path(location)?).await;
        Ok(Box::new(Upload(upload.map_err(error)?)))
    }

    async fn get_opts(&self, location: &Path, options: new::GetOptions) -> Result<new::GetResult> {
        let options = old::GetOptions {
            if_match: options.if_match,
            if_none_match: options.if_none_match,
            if_modified_since: options.if_modified_since,
            if_unmodified_since: options.if_unmodified_since,
            range: options.range.map(|range| match range {
                new::GetRange::Bounded(range) => old::GetRange::Bounded(range),
                new::GetRange::Offset(start) => old::GetRange::Offset(start),
                new::GetRange::Suffix(length) => old::GetRange::Suffix(length),
            }),
            version: options.version,
            head: options.head,
            ..old::GetOptions::default()
        };
        let found = self.0.get_opts(&old_path(location)?, options).await;
        let found = found.map_err(error)?;
        Ok(new::GetResult {
            meta: meta(found.meta.clone())?,
            range: found.range.clone(),
            payload: new::GetResultPayload::Stream(found.into_stream().map_err(error).boxed()),
            attributes: Default::default(),
            extensions: Default::default(),
        })
    }

    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let found = self.0.get_ranges(&old_path(location)?, ranges).await;
        found.map_err(error)
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let store = Arc::clone(&self.0);
        let deletes = locations.map_ok(move |location| {
            let store = Arc::clone(&store);
            async move {
                store.delete(&old_path(&location)?).await.map_err(error)?;
                Ok(location)
            }
        });
        deletes.try_buffered(10).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<new::ObjectMeta>> {
        match prefix.map(old_path).transpose() {
            Ok(prefix) => (self.0.list(prefix.as_ref()))
                .map(|file| meta(file.map_err(error)?))
                .boxed(),
            Err(error) => futures::stream::iter([Err(error)]).boxed(),
        }
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<new::ListResult> {
        let prefix = prefix.map(old_path).transpose()?;
        let listed = self.0.list_with_delimiter(prefix.as_ref()).await;
        let listed = listed.map_err(error)?;
        let folders = listed.common_prefixes.iter().map(new_path);
        Ok(new::ListResult {
            common_prefixes: folders.collect::<Result<_>>()?,
            objects: listed
                .objects
                .into_iter()
                .map(meta)
                .collect::<Result<_>>()?,
            extensions: Default::default(),
        })
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: new::CopyOptions) -> Result<()> {
        let (from, to) = (old_path(from)?, old_path(to)?);
        let copied = match options.mode {
            new::CopyMode::Overwrite => self.0.copy(&from, &to).await,
            new::CopyMode::Create => self.0.copy_if_not_exists(&from, &to).await,
        };
        copied.map_err(error)
    }
}

#[derive(Debug)]
struct Upload(Box<dyn old::MultipartUpload>);

#[async_trait]
impl new::MultipartUpload for Upload {
    fn put_part(&mut self, data: new::PutPayload) -> new::UploadPart {
        let part = self.0.put_part(data.into_iter().collect());
        part.map_err(error).boxed()
    }

    async fn complete(&mut self) -> Result<new::PutResult> {
        self.0.complete().await.map(put_result).map_err(error)
    }

    async fn abort(&mut self) -> Result<()> {
        self.0.abort().await.map_err(error)
    }
}

fn old_path(path: &Path) -> Result<old::path::Path> {
    old::path::Path::parse(path).map_err(|invalid| error(invalid.into()))
}

fn new_path(path: &old::path::Path) -> Result<Path> {
    Ok(Path::parse(path)?)
}

fn put_result(result: old::PutResult) -> new::PutResult {
    new::PutResult {
        e_tag: result.e_tag,
        version: result.version,
        extensions: Default::default(),
    }
}

fn meta(meta: old::ObjectMeta) -> Result<new::ObjectMeta> {
    Ok(new::ObjectMeta {
        location: new_path(&meta.location)?,
        last_modified: meta.last_modified,
        size: meta.size,
        e_tag: meta.e_tag,
        version: meta.version,
    })
}

fn error(error: old::Error) -> new::Error {
    use new::Error as New;
    use old::Error as Old;
    match error {
        Old::Generic { store, source } => New::Generic { store, source },
        Old::NotFound { path, source } => New::NotFound { path, source },
        Old::NotSupported { source } => New::NotSupported { source },
        Old::AlreadyExists { path, source } => New::AlreadyExists { path, source },
        Old::Precondition { path, source } => New::Precondition { path, source },
        Old::NotModified { path, source } => New::NotModified { path, source },
        Old::PermissionDenied { path, source } => New::PermissionDenied { path, source },
        Old::Unauthenticated { path, source } => New::Unauthenticated { path, source },
        Old::NotImplemented {
            operation,
            implementer,
        } => New::NotImplemented {
            operation,
            implementer,
        },
        other => New::Generic {
            store: "registered",
            source: Box::new(other),
        },
    }
}
