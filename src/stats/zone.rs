//! The row count, NULL count, minimum and maximum of a run of rows in one column.

use std::ops::Range;

use arrow::array::Array;

use super::min_max::MinMax;

/// A file's rows are described in zones of this many; the last may be shorter.
pub(crate) const ZONE_ROWS: u32 = 8192;

/// The rows of zone `zone` in a file of `file_rows`.
pub(crate) fn zone_rows(zone: u32, file_rows: u32) -> Range<u32> {
    let start = zone.saturating_mul(ZONE_ROWS).min(file_rows);
    start..start.saturating_add(ZONE_ROWS).min(file_rows)
}

/// The zones that `rows` touch.
pub(crate) fn zones_of(rows: &Range<u32>) -> Range<u32> {
    rows.start / ZONE_ROWS..rows.end.div_ceil(ZONE_ROWS)
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Zone {
    pub(crate) rows: u64,
    pub(crate) nulls: u64,
    /// `None` if every row is NULL, or the type has no order.
    pub(crate) min_max: Option<MinMax>,
}

impl Zone {
    pub(crate) fn of(array: &dyn Array) -> Self {
        Self {
            rows: array.len() as u64,
            nulls: array.logical_null_count() as u64,
            min_max: MinMax::of(array),
        }
    }

    pub(crate) fn has_values(&self) -> bool {
        self.nulls < self.rows
    }

    pub(crate) fn include(&mut self, other: &Self) {
        if !self.has_values() {
            self.min_max.clone_from(&other.min_max);
        } else if other.has_values() {
            match (&mut self.min_max, &other.min_max) {
                (Some(own), Some(other)) => own.include(other),
                _ => self.min_max = None,
            }
        }
        self.rows += other.rows;
        self.nulls += other.nulls;
    }

    /// Merges `zones` into one. `None` if any of them is unknown.
    pub(crate) fn union<'a>(zones: impl IntoIterator<Item = Option<&'a Self>>) -> Option<Self> {
        zones
            .into_iter()
            .try_fold(Self::default(), |mut all, zone| {
                all.include(zone?);
                Some(all)
            })
    }
}
