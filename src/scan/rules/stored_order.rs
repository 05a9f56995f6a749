//! Removes a sort on plain columns when the scan below has its rows in that order.
//!
//! `PushdownSort` does the same for a sort directly above a scan. This rule also looks through
//! projections, filters, joins and unions, and adds no buffer.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use super::{Plan, projected};
use crate::scan::exec::{LanceScanExec, sort_keys};
use crate::scan::ordering::Key;

#[derive(Debug)]
pub(super) struct StoredOrder;

impl PhysicalOptimizerRule for StoredOrder {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        match config.optimizer.enable_sort_pushdown {
            true => remove_sorts(plan, true),
            false => Ok(plan),
        }
    }

    fn name(&self) -> &str {
        "lance_stored_order"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// `is_result` says that the nodes above `plan` only merge, cut and project its rows, so they draw
/// no conclusions from its order.
fn remove_sorts(plan: Plan, is_result: bool) -> Result<Plan> {
    if let Some(sort) = plan.downcast_ref::<SortExec>()
        && let Some(replacement) = without_sort(sort, is_result)?
    {
        return Ok(replacement);
    }
    let is_result = is_result
        && (plan.is::<SortPreservingMergeExec>()
            || plan.is::<GlobalLimitExec>()
            || plan.is::<LocalLimitExec>()
            || plan.is::<ProjectionExec>()
            || plan.is::<AnalyzeExec>());
    let remove = |child| remove_sorts(child, is_result).map(Transformed::yes);
    Ok(plan.map_children(remove)?.data)
}

fn without_sort(sort: &SortExec, is_result: bool) -> Result<Option<Plan>> {
    let Some(keys) = sort_keys(sort.expr()) else {
        return Ok(None);
    };
    let Some(input) = in_stored_order(sort.input(), keys)? else {
        return Ok(None);
    };
    let equivalences = input.equivalence_properties();
    // A projection derives orders for its computed columns, and some of those are wrong.
    let adds_orders = equivalences.oeq_class() != sort.properties().eq_properties.oeq_class();
    if (adds_orders && !is_result) || !equivalences.ordering_satisfy(sort.expr().clone())? {
        return Ok(None);
    }
    Ok(Some(match sort.fetch() {
        Some(fetch) => Arc::new(LocalLimitExec::new(input, fetch)) as Plan,
        None => input,
    }))
}

/// `plan` with its scans reporting the order `keys`, if they have that order and every node keeps it.
pub(super) fn in_stored_order(plan: &Plan, keys: Vec<Key>) -> Result<Option<Plan>> {
    if let Some(scan) = plan.downcast_ref::<LanceScanExec>() {
        return Ok(scan.in_order_of(&keys).map(|scan| Arc::new(scan) as Plan));
    }
    if plan.is::<UnionExec>() {
        let children = plan.children().into_iter();
        let children = children.map(|child| in_stored_order(child, keys.clone()));
        let children = children.collect::<Result<Option<Vec<_>>>>()?;
        return children
            .map(|children| Arc::clone(plan).with_new_children(children))
            .transpose();
    }
    let keys = keys
        .into_iter()
        .map(|(output, options)| Some((input_column(plan, output)?, options)));
    let mut children: Vec<_> = plan.children().into_iter().cloned().collect();
    let (Some(keys), Some(last)) = (keys.collect::<Option<Vec<_>>>(), children.pop()) else {
        return Ok(None);
    };
    let Some(last) = in_stored_order(&last, keys)? else {
        return Ok(None);
    };
    children.push(last);
    Arc::clone(plan).with_new_children(children).map(Some)
}

/// The column of the last child that `plan` returns as `output`, unchanged and in the same order.
fn input_column(plan: &Plan, output: usize) -> Option<usize> {
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let expr = &projection.expr().get(output)?.expr;
        expr.downcast_ref::<Column>().map(Column::index)
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        projected(filter.projection().as_deref(), output)
    } else if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        let column = projected(join.projection.as_deref(), output)?;
        let probed = column.checked_sub(join.left().schema().fields().len());
        probed.filter(|_| *join.join_type() == JoinType::Inner)
    } else {
        let keeps_order = plan.is::<RepartitionExec>() && plan.maintains_input_order() == [true];
        keeps_order.then_some(output)
    }
}
