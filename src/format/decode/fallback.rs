//! Reads through Lance what the page reader does not: deeply nested values, blobs, overlays,
//! older files and system columns.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::array::{ArrayRef, LargeBinaryArray, RecordBatch};
use arrow::compute::concat_batches;
use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;
use futures::{FutureExt, StreamExt, TryStreamExt};
use lance::dataset::fragment::{FileFragment, FragReadConfig, FragmentReader};
use lance_file::version::ConcreteFileVersion;
use lance_table::format::{DataFile, Fragment};

use super::context::{ReadColumn, ReadContext};
use super::file::damaged_file;
use super::rows::Rows;
use crate::error::At;
use crate::format::paths::display_path;
use crate::table::{StoredColumn, SystemColumn, child_at, to_sql_array};

/// Several columns of one fragment behind one of Lance's readers.
pub(super) struct LanceReader {
    reader: FragmentReader,
    columns: Vec<usize>,
    is_legacy: bool,
    /// The files, for errors.
    name: String,
}

impl LanceReader {
    pub(super) async fn open(
        context: &ReadContext,
        fragment: &Fragment,
        columns: &[usize],
    ) -> Result<Self> {
        let dataset = &context.dataset;
        let store = dataset.object_store(None).await.at(dataset.uri())?;
        let folder = display_path(&store, &dataset.data_dir());
        let dataset = context.dataset_for_lance().await?;
        let store = dataset.object_store(None).await.at(dataset.uri())?;
        let mut config = FragReadConfig::default()
            .with_ignore_deletions(true)
            .with_scan_scheduler(context.scheduler(store));
        let mut field_ids = Vec::new();
        for column in columns {
            match &context.columns[*column] {
                ReadColumn::Stored(stored, _) | ReadColumn::BlobSize(stored, _) => {
                    field_ids.push(stored.field.id)
                }
                ReadColumn::System(SystemColumn::RowId, _) => config.with_row_id = true,
                ReadColumn::System(SystemColumn::RowAddress, _) => config.with_row_address = true,
                ReadColumn::System(SystemColumn::CreatedAtVersion, _) => {
                    config.with_row_created_at_version = true
                }
                ReadColumn::System(SystemColumn::UpdatedAtVersion, _) => {
                    config.with_row_last_updated_at_version = true
                }
            }
        }
        let mut projection = dataset.schema().project_by_ids(&field_ids, true);
        let is_legacy = fragment.files.iter().any(is_legacy);
        // A size has a reader to itself.
        let reads_sizes =
            matches!(columns, [only] if matches!(context.columns[*only], ReadColumn::BlobSize(..)));
        for field in &mut projection.fields {
            match reads_sizes && !is_legacy {
                true => field.unloaded_mut(),
                false => field.unload_blobs_recursive(),
            }
        }
        let files: Vec<_> = fragment
            .files
            .iter()
            .map(|file| file.path.as_str())
            .collect();
        let name = format!("{folder}/{}", files.join(" or "));
        let opened = FileFragment::new(Arc::clone(dataset), fragment.clone());
        let reader = catch_panics(&name, opened.open(&projection, config).boxed()).await?;
        Ok(Self {
            reader,
            columns: columns.to_vec(),
            is_legacy,
            name,
        })
    }

    /// One array for each of the reader's columns.
    pub(super) async fn read(&self, context: &ReadContext, rows: &Rows) -> Result<Vec<ArrayRef>> {
        let batches = catch_panics(&self.name, self.batches(rows).boxed()).await?;
        context.count_scheduler_bytes();
        let batch = match &batches[..] {
            [first, ..]
                if batches.iter().map(RecordBatch::num_rows).sum::<usize>() == rows.len() =>
            {
                concat_batches(first.schema_ref(), &batches)?
            }
            _ => {
                return Err(damaged_file(
                    &self.name,
                    "it does not have the fragment's number of rows",
                ));
            }
        };
        let columns = self
            .columns
            .iter()
            .map(|column| column_of(&batch, &context.columns[*column]));
        columns.collect()
    }

    async fn batches(&self, rows: &Rows) -> lance::Result<Vec<RecordBatch>> {
        let batch_rows = rows.len() as u32;
        let tasks = match rows {
            Rows::Run(run) => self.reader.take_range(run.clone(), batch_rows).await?,
            Rows::Picked(rows) if self.is_legacy => {
                self.reader.take(rows, batch_rows, None).await?
            }
            Rows::Picked(_) => {
                let ranges = rows
                    .ranges()
                    .into_iter()
                    .map(|run| run.start.into()..run.end.into());
                self.reader
                    .read_ranges(ranges.collect(), batch_rows)
                    .await?
            }
        };
        tasks.buffered(2).try_collect().await
    }
}

pub(super) fn is_legacy(file: &DataFile) -> bool {
    matches!(file.file_version(), Ok(ConcreteFileVersion::V1))
}

fn column_of(batch: &RecordBatch, column: &ReadColumn) -> Result<ArrayRef> {
    let (name, below) = match column {
        ReadColumn::Stored(stored, _) | ReadColumn::BlobSize(stored, _) => {
            (stored.path[0].as_str(), &stored.path[1..])
        }
        ReadColumn::System(system, _) => (system.name(), &[][..]),
    };
    let top = batch.column_by_name(name);
    let array = child_at(
        top.ok_or_else(|| internal_datafusion_err!("Lance did not read {name}"))?,
        below,
    )?;
    match column {
        ReadColumn::Stored(stored, field) => {
            to_sql_array(&(&stored.field).into(), array, field.data_type())
        }
        ReadColumn::System(..) | ReadColumn::BlobSize(..) => Ok(array),
    }
}

/// The bytes of a blob column, which may lie in files of their own.
pub(super) async fn read_blobs(
    context: &ReadContext,
    fragment: &Fragment,
    column: &StoredColumn,
    rows: &Rows,
) -> Result<ArrayRef> {
    let addresses: Vec<_> = row_addresses(fragment, rows).collect();
    let dataset = context.dataset_for_lance().await?;
    let read = async {
        let path = lance_core::datatypes::format_field_path(&[&column.field.name]);
        let blobs = dataset.read_blobs(path)?.with_row_addresses(addresses);
        blobs.preserve_order(true).execute().await
    };
    let blobs = catch_panics(context.dataset.uri(), read.boxed()).await?;
    let array: LargeBinaryArray = blobs.iter().map(|blob| blob.data.as_deref()).collect();
    context.bytes_read.add(array.values().len());
    Ok(Arc::new(array))
}

pub(super) fn row_addresses<'a>(
    fragment: &Fragment,
    rows: &'a Rows,
) -> impl Iterator<Item = u64> + 'a {
    let first = fragment.id << 32;
    rows.iter().map(move |row| first | u64::from(row))
}

/// Lance 14's `FragmentReader` panics on some damaged files.
pub(super) async fn catch_panics<T>(
    name: &str,
    read: futures::future::BoxFuture<'_, lance::Result<T>>,
) -> Result<T> {
    match AssertUnwindSafe(read).catch_unwind().await {
        Ok(result) => result.at(name),
        Err(_) => Err(damaged_file(name, "Lance cannot decode it")),
    }
}
