//! An unfiltered LIMIT or OFFSET without ORDER BY returns rows in storage order.

use arrow::array::StructArray;

use super::*;

const ROWS: i64 = 6 * ZONE;

/// `id` is the row's position, in no order that statistics could report. `ties` ascends.
async fn stored() -> Stored {
    let ids = || longs((0..ROWS).map(scrambled));
    let rows = batch([
        ("id", ids()),
        ("ties", longs((0..ROWS).map(|row| row / (5 * ZONE)))),
        ("s", Arc::new(StructArray::from(batch([("x", ids())])))),
    ]);
    Stored::in_fragments(rows, ZONE + 100).await
}

fn scrambled(row: i64) -> i64 {
    row * 7919 % ROWS
}

/// Each select list ends in the column `id`, under whatever name.
async fn check(ctx: &SessionContext, lists: &[&str], ids: &[i64], limits: &[Option<usize>]) {
    for (list, limit) in lists
        .iter()
        .flat_map(|list| limits.iter().map(move |it| (list, it)))
    {
        for offset in [0, 7, 20_000, ids.len() - 3, ids.len()] {
            let sql = match (limit, offset) {
                (Some(limit), _) => format!("SELECT {list} FROM t LIMIT {limit} OFFSET {offset}"),
                (None, 0) => continue,
                (None, _) => format!("SELECT {list} FROM t OFFSET {offset}"),
            };
            let found = run(ctx, &sql).await;
            let last_cell = |row: &String| row.rsplit(' ').next().unwrap().parse::<i64>().unwrap();
            let expected = ids[offset..].iter().take(limit.unwrap_or(usize::MAX));
            assert!(
                found.rows.iter().map(last_cell).eq(expected.copied()),
                "{sql}\n{}",
                found.explained()
            );
        }
    }
}

const COLUMNS: [&str; 3] = ["id", "ties, id", "ties AS a, s, id AS b"];
const COMPUTED: [&str; 3] = ["s['x']", "abs(id)", "ties + 1, id * 2 - id"];

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_keeps_it_on_a_plain_session() {
    let (stored, ids) = (stored().await, Vec::from_iter((0..ROWS).map(scrambled)));
    let ctx = stored.plain().await;
    check(
        &ctx,
        &COLUMNS,
        &ids,
        &[Some(9), Some(i64::MAX as usize / 2)],
    )
    .await;
    check(&ctx, &COMPUTED, &ids, &[Some(9)]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_the_plugin_so_do_computed_columns_and_an_offset_alone() {
    let (mut stored, mut ids) = (stored().await, Vec::from_iter((0..ROWS).map(scrambled)));
    stored.dataset.delete("id % 10 = 3").await.unwrap();
    ids.retain(|id| id % 10 != 3);
    let stored = stored.analyzed().await;
    let (ctx, lists) = (stored.installed().await, [COLUMNS, COMPUTED].concat());
    check(&ctx, &lists, &ids, &[None, Some(30_000)]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn limits_and_offsets_keep_storage_order() {
    let stored = Stored::in_fragments(counting(6 * ZONE), ZONE).await;
    let last = ["49149", "49150", "49151"];
    assert_eq!(
        rows(
            &stored.plain().await,
            "SELECT k FROM t LIMIT 9 OFFSET 49149"
        )
        .await,
        last
    );
    assert_eq!(
        rows(
            &stored.plain().await,
            "SELECT k + 0 FROM t LIMIT 9 OFFSET 49149"
        )
        .await,
        last
    );
    let found = run(&stored.installed().await, "SELECT k FROM t OFFSET 49149").await;
    assert_eq!(found.rows, last);
    assert!(found.explained().contains("partitions=1"));
}
