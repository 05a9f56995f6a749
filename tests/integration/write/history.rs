//! `lance_changes` against Lance's own reads of the two versions, and what the statements that only
//! describe a table may read, hold and write.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::RecordBatch;
use arrow::util::display::array_value_to_string;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SQLOptions, SessionContext};
use datafusion_lance::{InsertBuilder, SessionContextExt};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::faulty_store::Faulty;
use super::scratch::*;

/// The values as text, by column. NULLs are left out, so a column that was added changes nothing.
type Row = BTreeMap<String, String>;

fn rows_of(batches: &[RecordBatch]) -> Vec<Row> {
    let mut rows = vec![];
    for batch in batches {
        rows.extend((0..batch.num_rows()).map(|row| {
            let columns = batch.schema_ref().fields().iter().zip(batch.columns());
            let values = columns.map(|(field, column)| {
                // The model has one column that it renames.
                let name = field.name().replace("more", "extra");
                (name, array_value_to_string(column, row).unwrap())
            });
            values.filter(|(_, text)| !text.is_empty()).collect()
        }));
    }
    rows
}

/// Applies the changes between each version and the next, and between random pairs.
pub(super) async fn check_changes(
    table: &Scratch,
    versions: &[u64],
    random: &mut StdRng,
    log: &[String],
) {
    let (context, latest) = (catalog(table).await, table.dataset().await);
    let mut pairs = Vec::from_iter(versions.windows(2).map(|pair| (pair[0], pair[1])));
    let mut any = || *versions.choose(random).unwrap();
    pairs.extend((0..10).map(|_| (any(), any())));
    for (from, to) in pairs {
        let case = format!("from {from} to {to} of {log:#?}");
        let old = latest.checkout_version(from).await.unwrap();
        let new = latest.checkout_version(to).await.unwrap();
        let (before, after) = (read(&old.scan()).await, read(&new.scan()).await);
        let added = |rows: &RecordBatch| rows.schema().fields().get(3).map(|f| f.name().clone());
        let (old_name, new_name) = (added(&before), added(&after));
        let is_renamed = old_name.is_some() && new_name.is_some() && old_name != new_name;

        let query = format!("SELECT * FROM lance_changes('t', {from}, {to})");
        let changes = match sql(&context, &query).await {
            Err(error) if is_renamed && error.to_string().contains("cannot tell") => continue,
            changes => rows_of(&changes.unwrap_or_else(|error| panic!("{error}, {case}"))),
        };
        let (mut rows, mut expected) = (rows_of(&[before]), rows_of(&[after]));
        // The column is gone, or another has taken its place.
        let id = |dataset: &lance::Dataset| dataset.schema().fields.get(3).map(|field| field.id);
        if new_name.is_none() || (is_renamed && id(&old) != id(&new)) {
            rows.iter_mut().for_each(|row| drop(row.remove("extra")));
        }

        let mut kinds = BTreeMap::<String, Vec<Row>>::new();
        for mut row in changes {
            let kind = row.remove("_change_type").unwrap();
            kinds.entry(kind).or_default().push(row);
        }
        let mut kind = |name: &str| kinds.remove(name).unwrap_or_default();
        let (deletes, inserts) = (kind("delete"), kind("insert"));
        let (preimages, postimages) = (kind("update_preimage"), kind("update_postimage"));
        assert!(kinds.is_empty(), "{case}");
        let ids = |rows: &[Row]| BTreeSet::from_iter(rows.iter().map(|row| row["id"].clone()));
        assert_eq!(ids(&preimages), ids(&postimages), "{case}");
        assert!(
            new.manifest.uses_stable_row_ids() || preimages.is_empty(),
            "{case}"
        );
        let added = [inserts, postimages].concat();
        for removed in [deletes, preimages].concat() {
            assert!(!added.contains(&removed), "{removed:?} is unchanged {case}");
            let at = rows.iter().position(|row| *row == removed);
            rows.remove(at.unwrap_or_else(|| panic!("no row is {removed:?} {case}")));
        }
        rows.extend(added);
        rows.sort();
        expected.sort();
        assert_eq!(rows, expected, "{case}");
    }
}

#[tokio::test]
async fn only_the_fragments_that_differ_are_read() {
    let table = Scratch::new();
    let builder = InsertBuilder::new(&table.uri).with_option("max_rows_per_file", "10");
    let dataset = builder.execute(vec![ids(0..30)]).await.unwrap();
    for fragment in [0, 2] {
        let file = &dataset.fragments()[fragment].files[0].path;
        std::fs::remove_file(format!("{}/data/{file}", table.uri)).unwrap();
    }
    let changes = [
        "DELETE FROM t WHERE id = 11",
        "UPDATE t SET id = 100 WHERE id = 12",
        "ALTER TABLE t ADD COLUMN later TEXT",
    ];
    run_all(&catalog(&table).await, &changes).await;
    let context = catalog(&table).await;
    let changed = numbers(&context, "SELECT id FROM lance_changes('t', 1)").await;
    assert_eq!(changed, [11, 12, 100]);
    let all = sql(&context, "SELECT id FROM lance_changes('t', 0)").await;
    assert_error(all, "Not found");
    run_all(&context, &["DESCRIBE HISTORY t", "DESCRIBE DETAIL t"]).await;
}

/// The fingerprints of 600,000 rows take 20 MB, and two thirds of the rows are equal.
#[tokio::test(flavor = "multi_thread")]
async fn a_comparison_spills_under_a_memory_limit() {
    let table = Scratch::new();
    let statements = [
        "CREATE TABLE t AS SELECT greatest(value, 200000) AS id FROM range(200000)",
        "INSERT INTO t SELECT value FROM range(100000)",
        "INSERT INTO t VALUES (200000), (-1)",
        "DELETE FROM t WHERE id = 7",
        "OPTIMIZE t",
    ];
    run_all(&catalog(&table).await, &statements).await;
    let limited = |can_spill: bool| {
        use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
        let mut runtime = RuntimeEnvBuilder::new().with_memory_limit(16 << 20, 1.0);
        if !can_spill {
            let disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
            runtime = runtime.with_disk_manager_builder(disk);
        }
        let context = session_on(runtime.build_arc().unwrap());
        context.install_lance().unwrap();
        context
    };
    let query = format!("SELECT id FROM lance_changes('{}', 2)", table.uri);
    assert_eq!(numbers(&limited(true), &query).await, [-1, 7, 200_000]);
    assert_error(sql(&limited(false), &query).await, "Resources exhausted");
}

#[tokio::test]
async fn a_read_only_connection_describes_and_does_not_change() {
    let table = Scratch::with_ids([1]).await;
    let context = catalog(&table).await;
    async fn run_with(context: &SessionContext, sql: &str, ddl: bool) -> Result<(), String> {
        let options = SQLOptions::new().with_allow_ddl(ddl).with_allow_dml(false);
        let frame = context.lance_sql_with_options(sql, options).await;
        let rows = frame.map_err(|error| error.to_string())?.collect().await;
        rows.map(drop).map_err(|error| error.to_string())
    }
    for statement in [
        "DESCRIBE HISTORY t",
        "DESCRIBE DETAIL t",
        "SHOW CREATE TABLE t",
        "SHOW TBLPROPERTIES t",
        "SHOW COMMENTS ON t",
        "SELECT * FROM lance_changes('t', 0)",
        "VACUUM t DRY RUN",
    ] {
        assert_eq!(run_with(&context, statement, false).await, Ok(()));
    }
    for statement in [
        "COMMENT ON TABLE t IS 'a'",
        "COMMENT ON COLUMN t.id IS 'a'",
        "ALTER TABLE t SET TBLPROPERTIES (a = 1)",
        "ALTER TABLE t UNSET TBLPROPERTIES (a)",
        "ALTER TABLE t ADD PRIMARY KEY (id)",
    ] {
        let refused = run_with(&context, statement, false).await.unwrap_err();
        assert!(refused.contains("DDL not supported"), "{refused}");
        assert_eq!(run_with(&context, statement, true).await, Ok(()));
    }
    let cleanup = "ALTER TABLE t SET TBLPROPERTIES (auto_cleanup_interval = 1)";
    let refused = run_with(&context, cleanup, true).await.unwrap_err();
    assert!(refused.contains("DML not supported"), "{refused}");
    assert_eq!(table.version().await, 6);
}

#[tokio::test]
async fn a_dry_run_says_what_vacuum_then_removes() {
    let (table, base) = (Scratch::new(), tempfile::tempdir().unwrap());
    let context = catalog(&table).await;
    let create = format!(
        "CREATE TABLE t WITH (initial_bases = 'b={}', target_bases = '0, 1', max_rows_per_file = 2) \
         AS SELECT value AS id FROM range(8)",
        base.path().display()
    );
    let statements = [
        create.as_str(),
        "INSERT OVERWRITE t SELECT value FROM range(6)",
        "ALTER TABLE t CREATE TAG kept",
        "DELETE FROM t WHERE id = 1",
        "INSERT OVERWRITE t SELECT value FROM range(4)",
        "INSERT OVERWRITE t VALUES (1)",
    ];
    run_all(&context, &statements).await;
    let files = || (table.files(), files_under(base.path()));
    let (vacuum, before) = ("VACUUM t WITH (retain_n_versions = 1)", files());
    let foreseen = sql(&context, &format!("{vacuum} DRY RUN")).await.unwrap();
    assert_eq!(files(), before);
    assert_eq!(sql(&context, vacuum).await.unwrap(), foreseen);
    assert_eq!(rows_of(&foreseen)[0]["data_files_removed"], "6");
    assert_eq!(files().1.len() + 3, before.1.len());
}

#[tokio::test]
async fn a_dry_run_sends_no_write_to_an_object_store() {
    let store = Faulty::default();
    let context = store.database().await;
    let statements = ["CREATE TABLE t AS SELECT 1 AS id", "TRUNCATE t"];
    run_all(&context, &statements).await;
    store.fail(0..0, false);
    let found = sql(&context, "VACUUM t WITH (retain_n_versions = 1) DRY RUN").await;
    assert_eq!(rows_of(&found.unwrap())[0]["versions_removed"], "1");
    let requests = store.requests();
    let writes = |request: &String| request.starts_with("put") || request.starts_with("delete");
    assert!(!requests.iter().any(writes), "{requests:#?}");
}
