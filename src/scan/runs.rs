//! Evaluates a costly condition once for each run of equal values.
//!
//! The rows that share a foreign key, such as the lines of an order, often lie side by side.

use arrow::array::{Array, ArrayRef, BooleanBufferBuilder, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::take;
use datafusion::error::Result;

/// So many values show whether runs are common.
const SAMPLE: usize = 64;

/// `evaluate` gives the same result for a value every time.
pub(super) fn once_per_run(
    values: ArrayRef,
    evaluate: impl Fn(ArrayRef) -> Result<BooleanBuffer>,
) -> Result<BooleanBuffer> {
    let rows = values.len();
    if rows < SAMPLE || changes(&values, SAMPLE)?.count_set_bits() > SAMPLE * 2 / 3 {
        return evaluate(values);
    }
    let changes = changes(&values, rows)?;
    let later = changes.set_indices_u32().map(|before| before + 1);
    let mut starts = Vec::with_capacity(rows);
    starts.extend(std::iter::once(0).chain(later));
    let starts = UInt32Array::from(starts);
    let first_row = |run: usize| starts.values().get(run).map_or(rows, |row| *row as usize);

    let mut passes = BooleanBufferBuilder::new(rows);
    for (first, end) in evaluate(take(&values, &starts, None)?)?.set_slices() {
        passes.append_n(first_row(first) - passes.len(), false);
        passes.append_n(first_row(end) - passes.len(), true);
    }
    passes.append_n(rows - passes.len(), false);
    Ok(passes.finish())
}

/// Among the first `rows` values, whether each but the last differs from the next.
fn changes(values: &ArrayRef, rows: usize) -> Result<BooleanBuffer> {
    let differ = distinct(&values.slice(0, rows - 1), &values.slice(1, rows - 1))?;
    Ok(differ.into_parts().0)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::sync::Arc;

    use arrow::array::{AsArray, Int64Array};
    use arrow::datatypes::Int64Type;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn runs_give_the_same_mask_with_fewer_evaluations() {
        let direct = |values: &ArrayRef| -> BooleanBuffer {
            let values = values.as_primitive::<Int64Type>().iter();
            (values.map(|value| value.is_none_or(|value| value % 3 == 0))).collect()
        };
        let mut random = StdRng::seed_from_u64(0);
        for runs in 0..100 {
            let values = (0..runs).flat_map(|_| {
                let value = random.random_bool(0.9).then(|| random.random_range(0..9));
                std::iter::repeat_n(value, random.random_range(2..9))
            });
            let values: ArrayRef = Arc::new(values.collect::<Int64Array>());
            let evaluated = Cell::new(0);
            let passes = once_per_run(Arc::clone(&values), |values| {
                evaluated.set(values.len());
                Ok(direct(&values))
            });
            assert_eq!(passes.unwrap(), direct(&values));
            assert!(values.len() < SAMPLE || evaluated.get() <= runs);
        }
    }
}
