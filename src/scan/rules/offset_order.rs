//! Keeps storage order under an OFFSET that has no LIMIT.
//!
//! DataFusion passes a LIMIT to `TableProvider::scan`, but not an OFFSET alone.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;

use super::Plan;
use crate::scan::exec::LanceScanExec;

#[derive(Debug)]
pub(super) struct OffsetOrder;

impl PhysicalOptimizerRule for OffsetOrder {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        keep_offsets_in_order(plan, false)
    }

    fn name(&self) -> &str {
        "lance_offset_order"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn keep_offsets_in_order(plan: Plan, is_under_offset: bool) -> Result<Plan> {
    if let (Some(scan), true) = (plan.downcast_ref::<LanceScanExec>(), is_under_offset) {
        return Ok(scan.in_storage_order());
    }
    let limit = plan.downcast_ref::<GlobalLimitExec>();
    let is_under_offset = limit.is_some_and(|limit| limit.fetch().is_none())
        || (is_under_offset && plan.is::<ProjectionExec>());
    let keep = |child| keep_offsets_in_order(child, is_under_offset).map(Transformed::yes);
    Ok(plan.map_children(keep)?.data)
}
