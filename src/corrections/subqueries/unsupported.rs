//! Refuses the correlated subqueries that DataFusion would turn into a join with another result.
//!
//! `PullUpCorrelatedExpr` of DataFusion 54 moves the condition that names the outer query to the
//! top of the subquery, also past the operators here, which then see the rows of every outer row.

use datafusion::common::not_impl_err;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::{Expr, LogicalPlan, SkipType, Window};
use datafusion::optimizer::OptimizerConfig;

use super::{any_node, correlated_columns, is_correlated, is_correlated_total};
use crate::corrections::Rewritten;
use crate::corrections::tree::mentions;

pub(super) fn refuse(node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    let found = match &node {
        LogicalPlan::Subquery(query) => in_any_subquery(&query.subquery),
        LogicalPlan::Filter(_) | LogicalPlan::Projection(_) => in_tests(&node),
        _ => None,
    };
    match found {
        Some(what) => refusal(what),
        None => Ok(Transformed::no(node)),
    }
}

pub(super) fn refusal(what: &str) -> Rewritten {
    not_impl_err!(
        "DataFusion gives wrong results for a correlated subquery with {what}; write it as a join"
    )
}

const NESTED_TOTAL: &str = "an aggregate without GROUP BY beneath another operator";

fn in_any_subquery(query: &LogicalPlan) -> Option<&'static str> {
    let mut found = None;
    any_node(query, |node| {
        found = match node {
            LogicalPlan::Window(window) if mixes_outer_rows(window) => Some("a window function"),
            LogicalPlan::Aggregate(aggregate)
                if matches!(aggregate.group_expr[..], [Expr::GroupingSet(_)])
                    && is_correlated(node) =>
            {
                Some("grouping sets")
            }
            LogicalPlan::Aggregate(_) | LogicalPlan::Join(_) => {
                let mut inputs = node.inputs().into_iter();
                inputs.any(has_total).then_some(NESTED_TOTAL)
            }
            _ => None,
        };
        found.is_some()
    });
    found
}

/// What is wrong only in `EXISTS` and `IN`.
fn in_tests(node: &LogicalPlan) -> Option<&'static str> {
    let misses_row = |expr: &Expr| match expr {
        Expr::Exists(test) => has_total(&test.subquery.subquery),
        Expr::InSubquery(test) => has_total(&test.subquery.subquery),
        _ => false,
    };
    let loses_limit = |expr: &Expr| match expr {
        Expr::Exists(test) => any_node(&test.subquery.subquery, needs_limit),
        _ => false,
    };
    match mentions(node, misses_row) {
        true => Some(NESTED_TOTAL),
        false => mentions(node, loses_limit).then_some("this LIMIT or OFFSET"),
    }
}

fn has_total(query: &LogicalPlan) -> bool {
    any_node(query, |node| match node {
        LogicalPlan::Aggregate(aggregate) => is_correlated_total(aggregate),
        _ => false,
    })
}

/// A condition on the columns of PARTITION BY keeps or drops whole partitions, and may move.
fn mixes_outer_rows(window: &Window) -> bool {
    let columns = correlated_columns(&window.input);
    window.window_expr.iter().any(|expr| {
        let keys = match expr.clone().unalias() {
            Expr::WindowFunction(call) => call.params.partition_by,
            _ => vec![],
        };
        let is_key = |column| keys.iter().any(|key| key.try_as_col() == Some(column));
        !columns.iter().all(is_key)
    })
}

/// From an `EXISTS`, DataFusion removes every limit that it meets after a correlated condition.
fn needs_limit(node: &LogicalPlan) -> bool {
    let is_limit = |node: &LogicalPlan| matches!(node, LogicalPlan::Limit(_));
    let is_removed = |node: &LogicalPlan| is_limit(node) && is_correlated(node);
    match node {
        LogicalPlan::Limit(limit) => {
            !matches!(limit.get_skip_type(), Ok(SkipType::Literal(0))) && is_correlated(node)
        }
        LogicalPlan::Aggregate(aggregate) => any_node(&aggregate.input, is_removed),
        LogicalPlan::Join(join) => is_correlated(&join.left) && any_node(&join.right, is_limit),
        _ => false,
    }
}
