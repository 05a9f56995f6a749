//! Credentials appear in no plan and no error, and `has_credentials` finds them in a statement.

use std::sync::Arc;

use datafusion_lance::has_credentials;
use object_store::memory::InMemory;

use super::{Database, error};

const SECRET: &str = "hunter2";
/// Only the store that the test registers has this scheme.
const TABLE: &str = "'mem://key:hunter2@bucket/t.lance'";

async fn database() -> Database {
    let db = Database::new().await;
    let url = "mem://bucket".parse().unwrap();
    db.context
        .register_object_store(&url, Arc::new(InMemory::new()));
    db.rows(&format!("COPY (SELECT 1 AS n) TO {TABLE}")).await;
    db
}

#[tokio::test]
async fn explain_shows_no_credentials() {
    let db = database().await;
    db.rows(&format!("CREATE VIEW v AS SELECT n FROM {TABLE}"))
        .await;
    let local = db.uri("local");
    let options =
        "OPTIONS (mode 'append', aws_secret_access_key 'hunter2', 'storage.other' '\"hunter2\"')";
    for statement in [
        format!("COPY (SELECT 1 AS n) TO '{local}' STORED AS LANCE {options}"),
        format!("COPY (SELECT 1 AS n) TO {TABLE} OPTIONS (mode 'append')"),
        format!("COPY {TABLE} TO 'mem://key:hunter2@bucket/out.csv'"),
        format!("SELECT sum(n + 1) FROM {TABLE} WHERE n > 0"),
        format!("SELECT n FROM {TABLE} VERSION AS OF 1 TABLESAMPLE (1 ROWS)"),
        format!("SELECT 1 WHERE 1 IN (SELECT a.n FROM {TABLE} a)"),
        format!("SELECT * FROM lance_versions({TABLE})"),
        "SELECT * FROM v".to_owned(),
        format!("INSERT INTO {TABLE} VALUES (2)"),
        format!("UPDATE {TABLE} SET n = n + 1 WHERE n = 2"),
        format!("MERGE INTO {TABLE} USING (SELECT 3 AS m) s ON n = m WHEN MATCHED THEN DELETE"),
        format!("DELETE FROM {TABLE} WHERE n > 1"),
        format!("DELETE FROM {TABLE} LIMIT 1"),
        format!("TRUNCATE {TABLE}"),
    ] {
        for explain in [
            "",
            "VERBOSE",
            "FORMAT tree",
            "FORMAT pgjson",
            "FORMAT graphviz",
            "ANALYZE VERBOSE",
        ] {
            let sql = format!("EXPLAIN {explain} {statement}");
            let plan = db.rows(&sql).await.join("\n");
            // A tree breaks its lines anywhere.
            let letters: String = plan.chars().filter(char::is_ascii_alphanumeric).collect();
            assert!(
                !letters.is_empty() && !letters.contains(SECRET),
                "{sql}\n{plan}"
            );
        }
    }
    let definition = db.rows("SHOW CREATE TABLE v").await.join("");
    assert!(
        definition.contains("'mem://bucket/t.lance'"),
        "{definition}"
    );
}

#[tokio::test]
async fn errors_show_no_credentials() {
    let db = database().await;
    for sql in [
        format!("SELECT missing FROM {TABLE}"),
        format!("UPDATE {TABLE} SET missing = 1"),
        "SELECT * FROM 'mem://key:hunter2@bucket/missing.lance'".to_owned(),
        "SELECT * FROM 'mem://key:hun?hunter2@bucket/missing'".to_owned(),
        "SELECT * FROM 'mem://bucket/missing?sig=hunter2'".to_owned(),
        "CREATE SECRET (TYPE s3, SECRET hunter2)".to_owned(),
        "EXPLAIN CREATE TABLE u (n INT) WITH (aws_secret_access_key = 'hunter2')".to_owned(),
    ] {
        let error = error(&db.context, &sql).await;
        assert!(!error.contains(SECRET), "{sql}: {error}");
    }
}

#[test]
fn credentials_are_told_from_other_text() {
    for sql in [
        "CREATE TABLE t (a INT) WITH (aws_secret_access_key = 'x')",
        "CREATE TABLE t (a INT) WITH ORDER (a) TBLPROPERTIES (region = r, Session_Token = x)",
        "COPY t TO 'a' OPTIONS ('aws.secret_access_key' 'x')",
        "COPY t TO 'a' OPTIONS (storage.azure_storage_sas_key\n/* why */ x)",
        "COPY t TO 'a' OPTION (google_service_account_key $${}$$)",
        "COPY t TO 'a' OPTIONS (aws_endpoint 'https://me:x@host')",
        "SELECT 1; SET aws.access_key_id = x",
        "SELECT * FROM read_csv('s3://b/a.csv', secret_access_key => 'x')",
        "SELECT * FROM \"s3://key:x@bucket/t.lance\"",
        "SELECT * FROM 'az://box/t.lance?sv=1&sig=x'",
        "SELECT 'https://host/a?X-Amz-Signature=x'",
        "-- COPY t TO 'a' OPTIONS (session_token 'x')",
    ] {
        assert!(has_credentials(sql), "{sql}");
    }
    for sql in [
        "SELECT secret, token FROM 's3://bucket/t.lance' WHERE password = 'x' AND api_key = 1",
        "UPDATE options SET token = 'x'",
        "CREATE TABLE t (token TEXT, primary_key INT) WITH (partitioned_by = 'token')",
        "CREATE INDEX ON t (token) USING INVERTED WITH (max_token_length = 20)",
        "COPY t TO 'abfss://box@account/t.lance' OPTIONS (aws_skip_signature true, region 'r')",
        "SELECT * FROM t WHERE url = 'https://host:8080/search?q=token'",
    ] {
        assert!(!has_credentials(sql), "{sql}");
    }
}
