//! Checks that keys arrive sorted, without being told the direction.
//!
//! Each key column starts with four possible orders: ascending or descending, NULLs first or last.
//! Each change of key rules some out. While each column has one left, the keys are strictly
//! monotone, so none can come back, and no set of seen keys is needed.

use std::cmp::Ordering;

use arrow::array::{ArrayRef, DynComparator, make_comparator};
use arrow::compute::SortOptions;
use datafusion::error::Result;

/// How one key relates to the key before it.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum KeyChange {
    Same,
    Next,
    OutOfOrder,
}

/// The orders that each key column may still have, as bits.
pub(super) struct KeyOrder {
    possible: Vec<u8>,
}

const ASCENDING_NULLS_FIRST: u8 = 1;
const DESCENDING_NULLS_LAST: u8 = 2;
const ASCENDING_NULLS_LAST: u8 = 4;
const DESCENDING_NULLS_FIRST: u8 = 8;

impl KeyOrder {
    pub(super) fn new(columns: usize) -> Self {
        let possible = vec![0b1111; columns];
        Self { possible }
    }

    /// Compares row `before` on the left of `keys` with row `after` on their right, and rules out
    /// the orders that this pair breaks.
    pub(super) fn advance(
        &mut self,
        keys: &KeyComparator,
        before: usize,
        after: usize,
    ) -> KeyChange {
        for (column, possible) in keys.columns.iter().zip(&mut self.possible) {
            let nulls_first = (column.nulls_first)(before, after);
            if nulls_first == Ordering::Equal {
                continue;
            }
            let nulls_last = column.nulls_last.as_ref();
            let nulls_last = nulls_last.map_or(nulls_first, |compare| compare(before, after));
            let fitting = |ordering: Ordering, up, down| if ordering.is_lt() { up } else { down };
            *possible &= fitting(nulls_first, ASCENDING_NULLS_FIRST, DESCENDING_NULLS_LAST)
                | fitting(nulls_last, ASCENDING_NULLS_LAST, DESCENDING_NULLS_FIRST);
            return match *possible {
                0 => KeyChange::OutOfOrder,
                _ => KeyChange::Next,
            };
        }
        KeyChange::Same
    }
}

/// Compares rows of one set of key columns with rows of another, ascending.
pub(super) struct KeyComparator {
    columns: Vec<ColumnComparator>,
}

struct ColumnComparator {
    nulls_first: DynComparator,
    /// Absent where there can be no NULL, and it would give the same answers.
    nulls_last: Option<DynComparator>,
}

impl KeyComparator {
    pub(super) fn try_new(left: &[ArrayRef], right: &[ArrayRef]) -> Result<Self> {
        let may_hold_null = |array: &ArrayRef| array.is_nullable() || array.data_type().is_nested();
        let columns = left.iter().zip(right).map(|(left, right)| {
            let ascending =
                |nulls_first| make_comparator(left, right, SortOptions::new(false, nulls_first));
            let nulls_matter = may_hold_null(left) || may_hold_null(right);
            Ok(ColumnComparator {
                nulls_first: ascending(true)?,
                nulls_last: nulls_matter.then(|| ascending(false)).transpose()?,
            })
        });
        let columns = columns.collect::<Result<_>>()?;
        Ok(Self { columns })
    }
}
