//! Sorts in one partition where DataFusion would refuse its own parallel sort of a split scan.
//!
//! In DataFusion 54, `output_ordering` of `sqrt`, `ln` and other functions with a limited domain
//! returns an error. `SanityCheckPlan` then denies that a sort by one of them has sorted, and fails
//! the merge above it.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use super::Plan;

#[derive(Debug)]
pub(super) struct SerialSort;

impl PhysicalOptimizerRule for SerialSort {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        Ok(plan.transform_up(replace_merge)?.data)
    }

    fn name(&self) -> &str {
        "lance_serial_sort"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn replace_merge(plan: Plan) -> Result<Transformed<Plan>> {
    let Some(merge) = plan.downcast_ref::<SortPreservingMergeExec>() else {
        return Ok(Transformed::no(plan));
    };
    let (order, input) = (merge.expr(), merge.input());
    if input
        .equivalence_properties()
        .ordering_satisfy(order.clone())?
    {
        return Ok(Transformed::no(plan));
    }
    // A top-k in each partition still saves time, but a full sort would be done twice.
    let input = match input.downcast_ref::<SortExec>() {
        Some(sort) if sort.fetch().is_none() => sort.input(),
        _ => input,
    };
    let rows = Arc::new(CoalescePartitionsExec::new(Arc::clone(input)));
    let sort: Plan = Arc::new(SortExec::new(order.clone(), rows).with_fetch(plan.fetch()));
    Ok(Transformed::yes(sort))
}
