//! A store, registered with DataFusion, that fails each request of a write in turn.

use std::ops::Range;

use datafusion::prelude::SessionContext;
use datafusion_lance::Error;

use super::faulty_store::Faulty;
use super::scratch::*;

impl Faulty {
    async fn session(&self, columns: &str) -> SessionContext {
        let context = session();
        context.register_object_store(
            &"faulty://store".parse().unwrap(),
            std::sync::Arc::new(self.clone()),
        );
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
    let store = original.fork();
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
