//! Has `array_agg` and `string_agg` sort their own values when a split scan feeds them.
//!
//! DataFusion 54 serves two opposite `ORDER BY`s with one sort by reversing an aggregate. But
//! `OrderSensitiveArrayAggAccumulator::state` then reverses the values and not their keys, so the
//! results of several partitions are merged in no order.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};

use super::Plan;

#[derive(Debug)]
pub(super) struct ReversedAggregates;

impl PhysicalOptimizerRule for ReversedAggregates {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        Ok(plan.transform_up(undo_reversal)?.data)
    }

    fn name(&self) -> &str {
        "lance_reversed_aggregates"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn undo_reversal(plan: Plan) -> Result<Transformed<Plan>> {
    let Some(aggregate) = plan.downcast_ref::<AggregateExec>() else {
        return Ok(Transformed::no(plan));
    };
    let is_one_stage = matches!(
        aggregate.mode(),
        AggregateMode::Single | AggregateMode::SinglePartitioned
    );
    if is_one_stage || !aggregate.aggr_expr().iter().any(|expr| is_affected(expr)) {
        return Ok(Transformed::no(plan));
    }
    // Reversing again gives a fresh function, which assumes nothing of its input's order.
    let exprs = aggregate.aggr_expr().iter().map(|expr| {
        let restored = is_affected(expr).then(|| expr.reverse_expr()).flatten();
        restored.map_or_else(|| Arc::clone(expr), Arc::new)
    });
    let restored: Plan = Arc::new(aggregate.with_new_aggr_exprs(exprs.collect::<Vec<_>>()));
    Ok(Transformed::yes(restored))
}

fn is_affected(expr: &AggregateFunctionExpr) -> bool {
    expr.is_reversed() && matches!(expr.fun().name(), "array_agg" | "string_agg")
}
