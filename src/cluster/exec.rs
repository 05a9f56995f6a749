//! The node that stands for a plan running on the cluster.

use std::fmt;
use std::sync::Arc;

use ballista_core::execution_plans::execute_physical_plan;
use ballista_core::extension::SessionConfigExt;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion_physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties, displayable,
};
use datafusion_proto::protobuf::PhysicalPlanNode;
use futures::{TryStreamExt, stream};
use uuid::Uuid;

use crate::LancePhysicalCodec;

/// Submits `plan` as one job, and returns its rows as one partition. It has no children, so that
/// nothing rewrites the plan or runs it here.
#[derive(Debug)]
pub(super) struct ClusterExec {
    scheduler: String,
    plan: Arc<dyn ExecutionPlan>,
    /// The size of `plan` on the wire.
    bytes: usize,
    properties: Arc<PlanProperties>,
}

impl ClusterExec {
    pub(super) fn new(scheduler: &str, plan: Arc<dyn ExecutionPlan>, bytes: usize) -> Self {
        let equivalences = match plan.output_partitioning().partition_count() {
            1 => plan.equivalence_properties().clone(),
            _ => EquivalenceProperties::new(plan.schema()),
        };
        let properties = PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(1),
            plan.pipeline_behavior(),
            plan.boundedness(),
        );
        Self {
            scheduler: scheduler.to_owned(),
            plan,
            bytes,
            properties: Arc::new(properties),
        }
    }
}

impl DisplayAs for ClusterExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let (scheduler, bytes) = (&self.scheduler, self.bytes);
        write!(f, "ClusterExec: scheduler={scheduler}, plan_bytes={bytes}")?;
        let plan = displayable(self.plan.as_ref()).indent(false).to_string();
        plan.lines()
            .try_for_each(|line| write!(f, "\n    | {line}"))
    }
}

impl ExecutionPlan for ClusterExec {
    fn name(&self) -> &str {
        "ClusterExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (scheduler, plan) = (self.scheduler.clone(), Arc::clone(&self.plan));
        let job = async move {
            let config = context.session_config().clone();
            let (ballista, codec) = (config.ballista_config(), LancePhysicalCodec::default());
            let rows = execute_physical_plan::<PhysicalPlanNode>(
                format!("http://{scheduler}"),
                &ballista,
                plan,
                &codec,
                // The scheduler keeps one set of settings for each session id.
                Uuid::new_v4().to_string(),
                config,
            );
            (rows.await).map_err(|error| error.context(format!("on the cluster at {scheduler}")))
        };
        let rows = stream::once(job).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}
