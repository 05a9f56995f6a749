//! Lets a scan report exact minimums and maximums when no projection above it casts them.

use std::sync::Arc;

use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::CastExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::with_new_children_if_necessary;

use super::Plan;
use crate::scan::exec::LanceScanExec;

#[derive(Debug)]
pub(super) struct ColumnBounds;

impl PhysicalOptimizerRule for ColumnBounds {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        mark_uncast_scans(plan)
    }

    fn name(&self) -> &str {
        "lance_column_bounds"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn mark_uncast_scans(plan: Plan) -> Result<Plan> {
    if let Some(scan) = plan.downcast_ref::<LanceScanExec>() {
        return Ok(Arc::new(scan.never_cast()));
    }
    let projection = plan.downcast_ref::<ProjectionExec>();
    if projection.is_some_and(|node| node.expr().iter().any(|item| item.expr.is::<CastExpr>())) {
        return Ok(plan);
    }
    let children = plan
        .children()
        .into_iter()
        .map(|child| mark_uncast_scans(Arc::clone(child)));
    let children = children.collect::<Result<_>>()?;
    with_new_children_if_necessary(plan, children)
}
