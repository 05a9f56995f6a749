//! Lets a scan report minimums and maximums when no cast and no filter above it can misuse them.
//!
//! `scan::statistics` says how they would.

use std::sync::Arc;

use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::CastExpr;
use datafusion::physical_expr::intervals::utils::check_support;
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::with_new_children_if_necessary;

use super::Plan;
use crate::scan::exec::LanceScanExec;

#[derive(Debug)]
pub(super) struct ColumnBounds;

impl PhysicalOptimizerRule for ColumnBounds {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        report_bounds(plan)
    }

    fn name(&self) -> &str {
        "lance_column_bounds"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn report_bounds(plan: Plan) -> Result<Plan> {
    if let Some(scan) = plan.downcast_ref::<LanceScanExec>() {
        return Ok(Arc::new(scan.with_bounds()));
    }
    let projection = plan.downcast_ref::<ProjectionExec>();
    let casts =
        projection.is_some_and(|node| node.expr().iter().any(|item| item.expr.is::<CastExpr>()));
    let filter = plan.downcast_ref::<FilterExec>();
    // Pushdown may split the predicate, so each condition counts.
    let narrows = filter.is_some_and(|node| {
        let mut conditions = split_conjunction(node.predicate()).into_iter();
        conditions.any(|condition| check_support(condition, &node.input().schema()))
    });
    if casts || narrows {
        return Ok(plan);
    }
    let children = plan
        .children()
        .into_iter()
        .map(|child| report_bounds(Arc::clone(child)));
    let children = children.collect::<Result<_>>()?;
    with_new_children_if_necessary(plan, children)
}
