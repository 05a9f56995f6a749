//! Runs `EXISTS`, `IN`, `ANY` and `ALL` in a select list, as `UPDATE SET` and `MERGE` need.
//!
//! `DecorrelatePredicateSubquery` of DataFusion 54 looks only at filters. Each test is handed to it
//! in a filter, and the mark join that it makes is kept.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Projection};
use datafusion::optimizer::decorrelate_predicate_subquery::DecorrelatePredicateSubquery;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use crate::corrections::Rewritten;
use crate::corrections::tree::{contains, map_expressions, mentions};

pub(super) fn has_quantifier(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::Projection(_)) && mentions(node, is_quantified)
}

fn is_quantified(expr: &Expr) -> bool {
    matches!(expr, Expr::SetComparison(_))
}

/// `RewriteSetComparison` does not keep the name of a column with `ANY` or `ALL`.
pub(super) fn alias_quantifiers(node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    if !has_quantifier(&node) {
        return Ok(Transformed::no(node));
    }
    node.map_expressions(|expr| {
        if matches!(expr, Expr::Alias(_)) || !contains(&expr, is_quantified) {
            return Ok(Transformed::no(expr));
        }
        let name = expr.schema_name().to_string();
        Ok(Transformed::yes(expr.alias(name)))
    })
}

pub(super) fn as_joins(node: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    let is_test = |expr: &Expr| matches!(expr, Expr::Exists(_) | Expr::InSubquery(_));
    let mut rows = match &node {
        LogicalPlan::Projection(projection) if mentions(&node, is_test) => {
            Arc::clone(&projection.input)
        }
        _ => return Ok(Transformed::no(node)),
    };
    // The simplifier repeats the conditions of a CASE.
    let mut joined: Vec<(Expr, Expr)> = vec![];
    let node = map_expressions(node, |expr| {
        expr.transform_up(|test| {
            if !is_test(&test) {
                return Ok(Transformed::no(test));
            }
            if let Some((_, mark)) = joined.iter().find(|(known, _)| *known == test) {
                return Ok(Transformed::yes(mark.clone()));
            }
            let Some(mark) = join(test.clone(), &mut rows, config)? else {
                return Ok(Transformed::no(test));
            };
            joined.push((test, mark.clone()));
            Ok(Transformed::yes(mark))
        })
    })?;
    let projection = Projection::try_new(node.data.expressions(), rows)?;
    Ok(node.update_data(|_| LogicalPlan::Projection(projection)))
}

/// Joins the subquery of `test` to `rows`, and returns the result of `test`. `None` if DataFusion
/// cannot, which it reports later unless the column is unused.
fn join(
    test: Expr,
    rows: &mut Arc<LogicalPlan>,
    config: &dyn OptimizerConfig,
) -> Result<Option<Expr>> {
    // Bare, the test would become a join that drops rows.
    let filter = LogicalPlan::Filter(Filter::try_new(test.is_true(), Arc::clone(rows))?);
    let joined = DecorrelatePredicateSubquery::new().rewrite(filter, config)?;
    if let LogicalPlan::Projection(projection) = &joined.data
        && let LogicalPlan::Filter(filter) = &*projection.input
    {
        *rows = Arc::clone(&filter.input);
        return Ok(Some(filter.predicate.clone()));
    }
    Ok(None)
}
