//! Sorts the rows of a write with DataFusion's own operators, which spill under a memory limit.

use std::fmt;
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use parking_lot::Mutex;

use super::streams::cooperative;

type Plan = Arc<dyn ExecutionPlan>;

/// An ordering by the columns of `schema` at these positions. `None` if there are no `keys`.
pub(crate) fn ordering(schema: &Schema, keys: &[(usize, SortOptions)]) -> Option<LexOrdering> {
    LexOrdering::new(keys.iter().map(|(index, options)| {
        let column = Column::new(schema.field(*index).name(), *index);
        PhysicalSortExpr::new(Arc::new(column), *options)
    }))
}

/// All of `input` as one partition, in `order`. Partitions that are in order are only merged.
pub(crate) fn sorted(mut input: Plan, order: LexOrdering) -> Result<Plan> {
    if !(input.equivalence_properties()).ordering_satisfy(order.clone())? {
        input = Arc::new(SortExec::new(order.clone(), input).with_preserve_partitioning(true));
    }
    Ok(match input.output_partitioning().partition_count() {
        1 => input,
        _ => Arc::new(SortPreservingMergeExec::new(order, input)),
    })
}

/// Merges `inputs` into one stream that is sorted by `keys`. Without keys they stay as they are.
pub(crate) fn sort_streams(
    inputs: Vec<SendableRecordBatchStream>,
    keys: &[(usize, SortOptions)],
    context: &Arc<TaskContext>,
) -> Result<Vec<SendableRecordBatchStream>> {
    let Some(schema) = inputs.first().map(|first| first.schema()) else {
        return Ok(inputs);
    };
    let Some(order) = ordering(&schema, keys) else {
        return Ok(inputs);
    };
    let partitions = inputs
        .into_iter()
        .map(|input| OneShotStream::new(input) as _);
    let source = StreamingTableExec::try_new(schema, partitions.collect(), None, [], false, None)?;
    let plan = sorted(Arc::new(source), order)?;
    Ok(vec![plan.execute(0, Arc::clone(context))?])
}

/// A running stream as the partition of a plan.
struct OneShotStream {
    schema: SchemaRef,
    stream: Mutex<Option<SendableRecordBatchStream>>,
}

impl OneShotStream {
    fn new(stream: SendableRecordBatchStream) -> Arc<Self> {
        Arc::new(Self {
            schema: stream.schema(),
            stream: Mutex::new(Some(stream)),
        })
    }
}

impl fmt::Debug for OneShotStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OneShotStream")
    }
}

impl PartitionStream for OneShotStream {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        self.stream.lock().take().unwrap_or_else(|| {
            let error = Err(internal_datafusion_err!(
                "the rows of a write were read twice"
            ));
            cooperative(Arc::clone(&self.schema), futures::stream::iter([error]))
        })
    }
}
