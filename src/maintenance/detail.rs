//! `DESCRIBE DETAIL`: the size and the state of one version.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, RecordBatch, StringArray, TimestampNanosecondArray,
    UInt64Array,
};
use datafusion::error::Result;
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance_table::format::DataFile;

use crate::error::{At, without_credentials};
use crate::format::paths::data_file_path;
use crate::stats::covered_fragments;
use crate::table::{FragmentSize, fragment_sizes};

const FILES_AT_ONCE: usize = 16;

pub(crate) async fn describe(dataset: &Arc<Dataset>) -> Result<RecordBatch> {
    let sizes = fragment_sizes(dataset).await?;
    let live = |size: &FragmentSize| u64::from(size.rows - size.deleted);
    let rows: u64 = sizes.iter().map(live).sum();
    let deleted: u64 = sizes.iter().map(|size| u64::from(size.deleted)).sum();
    let covered = covered_fragments(dataset, &sizes).await;
    let covered = sizes.iter().zip(covered).filter(|(_, covered)| *covered);
    let covered: u64 = covered.map(|(size, _)| live(size)).sum();
    let coverage = match rows {
        0 => 1.0,
        rows => covered as f64 / rows as f64,
    };

    let mut files = Vec::new();
    for fragment in dataset.fragments().iter() {
        for file in fragment.referenced_lance_files() {
            files.push(file_size(dataset, file));
        }
    }
    let files = stream::iter(files).buffered(FILES_AT_ONCE).boxed();
    let files: Vec<u64> = files.try_collect().await?;

    let manifest = dataset.manifest();
    let number = |value: u64| -> ArrayRef { Arc::new(UInt64Array::from(vec![value])) };
    let text = |value: String| -> ArrayRef { Arc::new(StringArray::from(vec![value])) };
    let modified = TimestampNanosecondArray::from(vec![manifest.timestamp().timestamp_nanos_opt()]);
    let modified: ArrayRef = Arc::new(modified.with_timezone("+00:00"));
    let stable: ArrayRef = Arc::new(BooleanArray::from(vec![manifest.uses_stable_row_ids()]));
    let coverage: ArrayRef = Arc::new(Float64Array::from(vec![coverage]));
    let file_version = manifest.data_storage_format.lance_file_format();
    Ok(RecordBatch::try_from_iter([
        ("location", text(without_credentials(dataset.uri()))),
        ("version", number(manifest.version)),
        ("last_modified", modified),
        ("num_rows", number(rows)),
        ("num_deleted_rows", number(deleted)),
        ("num_fragments", number(sizes.len() as u64)),
        ("num_files", number(files.len() as u64)),
        ("num_bytes", number(files.iter().sum())),
        ("statistics_coverage", coverage),
        ("data_storage_version", text(file_version.to_string())),
        ("stable_row_ids", stable),
    ])?)
}

/// Early writers did not record it in the manifest.
async fn file_size(dataset: &Dataset, file: &DataFile) -> Result<u64> {
    if let Some(size) = file.file_size_bytes.get() {
        return Ok(size.get());
    }
    let store = dataset.object_store(file.base_id).await.at(dataset.uri())?;
    let path = data_file_path(dataset, file)?;
    store.size(&path).await.at(dataset.uri())
}
