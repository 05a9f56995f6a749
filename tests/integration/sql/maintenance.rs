//! `ALTER TABLE`, `ANALYZE`, `VACUUM` and time travel, seen from the files and from Lance.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, RecordBatchIterator};
use datafusion_lance::Error;
use lance::Dataset;
use lance::dataset::WriteParams;
use lance_file::version::LanceFileVersion;

use super::{Database, error, try_rows};

fn files(db: &Database, folder: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(format!("{}/{folder}", db.uri("t"))).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// Writes n = 0..6 in three fragments, as Lance itself does.
async fn write_with_lance(db: &Database, params: WriteParams) -> Dataset {
    let numbers = Arc::new(Int64Array::from_iter_values(0..6)) as ArrayRef;
    let batch = RecordBatch::try_from_iter([("n", numbers)]).unwrap();
    let rows = RecordBatchIterator::new([Ok(batch.clone())], batch.schema());
    let params = WriteParams {
        max_rows_per_file: 2,
        max_rows_per_group: 2,
        ..params
    };
    Dataset::write(rows, &db.uri("t"), Some(params))
        .await
        .unwrap()
}

#[tokio::test]
async fn analyze_adds_statistics_once() {
    let db = Database::new().await;
    write_with_lance(&db, WriteParams::default()).await;
    let kept = "SELECT fragment_id FROM lance_fragments('t', filter => 'n = 3')";
    assert_eq!(db.rows(kept).await, ["0", "1", "2"]);
    assert_eq!(db.rows("ANALYZE TABLE t").await, ["3"]);
    assert_eq!(db.rows(kept).await, ["1"]);
    assert_eq!(db.rows("ANALYZE TABLE t").await, ["0"]);
}

#[tokio::test]
async fn columns_change_in_every_file_version_around_deleted_rows() {
    use LanceFileVersion::{Legacy, V2_0, V2_1, V2_2};
    for (version, enable_stable_row_ids) in
        [(Legacy, false), (V2_0, false), (V2_1, true), (V2_2, true)]
    {
        let db = Database::new().await;
        let params = WriteParams {
            enable_stable_row_ids,
            ..WriteParams::with_storage_version(version)
        };
        let mut dataset = write_with_lance(&db, params).await;
        dataset.delete("n = 0 OR n = 3").await.unwrap();

        // The deleted 0 is not divided by.
        db.rows(
            "ALTER TABLE t ADD COLUMN share BIGINT NOT NULL DEFAULT 20 / n, ADD COLUMN note TEXT",
        )
        .await;
        db.rows("ALTER TABLE t ALTER COLUMN n TYPE TEXT").await;
        db.rows("ALTER TABLE t RENAME COLUMN n TO label").await;
        let found = db
            .rows("SELECT label, share, note IS NULL FROM t ORDER BY 1")
            .await;
        assert_eq!(
            found,
            ["1 20 true", "2 10 true", "4 5 true", "5 4 true"],
            "{version}"
        );

        dataset.checkout_latest().await.unwrap();
        dataset.validate().await.unwrap();
        assert_eq!(
            dataset
                .count_rows(Some("label = '4' AND share = 5".to_owned()))
                .await
                .unwrap(),
            1
        );
    }
}

#[tokio::test]
async fn a_failed_alter_leaves_no_file() {
    let db = Database::new().await;
    write_with_lance(&db, WriteParams::default()).await;
    let error = error(
        &db.context,
        "ALTER TABLE t ADD COLUMN c BIGINT DEFAULT 1 / (n - 5)",
    )
    .await;
    assert!(
        error.contains("column 'c'") && error.contains("Divide by zero"),
        "{error}"
    );
    assert_eq!(files(&db, "data").len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_insert_that_races_a_retype_is_kept_or_refused() {
    for _ in 0..5 {
        let db = Database::new().await;
        db.rows("CREATE TABLE t AS SELECT 1 AS n").await;
        let (altered, inserted) = tokio::join!(
            try_rows(&db.context, "ALTER TABLE t ALTER COLUMN n TYPE INT"),
            try_rows(&db.context, "INSERT INTO t VALUES (2)"),
        );
        assert!(altered.is_ok() || inserted.is_ok());
        for error in [altered.as_ref().err(), inserted.as_ref().err()]
            .into_iter()
            .flatten()
        {
            let is_conflict = matches!(Error::find(error), Some(Error::Conflict { .. }));
            assert!(
                is_conflict || error.to_string().contains("changed from"),
                "{error}"
            );
        }
        let kind = if altered.is_ok() { "Int32" } else { "Int64" };
        let sum = if inserted.is_ok() { 3 } else { 1 };
        assert_eq!(
            db.rows("SELECT arrow_typeof(min(n)), sum(n) FROM t").await,
            [format!("{kind} {sum}")]
        );
    }
}

#[tokio::test]
async fn vacuum_removes_abandoned_files_but_not_those_of_a_write_in_progress() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t AS SELECT 1 AS n").await;
    let replaced = files(&db, "data").remove(0);
    db.rows("INSERT OVERWRITE t VALUES (2)").await;
    let [staged, abandoned] = ["staged", "abandoned"]
        .map(|name| PathBuf::from(format!("{}/data/{name}.lance", db.uri("t"))));
    File::create(&staged).unwrap();
    File::create(&abandoned)
        .unwrap()
        .set_modified(SystemTime::now() - Duration::from_secs(8 * 86_400))
        .unwrap();
    let statistics = || {
        files(&db, "_stats")
            .iter()
            .map(|pack| pack.metadata().unwrap().len())
            .sum::<u64>()
    };
    let before = statistics();

    db.rows("VACUUM t").await;
    assert_eq!(
        [replaced.exists(), staged.exists(), abandoned.exists()],
        [true, true, false]
    );
    assert_eq!(db.rows("SELECT * FROM t VERSION AS OF 1").await, ["1"]);

    db.rows("VACUUM t WITH (older_than_seconds = 0)").await;
    assert_eq!([replaced.exists(), staged.exists()], [false, true]);
    assert!(statistics() < before);

    db.rows("VACUUM t WITH (delete_unverified = true)").await;
    assert!(!staged.exists());
    assert_eq!(db.rows("SELECT * FROM t").await, ["2"]);
    assert_eq!(db.rows("ANALYZE t").await, ["0"]);
}

#[tokio::test]
async fn a_timestamp_means_the_version_that_was_the_latest_then() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t AS SELECT 1 AS n").await;
    for n in 2..=4 {
        db.rows(&format!("INSERT OVERWRITE t VALUES ({n})")).await;
    }
    let versions = Dataset::open(&db.uri("t"))
        .await
        .unwrap()
        .versions()
        .await
        .unwrap();
    let as_of = |time: String| format!("SELECT n FROM t TIMESTAMP AS OF '{time}'");
    let third = versions[2].timestamp;
    assert_eq!(db.rows(&as_of(third.to_rfc3339())).await, ["3"]);
    assert_eq!(
        db.rows(&as_of((third - Duration::from_nanos(1)).to_rfc3339()))
            .await,
        ["2"]
    );
    assert_eq!(db.rows(&as_of(third.naive_utc().to_string())).await, ["3"]);
    db.rows("SET datafusion.execution.time_zone = '+02:00'")
        .await;
    assert_eq!(
        db.rows(&as_of(
            (third + Duration::from_secs(7_200)).naive_utc().to_string()
        ))
        .await,
        ["3"]
    );

    // Version 3 was the latest until after this time, so it stays.
    db.rows("ALTER TABLE t CREATE TAG first AS OF VERSION 1")
        .await;
    let after_third = third.timestamp_millis() + 1;
    db.rows(&format!(
        "VACUUM t WITH (before_timestamp_millis = {after_third})"
    ))
    .await;
    assert_eq!(
        db.rows("SELECT version FROM lance_versions('t')").await,
        ["1", "3", "4"]
    );
    let error = error(&db.context, &as_of(versions[1].timestamp.to_rfc3339())).await;
    assert!(error.contains("between 1 and 3 were removed"), "{error}");
}

#[tokio::test]
async fn versions_of_early_writers_are_counted() {
    let db = Database::new().await;
    let dataset = write_with_lance(&db, WriteParams::default()).await;
    let mut manifest = dataset.manifest().clone();
    manifest.writer_version = None;
    for fragment in Arc::make_mut(&mut manifest.fragments) {
        fragment.physical_rows = None;
    }
    let store = dataset.object_store(None).await.unwrap();
    let path = &dataset.manifest_location().path;
    lance_table::io::commit::write_manifest_file_to_path(&store, &mut manifest, None, path, None)
        .await
        .unwrap();
    let counted = db.rows("SELECT num_rows FROM lance_versions('t')").await;
    assert_eq!(counted, ["6"]);
}
