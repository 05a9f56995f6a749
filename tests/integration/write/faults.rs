//! A store, registered with DataFusion, that fails each request of a write in turn.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use datafusion::prelude::SessionContext;
use datafusion_lance::Error;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::scratch::*;

#[derive(Debug, Default)]
struct Script {
    requests: usize,
    failing: Range<usize>,
    takes_effect: bool,
}

#[derive(Debug, Clone, Default)]
struct Faulty {
    inner: Arc<InMemory>,
    script: Arc<Mutex<Script>>,
}

impl Faulty {
    async fn request<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let (fails, takes_effect) = {
            let mut script = self.script.lock().unwrap();
            script.requests += 1;
            (
                script.failing.contains(&(script.requests - 1)),
                script.takes_effect,
            )
        };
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

    /// Starts counting requests afresh, and returns how many there were.
    fn fail(&self, failing: Range<usize>, takes_effect: bool) -> usize {
        let script = Script {
            requests: 0,
            failing,
            takes_effect,
        };
        std::mem::replace(&mut *self.script.lock().unwrap(), script).requests
    }

    async fn session(&self, columns: &str) -> SessionContext {
        let context = session();
        context.register_object_store(&"faulty://store".parse().unwrap(), Arc::new(self.clone()));
        let sql = format!(
            "CREATE EXTERNAL TABLE t {columns} STORED AS LANCE LOCATION 'faulty://store/t.lance'"
        );
        run(&context, &sql).await.unwrap();
        context
    }

    async fn values(&self) -> Vec<i64> {
        let batches = run(&self.session("").await, "SELECT v FROM t")
            .await
            .unwrap();
        sorted(
            batches
                .iter()
                .flat_map(|batch| integers(batch, "v"))
                .collect(),
        )
    }
}

impl fmt::Display for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Faulty")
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
        self.request(self.inner.put_opts(path, payload, options))
            .await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.request(self.inner.put_multipart_opts(path, options))
            .await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.request(self.inner.get_opts(path, options)).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let deleted = async move {
            store
                .request(store.inner.delete_stream(paths).try_collect::<Vec<_>>())
                .await
        };
        flattened(deleted)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (store, listed) = (self.clone(), self.inner.list(prefix));
        flattened(async move { store.request(listed.try_collect::<Vec<_>>()).await })
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.request(self.inner.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.request(self.inner.copy_opts(from, to, options)).await
    }
}

fn flattened<T: Send + 'static>(
    all: impl Future<Output = Result<Vec<T>>> + Send + 'static,
) -> BoxStream<'static, Result<T>> {
    let all = all
        .into_stream()
        .map_ok(|all| futures::stream::iter(all.into_iter().map(Ok)));
    all.try_flatten().boxed()
}

#[tokio::test]
async fn a_write_is_whole_or_absent_whichever_request_fails() {
    let original = Faulty::default();
    let context = original.session("(id BIGINT PRIMARY KEY, v BIGINT)").await;
    count(&context, "INSERT INTO t VALUES (1, 10), (2, 20)").await;
    let mut outcomes = [0; 3];
    for (sql, whole) in [
        (
            "INSERT INTO t VALUES (3, 30), (4, 40)",
            vec![10, 20, 30, 40],
        ),
        ("REPLACE INTO t VALUES (2, 21), (3, 30)", vec![10, 21, 30]),
    ] {
        for (outage, takes_effect) in [(1, false), (1, true), (1_000_000, false), (1_000_000, true)]
        {
            for first in 0.. {
                let store = Faulty {
                    inner: Arc::new(original.inner.fork()),
                    ..Faulty::default()
                };
                let context = store.session("").await;
                store.fail(first..first + outage, takes_effect);
                let result = run(&context, sql).await;
                let requests = store.fail(0..0, false);
                let (found, case) = (
                    store.values().await,
                    format!("{sql}: {first}, {outage}, {takes_effect}"),
                );
                match result.as_ref().map_err(Error::find) {
                    Ok(_) => {
                        assert_eq!(found, whole, "{case}");
                        outcomes[0] += 1;
                    }
                    Err(Some(Error::OutcomeUnknown { .. })) => {
                        assert!(
                            outage > 1 && (found == whole || found == [10, 20]),
                            "{case}"
                        );
                        outcomes[1] += 1;
                    }
                    Err(_) => {
                        assert_eq!(found, [10, 20], "{case}");
                        outcomes[2] += 1;
                    }
                }
                if requests <= first {
                    break;
                }
            }
        }
    }
    assert!(outcomes.iter().all(|count| *count > 0), "{outcomes:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_appends_to_a_registered_store_all_stay() {
    let store = Faulty::default();
    store.session("(v BIGINT)").await;
    futures::future::join_all((0..8).map(async |v| {
        count(
            &store.session("").await,
            &format!("INSERT INTO t VALUES ({v})"),
        )
        .await;
    }))
    .await;
    assert_eq!(store.values().await, Vec::from_iter(0..8));
}
