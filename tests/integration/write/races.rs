//! Races with cleanup and with DROP TABLE, and stores that answer oddly, each with its one right result.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt};

use super::faulty_store::{Faulty, puts_manifest};
use super::scratch::*;

const VACUUM: &str = "VACUUM t WITH (retain_n_versions = 1)";
const IDS: &str = "SELECT id FROM t";

/// Runs `setup`, then `first` with `others` run before its first request that `trigger` picks.
/// Returns how `first` went, and a new session.
async fn race(
    setup: &[&str],
    first: &str,
    trigger: impl Fn(&str) -> bool + Send + 'static,
    others: &[&str],
) -> (Result<()>, SessionContext) {
    let store = Faulty::default();
    let (context, other) = (store.database().await, store.client().database().await);
    run_all(&other, setup).await;
    let trigger = move |_, request: &str| trigger(request);
    let (result, ran) = store
        .interleave(trigger, sql(&context, first), run_all(&other, others))
        .await;
    assert!(ran.is_some(), "{first} was never paused");
    (result.map(drop), store.client().database().await)
}

fn puts_data(request: &str) -> bool {
    request.starts_with("put") && request.contains("/data/")
}

#[tokio::test]
async fn optimize_does_not_undo_a_change_that_cleanup_has_hidden() {
    let setup =
        ["CREATE TABLE t WITH (max_rows_per_file = 10000) AS SELECT value AS id FROM range(30000)"];
    for (change, rows) in [
        ("DELETE FROM t WHERE id < 100", 29_901),
        ("UPDATE t SET id = -id WHERE id < 100", 30_001),
    ] {
        let optimize = "OPTIMIZE t WITH (target_rows_per_fragment = 100000)";
        let others = [change, "INSERT INTO t VALUES (30000)", VACUUM];
        let (result, context) = race(&setup, optimize, puts_data, &others).await;
        result.unwrap();
        assert_eq!(
            numbers(&context, "SELECT count(id + 0) FROM t").await,
            [rows]
        );
        assert_eq!(
            numbers(&context, "SELECT count(*) FROM lance_fragments('t')").await,
            [1]
        );
    }
}

#[tokio::test]
async fn optimize_commits_the_groups_that_did_not_change() {
    let store = Faulty::default();
    let (context, other) = (store.database().await, store.client().database().await);
    run_all(
        &other,
        &["CREATE TABLE t WITH (max_rows_per_file = 20) AS SELECT value AS id FROM range(80)"],
    )
    .await;
    let optimize = sql(&context, "OPTIMIZE t WITH (target_rows_per_fragment = 39)");
    let delete = ["DELETE FROM t WHERE id = 0"];
    let (result, _) = store
        .interleave(
            |_, request| puts_data(request),
            optimize,
            run_all(&other, &delete),
        )
        .await;
    result.unwrap();
    // Two groups, and then only the one that changed.
    assert_eq!(
        store
            .requests()
            .iter()
            .filter(|request| puts_data(request))
            .count(),
        3
    );
    assert_eq!(numbers(&context, IDS).await, Vec::from_iter(1..80));
    assert_eq!(
        numbers(&context, "SELECT count(*) FROM lance_fragments('t')").await,
        [2]
    );
}

#[tokio::test]
async fn a_version_number_that_cleanup_freed_does_not_swallow_an_insert() {
    let create = "CREATE TABLE t AS SELECT 0 AS id";
    for setup in [&[create][..], &[create, "ALTER TABLE t CREATE TAG kept"]] {
        for inserts in 2..4 {
            let others = [vec!["INSERT INTO t VALUES (2)"; inserts], vec![VACUUM]].concat();
            let (result, context) =
                race(setup, "INSERT INTO t VALUES (1)", puts_manifest, &others).await;
            result.unwrap();
            assert_eq!(
                numbers(&context, IDS).await,
                [vec![0, 1], vec![2; inserts]].concat()
            );
            let orphans = "SELECT count(*) FROM lance_versions('t') WHERE version = 2";
            assert_eq!(numbers(&context, orphans).await, [0]);
        }
    }
}

#[tokio::test]
async fn a_parent_that_a_dropped_tag_kept_confirms_nothing() {
    let setup = [
        "CREATE TABLE t AS SELECT 1 AS id, 1 AS v",
        "ALTER TABLE t CREATE TAG kept",
    ];
    for last in [
        "ALTER TABLE t ADD COLUMN x INT",
        "ALTER TABLE t RENAME COLUMN v TO w",
        "CREATE INDEX i ON t (id)",
        "UPDATE t SET v = 2 WHERE id = 1",
    ] {
        let others = [
            "INSERT INTO t VALUES (2, 2)",
            last,
            VACUUM,
            "ALTER TABLE t DROP TAG kept",
        ];
        let (result, context) = race(
            &setup,
            "INSERT INTO t VALUES (9, 9)",
            puts_manifest,
            &others,
        )
        .await;
        let expected = if result.is_ok() {
            &[1, 2, 9][..]
        } else {
            &[1, 2]
        };
        assert_eq!(numbers(&context, IDS).await, expected, "{last}");
    }
}

#[tokio::test]
async fn racing_vacuums_keep_the_live_files_in_another_base() {
    let original = Faulty::default();
    let create = "CREATE TABLE t WITH (initial_bases = 'b=faulty://store/base', target_bases = '1') AS SELECT 1 AS id";
    run_all(
        &original.database().await,
        &[create, "INSERT INTO t VALUES (2)"],
    )
    .await;
    for pause in 0.. {
        let store = original.fork();
        let (context, other) = (store.database().await, store.client().database().await);
        let others = run_all(&other, &["INSERT INTO t VALUES (3)", VACUUM]);
        let (result, ran) = store
            .interleave(move |at, _| at == pause, sql(&context, VACUUM), others)
            .await;
        assert!(
            result.as_ref().err().is_none_or(is_conflict),
            "{pause}: {result:?}"
        );
        if ran.is_none() {
            return assert!(pause > 10);
        }
        assert_eq!(numbers(&other, IDS).await, [1, 2, 3], "{pause}");
    }
}

#[tokio::test]
async fn an_index_of_a_dropped_table_does_not_replace_the_new_one() {
    let setup = ["CREATE TABLE t AS SELECT 1 AS id"];
    let others = ["DROP TABLE t", "CREATE TABLE t AS SELECT 2 AS id"];
    let puts_index = |request: &str| request.starts_with("put") && request.contains("/_indices/");
    for trigger in [puts_index, puts_manifest] {
        let (result, context) = race(&setup, "CREATE INDEX i ON t (id)", trigger, &others).await;
        assert_conflict(result);
        assert_eq!(numbers(&context, IDS).await, [2]);
    }
}

#[tokio::test]
async fn a_drop_spares_the_table_that_follows() {
    let setup = ["CREATE TABLE t AS SELECT 1 AS id"];
    let deleted = Arc::new(std::sync::atomic::AtomicBool::new(false));
    let after_manifests = move |request: &str| {
        let deletes_manifest = request.starts_with("delete") && request.ends_with(".manifest");
        deleted.fetch_or(deletes_manifest, std::sync::atomic::Ordering::SeqCst)
    };
    let others = [
        "CREATE TABLE t AS SELECT 2 AS id",
        "INSERT INTO t VALUES (3)",
        "ALTER TABLE t CREATE TAG x",
    ];
    let (result, context) = race(&setup, "DROP TABLE t", after_manifests, &others).await;
    result.unwrap();
    assert_eq!(
        numbers(&context, "SELECT id FROM t VERSION AS OF 'x'").await,
        [2, 3]
    );
}

#[tokio::test]
async fn what_an_interrupted_drop_left_in_a_store_is_cleared() {
    let store = Faulty::default();
    let (context, other) = (store.database().await, store.client().database().await);
    run_all(&other, &["CREATE TABLE t AS SELECT 1 AS id"]).await;
    let deletes_data =
        |_, request: &str| request.starts_with("delete") && !request.contains("/_versions/");
    let files = async || {
        let files: Vec<_> = store.inner.list(None).try_collect().await.unwrap();
        files
            .iter()
            .filter(|file| !file.location.as_ref().contains("/_leases/"))
            .count()
    };
    let clear = async {
        assert!(files().await > 0);
        run_all(&other, &["DROP TABLE IF EXISTS t"]).await;
        files().await
    };
    let (dropped, left) = store
        .interleave(deletes_data, sql(&context, "DROP TABLE t"), clear)
        .await;
    dropped.unwrap();
    assert_eq!(left, Some(0));
}

#[tokio::test]
async fn a_stale_version_hint_is_not_believed() {
    let store = Faulty::default();
    let (context, other) = (store.database().await, store.client().database().await);
    run_all(
        &context,
        &[
            "CREATE TABLE t AS SELECT 1 AS id",
            "ALTER TABLE t CREATE TAG first",
            IDS,
        ],
    )
    .await;
    run_all(
        &other,
        &[
            "INSERT INTO t VALUES (2)",
            "INSERT INTO t VALUES (3)",
            VACUUM,
        ],
    )
    .await;
    // A client for which the store lists in order leaves the hint as it was.
    let hint = "db/t.lance/_versions/latest_version_hint.json".into();
    store
        .inner
        .put(&hint, r#"{"version":1}"#.into())
        .await
        .unwrap();
    assert_eq!(numbers(&store.database().await, IDS).await, [1, 2, 3]);
    run_all(&context, &["INSERT INTO t VALUES (4)"]).await;
    assert_eq!(numbers(&other, IDS).await, [1, 2, 3, 4]);
}

#[tokio::test]
async fn a_refused_conditional_put_is_a_lost_race() {
    let store = Faulty::default();
    let context = store.database().await;
    for statement in [
        "CREATE TABLE t AS SELECT 1 AS id",
        "INSERT INTO t VALUES (2)",
    ] {
        store.refuse_manifests(5);
        run_all(&context, &[statement]).await;
    }
    assert_eq!(numbers(&context, IDS).await, [1, 2]);
}

#[tokio::test]
async fn a_kept_session_state_sees_later_commits() {
    let table = Scratch::with_ids([1]).await;
    let context = table.session().await;
    let (state, mut plans) = (context.state(), vec![]);
    let query = state.create_logical_plan(IDS).await.unwrap();
    for rows in 1..4 {
        let plan = state.create_physical_plan(&query).await.unwrap();
        plans.push(Arc::clone(&plan));
        let batches = collect(plan, state.task_ctx()).await.unwrap();
        assert_eq!(
            batches.iter().map(|batch| batch.num_rows()).sum::<usize>(),
            rows
        );
        count(&context, "INSERT INTO t VALUES (2)").await;
    }
}

#[tokio::test]
async fn a_search_of_a_table_that_was_made_again_finds_its_rows() {
    let table = Scratch::new();
    let (context, other) = (catalog(&table).await, catalog(&table).await);
    for rows in [3, 8] {
        let create = format!(
            "CREATE TABLE t WITH (enable_stable_row_ids = true) AS SELECT value AS id, 'fox' AS s FROM range({rows})"
        );
        let index = "CREATE INDEX words ON t (s) USING INVERTED";
        run_all(
            &other,
            &[
                "DROP TABLE IF EXISTS t",
                &create,
                index,
                "DELETE FROM t WHERE id = 0",
            ],
        )
        .await;
        let external = format!(
            "CREATE EXTERNAL TABLE IF NOT EXISTS e STORED AS LANCE LOCATION '{}'",
            table.uri
        );
        run_all(&context, &[&external]).await;
        let found = numbers(&context, "SELECT id FROM lance_fts('e', 's', 'fox')").await;
        assert_eq!(found, Vec::from_iter(1..rows));
    }
}

#[tokio::test]
async fn a_statement_on_a_folders_table_that_races_alter_is_a_conflict() {
    use datafusion_lance::SessionContextExt;
    let table = Scratch::new();
    let context = catalog(&table).await;
    for (statement, change) in [
        ("SELECT v FROM t", "ALTER TABLE t ALTER COLUMN v TYPE INT"),
        ("INSERT INTO t VALUES (2, 2)", "ALTER TABLE t DROP COLUMN v"),
        (
            "UPDATE t SET v = 2",
            "ALTER TABLE t ADD COLUMN w INT DEFAULT 5",
        ),
    ] {
        run_all(
            &context,
            &["CREATE OR REPLACE TABLE t AS SELECT 1 AS id, 1 AS v"],
        )
        .await;
        let planned = context.lance_sql(statement).await.unwrap();
        run_all(&context, &[change]).await;
        assert_conflict(planned.collect().await);
    }
}
