//! `group_by_stream`: a sorted query as a stream of groups, one in memory at a time.
//!
//! `input` runs the query so that its rows arrive in order, `order` checks that they do, and
//! `grouper` cuts them into groups.

mod grouper;
mod input;
mod order;

use async_trait::async_trait;
use datafusion::common::{Column, plan_err};
use datafusion::dataframe::DataFrame;
use datafusion::error::Result;

pub use grouper::BatchStreamGrouper;

/// Methods that this crate adds to [`DataFrame`].
#[async_trait]
pub trait DataFrameExt: sealed::Sealed {
    /// Runs the query and yields each distinct value of `partition_columns` with its rows.
    ///
    /// The rows must be sorted by those columns, each in either direction: by an `ORDER BY`, or
    /// because the table is stored that way. Nothing is sorted here. A key that arrives out of
    /// order ends the stream with an error that names it.
    ///
    /// Names are matched exactly, without SQL's case folding.
    async fn group_by_stream(self, partition_columns: &[&str]) -> Result<BatchStreamGrouper>;
}

#[async_trait]
impl DataFrameExt for DataFrame {
    async fn group_by_stream(self, partition_columns: &[&str]) -> Result<BatchStreamGrouper> {
        if partition_columns.is_empty() {
            return plan_err!("group_by_stream needs at least one partition column");
        }
        let mut keys = Vec::new();
        for name in partition_columns {
            let found = self.schema().qualified_field_with_unqualified_name(name)?;
            keys.push(self.schema().index_of_column(&Column::from(found))?);
        }
        let (input, reservation) = input::execute_in_order(self).await?;
        BatchStreamGrouper::try_new(input, keys, reservation)
    }
}

mod sealed {
    /// Lets the trait gain methods without breaking anyone.
    pub trait Sealed {}

    impl Sealed for datafusion::dataframe::DataFrame {}
}
