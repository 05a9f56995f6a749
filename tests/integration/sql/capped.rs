//! Each refusal comes before the memory or the time that it guards is spent. The statements run in
//! a `lance-sql` process with a cap on both, so a regression fails the test and not the machine.

use std::process::Stdio;
use std::time::Duration;

use tempfile::TempDir;
use tokio::process::Command;

use super::limits::past_a_limit;

/// Of private writable mappings, so it includes the untouched parts of the stacks.
const DATA_LIMIT_KIB: u64 = 1_900_000;
const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Runs `script` in `folder`, and returns the exit code and what went to standard error.
async fn run(folder: &TempDir, script: &str, variables: &[(&str, &str)]) -> (Option<i32>, String) {
    std::fs::write(folder.path().join("script.sql"), script).unwrap();
    let child = Command::new("sh")
        .arg("-c")
        .arg(format!(
            "ulimit -c 0 && ulimit -d {DATA_LIMIT_KIB} && exec \"$@\""
        ))
        .args(["sh", env!("CARGO_BIN_EXE_lance-sql")])
        .args(["-q", "-m", "256M", "-f", "script.sql"])
        .current_dir(folder.path())
        // Every thread has a stack, so their number must not depend on the machine.
        .env("TOKIO_WORKER_THREADS", "2")
        .env("LANCE_CPU_THREADS", "1")
        .env("DATAFUSION_EXECUTION_TARGET_PARTITIONS", "2")
        // By default the allocator maps 1 GiB at a time.
        .env("MIMALLOC_ARENA_RESERVE", "64MiB")
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .envs(variables.iter().copied())
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(TIME_LIMIT, child).await;
    let output = output.unwrap_or_else(|_| panic!("too slow: {script:.80}"));
    let output = output.unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    (output.status.code(), errors)
}

async fn folder_with_table() -> TempDir {
    let folder = TempDir::new().unwrap();
    let (code, errors) = run(&folder, "CREATE TABLE t AS SELECT 1 AS n", &[]).await;
    assert_eq!(code, Some(0), "{errors}");
    folder
}

async fn assert_refused(
    folder: &TempDir,
    sql: &str,
    variables: &[(&str, &str)],
    refusal: &str,
) -> String {
    let (code, errors) = run(folder, sql, variables).await;
    assert!(
        code == Some(1) && errors.contains(refusal) && !errors.contains("Internal error"),
        "{sql:.80}: exit code {code:?}: {errors:.300}"
    );
    errors
}

#[tokio::test]
async fn the_cap_stops_a_large_allocation() {
    let sql = "SELECT length(repeat('x', 2000000000))";
    let (code, errors) = run(&TempDir::new().unwrap(), sql, &[]).await;
    assert!(
        code != Some(0) && errors.contains("memory allocation"),
        "{code:?}: {errors:.300}"
    );
}

#[tokio::test]
async fn statements_past_a_limit_are_refused() {
    let folder = folder_with_table().await;
    for (sql, refusal) in past_a_limit() {
        // The shell words the parser's errors in its own way.
        let refusal = match refusal {
            "SQL error" => "syntax error",
            "RecursionLimitExceeded" => "nested too deeply",
            other => other,
        };
        assert_refused(&folder, &sql, &[], refusal).await;
    }
}

#[tokio::test]
async fn huge_fixed_size_types_are_refused() {
    let folder = folder_with_table().await;
    for sql in [
        "CREATE TABLE u (v FLOAT[2000000000]); INSERT INTO u VALUES (NULL)",
        "CREATE TABLE u (v FLOAT[50000][50000]) AS VALUES (NULL)",
        "CREATE TABLE u (a FLOAT[6000000], b FLOAT[6000000])",
        "CREATE TABLE u (s STRUCT<v FLOAT[2000000000]>)",
        "CREATE TABLE u AS SELECT NULL::FLOAT[2000000000] AS v",
        "CREATE EXTERNAL TABLE u (v FLOAT[2000000000]) STORED AS LANCE LOCATION 'u.lance'",
        "ALTER TABLE t ADD COLUMN v FLOAT[2000000000]",
        "ALTER TABLE t ALTER COLUMN n TYPE FLOAT[2000000000] USING NULL",
        "SELECT CAST(NULL AS FLOAT[10000001])",
        "SELECT TRY_CAST([NULL] AS FLOAT[2000000000][])",
        "SELECT arrow_cast(NULL, 'FixedSizeBinary(2000000000)')",
        "SELECT arrow_try_cast(NULL, 'FixedSizeList(50000 x FixedSizeList(50000 x Int8))')",
        "PREPARE p(FLOAT[2000000000]) AS SELECT $1; EXECUTE p(NULL)",
        "SELECT * FROM lance_fragments('t', filter => 'NULL::FLOAT[2000000000] IS NULL')",
    ] {
        assert_refused(&folder, sql, &[], "the limit is 10000000;").await;
    }
    let negative = "SELECT arrow_cast(NULL, 'FixedSizeList(-1 x Int8)')";
    assert_refused(&folder, negative, &[], "size -1").await;

    let at_the_limit = "CREATE TABLE u (v FLOAT[10000000]); INSERT INTO u VALUES (NULL)";
    let (code, errors) = run(&folder, at_the_limit, &[]).await;
    assert_eq!(code, Some(0), "{errors:.300}");
}

#[tokio::test]
async fn a_disabled_optimizer_is_named() {
    let folder = folder_with_table().await;
    for sql in [
        "DELETE FROM t WHERE n = 1",
        "PREPARE p AS UPDATE t SET n = 2; EXECUTE p",
    ] {
        let script = format!("SET datafusion.optimizer.max_passes = 0; {sql}");
        let errors = assert_refused(&folder, &script, &[], "max_passes = 0").await;
        assert!(!errors.contains("install_lance"), "{errors}");
    }
}

#[cfg(feature = "s3")]
#[tokio::test]
async fn storage_options_that_fit_no_request_are_refused() {
    let folder = TempDir::new().unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let statement = |changed: &str, value: &str| {
        let mut options = std::collections::BTreeMap::from([
            ("aws_endpoint", endpoint.as_str()),
            ("aws_region", "us-east-1"),
            ("aws_access_key_id", "id"),
            ("aws_secret_access_key", "secret"),
            ("allow_http", "true"),
        ]);
        options.insert(changed, value);
        let options: Vec<_> = (options.iter())
            .map(|(key, value)| format!("{key} '{value}'"))
            .collect();
        let options = options.join(", ");
        [
            format!(
                "CREATE EXTERNAL TABLE e STORED AS LANCE LOCATION 's3://bucket/t.lance' OPTIONS ({options})"
            ),
            format!("COPY (SELECT 1 AS n) TO 's3://bucket/t.lance' OPTIONS ({options})"),
        ]
    };
    for (key, value) in [
        ("aws_session_token", "hunter2\nx"),
        ("aws_access_key_id", "hunter2\r"),
        ("aws_region", "hunter2 x"),
        ("aws_endpoint", &format!("{endpoint}/hunter2 x")),
    ] {
        for sql in statement(key, value) {
            let errors = assert_refused(&folder, &sql, &[], &format!("storage option {key}")).await;
            assert!(!errors.contains("hunter2"), "{errors}");
        }
    }
    let [sql, _] = statement("allow_http", "true");
    let variable = [("AWS_SESSION_TOKEN", "hunter2\n")];
    assert_refused(&folder, &sql, &variable, "variable AWS_SESSION_TOKEN").await;

    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err(), "a request was sent");
}
