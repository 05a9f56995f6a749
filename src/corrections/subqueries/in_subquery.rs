//! Makes `x IN (subquery)` NULL where there is no match and either side has a NULL.
//!
//! `DecorrelatePredicateSubquery` of DataFusion 54 makes it a mark join, which is never NULL. For a
//! `NOT IN` that is a whole condition it has a null-aware anti join, which is right only as a hash
//! join on one key with no filter.
//!
//! Wherever else NULL differs from false, the NULLs are found by `EXISTS`.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, ExprSchema, Result, ScalarValue, plan_err};
use datafusion::config::OptimizerOptions;
use datafusion::logical_expr::expr::InSubquery;
use datafusion::logical_expr::utils::can_hash;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, cast, exists, lit,
};
use datafusion::optimizer::OptimizerConfig;

use super::is_correlated;
use crate::corrections::Rewritten;
use crate::corrections::tree::{
    contains, input_schema, is_subquery, map_conjuncts, map_expressions, mentions, operator,
    skip_children,
};

pub(super) fn keep_nulls(node: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    // Elsewhere a subquery runs only once it has been moved into one of these.
    let is_filter = matches!(node, LogicalPlan::Filter(_));
    if !(is_filter || matches!(node, LogicalPlan::Projection(_)))
        || !mentions(&node, |expr| matches!(expr, Expr::InSubquery(_)))
    {
        return Ok(Transformed::no(node));
    }
    let (schema, options) = (input_schema(&node)?, config.options());
    map_expressions(node, |expr| match is_filter {
        true => map_conjuncts(expr, |test| conjunct(test, &schema, &options.optimizer)),
        false => value(expr, &schema),
    })
}

pub(super) fn is_null_aware(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::Join(join) if join.null_aware)
}

/// `infer_join_predicates` copies a filter on the key of a null-aware join to the subquery, and so
/// removes its NULLs. It does that only for bare columns, so one is cast to its own type.
pub(super) fn keep_filters_out(mut node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    if let LogicalPlan::Join(join) = &mut node
        && join.null_aware
        && let [(Expr::Column(_), key @ Expr::Column(_))] = &mut join.on[..]
    {
        let own_type = key.get_type(join.right.schema())?;
        *key = cast(key.clone(), own_type);
        return Ok(Transformed::yes(node));
    }
    Ok(Transformed::no(node))
}

/// Rewrites a whole condition of a filter.
fn conjunct(
    test: Expr,
    schema: &DFSchema,
    options: &OptimizerOptions,
) -> Result<Transformed<Expr>> {
    let test = match test {
        Expr::Not(inner) => match *inner {
            Expr::InSubquery(test) => Expr::InSubquery(InSubquery {
                negated: !test.negated,
                ..test
            }),
            other => Expr::Not(Box::new(other)),
        },
        other => other,
    };
    match test {
        Expr::InSubquery(test) if test.negated && suits_anti_join(&test, schema, options)? => {
            Ok(Transformed::no(Expr::InSubquery(test)))
        }
        other => condition(other, schema),
    }
}

/// Whether DataFusion will run this `NOT IN` as a hash join that knows of its NULLs.
fn suits_anti_join(
    test: &InSubquery,
    schema: &DFSchema,
    options: &OptimizerOptions,
) -> Result<bool> {
    let (key, query) = (&*test.expr, &*test.subquery.subquery);
    if is_correlated(query) || key.contains_outer() || contains(key, is_subquery) {
        return Ok(false);
    }
    if !has_nulls(query) && !key.nullable(schema)? {
        return Ok(true);
    }
    // `join_keys_may_be_null` looks only at columns.
    let is_nullable = |column: &Column| matches!(schema.nullable(column), Ok(true));
    let sees_nulls = has_nulls(query) || key.column_refs().into_iter().any(is_nullable);
    let columns = query.schema().fields();
    Ok(sees_nulls
        && key.any_column_refs()
        && can_hash(&key.get_type(schema)?)
        && columns.iter().all(|field| can_hash(field.data_type()))
        && options.prefer_hash_join
        && !options.filter_null_join_keys)
}

fn has_nulls(query: &LogicalPlan) -> bool {
    let columns = query.schema().fields();
    columns.iter().any(|field| field.is_nullable())
}

/// Rewrites an expression of which it matters only whether it is true.
fn condition(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    expr.transform_down(|expr| {
        if matches!(operator(&expr), Some(Operator::And | Operator::Or)) {
            return Ok(Transformed::no(expr));
        }
        let rewritten = match &expr {
            Expr::InSubquery(test) if !test.negated => expr.map_children(|key| value(key, schema)),
            _ => value(expr, schema),
        };
        rewritten.map(skip_children)
    })
}

/// Rewrites an expression in which NULL differs from false.
fn value(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    expr.transform_down(|expr| {
        let rewritten = match expr {
            Expr::InSubquery(test) => three_valued(test, schema).map(Transformed::yes),
            Expr::IsTrue(_) | Expr::IsNotTrue(_) => {
                expr.map_children(|test| condition(test, schema))
            }
            Expr::Case(ref case) if case.expr.is_none() => {
                // The operands are WHEN and THEN by turns, and then ELSE.
                let mut is_when = [true, false].repeat(case.when_then_expr.len()).into_iter();
                expr.map_children(|operand| match is_when.next() {
                    Some(true) => condition(operand, schema),
                    _ => value(operand, schema),
                })
            }
            other => return Ok(Transformed::no(other)),
        };
        rewritten.map(skip_children)
    })
}

fn three_valued(test: InSubquery, schema: &DFSchema) -> Result<Expr> {
    let key = value(*test.expr, schema)?.data;
    let query = Arc::clone(&test.subquery.subquery);
    let Some(column) = query.schema().columns().pop() else {
        return plan_err!("the subquery of IN needs a column");
    };
    let rows = || LogicalPlanBuilder::from(Arc::clone(&query));
    let mut unknown = vec![];
    if has_nulls(&query) {
        unknown.push(has_rows(rows().filter(Expr::Column(column).is_null())?)?);
    }
    if key.nullable(schema)? {
        unknown.push(key.clone().is_null().and(has_rows(rows())?));
    }
    let found = Expr::InSubquery(InSubquery::new(Box::new(key), test.subquery, false)).is_true();
    let is_in = match unknown.into_iter().reduce(Expr::or) {
        Some(unknown) => found.or(unknown.and(lit(ScalarValue::Boolean(None)))),
        None => found,
    };
    Ok(if test.negated { !is_in } else { is_in })
}

fn has_rows(query: LogicalPlanBuilder) -> Result<Expr> {
    // A query that does not depend on the outer row is joined to every one, so one row is enough.
    let query = match is_correlated(query.plan()) {
        true => query,
        false => query.limit(0, Some(1))?,
    };
    Ok(exists(Arc::new(query.build()?)))
}
