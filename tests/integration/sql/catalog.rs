//! Folders and buckets as schemas, and what `SQLOptions` forbid.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::prelude::{SQLOptions, SessionContext};
use datafusion_lance::{LanceTableProvider, SessionContextExt, TableVersion};
use futures::TryStreamExt;
use object_store::ObjectStore;
use object_store::memory::InMemory;

use super::{Database, error, rows, session};

const TABLES: &str =
    "SELECT table_name FROM information_schema.tables WHERE table_type = 'BASE TABLE' ORDER BY 1";

#[tokio::test]
async fn a_bucket_prefix_is_a_schema() {
    let store = Arc::new(InMemory::new());
    let mut sessions = Vec::new();
    for _ in 0..2 {
        let context = SessionContext::new();
        context.register_object_store(&"test://bucket".parse().unwrap(), store.clone());
        context
            .register_lance_schema("lake", "test://bucket/db/", HashMap::new())
            .await
            .unwrap();
        sessions.push(context);
    }
    let (ours, theirs) = (&sessions[0], &sessions[1]);

    rows(theirs, "CREATE TABLE lake.a AS SELECT 1 AS n").await;
    rows(theirs, "CREATE TABLE lake.ab AS SELECT 2 AS n").await;
    assert!(
        error(ours, "CREATE TABLE lake.a (n INT)")
            .await
            .contains("already exists")
    );
    assert_eq!(rows(ours, TABLES).await, ["a", "ab"]);
    rows(ours, "INSERT INTO lake.a VALUES (3)").await;
    assert_eq!(
        rows(ours, "SELECT sum(n) FROM 'test://bucket/db/a.lance'").await,
        ["4"]
    );

    rows(theirs, "DROP TABLE lake.a").await;
    let left: Vec<_> = store.list(None).try_collect().await.unwrap();
    assert!(
        left.iter()
            .all(|file| file.location.as_ref().starts_with("db/ab.lance/"))
    );
    assert_eq!(rows(ours, TABLES).await, ["ab"]);
    rows(theirs, "CREATE TABLE lake.a AS SELECT 'again' AS s").await;
    assert_eq!(
        rows(ours, "SELECT * FROM lake.a, lake.ab").await,
        ["again 2"]
    );

    rows(theirs, r#"CREATE TABLE lake."Größe [1]" AS SELECT 5 AS n"#).await;
    assert_eq!(rows(ours, TABLES).await, ["Größe [1]", "a", "ab"]);
    assert_eq!(rows(ours, r#"SELECT n FROM lake."Größe [1]""#).await, ["5"]);
    rows(ours, r#"DROP TABLE lake."Größe [1]""#).await;
    assert_eq!(rows(theirs, TABLES).await, ["a", "ab"]);
}

#[tokio::test]
async fn a_table_made_again_shares_no_cache_with_the_old_one() {
    let db = Database::new().await;
    let other = session(db.folder.path().to_str().unwrap()).await;
    for (word, inserts) in [("fox", 0), ("whale", 0), ("frog", 2)] {
        rows(&other, "DROP TABLE IF EXISTS t").await;
        rows(
            &other,
            &format!("CREATE TABLE t WITH (enable_stable_row_ids = true) AS SELECT '{word}' AS s"),
        )
        .await;
        rows(&other, "CREATE INDEX words ON t (s) USING FTS").await;
        for _ in 0..inserts {
            rows(&other, "INSERT INTO t VALUES ('more')").await;
        }
        assert_eq!(
            db.rows(&format!("SELECT s FROM lance_fts('t', 's', '{word}')"))
                .await,
            [word]
        );
    }
}

#[tokio::test]
async fn only_committed_datasets_are_tables_and_a_damaged_one_can_be_dropped() {
    let db = Database::new().await;
    std::fs::create_dir_all(db.uri("unfinished") + "/data").unwrap();
    std::fs::write(db.uri("unfinished") + "/data/notes.txt", "mine").unwrap();
    std::fs::write(db.uri("file"), "not a folder").unwrap();
    db.rows("CREATE TABLE damaged AS SELECT 1 AS n").await;
    for manifest in std::fs::read_dir(db.uri("damaged") + "/_versions").unwrap() {
        std::fs::write(manifest.unwrap().path(), "").unwrap();
    }

    assert_eq!(db.rows(TABLES).await, ["damaged"]);
    assert!(
        error(&db.context, "SELECT * FROM damaged")
            .await
            .contains("damaged.lance")
    );
    for table in ["damaged", "unfinished", "file"] {
        db.rows(&format!("DROP TABLE IF EXISTS {table}")).await;
    }
    let mut left: Vec<_> = std::fs::read_dir(db.folder.path())
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    left.sort();
    assert_eq!(left, ["file.lance", "unfinished.lance"]);
}

#[tokio::test]
async fn deregistering_deletes_nothing() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t AS SELECT 1 AS n").await;
    let provider = Arc::new(LanceTableProvider::open(&db.uri("t")).await.unwrap());
    db.rows("CREATE TABLE taken AS SELECT 2 AS n").await;
    assert!(
        db.context
            .register_table("taken", provider.clone())
            .is_err()
    );
    db.context.register_table("alias", provider).unwrap();

    assert!(db.context.deregister_table("alias").unwrap().is_some());
    assert!(
        db.context
            .deregister_table("t")
            .unwrap_err()
            .to_string()
            .contains("lance_sql")
    );
    db.context.sql("DROP TABLE IF EXISTS t").await.unwrap();
    assert_eq!(db.rows("SELECT * FROM t").await, ["1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn of_racing_creations_one_wins() {
    let db = Database::new().await;
    let create = |clause: &'static str, table: &'static str| {
        let context = &db.context;
        futures::future::join_all((0..4).map(move |n| async move {
            super::try_rows(
                context,
                &format!("CREATE TABLE {clause} {table} AS SELECT {n} AS n"),
            )
            .await
        }))
    };
    assert_eq!(
        create("", "a")
            .await
            .iter()
            .filter(|result| result.is_ok())
            .count(),
        1
    );
    for result in create("IF NOT EXISTS", "b").await {
        result.unwrap();
    }
    assert_eq!(
        db.rows("SELECT count(*) FROM a, b, lance_versions('b')")
            .await,
        ["1"]
    );
}

#[tokio::test]
async fn sql_options_forbid_our_statements_too() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t AS SELECT 1 AS n").await;
    let copy = format!("COPY t TO '{}'", db.uri("copied"));
    let ddl = [
        "CREATE TABLE u (n INT)",
        "DROP TABLE t",
        "ALTER TABLE t ADD COLUMN c INT",
        "ALTER TABLE t CREATE TAG x",
        "ALTER TABLE t DROP TAG x",
        "CREATE INDEX i ON t (n)",
        "DROP INDEX i",
        "DROP INDEX i ON t",
        "CREATE SCHEMA s",
        "DROP SCHEMA s",
        "ALTER TABLE t RENAME TO u",
        "CREATE PERSISTENT VIEW v AS SELECT 1",
        "DROP VIEW v",
        "CREATE TEMP TABLE u (n INT)",
    ];
    let dml = [
        "INSERT INTO t VALUES (2)",
        "INSERT INTO t BY NAME SELECT 2 AS n",
        "INSERT INTO t REPLACE WHERE n = 2 VALUES (2)",
        "DELETE FROM t",
        "UPDATE t SET n = 2",
        "TRUNCATE t",
        &copy,
    ];
    let both = [
        "CREATE TABLE u AS SELECT 1",
        "CREATE OR REPLACE TABLE t (n INT)",
        "ALTER TABLE t ALTER n TYPE INT USING 0",
        "INSERT WITH SCHEMA EVOLUTION INTO t (c) VALUES (2)",
        "EXPLAIN ANALYZE INSERT WITH SCHEMA EVOLUTION INTO t (c) VALUES (2)",
        "WITH s AS (SELECT 1) MERGE WITH SCHEMA EVOLUTION INTO t USING s ON true \
         WHEN MATCHED THEN UPDATE SET c = 2",
        "RESTORE t TO VERSION AS OF 1",
        "ANALYZE t",
        "OPTIMIZE t",
        "OPTIMIZE INDEXES ON t",
        "VACUUM t",
    ];
    let (no_ddl, no_dml) = (
        SQLOptions::new().with_allow_ddl(false),
        SQLOptions::new().with_allow_dml(false),
    );
    for (options, statements, refusal) in [(no_ddl, &ddl[..], "DDL"), (no_dml, &dml[..], "DML")] {
        for sql in statements.iter().chain(&both) {
            let error = db
                .context
                .lance_sql_with_options(sql, options)
                .await
                .expect_err(sql);
            assert!(
                error
                    .to_string()
                    .contains(&format!("{refusal} not supported")),
                "{sql}: {error}"
            );
        }
    }
    let read_only = no_ddl.with_allow_dml(false).with_allow_statements(false);
    assert!(
        db.context
            .lance_sql_with_options("RESET lance.batch_size", read_only)
            .await
            .is_err()
    );
    for sql in [
        "SHOW INDEXES ON t",
        "SHOW SCHEMAS",
        "SHOW TABLES FROM public",
        "SELECT * FROM t VERSION AS OF 1, lance_tags('t')",
    ] {
        db.context
            .lance_sql_with_options(sql, read_only)
            .await
            .unwrap();
    }
    assert_eq!(db.rows(TABLES).await, ["t"]);
    assert_eq!(
        db.rows("SELECT version FROM lance_versions('t')").await,
        ["1"]
    );
}

#[tokio::test]
async fn installing_keeps_what_the_session_has() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t AS SELECT 1 AS n").await;
    let context = SessionContext::new();
    let id = context.state().session_id().to_owned();
    context
        .sql("CREATE TABLE memory AS SELECT 5 AS m")
        .await
        .unwrap();
    let table = LanceTableProvider::open(&db.uri("t")).await.unwrap();
    context
        .register_table(
            "pinned",
            Arc::new(table.at_version(TableVersion::Number(1)).await.unwrap()),
        )
        .unwrap();

    context.install_lance().unwrap();
    rows(&context, "SET lance.batch_size = 3").await;
    context.install_lance().unwrap();
    assert_eq!(context.state().session_id(), id);
    assert_eq!(
        rows(&context, "SHOW lance.batch_size").await,
        ["lance.batch_size 3"]
    );
    assert_eq!(
        rows(&context, "SELECT * FROM memory, pinned").await,
        ["5 1"]
    );
    assert!(
        error(&context, "ALTER TABLE pinned ADD COLUMN c INT")
            .await
            .contains("read-only")
    );

    let dataset = context
        .register_lance_schema("db", &db.uri("t"), HashMap::new())
        .await;
    assert!(
        dataset
            .unwrap_err()
            .to_string()
            .contains("not a folder of tables")
    );
}
