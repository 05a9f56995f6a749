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

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Acknowledged,
    Refused,
    Unknown,
}

/// Runs `sql` on a copy of `original`, and returns how it went and how many requests it made.
async fn run_failing(
    original: &Faulty,
    (sql, whole): (&str, &[i64]),
    failing: Range<usize>,
    takes_effect: bool,
) -> (Outcome, usize) {
    let store = Faulty {
        inner: Arc::new(original.inner.fork()),
        ..Faulty::default()
    };
    let context = store.session("").await;
    store.fail(failing.clone(), takes_effect);
    let result = run(&context, sql).await;
    let requests = store.fail(0..0, false);
    let found = store.values().await;
    let (outcome, is_right) = match result.as_ref().map_err(Error::find) {
        Ok(_) => (Outcome::Acknowledged, found == whole),
        // One failure is never enough to leave a doubt.
        Err(Some(Error::OutcomeUnknown { .. })) => (
            Outcome::Unknown,
            failing.len() > 1 && (found == whole || found == [10, 20]),
        ),
        Err(_) => (Outcome::Refused, found == [10, 20]),
    };
    assert!(
        is_right,
        "{sql}, {failing:?}, {takes_effect}: {outcome:?} with {found:?}"
    );
    (outcome, requests)
}

#[tokio::test]
async fn a_write_is_whole_or_absent_whichever_request_fails() {
    let original = Faulty::default();
    let context = original.session("(id BIGINT PRIMARY KEY, v BIGINT)").await;
    count(&context, "INSERT INTO t VALUES (1, 10), (2, 20)").await;
    let mut cases = vec![];
    for write in [
        (
            "INSERT INTO t VALUES (3, 30), (4, 40)",
            &[10, 20, 30, 40][..],
        ),
        ("REPLACE INTO t VALUES (2, 21), (3, 30)", &[10, 21, 30]),
    ] {
        let (_, requests) = run_failing(&original, write, 0..0, false).await;
        for (first, takes_effect) in (0..requests).flat_map(|n| [(n, false), (n, true)]) {
            for failing in [first..first + 1, first..usize::MAX] {
                cases.push(run_failing(&original, write, failing, takes_effect));
            }
        }
    }
    // Side by side, since most of the time goes to waiting between retries.
    let outcomes = futures::future::join_all(cases)
        .await
        .into_iter()
        .map(|(outcome, _)| outcome);
    assert_eq!(std::collections::BTreeSet::from_iter(outcomes).len(), 3);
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
