//! Ways to search and rewrite plans and expressions that the corrections share.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};

use super::Rewritten;

pub(super) fn stop_if(found: bool) -> TreeNodeRecursion {
    match found {
        true => TreeNodeRecursion::Stop,
        false => TreeNodeRecursion::Continue,
    }
}

/// Whether any part of `expr` passes `test`. Subqueries are not entered.
pub(super) fn contains(expr: &Expr, test: impl Fn(&Expr) -> bool) -> bool {
    matches!(expr.exists(|part| Ok(test(part))), Ok(true))
}

/// Whether any part of this node's own expressions passes `test`.
pub(super) fn mentions(node: &LogicalPlan, test: impl Fn(&Expr) -> bool) -> bool {
    let search = node.apply_expressions(|expr| Ok(stop_if(contains(expr, &test))));
    matches!(search, Ok(TreeNodeRecursion::Stop))
}

pub(super) fn is_subquery(expr: &Expr) -> bool {
    matches!(
        expr,
        Expr::Exists(_) | Expr::InSubquery(_) | Expr::SetComparison(_) | Expr::ScalarSubquery(_)
    )
}

/// Whether the optimizer will fold `expr` into a literal.
pub(super) fn is_constant(expr: &Expr) -> bool {
    !contains(expr, |part| {
        is_subquery(part)
            || part.is_volatile_node()
            || matches!(
                part,
                Expr::Column(_)
                    | Expr::OuterReferenceColumn(..)
                    | Expr::Placeholder(_)
                    | Expr::AggregateFunction(_)
                    | Expr::WindowFunction(_)
                    | Expr::LambdaVariable(_)
            )
    })
}

pub(super) fn operator(expr: &Expr) -> Option<Operator> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { op, .. }) => Some(*op),
        _ => None,
    }
}

pub(super) fn is_comparison(op: Operator) -> bool {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    matches!(
        op,
        Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom
    )
}

/// The columns that the expressions of `node` can name.
pub(super) fn input_schema(node: &LogicalPlan) -> Result<DFSchema> {
    match node {
        LogicalPlan::TableScan(scan) => {
            DFSchema::try_from_qualified_schema(scan.table_name.clone(), &scan.source.schema())
        }
        _ => Ok(merge_schema(&node.inputs())),
    }
}

/// Rewrites the expressions of `node`, and keeps the names of its columns.
pub(super) fn map_expressions(
    node: LogicalPlan,
    mut rewrite: impl FnMut(Expr) -> Result<Transformed<Expr>>,
) -> Rewritten {
    let names = NamePreserver::new(&node);
    let mut keep_name = |expr: Expr| -> Result<Transformed<Expr>> {
        let name = names.save(&expr);
        let rewritten = rewrite(expr)?;
        Ok(match rewritten.transformed {
            true => Transformed::yes(name.restore(rewritten.data)),
            false => Transformed::no(rewritten.data),
        })
    };
    node.map_expressions(|expr| match expr {
        Expr::GroupingSet(_) => expr.map_children(&mut keep_name),
        _ => keep_name(expr),
    })
}

/// Rewrites each operand of a chain of ANDs.
pub(super) fn map_conjuncts(
    predicate: Expr,
    mut rewrite: impl FnMut(Expr) -> Result<Transformed<Expr>>,
) -> Result<Transformed<Expr>> {
    predicate.transform_down(|expr| match operator(&expr) {
        Some(Operator::And) => Ok(Transformed::no(expr)),
        _ => rewrite(expr).map(skip_children),
    })
}

/// Keeps `transform_down` out of an expression that is finished.
pub(super) fn skip_children(expr: Transformed<Expr>) -> Transformed<Expr> {
    Transformed::new(expr.data, expr.transformed, TreeNodeRecursion::Jump)
}
