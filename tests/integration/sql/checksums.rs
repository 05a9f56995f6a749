//! Damage is found by `CHECK TABLE`, and by queries that verify.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch, RecordBatchIterator};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::prelude::SQLOptions;
use datafusion_lance::{LanceTableProvider, TableVersion};
use lance::Dataset;
use lance::blob::{BlobArrayBuilder, blob_field};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

const VERIFY: &str = "SET lance.verify_checksums = true";
const MISMATCH: &str = "do not match their checksum";
/// Columns for the page reader, and a list for Lance's reader.
const ROWS: &str = "SELECT value AS id, sin(value) AS x, 'word' || (value % 5) AS word, \
                    'text ' || (value * 7919) AS text, [value, value % 3] AS list FROM range";

/// The files under `folder`, sorted.
fn files_under(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder).into_iter().flatten() {
        match entry.unwrap().path() {
            path if path.is_dir() => files.extend(files_under(&path)),
            path => files.push(path),
        }
    }
    files.sort();
    files
}

fn name_of(file: &Path) -> &str {
    file.file_name().unwrap().to_str().unwrap()
}

fn flip_bit(file: &Path, bit: usize) {
    let mut bytes = std::fs::read(file).unwrap();
    bytes[bit / 8] ^= 1 << (bit % 8);
    std::fs::write(file, bytes).unwrap();
}

/// Flips the lowest bit of the first `text` in the file, and returns its position.
fn flip_text(file: &Path, text: &str) -> usize {
    let bytes = std::fs::read(file).unwrap();
    let mut windows = bytes.windows(text.len());
    let bit = windows.position(|it| it == text.as_bytes()).unwrap() * 8;
    flip_bit(file, bit);
    bit
}

impl Database {
    fn files_of_t(&self, folder: &str) -> Vec<PathBuf> {
        files_under(&Path::new(&self.uri("t")).join(folder))
    }

    /// A session with nothing in its caches.
    async fn verifying(&self) -> SessionContext {
        let context = session(self.folder.path().to_str().unwrap()).await;
        rows(&context, VERIFY).await;
        context
    }

    async fn assert_check_names(&self, files: &[&PathBuf]) -> String {
        let message = error(&self.context, "CHECK TABLE t").await;
        let count = format!("{} of ", files.len());
        assert!(message.contains(&count), "{message}");
        for file in files {
            assert!(message.contains(file.to_str().unwrap()), "{message}");
        }
        message
    }

    /// Flips random bits of `files`, one at a time.
    async fn assert_flips_are_found(&self, files: &[PathBuf], flips: usize) {
        let query = "SELECT * FROM t ORDER BY id";
        let collect = async |context: SessionContext| {
            let frame = context.lance_sql(query).await?;
            let batches = frame.collect().await?;
            Result::<_>::Ok(arrow::compute::concat_batches(
                batches[0].schema_ref(),
                &batches,
            )?)
        };
        let expected = collect(self.context.clone()).await.unwrap();
        assert_eq!(collect(self.verifying().await).await.unwrap(), expected);
        let (mut random, mut refused) = (StdRng::seed_from_u64(13), 0);
        for flip in 0..flips {
            let file = &files[flip % files.len()];
            let bits = file.metadata().unwrap().len() as usize * 8;
            // A quarter hit the footer and the metadata before it.
            let reach = if random.random_ratio(1, 4) {
                4000
            } else {
                bits
            };
            let bit = bits - 1 - random.random_range(0..reach.min(bits));
            flip_bit(file, bit);
            assert!(self.assert_check_names(&[file]).await.contains(MISMATCH));
            match collect(self.verifying().await).await {
                Ok(found) => assert_eq!(found, expected, "bit {bit} of {file:?}"),
                Err(error) => {
                    let message = error.to_string();
                    assert!(message.contains(name_of(file)), "bit {bit}: {message}");
                    refused += 1;
                }
            }
            flip_bit(file, bit);
        }
        assert!(refused > flips / 2, "{refused}");
        self.rows("CHECK TABLE t").await;
    }
}

#[tokio::test]
async fn two_hundred_flipped_bits_are_all_found() {
    let db = Database::new().await;
    db.rows(&format!("CREATE TABLE t AS {ROWS}(2000)")).await;
    db.rows(&format!("INSERT INTO t {ROWS}(2000, 2100)")).await;
    db.assert_flips_are_found(&db.files_of_t("data"), 200).await;
}

#[tokio::test]
async fn files_of_lances_writer_have_checksums() {
    for version in ["legacy", "2.0", "2.1"] {
        let db = Database::new().await;
        let options = format!("WITH (data_storage_version = '{version}')");
        db.rows(&format!("CREATE TABLE t {options} AS {ROWS}(2000)"))
            .await;
        db.assert_flips_are_found(&db.files_of_t("data"), 12).await;
    }
}

#[tokio::test]
async fn files_of_optimize_and_alter_table_have_checksums() {
    let db = Database::new().await;
    db.rows(&format!("CREATE TABLE t AS {ROWS}(500)")).await;
    db.rows(&format!("INSERT INTO t {ROWS}(500, 600)")).await;
    db.rows("OPTIMIZE t").await;
    db.rows("ALTER TABLE t ALTER COLUMN x TYPE VARCHAR").await;
    db.rows("VACUUM t WITH (retain_n_versions = 1)").await;
    assert_eq!(db.rows("CHECK TABLE t").await[0], "data 2 0");
    db.assert_flips_are_found(&db.files_of_t("data"), 8).await;
}

#[tokio::test]
async fn files_in_another_base_are_verified() {
    for version in ["2.0", "2.2"] {
        let (db, far) = (Database::new().await, tempfile::tempdir().unwrap());
        db.rows(&format!(
            "CREATE TABLE t WITH (data_storage_version = '{version}', initial_bases = 'far={}', \
             target_base_names_or_paths = 'far') AS {ROWS}(2000)",
            far.path().display()
        ))
        .await;
        db.assert_flips_are_found(&files_under(far.path()), 12)
            .await;
    }
}

#[tokio::test]
async fn blobs_have_checksums_whoever_wrote_them() {
    let db = Database::new().await;
    // In the data file, in a shared blob file, and in a blob file of its own.
    let sizes = [10, 100_000, 6_000_000];
    let mut blobs = BlobArrayBuilder::new(sizes.len());
    for size in sizes {
        blobs.push_bytes(vec![7; size]).unwrap();
    }
    let id = Field::new("id", DataType::Int64, true);
    let schema = Arc::new(Schema::new(vec![id, blob_field("b", true)]));
    let ids = Arc::new(Int64Array::from(vec![1, 2, 3]));
    let batch = RecordBatch::try_new(Arc::clone(&schema), vec![ids, blobs.finish().unwrap()]);
    let reader = RecordBatchIterator::new([batch], schema);
    Dataset::write(reader, db.uri("t").as_str(), None)
        .await
        .unwrap();
    assert_eq!(
        db.rows("CHECK TABLE t").await[..2],
        ["data 1 1", "blob 2 2"]
    );

    let mut files = db.files_of_t("data");
    files.retain(|file| name_of(file).ends_with(".blob"));
    let whole = std::fs::read(&files[0]).unwrap();
    std::fs::write(&files[0], &whole[1..]).unwrap();
    db.assert_check_names(&[&files[0]]).await;
    std::fs::write(&files[0], whole).unwrap();

    assert_eq!(db.rows("ANALYZE TABLE t").await, ["1"]);
    db.rows("INSERT INTO t SELECT id + 3, b FROM t").await;
    assert_eq!(
        db.rows("CHECK TABLE t").await[..2],
        ["data 2 0", "blob 4 0"]
    );
    for file in db.files_of_t("data") {
        flip_bit(&file, 16);
        db.assert_check_names(&[&file]).await;
        let message = error(&db.verifying().await, "SELECT max(b) IS NULL FROM t").await;
        assert!(message.contains(MISMATCH), "{message}");
        flip_bit(&file, 16);
    }
    db.rows("OPTIMIZE t").await;
    db.rows("VACUUM t WITH (retain_n_versions = 1)").await;
    let counts = db.rows("CHECK TABLE t").await;
    assert!(counts.iter().all(|row| row.ends_with(" 0")), "{counts:?}");
}

#[tokio::test]
async fn nothing_that_an_unverified_query_cached_is_used() {
    let word = "CASE WHEN value % 2 = 0 THEN 'needle' ELSE 'other' END";
    for (column, value) in [(word.to_owned(), "c"), (format!("[{word}]"), "c[1]")] {
        let db = Database::new().await;
        db.rows(&format!(
            "CREATE TABLE t AS SELECT {column} AS c FROM range(5000)"
        ))
        .await;
        let query = format!("SELECT DISTINCT {value} AS v FROM t ORDER BY v");
        let file = db.files_of_t("data").remove(0);
        let bit = flip_text(&file, "needle");
        assert_eq!(db.rows(&query).await, ["oeedle", "other"]);
        db.rows(VERIFY).await;
        assert!(error(&db.context, &query).await.contains(MISMATCH));
        flip_bit(&file, bit);
        assert_eq!(db.rows(&query).await, ["needle", "other"]);
        // The damaged dictionary was there to be used.
        db.rows("RESET lance.verify_checksums").await;
        assert_eq!(db.rows(&query).await, ["oeedle", "other"]);
    }
}

#[tokio::test]
async fn a_query_verifies_only_what_it_reads() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t AS SELECT value AS id, sin(value) AS x FROM range(50000) ORDER BY id")
        .await;
    let file = db.files_of_t("data").remove(0);
    let bytes = std::fs::read(&file).unwrap();
    let value = 25_000_f64.sin().to_le_bytes();
    flip_bit(
        &file,
        bytes.windows(8).position(|it| it == value).unwrap() * 8,
    );
    let context = db.verifying().await;
    let query = |id: u32| format!("SELECT x = sin({id}.0) FROM t WHERE id = {id}");
    assert_eq!(rows(&context, &query(10_000)).await, ["true"]);
    assert!(error(&context, &query(25_000)).await.contains(MISMATCH));
}

#[tokio::test]
async fn changes_and_searches_verify_what_they_read() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t (id INT, word VARCHAR, v FLOAT[2])")
        .await;
    db.rows("INSERT INTO t VALUES (1, 'needle', [1, 0]), (2, 'other', [0, 1])")
        .await;
    let file = db.files_of_t("data").remove(0);
    let (bit, context) = (flip_text(&file, "needle"), db.verifying().await);
    let statements = [
        // Lance reads the text for this one, and nothing else is read.
        "SELECT count(*) FROM lance_fts(t, word, 'oeedle')",
        "SELECT word FROM lance_vector_search(t, v, [1, 0], k => 1)",
        "MERGE INTO t USING (SELECT 1 AS id) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET id = 3",
        "UPDATE t SET id = id + 10",
        "DELETE FROM t WHERE word LIKE '%x%'",
        "INSERT INTO t SELECT * FROM t",
    ];
    for sql in statements {
        let message = error(&context, sql).await;
        assert!(message.contains(MISMATCH), "{sql}: {message}");
    }
    db.rows("INSERT INTO t VALUES (NULL, 'third', [9, 9])")
        .await;
    for sql in [
        "OPTIMIZE t",
        "ALTER TABLE t ADD COLUMN w VARCHAR DEFAULT word",
    ] {
        let message = error(&context, sql).await;
        assert!(message.contains(name_of(&file)), "{sql}: {message}");
    }
    flip_bit(&file, bit);
    assert_eq!(rows(&context, statements[0]).await, ["0"]);
    assert_eq!(rows(&context, statements[1]).await, ["needle"]);
    for sql in &statements[2..] {
        rows(&context, sql).await;
    }
    assert_eq!(rows(&context, "SELECT sum(id) FROM t").await, ["50"]);
}

#[tokio::test]
async fn a_recorded_checksum_is_never_replaced() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t AS SELECT * FROM (VALUES ('needle'), ('other')) v (word)")
        .await;
    let (file, pack) = (
        db.files_of_t("data").remove(0),
        db.files_of_t("_stats").remove(0),
    );
    flip_text(&file, "needle");
    assert_eq!(db.rows("ANALYZE TABLE t").await, ["0"]);

    // The statistics are lost, and are not taken again from damaged bytes.
    flip_text(&pack, "needle");
    assert!(
        error(&db.context, "ANALYZE TABLE t")
            .await
            .contains(MISMATCH)
    );
    db.rows("INSERT INTO t VALUES ('more')").await;
    assert!(!pack.exists());
    db.assert_check_names(&[&file]).await;

    // An ANALYZE that misses the pack, as it may during a merge, records the damaged bytes.
    let pack = db.files_of_t("_stats").remove(0);
    let hidden = pack.with_extension("hidden");
    std::fs::rename(&pack, &hidden).unwrap();
    assert_eq!(db.rows("ANALYZE TABLE t").await, ["2"]);
    std::fs::rename(&hidden, &pack).unwrap();
    db.assert_check_names(&[&file]).await;
    for sql in [
        "INSERT INTO t VALUES ('merges the packs')",
        "DELETE FROM t WHERE word = 'more'",
        "VACUUM t WITH (retain_n_versions = 1)",
    ] {
        db.rows(sql).await;
        assert_eq!(db.files_of_t("_stats").len(), 1);
        db.assert_check_names(&[&file]).await;
    }
}

#[tokio::test]
async fn every_missing_or_truncated_file_is_named() {
    let db = Database::new().await;
    db.rows(&format!("CREATE TABLE t AS {ROWS}(100)")).await;
    db.rows("DELETE FROM t WHERE id = 7").await;
    db.rows("CREATE INDEX ids ON t (id) USING BTREE").await;
    let files = ["data", "_deletions", "_indices"].map(|folder| db.files_of_t(folder).remove(0));
    let whole = files.each_ref().map(|file| std::fs::read(file).unwrap());
    for without_checksum in [0, 1] {
        assert_eq!(
            db.rows("CHECK TABLE t").await,
            [
                format!("data 1 {without_checksum}").as_str(),
                "blob 0 0",
                "deletion 1 1",
                "index 2 2"
            ]
        );
        for (file, bytes) in files.iter().zip(&whole) {
            for len in [bytes.len() - 1, 0] {
                std::fs::write(file, &bytes[..len]).unwrap();
                db.assert_check_names(&[file]).await;
            }
            std::fs::write(file, bytes).unwrap();
        }
        for file in &files {
            std::fs::remove_file(file).unwrap();
        }
        let message = db.assert_check_names(&files.each_ref()).await;
        assert_eq!(message.matches("is missing").count(), 3, "{message}");
        for (file, bytes) in files.iter().zip(&whole) {
            std::fs::write(file, bytes).unwrap();
        }
        for pack in db.files_of_t("_stats") {
            std::fs::remove_file(pack).unwrap();
        }
    }
}

#[tokio::test]
async fn check_table_only_reads() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t AS SELECT 1 AS n").await;
    db.rows("INSERT INTO t VALUES (2)").await;
    let first = LanceTableProvider::open(&db.uri("t")).await.unwrap();
    let first = first.at_version(TableVersion::Number(1)).await.unwrap();
    let context = SessionContext::new();
    context.install_lance().unwrap();
    context.register_table("first", Arc::new(first)).unwrap();
    let before = db.files_of_t("");
    assert_eq!(rows(&context, "CHECK TABLE first").await[0], "data 1 0");

    let read_only = SQLOptions::new()
        .with_allow_ddl(false)
        .with_allow_dml(false)
        .with_allow_statements(false);
    let frame = db
        .context
        .lance_sql_with_options("CHECK TABLE t", read_only);
    assert_eq!(frame.await.unwrap().count().await.unwrap(), 4);
    assert_eq!(db.files_of_t(""), before);
}

/// `tests/data/README.md` tells how the datasets were made.
async fn copy_of_stored(name: &str) -> Database {
    let db = Database::new().await;
    let stored = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/data")
        .join(name);
    for file in files_under(&stored) {
        let copy = Path::new(&db.uri("t")).join(file.strip_prefix(&stored).unwrap());
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(file, copy).unwrap();
    }
    db
}

#[tokio::test]
async fn analyze_adds_checksums_to_files_that_have_only_statistics() {
    let db = copy_of_stored("statistics-v1.lance").await;
    let (context, query) = (db.verifying().await, "SELECT name FROM t ORDER BY id");
    assert_eq!(rows(&context, query).await.len(), 4);
    assert_eq!(db.rows("CHECK TABLE t").await[0], "data 2 2");
    assert_eq!(db.rows("ANALYZE TABLE t").await, ["2"]);
    assert_eq!(db.rows("ANALYZE TABLE t").await, ["0"]);
    let pruned = "SELECT count(*) FROM lance_fragments('t', filter => 'id = 3')";
    assert_eq!(db.rows(pruned).await, ["1"]);
    // A session that has read the table notices the new checksums.
    flip_bit(&db.files_of_t("data")[0], 0);
    assert!(error(&context, query).await.contains(MISMATCH));
}

#[tokio::test]
async fn stored_checksums_of_format_1_find_damage() {
    let db = copy_of_stored("checksums-v1.lance").await;
    assert_eq!(db.rows("CHECK TABLE t").await[0], "data 3 1");
    let mut files = db.files_of_t("data");
    files.sort_by_key(|file| std::cmp::Reverse(file.metadata().unwrap().len()));
    db.assert_flips_are_found(&files[..1], 4).await;
}
