//! What the scan tells the optimizer of its order and size, and sorts of a split scan.

use datafusion::datasource::MemTable;
use datafusion::physical_plan::ExecutionPlanProperties;

use super::*;

#[tokio::test]
async fn a_scan_reports_no_order_unless_it_is_asked_for_one() {
    let stored = Stored::new(counting(100)).await.analyzed().await;
    for ctx in [stored.plain().await, stored.installed().await] {
        let plan = run(&ctx, "SELECT k FROM t").await.plan;
        assert!(plan.output_ordering().is_none());
        let plan = run(&ctx, "SELECT k FROM t ORDER BY k").await.plan;
        assert_eq!(plan.name(), "LanceScanExec");
        assert!(plan.output_ordering().is_some());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stored_order_streams_under_a_memory_limit() {
    const ROWS: i64 = 80 * ZONE;
    let stored = Stored::new(counting(ROWS)).await.analyzed().await;
    for ctx in [stored.plain().await, stored.installed().await] {
        // A fifth of the table, and too little for a sort to start.
        run(&ctx, "SET datafusion.runtime.memory_limit = '2M'").await;
        let frame = ctx.sql("SELECT k, v FROM t ORDER BY k").await.unwrap();
        let batches = frame.collect().await.unwrap();
        let found = arrow::compute::concat_batches(batches[0].schema_ref(), &batches).unwrap();
        assert!(found.columns() == counting(ROWS).columns());
    }
}

#[tokio::test]
async fn sizes_come_from_the_files_when_there_are_no_statistics() {
    use rand::{Rng, SeedableRng};
    let mut random = rand::rngs::StdRng::seed_from_u64(0);
    let documents = (0..50).map(|_| Vec::from_iter((0..10_000).map(|_| random.random::<u8>())));
    let documents = arrow::array::BinaryArray::from_iter_values(documents);
    let stored = Stored::new(batch([("k", longs(0..50)), ("doc", Arc::new(documents))])).await;
    let ctx = stored.plain().await;
    for (column, expected) in [("k", 400..401), ("doc", 490_000..550_000)] {
        let plan = run(&ctx, &format!("SELECT {column} FROM t")).await.plan;
        let bytes = plan.partition_statistics(None).unwrap().total_byte_size;
        assert!(expected.contains(bytes.get_value().unwrap()), "{bytes}");
    }
}

/// When this fails, DataFusion no longer needs `reversed_aggregates` or `serial_sort`.
#[tokio::test]
async fn datafusion_still_has_the_faults_that_two_rules_correct() {
    let halves = [[1, 2], [3, 4]].map(|keys| vec![batch([("k", longs(keys))])]);
    let table = MemTable::try_new(halves[0][0].schema(), halves.to_vec()).unwrap();
    let ctx = session();
    ctx.register_table("t", Arc::new(table)).unwrap();
    let both = "SELECT array_agg(k ORDER BY k), array_agg(k ORDER BY k DESC) FROM t";
    let (right, roots) = (
        ["[1, 2, 3, 4] [4, 3, 2, 1]"],
        "SELECT k FROM t ORDER BY sqrt(k) DESC",
    );
    assert_ne!(rows(&ctx, both).await, right);
    assert!(error(&ctx, roots).await.contains("order requirements"));

    ctx.install_lance().unwrap();
    assert_eq!(rows(&ctx, both).await, right);
    assert_eq!(rows(&ctx, roots).await, ["4", "3", "2", "1"]);
}
