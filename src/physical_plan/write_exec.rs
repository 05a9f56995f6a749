//! The node that stages fragments, and passes their descriptions on as rows.
//!
//! There is one writer for each input partition. A partitioned or sorted table has one in all,
//! which reads the input's partitions side by side, because its fragments draw on all of them.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::OrderingRequirements;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
    PlanProperties,
};

use super::input_order::InputOrder;
use super::write_state::{
    FRAGMENTS, WriteState, final_properties, fragments_to_rows, only_child, shared_recorder,
};
use crate::table::Layout;
use crate::transaction::StagedFiles;
use crate::writer::{FragmentWriter, RowIds, WriteMetrics, for_staging};

#[derive(Debug, Clone)]
pub(crate) struct LanceWriteExec {
    pub(crate) state: WriteState,
    pub(crate) order: InputOrder,
    input: Arc<dyn ExecutionPlan>,
    reads_all_partitions: bool,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl LanceWriteExec {
    pub(crate) fn try_new(
        state: WriteState,
        order: InputOrder,
        input: Arc<dyn ExecutionPlan>,
    ) -> Result<Self> {
        let partitions = input.output_partitioning().partition_count();
        let reads_all_partitions =
            partitions == 0 || !Layout::of(&Schema::from(&state.spec().schema))?.is_free();
        Ok(Self {
            state,
            order,
            input,
            reads_all_partitions,
            properties: final_properties(
                &FRAGMENTS,
                if reads_all_partitions { 1 } else { partitions },
            ),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    async fn write(self, partition: usize, context: Arc<TaskContext>) -> Result<RecordBatch> {
        let target = self.state.target(&context).await?;
        let mut own = StagedFiles::new(&target);
        let staged = async {
            let recorder = shared_recorder(&context)?.unwrap_or_else(|| own.recorder().clone());
            let partitions = match self.reads_all_partitions {
                true => 0..self.input.output_partitioning().partition_count(),
                false => partition..partition + 1,
            };
            let inputs = partitions
                .map(|p| for_staging(&target, self.order.execute(&self.input, p, &context)?));
            let inputs = inputs.collect::<Result<_>>()?;
            let writers = self.properties.partitioning.partition_count();
            let metrics = WriteMetrics::new(&self.metrics, partition);
            let writer = FragmentWriter::one_of(
                partition,
                writers,
                &target,
                recorder,
                Arc::clone(&context),
                metrics,
            );
            let fragments = writer.await?.run(inputs, RowIds::New).await?;
            own.seal().await?;
            fragments_to_rows(partition, &fragments)
        };
        let staged = staged.await;
        own.settle(staged).await
    }
}

impl DisplayAs for LanceWriteExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let uri = &self.state.spec().uri;
        match format {
            DisplayFormatType::TreeRender => write!(f, "table={uri}"),
            _ => write!(f, "LanceWriteExec: table={uri}"),
        }
    }
}

impl ExecutionPlan for LanceWriteExec {
    fn name(&self) -> &str {
        "LanceWriteExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        vec![self.order.distribution()]
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        vec![self.order.requirement(&self.input)]
    }

    /// A round-robin repartition would scatter rows that came in order.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::try_new(
            self.state.clone(),
            self.order.clone(),
            only_child(children)?,
        )?))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let rows = futures::stream::once(Box::pin(self.clone().write(partition, context)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
