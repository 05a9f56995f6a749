//! The one node that runs a change to stored rows, from its input to its commit.
//!
//! It holds an open table and a session, so it runs in the process that planned it.

use std::fmt;
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::{Result, not_impl_err};
use datafusion::execution::config::SessionConfig;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::physical_expr::OrderingRequirements;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
    PlanProperties,
};
use futures::future::BoxFuture;

use super::input_order::InputOrder;
use super::write_state::{COUNT, count_row, final_properties, with_config};
use crate::transaction::Target;
use crate::writer::WriteMetrics;

/// What a statement does with the partitions of its input.
pub(crate) trait Action: Send + Sync {
    /// The statement's keyword.
    fn name(&self) -> &'static str;

    fn target(&self) -> &Target;

    /// Whether each partition has to yield the rows that it was planned with, in their order.
    fn reads_in_order(&self) -> bool {
        false
    }

    /// Commits the change, and returns the number of rows concerned.
    fn run<'a>(
        &'a self,
        inputs: Vec<SendableRecordBatchStream>,
        context: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> BoxFuture<'a, Result<u64>>;
}

#[derive(Clone)]
pub(crate) struct LanceChangeExec {
    action: Arc<dyn Action>,
    input: Option<Arc<dyn ExecutionPlan>>,
    order: InputOrder,
    /// The input is final, and hidden from the optimizer.
    sealed: bool,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl LanceChangeExec {
    pub(crate) fn new(
        action: impl Action + 'static,
        input: Option<Arc<dyn ExecutionPlan>>,
        order: InputOrder,
    ) -> Self {
        Self {
            action: Arc::new(action),
            input,
            order,
            sealed: false,
            properties: final_properties(&COUNT, 1),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    pub(crate) fn sealed(&self) -> Self {
        Self {
            sealed: true,
            ..self.clone()
        }
    }

    fn visible_input(&self) -> impl Iterator<Item = &Arc<dyn ExecutionPlan>> {
        self.input.iter().filter(|_| !self.sealed)
    }
}

/// Changes plan queries of their own, which takes more than the `Session` trait offers.
pub(crate) fn state_of(session: &dyn Session) -> Result<&SessionState> {
    match session.as_any().downcast_ref() {
        Some(state) => Ok(state),
        None => {
            not_impl_err!("changing the rows of a Lance table needs DataFusion's own SessionState")
        }
    }
}

fn without_work_stealing(mut config: SessionConfig) -> SessionConfig {
    config
        .options_mut()
        .execution
        .enable_file_stream_work_stealing = false;
    config
}

impl fmt::Debug for LanceChangeExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for LanceChangeExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, uri) = (self.action.name(), self.action.target().uri());
        match format {
            DisplayFormatType::TreeRender => write!(f, "statement={name}\ntable={uri}"),
            _ => write!(f, "LanceChangeExec: statement={name}, table={uri}"),
        }
    }
}

impl ExecutionPlan for LanceChangeExec {
    fn name(&self) -> &str {
        "LanceChangeExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.visible_input().collect()
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        self.visible_input()
            .map(|_| self.order.distribution())
            .collect()
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        self.visible_input()
            .map(|input| self.order.requirement(input))
            .collect()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        self.visible_input().map(|_| false).collect()
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self {
            input: children.pop().or_else(|| self.input.clone()),
            metrics: ExecutionPlanMetricsSet::new(),
            ..Self::clone(&self)
        }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let node = self.clone();
        let context = match node.action.reads_in_order() {
            true => with_config(
                &context,
                without_work_stealing(context.session_config().clone()),
            ),
            false => context,
        };
        let count = futures::stream::once(async move {
            let mut inputs = vec![];
            if let Some(input) = &node.input {
                for partition in 0..input.output_partitioning().partition_count() {
                    inputs.push(node.order.execute(input, partition, &context)?);
                }
            }
            count_row(
                node.action
                    .run(inputs, context, WriteMetrics::new(&node.metrics, 0))
                    .await?,
            )
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            count,
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
