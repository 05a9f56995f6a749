//! Adds, subtracts and multiplies 128-bit decimals quickly while their values fit in 64 bits.
//!
//! Arrow checks each operation for overflow, which costs several times the arithmetic. No result
//! of two 64-bit values can overflow, so a batch of those needs no check. Others go to Arrow.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::compute::kernels::numeric::{add, mul, sub};
use arrow::datatypes::{DataType, Decimal128Type, Schema};
use datafusion::common::internal_err;
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::BinaryExpr;

/// Stands in for a `BinaryExpr`, with the same results and errors.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct DecimalArithmetic {
    pub(crate) original: BinaryExpr,
    result_type: DataType,
}

impl DecimalArithmetic {
    /// `None` unless `expr` is `+`, `-` or `*` of two 128-bit decimals.
    pub(crate) fn new(expr: &Arc<dyn PhysicalExpr>, schema: &Schema) -> Option<Self> {
        use Operator::{Minus, Multiply, Plus};
        let original = expr.downcast_ref::<BinaryExpr>()?;
        let is_decimal = |expr: &Arc<dyn PhysicalExpr>| {
            matches!(expr.data_type(schema), Ok(DataType::Decimal128(..)))
        };
        let fits = matches!(original.op(), Plus | Minus | Multiply)
            && [original.left(), original.right(), expr]
                .into_iter()
                .all(is_decimal);
        Some(Self {
            original: fits.then(|| original.clone())?,
            result_type: expr.data_type(schema).ok()?,
        })
    }

    /// `None` if a value, or the factor that aligns the scales, needs more than 64 bits.
    fn narrow(&self, left: &ArrayRef, right: &ArrayRef) -> Option<ArrayRef> {
        let left = left.as_primitive_opt::<Decimal128Type>()?;
        let right = right.as_primitive_opt::<Decimal128Type>()?;
        let values = if *self.original.op() == Operator::Multiply {
            combine(left, right, |a, b| a * b)?
        } else {
            let scale = left.scale().max(right.scale());
            let factor = |own: i8| 10_i64.checked_pow(scale.abs_diff(own).into());
            let sign = match self.original.op() {
                Operator::Minus => -1,
                _ => 1,
            };
            let (p, q) = (factor(left.scale())?, sign * factor(right.scale())?);
            combine(left, right, |a, b| a * i128::from(p) + b * i128::from(q))?
        };
        let nulls = NullBuffer::union(left.nulls(), right.nulls());
        let array = Decimal128Array::try_new(values.into(), nulls).ok()?;
        Some(Arc::new(array.with_data_type(self.result_type.clone())))
    }
}

/// `operation` sees only values that fit in 64 bits.
fn combine(
    left: &Decimal128Array,
    right: &Decimal128Array,
    operation: impl Fn(i128, i128) -> i128,
) -> Option<Vec<i128>> {
    let mut lost_bits = 0;
    let mut narrowed = |value: i128| {
        let low = i128::from(value as i64);
        lost_bits |= ((value ^ low) >> 64) as i64;
        low
    };
    let pairs = left.values().iter().zip(right.values().iter());
    let values = Vec::from_iter(pairs.map(|(a, b)| operation(narrowed(*a), narrowed(*b))));
    (lost_bits == 0).then_some(values)
}

impl PhysicalExpr for DecimalArithmetic {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(self.result_type.clone())
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        self.original.nullable(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let array =
            |expr: &Arc<dyn PhysicalExpr>| expr.evaluate(batch)?.into_array(batch.num_rows());
        let (left, right) = (array(self.original.left())?, array(self.original.right())?);
        let result = match (self.narrow(&left, &right), self.original.op()) {
            (Some(result), _) => result,
            (None, Operator::Plus) => add(&left, &right)?,
            (None, Operator::Minus) => sub(&left, &right)?,
            (None, _) => mul(&left, &right)?,
        };
        Ok(ColumnarValue::Array(result))
    }

    fn children(&self) -> Vec<&Arc<dyn PhysicalExpr>> {
        self.original.children()
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn PhysicalExpr>>,
    ) -> Result<Arc<dyn PhysicalExpr>> {
        let Ok([left, right]) = <[_; 2]>::try_from(children) else {
            return internal_err!("{self} takes two operands");
        };
        // Other operands may have other types, so this is DataFusion's expression again.
        Ok(Arc::new(BinaryExpr::new(left, *self.original.op(), right)))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (left, right) = (self.original.left(), self.original.right());
        let sql = datafusion::physical_expr_common::physical_expr::fmt_sql;
        let (left, right) = (sql(left.as_ref()), sql(right.as_ref()));
        write!(f, "({left} {} {right})", self.original.op())
    }
}

impl fmt::Display for DecimalArithmetic {
    // `BinaryExpr` puts brackets only around operands of its own type.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({})", self.original)
    }
}

#[cfg(test)]
mod tests {
    use datafusion::physical_expr::expressions::Column;
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn results_and_errors_are_those_of_datafusion() {
        let mut random = StdRng::seed_from_u64(0);
        let (mut narrow, mut failed) = (0, 0);
        for _ in 0..2000 {
            let mut column = || -> ArrayRef {
                let edge = 1_i128 << [4, 40, 62, 63, 64, 126].choose(&mut random).unwrap();
                let scale = *[-2, 0, 2, 4, 18, 19].choose(&mut random).unwrap();
                let mut value = |_| {
                    let any = random.random_range(-edge..edge);
                    *[None, Some(-edge), Some(edge - 1), Some(any)]
                        .choose(&mut random)
                        .unwrap()
                };
                let values: Decimal128Array = (0..4).map(&mut value).collect();
                Arc::new(values.with_precision_and_scale(38, scale).unwrap())
            };
            let batch = RecordBatch::try_from_iter([("a", column()), ("b", column())]).unwrap();
            for op in [Operator::Plus, Operator::Minus, Operator::Multiply] {
                let (a, b) = (Arc::new(Column::new("a", 0)), Arc::new(Column::new("b", 1)));
                let theirs: Arc<dyn PhysicalExpr> = Arc::new(BinaryExpr::new(a, op, b));
                let ours = DecimalArithmetic::new(&theirs, &batch.schema()).unwrap();
                let outcome = |expr: &dyn PhysicalExpr| {
                    let array = expr.evaluate(&batch).and_then(|value| value.into_array(4));
                    array.map_err(|error| error.strip_backtrace())
                };
                assert_eq!(outcome(&ours), outcome(theirs.as_ref()), "{batch:?} {op}");
                narrow += usize::from(ours.narrow(batch.column(0), batch.column(1)).is_some());
                failed += usize::from(outcome(&ours).is_err());
            }
        }
        assert!(narrow > 1000 && failed > 100, "{narrow} {failed}");
    }
}
