//! The node that publishes staged fragments as one version, and answers with the row count.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, PlanProperties, collect,
};
use lance::Dataset;

use super::commit::{commit, publish};
use super::insertion::{Insertion, Part};
use super::job::{
    COUNT, Job, count_row, final_properties, fragments_from_rows, only_child, row_count,
    share_ledger,
};
use super::ledger::Ledger;
use super::spec::Mode;

#[derive(Debug, Clone)]
pub(super) struct LanceCommitExec {
    pub(super) job: Job,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl LanceCommitExec {
    pub(super) fn new(job: Job, input: Arc<dyn ExecutionPlan>) -> Self {
        let properties = final_properties(&COUNT, 1);
        Self {
            job,
            input,
            properties,
        }
    }

    /// Returns the number of rows written, and a version that has them.
    pub(super) async fn run(self, context: Arc<TaskContext>) -> Result<(u64, Arc<Dataset>)> {
        let target = self.job.target(&context).await?;
        let mut ledger = Ledger::new(&target);
        let context = match self.job {
            Job::Planned(_) => share_ledger(&context, &ledger),
            Job::Decoded(_) => context,
        };
        let rows = collect(self.input, context).await;
        let fragments = match rows.and_then(|rows| fragments_from_rows(&rows)) {
            Ok(fragments) => fragments,
            Err(error) => return ledger.settle(Err(error)).await,
        };
        let count = row_count(&fragments);
        let dataset = match &self.job {
            Job::Planned(_) => {
                commit(&target, &mut Insertion::fresh(&target, fragments), ledger).await?
            }
            Job::Decoded(spec) => {
                let part = Part {
                    id: spec.id.clone(),
                    fragments,
                    absent_through: Some(spec.basis.map_or(0, |basis| basis.version)),
                };
                publish(
                    &target,
                    &spec.id,
                    &mut Insertion::new(&target, vec![part]),
                    &mut ledger,
                )
                .await?
            }
        };
        Ok((count, dataset))
    }
}

impl DisplayAs for LanceCommitExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = match self.job.spec().mode {
            Mode::Create => "create",
            Mode::Append => "append",
            Mode::Redefine => "replace table",
            Mode::Overwrite => "overwrite",
        };
        match format {
            DisplayFormatType::TreeRender => write!(f, "mode={mode}"),
            _ => write!(f, "LanceCommitExec: mode={mode}"),
        }
    }
}

impl ExecutionPlan for LanceCommitExec {
    fn name(&self) -> &str {
        "LanceCommitExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        vec![Distribution::SinglePartition]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(self.job.clone(), only_child(children)?)))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let committed = Box::pin(self.clone().run(context));
        let count = futures::stream::once(async { count_row(committed.await?.0) });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            count,
        )))
    }
}
