//! Has the decimal arithmetic that feeds an aggregate of a Lance table use [`DecimalArithmetic`].
//!
//! It runs last, because DataFusion's own rules can reason only about their own expressions.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, with_new_children_if_necessary};

use super::Plan;
use crate::functions::DecimalArithmetic;
use crate::scan::exec::LanceScanExec;

type Expr = Arc<dyn PhysicalExpr>;

#[derive(Debug)]
pub(super) struct NarrowDecimals;

impl PhysicalOptimizerRule for NarrowDecimals {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let narrowed = plan.transform_up(|node| match node.downcast_ref::<AggregateExec>() {
            Some(aggregate) if is_eligible(aggregate)? => {
                let input = in_projection(aggregate.input())?;
                let node = in_arguments(aggregate)?.unwrap_or_else(|| Arc::clone(&node));
                with_new_children_if_necessary(node, vec![input]).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(node)),
        })?;
        Ok(narrowed.data)
    }

    fn name(&self) -> &str {
        "lance_narrow_decimals"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// An order would not be traced through the new expressions. And only a plan with one of our scans
/// is sure to be serialised by our codec.
fn is_eligible(aggregate: &AggregateExec) -> Result<bool> {
    Ok(aggregate.mode().input_mode() == AggregateInputMode::Raw
        && aggregate.input().output_ordering().is_none()
        && (aggregate.input()).exists(|node| Ok(node.is::<LanceScanExec>()))?)
}

fn in_arguments(aggregate: &AggregateExec) -> Result<Option<Plan>> {
    let (schema, mut calls) = (aggregate.input().schema(), aggregate.aggr_expr().to_vec());
    let mut has_changed = false;
    for call in &mut calls {
        if call.order_bys().is_empty()
            && !call.is_reversed()
            && let Some(arguments) = narrowed(call.expressions(), &schema)?
            && let Some(new) = call.with_new_expressions(arguments, Vec::new())
        {
            (*call, has_changed) = (Arc::new(new), true);
        }
    }
    Ok(has_changed.then(|| Arc::new(aggregate.with_new_aggr_exprs(calls)) as Plan))
}

fn in_projection(plan: &Plan) -> Result<Plan> {
    let Some(projection) = plan.downcast_ref::<ProjectionExec>() else {
        return Ok(Arc::clone(plan));
    };
    let (items, input) = (projection.expr(), projection.input());
    let exprs = items.iter().map(|item| Arc::clone(&item.expr)).collect();
    let Some(exprs) = narrowed(exprs, &input.schema())? else {
        return Ok(Arc::clone(plan));
    };
    let named = (exprs.into_iter()).zip(items.iter().map(|item| item.alias.clone()));
    Ok(Arc::new(ProjectionExec::try_new(named, Arc::clone(input))?))
}

/// `None` if none of `exprs` has decimal arithmetic.
fn narrowed(mut exprs: Vec<Expr>, schema: &Schema) -> Result<Option<Vec<Expr>>> {
    let mut has_changed = false;
    for expr in &mut exprs {
        let new = Arc::clone(expr).transform_up(|node| {
            Ok(match DecimalArithmetic::new(&node, schema) {
                Some(new) => Transformed::yes(Arc::new(new) as Expr),
                None => Transformed::no(node),
            })
        })?;
        has_changed |= new.transformed;
        *expr = new.data;
    }
    Ok(has_changed.then_some(exprs))
}
