//! What is read for the size of a blob, for a row id and for `read_blob`.

use std::sync::Arc;

use datafusion::physical_plan::{ExecutionPlan, collect, displayable};
use datafusion_lance::SessionContextExt;

use super::Database;

impl Database {
    async fn finished(&self, sql: &str) -> Arc<dyn ExecutionPlan> {
        let frame = self.context.lance_sql(sql).await.unwrap();
        let task = Arc::new(frame.task_ctx());
        let plan = frame.create_physical_plan().await.unwrap();
        collect(Arc::clone(&plan), task).await.unwrap();
        plan
    }
}

fn bytes_read(plan: &Arc<dyn ExecutionPlan>) -> usize {
    let own = plan.metrics().and_then(|all| all.sum_by_name("bytes_read"));
    own.map_or(0, |bytes| bytes.as_usize())
        + plan.children().into_iter().map(bytes_read).sum::<usize>()
}

#[tokio::test]
async fn the_size_of_a_blob_reads_none_of_its_bytes() {
    // Lance keeps the smaller blobs of a 2.2 table in the data file, and the larger beside it.
    for (version, size) in [
        ("2.0", 60_000),
        ("2.1", 60_000),
        ("2.2", 60_000),
        ("2.2", 200_000),
    ] {
        let db = Database::new().await;
        db.rows(&format!(
            "CREATE TABLE t (id BIGINT, b BLOB) WITH (data_storage_version = '{version}') AS
             SELECT value, repeat('x', {size} + value) FROM range(20)"
        ))
        .await;
        db.rows("DELETE FROM t WHERE id = 3").await;
        let whole = bytes_read(&db.finished("SELECT b FROM t").await);
        assert!(whole > 19 * size, "{whole}");

        let total = (19 * size + 187).to_string();
        assert_eq!(db.rows("SELECT sum(octet_length(b)) FROM t").await, [total]);
        for sql in [
            "SELECT octet_length(b) FROM t",
            "SELECT id, octet_length(x.b) / 1024 FROM t x WHERE id % 2 = 0",
            "SELECT id FROM t WHERE octet_length(b) % 2 = 0",
            "SELECT id % 2, sum(octet_length(b)), max(octet_length(b)) FROM t GROUP BY 1",
            "SELECT id FROM t ORDER BY octet_length(b) DESC LIMIT 3",
            "SELECT octet_length(b) FROM (SELECT * FROM t ORDER BY id % 7 LIMIT 5)",
            "SELECT octet_length(b) FROM range(9) LEFT JOIN t ON id = value",
            "SELECT id, octet_length(b) FROM t WHERE id IN (SELECT value FROM range(9))",
        ] {
            let plan = db.finished(sql).await;
            let (read, shown) = (
                bytes_read(&plan),
                displayable(plan.as_ref()).indent(true).to_string(),
            );
            assert!(
                0 < read && read < size / 2,
                "{version}: {read} bytes for {sql}\n{shown}"
            );
        }
    }
}

#[tokio::test]
async fn a_filter_on_row_ids_reads_only_those_rows() {
    for is_stable in [false, true] {
        let db = Database::new().await;
        db.rows("SET datafusion.execution.target_partitions = 1")
            .await;
        db.rows(&format!(
            "CREATE TABLE t WITH (enable_stable_row_ids = {is_stable}, max_rows_per_file = 20000) AS
             SELECT value AS id, hash(value) AS noise FROM range(60000)"
        ))
        .await;
        db.rows("UPDATE t SET noise = 0 WHERE id % 10000 = 7").await;
        let whole = bytes_read(&db.finished("SELECT * FROM t").await);
        for column in ["_rowid", "_rowaddr"] {
            let ids = format!("SELECT {column} FROM t WHERE id IN (5, 6, 30007) ORDER BY id");
            let [a, b, moved] = &db.rows(&ids).await[..] else {
                panic!("three rows were expected");
            };
            // A stable id is also found at the deleted place that its row was moved from.
            let places = 1 + usize::from(is_stable && column == "_rowid");
            for (filter, expected, fragments) in [
                (format!("{column} = {moved}"), &["30007"][..], places),
                (format!("{column} BETWEEN {a} AND {b}"), &["5", "6"][..], 1),
                (
                    format!("{column} IN ({b}, {moved}, -1, 99999999999999)"),
                    &["6", "30007"][..],
                    places + 1,
                ),
            ] {
                let sql = format!("SELECT id FROM t WHERE {filter} ORDER BY id");
                assert_eq!(db.rows(&sql).await, expected, "{sql}");
                let plan = db
                    .finished(&format!("SELECT * FROM t WHERE {filter}"))
                    .await;
                let shown = displayable(plan.as_ref()).indent(true).to_string();
                assert!(
                    shown.contains(&format!("fragments={fragments}/4")),
                    "{shown}"
                );
                assert!(
                    bytes_read(&plan) < whole / 10,
                    "{filter}: {} of {whole}",
                    bytes_read(&plan)
                );
            }
        }
    }
}

#[tokio::test]
async fn a_change_by_row_version_is_checked_against_newer_rows() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t WITH (enable_stable_row_ids = true) AS SELECT value AS id, 0 AS v FROM range(4)").await;
    let sql = "DELETE FROM t WHERE _row_last_updated_at_version > 1 OR _rowid = 0";
    let delete = db.context.lance_sql(sql).await.unwrap();
    let task = Arc::new(delete.task_ctx());
    let delete = delete.create_physical_plan().await.unwrap();
    db.rows("UPDATE t SET v = 1 WHERE id = 2").await;
    collect(delete, task).await.unwrap();
    assert_eq!(db.rows("SELECT id FROM t ORDER BY id").await, ["1", "3"]);
}

#[cfg(feature = "files")]
mod read_blob {
    use datafusion::execution::runtime_env::RuntimeEnvBuilder;
    use datafusion::prelude::{SessionConfig, SessionContext};
    use datafusion_lance::FileTables;
    use futures::TryStreamExt;
    use object_store::ObjectStoreExt;
    use object_store::memory::InMemory;

    use super::super::{error, rows};
    use super::*;

    fn session(memory_limit: usize) -> SessionContext {
        let runtime = RuntimeEnvBuilder::new().with_memory_limit(memory_limit, 1.0);
        let config = SessionConfig::new().with_target_partitions(2);
        let context = SessionContext::new_with_config_rt(config, runtime.build_arc().unwrap());
        FileTables::new().install(&context);
        context
    }

    #[tokio::test]
    async fn batches_stay_small_and_unwanted_files_are_not_read() {
        let (folder, context) = (tempfile::tempdir().unwrap(), session(40 << 20));
        let create = |name: &str, bytes| {
            let file = std::fs::File::create(folder.path().join(name));
            file.unwrap().set_len(bytes).unwrap();
        };
        (0..100).for_each(|n| create(&format!("{n}.jpg"), 1 << 20));
        create("film.mp4", 64 << 20);
        let all = format!("read_blob('{}')", folder.path().display());

        let sql = format!("SELECT content, size + 1 FROM {all} WHERE size < 2e6 AND content <> ''");
        let frame = context.lance_sql(&sql).await.unwrap();
        let mut batches = frame.execute_stream().await.unwrap();
        let mut files = 0;
        while let Some(batch) = batches.try_next().await.unwrap() {
            assert!(batch.num_rows() <= 8, "{} files at once", batch.num_rows());
            files += batch.num_rows();
        }
        assert_eq!(files, 100);

        let sizes = format!("SELECT sum(size) >> 20 FROM {all}");
        assert_eq!(rows(&context, &sizes).await, ["164"]);
        let refused = error(&context, &format!("SELECT content FROM {all}")).await;
        assert!(
            refused.contains("film.mp4") && refused.contains("Resources exhausted"),
            "{refused}"
        );
    }

    #[tokio::test]
    async fn it_reads_from_a_store() {
        let (context, store) = (session(1 << 20), Arc::new(InMemory::new()));
        for (name, bytes) in [
            ("i/_a.jpg", "A"),
            ("i/b.png", ""),
            ("i/.c", "C"),
            ("i/d/e", "E"),
        ] {
            store.put(&name.into(), bytes.into()).await.unwrap();
        }
        context.register_object_store(&"mem://bucket".parse().unwrap(), store);
        let of =
            |path| format!("SELECT filename, content, size FROM read_blob('mem://bucket/{path}')");
        let all = [
            "mem://bucket/i/_a.jpg 41 1",
            "mem://bucket/i/b.png  0",
            "mem://bucket/i/d/e 45 1",
        ];
        assert_eq!(rows(&context, &of("i")).await, all);
        assert_eq!(rows(&context, &of("i/*")).await, all[..2]);
        assert_eq!(
            rows(&context, &of("i/.c")).await,
            ["mem://bucket/i/.c 43 1"]
        );
    }
}
