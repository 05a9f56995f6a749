//! Files that VACUUM and DROP TABLE have to find outside a table's versions and folder.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_lance::{InsertBuilder, WriteMode, WriteParams};
use futures::StreamExt;

use super::scratch::*;

fn copy_folder(from: &Path, to: &Path) {
    for file in files_under(from) {
        let copy = to.join(Path::new(&file).strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        // A temporary file of the write in progress may just have been renamed.
        let _ = fs::copy(&file, copy);
    }
}

#[tokio::test]
async fn a_killed_drop_is_finished() {
    for statement in ["DROP TABLE IF EXISTS gone", "VACUUM t"] {
        let table = Scratch::with_ids([1]).await;
        let hidden = table
            .folder
            .path()
            .join(format!(".dropped-{}", uuid::Uuid::new_v4()));
        copy_folder(Path::new(&table.uri), &hidden);
        run_all(&catalog(&table).await, &[statement]).await;
        assert!(!hidden.exists(), "{statement}");
        assert_eq!(table.column("id").await, [1]);
    }
}

#[tokio::test]
async fn a_killed_create_is_cleared_and_one_in_progress_is_spared() {
    const ROWS: i64 = 20_000;
    let table = Scratch::new();
    let context = catalog(&table).await;
    let (sender, receiver) = futures::channel::mpsc::unbounded();
    let rows = RecordBatchStreamAdapter::new(ids([0]).schema(), receiver.map(Ok));
    let params = WriteParams {
        max_rows_per_file: 5_000,
        ..mode(WriteMode::Create)
    };
    let builder = InsertBuilder::new(&table.uri).with_params(&params);
    let rows: datafusion::execution::SendableRecordBatchStream = Box::pin(rows);
    let meanwhile = async {
        sender.unbounded_send(ids(0..ROWS)).unwrap();
        let started = Instant::now();
        while !table.files().iter().any(|file| file.ends_with(".lance")) {
            assert!(
                started.elapsed() < Duration::from_secs(60),
                "no file was written"
            );
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        for (name, statement) in [("a", "DROP TABLE IF EXISTS a"), ("b", "VACUUM b")] {
            // A copy is what a killed process leaves: the same files, and no lock.
            let killed = table.folder.path().join(format!("{name}.lance"));
            copy_folder(Path::new(&table.uri), &killed);
            run_all(&context, &[statement]).await;
            assert!(!killed.exists(), "{statement}: {:?}", files_under(&killed));
        }
        run_all(
            &context,
            &[
                "DROP TABLE IF EXISTS t",
                "VACUUM t WITH (delete_unverified = true)",
            ],
        )
        .await;
        sender.close_channel();
    };
    let (created, ()) = tokio::join!(builder.execute_stream(rows), meanwhile);
    created.unwrap();
    assert_eq!(table.column("id").await, Vec::from_iter(0..ROWS));
}

#[tokio::test]
async fn files_staged_for_a_later_commit_go_only_on_request() {
    let table = Scratch::new();
    let context = catalog(&table).await;
    InsertBuilder::new(&table.uri)
        .execute_uncommitted(vec![ids([1])])
        .await
        .unwrap();
    let staged = table.files();
    run_all(&context, &["DROP TABLE IF EXISTS t", "VACUUM t"]).await;
    assert_eq!(table.files(), staged);
    run_all(&context, &["VACUUM t WITH (delete_unverified = true)"]).await;
    assert!(!Path::new(&table.uri).exists());
}

#[tokio::test]
async fn files_in_other_bases_are_maintained_by_their_table_alone() {
    let (table, base) = (Scratch::new(), tempfile::tempdir().unwrap());
    let context = catalog(&table).await;
    let create = |name: &str| {
        let base = base.path().display();
        format!(
            "CREATE TABLE {name} WITH (initial_bases = 'b={base}', target_bases = '1') AS SELECT 1 AS id"
        )
    };
    let in_base = || files_under(base.path()).len();
    run_all(
        &context,
        &[
            &create("neighbour"),
            &create("t"),
            "INSERT INTO t VALUES (2)",
            "OPTIMIZE t",
        ],
    )
    .await;
    assert_eq!(in_base(), 4);
    assert!(files_under(&Path::new(&table.uri).join("data")).is_empty());

    copy_folder(
        Path::new(&table.uri),
        &table.folder.path().join("twin.lance"),
    );
    run_all(
        &context,
        &[
            "VACUUM twin WITH (retain_n_versions = 1)",
            "DROP TABLE twin",
        ],
    )
    .await;
    assert_eq!(in_base(), 4);

    run_all(&context, &["VACUUM t WITH (retain_n_versions = 1)"]).await;
    assert_eq!((in_base(), table.column("id").await), (2, vec![1, 2]));
    run_all(&context, &["DROP TABLE t"]).await;
    assert_eq!(in_base(), 1);
    assert_eq!(numbers(&context, "SELECT id FROM neighbour").await, [1]);
}
