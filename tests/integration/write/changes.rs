//! Random histories of every statement that changes a table, against a model, and racing writers.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, UInt64Type};
use datafusion::common::runtime::SpawnedTask;
use datafusion::physical_plan::collect;
use datafusion_lance::{InsertBuilder, LanceTableProvider};
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::scratch::*;

/// By `id`: the values of `p`, `v` and, if the table has one, the added column.
type Rows = BTreeMap<i64, Vec<Option<i64>>>;

fn rows_of(batches: &[RecordBatch]) -> Rows {
    let mut rows = Rows::new();
    for batch in batches {
        let columns = Vec::from_iter(
            batch
                .columns()
                .iter()
                .map(|c| cast(c, &DataType::Int64).unwrap()),
        );
        let mut columns =
            Vec::from_iter(columns.iter().map(|c| c.as_primitive::<Int64Type>().iter()));
        for _ in 0..batch.num_rows() {
            let row = Vec::from_iter(columns.iter_mut().map(|column| column.next().unwrap()));
            assert!(
                rows.insert(row[0].unwrap(), row[1..].to_vec()).is_none(),
                "{row:?} is there twice"
            );
        }
    }
    rows
}

#[derive(Clone, Default)]
struct Model {
    rows: Rows,
    /// The name of the added column.
    extra: Option<&'static str>,
    p_is_narrow: bool,
}

impl Model {
    fn row(&self, p: i64, v: Option<i64>) -> Vec<Option<i64>> {
        [Some(p), v]
            .into_iter()
            .chain(self.extra.map(|_| None))
            .collect()
    }

    /// Changes the model at random. Returns the statement that does the same, and its count.
    fn step(
        &mut self,
        random: &mut StdRng,
        next_id: &mut i64,
        past: &BTreeMap<u64, Self>,
    ) -> (String, Option<usize>) {
        let (limit, before) = (random.random_range(0..10), self.rows.len());
        match random.random_range(0..19) {
            0..3 | 17 | 18 => {
                let ids = *next_id..*next_id + random.random_range(1..9);
                *next_id = ids.end;
                for id in ids.clone() {
                    self.rows
                        .insert(id, self.row(id % 3, Some(id % 10).filter(|v| *v != 4)));
                }
                let source = format!(
                    "SELECT value, value % 3, nullif(value % 10, 4) FROM range({}, {})",
                    ids.start, ids.end
                );
                (
                    format!("INSERT INTO t (id, p, v) {source}"),
                    Some(ids.count()),
                )
            }
            3 => {
                self.rows
                    .retain(|id, row| !(row[1].is_some_and(|v| v > limit) && id % 2 == 0));
                (
                    format!("DELETE FROM t WHERE v > {limit} AND id % 2 = 0"),
                    Some(before - self.rows.len()),
                )
            }
            4 | 5 => {
                let selected = self
                    .rows
                    .values_mut()
                    .filter(|row| row[1].is_none_or(|v| v < limit));
                let count = selected.map(|row| {
                    (row[0], row[1]) = (row[0].map(|p| (p + 1) % 3), Some(row[1].unwrap_or(0) + 3))
                });
                let set = "p = (p + 1) % 3, v = coalesce(v, 0) + 3";
                (
                    format!("UPDATE t SET {set} WHERE v < {limit} OR v IS NULL"),
                    Some(count.count()),
                )
            }
            6 | 7 => {
                let ids = *next_id - 6..*next_id + 3;
                let (first, end, mut count) = (ids.start, ids.end, ids.clone().count());
                *next_id = end;
                self.rows
                    .retain(|id, row| ids.contains(id) || row[1] != Some(limit));
                count += before - self.rows.len();
                for id in ids {
                    match self.rows.get_mut(&id) {
                        Some(_) if id % 3 == 0 => drop(self.rows.remove(&id)),
                        Some(row) => row[1] = Some(limit),
                        None => drop(self.rows.insert(id, self.row(1, Some(5)))),
                    }
                }
                let merge = format!(
                    "MERGE INTO t USING range({first}, {end}) AS s ON t.id = s.value \
                     WHEN MATCHED AND id % 3 = 0 THEN DELETE WHEN MATCHED THEN UPDATE SET v = {limit} \
                     WHEN NOT MATCHED THEN INSERT (id, p, v) VALUES (value, 1, 5) \
                     WHEN NOT MATCHED BY SOURCE AND v = {limit} THEN DELETE"
                );
                (merge, Some(count))
            }
            8 | 12 => match (self.extra, limit) {
                (None, _) => {
                    self.extra = Some("extra");
                    self.rows.values_mut().for_each(|row| row.push(None));
                    ("ALTER TABLE t ADD COLUMN extra INT".to_owned(), None)
                }
                (Some(name), ..4) => {
                    self.rows
                        .iter_mut()
                        .for_each(|(id, row)| row[2] = Some(*id));
                    (format!("UPDATE t SET {name} = id"), Some(before))
                }
                (Some("extra"), ..7) => {
                    self.extra = Some("more");
                    ("ALTER TABLE t RENAME COLUMN extra TO more".to_owned(), None)
                }
                (Some(name), _) => {
                    self.extra = None;
                    self.rows.values_mut().for_each(|row| row.truncate(2));
                    (format!("ALTER TABLE t DROP COLUMN {name}"), None)
                }
            },
            13 => {
                self.p_is_narrow ^= true;
                let to = if self.p_is_narrow { "INT" } else { "BIGINT" };
                (format!("ALTER TABLE t ALTER COLUMN p TYPE {to}"), None)
            }
            14 => {
                let (first, end) = (*next_id - 4, *next_id + 1);
                *next_id = end;
                for id in first..end {
                    self.rows.insert(id, self.row(2, Some(limit)));
                }
                let source = format!("SELECT value, 2, {limit} AS v FROM range({first}, {end})");
                (format!("REPLACE INTO t (id, p, v) {source}"), Some(5))
            }
            15 if limit < 2 => {
                self.rows.clear();
                ("TRUNCATE t".to_owned(), Some(before))
            }
            15 => {
                self.rows.retain(|id, _| id % 10 != limit);
                let source = format!("SELECT * FROM t WHERE id % 10 <> {limit}");
                // With no rows it still makes a version.
                let count = Some(self.rows.len()).filter(|count| *count > 0);
                (format!("INSERT OVERWRITE t {source}"), count)
            }
            9 => {
                let (version, old) = past.iter().nth(random.random_range(0..past.len())).unwrap();
                *self = old.clone();
                (format!("RESTORE TABLE t TO VERSION AS OF {version}"), None)
            }
            _ => (
                "OPTIMIZE t WITH (target_rows_per_fragment = 12)".to_owned(),
                None,
            ),
        }
    }
}

async fn row_ids(table: &Scratch) -> BTreeMap<i64, u64> {
    let rows = read(table.dataset().await.scan().with_row_id()).await;
    let row_ids = rows["_rowid"]
        .as_primitive::<UInt64Type>()
        .values()
        .to_vec();
    integers(&rows, "id").into_iter().zip(row_ids).collect()
}

async fn check_history(seed: u64, clauses: &str, indexed: bool) {
    let (table, mut random) = (Scratch::new(), StdRng::seed_from_u64(seed));
    let context = catalog(&table).await;
    sql(
        &context,
        &format!("CREATE TABLE t (id BIGINT PRIMARY KEY, p BIGINT, v BIGINT) {clauses}"),
    )
    .await
    .unwrap();
    let (mut model, mut next_id, mut log) = (Model::default(), 10, vec![]);
    let mut past = BTreeMap::from([(1, model.clone())]);
    for step in 0..30 {
        let (ids_before, version_before) = (row_ids(&table).await, table.version().await);
        let (statement, count) = match step % 10 {
            3 if indexed => (format!("CREATE INDEX on_v_{step} ON t (v)"), None),
            4 if indexed => (format!("CREATE INDEX on_id_{step} ON t (id)"), None),
            _ => model.step(&mut random, &mut next_id, &past),
        };
        log.push(statement.clone());
        let result = sql(&context, &statement)
            .await
            .unwrap_or_else(|error| panic!("{error}: {log:#?}"));
        let version = table.version().await;
        if let Some(count) = count {
            assert_eq!(
                result[0]["count"].as_primitive::<UInt64Type>().value(0),
                count as u64,
                "{log:#?}"
            );
            assert_eq!(version, version_before + u64::from(count > 0), "{log:#?}");
        }
        past.extend((version_before + 1..=version).map(|version| (version, model.clone())));
        let renumbers =
            ["RESTORE", "REPLACE", "INSERT OVERWRITE"].map(|s| statement.starts_with(s));
        if clauses.contains("stable_row_ids") && !renumbers.contains(&true) {
            let kept = |(id, row_id): (i64, u64)| {
                ids_before.get(&id).is_none_or(|before| *before == row_id)
            };
            assert!(row_ids(&table).await.into_iter().all(kept), "{log:#?}");
        }
    }
    let provider = LanceTableProvider::open(&table.uri).await.unwrap();
    let lacking_statistics = provider.analyze().await.unwrap();
    assert_eq!(lacking_statistics, 0, "{log:#?}");
    let versions = Vec::from_iter(past.keys().copied());
    super::history::check_changes(&table, &versions, &mut random, &log).await;
    for (version, model) in past {
        let dataset = table
            .dataset()
            .await
            .checkout_version(version)
            .await
            .unwrap();
        dataset.validate().await.unwrap();
        assert_eq!(
            rows_of(&[read(&dataset.scan()).await]),
            model.rows,
            "version {version} of {log:#?}"
        );
        // Lance answers these from its indexes, and we from statistics too.
        let mut expected = model.rows;
        expected.retain(|id, row| *id >= 15 && row[1].is_some_and(|v| v >= 5));
        let filter = "id >= 15 AND v >= 5";
        assert_eq!(
            rows_of(&[read(dataset.scan().filter(filter).unwrap()).await]),
            expected,
            "version {version} of {log:#?}"
        );
        let ours = sql(
            &context,
            &format!("SELECT * FROM t VERSION AS OF {version} WHERE {filter}"),
        )
        .await;
        assert_eq!(
            rows_of(&ours.unwrap()),
            expected,
            "version {version} of {log:#?}"
        );
    }
    if clauses.contains("PARTITIONED") {
        for fragment in table.fragments().await {
            let parts = BTreeSet::from_iter(rows_of(&[fragment]).into_values().map(|row| row[0]));
            assert_eq!(parts.len(), 1, "{log:#?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn random_histories_of_a_plain_table() {
    check_history(1, "", false).await;
    check_history(2, "OPTIONS (max_rows_per_file '5')", true).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn random_histories_with_stable_row_ids() {
    check_history(3, "OPTIONS (enable_stable_row_ids 'true')", true).await;
    check_history(
        4,
        "PARTITIONED BY (p) OPTIONS (enable_stable_row_ids 'true', order_by 'id DESC')",
        true,
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn random_histories_of_a_partitioned_table() {
    check_history(
        5,
        "PARTITIONED BY (p, bucket(2, id)) OPTIONS (order_by 'v')",
        false,
    )
    .await;
}

#[tokio::test]
async fn an_update_that_is_overtaken_runs_again_or_is_a_conflict() {
    let table = Scratch::with_ids([1]).await;
    let (context, other) = (catalog(&table).await, catalog(&table).await);
    run(&context, "PREPARE add(BIGINT) AS UPDATE t SET id = id + $1")
        .await
        .unwrap();
    for (statement, expected) in [
        ("UPDATE t SET id = id + 1", 51),
        ("EXECUTE add(1)", 51),
        // A table function is not known to give the same rows twice.
        (
            "UPDATE t SET id = id + 1 WHERE id IN (SELECT * FROM range(99))",
            50,
        ),
    ] {
        let plan = context
            .sql(statement)
            .await
            .unwrap()
            .create_physical_plan()
            .await
            .unwrap();
        run(&other, "UPDATE t SET id = 50").await.unwrap();
        let result = collect(plan, context.task_ctx()).await;
        assert_eq!(
            result.as_ref().is_err_and(is_conflict),
            expected == 50,
            "{result:?}"
        );
        assert_eq!(table.column("id").await, [expected]);
    }
}

/// Each writer appends its digit to every row, so a row spells out the order of the commits.
#[tokio::test(flavor = "multi_thread")]
async fn racing_writers_amount_to_some_serial_order() {
    let table = Scratch::with_ids([9, 9]).await;
    let statements = [
        "UPDATE t SET id = id * 10 + 1",
        "MERGE INTO t USING (SELECT 2 AS digit) AS s ON true WHEN MATCHED THEN UPDATE SET id = id * 10 + digit",
        "INSERT OVERWRITE t SELECT id * 10 + 3 FROM t",
        "UPDATE t SET id = id * 10 + 4 WHERE id IN (SELECT id FROM t)",
        "OPTIMIZE t",
    ];
    let mut writers = vec![];
    for statement in statements {
        let context = catalog(&table).await;
        writers.push(SpawnedTask::spawn(async move {
            let mut done = 0;
            for _ in 0..4 {
                match sql(&context, statement).await {
                    Ok(_) => done += 1,
                    Err(error) => assert!(is_conflict(&error), "{error}"),
                }
            }
            done
        }));
    }
    let done = Vec::from_iter(join_all(writers).await.into_iter().map(Result::unwrap));
    let ids = table.column("id").await;
    assert_eq!(ids, [ids[0]; 2]);
    let times = ['1', '2', '3', '4'].map(|digit| ids[0].to_string().matches(digit).count());
    assert_eq!(times, done[..4]);
    assert!(times.iter().sum::<usize>() >= 4);
}

#[tokio::test]
async fn a_change_opens_only_the_fragments_that_can_match() {
    let table = Scratch::new();
    let builder = InsertBuilder::new(&table.uri).with_option("max_rows_per_file", "10");
    let dataset = builder.execute(vec![ids(0..30)]).await.unwrap();
    for fragment in [0, 2] {
        let file = &dataset.fragments()[fragment].files[0].path;
        std::fs::remove_file(format!("{}/data/{file}", table.uri)).unwrap();
    }
    let context = catalog(&table).await;
    for statement in [
        "DELETE FROM t WHERE id = 11",
        "UPDATE t SET id = 100 WHERE id = 12",
        "MERGE INTO t USING (VALUES (13)) AS s (key) ON id = key AND id BETWEEN 10 AND 19 \
         WHEN MATCHED THEN DELETE",
    ] {
        let result = sql(&context, statement).await.expect(statement);
        assert_eq!(result[0]["count"].as_primitive::<UInt64Type>().value(0), 1);
    }
    assert_error(
        sql(&context, "DELETE FROM t WHERE id = 1").await,
        "Not found",
    );
}
