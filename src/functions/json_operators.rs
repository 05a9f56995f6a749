//! `->` and `->>`.
//!
//! In DataFusion's default dialect they bind more loosely than `=` and `||`. `lance_sql` corrects
//! that while it parses, and passes them on as custom operators. Any others are refused beside
//! another operator, since the plan does not show whether the user meant that grouping.

use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::sql::sqlparser::ast::BinaryOperator;

use super::json::Output;

#[derive(Debug)]
pub(super) struct JsonOperators;

impl ExprPlanner for JsonOperators {
    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        _: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        let (output, is_grouped) = match &expr.op {
            BinaryOperator::Arrow => (Output::Json, false),
            BinaryOperator::LongArrow => (Output::Text, false),
            BinaryOperator::Custom(op) if op == "->" => (Output::Json, true),
            BinaryOperator::Custom(op) if op == "->>" => (Output::Text, true),
            _ => return Ok(PlannerResult::Original(expr)),
        };
        let RawBinaryExpr { op, left, right } = expr;
        let is_operation = |side: &Expr| {
            matches!(
                side,
                Expr::BinaryExpr(_)
                    | Expr::Like(_)
                    | Expr::InList(_)
                    | Expr::Between(_)
                    | Expr::IsNull(_)
                    | Expr::IsNotNull(_)
            )
        };
        if !is_grouped && (is_operation(&left) || is_operation(&right)) {
            return plan_err!(
                "here {op} binds more loosely than the operator beside it; write (value {op} key) in parentheses"
            );
        }
        // Other databases read such a key as a path. Here it would find nothing.
        if let Some(Some(key)) = right.as_literal().and_then(|key| key.try_as_str())
            && (key.starts_with("$.") || key.starts_with("$["))
        {
            return plan_err!(
                "{op} takes one key or index, not the path '{key}'; chain them, as in value -> 'a' {op} 0"
            );
        }
        Ok(PlannerResult::Planned(
            output.function().call(vec![left, right]),
        ))
    }
}
