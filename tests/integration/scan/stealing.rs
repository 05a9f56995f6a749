//! Idle partitions take over rows, but only where no answer can show it.

use futures::TryStreamExt;

use super::*;

const ROWS: i64 = 40 * ZONE;

async fn session() -> (Stored, SessionContext) {
    let stored = Stored::in_fragments(counting(ROWS), 15 * ZONE).await;
    let ctx = stored.installed().await;
    (stored, ctx)
}

/// The rows of each partition of the scan in `sql`, if the second waits until the first has ended.
async fn rows_by_partition(ctx: &SessionContext, sql: &str) -> Vec<i64> {
    let frame = ctx.sql(sql).await.unwrap();
    let mut plan = frame.create_physical_plan().await.unwrap();
    while let Some(child) = plan.children().last().map(|child| Arc::clone(child)) {
        plan = child;
    }
    let (task, mut counts) = (ctx.task_ctx(), Vec::new());
    for stream in [0, 1].map(|partition| plan.execute(partition, Arc::clone(&task)).unwrap()) {
        let batches: Vec<RecordBatch> = stream.try_collect().await.unwrap();
        counts.push(batches.iter().map(|batch| batch.num_rows() as i64).sum());
    }
    counts
}

#[tokio::test]
async fn an_idle_partition_takes_rows_under_an_aggregate() {
    let (_stored, ctx) = session().await;
    for sql in [
        "SELECT sum(v) FROM t",
        "SELECT v % 7, count(*), max(k) FROM t GROUP BY 1",
        "SELECT DISTINCT v FROM t",
    ] {
        let counts = rows_by_partition(&ctx, sql).await;
        assert_eq!(counts[0] + counts[1], ROWS, "{sql}");
        assert!(counts[1] < 8 * ZONE, "{sql}: {counts:?}");
    }
}

#[tokio::test]
async fn shares_stay_fixed_where_order_could_show() {
    let (_stored, ctx) = session().await;
    for sql in [
        "SELECT * FROM t",
        "SELECT * FROM t ORDER BY v",
        "SELECT sum(v * 0.1) FROM t",
        "SELECT array_agg(v) FROM t",
        "SELECT first_value(v) FROM t",
    ] {
        assert_eq!(rows_by_partition(&ctx, sql).await, [ROWS / 2; 2], "{sql}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_skewed_filter_counts_each_row_once_in_every_run() {
    let (_stored, ctx) = session().await;
    let sql = "SELECT count(*), sum(k) FROM t WHERE sqrt(k) < 300";
    let first = run(&ctx, sql).await;
    assert_eq!(first.rows, ["90000 4049955000"]);
    let again = collect(first.plan, ctx.task_ctx()).await.unwrap();
    let cells = again[0].columns().iter();
    let cells = Vec::from_iter(cells.map(|column| array_value_to_string(column, 0).unwrap()));
    assert_eq!(cells, ["90000", "4049955000"]);
}
