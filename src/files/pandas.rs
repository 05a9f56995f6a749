//! The column that pandas leaves out of a Parquet file.
//!
//! An index of evenly spaced integers is stored as its start and step, in the file's metadata. A
//! named index is data: after `set_index("id")`, the ids 1, 2, 3 are stored nowhere else.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::error::Result;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde::Deserialize;

use super::streamed::{self, BatchSource, NextBatch};

#[derive(Deserialize)]
struct RangeIndex {
    name: String,
    start: i64,
    stop: i64,
    step: i64,
}

impl RangeIndex {
    fn find(pandas_metadata: &str) -> Option<Self> {
        let metadata: serde_json::Value = serde_json::from_str(pandas_metadata).ok()?;
        Self::deserialize(metadata.pointer("/index_columns/0")?).ok()
    }

    /// Checks the row count, because a tool that filters the rows may keep the stale metadata.
    fn has_length(&self, rows: i64) -> bool {
        let (distance, step) = (self.start.abs_diff(self.stop), self.step.unsigned_abs());
        step > 0 && i64::try_from(distance.div_ceil(step)) == Ok(rows)
    }
}

/// The file with its index as the last column, where pandas puts one that it stores. `None` if the
/// file has no such index, or cannot be read: DataFusion's reader will say why.
pub(super) fn with_range_index(path: &Path) -> Option<Arc<dyn TableProvider>> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(path).ok()?).ok()?;
    let (stored, rows) = (
        reader.schema(),
        reader.metadata().file_metadata().num_rows(),
    );
    let index = RangeIndex::find(stored.metadata().get("pandas")?)?;
    if !index.has_length(rows) || stored.index_of(&index.name).is_ok() {
        return None;
    }
    let mut fields = stored.fields().to_vec();
    fields.push(Arc::new(Field::new(&index.name, DataType::Int64, true)));
    let path = path.to_owned();
    streamed::table(Arc::new(Schema::new(fields)), vec![Indexed { path, index }]).ok()
}

struct Indexed {
    path: PathBuf,
    index: RangeIndex,
}

impl BatchSource for Indexed {
    fn start(&self, schema: SchemaRef, batch_size: usize) -> Result<NextBatch> {
        let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(&self.path)?)?;
        let mut batches = reader.with_batch_size(batch_size).build()?;
        let step = self.index.step;
        let mut values =
            std::iter::successors(Some(self.index.start), move |value| value.checked_add(step));
        Ok(Box::new(move || {
            let Some(batch) = batches.next().transpose()? else {
                return Ok(None);
            };
            let index: Int64Array = values.by_ref().take(batch.num_rows()).collect();
            let mut columns = batch.columns().to_vec();
            columns.push(Arc::new(index));
            Ok(Some(RecordBatch::try_new(Arc::clone(&schema), columns)?))
        }))
    }
}
