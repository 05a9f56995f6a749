//! Finds the keys that a MERGE joins on, by which it tells whether other writers' rows concern it.

use datafusion::common::DFSchema;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::type_coercion::binary::comparison_coercion;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, try_cast};

use crate::scan::can_push_down;

/// The target's and the source's side of each equality that `on` requires, cast to one type. The
/// target's have no table name. Leaving an equality out only makes more rows seem to match.
pub(super) fn join_keys(
    on: &[Expr],
    target: &DFSchema,
    source: &DFSchema,
) -> (Vec<Expr>, Vec<Expr>) {
    let pair = |stored: &Expr, given: &Expr| {
        if !is_over(stored, target) || !is_over(given, source) {
            return None;
        }
        let (left, right) = (stored.get_type(target).ok()?, given.get_type(source).ok()?);
        let common = comparison_coercion(&left, &right).filter(|common| !common.is_nested())?;
        let stored = try_cast(unnormalize_col(stored.clone()), common.clone());
        Some((stored, try_cast(given.clone(), common)))
    };
    let conditions = on.iter().flat_map(split_conjunction);
    let pairs = conditions.filter_map(|condition| match condition {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: Operator::Eq | Operator::IsNotDistinctFrom,
            right,
        }) => pair(left, right).or_else(|| pair(right, left)),
        _ => None,
    });
    pairs.unzip()
}

/// Whether `key` is computed from a row of `schema` alone.
fn is_over(key: &Expr, schema: &DFSchema) -> bool {
    let columns = key.column_refs();
    can_push_down(key)
        && !columns.is_empty()
        && columns.iter().all(|column| schema.has_column(column))
}
