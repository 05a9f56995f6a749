//! Turns a hash join around when its build side cannot fit in the memory pool.
//!
//! `JoinSelection` (DataFusion 54) compares bytes only if both sides report them. Against a side
//! such as `range(n)` or another join, it goes by rows or by the order of the query.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};

use super::Plan;
use crate::scan::exec::LanceScanExec;

#[derive(Debug)]
pub(super) struct BuildSide;

impl PhysicalOptimizerRule for BuildSide {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        if !config.optimizer.join_reordering {
            return Ok(plan);
        }
        let swapped = plan.transform_up(|node| match node.downcast_ref::<HashJoinExec>() {
            // `CollectLeft` spares the large side a repartition.
            Some(join) if should_swap(join)? => join
                .swap_inputs(PartitionMode::CollectLeft)
                .map(Transformed::yes),
            _ => Ok(Transformed::no(node)),
        })?;
        Ok(swapped.data)
    }

    fn name(&self) -> &str {
        "lance_build_side"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn should_swap(join: &HashJoinExec) -> Result<bool> {
    let can_swap = join.join_type().supports_swap()
        && !join.null_aware
        && !join.right().boundedness().is_unbounded();
    let Some(limit) = memory_limit(join.left()).filter(|_| can_swap) else {
        return Ok(false);
    };
    Ok(
        estimated_bytes(join.left())?.is_some_and(|bytes| bytes > limit)
            && estimated_bytes(join.right())?.is_none(),
    )
}

fn estimated_bytes(plan: &Plan) -> Result<Option<usize>> {
    let statistics = plan.partition_statistics(None)?;
    Ok(statistics.total_byte_size.get_value().copied())
}

/// A rule is not shown the memory pool, but each scan has noted its size.
fn memory_limit(plan: &Plan) -> Option<usize> {
    match plan.downcast_ref::<LanceScanExec>() {
        Some(scan) => scan.memory_limit(),
        None => plan.children().into_iter().find_map(memory_limit),
    }
}
