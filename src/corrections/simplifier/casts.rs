//! Takes a cast off a comparison only where that keeps the result.
//!
//! `unwrap_cast_in_comparison_for_binary` of DataFusion 54, and its twin for IN lists, turn
//! `CAST(x AS T) = literal` into `x = literal` whenever the literal converts to the type of `x`.
//! That is wrong if the cast rounds, shifts or gives NULL, or if the literal is truncated.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, binary_expr, lit};

use crate::corrections::time_units::{ticks_per_second, timestamp};
use crate::corrections::tree::is_constant;

type Zone = Option<Arc<str>>;

pub(super) fn is_cast_of_variable(expr: &Expr) -> bool {
    match expr {
        Expr::Cast(cast) => cast.expr.as_literal().is_none(),
        Expr::TryCast(cast) => cast.expr.as_literal().is_none(),
        // These are simplified into casts.
        Expr::ScalarFunction(call) => {
            let casts = [
                "arrow_cast",
                "arrow_try_cast",
                "cast_to_type",
                "try_cast_to_type",
            ];
            casts.contains(&call.name()) && !is_constant(expr)
        }
        _ => false,
    }
}

pub(super) fn is_unsafe_to_unwrap(expr: &Expr, schema: &DFSchema) -> bool {
    match expr {
        _ if !is_cast_of_variable(expr) => false,
        Expr::Cast(cast) => {
            let from = cast.expr.get_type(schema);
            from.is_ok_and(|from| changes_values(&from, cast.field.data_type()))
        }
        _ => true,
    }
}

fn changes_values(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (DataType::Timestamp(from, from_zone), DataType::Timestamp(to, to_zone)) => {
            from != to || shifts(from_zone, to_zone)
        }
        (DataType::Timestamp(..), _) | (_, DataType::Timestamp(..)) => true,
        _ => match (scale(from), scale(to)) {
            (Some(from), Some(to)) => from < 0 || to < from,
            _ => false,
        },
    }
}

/// Arrow reads a timestamp without a zone as a local time of the zone that it is cast to.
fn shifts(from: &Zone, to: &Zone) -> bool {
    from.is_none() && !matches!(to.as_deref(), None | Some("UTC" | "+00:00"))
}

fn scale(number: &DataType) -> Option<i8> {
    use DataType::{Decimal32, Decimal64, Decimal128, Decimal256};
    match number {
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => {
            Some(*scale)
        }
        other => other.is_integer().then_some(0),
    }
}

/// Compares a timestamp that is cast to a finer unit in its own unit instead, so that statistics
/// and indexes apply and the cast cannot overflow.
pub(super) fn unwrap_exactly(mut expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    let mut transformed = false;
    while let Some(unwrapped) = unwrap_once(&expr, schema) {
        (expr, transformed) = (unwrapped, true);
    }
    Transformed::new_transformed(expr, transformed)
}

fn unwrap_once(expr: &Expr, schema: &DFSchema) -> Option<Expr> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match right.as_literal() {
            Some(value) => Widened::of(left, schema)?.compare(*op, value),
            None => {
                let value = left.as_literal()?;
                Widened::of(right, schema)?.compare(op.swap()?, value)
            }
        },
        Expr::InList(test) => Widened::of(&test.expr, schema)?.is_in(test),
        _ => None,
    }
}

/// A timestamp that is cast to a finer unit.
struct Widened<'a> {
    value: &'a Expr,
    unit: TimeUnit,
    zone: Zone,
    finer: TimeUnit,
}

impl<'a> Widened<'a> {
    fn of(expr: &'a Expr, schema: &DFSchema) -> Option<Self> {
        let Expr::Cast(cast) = expr else {
            return None;
        };
        let (DataType::Timestamp(unit, zone), DataType::Timestamp(finer, to_zone)) =
            (cast.expr.get_type(schema).ok()?, cast.field.data_type())
        else {
            return None;
        };
        let widens = ticks_per_second(unit) <= ticks_per_second(*finer) && !shifts(&zone, to_zone);
        widens.then_some(Self {
            value: &cast.expr,
            unit,
            zone,
            finer: *finer,
        })
    }

    /// The values of the coarse unit just below and above `literal`, which are equal if it is one.
    fn neighbors(&self, literal: &ScalarValue) -> Option<(Expr, Expr)> {
        let ticks = match (literal, self.finer) {
            (ScalarValue::TimestampSecond(ticks, _), TimeUnit::Second)
            | (ScalarValue::TimestampMillisecond(ticks, _), TimeUnit::Millisecond)
            | (ScalarValue::TimestampMicrosecond(ticks, _), TimeUnit::Microsecond)
            | (ScalarValue::TimestampNanosecond(ticks, _), TimeUnit::Nanosecond) => *ticks,
            _ => return None,
        };
        let Some(ticks) = ticks else {
            let own_type = DataType::Timestamp(self.unit, self.zone.clone());
            let null = lit(ScalarValue::try_new_null(&own_type).ok()?);
            return Some((null.clone(), null));
        };
        let factor = ticks_per_second(self.finer) / ticks_per_second(self.unit);
        let floor = ticks.div_euclid(factor);
        let ceiling = floor + i64::from(ticks.rem_euclid(factor) != 0);
        let coarse = |ticks| timestamp(ticks, self.unit, self.zone.clone());
        Some((coarse(floor), coarse(ceiling)))
    }

    fn compare(&self, op: Operator, literal: &ScalarValue) -> Option<Expr> {
        use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
        let (floor, ceiling) = self.neighbors(literal)?;
        let test = |op, bound| binary_expr(self.value.clone(), op, bound);
        Some(match op {
            Gt | LtEq => test(op, floor),
            Lt | GtEq => test(op, ceiling),
            Eq | NotEq | IsDistinctFrom | IsNotDistinctFrom if floor == ceiling => test(op, floor),
            // No value is equal, but a NULL must still give NULL.
            Eq => test(GtEq, ceiling).and(test(LtEq, floor)),
            NotEq => test(Lt, ceiling).or(test(Gt, floor)),
            IsDistinctFrom | IsNotDistinctFrom => lit(op == IsDistinctFrom),
            _ => return None,
        })
    }

    fn is_in(&self, test: &InList) -> Option<Expr> {
        let mut exact = vec![];
        for item in &test.list {
            let (floor, ceiling) = self.neighbors(item.as_literal()?)?;
            exact.extend((floor == ceiling).then_some(floor));
        }
        if !exact.is_empty() {
            return Some(self.value.clone().in_list(exact, test.negated));
        }
        let op = match test.negated {
            true => Operator::NotEq,
            false => Operator::Eq,
        };
        self.compare(op, test.list.first()?.as_literal()?)
    }
}
