//! Chooses a reader for each column of one fragment. A file is opened when first needed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt32Array, UInt64Array, new_null_array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field};
use datafusion::common::internal_err;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::future::{try_join_all, try_join3};
use lance_table::format::{DataFile, Fragment};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::assembly::{ColumnFile, ColumnReader, joined};
use super::blob_sizes::blob_sizes;
use super::column::cached_layout;
use super::context::{ReadColumn, ReadContext};
use super::fallback::{LanceReader, is_legacy, read_blobs, row_addresses};
use super::file::{Fetched, FileReader};
use super::page::Decoded;
use super::rows::Rows;
use crate::table::{ColumnLocation, StoredColumn, SystemColumn};

/// Blobs lie outside their column's pages, so their size is a guess.
const BLOB_BYTES: usize = 256 << 10;
const DESCRIPTOR_BYTES: usize = 64;
/// A decoded value takes at least a view or an offset, however well it was compressed.
const MIN_VALUE_BYTES: usize = 16;

pub(crate) struct FragmentReader {
    context: Arc<ReadContext>,
    /// The fragment's position in the manifest.
    position: usize,
    rows: u32,
    files: Vec<OnceCell<Arc<FileReader>>>,
    columns: Vec<OnceCell<OpenColumn>>,
    lance_readers: Mutex<HashMap<Vec<usize>, Arc<OnceCell<LanceReader>>>>,
}

struct OpenColumn {
    source: Source,
    /// About how many bytes a row takes once read.
    width: usize,
}

enum Source {
    Pages(ColumnReader, Arc<FileReader>),
    Lance,
    Blobs,
    Nulls,
    Addresses,
}

/// What has been fetched of each column. It serves the rows that it was fetched for and any subset.
#[derive(Clone, Default)]
pub(crate) struct FetchedBuffers(HashMap<usize, Arc<(Content, MemoryReservation)>>);

enum Content {
    Bytes(Fetched),
    Array(Rows, ArrayRef),
}

impl FragmentReader {
    pub(crate) fn new(context: Arc<ReadContext>, position: usize, rows: u32) -> Self {
        let files = &context.dataset.fragments()[position].files;
        Self {
            files: files.iter().map(|_| OnceCell::new()).collect(),
            columns: context.columns.iter().map(|_| OnceCell::new()).collect(),
            context,
            position,
            rows,
            lance_readers: Mutex::default(),
        }
    }

    fn fragment(&self) -> &Fragment {
        &self.context.dataset.fragments()[self.position]
    }

    /// About how many bytes one row of `columns` takes once read.
    pub(crate) async fn width(&self, columns: &[usize]) -> Result<usize> {
        let mut opens = Vec::new();
        for column in columns
            .iter()
            .filter(|column| !self.columns[**column].initialized())
        {
            opens.push(self.columns[*column].get_or_try_init(|| self.open_column(*column)));
        }
        try_join_all(opens).await?;
        columns
            .iter()
            .map(|column| Ok(self.column(*column)?.width))
            .sum()
    }

    /// Fetches `rows` of those `columns` that `buffers` lacks. `rows` is not empty.
    pub(crate) async fn fetch(
        &self,
        columns: &[usize],
        rows: &Rows,
        buffers: &mut FetchedBuffers,
    ) -> Result<()> {
        self.width(columns).await?;
        let (mut blobs, mut through_lance) = (Vec::new(), Vec::new());
        let mut by_file: Vec<(&Arc<FileReader>, Vec<_>)> = Vec::new();
        for &column in columns
            .iter()
            .filter(|column| !buffers.0.contains_key(column))
        {
            match &self.column(column)?.source {
                Source::Pages(reader, file) => {
                    match by_file.iter_mut().find(|known| Arc::ptr_eq(known.0, file)) {
                        Some((_, readers)) => readers.push((column, reader)),
                        None => by_file.push((file, vec![(column, reader)])),
                    }
                }
                Source::Blobs => blobs.push(self.fetch_blobs(column, rows)),
                Source::Lance => through_lance.push(column),
                Source::Nulls | Source::Addresses => {}
            }
        }
        let mut pages = Vec::new();
        for (file, readers) in by_file {
            pages.push(self.fetch_pages(file, readers, rows));
        }
        let (pages, blobs, from_lance) = try_join3(
            try_join_all(pages),
            try_join_all(blobs),
            self.fetch_through_lance(through_lance, rows),
        )
        .await?;
        let arrays = blobs.into_iter().chain(from_lance);
        let arrays = arrays.map(|(column, content)| (vec![column], content));
        for (columns, content) in pages.into_iter().chain(arrays) {
            let reservation = self.context.reserve(match &content {
                Content::Bytes(fetched) => fetched.memory_size(),
                Content::Array(_, array) => array.get_buffer_memory_size(),
            });
            let shared = Arc::new((content, reservation));
            (buffers.0).extend(columns.into_iter().map(|it| (it, Arc::clone(&shared))));
        }
        Ok(())
    }

    /// Fetches several columns of one file together, so that they can share requests.
    async fn fetch_pages(
        &self,
        file: &FileReader,
        readers: Vec<(usize, &ColumnReader)>,
        rows: &Rows,
    ) -> Result<(Vec<usize>, Content)> {
        let (mut columns, mut ranges) = (Vec::new(), Vec::new());
        for (column, reader) in readers {
            columns.push(column);
            ranges.push(reader.ranges(rows, &self.context.cache));
        }
        let ranges = try_join_all(ranges).await?.concat();
        Ok((columns, Content::Bytes(file.fetch(ranges).await?)))
    }

    /// `rows` of `column`, page by page.
    pub(crate) fn decode_pages(
        &self,
        column: usize,
        rows: &Rows,
        buffers: &FetchedBuffers,
    ) -> Result<Vec<Decoded>> {
        let array = match (
            &self.column(column)?.source,
            buffers.0.get(&column).map(|entry| &entry.0),
        ) {
            (Source::Pages(reader, _), Some(Content::Bytes(fetched))) => {
                return reader.decode(rows, fetched);
            }
            (_, Some(Content::Array(all, array))) => subset(array, all, rows)?,
            (Source::Nulls, _) => new_null_array(self.data_type(column), rows.len()),
            (Source::Addresses, _) => Arc::new(UInt64Array::from_iter_values(row_addresses(
                self.fragment(),
                rows,
            ))),
            _ => return internal_err!("column {column} was not fetched"),
        };
        Ok(vec![Decoded::Plain(array)])
    }

    pub(crate) fn decode(
        &self,
        column: usize,
        rows: &Rows,
        buffers: &FetchedBuffers,
    ) -> Result<ArrayRef> {
        joined(
            self.decode_pages(column, rows, buffers)?,
            self.data_type(column),
        )
    }

    /// Where in `span` the pages of vectors and lists among `columns` begin. A batch that crosses no
    /// such row saves a copy.
    pub(crate) fn vector_page_starts(&self, columns: &[usize], span: Range<u32>) -> Vec<u32> {
        let mut starts = Vec::new();
        for column in columns
            .iter()
            .filter(|column| self.data_type(**column).is_nested())
        {
            if let Ok(OpenColumn {
                source: Source::Pages(ColumnReader::Leaf(reader), _),
                ..
            }) = self.column(*column)
            {
                starts.extend(reader.page_starts().filter(|row| span.contains(row)));
            }
        }
        starts.sort_unstable();
        starts
    }

    /// Whether our page reader decodes `column`, once that is open.
    pub(crate) fn reads_pages(&self, column: usize) -> bool {
        matches!(
            self.column(column),
            Ok(OpenColumn {
                source: Source::Pages(..),
                ..
            })
        )
    }

    fn data_type(&self, column: usize) -> &DataType {
        self.context.columns[column].field().data_type()
    }

    fn column(&self, column: usize) -> Result<&OpenColumn> {
        self.columns[column]
            .get()
            .map_or_else(|| internal_err!("column {column} is not open"), Ok)
    }

    async fn fetch_blobs(&self, column: usize, rows: &Rows) -> Result<(usize, Content)> {
        let content = match &self.context.columns[column] {
            ReadColumn::BlobSize(blob, _) => {
                let Some((_, Content::Array(rows, read))) =
                    self.fetch_through_lance(vec![column], rows).await?.pop()
                else {
                    return internal_err!("column {column} was not read");
                };
                let sizes = blob_sizes(&self.context, self.fragment(), blob, &rows, &read).await?;
                Content::Array(rows, sizes)
            }
            ReadColumn::Stored(stored, _) => Content::Array(
                rows.clone(),
                read_blobs(&self.context, self.fragment(), stored, rows).await?,
            ),
            ReadColumn::System(..) => return internal_err!("column {column} is not stored"),
        };
        Ok((column, content))
    }

    async fn fetch_through_lance(
        &self,
        columns: Vec<usize>,
        rows: &Rows,
    ) -> Result<Vec<(usize, Content)>> {
        if columns.is_empty() {
            return Ok(Vec::new());
        }
        let cell = Arc::clone(
            self.lance_readers
                .lock()
                .entry(columns.clone())
                .or_default(),
        );
        let open = || LanceReader::open(&self.context, self.fragment(), &columns);
        let arrays = cell
            .get_or_try_init(open)
            .await?
            .read(&self.context, rows)
            .await?;
        let contents = arrays
            .into_iter()
            .map(|array| Content::Array(rows.clone(), array));
        Ok(columns.iter().copied().zip(contents).collect())
    }

    async fn open_column(&self, column: usize) -> Result<OpenColumn> {
        let stored = match &self.context.columns[column] {
            ReadColumn::Stored(stored, _) => stored,
            ReadColumn::BlobSize(blob, _) => {
                let source = match blob.locate(self.fragment()) {
                    ColumnLocation::Absent => Source::Nulls,
                    _ => Source::Blobs,
                };
                let width = DESCRIPTOR_BYTES;
                return Ok(OpenColumn { source, width });
            }
            ReadColumn::System(system, _) => {
                let is_address = *system == SystemColumn::RowAddress
                    || (*system == SystemColumn::RowId
                        && !self.context.dataset.manifest.uses_stable_row_ids());
                let source = if is_address {
                    Source::Addresses
                } else {
                    Source::Lance
                };
                return Ok(OpenColumn {
                    source,
                    width: size_of::<u64>(),
                });
            }
        };
        let source = match stored.locate(self.fragment()) {
            ColumnLocation::Absent
                if stored.field.children.is_empty() || stored.field.is_blob() =>
            {
                Source::Nulls
            }
            _ if stored.field.is_blob_v2() && stored.path.len() == 1 => Source::Blobs,
            _ if let Some(file) = stored.only_file(self.fragment())
                && !is_legacy(file)
                && !has_json(stored) =>
            {
                let file = ColumnFile {
                    stored: file,
                    reader: self.open_file(file).await?,
                    cache: &self.context.cache,
                    rows: self.rows,
                };
                let reader = ColumnReader::open(&file, &stored.field, self.data_type(column));
                match reader.await? {
                    Some(reader) => Source::Pages(reader, file.reader),
                    None => Source::Lance,
                }
            }
            _ => Source::Lance,
        };
        let width = match self.data_type(column).primitive_width() {
            // The page reader holds bytes as they are stored.
            _ if let Source::Pages(reader, _) = &source => {
                reader.stored_bytes().div_ceil(self.rows.max(1).into()) as usize
            }
            Some(width) => width,
            None if stored.field.is_blob() => BLOB_BYTES,
            None => {
                MIN_VALUE_BYTES
                    + (self.stored_bytes(stored).await? / u64::from(self.rows.max(1))) as usize
            }
        };
        Ok(OpenColumn { source, width })
    }

    /// The size of the column's pages; in a legacy file, which does not tell, the size of the file.
    async fn stored_bytes(&self, stored: &StoredColumn) -> Result<u64> {
        let (field_ids, mut total) = (stored.field_ids(), 0);
        for file in &self.fragment().files {
            let slots: Vec<_> = field_ids
                .iter()
                .filter_map(|id| StoredColumn::slot_of(*id, file))
                .collect();
            if slots.is_empty() {
                continue;
            }
            let reader = self.open_file(file).await?;
            if is_legacy(file) {
                total += reader.size;
                continue;
            }
            for slot in slots {
                total += cached_layout(&self.context.cache, &reader, slot)
                    .await?
                    .stored_bytes;
            }
        }
        Ok(total)
    }

    async fn open_file(&self, file: &DataFile) -> Result<Arc<FileReader>> {
        let Some(position) = self
            .fragment()
            .files
            .iter()
            .position(|known| std::ptr::eq(known, file))
        else {
            return internal_err!("{} is not in the fragment", file.path);
        };
        let open = || async { FileReader::open(&self.context, file).await.map(Arc::new) };
        self.files[position].get_or_try_init(open).await.cloned()
    }
}

fn has_json(stored: &StoredColumn) -> bool {
    lance_arrow::json::has_json_fields(&Field::from(&stored.field))
}

/// The values of `rows` from an array that has those of `all`.
fn subset(array: &ArrayRef, all: &Rows, rows: &Rows) -> Result<ArrayRef> {
    let span = rows.span();
    let first = all.rank(span.start);
    if all.rank(span.end) - first == rows.len() {
        return Ok(array.slice(first, rows.len()));
    }
    let positions = UInt32Array::from_iter_values(rows.iter().map(|row| all.rank(row) as u32));
    Ok(take(array, &positions, None)?)
}
