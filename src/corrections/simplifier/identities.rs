//! Turns off the identities of DataFusion 54 that do not hold.
//!
//! `distribute_negation` and `is_negative_of` take `-a` for the complement of `a`, so `-a & a`
//! becomes 0. `a ^ a`, `power(a, 0)`, `log(a, a)` and `s ~ '.*'` lose the NULL of their operand.

use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::{Expr, Operator};

use super::{hide, hide_as_volatile};
use crate::corrections::tree::{contains, is_constant};

pub(super) fn matches(expr: &Expr) -> bool {
    use Operator::{BitwiseAnd, BitwiseOr, BitwiseXor, RegexMatch, RegexNotMatch};
    use Operator::{RegexIMatch, RegexNotIMatch};
    let has_identity = match expr {
        Expr::BinaryExpr(binary) => match binary.op {
            BitwiseAnd | BitwiseOr | BitwiseXor => true,
            RegexMatch | RegexNotMatch | RegexIMatch | RegexNotIMatch => {
                contains(&binary.right, |part| {
                    part.as_literal().and_then(|text| text.try_as_str()?) == Some(".*")
                })
            }
            _ => false,
        },
        Expr::ScalarFunction(call) => matches!(call.name(), "power" | "log"),
        _ => false,
    };
    has_identity && !is_constant(expr)
}

/// Hides the last operand, which each of the identities looks at, and the result from a `-`.
pub(super) fn hide_operand(mut expr: Expr) -> Transformed<Expr> {
    if !matches(&expr) {
        return Transformed::no(expr);
    }
    let last = match &mut expr {
        Expr::BinaryExpr(binary) => Some(&mut *binary.right),
        Expr::ScalarFunction(call) => call.args.last_mut(),
        _ => None,
    };
    if let Some(last) = last {
        *last = hide_as_volatile(std::mem::take(last));
    }
    Transformed::yes(hide(expr))
}
