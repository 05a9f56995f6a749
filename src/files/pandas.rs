//! The column that pandas leaves out of a Parquet file.
//!
//! An index of evenly spaced integers is stored as its start and step, in the file's metadata. A
//! named index is data: after `set_index("id")`, the ids 1, 2, 3 are stored nowhere else.

use arrow::array::Int64Array;
use datafusion::parquet::file::metadata::FileMetaData;
use serde::Deserialize;

#[derive(Deserialize)]
pub(super) struct RangeIndex {
    pub(super) name: String,
    start: i64,
    stop: i64,
    step: i64,
}

impl RangeIndex {
    pub(super) fn of(file: &FileMetaData) -> Option<Self> {
        let entry = (file.key_value_metadata()?.iter()).find(|entry| entry.key == "pandas")?;
        let metadata: serde_json::Value = serde_json::from_str(entry.value.as_ref()?).ok()?;
        let index = Self::deserialize(metadata.pointer("/index_columns/0")?).ok()?;
        // A tool that filters the rows may keep the stale metadata.
        index.has_length(file.num_rows()).then_some(index)
    }

    fn has_length(&self, rows: i64) -> bool {
        let (distance, step) = (self.start.abs_diff(self.stop), self.step.unsigned_abs());
        step > 0 && i64::try_from(distance.div_ceil(step)) == Ok(rows)
    }

    /// The values of `count` rows, from row `first` on.
    pub(super) fn values(&self, first: usize, count: usize) -> Int64Array {
        let value = |row: usize| (self.start).wrapping_add(self.step.wrapping_mul(row as i64));
        Int64Array::from_iter_values((first..first + count).map(value))
    }
}
