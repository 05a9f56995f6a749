//! How the scan stands in for a sort when memory is limited, and what it does not report.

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
