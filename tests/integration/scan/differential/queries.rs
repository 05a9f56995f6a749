//! Random queries whose constants come from the table's own rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::functions::core::expr_ext::FieldAccessor;
use datafusion::functions_aggregate::expr_fn::{count, max, min};
use datafusion::logical_expr::{ColumnarValue, Operator, Volatility, binary_expr, create_udf};
use datafusion::prelude::{DataFrame, Expr, JoinType, array_has, col, contains, ident, lit, when};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

pub(super) struct Queries<'a> {
    pub(super) random: &'a mut StdRng,
    pub(super) rows: &'a RecordBatch,
}

impl Queries<'_> {
    /// A column or a struct's field, with its values.
    fn operand(&mut self) -> (Expr, ArrayRef) {
        let index = self.random.random_range(0..self.rows.num_columns());
        let (column, values) = (
            ident(self.rows.schema().field(index).name()),
            self.rows.column(index),
        );
        match values.as_struct_opt() {
            Some(parent) => {
                let name = *["a", "b"].choose(self.random).unwrap();
                (column.field(name), Arc::clone(&parent[name]))
            }
            None => (column, Arc::clone(values)),
        }
    }

    fn ordered_operand(&mut self) -> Expr {
        std::iter::repeat_with(|| self.operand())
            .find(|(_, values)| !values.data_type().is_nested())
            .unwrap()
            .0
    }

    fn value(&mut self, values: &ArrayRef) -> ScalarValue {
        match values.len() {
            0 => ScalarValue::try_from(values.data_type()).unwrap(),
            len => ScalarValue::try_from_array(values, self.random.random_range(0..len)).unwrap(),
        }
    }

    fn filter(&mut self, depth: u32) -> Expr {
        match self.random.random_range(0..if depth == 0 { 1 } else { 9 }) {
            4 | 5 => self.filter(depth - 1).and(self.filter(depth - 1)),
            6 => self.filter(depth - 1).or(self.filter(depth - 1)),
            7 => !self.filter(depth - 1),
            8 => self.filter(depth - 1).is_not_true(),
            _ => self.condition(),
        }
    }

    fn condition(&mut self) -> Expr {
        use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
        let (column, values) = self.operand();
        let (data_type, value) = (values.data_type().clone(), self.value(&values));
        let op = *[
            Eq,
            Eq,
            Eq,
            NotEq,
            Lt,
            LtEq,
            Gt,
            GtEq,
            IsDistinctFrom,
            IsNotDistinctFrom,
        ]
        .choose(self.random)
        .unwrap();
        let text: Vec<_> = value
            .try_as_str()
            .flatten()
            .unwrap_or("ab")
            .chars()
            .collect();
        let text: String = text[..text.len().min(self.random.random_range(0..7))]
            .iter()
            .collect();
        match self.random.random_range(0..14) {
            _ if matches!(data_type, DataType::List(_)) => {
                array_has(column, lit(self.random.random_range(0..60_i64)))
            }
            0 => column.is_null(),
            1 => column.is_not_null(),
            _ if data_type.is_nested() => column.is_null(),
            2 | 3 => {
                let list =
                    (0..*[2, 5, 40].choose(self.random).unwrap()).map(|_| lit(self.value(&values)));
                column.in_list(list.collect(), self.random.random_bool(0.2))
            }
            4 | 5 if value.try_as_str().is_some() => {
                let pattern = [
                    format!("{text}%"),
                    format!("{text}_%b%"),
                    format!("%{text}%"),
                ];
                column.like(lit(pattern.choose(self.random).unwrap().clone()))
            }
            6 if data_type.is_string() => contains(column, lit(text)),
            4 if data_type.is_numeric() => binary_expr(
                column,
                op,
                lit(self.random.random_range(0..40_000) as f64 / 8.0),
            ),
            5 => column.between(lit(value), lit(self.value(&values))),
            // The division fails for the rows that the guard excludes.
            6 => {
                let quotient = lit(9000_i64) / (col("id") - lit(5_i64));
                when(col("id").not_eq(lit(5_i64)), quotient)
                    .end()
                    .unwrap()
                    .gt(lit(1_i64))
            }
            7 => is_odd(
                *[Volatility::Immutable, Volatility::Volatile]
                    .choose(self.random)
                    .unwrap(),
            ),
            _ => binary_expr(column, op, lit(value)),
        }
    }

    pub(super) fn query(&mut self) -> Box<dyn Fn(DataFrame) -> Result<DataFrame>> {
        let filter = self.random.random_bool(0.85).then(|| self.filter(2));
        let (a, b, key) = (self.operand().0, self.operand().0, self.ordered_operand());
        let (kind, few) = (
            self.random.random_range(0..8),
            self.random.random_range(1..40),
        );
        let (ascending, nulls_first) = (self.random.random(), self.random.random());
        let join_type = *[JoinType::Inner, JoinType::LeftSemi, JoinType::LeftAnti]
            .choose(self.random)
            .unwrap();
        Box::new(move |table| {
            let (a, b, key) = (a.clone().alias("a"), b.clone().alias("b"), key.clone());
            let filtered = filter
                .iter()
                .try_fold(table.clone(), |frame, filter| frame.filter(filter.clone()))?;
            match kind {
                0 => filtered.aggregate(vec![], vec![count(lit(1)), count(key)]),
                1 => filtered.aggregate(vec![], vec![min(key.clone()), max(key)]),
                2 => {
                    let order = vec![
                        key.sort(ascending, nulls_first),
                        col("id").sort(true, false),
                    ];
                    filtered
                        .sort(order)?
                        .limit(0, Some(few))?
                        .select(vec![col("id"), a])
                }
                3 => filtered
                    .select(vec![key.alias("k")])?
                    .sort(vec![col("k").sort(ascending, nulls_first)])?
                    .limit(3, Some(few)),
                4 => {
                    let build = filtered.filter((col("id") % lit(4999_i64)).lt(lit(2_i64)))?;
                    let build = build.select(vec![key.clone().alias("x"), col("id").alias("i")])?;
                    let probe = table.select(vec![key.alias("y"), col("id")])?;
                    build
                        .join(probe, join_type, &["x"], &["y"], None)?
                        .aggregate(vec![col("i")], vec![count(lit(1))])
                }
                5 => filtered
                    .limit(0, Some(few))?
                    .aggregate(vec![], vec![count(lit(1))]),
                _ => filtered.select(vec![col("id"), a, b]),
            }
        })
    }
}

fn is_odd(volatility: Volatility) -> Expr {
    let body = |args: &[ColumnarValue]| {
        let ids = ColumnarValue::values_to_arrays(args)?.remove(0);
        let odd = arrow::array::BooleanArray::from_unary(
            ids.as_primitive::<arrow::datatypes::Int64Type>(),
            |id| id % 2 == 1,
        );
        Ok(ColumnarValue::Array(Arc::new(odd)))
    };
    create_udf(
        "is_odd",
        vec![DataType::Int64],
        DataType::Boolean,
        volatility,
        Arc::new(body),
    )
    .call(vec![col("id")])
}
