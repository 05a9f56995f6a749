//! `TABLESAMPLE` is uniform over the live rows, and nothing else in a query changes which it takes.

use super::Database;

/// 1,000 rows in 5 fragments, of which `id % 3 = 0` and all of the second fragment are deleted.
async fn database() -> Database {
    let db = Database::new().await;
    for sql in [
        "CREATE TABLE t WITH (max_rows_per_file = 200) AS SELECT value AS id, value % 7 AS k FROM range(1000) ORDER BY id",
        "CREATE INDEX ON t (k)",
        "DELETE FROM t WHERE id % 3 = 0 OR id BETWEEN 200 AND 399",
    ] {
        db.rows(sql).await;
    }
    db
}

async fn ids(db: &Database, sql: &str) -> Vec<u64> {
    let rows = db.rows(sql).await;
    rows.iter().map(|id| id.parse().unwrap()).collect()
}

#[tokio::test]
async fn filters_limits_and_aggregates_apply_to_the_same_sample() {
    let db = database().await;
    let live = ids(&db, "SELECT id FROM t").await;
    for version in ["", "VERSION AS OF 1"] {
        let rows = if version.is_empty() { live.len() } else { 1000 };
        for (seed, count) in [1, 2, 50, 400, 532, 2000].into_iter().enumerate() {
            let from = format!("FROM t {version} TABLESAMPLE ({count} ROWS) REPEATABLE ({seed})");
            let sample = ids(&db, &format!("SELECT id {from} ORDER BY id")).await;
            assert_eq!(sample.len(), rows.min(count), "{from}");
            assert!(sample.is_sorted_by(|a, b| a < b), "{from}");
            assert!(!version.is_empty() || sample.iter().all(|id| live.contains(id)));

            type Keeps = fn(&u64) -> bool;
            let filters: [(&str, Keeps); 3] = [
                ("id >= 600", |id| *id >= 600),
                ("id < 450 AND id % 2 = 0", |id| *id < 450 && id % 2 == 0),
                ("k = 3", |id| id % 7 == 3),
            ];
            for (filter, keep) in filters {
                let expected: Vec<_> = sample.iter().copied().filter(keep).collect();
                let found = ids(&db, &format!("SELECT id {from} WHERE {filter} ORDER BY id")).await;
                assert_eq!(found, expected, "{from} WHERE {filter}");
                let counted = ids(&db, &format!("SELECT count(*) {from} WHERE {filter}")).await;
                assert_eq!(counted, [expected.len() as u64], "{from} WHERE {filter}");
            }
            let (first, last) = (sample[0], sample[sample.len() - 1]);
            assert_eq!(
                db.rows(&format!(
                    "SELECT count(*), count(k), min(id), max(id) {from}"
                ))
                .await,
                [format!("{0} {0} {first} {last}", sample.len())]
            );
            let limited = ids(&db, &format!("SELECT id {from} LIMIT 5")).await;
            assert_eq!(limited.len(), sample.len().min(5), "{from}");
            assert!(limited.iter().all(|id| sample.contains(id)), "{from}");
            let top = ids(&db, &format!("SELECT id {from} ORDER BY id DESC LIMIT 1")).await;
            assert_eq!(top, [last], "{from}");
        }
    }
}

#[tokio::test]
async fn every_live_row_is_equally_likely() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t WITH (max_rows_per_file = 5) AS SELECT value AS id FROM range(12) ORDER BY id").await;
    db.rows("DELETE FROM t WHERE id IN (0, 1, 7, 11)").await;
    let mut times = [0; 12];
    for seed in 0..400 {
        // 2.4 of the 8 rows.
        let sql = format!("SELECT id FROM t TABLESAMPLE (30 PERCENT) REPEATABLE ({seed})");
        for id in ids(&db, &sql).await {
            times[id as usize] += 1;
        }
    }
    for (id, count) in times.into_iter().enumerate() {
        // 120 are expected, with a standard deviation of 9.
        let likely = if [0, 1, 7, 11].contains(&id) {
            0..=0
        } else {
            85..=155
        };
        assert!(likely.contains(&count), "{times:?}");
    }
    assert!(
        (920..=1000).contains(&times.iter().sum::<i32>()),
        "{times:?}"
    );
}

#[tokio::test]
async fn without_a_seed_each_query_takes_another_sample() {
    let db = database().await;
    let query = "SELECT id FROM t TABLESAMPLE (50 ROWS) ORDER BY id";
    db.rows(&format!("CREATE VIEW v AS {query}")).await;
    db.rows(&format!("PREPARE p AS {query}")).await;
    for sql in [query, "SELECT id FROM v ORDER BY id", "EXECUTE p"] {
        assert_ne!(ids(&db, sql).await, ids(&db, sql).await, "{sql}");
    }
}
