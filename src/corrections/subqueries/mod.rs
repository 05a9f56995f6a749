//! Prepares subqueries for the rules of DataFusion that turn them into joins.

mod in_subquery;
mod names;
mod nullability;
mod select_list;
mod single_row;
mod unsupported;

use datafusion::common::Column;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Aggregate, LogicalPlan};

use super::Rule;
use super::tree::{is_subquery, mentions, stop_if};

pub(super) const NULLABILITY: Rule = Rule {
    name: "lance_nullable_subqueries",
    applies: has_subquery,
    steps: &[nullability::declare_nullable],
};

pub(super) const QUANTIFIER_NAMES: Rule = Rule {
    name: "lance_quantifier_names",
    applies: select_list::has_quantifier,
    steps: &[select_list::alias_quantifiers],
};

/// In this order, since the first two make subqueries that the others must see.
pub(super) const DECORRELATION: Rule = Rule {
    name: "lance_subqueries",
    applies: has_subquery,
    steps: &[
        in_subquery::keep_nulls,
        single_row::as_scalars,
        unsupported::refuse,
        names::rename_clashes,
        select_list::as_joins,
    ],
};

pub(super) const NULL_AWARE_JOINS: Rule = Rule {
    name: "lance_null_aware_joins",
    applies: in_subquery::is_null_aware,
    steps: &[in_subquery::keep_filters_out],
};

fn has_subquery(node: &LogicalPlan) -> bool {
    // The right side of a LATERAL join is a node.
    matches!(node, LogicalPlan::Subquery(_)) || mentions(node, is_subquery)
}

/// Whether any node of `query` passes `test`. Nested subqueries have their own outer query, and
/// are left out.
fn any_node(query: &LogicalPlan, mut test: impl FnMut(&LogicalPlan) -> bool) -> bool {
    let search = query.apply(|node| match node {
        LogicalPlan::Subquery(_) => Ok(TreeNodeRecursion::Jump),
        _ => Ok(stop_if(test(node))),
    });
    matches!(search, Ok(TreeNodeRecursion::Stop))
}

fn is_correlated(query: &LogicalPlan) -> bool {
    any_node(query, LogicalPlan::contains_outer_reference)
}

/// The subquery's own columns in the conditions that name the outer query.
fn correlated_columns(query: &LogicalPlan) -> Vec<Column> {
    let mut columns = vec![];
    any_node(query, |node| {
        if let LogicalPlan::Filter(filter) = node {
            let tests = split_conjunction(&filter.predicate).into_iter();
            for test in tests.filter(|test| test.contains_outer()) {
                columns.extend(test.column_refs().into_iter().cloned());
            }
        }
        false
    });
    columns.sort();
    columns.dedup();
    columns
}

/// Whether this gives a row even for an outer row that no inner row matches.
fn is_correlated_total(aggregate: &Aggregate) -> bool {
    aggregate.group_expr.is_empty() && is_correlated(&aggregate.input)
}
