//! Collects one column's rows into pages, and gives each page to our encoder or to Lance's.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, Scalar};
use arrow::compute::kernels::cmp::distinct;
use arrow::datatypes::DataType;
use datafusion::common::runtime::SpawnedTask;
use lance::{Error, Result};
use lance_core::datatypes::Field;
use lance_encoding::encoder::{
    EncodeTask, EncodedPage, FieldEncoder, MIN_PAGE_BUFFER_ALIGNMENT, OutOfLineBuffers,
};
use lance_encoding::format::pb::ColumnEncoding;
use lance_encoding::repdef::RepDefBuilder;

use super::page;
use super::text::RecentSymbols;
use crate::format::arrays::{used_bytes, without_slack};

/// Pages of this size are read as fast as larger ones, and keep a writer's memory small.
const MAX_PAGE_ROWS: usize = 1 << 18;
/// Fewer rows are not worth a task of their own.
const MIN_PAGE_ROWS: usize = 128;
/// Longer values are left to Lance, which stores each row apart from its neighbours.
const MAX_BINARY_BYTES: usize = 255;
const MAX_TEXT_BYTES: usize = 1 << 20;
/// So is a page whose values are longer than this on average, or in all.
const MAX_MEAN_BYTES: usize = 16 << 10;
const MAX_PAGE_BYTES: usize = 1 << 30;

pub(super) struct ColumnEncoder {
    lance: Box<dyn FieldEncoder>,
    /// `None` if Lance encodes every page.
    flat: Option<Arc<Field>>,
    symbols: Arc<RecentSymbols>,
    /// Its position in the file.
    index: u32,
    page_bytes: usize,
    /// The next page.
    arrays: Vec<ArrayRef>,
    first_row: u64,
    rows: usize,
    bytes: usize,
    /// What Lance's encoder holds for its next pages, at most.
    lance_bytes: usize,
}

impl ColumnEncoder {
    pub(super) fn new(
        field: &Field,
        index: u32,
        lance: Box<dyn FieldEncoder>,
        symbols: &Arc<RecentSymbols>,
        page_bytes: usize,
    ) -> Self {
        use DataType::{Binary, LargeBinary, LargeUtf8, Utf8};
        let data_type = field.data_type();
        let is_flat = data_type.is_primitive()
            || matches!(data_type, Utf8 | LargeUtf8 | Binary | LargeBinary);
        let is_tuned = (field.metadata.keys()).any(|key| key.starts_with("lance-encoding:"));
        Self {
            lance,
            flat: (is_flat && !is_tuned).then(|| Arc::new(field.clone())),
            symbols: Arc::clone(symbols),
            index,
            page_bytes,
            arrays: vec![],
            first_row: 0,
            rows: 0,
            bytes: 0,
            lance_bytes: 0,
        }
    }

    /// The size of the rows that are not in a page yet.
    pub(super) fn buffered_bytes(&self) -> usize {
        self.bytes + self.lance_bytes
    }

    /// Adds rows, and starts the pages that they fill.
    pub(super) fn push(&mut self, array: &ArrayRef) -> Result<Vec<EncodeTask>> {
        if self.flat.is_none() {
            check_nested_nulls(&array.to_data())?;
            return self.encode_with_lance(array);
        }
        let (mut started, mut start) = (vec![], 0);
        while start < array.len() {
            let piece = array.slice(start, (array.len() - start).min(MAX_PAGE_ROWS - self.rows));
            start += piece.len();
            self.rows += piece.len();
            self.bytes += used_bytes(&piece);
            self.arrays.push(piece);
            if self.rows == MAX_PAGE_ROWS || self.bytes >= self.page_bytes {
                started.extend(self.flush()?);
            }
        }
        Ok(started)
    }

    /// Starts a page of the rows that are not in one yet.
    pub(super) fn flush(&mut self) -> Result<Vec<EncodeTask>> {
        let (arrays, rows) = (std::mem::take(&mut self.arrays), self.rows);
        let bytes = std::mem::take(&mut self.bytes);
        self.rows = 0;
        if let Some(field) = &self.flat
            && rows >= MIN_PAGE_ROWS
            && bytes <= (rows * MAX_MEAN_BYTES).min(MAX_PAGE_BYTES)
            && !arrays.iter().any(has_wide_value)
            && !is_constant(&arrays)
        {
            let (field, column_idx, row_number) = (Arc::clone(field), self.index, self.first_row);
            self.first_row += rows as u64;
            let symbols = Arc::clone(&self.symbols);
            let task = SpawnedTask::spawn(async move {
                page::encode(&field, &arrays, &symbols).map(|(data, description)| EncodedPage {
                    data,
                    description,
                    num_rows: rows as u64,
                    row_number,
                    column_idx,
                })
            });
            return Ok(vec![Box::pin(async move { task.join().await? })]);
        }
        let mut started = vec![];
        for array in &arrays {
            started.extend(self.encode_with_lance(array)?);
        }
        started.extend(self.lance.flush(&mut no_buffers())?);
        self.lance_bytes = 0;
        Ok(started)
    }

    /// The encoding of each physical column of this field.
    pub(super) async fn finish(&mut self) -> Result<Vec<ColumnEncoding>> {
        let columns = self.lance.finish(&mut no_buffers()).await?.into_iter();
        let encodings = columns.map(|column| {
            match column.final_pages.is_empty() && column.column_buffers.is_empty() {
                true => Ok(column.encoding),
                false => Err(Error::internal("a column has more than its pages")),
            }
        });
        encodings.collect()
    }

    fn encode_with_lance(&mut self, array: &ArrayRef) -> Result<Vec<EncodeTask>> {
        let (array, first_row) = (without_slack(array), self.first_row);
        let (levels, rows) = (RepDefBuilder::default(), array.len() as u64);
        self.first_row += rows;
        self.lance_bytes += used_bytes(&array);
        let started =
            (self.lance).maybe_encode(array, &mut no_buffers(), levels, first_row, rows)?;
        if !started.is_empty() {
            // Each physical column fills its own pages, and one of them has just been emptied.
            let others = (self.lance.num_columns() as usize).saturating_sub(1);
            self.lance_bytes = self.lance_bytes.min(others * self.page_bytes);
        }
        Ok(started)
    }
}

/// Only blobs are stored outside their pages.
fn no_buffers() -> OutOfLineBuffers {
    OutOfLineBuffers::new(0, MIN_PAGE_BUFFER_ALIGNMENT)
}

/// A NULL in a field that is NOT NULL would be written, and then fail every read.
fn check_nested_nulls(array: &ArrayData) -> Result<()> {
    array.validate_nulls()?;
    array.child_data().iter().try_for_each(check_nested_nulls)
}

fn has_wide_value(array: &ArrayRef) -> bool {
    let longest = match array.data_type() {
        DataType::Utf8 => array.as_string::<i32>().offsets().lengths().max(),
        DataType::LargeUtf8 => array.as_string::<i64>().offsets().lengths().max(),
        DataType::Binary => array.as_binary::<i32>().offsets().lengths().max(),
        DataType::LargeBinary => array.as_binary::<i64>().offsets().lengths().max(),
        _ => None,
    };
    let limit = match array.data_type().is_string() {
        true => MAX_TEXT_BYTES,
        false => MAX_BINARY_BYTES,
    };
    longest.is_some_and(|longest| longest > limit)
}

/// Lance has a layout for pages of one value, or of nothing but NULLs.
fn is_constant(arrays: &[ArrayRef]) -> bool {
    let Some(first) = arrays.first().map(|array| Scalar::new(array.slice(0, 1))) else {
        return true;
    };
    let is_same = |array: &ArrayRef| !distinct(array, &first).is_ok_and(|d| d.true_count() > 0);
    // Most pages already differ in their first rows.
    let head = |array: &ArrayRef| array.slice(0, array.len().min(MIN_PAGE_ROWS));
    arrays.iter().all(|array| is_same(&head(array))) && arrays.iter().all(is_same)
}
