//! Which concurrent changes make UPDATE, DELETE, MERGE and OPTIMIZE fail, and which do not.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::common::runtime::SpawnedTask;
use datafusion::physical_plan::collect;
use datafusion_lance::SessionContextExt;
use futures::future::join_all;

use super::scratch::*;

/// A table function is not known to give the same rows twice, so a statement with this condition
/// or source is not run again: it succeeds at the first try, or not at all.
const ONCE: &str = "id IN (SELECT * FROM range(1000))";

fn upsert(keys: &str, condition: &str) -> String {
    format!(
        "MERGE INTO t USING range({keys}) AS s ON t.id = s.value \
         WHEN MATCHED {condition} THEN UPDATE SET v = v + 1 WHEN NOT MATCHED THEN INSERT VALUES (s.value, 0)"
    )
}

/// Plans `first`, runs `others`, and says whether `first` then commits. The rows are 0 to 9, with
/// `v = id`, in two fragments.
async fn commits_after(first: &str, others: &[&str]) -> bool {
    let table = Scratch::new();
    let (context, other) = (catalog(&table).await, catalog(&table).await);
    let create = "CREATE TABLE t WITH (max_rows_per_file = 5) AS SELECT value AS id, value AS v FROM range(10)";
    run_all(&other, &[create, "DELETE FROM t WHERE id = 4"]).await;
    let (settings, first) = first.rsplit_once(';').unwrap_or(("SELECT 1", first));
    run_all(&context, &[settings]).await;
    let plan = context
        .lance_sql(first)
        .await
        .unwrap()
        .create_physical_plan()
        .await
        .unwrap();
    run_all(&other, others).await;
    match collect(plan, context.task_ctx()).await {
        Err(error) if !is_conflict(&error) => panic!("{first}: {error}"),
        result => result.is_ok(),
    }
}

#[tokio::test]
async fn only_changes_to_what_a_statement_depends_on_conflict() {
    let update = format!("UPDATE t SET v = 100 WHERE v < 2 AND {ONCE}");
    let serializable = format!("SET lance.isolation_level = 'serializable'; {update}");
    let reads_table = format!("DELETE FROM t WHERE v = (SELECT max(v) FROM t) AND {ONCE}");
    let (merge, picky) = (upsert("9, 11", ""), upsert("8, 11", "AND v = 9"));
    let cases: &[(&str, &[&str], bool)] = &[
        (&update, &["INSERT INTO t VALUES (20, 0)"], true),
        (&update, &["DELETE FROM t WHERE id = 2"], true),
        (&update, &["UPDATE t SET v = 50 WHERE id IN (3, 7)"], true),
        (
            &update,
            &[
                "DELETE FROM t WHERE id > 2",
                "VACUUM t WITH (retain_n_versions = 3)",
            ],
            true,
        ),
        (
            &update,
            &["INSERT INTO t SELECT id + 20, v + 20 FROM t"],
            true,
        ),
        (&update, &["INSERT INTO t SELECT id + 20, v FROM t"], false),
        (&update, &["DELETE FROM t WHERE id = 1"], false),
        (&update, &["UPDATE t SET v = 0 WHERE id = 7"], false),
        (
            &update,
            &["OPTIMIZE t WITH (target_rows_per_fragment = 100)"],
            false,
        ),
        (&update, &["RESTORE TABLE t TO VERSION AS OF 1"], false),
        (&serializable, &["INSERT INTO t VALUES (20, 20)"], false),
        (&serializable, &["CREATE INDEX i ON t (id)"], true),
        (&reads_table, &["INSERT INTO t VALUES (20, 20)"], true),
        (&reads_table, &["UPDATE t SET v = 50 WHERE id = 0"], false),
        (&merge, &["INSERT INTO t VALUES (20, 0), (9, 0)"], true),
        (&merge, &[&upsert("5, 7", ""), &upsert("20, 22", "")], true),
        (&merge, &["INSERT INTO t VALUES (10, 0)"], false),
        (&merge, &["UPDATE t SET id = 9 WHERE id = 0"], false),
        // It matched that row and left it alone, which it would no longer do.
        (&picky, &["UPDATE t SET v = 9 WHERE id = 8"], false),
    ];
    for (first, others, expected) in cases {
        assert_eq!(
            commits_after(first, others).await,
            *expected,
            "{first} after {others:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn changes_succeed_at_the_first_try_beside_steady_appends() {
    let table = Scratch::new();
    let (context, other) = (catalog(&table).await, catalog(&table).await);
    let create = "CREATE TABLE t AS SELECT value AS id, 0 AS v FROM range(1000)";
    run_all(&context, &[create, "CREATE INDEX i ON t (id)"]).await;
    let stop = Arc::new(AtomicBool::new(false));
    let stopped = Arc::clone(&stop);
    let appender = SpawnedTask::spawn(async move {
        let mut appended = 0;
        while !stopped.load(Ordering::SeqCst) {
            count(&other, "INSERT INTO t VALUES (5000, 0)").await;
            appended += 1;
        }
        appended
    });
    let update = format!("UPDATE t SET v = v + 1 WHERE {ONCE}");
    let delete = format!("DELETE FROM t WHERE id < 500 AND {ONCE}");
    run_all(
        &context,
        &[&update, &delete, &upsert("900, 1100", ""), "OPTIMIZE t"],
    )
    .await;
    stop.store(true, Ordering::SeqCst);
    let appended = appender.join().await.unwrap();

    assert!(appended > 1);
    assert_eq!(
        numbers(&context, "SELECT count(*) FROM t").await,
        [600 + appended]
    );
    assert_eq!(numbers(&context, "SELECT sum(v) FROM t").await, [600]);
    table.dataset().await.validate().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_merges_of_one_new_key_leave_one_row() {
    let table = Scratch::new();
    run_all(
        &catalog(&table).await,
        &["CREATE TABLE t AS SELECT 0 AS id, 0 AS v"],
    )
    .await;
    let merge = "MERGE INTO t USING (SELECT 7 AS id) AS s ON t.id = s.id \
                 WHEN MATCHED THEN UPDATE SET v = v + 1 WHEN NOT MATCHED THEN INSERT VALUES (7, 1)";
    join_all((0..4).map(async |_| run_all(&catalog(&table).await, &[merge]).await)).await;
    assert_eq!(
        numbers(&catalog(&table).await, "SELECT v FROM t WHERE id = 7").await,
        [4]
    );
}
