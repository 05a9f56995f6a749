//! Keeps the columns of a correlated condition apart from others of the same name.
//!
//! `build_join` of DataFusion 54 adds those columns to the subquery's output, puts all under one
//! alias, and finds them again by their bare names. `u.a` and `v.a` then are one column, and so are
//! the outer and the inner `t.a` of `a > ANY (SELECT a FROM t)`.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result};
use datafusion::logical_expr::expr_rewriter::replace_col;
use datafusion::logical_expr::utils::{conjunction, split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, LogicalPlanBuilder};
use datafusion::optimizer::decorrelate_predicate_subquery::DecorrelatePredicateSubquery;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::unsupported::refusal;
use super::{any_node, correlated_columns, is_correlated};
use crate::corrections::Rewritten;
use crate::corrections::tree::{contains, is_subquery, map_expressions, mentions};

pub(super) fn rename_clashes(node: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
    if mentions(&node, is_subquery) {
        return map_expressions(node, |expr| {
            expr.transform_up(|it| rename_results(it, config))
        });
    }
    if !matches!(node, LogicalPlan::Subquery(_)) {
        return Ok(Transformed::no(node));
    }
    node.map_children(|query| {
        let query = map_correlated_filters(query, |filter| join_nested_tests(filter, config))?;
        query.transform_data(|query| {
            let columns = correlated_columns(&query);
            let shadows = any_node(&query, |node| match node {
                LogicalPlan::Filter(filter) => {
                    let inner = filter.input.schema().columns();
                    inner.iter().any(|column| shadows_outer(filter, column))
                }
                _ => false,
            });
            if !shadows && !columns.iter().any(|it| clashes(it, &columns, &query)) {
                return Ok(Transformed::no(query));
            }
            if any_node(&query, hides_new_columns) {
                return refusal("two columns of one name, above a correlated table in its FROM");
            }
            map_correlated_filters(query, |filter| rename(filter, config))
        })
    })
}

/// `PullUpCorrelatedExpr` does not add the columns that it pulls up to the schemas of these.
fn hides_new_columns(node: &LogicalPlan) -> bool {
    use LogicalPlan::{Join, SubqueryAlias, Window};
    matches!(node, Join(_) | SubqueryAlias(_) | Window(_)) && is_correlated(node)
}

fn map_correlated_filters(
    query: LogicalPlan,
    mut rewrite: impl FnMut(Filter) -> Rewritten,
) -> Rewritten {
    let skip_nested = |node: LogicalPlan| -> Rewritten {
        let next = match node {
            LogicalPlan::Subquery(_) => TreeNodeRecursion::Jump,
            _ => TreeNodeRecursion::Continue,
        };
        Ok(Transformed::new(node, false, next))
    };
    query.transform_down_up(skip_nested, |node| match node {
        LogicalPlan::Filter(filter) if filter.predicate.contains_outer() => rewrite(filter),
        other => Ok(Transformed::no(other)),
    })
}

/// Each subquery within a correlated condition becomes a column named `mark`. They are made now,
/// so that they can be renamed.
fn join_nested_tests(filter: Filter, config: &dyn OptimizerConfig) -> Rewritten {
    let mut tests = split_conjunction(&filter.predicate).into_iter();
    match tests.any(|test| test.contains_outer() && contains(test, is_subquery)) {
        true => DecorrelatePredicateSubquery::new().rewrite(LogicalPlan::Filter(filter), config),
        false => Ok(Transformed::no(LogicalPlan::Filter(filter))),
    }
}

fn clashes(column: &Column, correlated: &[Column], query: &LogicalPlan) -> bool {
    let is_namesake = |other: &Column| other != column && other.name == column.name;
    // Above a derived table, the column goes by that table's name.
    let is_same = |other: &Column| {
        other == column
            || any_node(query, |node| match node {
                LogicalPlan::SubqueryAlias(table) => {
                    other.relation.as_ref() == Some(&table.alias)
                        && correlated_columns(node).contains(column)
                }
                _ => false,
            })
    };
    let takes_name = |output: &Expr| {
        let (_, name) = output.qualified_name();
        (name == column.name || name == column.flat_name())
            && !output.try_as_col().is_some_and(is_same)
    };
    correlated.iter().any(is_namesake)
        || any_node(query, |node| match node {
            LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_) => {
                is_correlated(node) && node.expressions().iter().any(takes_name)
            }
            _ => false,
        })
}

/// Whether an outer column that `filter` names could also be found in its input.
fn shadows_outer(filter: &Filter, column: &Column) -> bool {
    contains(&filter.predicate, |part| match part {
        Expr::OuterReferenceColumn(_, outer) => {
            outer == column || (outer.relation.is_none() && outer.name == column.name)
        }
        _ => false,
    })
}

/// Gives new names, for the correlated conditions of `filter`, to the columns that could clash.
fn rename(filter: Filter, config: &dyn OptimizerConfig) -> Rewritten {
    let (correlated, others): (Vec<_>, Vec<_>) = split_conjunction_owned(filter.predicate.clone())
        .into_iter()
        .partition(Expr::contains_outer);
    let (mut below, mut above, mut new_names) = (vec![], vec![], HashMap::new());
    for column in filter.input.schema().columns() {
        let is_used = |test: &Expr| test.column_refs().contains(&column);
        let value = Expr::Column(column.clone());
        if correlated.iter().any(is_used) || shadows_outer(&filter, &column) {
            let name = config.alias_generator().next("__correlated_column");
            let renamed = Column::new_unqualified(&name);
            below.push(value.alias(name));
            let restored = Expr::Column(renamed.clone());
            above.push(restored.alias_qualified(column.relation.clone(), &column.name));
            new_names.insert(column, renamed);
        } else {
            below.push(value.clone());
            above.push(value);
        }
    }
    let mut rows = LogicalPlanBuilder::from(filter.input);
    if let Some(others) = conjunction(others) {
        rows = rows.filter(others)?;
    }
    rows = rows.project(below)?;
    if let Some(correlated) = conjunction(correlated) {
        rows = rows.filter(replace_col(correlated, &new_names.iter().collect())?)?;
    }
    Ok(Transformed::yes(rows.project(above)?.build()?))
}

/// A column without a table's name is found on either side of the join, so where the test has one,
/// the result of its subquery gets new names.
fn rename_results(mut test: Expr, config: &dyn OptimizerConfig) -> Result<Transformed<Expr>> {
    let has_bare_name = |expr: &Expr| {
        contains(expr, |part| match part {
            Expr::Column(column) | Expr::OuterReferenceColumn(_, column) => {
                column.relation.is_none()
            }
            _ => false,
        })
    };
    let (query, compared) = match &mut test {
        Expr::Exists(test) => (&mut test.subquery, false),
        Expr::InSubquery(test) => {
            let result = test.subquery.subquery.head_output_expr()?;
            let compared = has_bare_name(&test.expr) || result.as_ref().is_some_and(has_bare_name);
            (&mut test.subquery, compared)
        }
        _ => return Ok(Transformed::no(test)),
    };
    if !compared && !query.outer_ref_columns.iter().any(has_bare_name) {
        return Ok(Transformed::no(test));
    }
    let results = query.subquery.schema().columns().into_iter();
    let results =
        results.map(|it| Expr::Column(it).alias(config.alias_generator().next("__result")));
    let rows = LogicalPlanBuilder::from(Arc::clone(&query.subquery)).project(results)?;
    query.subquery = Arc::new(rows.build()?);
    Ok(Transformed::yes(test))
}
