//! Reduces a DataFusion filter to a [`Predicate`]. What it does not recognise becomes `Unknown`.
//!
//! DataFusion's own `PruningPredicate` cannot say that every row matches, gives up on long IN
//! lists and knows nothing of NaN or of hash buckets.

use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr, Literal,
    NotExpr, TryCastExpr,
};

use super::bound::Bound;
use super::predicate::{Interval, Operand, Predicate, ValueSet};

type Expr = Arc<dyn PhysicalExpr>;

impl Predicate {
    pub(crate) fn of(expr: &Expr, schema: &Schema) -> Self {
        Compiler { schema }.condition(expr)
    }

    /// The conjunction of `parts`. Ranges of one column are intersected, for a better estimate.
    pub(crate) fn all(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Vec::new();
        let parts = parts.into_iter().flat_map(|part| match part {
            Self::And(parts) => parts,
            part => vec![part],
        });
        for part in parts {
            if !all
                .iter_mut()
                .any(|known: &mut Self| known.absorb_range(&part))
            {
                all.push(part);
            }
        }
        Self::And(all)
    }

    fn absorb_range(&mut self, other: &Self) -> bool {
        let (
            Self::Within(operand, ValueSet::Interval(known)),
            Self::Within(other_operand, ValueSet::Interval(other)),
        ) = (self, other)
        else {
            return false;
        };
        match (&*known, other) {
            _ if operand != other_operand => return false,
            ((_, Unbounded), (Unbounded, high)) => known.1 = high.clone(),
            ((Unbounded, _), (low, Unbounded)) => known.0 = low.clone(),
            _ => return false,
        }
        true
    }

    fn negated_if(self, negated: bool) -> Self {
        if negated {
            Self::Not(Box::new(self))
        } else {
            self
        }
    }
}

struct Compiler<'a> {
    schema: &'a Schema,
}

impl Compiler<'_> {
    fn condition(&self, expr: &Expr) -> Predicate {
        self.recognise(expr).unwrap_or(Predicate::Unknown)
    }

    fn recognise(&self, expr: &Expr) -> Option<Predicate> {
        if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            self.binary(expr, binary)
        } else if let Some(not) = expr.downcast_ref::<NotExpr>() {
            Some(self.condition(not.arg()).negated_if(true))
        } else if let Some(is_null) = expr.downcast_ref::<IsNullExpr>() {
            is_null_column(is_null.arg())
        } else if let Some(is_not_null) = expr.downcast_ref::<IsNotNullExpr>() {
            Some(is_null_column(is_not_null.arg())?.negated_if(true))
        } else if let Some(list) = expr.downcast_ref::<InListExpr>() {
            let values: Vec<_> = list.list().iter().map(literal).collect::<Option<_>>()?;
            Some(
                self.one_of(list.expr(), &values)?
                    .negated_if(list.negated()),
            )
        } else if let Some(like) = expr.downcast_ref::<LikeExpr>() {
            let pattern = text(literal(like.pattern())?).filter(|_| !like.case_insensitive())?;
            Some(self.like(like.expr(), pattern)?.negated_if(like.negated()))
        } else if let Some(value) = literal(expr) {
            match value {
                ScalarValue::Boolean(result) => Some(Predicate::Constant(*result)),
                _ => None,
            }
        } else {
            self.one_of(expr, &[&ScalarValue::Boolean(Some(true))])
        }
    }

    fn binary(&self, whole: &Expr, binary: &BinaryExpr) -> Option<Predicate> {
        let (left, op, right) = (binary.left(), *binary.op(), binary.right());
        if matches!(op, Operator::And | Operator::Or) {
            let parts = operands_of(whole, op)
                .into_iter()
                .map(|part| self.condition(part));
            return Some(match op {
                Operator::And => Predicate::all(parts),
                _ => Predicate::Or(parts.collect()),
            });
        }
        let (expr, op, value) = match literal(right) {
            Some(value) => (left, op, value),
            None => (right, op.swap()?, literal(left)?),
        };
        let bound = || Bound::of(value);
        let interval = match op {
            Operator::Eq | Operator::NotEq => {
                return Some(self.equals(expr, value)?.negated_if(op == Operator::NotEq));
            }
            Operator::IsDistinctFrom | Operator::IsNotDistinctFrom => {
                let same = match value.is_null() {
                    true => is_null_column(expr)?,
                    false => Predicate::IsTrue(Box::new(self.equals(expr, value)?)),
                };
                return Some(same.negated_if(op == Operator::IsDistinctFrom));
            }
            Operator::Lt => (Unbounded, Excluded(bound()?)),
            Operator::LtEq => (Unbounded, Included(bound()?)),
            Operator::Gt => (Excluded(bound()?), Unbounded),
            Operator::GtEq => (Included(bound()?), Unbounded),
            _ => return None,
        };
        self.between(expr, &value.data_type(), interval)
    }

    fn equals(&self, expr: &Expr, value: &ScalarValue) -> Option<Predicate> {
        match value {
            ScalarValue::Boolean(Some(wanted)) => Some(self.condition(expr).negated_if(!wanted)),
            _ => self.one_of(expr, &[value]),
        }
    }

    fn between(&self, expr: &Expr, data_type: &DataType, interval: Interval) -> Option<Predicate> {
        let operand = self.operand_of_type(expr, data_type)?;
        Some(Predicate::Within(operand, ValueSet::Interval(interval)))
    }

    fn one_of(&self, expr: &Expr, list: &[&ScalarValue]) -> Option<Predicate> {
        let present = list
            .iter()
            .map(|value| plain(value))
            .filter(|value| !value.is_null());
        let values = ScalarValue::iter_to_array(present.clone().cloned()).ok()?;
        let mut sorted: Vec<_> = present.map(Bound::of).collect::<Option<_>>()?;
        sorted.sort_unstable();
        let has_null = sorted.len() < list.len();
        let operand = self.operand_of_type(expr, values.data_type())?;
        let buckets = Default::default();
        let found = Predicate::Within(
            operand,
            ValueSet::Points {
                sorted,
                values,
                buckets,
            },
        );
        Some(match has_null {
            true => Predicate::Or(vec![found, Predicate::Constant(None)]),
            false => found,
        })
    }

    fn like(&self, expr: &Expr, pattern: &str) -> Option<Predicate> {
        let (prefix, rest) = literal_prefix(pattern);
        if rest.is_empty() {
            return self.one_of(expr, &[&ScalarValue::from(prefix)]);
        }
        if prefix.is_empty() {
            return None;
        }
        let from = Included(Bound::Bytes(prefix.as_bytes().into()));
        let to = Excluded(Bound::after_prefix(prefix.as_bytes()));
        let starts = self.between(expr, &DataType::Utf8, (from, to))?;
        Some(match rest {
            "%" => starts,
            _ => Predicate::And(vec![starts, Predicate::Unknown]),
        })
    }

    /// Bounds of different types do not compare, so the value's type has to be the operand's.
    fn operand_of_type(&self, expr: &Expr, value_type: &DataType) -> Option<Operand> {
        let operand = self.operand(expr)?;
        let compared = operand.casts.last().unwrap_or(&operand.column_type);
        same_domain(compared, value_type).then_some(operand)
    }

    fn operand(&self, expr: &Expr) -> Option<Operand> {
        if let Some(column) = expr.downcast_ref::<Column>() {
            let field = self.schema.fields().get(column.index())?;
            let column_type = unpacked(field.data_type()).clone();
            return Some(Operand {
                column: column.index(),
                column_type,
                casts: Vec::new(),
            });
        }
        let (inner, to) = match (
            expr.downcast_ref::<CastExpr>(),
            expr.downcast_ref::<TryCastExpr>(),
        ) {
            (Some(cast), _) => (cast.expr(), cast.cast_type()),
            (_, Some(cast)) => (cast.expr(), cast.cast_type()),
            _ => return None,
        };
        let mut operand = self.operand(inner)?;
        let from = operand.casts.last().unwrap_or(&operand.column_type);
        if !same_domain(from, to) {
            keeps_order(from, unpacked(to)).then_some(())?;
            operand.casts.push(unpacked(to).clone());
        }
        Some(operand)
    }
}

/// The operands of a chain of one operator, without recursion: generated filters can be long.
fn operands_of(expr: &Expr, op: Operator) -> Vec<&Expr> {
    let (mut open, mut operands) = (vec![expr], Vec::new());
    while let Some(expr) = open.pop() {
        match expr.downcast_ref::<BinaryExpr>() {
            Some(binary) if *binary.op() == op => open.extend([binary.right(), binary.left()]),
            _ => operands.push(expr),
        }
    }
    operands
}

fn literal(expr: &Expr) -> Option<&ScalarValue> {
    expr.downcast_ref::<Literal>().map(Literal::value)
}

fn plain(value: &ScalarValue) -> &ScalarValue {
    match value {
        ScalarValue::Dictionary(_, value) => plain(value),
        value => value,
    }
}

fn text(value: &ScalarValue) -> Option<&str> {
    value.try_as_str().flatten()
}

fn is_null_column(expr: &Expr) -> Option<Predicate> {
    Some(Predicate::IsNull(expr.downcast_ref::<Column>()?.index()))
}

/// The text before a LIKE pattern's first wildcard, and the pattern from there.
fn literal_prefix(pattern: &str) -> (String, &str) {
    let mut prefix = String::new();
    let mut characters = pattern.char_indices();
    while let Some((at, character)) = characters.next() {
        match character {
            '%' | '_' => return (prefix, &pattern[at..]),
            '\\' => match characters.next() {
                Some((_, escaped @ ('%' | '_' | '\\'))) => prefix.push(escaped),
                _ => return (prefix, &pattern[at..]),
            },
            character => prefix.push(character),
        }
    }
    (prefix, "")
}

fn unpacked(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => unpacked(values),
        data_type => data_type,
    }
}

/// Whether equal values of the two types have equal bounds.
fn same_domain(a: &DataType, b: &DataType) -> bool {
    use DataType::{Binary, BinaryView, LargeBinary, Timestamp};
    match (unpacked(a), unpacked(b)) {
        (Binary | LargeBinary | BinaryView, Binary | LargeBinary | BinaryView) => true,
        (Timestamp(a, Some(_)), Timestamp(b, Some(_))) => a == b,
        (a, b) => a == b || (a.is_string() && b.is_string()),
    }
}

/// Whether `a <= b` implies the same after the cast.
fn keeps_order(from: &DataType, to: &DataType) -> bool {
    use DataType::{Date32, Date64, Duration, FixedSizeBinary, Timestamp};
    match (from, to) {
        // A local time can occur twice, so a cast between zoned and local times does not.
        (Timestamp(_, from), Timestamp(_, to)) => from.is_some() == to.is_some(),
        (Date32, Date64 | Timestamp(_, None)) | (Timestamp(_, None), Date32) => true,
        (Duration(_), Duration(_)) => true,
        (FixedSizeBinary(_), to) => same_domain(to, &DataType::Binary),
        (from, to) => from.is_numeric() && to.is_numeric(),
    }
}
