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

use crate::{Dataset, WriteDestination, WriteParams, write};

/// Methods that this crate adds to [`DataFrame`].
pub trait DataFrameExt: sealed::Sealed {
    /// Runs the query and yields each distinct value of `partition_columns` with its rows.
    ///
    /// The rows must be sorted by those columns, each in either direction: by an `ORDER BY`, or
    /// because the table is stored that way. Nothing is sorted here. A key that arrives out of
    /// order ends the stream with an error that names it.
    ///
    /// Names are matched exactly, without SQL's case folding.
    fn group_by_stream(
        self,
        partition_columns: &[&str],
    ) -> BoxFuture<'static, Result<BatchStreamGrouper>>;

    /// Runs the query and writes its rows to `destination` as one new version. An `ORDER BY` is
    /// kept in storage. Without `params`, the dataset must not exist yet.
    fn write_lance<'a>(
        self,
        destination: impl Into<write::Destination<'a>>,
        params: Option<WriteParams>,
    ) -> BoxFuture<'a, Result<Dataset>>;
}

impl DataFrameExt for DataFrame {
    fn group_by_stream(
        self,
        partition_columns: &[&str],
    ) -> BoxFuture<'static, Result<BatchStreamGrouper>> {
        let keys = key_positions(&self, partition_columns);
        Box::pin(async move {
            let keys = keys?;
            let (input, reservation) = input::execute_in_order(self).await?;
            BatchStreamGrouper::try_new(input, keys, reservation)
        })
    }

    fn write_lance<'a>(
        self,
        destination: impl Into<write::Destination<'a>>,
        params: Option<WriteParams>,
    ) -> BoxFuture<'a, Result<Dataset>> {
        write_frame(self, destination.into().0, params)
    }
}

/// Not generic, so that callers do not compile the write again.
fn write_frame(
    frame: DataFrame,
    destination: WriteDestination<'_>,
    params: Option<WriteParams>,
) -> BoxFuture<'_, Result<Dataset>> {
    Box::pin(write::write_dataframe(frame, destination, params))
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

mod sealed {
    /// Lets the trait gain methods without breaking anyone.
    pub trait Sealed {}

    impl Sealed for datafusion::dataframe::DataFrame {}
}
