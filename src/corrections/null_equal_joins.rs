//! Keeps `=` and `IS NOT DISTINCT FROM` apart in the keys of joins.
//!
//! A join has one setting for whether NULL keys are equal. In DataFusion 54,
//! `ExtractEquijoinPredicate` adds `=` to the keys of a join where they are, and
//! `EliminateCrossJoin` rebuilds a tree of inner joins with the setting of the topmost.

use std::sync::Arc;

use datafusion::common::NullEquality;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, Operator, Projection};
use datafusion::optimizer::OptimizerConfig;

use super::{Rewritten, Rule};

pub(super) const NEW_KEYS: Rule = Rule {
    name: "lance_null_equal_keys",
    applies: matches_nulls,
    steps: &[reject_null_keys],
};

pub(super) const REORDERING: Rule = Rule {
    name: "lance_null_equal_joins",
    applies: matches_nulls,
    steps: &[separate_joins],
};

fn matches_nulls(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull)
}

fn is_inner_join(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::Join(join) if join.join_type == JoinType::Inner)
}

/// Adds `a IS NOT NULL` beside each `a = b` that may become a key.
fn reject_null_keys(node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    let is_affected = matches_nulls(&node);
    let mut join = match node {
        LogicalPlan::Join(join) if is_affected => join,
        other => return Ok(Transformed::no(other)),
    };
    let filter = join.filter.take();
    let mut tests = filter.map(split_conjunction_owned).unwrap_or_default();
    let guards = tests.iter().filter_map(|test| match test {
        Expr::BinaryExpr(test) if test.op == Operator::Eq => Some(test.left.clone().is_not_null()),
        _ => None,
    });
    let guards = Vec::from_iter(guards.filter(|guard| !tests.contains(guard)));
    let transformed = !guards.is_empty();
    tests.extend(guards);
    join.filter = conjunction(tests);
    Ok(Transformed::new_transformed(
        LogicalPlan::Join(join),
        transformed,
    ))
}

/// Puts projections around such a join, which `EliminateCrossJoin` does not look through. They
/// change nothing, so `OptimizeProjections` removes them.
fn separate_joins(node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    if !is_inner_join(&node) && !matches!(node, LogicalPlan::Filter(_)) {
        return Ok(Transformed::no(node));
    }
    let is_affected = matches_nulls(&node);
    node.map_children(|input| {
        if !is_inner_join(&input) || !(is_affected || matches_nulls(&input)) {
            return Ok(Transformed::no(input));
        }
        let schema = Arc::clone(input.schema());
        let same = Projection::new_from_schema(Arc::new(input), schema);
        Ok(Transformed::yes(LogicalPlan::Projection(same)))
    })
}
