//! INSERT INTO and INSERT OVERWRITE, on a session that has nothing installed.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::catalog::MemTable;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::collect;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::prelude::SessionContext;
use datafusion_lance::{LanceTableProvider, TableVersion, WriteMode};
use futures::StreamExt;

use super::scratch::*;

/// Registers `source`, with the ids 0 to 39,999 in four partitions of ten batches.
fn register_source(context: &SessionContext) {
    let partition = |p: i64| {
        (p * 10..(p + 1) * 10)
            .map(|b| ids(b * 1000..(b + 1) * 1000))
            .collect()
    };
    let source = MemTable::try_new(ids([]).schema(), (0..4).map(partition).collect()).unwrap();
    context.register_table("source", Arc::new(source)).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn each_partition_writes_and_all_commit_as_one_version() {
    let table = Scratch::with_ids([-1]).await;
    let context = table.session().await;
    register_source(&context);
    assert_eq!(
        count(&context, "INSERT INTO t SELECT * FROM source").await,
        40_000
    );
    assert_eq!(table.version().await, 2);
    assert_eq!(table.dataset().await.count_fragments(), 1 + 4);
    assert_eq!(table.column("id").await, Vec::from_iter(-1..40_000));
    // The write left nothing for ANALYZE to do.
    assert_eq!(
        LanceTableProvider::open(&table.uri)
            .await
            .unwrap()
            .analyze()
            .await
            .unwrap(),
        0
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_order_by_is_kept_in_storage() {
    let context = session();
    let table = Scratch::create(
        &context,
        "id BIGINT, note VARCHAR",
        "OPTIONS (max_rows_per_file '9000')",
    )
    .await;
    register_source(&context);
    let descending = Vec::from_iter((0..40_000).rev());
    for (query, expected) in [
        (
            "SELECT id, 'x' FROM source ORDER BY id DESC",
            &descending[..],
        ),
        ("SELECT id, -id FROM source ORDER BY -id", &descending[..]),
        (
            "SELECT id + 0, id * 2 FROM source ORDER BY id DESC LIMIT 30000 OFFSET 5",
            &descending[5..30_005],
        ),
        (
            "SELECT value, -value FROM generate_series(39999, 0, -1) ORDER BY value DESC",
            &descending[..],
        ),
        (
            "SELECT id, count(*) FROM source GROUP BY id ORDER BY max(id) DESC",
            &descending[..],
        ),
    ] {
        count(&context, &format!("INSERT OVERWRITE t {query}")).await;
        assert!(table.column("id").await == expected, "{query}");
    }
}

#[tokio::test]
async fn empty_writes_and_plans_that_do_not_run() {
    let table = Scratch::with_ids([1, 2]).await;
    let (context, before) = (table.session().await, table.files());
    assert_eq!(
        count(&context, "INSERT INTO t SELECT 1 WHERE false").await,
        0
    );
    run(&context, "EXPLAIN INSERT OVERWRITE t VALUES (3)")
        .await
        .unwrap();
    assert_eq!(table.files(), before);

    let schema = table.dataset().await.schema().clone();
    assert_eq!(
        count(&context, "INSERT OVERWRITE t SELECT 1 WHERE false").await,
        0
    );
    assert_eq!(
        (table.version().await, table.column("id").await),
        (2, vec![])
    );
    assert_eq!(*table.dataset().await.schema(), schema);
}

#[tokio::test]
async fn a_plan_that_runs_twice_inserts_twice() {
    let table = Scratch::with_ids([]).await;
    let context = table.session().await;
    let plan = context
        .sql("INSERT INTO t VALUES (7)")
        .await
        .unwrap()
        .create_physical_plan()
        .await
        .unwrap();
    for _ in 0..2 {
        collect(Arc::clone(&plan), context.task_ctx())
            .await
            .unwrap();
    }
    let frame = context.read_batch(ids([8])).unwrap();
    for _ in 0..2 {
        frame
            .clone()
            .write_table("t", Default::default())
            .await
            .unwrap();
    }
    assert_eq!(table.column("id").await, [7, 7, 8, 8]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_leaves_no_version_and_no_file() {
    let context = session();
    let table = Scratch::create(
        &context,
        "id BIGINT NOT NULL",
        "OPTIONS (max_rows_per_file '3000')",
    )
    .await;
    register_source(&context);
    let before = table.files();
    for (value, error) in [
        ("1 / (39999 - id)", "Divide by zero"),
        ("nullif(id, 29999)", "\"id\": it is NOT NULL"),
    ] {
        assert_error(
            run(
                &context,
                &format!("INSERT INTO t SELECT {value} FROM source"),
            )
            .await,
            error,
        );
        assert_eq!(table.files(), before);
    }
}

/// Yields a batch and then nothing, for ever.
#[derive(Debug)]
struct Stalls(SchemaRef, RecordBatch);

impl PartitionStream for Stalls {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = futures::stream::iter([Ok(self.1.clone())]).chain(futures::stream::pending());
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.0), batches))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn cancelling_leaves_no_version_and_no_file() {
    let context = session();
    let table = Scratch::create(&context, "id BIGINT", "OPTIONS (max_rows_per_file '3000')").await;
    let (rows, before) = (ids(0..7000), table.files());
    let source =
        StreamingTable::try_new(rows.schema(), vec![Arc::new(Stalls(rows.schema(), rows))]);
    context
        .register_table("source", Arc::new(source.unwrap()))
        .unwrap();
    let until = async |done: &dyn Fn() -> bool| {
        let waiting = async {
            while !done() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(120), waiting)
            .await
            .unwrap();
    };
    let two_are_staged = || {
        table
            .files()
            .iter()
            .filter(|file| file.ends_with(".lance"))
            .count()
            == 2
    };
    tokio::select! {
        result = run(&context, "INSERT INTO t SELECT * FROM source") => panic!("{result:?}"),
        () = until(&two_are_staged) => {}
    }
    until(&|| table.files() == before).await;
}

#[tokio::test]
async fn a_write_that_read_its_target_does_not_pass_over_another() {
    for sql in [
        "INSERT OVERWRITE t SELECT id + 1 FROM t",
        "INSERT INTO t SELECT max(id) + 1 FROM t",
        "INSERT INTO t SELECT (SELECT max(id) + 1 FROM t)",
    ] {
        let table = Scratch::with_ids([1]).await;
        let context = table.session().await;
        let plan = context
            .sql(sql)
            .await
            .unwrap()
            .create_physical_plan()
            .await
            .unwrap();
        table.write(WriteMode::Append, ids([50])).await.unwrap();
        assert_conflict(collect(plan, context.task_ctx()).await);
        assert_eq!(table.column("id").await, [1, 50], "{sql}");
        assert_eq!(
            table
                .files()
                .iter()
                .filter(|file| file.ends_with(".lance"))
                .count(),
            2
        );
    }
}

#[tokio::test]
async fn a_pinned_table_is_read_only() {
    let table = Scratch::with_ids([1]).await;
    let (context, provider) = (
        session(),
        LanceTableProvider::open(&table.uri).await.unwrap(),
    );
    let pinned = provider.at_version(TableVersion::Number(1)).await.unwrap();
    context.register_table("t", Arc::new(pinned)).unwrap();
    for sql in [
        "INSERT INTO t VALUES (2)",
        "REPLACE INTO t VALUES (2)",
        "TRUNCATE t",
    ] {
        assert_error(run(&context, sql).await, "read-only");
    }
}

#[tokio::test]
async fn delete_and_update_are_refused_without_the_plugin() {
    let table = Scratch::with_ids([1]).await;
    let context = table.session().await;
    for sql in [
        "DELETE FROM t WHERE 1 = 0",
        "UPDATE t SET id = 2 WHERE false",
    ] {
        assert_error(run(&context, sql).await, "install_lance");
    }
    assert_eq!(table.version().await, 1);
}
