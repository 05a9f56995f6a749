//! What another writer can do between staging and commit. Lance's own commit gets each of these
//! wrong.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion_lance::{CommitBuilder, Error, InsertBuilder, LanceTableProvider, WriteMode};
use futures::future::join_all;
use lance::dataset::{ColumnAlteration, NewColumnTransform};

use super::scratch::*;
use super::transactions::staged;

fn one(value: i32) -> ArrayRef {
    Arc::new(Int32Array::from(vec![value]))
}

#[tokio::test(flavor = "multi_thread")]
async fn of_racing_creates_one_wins_and_racing_appends_all_stay() {
    for round in 0..10 {
        let (table, how) = (
            Arc::new(Scratch::new()),
            [WriteMode::Create, WriteMode::Append][round % 2],
        );
        let writers = (0..4).map(|id| {
            let table = Arc::clone(&table);
            datafusion::common::runtime::SpawnedTask::spawn(async move {
                table.write(how, ids([id])).await
            })
        });
        let results = join_all(writers).await.into_iter().map(Result::unwrap);
        let winners: Vec<_> = (0..)
            .zip(results)
            .filter_map(|(id, result)| result.ok().map(|_| id))
            .collect();
        assert_eq!(winners.len(), if round % 2 == 0 { 1 } else { 4 });
        assert_eq!(sorted(table.column("id").await), winners);
    }
}

#[tokio::test]
async fn a_create_that_was_staged_first_and_commits_second_is_a_conflict() {
    let table = Scratch::new();
    let late = staged(&table, WriteMode::Create, &[1]).await;
    table.write(WriteMode::Create, ids([2])).await.unwrap();
    assert_conflict(CommitBuilder::new(&table.uri).execute(late).await);
    assert_eq!(table.column("id").await, [2]);
}

#[tokio::test]
async fn an_append_meets_changed_columns() {
    let add_c = || {
        NewColumnTransform::AllNulls(Arc::new(Schema::new(vec![Field::new(
            "c",
            DataType::Int32,
            true,
        )])))
    };
    for change in ["cast", "drop and add", "add"] {
        let (table, append) = (Scratch::new(), mode(WriteMode::Append));
        let mut other = table
            .write(WriteMode::Create, batch([("a", one(1)), ("b", one(2))]))
            .await
            .unwrap();
        let builder = InsertBuilder::new(&table.uri).with_params(&append);
        let transaction = builder
            .execute_uncommitted(vec![batch([("a", one(3)), ("b", one(4))])])
            .await
            .unwrap();
        if change == "cast" {
            let cast = ColumnAlteration::new("b".into()).cast_to(DataType::Int64);
            other.alter_columns(&[cast]).await.unwrap();
        } else {
            if change == "drop and add" {
                other.drop_columns(&["b"]).await.unwrap();
            }
            other.add_columns(add_c(), None, None).await.unwrap();
        }
        let committed = CommitBuilder::new(&table.uri).execute(transaction).await;
        let rows = table.rows().await;
        if change == "add" {
            committed.unwrap();
            assert_eq!(
                (
                    rows.num_rows(),
                    rows["b"].null_count(),
                    rows["c"].null_count()
                ),
                (2, 0, 2)
            );
        } else {
            assert_conflict(committed);
            assert_eq!(rows.num_rows(), 1);
        }
    }
}

#[tokio::test]
async fn an_old_handle_cannot_write_to_a_table_that_was_made_again() {
    for later_versions in 0..3 {
        let table = Scratch::with_ids([1]).await;
        let old = Arc::new(table.write(WriteMode::Append, ids([2])).await.unwrap());
        let transaction = staged(&table, WriteMode::Append, &[3]).await;
        std::fs::remove_dir_all(&table.uri).unwrap();
        let append = mode(WriteMode::Append);
        let through_old = InsertBuilder::new(old).with_params(&append);
        assert_conflict(through_old.execute(vec![ids([4])]).await);

        for _ in 0..=later_versions {
            table.write(WriteMode::Append, ids([9])).await.unwrap();
        }
        assert_conflict(through_old.execute(vec![ids([4])]).await);
        assert_conflict(CommitBuilder::new(&table.uri).execute(transaction).await);
        assert_eq!(table.column("id").await, vec![9; later_versions + 1]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_transaction_committed_by_several_at_once_counts_once() {
    let table = Scratch::with_ids([0]).await;
    let transaction = staged(&table, WriteMode::Append, &[1]).await;
    let commits = (0..4).map(|_| CommitBuilder::new(&table.uri).execute(transaction.clone()));
    for committed in join_all(commits).await {
        assert_eq!(committed.unwrap().version_id(), 2);
    }
    assert_eq!(table.column("id").await, [0, 1]);
}

#[tokio::test]
async fn a_repeat_whose_version_is_gone_has_an_unknown_outcome() {
    let table = Scratch::with_ids([0]).await;
    let transaction = staged(&table, WriteMode::Append, &[1]).await;
    let committed = CommitBuilder::new(&table.uri)
        .execute(transaction.clone())
        .await
        .unwrap();
    table.write(WriteMode::Overwrite, ids([9])).await.unwrap();
    std::fs::remove_file(format!("/{}", committed.manifest_location().path)).unwrap();
    let error = CommitBuilder::new(&table.uri)
        .execute(transaction)
        .await
        .unwrap_err();
    assert!(
        matches!(Error::find(&error), Some(Error::OutcomeUnknown { .. })),
        "{error}"
    );
    assert_eq!(table.column("id").await, [9]);
}

#[tokio::test]
async fn a_staged_file_that_is_missing_or_short_is_refused() {
    let table = Scratch::with_ids([0]).await;
    let transaction = staged(&table, WriteMode::Append, &[1]).await;
    let file = format!(
        "{}/data/{}",
        table.uri,
        transaction.fragments()[0].files[0].path
    );
    std::fs::write(&file, "short").unwrap();
    assert_error(
        CommitBuilder::new(&table.uri)
            .execute(transaction.clone())
            .await,
        "changed in size",
    );
    std::fs::remove_file(&file).unwrap();
    assert_error(
        CommitBuilder::new(&table.uri).execute(transaction).await,
        "has been removed",
    );
    assert_eq!(table.version().await, 1);
}

#[tokio::test]
async fn an_empty_manifest_is_named_with_the_last_good_version() {
    let table = Scratch::with_ids([0]).await;
    let context = table.session().await;
    let newest = table.write(WriteMode::Append, ids([1])).await.unwrap();
    let manifest = &newest.manifest_location().path;
    std::fs::write(format!("/{manifest}"), "").unwrap();
    for expected in [manifest.filename().unwrap(), "last good version is 1"] {
        assert_error(LanceTableProvider::open(&table.uri).await, expected);
        assert_error(run(&context, "SELECT * FROM t").await, expected);
        assert_error(table.write(WriteMode::Append, ids([2])).await, expected);
    }
    std::fs::remove_file(format!("/{manifest}")).unwrap();
    assert_eq!(table.column("id").await, [0]);
}
