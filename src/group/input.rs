//! Runs a query as one stream whose row order is that of its `ORDER BY`, or else of its source.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::dataframe::DataFrame;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion_expr::LogicalPlan;
use datafusion_physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion_physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::{StreamExt, TryStreamExt, stream};

/// How far each partition may read ahead where a stored order stands in for a sort. DataFusion's
/// default is a gigabyte, and this stream promises to keep one group in memory.
const READ_AHEAD_BYTES: usize = 1 << 20;

/// The rows of `frame`, and a reservation in the pool that the query uses.
pub(super) async fn execute_in_order(
    frame: DataFrame,
) -> Result<(SendableRecordBatchStream, MemoryReservation)> {
    let (mut state, query) = frame.into_parts();
    let execution = &mut state.config_mut().options_mut().execution;
    execution.sort_pushdown_buffer_capacity = execution
        .sort_pushdown_buffer_capacity
        .min(READ_AHEAD_BYTES);
    let plan = match plan_sorted(&state, &query).await? {
        Some(plan) => plan,
        None => plan_serial(&mut state, &query).await?,
    };
    let context = state.task_ctx();
    let reservation = MemoryConsumer::new("group_by_stream").register(context.memory_pool());

    let schema = plan.schema();
    let partitions = stream::iter(0..plan.output_partitioning().partition_count());
    let rows = partitions
        .map(move |partition| plan.execute(partition, Arc::clone(&context)))
        .try_flatten();
    let rows = RecordBatchStreamAdapter::new(schema, rows);
    Ok((Box::pin(rows), reservation))
}

/// The usual parallel plan, if the query sorts and that order reaches the output.
async fn plan_sorted(
    state: &SessionState,
    query: &LogicalPlan,
) -> Result<Option<Arc<dyn ExecutionPlan>>> {
    if !query.exists(|node| Ok(matches!(node, LogicalPlan::Sort(_))))? {
        return Ok(None);
    }
    let plan = state.create_physical_plan(query).await?;
    let is_one_stream = plan.output_partitioning().partition_count() == 1;
    Ok((is_one_stream && plan.output_ordering().is_some()).then_some(plan))
}

/// A plan that repartitions nothing, so that rows keep the order of their source.
async fn plan_serial(
    state: &mut SessionState,
    query: &LogicalPlan,
) -> Result<Arc<dyn ExecutionPlan>> {
    state.config_mut().options_mut().execution.target_partitions = 1;
    let plan = state.create_physical_plan(query).await?;
    // A source may still bring partitions of its own. Sorted ones are merged; others follow one
    // another.
    match plan.output_ordering().cloned() {
        Some(order) if plan.output_partitioning().partition_count() > 1 => {
            Ok(Arc::new(SortPreservingMergeExec::new(order, plan)))
        }
        _ => Ok(plan),
    }
}
