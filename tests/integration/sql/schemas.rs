//! What stored schemas, persistent views and temporary tables do to files.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext};
use datafusion_lance::{SessionContextExt, SqlStatement};
use futures::TryStreamExt;
use object_store::ObjectStore;
use object_store::memory::InMemory;

use super::{Database, error, rows, session, try_rows};

fn entries(folder: &std::path::Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names);
    names.sort();
    names
}

#[tokio::test]
async fn a_folder_without_schemas_gets_no_manifest() {
    let db = Database::new().await;
    let attach = format!("ATTACH '{}' AS same", db.folder.path().display());
    for sql in [
        "CREATE TABLE a AS SELECT 1 AS n",
        "CREATE TABLE b AS SELECT 1 AS n",
        "ALTER TABLE a RENAME TO t",
        "DROP TABLE b",
        &attach,
        "SHOW TABLES",
        "SHOW SCHEMAS",
        "SELECT * FROM same.t",
        "DROP SCHEMA IF EXISTS s",
    ] {
        db.rows(sql).await;
    }
    error(&db.context, "SELECT * FROM s.t").await;
    assert_eq!(entries(db.folder.path()), ["t.lance"]);
    assert!(!entries(db.uri("t").as_ref()).contains(&"_leases".to_owned()));
}

#[tokio::test]
async fn a_bucket_keeps_schemas_and_views() {
    let store = Arc::new(InMemory::new());
    let open = || async {
        let context = SessionContext::new();
        context.register_object_store(&"test://bucket".parse().unwrap(), store.clone());
        let registered = context.register_lance_schema("public", "test://bucket", HashMap::new());
        registered.await.unwrap();
        context
    };
    let first = open().await;
    for sql in [
        "CREATE SCHEMA s",
        "CREATE TABLE s.a AS SELECT 1 AS n",
        "ALTER TABLE s.a RENAME TO b",
        "CREATE TABLE t AS SELECT 2 AS m",
        r#"CREATE PERSISTENT VIEW s."Größe" AS SELECT * FROM s.b, t"#,
        r#"CREATE PERSISTENT VIEW v AS SELECT n + m FROM s."Größe""#,
    ] {
        rows(&first, sql).await;
    }
    let refusal = error(&first, "ALTER TABLE t RENAME TO u").await;
    assert!(refusal.contains("an object store cannot move"), "{refusal}");

    let files = || store.list(None).try_collect::<Vec<_>>();
    let (before, second) = (files().await.unwrap(), open().await);
    assert_eq!(rows(&second, "SELECT * FROM v").await, ["3"]);
    assert_eq!(
        rows(&second, "SHOW TABLES FROM s").await,
        ["datafusion s Größe VIEW", "datafusion s b BASE TABLE"]
    );
    assert_eq!(files().await.unwrap(), before);

    for sql in ["DROP SCHEMA s CASCADE", "DROP VIEW v", "DROP TABLE t"] {
        rows(&second, sql).await;
    }
    for file in files().await.unwrap() {
        assert!(
            file.location.as_ref().starts_with("__manifest/"),
            "{file:?}"
        );
    }
}

#[tokio::test]
async fn damage_to_the_manifest_or_a_view_leaves_the_root_usable() {
    let db = Database::new().await;
    db.rows("CREATE TABLE t AS SELECT 1 AS n").await;
    db.rows("CREATE SCHEMA s").await;
    db.rows("CREATE PERSISTENT VIEW v AS SELECT 1").await;
    let folder = db.folder.path();
    std::fs::write(folder.join("_views/v.sql"), "DROP TABLE t").unwrap();
    for manifest in std::fs::read_dir(folder.join("__manifest/_versions")).unwrap() {
        std::fs::write(manifest.unwrap().path(), "").unwrap();
    }

    let context = session(folder.to_str().unwrap()).await;
    assert!(error(&context, "SELECT * FROM v").await.contains("damaged"));
    assert!(
        error(&context, "SELECT * FROM s.t")
            .await
            .contains("__manifest")
    );
    rows(&context, "DROP VIEW v").await;
    assert_eq!(
        rows(&context, "SHOW TABLES FROM public").await,
        ["datafusion public t BASE TABLE"]
    );
    rows(&context, "DROP TABLE t").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_sessions_keep_each_others_schemas_and_tables() {
    let db = Database::new().await;
    let folder = db.folder.path().to_str().unwrap();
    let create = |n: usize| async move {
        let context = session(folder).await;
        rows(&context, "CREATE SCHEMA IF NOT EXISTS s").await;
        rows(&context, &format!("CREATE TABLE s.t{n} (n INT)")).await;
        try_rows(&context, "CREATE TABLE s.same (n INT)").await
    };
    let results = futures::future::join_all((0..4).map(create)).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 1);
    assert_eq!(db.rows("SHOW TABLES FROM s").await.len(), 5);
    // With the manifest; those who lost have removed their datasets.
    assert_eq!(entries(db.folder.path()).len(), 6);
}

#[tokio::test]
async fn a_deep_view_is_read_by_a_short_statement() {
    let db = Database::new().await;
    let sum = vec!["value"; 400].join(" + ");
    let view = format!("CREATE PERSISTENT VIEW v AS SELECT {sum} AS s FROM range(1, 2)");
    db.rows(&view).await;
    let other = session(db.folder.path().to_str().unwrap()).await;
    assert_eq!(rows(&other, "SELECT s FROM v").await, ["400"]);
}

#[tokio::test]
async fn a_persistent_view_cannot_use_what_one_statement_is_given() {
    let db = Database::new().await;
    let table = db.context.sql("SELECT 1 AS n").await.unwrap().into_view();
    let with_table = |sql: &str| {
        let table = Arc::clone(&table);
        SqlStatement::new(sql).with_fallback_tables(move |name| {
            let found = (name == "given").then(|| Arc::clone(&table));
            Box::pin(async move { Ok(found) })
        })
    };
    let query = with_table("SELECT * FROM given");
    assert!(query.run(&db.context).await.is_ok());
    let with_value = SqlStatement::new("CREATE PERSISTENT VIEW v AS SELECT ? AS n");
    for (statement, reason) in [
        (
            with_table("CREATE PERSISTENT VIEW v AS SELECT * FROM given"),
            "reads only the tables",
        ),
        (
            with_value.with_parameters(vec![ScalarValue::from(1)]),
            "cannot have parameters",
        ),
    ] {
        let error = statement.run(&db.context).await.err().unwrap().to_string();
        assert!(error.contains(reason), "{error}");
    }
    assert!(entries(db.folder.path()).is_empty());
}

#[tokio::test]
async fn attaching_changes_only_the_session() {
    let db = Database::new().await;
    let attach = format!("ATTACH '{}' AS same", db.folder.path().display());
    let read_only = SQLOptions::new()
        .with_allow_ddl(false)
        .with_allow_dml(false);
    let run = |sql, options| db.context.lance_sql_with_options(sql, options);
    let refused = run(&attach, read_only.with_allow_statements(false)).await;
    assert!(refused.unwrap_err().to_string().contains("not supported"));
    run(&attach, read_only).await.unwrap();
    run("CREATE SCHEMA same.s", read_only).await.unwrap_err();
    run("DETACH same", read_only).await.unwrap();
    assert!(entries(db.folder.path()).is_empty());
}

#[tokio::test]
async fn temporary_tables_go_with_their_session() {
    let spills = tempfile::tempdir().unwrap();
    let runtime = RuntimeEnvBuilder::new().with_temp_file_path(spills.path());
    let runtime = runtime.build_arc().unwrap();
    let context = SessionContext::new_with_config_rt(SessionConfig::new(), Arc::clone(&runtime));
    rows(&context, "CREATE TEMP TABLE t AS SELECT 1 AS n").await;
    assert_eq!(rows(&context, "SELECT * FROM t").await, ["1"]);
    let folder = &runtime.disk_manager.temp_dir_paths()[0];
    assert_eq!(entries(folder).len(), 1);
    drop(context);
    assert!(entries(folder).is_empty());
}
