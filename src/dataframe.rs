//! The methods that this crate adds to DataFusion's `DataFrame`.

use datafusion::dataframe::DataFrame;
use datafusion::error::Result;
use futures::future::BoxFuture;

use crate::builders::{self, Destination};
use crate::group::{self, BatchStreamGrouper};
use crate::{Dataset, WriteDestination, WriteParams};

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
        destination: impl Into<Destination<'a>>,
        params: Option<WriteParams>,
    ) -> BoxFuture<'a, Result<Dataset>>;
}

impl DataFrameExt for DataFrame {
    fn group_by_stream(
        self,
        partition_columns: &[&str],
    ) -> BoxFuture<'static, Result<BatchStreamGrouper>> {
        group::group_by_stream(self, partition_columns)
    }

    fn write_lance<'a>(
        self,
        destination: impl Into<Destination<'a>>,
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
    Box::pin(builders::write_dataframe(frame, destination, params))
}

mod sealed {
    /// Lets the trait gain methods without breaking anyone.
    pub trait Sealed {}

    impl Sealed for datafusion::dataframe::DataFrame {}
}
