//! What REPLACE WHERE does with parameters and beside other writers.

use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use datafusion::scalar::ScalarValue;
use datafusion_lance::{SessionContextExt, SqlStatement};

use super::scratch::*;

const CREATE: &str = "CREATE TABLE t AS SELECT value AS id FROM range(4)";

/// Plans `first`, runs `other`, and then runs that plan.
async fn overtaken(
    context: &SessionContext,
    first: &str,
    other: &str,
) -> datafusion::error::Result<Vec<i64>> {
    run_all(context, &[CREATE]).await;
    let frame = context.lance_sql(first).await?;
    let plan = frame.create_physical_plan().await?;
    run_all(context, &[other]).await;
    collect(plan, context.task_ctx()).await?;
    Ok(numbers(context, "SELECT id FROM t").await)
}

#[tokio::test]
async fn parameters_are_numbered_as_they_are_written() {
    let table = Scratch::new();
    let context = catalog(&table).await;
    run_all(&context, &[CREATE]).await;
    let load = SqlStatement::new("INSERT INTO t REPLACE WHERE id > ? VALUES (?)");
    let load = load.with_parameters(vec![ScalarValue::from(1_i64), ScalarValue::from(9_i64)]);
    assert_eq!(load.run(&context).await.unwrap().rows_changed, Some(1));
    assert_eq!(numbers(&context, "SELECT id FROM t").await, [0, 1, 9]);
}

#[tokio::test]
async fn rows_that_arrive_during_a_load_are_replaced_too() {
    let table = Scratch::new();
    let (load, other) = (
        "INSERT INTO t REPLACE WHERE id > 1 VALUES (9)",
        "INSERT INTO t VALUES (-1), (5)",
    );
    let ids = overtaken(&catalog(&table).await, load, other).await;
    assert_eq!(ids.unwrap(), [-1, 0, 1, 9]);
}

#[tokio::test]
async fn a_load_that_reads_its_table_does_not_undo_a_change() {
    let table = Scratch::new();
    let (load, other) = (
        "INSERT INTO t REPLACE WHERE id > 1 SELECT id * 10 FROM t WHERE id > 1",
        "DELETE FROM t WHERE id = 3",
    );
    assert_conflict(overtaken(&catalog(&table).await, load, other).await);
}

/// Were the load an append, the UPDATE would come before it, and the load would have removed row 12.
#[tokio::test]
async fn a_load_that_removes_nothing_is_still_no_append() {
    let table = Scratch::new();
    let (update, load) = (
        "UPDATE t SET id = id + 10 WHERE id > 1",
        "INSERT INTO t REPLACE WHERE id > 5 VALUES (9)",
    );
    let ids = overtaken(&catalog(&table).await, update, load).await;
    assert_eq!(ids.unwrap(), [0, 1, 12, 13, 19]);
}
