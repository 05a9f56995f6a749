//! What a statement hands to its transaction to commit.

use std::sync::Arc;

use datafusion::common::Result;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::transaction::Operation;

use super::cloned::ClonedVersion;
use super::staged_files::StagedFiles;

/// What must be as the change read it, in the version that it is committed on top of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dependency {
    /// It is the same table, and not one created later in its place.
    Identity,
    /// That, and it has the same columns.
    Schema,
    /// Those, and it has the same fragments.
    AllRows,
}

/// A change whose files have been staged.
pub(crate) trait Change: Send {
    /// What the transaction checks for it. Checks of single fragments belong in
    /// [`Self::operation`].
    fn dependency(&self) -> Dependency;

    /// Whether an earlier commit has already made this change.
    fn is_committed<'a>(&'a mut self, _latest: &'a Arc<Dataset>) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move { Ok(false) })
    }

    /// The operation that creates the table, for a change that can do that.
    fn creation(&self) -> Option<Operation> {
        None
    }

    /// The manifest that creates the table, if that is a copy of another table's.
    fn as_clone(&self) -> Option<&ClonedVersion> {
        None
    }

    /// The operation that makes the change on top of `latest`, or `None` if it changes nothing.
    ///
    /// It is called again after each lost race, and the next race is lost if it is slow. So it
    /// should keep its work from one call to the next.
    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        staged: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>>;
}

/// An operation that is right on top of any version of the table.
impl Change for Operation {
    fn dependency(&self) -> Dependency {
        Dependency::Identity
    }

    fn operation<'a>(
        &'a mut self,
        _: &'a Arc<Dataset>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move { Ok(Some(self.clone())) })
    }
}
