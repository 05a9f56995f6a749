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

use super::write_state::{
    COUNT, WriteState, count_row, final_properties, fragments_from_rows, only_child,
    share_staged_files,
};
use crate::transaction::{Insertion, Mode, Part, WriteTransaction, row_count};

#[derive(Debug, Clone)]
pub(crate) struct LanceCommitExec {
    pub(crate) state: WriteState,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl LanceCommitExec {
    pub(crate) fn new(state: WriteState, input: Arc<dyn ExecutionPlan>) -> Self {
        let properties = final_properties(&COUNT, 1);
        Self {
            state,
            input,
            properties,
        }
    }

    /// Returns the number of rows written, and a version that has them.
    pub(crate) async fn run(self, context: Arc<TaskContext>) -> Result<(u64, Arc<Dataset>)> {
        let target = self.state.target(&context).await?;
        let (transaction, context, absent_through) = match &self.state {
            WriteState::Planned(_) => {
                let transaction = WriteTransaction::begin(&target);
                let context = share_staged_files(&context, transaction.staged_files());
                (transaction, context, None)
            }
            // This task may be a retry of one that has committed.
            WriteState::Decoded(spec) => {
                let read = spec.read_version.map_or(0, |read| read.version);
                (WriteTransaction::resume(&target), context, Some(read))
            }
        };
        let rows = collect(self.input, context).await;
        let fragments = rows.and_then(|rows| fragments_from_rows(&rows));
        let count = fragments.as_deref().map_or(0, row_count);
        let insertion = fragments.map(|fragments| {
            let part = Part {
                id: target.spec.id.clone(),
                fragments,
                absent_through,
            };
            Insertion::new(&target, vec![part])
        });
        let (dataset, _) = transaction.commit(insertion).await?;
        Ok((count, dataset))
    }
}

impl DisplayAs for LanceCommitExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = match self.state.spec().mode {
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
        Ok(Arc::new(Self::new(
            self.state.clone(),
            only_child(children)?,
        )))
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
