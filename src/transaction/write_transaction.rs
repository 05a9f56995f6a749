//! A write from its beginning to its commit or abort.

use std::sync::Arc;

use datafusion::common::Result;
use lance::Dataset;

use super::change::Change;
use super::commit::Committer;
use super::lease::{Activity, Lease};
use super::spec::new_id;
use super::staged_files::StagedFiles;
use super::target::Target;

/// Dropping it aborts it.
pub(crate) struct WriteTransaction {
    target: Arc<Target>,
    /// Names the commit in the table's history.
    id: String,
    /// Tells whoever finds files without a table whether their writer is still alive.
    lease: Option<Lease>,
    staged: StagedFiles,
}

impl WriteTransaction {
    pub(crate) fn begin(target: &Arc<Target>) -> Self {
        let creates = target.dataset.is_none();
        Self {
            target: Arc::clone(target),
            id: new_id(),
            lease: creates
                .then(|| Lease::local(&target.location, Activity::Create))
                .flatten(),
            staged: StagedFiles::new(target),
        }
    }

    /// Commits under the id of the target's spec, so that a repeated commit finds the first.
    pub(crate) fn resume(target: &Arc<Target>) -> Self {
        Self {
            id: target.spec.id.clone(),
            ..Self::begin(target)
        }
    }

    pub(crate) fn staged_files(&self) -> &StagedFiles {
        &self.staged
    }

    /// Commits the change that staging gave, and returns it with a version that has it. If staging
    /// or the commit fails, the staged files are removed, unless the outcome is unknown.
    pub(crate) async fn commit<C: Change>(
        mut self,
        staged: Result<C>,
    ) -> Result<(Arc<Dataset>, C)> {
        let committed = match staged {
            Ok(mut change) => {
                let committer = Committer::new(&self.target, &self.id, &mut self.staged);
                let dataset = Box::pin(committer.commit(&mut change)).await;
                dataset.map(|dataset| (dataset, change))
            }
            Err(error) => Err(self.target.explain(error).await),
        };
        self.finish(committed).await
    }

    /// Makes the staged files durable and leaves them for another transaction to commit. If staging
    /// failed, they are removed.
    pub(crate) async fn hand_over<T>(mut self, staged: Result<T>) -> Result<T> {
        let sealed = match staged {
            Ok(staged) => self.staged.seal().await.map(|()| staged),
            failed => failed,
        };
        self.finish(sealed).await
    }

    async fn finish<T>(self, result: Result<T>) -> Result<T> {
        drop(self.lease);
        self.staged.finish(result.is_ok()).await;
        result
    }
}
