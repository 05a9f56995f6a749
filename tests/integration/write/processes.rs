//! Separate `lance-sql` processes that race, are killed, and have few resources.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::scratch::*;

/// Runs `sql` with the tables of `folder`, printing one line for each result row.
pub(super) fn lance_sql(folder: &str, sql: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lance-sql"));
    command.args([folder, "-q", "--format", "ndjson", "-c", sql]);
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// Eight processes insert the numbers below 200, one to a statement.
pub(super) fn race(command: impl Fn(&str) -> Command) {
    let writers = (0..8).map(|writer| {
        let inserts = (0..25).map(|n| format!("INSERT INTO t VALUES ({});", writer * 25 + n));
        command(&inserts.collect::<String>()).spawn().unwrap()
    });
    let outputs = Vec::from_iter(writers)
        .into_iter()
        .map(|writer| writer.wait_with_output().unwrap());
    for output in Vec::from_iter(outputs) {
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}

#[tokio::test]
async fn eight_processes_insert_two_hundred_rows() {
    let table = Scratch::with_ids([]).await;
    race(|sql| lance_sql(table.folder.path().to_str().unwrap(), sql));
    assert_eq!(sorted(table.column("id").await), Vec::from_iter(0..200));
    assert_eq!(table.version().await, 201);
}

#[tokio::test]
async fn an_insert_that_is_killed_is_whole_or_absent() {
    let table = Scratch::create(&session(), "id BIGINT", "OPTIONS (max_rows_per_file '2')").await;
    let (mut random, mut acknowledged) = (StdRng::seed_from_u64(9), vec![]);
    for round in 0..100 {
        let insert = |id: i64| format!("INSERT INTO t VALUES ({id}), ({id}), ({id});");
        let ids = round * 100..(round + 1) * 100;
        let script = format!("SELECT 1; {}", ids.clone().map(insert).collect::<String>());
        let mut process = lance_sql(table.folder.path().to_str().unwrap(), &script)
            .spawn()
            .unwrap();
        // The first line says that it has started, and each later one acknowledges an insert.
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let started = lines.next();
        std::thread::sleep(Duration::from_micros(random.random_range(0..80_000)));
        process.kill().unwrap();
        process.wait().unwrap();
        assert!(started.is_some());
        acknowledged.extend(ids.take(lines.count()));
    }
    count(
        &table.session().await,
        "INSERT INTO t VALUES (-1), (-1), (-1)",
    )
    .await;
    let mut rows = BTreeMap::<i64, usize>::new();
    table
        .column("id")
        .await
        .into_iter()
        .for_each(|id| *rows.entry(id).or_default() += 1);
    assert!(rows.values().all(|count| *count == 3), "{rows:?}");
    assert!(acknowledged.iter().all(|id| rows.contains_key(id)));
}

#[cfg(unix)]
fn run_with_256_descriptors(table: &Scratch, memory_limit: &str, sql: &str) {
    let output = Command::new("sh")
        .args(["-c", "ulimit -n 256 && exec \"$@\"", "sh"])
        .arg(env!("CARGO_BIN_EXE_lance-sql"))
        .arg(table.folder.path())
        .args(["--memory-limit", memory_limit, "-c", sql])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[cfg(unix)]
#[tokio::test]
async fn only_so_many_large_partitions_have_an_open_file() {
    let clauses = "PARTITIONED BY (p) OPTIONS (sync_writes 'false', write_buffer_size '400000')";
    let table = Scratch::create(&session(), "p BIGINT", clauses).await;
    let sql = "SET datafusion.execution.target_partitions = 1; \
               INSERT INTO t SELECT value / 16384 % 300 FROM range(16384 * 600)";
    run_with_256_descriptors(&table, "8G", sql);
    let dataset = table.dataset().await;
    let rows = dataset.fragments().iter().map(|it| it.physical_rows);
    assert_eq!(Vec::from_iter(rows), [Some(2 * 16384); 300]);
}

#[cfg(unix)]
#[tokio::test]
async fn ten_thousand_interleaved_partitions_need_few_files_and_little_memory() {
    let clauses = "PARTITIONED BY (p) OPTIONS (sync_writes 'false', write_buffer_size '400000')";
    let table = Scratch::create(&session(), "p BIGINT", clauses).await;
    run_with_256_descriptors(
        &table,
        "512M",
        "INSERT INTO t SELECT value % 10000 FROM range(30000)",
    );
    let dataset = table.dataset().await;
    assert_eq!(dataset.count_fragments(), 10_000);
    assert!(
        dataset
            .fragments()
            .iter()
            .all(|fragment| fragment.physical_rows == Some(3))
    );
    let one = run(&table.session().await, "SELECT p FROM t WHERE p = 4242")
        .await
        .unwrap();
    assert_eq!(
        Vec::from_iter(one.iter().flat_map(|batch| integers(batch, "p"))),
        [4242; 3]
    );
}
