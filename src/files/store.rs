//! Lets DataFusion's readers and writers use a store that Lance opened.
//!
//! DataFusion's release of `object_store` is built without cloud clients, and Lance's is one release
//! ahead, so each request is translated. `table::registered_store` does the reverse.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use lance_object_store::{self as new, ObjectStoreExt as _};
use object_store::path::Path;
use object_store::{self as old, Result};

use crate::error::without_source_positions;
use crate::table::stores::Location;

/// A store, and the URL by which a scan finds it in the session.
#[derive(Clone)]
pub(super) struct Store {
    pub(super) url: ObjectStoreUrl,
    pub(super) objects: Arc<dyn old::ObjectStore>,
}

impl Store {
    pub(super) fn local(runtime: &RuntimeEnv) -> datafusion::error::Result<Self> {
        let url = ObjectStoreUrl::local_filesystem();
        let objects = runtime.object_store(&url)?;
        Ok(Self { url, objects })
    }

    /// The store that holds `uri`, and the path of `uri` in it.
    pub(super) async fn remote(
        uri: &str,
        storage_options: &HashMap<String, String>,
        runtime: &RuntimeEnv,
    ) -> datafusion::error::Result<(Self, Path)> {
        let location = Location::resolve(uri, storage_options, Some(runtime)).await?;
        // Under its own URL, the adapter would replace the store for Lance tables too.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-".contains(c);
        let host = (location.store.store_prefix).replace(|c: char| !is_plain(c), "_");
        let url = ObjectStoreUrl::parse(format!("lance-store://{host}"))?;
        let objects: Arc<dyn old::ObjectStore> =
            Arc::new(Adapter(Arc::clone(&location.store.inner)));
        runtime.register_object_store(url.as_ref(), Arc::clone(&objects));
        Ok((Self { url, objects }, old_path(&location.root)?))
    }
}

struct Adapter(Arc<dyn new::ObjectStore>);

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

// The store's own `Debug` may show credentials.
impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adapter").finish_non_exhaustive()
    }
}

/// Has what reading and `COPY` use. Other requests are refused.
#[async_trait]
impl old::ObjectStore for Adapter {
    async fn put_opts(
        &self,
        location: &Path,
        payload: old::PutPayload,
        options: old::PutOptions,
    ) -> Result<old::PutResult> {
        if !matches!(options.mode, old::PutMode::Overwrite) {
            return Err(unsupported("a conditional put"));
        }
        let (location, payload) = (new_path(location)?, payload.into_iter().collect());
        let put = self.0.put(&location, payload).await;
        put.map(put_result).map_err(error)
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        _: old::PutMultipartOptions,
    ) -> Result<Box<dyn old::MultipartUpload>> {
        let upload = self.0.put_multipart(&new_path(location)?).await;
        Ok(Box::new(Upload(upload.map_err(error)?)))
    }

    async fn get_opts(&self, location: &Path, options: old::GetOptions) -> Result<old::GetResult> {
        let options = new::GetOptions {
            if_match: options.if_match,
            if_none_match: options.if_none_match,
            if_modified_since: options.if_modified_since,
            if_unmodified_since: options.if_unmodified_since,
            range: options.range.map(|range| match range {
                old::GetRange::Bounded(range) => new::GetRange::Bounded(range),
                old::GetRange::Offset(start) => new::GetRange::Offset(start),
                old::GetRange::Suffix(length) => new::GetRange::Suffix(length),
            }),
            version: options.version,
            head: options.head,
            ..new::GetOptions::default()
        };
        let found = self.0.get_opts(&new_path(location)?, options).await;
        let found = found.map_err(error)?;
        Ok(old::GetResult {
            meta: meta(found.meta.clone())?,
            range: found.range.clone(),
            payload: old::GetResultPayload::Stream(found.into_stream().map_err(error).boxed()),
            attributes: old::Attributes::default(),
        })
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        locations.map(|_| Err(unsupported("delete"))).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<old::ObjectMeta>> {
        match prefix.map(new_path).transpose() {
            Ok(prefix) => (self.0.list(prefix.as_ref()))
                .map(|file| meta(file.map_err(error)?))
                .boxed(),
            Err(error) => futures::stream::iter([Err(error)]).boxed(),
        }
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<old::ListResult> {
        let prefix = prefix.map(new_path).transpose()?;
        let listed = self.0.list_with_delimiter(prefix.as_ref()).await;
        let listed = listed.map_err(error)?;
        let folders = listed.common_prefixes.iter().map(old_path);
        let objects = listed.objects.into_iter().map(meta);
        Ok(old::ListResult {
            common_prefixes: folders.collect::<Result<_>>()?,
            objects: objects.collect::<Result<_>>()?,
        })
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: old::CopyOptions) -> Result<()> {
        Err(unsupported("copy"))
    }
}

#[derive(Debug)]
struct Upload(Box<dyn new::MultipartUpload>);

#[async_trait]
impl old::MultipartUpload for Upload {
    fn put_part(&mut self, data: old::PutPayload) -> old::UploadPart {
        let part = self.0.put_part(data.into_iter().collect());
        part.map_err(error).boxed()
    }

    async fn complete(&mut self) -> Result<old::PutResult> {
        self.0.complete().await.map(put_result).map_err(error)
    }

    async fn abort(&mut self) -> Result<()> {
        self.0.abort().await.map_err(error)
    }
}

fn new_path(path: &Path) -> Result<new::path::Path> {
    new::path::Path::parse(path).map_err(|invalid| error(invalid.into()))
}

fn old_path(path: &new::path::Path) -> Result<Path> {
    Ok(Path::parse(path)?)
}

fn put_result(result: new::PutResult) -> old::PutResult {
    old::PutResult {
        e_tag: result.e_tag,
        version: result.version,
    }
}

fn meta(meta: new::ObjectMeta) -> Result<old::ObjectMeta> {
    Ok(old::ObjectMeta {
        location: old_path(&meta.location)?,
        last_modified: meta.last_modified,
        size: meta.size,
        e_tag: meta.e_tag,
        version: meta.version,
    })
}

fn error(error: new::Error) -> old::Error {
    // This also takes the signature out of a request's URL.
    let source = without_source_positions(&error.to_string()).into();
    match error {
        new::Error::NotFound { path, .. } => old::Error::NotFound { path, source },
        _ => old::Error::Generic {
            store: "store",
            source,
        },
    }
}

fn unsupported(operation: &str) -> old::Error {
    old::Error::NotImplemented {
        operation: operation.to_owned(),
        implementer: "the store of loaded files".to_owned(),
    }
}
