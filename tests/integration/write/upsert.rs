//! REPLACE INTO, at size and against other writers.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::Int64Array;
use datafusion::catalog::MemTable;
use datafusion::physical_plan::collect;
use futures::future::join_all;

use super::scratch::*;

async fn stored(table: &Scratch) -> BTreeMap<i64, (i64, i64)> {
    let rows = table.rows().await;
    let values = integers(&rows, "p").into_iter().zip(integers(&rows, "v"));
    let by_key = BTreeMap::from_iter(integers(&rows, "id").into_iter().zip(values));
    assert_eq!(by_key.len(), rows.num_rows(), "a key is stored twice");
    by_key
}

#[tokio::test(flavor = "multi_thread")]
async fn the_last_of_three_million_ordered_rows_wins() {
    const ROWS: i64 = 3_000_000;
    let context = session();
    let clauses = "PARTITIONED BY (p) OPTIONS (write_buffer_size '20000000')";
    let table = Scratch::create(
        &context,
        "id BIGINT PRIMARY KEY, p BIGINT, v BIGINT",
        clauses,
    )
    .await;
    count(
        &context,
        "INSERT INTO t SELECT value, 99, -1 FROM range(-5, 1009)",
    )
    .await;
    let sql = format!("REPLACE INTO t SELECT value % 1009, value % 7, value FROM range({ROWS})");
    assert_eq!(count(&context, &sql).await, ROWS as u64);
    let mut expected = BTreeMap::from_iter((-5..0).map(|id| (id, (99, -1))));
    expected.extend((ROWS - 1009..ROWS).map(|v| (v % 1009, (v % 7, v))));
    assert!(stored(&table).await == expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn input_order_is_the_order_by_or_else_partition_then_position() {
    let context = session();
    let table = Scratch::create(
        &context,
        "id BIGINT PRIMARY KEY, p BIGINT, v BIGINT",
        "WITH ORDER (v)",
    )
    .await;
    let part = |b: i64| {
        batch([(
            "v",
            Arc::new(Int64Array::from_iter_values(b * 9000..(b + 1) * 9000)) as _,
        )])
    };
    let partitions = vec![
        vec![part(0), part(1), part(2)],
        vec![part(3), part(4), part(5)],
    ];
    context
        .register_table(
            "source",
            Arc::new(MemTable::try_new(part(0).schema(), partitions).unwrap()),
        )
        .unwrap();
    for (order, winners) in [("", 53_500..54_000), ("ORDER BY -v", 0..500)] {
        count(
            &context,
            &format!("REPLACE INTO t SELECT v % 500, 0, v + 0 FROM source {order}"),
        )
        .await;
        assert_eq!(table.column("v").await, Vec::from_iter(winners));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_upserts_of_one_new_key_leave_one_row() {
    let table = Scratch::create(
        &session(),
        "id BIGINT PRIMARY KEY, p BIGINT, v BIGINT",
        "PARTITIONED BY (p)",
    )
    .await;
    let mut planned = vec![];
    for writer in 0..6 {
        let context = table.session().await;
        let sql = format!("REPLACE INTO t VALUES (100, {writer}, {writer}), ({writer}, 0, 0)");
        let plan = context
            .sql(&sql)
            .await
            .unwrap()
            .create_physical_plan()
            .await
            .unwrap();
        planned.push(collect(plan, context.task_ctx()));
    }
    join_all(planned)
        .await
        .into_iter()
        .for_each(|result| drop(result.unwrap()));
    assert_eq!(
        Vec::from_iter(stored(&table).await.into_keys()),
        [0, 1, 2, 3, 4, 5, 100]
    );
    assert_eq!(table.version().await, 7);
}
