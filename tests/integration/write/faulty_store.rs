//! A store in memory whose client can fail or pause at any request.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use datafusion::prelude::SessionContext;
use datafusion_lance::SessionContextExt;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use tokio::sync::watch;

use super::scratch::session;

/// Says from a request's number and text, such as `put db/t.lance/data/x.lance`, whether to pause.
type Trigger = Box<dyn Fn(usize, &str) -> bool + Send>;

#[derive(Default)]
struct Script {
    requests: Vec<String>,
    failing: Range<usize>,
    takes_effect: bool,
    /// How many puts of a manifest to refuse, as S3 does with status 409.
    refusals: usize,
    pause_at: Option<Trigger>,
}

#[derive(Clone, Default)]
pub(super) struct Faulty {
    pub(super) inner: Arc<InMemory>,
    script: Arc<Mutex<Script>>,
    paused: watch::Sender<bool>,
}

impl Faulty {
    /// Another client of the same store.
    pub(super) fn client(&self) -> Self {
        Self {
            inner: Arc::clone(&self.inner),
            ..Self::default()
        }
    }

    pub(super) fn fork(&self) -> Self {
        Self {
            inner: Arc::new(self.inner.fork()),
            ..Self::default()
        }
    }

    /// A new session whose default schema is a folder in the store.
    pub(super) async fn database(&self) -> SessionContext {
        let context = session();
        context.register_object_store(&"faulty://store".parse().unwrap(), Arc::new(self.clone()));
        let registered =
            context.register_lance_schema("public", "faulty://store/db", HashMap::new());
        registered.await.unwrap();
        context
    }

    /// Starts counting requests afresh, and returns how many there were.
    pub(super) fn fail(&self, failing: Range<usize>, takes_effect: bool) -> usize {
        let script = Script {
            failing,
            takes_effect,
            ..Script::default()
        };
        std::mem::replace(&mut *self.script.lock().unwrap(), script)
            .requests
            .len()
    }

    pub(super) fn refuse_manifests(&self, count: usize) {
        self.script.lock().unwrap().refusals = count;
    }

    pub(super) fn requests(&self) -> Vec<String> {
        self.script.lock().unwrap().requests.clone()
    }

    /// Runs `first` up to the request that `trigger` picks, then all of `second`, then the rest of
    /// `first`. If it makes no such request, `second` does not run.
    pub(super) async fn interleave<A, B>(
        &self,
        trigger: impl Fn(usize, &str) -> bool + Send + 'static,
        first: impl Future<Output = A>,
        second: impl Future<Output = B>,
    ) -> (A, Option<B>) {
        *self.script.lock().unwrap() = Script {
            pause_at: Some(Box::new(trigger)),
            ..Script::default()
        };
        let (mut first, mut paused) = (Box::pin(first), self.paused.subscribe());
        tokio::select! {
            biased;
            _ = paused.wait_for(|paused| *paused).map(drop) => {}
            done = &mut first => return (done, None),
        }
        let second = Box::pin(second).await;
        self.paused.send_replace(false);
        (first.await, Some(second))
    }

    async fn request<T>(
        &self,
        text: String,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (fails, takes_effect, refused) = {
            let mut script = self.script.lock().unwrap();
            let number = script.requests.len();
            if script
                .pause_at
                .take_if(|trigger| trigger(number, &text))
                .is_some()
            {
                self.paused.send_replace(true);
            }
            let refused = script.refusals > 0 && puts_manifest(&text);
            script.refusals -= usize::from(refused);
            script.requests.push(text.clone());
            (
                script.failing.contains(&number),
                script.takes_effect,
                refused,
            )
        };
        self.paused
            .subscribe()
            .wait_for(|paused| !paused)
            .map(drop)
            .await;
        if refused {
            let source = "409 ConditionalRequestConflict".into();
            return Err(object_store::Error::AlreadyExists { path: text, source });
        }
        if !fails {
            return request.await;
        }
        if takes_effect {
            let _ = request.await;
        }
        Err(object_store::Error::Generic {
            store: "faulty",
            source: "the connection broke".into(),
        })
    }
}

pub(super) fn puts_manifest(request: &str) -> bool {
    request.starts_with("put") && request.ends_with(".manifest")
}

impl fmt::Display for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Faulty")
    }
}

impl fmt::Debug for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.request(
            format!("put {path}"),
            self.inner.put_opts(path, payload, options),
        )
        .await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.request(
            format!("put {path}"),
            self.inner.put_multipart_opts(path, options),
        )
        .await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.request(format!("get {path}"), self.inner.get_opts(path, options))
            .await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let deleted = paths.and_then(move |path| {
            let store = store.clone();
            async move {
                store
                    .request(format!("delete {path}"), store.inner.delete(&path))
                    .await?;
                Ok(path)
            }
        });
        deleted.boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (store, prefix) = (self.clone(), prefix.cloned().unwrap_or_default());
        let listed = async move {
            let all = async {
                store
                    .inner
                    .list(Some(&prefix))
                    .try_collect::<Vec<_>>()
                    .await
            };
            store.request(format!("list {prefix}"), all).await
        };
        let listed = listed
            .into_stream()
            .map_ok(|all| futures::stream::iter(all).map(Ok));
        listed.try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.request("list".to_owned(), self.inner.list_with_delimiter(prefix))
            .await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.request(
            format!("copy {to}"),
            self.inner.copy_opts(from, to, options),
        )
        .await
    }
}
