//! Computes `EXISTS` and `IN (SELECT ..)` as columns, since DataFusion runs them only in filters.
//!
//! `DecorrelatePredicateSubquery` makes the mark joins. A mark says only whether there is a match,
//! so this module works out when `IN` is NULL rather than false.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, Result, ScalarValue, internal_err, plan_err};
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::{
    Expr, Filter, LogicalPlan, LogicalPlanBuilder, exists, in_subquery, lit, when,
};
use datafusion::optimizer::decorrelate_predicate_subquery::DecorrelatePredicateSubquery;
use datafusion::optimizer::{OptimizerContext, OptimizerRule};

/// `condition` without such subqueries, over the columns that are added to `rows` for them.
pub(super) fn as_columns(condition: Expr, rows: &mut LogicalPlan) -> Result<Expr> {
    let replaced = condition.transform_up(|expr| {
        let (holds, negated) = match expr {
            Expr::Exists(Exists { subquery, negated }) => {
                (has_rows(subquery.subquery.into(), rows)?, negated)
            }
            Expr::InSubquery(InSubquery {
                expr,
                subquery,
                negated,
            }) => (is_in(*expr, subquery.subquery, rows)?, negated),
            other => return Ok(Transformed::no(other)),
        };
        Ok(Transformed::yes(if negated { !holds } else { holds }))
    });
    Ok(replaced?.data)
}

fn is_in(value: Expr, query: Arc<LogicalPlan>, rows: &mut LogicalPlan) -> Result<Expr> {
    let Some(column) = query.schema().columns().pop() else {
        return plan_err!("the subquery of IN needs a column");
    };
    let values = || LogicalPlanBuilder::from(Arc::clone(&query));
    let found = marked(in_subquery(value.clone(), Arc::clone(&query)), rows)?;
    let has_null = has_rows(values().filter(Expr::Column(column).is_null())?, rows)?;
    let unknown = has_null.or(value.is_null().and(has_rows(values(), rows)?));
    when(found, lit(true))
        .when(unknown, lit(ScalarValue::Boolean(None)))
        .otherwise(lit(false))
}

fn has_rows(query: LogicalPlanBuilder, rows: &mut LogicalPlan) -> Result<Expr> {
    // An uncorrelated query is joined to every row, so keep it to one row.
    marked(exists(Arc::new(query.limit(0, Some(1))?.build()?)), rows)
}

/// Adds a column to `rows` that says whether `test` finds a match.
fn marked(test: Expr, rows: &mut LogicalPlan) -> Result<Expr> {
    // Without IS TRUE, the rule would make a semi join, which drops rows.
    let filter = Filter::try_new(test.is_true(), Arc::new(rows.clone()))?;
    let rule = DecorrelatePredicateSubquery::new();
    let joined = rule.rewrite(LogicalPlan::Filter(filter), &OptimizerContext::new())?;
    let LogicalPlan::Projection(joined) = joined.data else {
        return plan_err!("DataFusion cannot run a subquery of this MERGE as a join");
    };
    let LogicalPlan::Filter(filter) = &*joined.input else {
        return internal_err!("a subquery did not become a join beneath a filter");
    };
    let name = format!("change.found{}", joined.expr.len());
    let mark = filter.predicate.clone().alias(&name);
    let columns = Vec::from_iter(joined.expr.iter().cloned().chain([mark]));
    *rows = LogicalPlanBuilder::from(Arc::clone(&filter.input))
        .project(columns)?
        .build()?;
    Ok(Expr::Column(Column::new_unqualified(name)))
}
