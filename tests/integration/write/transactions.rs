//! The Rust API in two phases.

use std::sync::Arc;

use arrow::array::{RecordBatchIterator, StringArray};
use datafusion_lance::{
    CommitBuilder, DataFrameExt, Dataset, InsertBuilder, Transaction, WriteMode, write_dataset,
};

use super::scratch::*;

/// Stages `values`, and passes the transaction through bytes as another process would.
pub(super) async fn staged(table: &Scratch, how: WriteMode, values: &[i64]) -> Transaction {
    let (params, rows) = (mode(how), vec![ids(values.iter().copied())]);
    let transaction = InsertBuilder::new(&table.uri)
        .with_params(&params)
        .execute_uncommitted(rows)
        .await;
    Transaction::from_bytes(&transaction.unwrap().to_bytes().unwrap()).unwrap()
}

#[tokio::test]
async fn every_kind_of_source_and_destination() {
    let table = Scratch::new();
    let reader = |values| RecordBatchIterator::new([Ok(ids(values))], ids([]).schema());
    let handle = Arc::new(write_dataset(reader([1]), &table.uri, None).await.unwrap());
    assert_error(
        write_dataset(reader([9]), &table.uri, None).await,
        "already exists",
    );

    let append = mode(WriteMode::Append);
    let stream = session()
        .read_batch(ids([2]))
        .unwrap()
        .execute_stream()
        .await
        .unwrap();
    let builder = InsertBuilder::new(handle).with_params(&append);
    builder.execute_stream(stream).await.unwrap();
    builder.execute_stream(reader([3])).await.unwrap();
    let newest = builder
        .execute(vec![ids([4]), ids([]), ids([5])])
        .await
        .unwrap();
    assert_eq!(integers(&read(&newest.scan()).await, "id"), [1, 2, 3, 4, 5]);
    assert_eq!(newest.version_id(), 4);
    assert_error(builder.execute(vec![]).await, "no batches");

    let names = batch([("name", Arc::new(StringArray::from(vec!["a"])) as _)]);
    assert_error(
        builder.execute(vec![ids([6]), names.clone()]).await,
        "same columns",
    );
    table
        .write(WriteMode::Overwrite, names.clone())
        .await
        .unwrap();
    assert_eq!(table.rows().await, names);
}

#[tokio::test]
async fn an_object_store_path_is_a_destination() {
    // Such a path starts at the working directory, and cannot leave it.
    let folder = tempfile::tempdir_in(".").unwrap();
    let name = folder.path().file_name().unwrap().to_str().unwrap();
    let path = object_store::path::Path::from(name).join("t.lance");
    let staged = InsertBuilder::new(&path)
        .execute_uncommitted(vec![ids([1])])
        .await;
    CommitBuilder::new(&path)
        .execute(staged.unwrap())
        .await
        .unwrap();
    let stored = Dataset::open(folder.path().join("t.lance").to_str().unwrap()).await;
    assert_eq!(integers(&read(&stored.unwrap().scan()).await, "id"), [1]);
}

#[tokio::test]
async fn a_frame_is_written_in_its_order() {
    let (table, context) = (Scratch::new(), session());
    let sql = "SELECT value AS id FROM range(20000) ORDER BY value DESC";
    let frame = context.sql(sql).await.unwrap();
    frame.clone().write_lance(&table.uri, None).await.unwrap();
    assert_error(
        frame.clone().write_lance(&table.uri, None).await,
        "already exists",
    );
    let appended = frame
        .write_lance(&table.uri, Some(mode(WriteMode::Append)))
        .await;
    assert_eq!(appended.unwrap().version_id(), 2);
    assert!(table.column("id").await == Vec::from_iter((0..20_000).rev()).repeat(2));
}

#[tokio::test]
async fn many_transactions_commit_as_one_version_in_every_mode() {
    let table = Scratch::new();
    for (how, version, expected) in [
        (WriteMode::Create, 1, vec![1, 2, 3]),
        (WriteMode::Append, 2, vec![1, 2, 3, 1, 2, 3]),
        (WriteMode::Overwrite, 3, vec![1, 2, 3]),
    ] {
        let mut all = vec![];
        for values in [&[1, 2][..], &[], &[3]] {
            all.push(staged(&table, how, values).await);
        }
        assert_eq!((all[0].num_rows(), all[0].read_version()), (2, version - 1));
        for _ in 0..2 {
            let committed = CommitBuilder::new(&table.uri)
                .execute_batch(all.clone())
                .await
                .unwrap();
            assert_eq!(
                (committed.version_id(), table.column("id").await),
                (version, expected.clone())
            );
        }
    }
    let mixed = vec![
        staged(&table, WriteMode::Append, &[1]).await,
        staged(&table, WriteMode::Overwrite, &[1]).await,
    ];
    assert_error(
        CommitBuilder::new(&table.uri).execute_batch(mixed).await,
        "same write mode",
    );
    assert_error(
        CommitBuilder::new(&table.uri).execute_batch(vec![]).await,
        "no transactions",
    );
}

#[tokio::test]
async fn a_transaction_counts_once_in_whatever_company() {
    let table = Scratch::with_ids([0]).await;
    let (one, two) = (
        staged(&table, WriteMode::Append, &[1]).await,
        staged(&table, WriteMode::Append, &[2]).await,
    );
    let commit = CommitBuilder::new(&table.uri);
    commit
        .clone()
        .execute_batch(vec![one.clone(), one.clone()])
        .await
        .unwrap();
    commit
        .clone()
        .execute_batch(vec![one.clone(), two.clone()])
        .await
        .unwrap();
    assert_eq!(table.column("id").await, [0, 1, 2]);

    // Even when its rows have gone since.
    table.write(WriteMode::Overwrite, ids([9])).await.unwrap();
    commit.clone().execute(two).await.unwrap();
    assert_eq!(table.column("id").await, [9]);
}

#[tokio::test]
async fn aborting_removes_the_files_unless_they_are_committed() {
    let table = Scratch::new();
    let commit = CommitBuilder::new(&table.uri);
    commit
        .clone()
        .abort(staged(&table, WriteMode::Create, &[1]).await)
        .await
        .unwrap();
    assert_eq!(std::fs::read_dir(table.folder.path()).unwrap().count(), 0);

    let kept = staged(&table, WriteMode::Create, &[1]).await;
    commit.clone().execute(kept.clone()).await.unwrap();
    assert_error(commit.clone().abort(kept).await, "is committed");
    let dropped = staged(&table, WriteMode::Append, &[2]).await;
    commit.clone().abort(dropped.clone()).await.unwrap();
    assert_eq!(
        table
            .files()
            .iter()
            .filter(|file| file.ends_with(".lance"))
            .count(),
        1
    );
    assert_conflict(commit.execute(dropped).await);
    assert_eq!(table.column("id").await, [1]);
}

#[tokio::test]
async fn damaged_bytes_are_an_error() {
    let bytes = staged(&Scratch::new(), WriteMode::Create, &[1])
        .await
        .to_bytes()
        .unwrap();
    for position in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[position] ^= 1;
        assert!(Transaction::from_bytes(&flipped).is_err());
        assert!(Transaction::from_bytes(&bytes[..position]).is_err());
    }
}
