//! The node that stages fragments, and passes their descriptions on as rows.
//!
//! There is one writer for each input partition. A partitioned or sorted table has one in all,
//! because its fragments draw on every input partition. The rows of a sorted table come through a
//! sort node. Those of a partitioned one are not repartitioned, which would lose their order: the
//! writer reads the input's partitions side by side, and groups each on a task of its own.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{LexOrdering, OrderingRequirements};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
    PlanProperties,
};

use super::input_order::InputOrder;
use super::table_order::{planned_order, without_views};
use super::write_state::{
    FRAGMENTS, WriteState, final_properties, fragments_to_rows, only_child, shared_recorder,
};
use crate::table::Layout;
use crate::transaction::WriteTransaction;
use crate::writer::{FragmentWriter, RowIds, WriteMetrics, for_staging, sorted};

#[derive(Debug, Clone)]
pub(crate) struct LanceWriteExec {
    pub(crate) state: WriteState,
    pub(crate) order: InputOrder,
    input: Arc<dyn ExecutionPlan>,
    stored: Arc<Schema>,
    layout: Layout,
    /// The table's order as a requirement on the input, if it can be one.
    required_order: Option<LexOrdering>,
    /// Whether the table has an order that the input does not provide.
    sorts_rows: bool,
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
        let stored = Arc::new(Schema::from(&state.spec().schema));
        let layout = Layout::of(&stored)?;
        let reads_all_partitions = partitions == 0 || !layout.is_free();
        let required_order = planned_order(&stored, &layout.order, &order, &input);
        let sorts_rows = match &required_order {
            Some(required) if partitions == 1 => {
                !(input.equivalence_properties()).ordering_satisfy(required.clone())?
            }
            _ => !layout.order.is_empty(),
        };
        Ok(Self {
            state,
            order,
            input,
            stored,
            layout,
            required_order,
            sorts_rows,
            reads_all_partitions,
            properties: final_properties(
                &FRAGMENTS,
                if reads_all_partitions { 1 } else { partitions },
            ),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    /// Adds the sort that the input needs. The Rust API runs this node without the optimizer.
    pub(super) fn with_sorted_input(self, pool: &dyn MemoryPool) -> Result<Self> {
        let (Some(required), mut input) = (self.required_order.clone(), Arc::clone(&self.input))
        else {
            return Ok(self);
        };
        if !matches!(pool.memory_limit(), MemoryLimit::Infinite)
            && !(input.equivalence_properties()).ordering_satisfy(required.clone())?
        {
            input = without_views(input)?;
        }
        Self::try_new(self.state, self.order, sorted(input, required)?)
    }

    /// What EXPLAIN shows, each as `name=value`.
    fn details(&self) -> Vec<String> {
        let name = |column: usize| self.stored.field(column).name();
        let terms = Vec::from_iter(self.layout.terms().map(|(at, by)| by.term(name(at))));
        let mut details = vec![format!("table={}", self.state.spec().uri)];
        if !terms.is_empty() {
            details.push(format!("partitioned_by=[{}]", terms.join(", ")));
        }
        if self.sorts_rows {
            let keys = self.layout.order.iter();
            let keys = Vec::from_iter(keys.map(|(at, options)| format!("{} {options}", name(*at))));
            details.push(format!("sorts_by=[{}]", keys.join(", ")));
        }
        details
    }

    async fn write(self, partition: usize, context: Arc<TaskContext>) -> Result<RecordBatch> {
        let target = self.state.target(&context).await?;
        let own = WriteTransaction::begin(&target);
        let staged = async {
            let recorder =
                shared_recorder(&context)?.unwrap_or_else(|| own.staged_files().recorder().clone());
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
            let writer = writer.await?;
            let fragments = match self.sorts_rows {
                true => writer.run(inputs, RowIds::New).await?,
                false => writer.run_sorted(inputs, RowIds::New).await?,
            };
            fragments_to_rows(partition, &fragments)
        };
        let staged = staged.await;
        own.hand_over(staged).await
    }
}

impl DisplayAs for LanceWriteExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let details = self.details();
        match format {
            DisplayFormatType::TreeRender => f.write_str(&details.join("\n")),
            _ => write!(f, "LanceWriteExec: {}", details.join(", ")),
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
        vec![match self.required_order {
            Some(_) => Distribution::SinglePartition,
            None => self.order.distribution(),
        }]
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        let of_table = self.required_order.clone().map(OrderingRequirements::from);
        vec![of_table.or_else(|| self.order.requirement(&self.input))]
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
