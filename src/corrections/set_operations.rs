//! Makes `EXCEPT ALL` and `INTERSECT ALL` count duplicates.
//!
//! `LogicalPlanBuilder::intersect_or_except` of DataFusion 54 plans them as an anti or semi join on
//! every column, which keeps all copies of a row or none. Here the copies on each side are
//! numbered, and the number is one more key.
//!
//! Nothing but its shape says that a join is a set operation, and the optimizer can give other
//! joins that shape. Those are marked, by a cast of a key to its own type, before a later pass or
//! EXECUTE sees them. Such a cast converts nothing.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, DFSchema, NullEquality, Result};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{
    Distinct, Expr, ExprFunctionExt, ExprSchemable, Join, JoinType, LogicalPlan,
    LogicalPlanBuilder, cast,
};
use datafusion::optimizer::OptimizerConfig;

use super::{Rewritten, Rule};

pub(super) const COUNT_DUPLICATES: Rule = Rule {
    name: "lance_set_operations",
    applies: looks_like_set_operation,
    steps: &[count_duplicates],
};

pub(super) const MARK_OTHER_JOINS: Rule = Rule {
    name: "lance_mark_joins",
    applies: looks_like_set_operation,
    steps: &[mark_other_join],
};

fn looks_like_set_operation(node: &LogicalPlan) -> bool {
    let LogicalPlan::Join(join) = node else {
        return false;
    };
    matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti)
        && join.null_equality == NullEquality::NullEqualsNull
        && join.filter.is_none()
        && !join.on.is_empty()
        // Without ALL the left side is distinct, and the join is right as it is.
        && !is_distinct(&join.left)
        && are_all_columns(join.on.iter().map(|keys| &keys.0), join.left.schema())
        && are_all_columns(join.on.iter().map(|keys| &keys.1), join.right.schema())
}

fn is_distinct(rows: &LogicalPlan) -> bool {
    match rows {
        LogicalPlan::Distinct(Distinct::All(_)) => true,
        // What the optimizer makes of that.
        LogicalPlan::Aggregate(groups) => !matches!(groups.group_expr[..], [Expr::GroupingSet(_)]),
        _ => false,
    }
}

fn are_all_columns<'a>(keys: impl ExactSizeIterator<Item = &'a Expr>, schema: &DFSchema) -> bool {
    keys.len() == schema.fields().len()
        && keys.zip(schema.iter()).all(|(key, (table, field))| {
            let key = match key {
                // The plan of a view is coerced already.
                Expr::Cast(coerced) if coerced.field.data_type() != field.data_type() => {
                    &*coerced.expr
                }
                _ => key,
            };
            key.try_as_col() == Some(&Column::from((table, field)))
        })
}

fn count_duplicates(node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    let is_set_operation = looks_like_set_operation(&node);
    let join = match node {
        LogicalPlan::Join(join) if is_set_operation => join,
        other => return Ok(Transformed::no(other)),
    };
    let columns = join.left.schema().columns().into_iter().map(Expr::Column);
    let (left_keys, right_keys): (Vec<_>, Vec<_>) = join.on.iter().cloned().unzip();
    let (left, left_copy) = number_copies(join.left, left_keys, "__left_copy")?;
    let (right, right_copy) = number_copies(join.right, right_keys, "__right_copy")?;
    let mut on = join.on;
    on.push((left_copy, right_copy));
    let numbered = Join::try_new(
        left,
        right,
        on,
        None,
        join.join_type,
        join.join_constraint,
        join.null_equality,
        false,
    )?;
    let rows = LogicalPlanBuilder::from(LogicalPlan::Join(marked(numbered)?));
    Ok(Transformed::yes(rows.project(columns)?.build()?))
}

/// `rows` with a column that numbers the rows of equal `keys`, and that column.
fn number_copies(
    rows: Arc<LogicalPlan>,
    keys: Vec<Expr>,
    name: &str,
) -> Result<(Arc<LogicalPlan>, Expr)> {
    let number = row_number().partition_by(keys).build()?.alias(name);
    let rows = LogicalPlanBuilder::from(rows).window([number])?.build()?;
    Ok((Arc::new(rows), Expr::Column(Column::new_unqualified(name))))
}

fn mark_other_join(node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    let is_lookalike = looks_like_set_operation(&node);
    match node {
        LogicalPlan::Join(join) if is_lookalike => {
            Ok(Transformed::yes(LogicalPlan::Join(marked(join)?)))
        }
        other => Ok(Transformed::no(other)),
    }
}

fn marked(mut join: Join) -> Result<Join> {
    if let Some((key, _)) = join.on.last_mut() {
        let own_type = key.get_type(join.left.schema())?;
        *key = cast(key.clone(), own_type);
    }
    Ok(join)
}
