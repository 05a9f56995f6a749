//! `group_by_stream`: a sorted query as a stream of groups, one in memory at a time.
//!
//! `input` runs the query so that its rows arrive in order, `order` checks that they do, and
//! `grouper` cuts them into groups.

mod grouper;
mod input;
mod order;

use datafusion::common::{Column, plan_err};
use datafusion::dataframe::DataFrame;
use datafusion::error::Result;
use futures::future::BoxFuture;

pub use grouper::BatchStreamGrouper;

pub(crate) fn group_by_stream(
    frame: DataFrame,
    partition_columns: &[&str],
) -> BoxFuture<'static, Result<BatchStreamGrouper>> {
    let keys = key_positions(&frame, partition_columns);
    Box::pin(async move {
        let keys = keys?;
        let (input, reservation) = input::execute_in_order(frame).await?;
        BatchStreamGrouper::try_new(input, keys, reservation)
    })
}

fn key_positions(frame: &DataFrame, names: &[&str]) -> Result<Vec<usize>> {
    if names.is_empty() {
        return plan_err!("group_by_stream needs at least one partition column");
    }
    let schema = frame.schema();
    let position = |name: &&str| {
        let found = schema.qualified_field_with_unqualified_name(name)?;
        schema.index_of_column(&Column::from(found))
    };
    names.iter().map(position).collect()
}
