//! Compares timestamps and times in the finer of their units.
//!
//! `timeunit_coercion` of DataFusion 54 picks the coarser, and `string_temporal_coercion` reads a
//! string in the unit of the time beside it. Either cuts off a fraction of a second. Here the
//! coarser side is cast before DataFusion coerces types. Against a constant, the simplifier takes
//! that cast off again, so scans prune as before.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::utils::disjunction;
use datafusion::logical_expr::{
    Between, Case, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Subquery, cast, lit,
    try_cast,
};
use datafusion::optimizer::OptimizerConfig;
use datafusion::sql::sqlparser::ast::BinaryOperator;

use super::tree::{input_schema, is_comparison, is_constant, map_expressions, mentions};
use super::{Rewritten, Rule};

pub(super) const RULE: Rule = Rule {
    name: "lance_time_units",
    applies: compares_values,
    steps: &[align_node],
};

/// Aligns comparisons as SQL is planned, for the views that `SessionContext::sql` creates.
#[derive(Debug)]
pub(super) struct ComparisonPlanner;

impl ExprPlanner for ComparisonPlanner {
    fn plan_binary_op(
        &self,
        mut expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq, Spaceship};
        if matches!(expr.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | Spaceship) {
            align(&mut expr.left, schema, &mut expr.right, schema);
        }
        Ok(PlannerResult::Original(expr))
    }
}

pub(super) fn ticks_per_second(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    }
}

pub(super) fn timestamp(ticks: i64, unit: TimeUnit, zone: Option<Arc<str>>) -> Expr {
    lit(match unit {
        TimeUnit::Second => ScalarValue::TimestampSecond(Some(ticks), zone),
        TimeUnit::Millisecond => ScalarValue::TimestampMillisecond(Some(ticks), zone),
        TimeUnit::Microsecond => ScalarValue::TimestampMicrosecond(Some(ticks), zone),
        TimeUnit::Nanosecond => ScalarValue::TimestampNanosecond(Some(ticks), zone),
    })
}

fn compares_values(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::Join(_))
        || mentions(node, |expr| match expr {
            Expr::BinaryExpr(binary) => is_comparison(binary.op),
            Expr::Case(case) => case.expr.is_some(),
            Expr::Between(_) | Expr::InList(_) | Expr::InSubquery(_) | Expr::SetComparison(_) => {
                true
            }
            _ => false,
        })
}

fn align_node(mut node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    if !compares_values(&node) {
        return Ok(Transformed::no(node));
    }
    let mut keys_changed = false;
    if let LogicalPlan::Join(join) = &mut node {
        for (left, right) in &mut join.on {
            keys_changed |= align(left, join.left.schema(), right, join.right.schema());
        }
    }
    let schema = input_schema(&node)?;
    let mut node = map_expressions(node, |expr| align_comparisons(expr, &schema))?;
    node.transformed |= keys_changed;
    Ok(node)
}

pub(super) fn align_comparisons(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let pair = |left: &Expr, mut right: Expr, compare: fn(Expr, Expr) -> Expr| {
        let mut left = left.clone();
        align(&mut left, schema, &mut right, schema);
        compare(left, right)
    };
    let negate = |test: Expr, negated: bool| if negated { !test } else { test };
    expr.transform_up(|mut expr| {
        let changed = match &mut expr {
            Expr::BinaryExpr(binary) if is_comparison(binary.op) => {
                align(&mut binary.left, schema, &mut binary.right, schema)
            }
            Expr::InSubquery(test) => align_subquery(&mut test.expr, schema, &mut test.subquery)?,
            Expr::SetComparison(test) => {
                align_subquery(&mut test.expr, schema, &mut test.subquery)?
            }
            _ => false,
        };
        // What compares one value with several is taken apart, since they would share one type.
        Ok(Transformed::yes(match expr {
            Expr::Between(Between {
                expr,
                negated,
                low,
                high,
            }) if units_differ(&expr, [&*low, &*high], schema) => {
                let within = pair(&expr, *low, Expr::gt_eq).and(pair(&expr, *high, Expr::lt_eq));
                negate(within, negated)
            }
            Expr::InList(InList {
                mut expr,
                mut list,
                negated,
            }) if units_differ(&expr, &list, schema) => match are_like_constants(&list, schema) {
                true => {
                    for item in &mut list {
                        align(&mut expr, schema, item, schema);
                    }
                    expr.in_list(list, negated)
                }
                false => {
                    let tests = list.into_iter().map(|item| pair(&expr, item, Expr::eq));
                    negate(disjunction(tests).unwrap_or_else(|| lit(false)), negated)
                }
            },
            Expr::Case(Case {
                expr: Some(subject),
                when_then_expr: arms,
                else_expr,
            }) if units_differ(&subject, arms.iter().map(|arm| &*arm.0), schema) => {
                let arms = arms.into_iter();
                let arms =
                    arms.map(|(when, then)| (Box::new(pair(&subject, *when, Expr::eq)), then));
                Expr::Case(Case::new(None, arms.collect(), else_expr))
            }
            other => return Ok(Transformed::new_transformed(other, changed)),
        }))
    })
}

/// The type of the values of `expr`. If it has none, coercion will say why.
fn value_type(expr: &Expr, schema: &DFSchema) -> DataType {
    match expr.get_type(schema) {
        Ok(DataType::Dictionary(_, values)) => *values,
        Ok(other) => other,
        Err(_) => DataType::Null,
    }
}

/// Whether one type for `subject` and all of `others` could lose a fraction of a second.
fn units_differ<'a>(
    subject: &'a Expr,
    others: impl IntoIterator<Item = &'a Expr>,
    schema: &DFSchema,
) -> bool {
    let subject_type = value_type(subject, schema);
    if !subject_type.is_temporal() && !subject_type.is_string() {
        return false;
    }
    let (mut units, mut has_timestamp) = (vec![], false);
    for operand in others.into_iter().chain([subject]) {
        if is_finer_than_time(operand, &subject_type) {
            return true;
        }
        units.push(match value_type(operand, schema) {
            DataType::Null => continue,
            DataType::Timestamp(unit, _) => {
                has_timestamp = true;
                unit
            }
            // As strings and dates are coerced.
            _ => TimeUnit::Nanosecond,
        });
    }
    has_timestamp && units.windows(2).any(|pair| pair[0] != pair[1])
}

/// Whether `text` is a string literal with more digits after its point than `time` holds.
fn is_finer_than_time(text: &Expr, time: &DataType) -> bool {
    let (DataType::Time32(unit) | DataType::Time64(unit)) = time else {
        return false;
    };
    let text = text.as_literal().and_then(|value| value.try_as_str()?);
    let fraction = text.and_then(|text| text.split_once('.'));
    fraction.is_some_and(|(_, digits)| {
        digits.trim_end_matches('0').len() > ticks_per_second(*unit).ilog10() as usize
    })
}

fn are_like_constants(list: &[Expr], schema: &DFSchema) -> bool {
    let types = list.iter().map(|item| value_type(item, schema));
    let types = Vec::from_iter(types.filter(|it| !it.is_null()));
    list.iter().all(is_constant) && types.windows(2).all(|pair| pair[0] == pair[1])
}

/// Casts the coarser of two operands to the unit of the other. Says whether it did.
fn align(left: &mut Expr, left_in: &DFSchema, right: &mut Expr, right_in: &DFSchema) -> bool {
    let (left_type, right_type) = (value_type(left, left_in), value_type(right, right_in));
    widen(left, &left_type, right, &right_type) || widen(right, &right_type, left, &left_type)
}

fn widen(value: &mut Expr, own_type: &DataType, other: &Expr, other_type: &DataType) -> bool {
    if is_finer_than_time(other, own_type) {
        *value = cast(value.clone(), DataType::Time64(TimeUnit::Nanosecond));
        return true;
    }
    let (DataType::Timestamp(unit, zone), DataType::Timestamp(finer, other_zone)) =
        (own_type, other_type)
    else {
        return false;
    };
    if ticks_per_second(*unit) >= ticks_per_second(*finer) {
        return false;
    }
    // The zone first, so that the change of unit is outermost and can be taken off again.
    let zoned = match (zone, other_zone) {
        (None, Some(_)) => cast(
            value.clone(),
            DataType::Timestamp(*unit, other_zone.clone()),
        ),
        _ => value.clone(),
    };
    let zone = zone.clone().or_else(|| other_zone.clone());
    *value = match is_constant(other) && !is_constant(value) {
        true => cast(zoned, DataType::Timestamp(*finer, zone)),
        false => {
            let name = value.schema_name().to_string();
            saturating_cast(zoned, *unit, *finer, zone).alias(name)
        }
    };
    true
}

/// Nanoseconds end in 2262, and a plain cast would fail on the 9999-12-31 that stands for "never".
fn saturating_cast(value: Expr, from: TimeUnit, to: TimeUnit, zone: Option<Arc<str>>) -> Expr {
    let factor = ticks_per_second(to) / ticks_per_second(from);
    let arm = |beyond: fn(Expr, Expr) -> Expr, end: i64| {
        let test = beyond(value.clone(), timestamp(end / factor, from, zone.clone()));
        (Box::new(test), Box::new(timestamp(end, to, zone.clone())))
    };
    let arms = vec![arm(Expr::gt, i64::MAX), arm(Expr::lt, i64::MIN)];
    let within = try_cast(value, DataType::Timestamp(to, zone));
    Expr::Case(Case::new(None, arms, Some(Box::new(within))))
}

fn align_subquery(value: &mut Expr, schema: &DFSchema, query: &mut Subquery) -> Result<bool> {
    let rows = Arc::clone(&query.subquery);
    let mut columns = rows.schema().columns();
    let Some(column) = columns.pop().filter(|_| columns.is_empty()) else {
        return Ok(false);
    };
    let mut aligned = Expr::Column(column);
    let changed = align(value, schema, &mut aligned, rows.schema());
    if aligned.try_as_col().is_none() {
        let aligned = aligned.unalias().alias("__aligned");
        query.subquery = Arc::new(LogicalPlanBuilder::from(rows).project([aligned])?.build()?);
    }
    Ok(changed)
}
