//! A decoded plan node, which opens its table when it is executed.

use std::fmt;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion_physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion_physical_plan::metrics::MetricsSet;
use datafusion_physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, Partitioning, PlanProperties,
};
use futures::future::BoxFuture;
use futures::{TryStreamExt, stream};
use tokio::sync::OnceCell;

use super::source::Source;

pub(super) type Plan = Arc<dyn ExecutionPlan>;

/// All that was sent about a node.
pub(super) trait Recipe: Send + Sync {
    fn name(&self) -> &'static str;

    fn source(&self) -> &Source;

    fn open<'a>(
        &'a self,
        inputs: Vec<Plan>,
        context: &'a TaskContext,
    ) -> BoxFuture<'a, Result<Plan>>;
}

#[derive(Clone)]
pub(super) struct DeferredExec {
    /// What it was decoded from. A scheduler encodes it again for the executors.
    pub(super) bytes: Arc<[u8]>,
    recipe: Arc<dyn Recipe>,
    inputs: Vec<Plan>,
    properties: Arc<PlanProperties>,
    opened: Arc<OnceCell<Plan>>,
}

impl DeferredExec {
    pub(super) fn new(
        bytes: &[u8],
        recipe: impl Recipe + 'static,
        inputs: &[Plan],
        equivalences: EquivalenceProperties,
        partitions: usize,
    ) -> Self {
        let properties = PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Self {
            bytes: bytes.into(),
            recipe: Arc::new(recipe),
            inputs: inputs.to_vec(),
            properties: Arc::new(properties),
            opened: Arc::default(),
        }
    }
}

impl fmt::Debug for DeferredExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for DeferredExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let Source { uri, version, .. } = self.recipe.source();
        write!(f, "{}: table={uri}, version={version}", self.name())
    }
}

impl ExecutionPlan for DeferredExec {
    fn name(&self) -> &str {
        self.recipe.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.inputs.iter().collect()
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        vec![Distribution::SinglePartition; self.inputs.len()]
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self {
            inputs,
            opened: Arc::default(),
            ..Arc::unwrap_or_clone(self)
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let node = self.clone();
        let rows = stream::once(async move {
            let open = || node.recipe.open(node.inputs.clone(), &context);
            let opened = node.opened.get_or_try_init(open).await?;
            opened.execute(partition, context)
        });
        let rows = RecordBatchStreamAdapter::new(self.schema(), rows.try_flatten());
        Ok(Box::pin(rows))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.opened.get()?.metrics()
    }
}
