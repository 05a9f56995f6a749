//! Filters from joins, top-k and aggregates skip data, and the unsound ones are not used.

use arrow::array::Int64Array;
use datafusion_lance::DataFrameExt;

use super::*;

async fn ten_fragments() -> Stored {
    Stored::in_fragments(counting(10 * ZONE), ZONE)
        .await
        .analyzed()
        .await
}

fn register(ctx: &SessionContext, name: &str, keys: &[Option<i64>]) {
    ctx.register_batch(
        name,
        batch([("k", Arc::new(Int64Array::from(keys.to_vec())))]),
    )
    .unwrap();
}

#[tokio::test]
async fn a_join_skips_fragments() {
    let stored = ten_fragments().await;
    for ctx in [stored.plain().await, stored.installed().await] {
        register(&ctx, "few", &[Some(3), Some(5 * ZONE)]);
        let found = run(&ctx, "SELECT t.k FROM few JOIN t ON few.k = t.k ORDER BY 1").await;
        assert_eq!(found.rows, ["3", "40960"]);
        assert_eq!(found.metric("fragments_read"), 2);
        assert_eq!(found.metric("zones_skipped_at_runtime"), 8);
        assert_eq!(
            found.metric("rows_removed_by_dynamic_filters"),
            2 * ZONE as usize - 2
        );
    }
}

#[tokio::test]
async fn a_partitioned_join_skips_fragments() {
    let stored = ten_fragments().await;
    let ctx = stored.installed().await;
    for setting in ["threshold", "threshold_rows"] {
        run(
            &ctx,
            &format!("SET datafusion.optimizer.hash_join_single_partition_{setting} = 0"),
        )
        .await;
    }
    register(&ctx, "few", &(0..500).map(Some).collect::<Vec<_>>());
    let found = run(&ctx, "SELECT count(*) FROM few JOIN t ON few.k = t.k").await;
    assert_eq!(found.rows, ["500"]);
    assert!(found.explained().contains("mode=Partitioned"));
    assert_eq!(found.metric("fragments_read"), 1);
}

#[tokio::test]
async fn a_top_k_reads_the_best_zones_first() {
    // Ascending by zone, but sorted within none.
    let keys = (0..10 * ZONE).map(|row| row ^ 1);
    let stored = Stored::in_fragments(batch([("k", longs(keys))]), ZONE)
        .await
        .analyzed()
        .await;
    for ctx in [stored.plain().await, stored.installed().await] {
        let found = run(&ctx, "SELECT k FROM t ORDER BY k DESC LIMIT 2").await;
        assert_eq!(found.rows, ["81919", "81918"]);
        assert!(found.metric("fragments_read") <= 2);
    }
}

#[tokio::test]
async fn an_aggregate_skips_zones() {
    let stored = ten_fragments().await;
    let found = run(
        &stored.installed().await,
        "SELECT min(k) FROM t WHERE v % 2 = 1",
    )
    .await;
    assert_eq!(found.rows, ["1"]);
    assert!(found.metric("fragments_read") <= 2);
}

#[tokio::test]
async fn an_aggregates_filter_does_not_starve_the_others() {
    let late = Int64Array::from_iter((0..4 * ZONE).map(|row| (row == 2 * ZONE - 1).then_some(7)));
    let written = batch([("k", longs(0..4 * ZONE)), ("late", Arc::new(late))]);
    let stored = Stored::in_fragments(written, ZONE).await.analyzed().await;
    for ctx in [stored.plain().await, stored.installed().await] {
        assert_eq!(
            rows(&ctx, "SELECT min(k), max(k + 1) FROM t").await,
            ["0 32768"]
        );
        assert_eq!(
            rows(&ctx, "SELECT min(k), max(late) FROM t WHERE k % 2 = 1").await,
            ["1 7"]
        );
    }
}

#[tokio::test]
async fn null_keys_reach_the_joins_that_need_them() {
    let keys = Int64Array::from_iter((0..2 * ZONE).map(|row| (row != 9).then_some(row)));
    let with_null = Stored::new(batch([("k", Arc::new(keys))]))
        .await
        .analyzed()
        .await;
    for ctx in [with_null.plain().await, with_null.installed().await] {
        register(&ctx, "few", &[None, Some(-1), Some(3)]);
        assert_eq!(
            rows(
                &ctx,
                "SELECT k FROM few INTERSECT SELECT k FROM t ORDER BY 1"
            )
            .await,
            ["3", "NULL"]
        );
        assert_eq!(
            rows(
                &ctx,
                "SELECT count(*) FROM few JOIN t ON few.k IS NOT DISTINCT FROM t.k"
            )
            .await,
            ["2"]
        );
        assert!(
            rows(&ctx, "SELECT k FROM few WHERE k NOT IN (SELECT k FROM t)")
                .await
                .is_empty()
        );
    }
    let without = ten_fragments().await;
    for ctx in [without.plain().await, without.installed().await] {
        register(&ctx, "few", &[None, Some(-1)]);
        assert_eq!(
            rows(&ctx, "SELECT k FROM few WHERE k NOT IN (SELECT k FROM t)").await,
            ["-1"]
        );
    }
}

#[tokio::test]
async fn a_filter_does_not_reach_a_namesake() {
    let stored = Stored::new(batch([
        ("k", longs(0..2 * ZONE)),
        ("next", longs(1..=2 * ZONE)),
    ]))
    .await
    .analyzed()
    .await;
    for ctx in [stored.plain().await, stored.installed().await] {
        for setting in ["threshold", "threshold_rows"] {
            run(
                &ctx,
                &format!("SET datafusion.optimizer.hash_join_single_partition_{setting} = 0"),
            )
            .await;
        }
        register(&ctx, "few", &[Some(5)]);
        let join = "SELECT a.k, b.k FROM t a JOIN t b ON a.next = b.k JOIN few ON few.k =";
        assert_eq!(rows(&ctx, &format!("{join} b.k")).await, ["4 5"]);
        assert_eq!(rows(&ctx, &format!("{join} a.k")).await, ["5 6"]);
    }
}

#[tokio::test]
async fn joins_on_nested_keys_give_what_they_give_in_memory() {
    for key in [
        "MAP {value % 3: value % 2}",
        "[MAP {value % 3: value % 2}]",
        "{m: MAP {value % 3: value % 2}}",
        "[value % 3, nullif(value % 2, 0)]",
        "{a: value % 3, b: nullif(value % 2, 0)}",
        "arrow_cast([value % 3, 1], 'FixedSizeList(2, Int64)')",
    ] {
        let (memory, folder) = (session(), TempDir::new().unwrap());
        let create = format!("CREATE TABLE t AS SELECT value AS id, {key} AS k FROM range(9)");
        run(&memory, &create).await;
        let (frame, uri) = (
            memory.table("t").await.unwrap(),
            folder.path().to_str().unwrap(),
        );
        frame.write_lance(uri, None).await.unwrap();
        let table = LanceTableProvider::open(uri).await.unwrap();
        let sessions = [session_with(table.clone()), session_with(table)];
        sessions[1].install_lance().unwrap();
        for sql in [
            "SELECT a.id, b.id FROM t a JOIN t b ON a.k = b.k ORDER BY 1, 2",
            "SELECT a.id FROM t a JOIN t b ON a.id = b.id AND a.k = b.k ORDER BY 1",
            "SELECT id FROM t WHERE k IN (SELECT k FROM t WHERE id = 4) ORDER BY 1",
        ] {
            let wanted = rows(&memory, sql).await;
            assert!(!wanted.is_empty(), "{key}: {sql}");
            for ctx in &sessions {
                assert_eq!(rows(ctx, sql).await, wanted, "{key}: {sql}");
            }
        }
    }
}
