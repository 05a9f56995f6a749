//! Joins are reordered and share their hash tables, and give the rows that they gave before.

use datafusion::datasource::MemTable;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use super::*;

/// The tables `t0`, `t1` and so on, as Lance tables in one session and in memory in the other.
async fn sessions(tables: Vec<RecordBatch>) -> (Vec<Stored>, SessionContext, SessionContext) {
    let (mut kept, lance, memory) = (Vec::new(), session(), session());
    lance.install_lance().unwrap();
    // The reference must not meet DataFusion's faults in dynamic filters.
    let plain = "SET datafusion.optimizer.enable_dynamic_filter_pushdown = false";
    run(&memory, plain).await;
    for (number, rows) in tables.into_iter().enumerate() {
        let name = format!("t{number}");
        let stored = Stored::new(rows.clone()).await.analyzed().await;
        (lance.register_table(&name, Arc::new(stored.provider().await))).unwrap();
        let table = MemTable::try_new(rows.schema(), vec![vec![rows]]).unwrap();
        memory.register_table(&name, Arc::new(table)).unwrap();
        kept.push(stored);
    }
    (kept, lance, memory)
}

/// The rows that all joins of `plan` gave.
fn joined_rows(plan: &Arc<dyn ExecutionPlan>) -> usize {
    let own = plan.metrics().filter(|_| plan.name() == "HashJoinExec");
    let below: usize = plan.children().into_iter().map(joined_rows).sum();
    below + own.map_or(0, |metrics| metrics.output_rows().unwrap())
}

async fn reorder_joins(ctx: &SessionContext, is_on: bool) {
    let setting = format!("SET datafusion.optimizer.join_reordering = {is_on}");
    run(ctx, &setting).await;
}

#[tokio::test]
async fn tables_that_share_a_small_key_are_not_joined_on_it_alone() {
    let people = |count| {
        batch([
            ("id", longs(0..count)),
            ("city", longs((0..count).map(|id| id % 5))),
        ])
    };
    let deals = batch([
        ("buyer", longs((0..3000).map(|id| id * 7 % 1000))),
        ("seller", longs((0..3000).map(|id| id * 3 % 500))),
    ]);
    let (_kept, lance, memory) = sessions(vec![people(1000), people(500), deals]).await;
    let sql = "SELECT count(*), sum(t0.id - t1.id) FROM t0 JOIN t1 USING (city)
               JOIN t2 ON buyer = t0.id AND seller = t1.id";
    let reordered = run(&lance, sql).await;
    assert_eq!(reordered.rows, rows(&memory, sql).await);
    assert!(joined_rows(&reordered.plan) <= 6000);

    reorder_joins(&lance, false).await;
    assert!(joined_rows(&run(&lance, sql).await.plan) >= 100_000);
}

#[tokio::test]
async fn random_joins_give_the_rows_of_tables_in_memory() {
    let mut random = StdRng::seed_from_u64(0);
    let tables = [4, 9, 30, 60, 120].map(|count| {
        let mut keys = |range: i64| -> ArrayRef {
            let key = |_| (random.random_bool(0.9)).then(|| random.random_range(0..range));
            Arc::new((0..count).map(key).collect::<Int64Array>())
        };
        batch([("id", longs(0..count)), ("a", keys(9)), ("b", keys(30))])
    });
    let (_kept, lance, memory) = sessions(tables.into()).await;
    let columns = ["id", "a", "b"];
    for _ in 0..60 {
        let count = random.random_range(3..=5);
        let mut from = format!("t{} x0", random.random_range(0..5));
        for at in 1..count {
            let on = (0..*[1, 1, 1, 2].choose(&mut random).unwrap()).map(|_| {
                let [own, other] = [(); 2].map(|()| columns.choose(&mut random).unwrap());
                format!("x{at}.{own} = x{}.{other}", random.random_range(0..at))
            });
            let on = Vec::from_iter(on).join(" AND ");
            let kind = if random.random_bool(0.1) { "LEFT" } else { "" };
            from += &format!(" {kind} JOIN t{} x{at} ON {on}", random.random_range(0..5));
        }
        let mut shown = Vec::from_iter((0..count).flat_map(|at| columns.map(|name| (at, name))));
        shown.shuffle(&mut random);
        shown.truncate(random.random_range(0..4));
        let sums = (shown.iter()).map(|(at, name)| format!(", sum(x{at}.{name})"));
        let (filtered, limit) = (random.random_range(0..count), random.random_range(1..30));
        let sql = format!(
            "SELECT count(*){} FROM {from} WHERE x{filtered}.b < {limit}",
            String::from_iter(sums)
        );
        assert_eq!(rows(&lance, &sql).await, rows(&memory, &sql).await, "{sql}");
    }
}

#[tokio::test]
async fn a_much_smaller_side_is_built_once_unless_a_threshold_is_set() {
    let (_kept, lance, memory) = sessions(vec![counting(140_000), counting(300_000)]).await;
    let sql = "SELECT count(*), sum(t0.v) FROM t0 LEFT JOIN t1 ON t0.k = t1.v";
    let shared = run(&lance, sql).await;
    assert!(shared.explained().contains("mode=CollectLeft"));
    assert_eq!(shared.rows, rows(&memory, sql).await);

    let never = "SET datafusion.optimizer.hash_join_single_partition_threshold = 0";
    run(&lance, never).await;
    assert!(
        run(&lance, sql)
            .await
            .explained()
            .contains("mode=Partitioned")
    );
}

#[tokio::test]
async fn a_join_ends_though_the_one_above_skips_a_partition_of_it() {
    let one_key = batch([("k", longs(std::iter::repeat_n(1, 150_000)))]);
    let (_kept, lance, _) = sessions(vec![one_key, counting(100), counting(20_000)]).await;
    reorder_joins(&lance, false).await;
    let sql = "SELECT count(*) FROM t0 JOIN (
                   SELECT g.v FROM t1 JOIN (SELECT DISTINCT v FROM t2) g ON t1.k = g.v
               ) x ON t0.k = x.v";
    let ended = tokio::time::timeout(std::time::Duration::from_secs(60), run(&lance, sql));
    let ended = ended.await.expect("the query hangs");
    assert_eq!(ended.rows, ["150000"]);
    let plan = ended.explained();
    let (_, below) = plan.split_once("mode=Partitioned").unwrap();
    assert!(below.contains("mode=CollectLeft"), "{plan}");
}

/// A table of 40,000 rows whose keys repeat, and a small one with a few of them. Both have NULLs.
async fn keyed_sessions() -> (Vec<Stored>, SessionContext, SessionContext) {
    let table = |rows: i64, step: i64| {
        let keys = (0..rows).map(|id| (id % 17 > 0).then_some(id * step % 5000));
        batch([
            ("id", longs(0..rows)),
            ("k", Arc::new(Int64Array::from_iter(keys))),
            ("v", longs((0..rows).map(|id| id % 7))),
        ])
    };
    sessions(vec![table(40_000, 1), table(50, 97)]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn one_key_of_a_join_filters_a_scan_below_an_aggregate() {
    let (_kept, lance, memory) = keyed_sessions().await;
    let sql = "SELECT t1.id FROM t1 JOIN (SELECT k, min(v) AS least FROM t0 GROUP BY k) g
               ON t1.k = g.k AND t1.v = g.least ORDER BY 1";
    let found = run(&lance, sql).await;
    assert_eq!(found.rows, rows(&memory, sql).await);
    assert!(!found.rows.is_empty() && found.explained().contains("join_keys=[k]"));
    assert!(found.metric("rows_removed_by_dynamic_filters") > 39_000);

    // A part of a group could have a sum of zero.
    let sql = sql.replace("min(v)", "100 / sum(v)");
    let found = run(&lance, &sql).await;
    assert_eq!(found.rows, rows(&memory, &sql).await);
    assert!(!found.explained().contains("join_keys="));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_keys_of_a_join_drop_no_row_that_is_needed() {
    let (_kept, lance, memory) = keyed_sessions().await;
    let mut sources = Vec::from(
        [
            "SELECT k, v FROM t0",
            "SELECT v AS k, k AS v FROM t0",
            "SELECT k, count(*) AS v FROM t0 GROUP BY k",
            "SELECT count(*) AS k, k AS v FROM t0 GROUP BY k",
            "SELECT k, count(*) AS v FROM t0 GROUP BY GROUPING SETS ((k), ())",
            "SELECT k, v FROM t0 ORDER BY id LIMIT 1000",
            "SELECT k, v FROM t0 UNION ALL SELECT v, k FROM t0",
            "SELECT k, count(*) OVER (PARTITION BY v) AS v FROM t0",
            "SELECT k, v FROM t0 WHERE k NOT IN (SELECT id FROM t1)",
            "SELECT k, v FROM t0 WHERE k NOT IN (SELECT k FROM t0 WHERE id < 18)",
            "SELECT k, v FROM t0 a WHERE EXISTS (SELECT 1 FROM t0 b WHERE b.id = a.k AND b.v = 1)",
            "SELECT k, v FROM t0 a WHERE NOT EXISTS (SELECT 1 FROM t0 b WHERE b.id = a.k AND b.v = 1)",
        ]
        .map(str::to_owned),
    );
    for kind in ["INNER", "LEFT", "RIGHT", "FULL"] {
        let from = format!("FROM t0 a {kind} JOIN t0 b ON a.k = b.id AND a.v = 1 AND b.v < 5");
        sources.extend(["a.k, b.v", "b.id AS k, a.v"].map(|list| format!("SELECT {list} {from}")));
    }
    let mut filtered = 0;
    for source in sources {
        for (kind, on) in [
            ("INNER", "t1.k = s.k"),
            ("INNER", "t1.k IS NOT DISTINCT FROM s.k"),
            ("LEFT", "t1.k = s.k AND t1.v = s.v"),
            ("RIGHT", "t1.k = s.k"),
        ] {
            let sql = format!(
                "SELECT count(*), sum(t1.id), sum(s.k), sum(s.v) FROM t1 {kind} JOIN ({source}) s ON {on}"
            );
            let found = run(&lance, &sql).await;
            assert_eq!(found.rows, rows(&memory, &sql).await, "{sql}");
            filtered += usize::from(found.explained().contains("join_keys="));
        }
    }
    assert!(filtered > 20, "{filtered}");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_step_of_a_recursive_query_joins_on_its_own_keys() {
    let (_kept, lance, _) = keyed_sessions().await;
    run(&lance, "SET datafusion.optimizer.join_reordering = false").await;
    let sql = "WITH RECURSIVE path AS (
                   SELECT CAST(1 AS BIGINT) AS id
                   UNION ALL SELECT t0.id * 2 FROM path JOIN t0 ON path.id = t0.id
               ) SELECT count(*), max(id) FROM path";
    assert_eq!(rows(&lance, sql).await, ["17 65536"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn groups_of_a_sorted_key_stream_through_the_partial_aggregate_alone() {
    let lines = batch([
        ("k", longs((0..40_000).map(|row| row / 7))),
        ("v", longs((0..40_000).map(|row| row % 11))),
    ]);
    let (_kept, lance, memory) = sessions(vec![lines]).await;
    for (key, streaming) in [("k", 1), ("v", 0)] {
        let sql = format!("SELECT {key}, sum(k * v), count(*) FROM t0 GROUP BY 1 ORDER BY 1");
        let found = run(&lance, &sql).await;
        assert_eq!(found.rows, rows(&memory, &sql).await);
        let plan = found.explained();
        assert_eq!(
            plan.matches("ordering_mode=Sorted").count(),
            streaming,
            "{plan}"
        );
    }
}
