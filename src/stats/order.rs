//! Detects the sort orders of a file's rows, batch by batch.

use std::cmp::Ordering;

use arrow::array::{Array, ArrayRef, UInt32Array, make_comparator};
use arrow::compute::kernels::cmp::{gt, lt};
use arrow::compute::{SortOptions, concat, take};
use datafusion::error::Result;

/// These first rows are compared first, which rules out most unsorted columns cheaply.
const SAMPLE_ROWS: usize = 32;

/// One column of a sort order, by its index in the data file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SortKey {
    pub(crate) slot: u32,
    pub(crate) options: SortOptions,
}

/// The orders that one column is in. A constant column is in all of them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Sortedness(pub(super) u32);

impl Sortedness {
    const ASCENDING: u32 = 1;
    const DESCENDING: u32 = 2;
    const NULLS_FIRST: u32 = 4;
    const NULLS_LAST: u32 = 8;
    pub(super) const ALL: Self = Self(15);

    pub(crate) fn satisfies(self, options: SortOptions) -> bool {
        let direction = if options.descending {
            Self::DESCENDING
        } else {
            Self::ASCENDING
        };
        let nulls = if options.nulls_first {
            Self::NULLS_FIRST
        } else {
            Self::NULLS_LAST
        };
        self.0 & direction != 0 && self.0 & nulls != 0
    }

    fn is_sorted(self) -> bool {
        self.0 & (Self::ASCENDING | Self::DESCENDING) != 0
            && self.0 & (Self::NULLS_FIRST | Self::NULLS_LAST) != 0
    }

    fn update(&mut self, array: &dyn Array) {
        let Some(pairs) = array.len().checked_sub(1).filter(|_| self.is_sorted()) else {
            return;
        };
        let (before, after) = (array.slice(0, pairs), array.slice(1, pairs));
        let (Ok(falls), Ok(rises)) = (gt(&before, &after), lt(&before, &after)) else {
            self.0 = 0;
            return;
        };
        self.rule_out(Self::ASCENDING, falls.true_count() > 0);
        self.rule_out(Self::DESCENDING, rises.true_count() > 0);
        if let Some(valid) = array.logical_nulls() {
            let (before, after) = (valid.inner().slice(0, pairs), valid.inner().slice(1, pairs));
            self.rule_out(Self::NULLS_FIRST, (&before & &!&after).count_set_bits() > 0);
            self.rule_out(Self::NULLS_LAST, (&!&before & &after).count_set_bits() > 0);
        }
    }

    fn rule_out(&mut self, order: u32, broken: bool) {
        if broken {
            self.0 &= !order;
        }
    }
}

/// Tracks the sortedness of one column across batches.
#[derive(Debug)]
pub(super) struct ColumnOrder {
    pub(super) sortedness: Sortedness,
    last_row: Option<ArrayRef>,
}

impl ColumnOrder {
    pub(super) fn new() -> Self {
        Self {
            sortedness: Sortedness::ALL,
            last_row: None,
        }
    }

    /// `array` is not empty.
    pub(super) fn push(&mut self, array: &dyn Array) -> Result<()> {
        self.sortedness
            .update(&array.slice(0, array.len().min(SAMPLE_ROWS)));
        self.sortedness.update(array);
        if !self.sortedness.is_sorted() {
            self.last_row = None;
            return Ok(());
        }
        if let Some(last) = self.last_row.replace(copy_of_row(array, array.len() - 1)?) {
            self.sortedness
                .update(&concat(&[&last, &copy_of_row(array, 0)?])?);
        }
        Ok(())
    }
}

/// Verifies one order of several columns.
#[derive(Debug)]
pub(super) struct KeyOrder {
    pub(super) keys: Vec<(usize, SortOptions)>,
    last_row: Option<Vec<ArrayRef>>,
}

impl KeyOrder {
    pub(super) fn new(keys: Vec<(usize, SortOptions)>) -> Self {
        Self {
            keys,
            last_row: None,
        }
    }

    /// Whether the order still holds after `columns`, which have `rows` rows, at least one.
    pub(super) fn push(&mut self, columns: &[ArrayRef], rows: usize) -> bool {
        self.try_push(columns, rows).unwrap_or(false)
    }

    fn try_push(&mut self, columns: &[ArrayRef], rows: usize) -> Option<bool> {
        let keys = self
            .keys
            .iter()
            .map(|(column, _)| columns.get(*column).cloned());
        let keys: Vec<_> = keys.collect::<Option<_>>()?;
        let last_row = keys.iter().map(|key| copy_of_row(key, rows - 1).ok());
        let last_row = last_row.collect::<Option<_>>()?;
        if let Some(last) = self.last_row.replace(last_row)
            && !self.in_order(&last, &keys)?(0, 0)
        {
            return Some(false);
        }
        let in_order = self.in_order(&keys, &keys)?;
        Some((1..rows).all(|row| in_order(row - 1, row)))
    }

    fn in_order(
        &self,
        before: &[ArrayRef],
        after: &[ArrayRef],
    ) -> Option<impl Fn(usize, usize) -> bool + use<>> {
        let pairs = before.iter().zip(after).zip(&self.keys);
        let comparators = pairs.map(|((a, b), (_, options))| make_comparator(a, b, *options).ok());
        let comparators: Vec<_> = comparators.collect::<Option<_>>()?;
        Some(move |a, b| {
            let mut orderings = comparators.iter().map(|compare| compare(a, b));
            orderings.find(|ordering| ordering.is_ne()) != Some(Ordering::Greater)
        })
    }
}

/// A slice would keep the whole batch in memory. Dictionaries are unpacked, so rows of two batches
/// can be put side by side.
fn copy_of_row(array: &dyn Array, row: usize) -> Result<ArrayRef> {
    use arrow::array::AsArray;
    let row = array.slice(row, 1);
    Ok(match row.as_any_dictionary_opt() {
        Some(dictionary) => take(dictionary.values(), dictionary.keys(), None)?,
        None => take(&row, &UInt32Array::from(vec![0]), None)?,
    })
}
