//! Gives a correlated aggregate its one row where no inner row matches: the "count bug".
//!
//! `PullUpCorrelatedExpr` of DataFusion 54 groups such an aggregate by the correlated columns, so
//! that row is missing from the join. It makes up for that only in a scalar subquery, and not
//! rightly with HAVING. Here each aggregate becomes a scalar subquery of its own, and all that was
//! computed from them is computed in the outer query.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, FetchType, LogicalPlan, LogicalPlanBuilder, SkipType, lit,
    scalar_subquery, when,
};
use datafusion::optimizer::OptimizerConfig;

use super::{is_correlated, is_correlated_total};
use crate::corrections::Rewritten;
use crate::corrections::tree::{contains, input_schema, is_subquery, map_expressions, mentions};

/// A subquery of at most one row, as expressions of the outer query.
struct Row {
    values: Vec<Expr>,
    /// Whether there is a row, if there may be none. It is never NULL.
    exists: Option<Expr>,
}

impl Row {
    /// `value` if there is a row, and `otherwise` if not.
    fn if_exists(&self, value: Expr, otherwise: Option<Expr>) -> Result<Expr> {
        match (self.exists.clone(), otherwise) {
            (None, _) => Ok(value),
            (Some(exists), None) => when(exists, value).end(),
            (Some(exists), Some(otherwise)) => when(exists, value).otherwise(otherwise),
        }
    }
}

pub(super) fn as_scalars(node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    if !matches!(node, LogicalPlan::Filter(_) | LogicalPlan::Projection(_))
        || !mentions(&node, is_subquery)
    {
        return Ok(Transformed::no(node));
    }
    let schema = input_schema(&node)?;
    map_expressions(node, |expr| {
        expr.transform_up(|expr| {
            Ok(match replacement(&expr, &schema)? {
                Some(replacement) => Transformed::yes(replacement),
                None => Transformed::no(expr),
            })
        })
    })
}

fn replacement(expr: &Expr, outer: &DFSchema) -> Result<Option<Expr>> {
    let (query, negated) = match expr {
        Expr::Exists(test) => (&test.subquery, test.negated),
        Expr::InSubquery(test) => (&test.subquery, test.negated),
        Expr::ScalarSubquery(query) if !is_compensated(&query.subquery) => (query, false),
        _ => return Ok(None),
    };
    let Some(row) = single_row(&query.subquery, outer)? else {
        return Ok(None);
    };
    let result = match (expr, row.values.first().cloned()) {
        (Expr::Exists(_), _) => row.exists.unwrap_or_else(|| lit(true)),
        (Expr::InSubquery(test), Some(value)) => {
            row.if_exists(Expr::clone(&test.expr).eq(value), Some(lit(false)))?
        }
        (_, Some(value)) => row.if_exists(value, None)?,
        (_, None) => return Ok(None),
    };
    Ok(Some(if negated { !result } else { result }))
}

/// Whether `ScalarSubqueryToJoin` gets this scalar subquery right.
fn is_compensated(query: &LogicalPlan) -> bool {
    let LogicalPlan::Projection(projection) = query else {
        return false;
    };
    let LogicalPlan::Aggregate(aggregate) = &*projection.input else {
        return false;
    };
    projection.expr.iter().all(Expr::any_column_refs)
        && !projection.expr.iter().any(Expr::contains_outer)
        && !aggregate.aggr_expr.iter().any(loses_zero)
}

/// Whether `total` is 0 of no rows, which `ScalarSubqueryToJoin` knows only of `count`.
fn loses_zero(total: &Expr) -> bool {
    contains(total, |part| match part {
        Expr::AggregateFunction(call) => {
            matches!(call.func.name(), "approx_distinct" | "regr_count")
        }
        _ => false,
    })
}

/// `None` unless `query` is computed from the one row of a correlated aggregate.
fn single_row(query: &LogicalPlan, outer: &DFSchema) -> Result<Option<Row>> {
    let (mut above, mut node) = (vec![], query);
    let mut row = loop {
        match (node, &node.inputs()[..]) {
            (LogicalPlan::Aggregate(aggregate), _) if is_correlated_total(aggregate) => {
                break totals(aggregate)?;
            }
            (_, &[input]) if is_row_wise(node) => {
                above.push((node, input.schema()));
                node = input;
            }
            _ => return Ok(None),
        }
    };
    for (node, schema) in above.into_iter().rev() {
        let in_outer_query = |expr: &Expr| -> Result<Expr> {
            let replaced = expr.clone().unalias().transform_up(|part| match part {
                Expr::Column(column) => {
                    let at = schema.index_of_column(&column)?;
                    Ok(Transformed::yes(row.values[at].clone()))
                }
                Expr::OuterReferenceColumn(_, column) if outer.has_column(&column) => {
                    Ok(Transformed::yes(Expr::Column(column)))
                }
                other => Ok(Transformed::no(other)),
            });
            Ok(replaced?.data)
        };
        match node {
            LogicalPlan::Filter(filter) => {
                let holds = in_outer_query(&filter.predicate)?.is_true();
                row.exists = Some(row.if_exists(holds, Some(lit(false)))?);
            }
            LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_) => {
                let values = node.expressions();
                let values = values.iter().map(in_outer_query).collect::<Result<_>>()?;
                row.values = values;
            }
            _ => {}
        }
    }
    Ok(Some(row))
}

/// Whether the outer query can do to a single row what `node` does.
fn is_row_wise(node: &LogicalPlan) -> bool {
    let needs_subquery_row = |expr: &Expr| match expr {
        Expr::ScalarSubquery(query) => is_correlated(&query.subquery),
        Expr::Exists(test) => is_correlated(&test.subquery.subquery),
        Expr::InSubquery(test) => is_correlated(&test.subquery.subquery),
        Expr::GroupingSet(_) => true,
        _ => false,
    };
    match node {
        _ if mentions(node, needs_subquery_row) => false,
        LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Sort(_) => true,
        // DISTINCT.
        LogicalPlan::Aggregate(aggregate) => aggregate.aggr_expr.is_empty(),
        LogicalPlan::Limit(limit) => {
            matches!(limit.get_skip_type(), Ok(SkipType::Literal(0)))
                && matches!(limit.get_fetch_type(), Ok(FetchType::Literal(n)) if n != Some(0))
        }
        _ => false,
    }
}

fn totals(aggregate: &Aggregate) -> Result<Row> {
    let mut values = vec![];
    for total in &aggregate.aggr_expr {
        let rows = LogicalPlanBuilder::from(Arc::clone(&aggregate.input));
        let rows = rows.aggregate(Vec::<Expr>::new(), [total.clone()])?;
        let columns = rows.schema().columns().into_iter();
        let rows = rows.project(columns.map(|column| Expr::Column(column).alias("__total")))?;
        let value = scalar_subquery(Arc::new(rows.build()?));
        values.push(match loses_zero(total) {
            true => {
                let zero = ScalarValue::new_zero(&total.get_type(aggregate.input.schema())?)?;
                when(value.clone().is_null(), lit(zero)).otherwise(value)?
            }
            false => value,
        });
    }
    Ok(Row {
        values,
        exists: None,
    })
}
