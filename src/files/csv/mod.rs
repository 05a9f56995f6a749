//! Delimited text, including what spreadsheets export.
//!
//! `layout` finds the delimiter and the header, `records` reads the rows under it, `inference`
//! chooses each column's type from all its values, and `column` builds the arrays. A guess is
//! reported as a note. An ambiguous file is refused with the option to set.

mod candidates;
mod column;
mod date;
mod inference;
mod layout;
mod number;
mod records;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::plan_err;
use datafusion::error::Result;
use encoding_rs::Encoding;

use self::column::{ColumnBuilder, ColumnFormat};
pub(super) use self::date::DateOrder;
use self::layout::Layout;
pub(super) use self::number::DecimalMark;
use self::records::Records;
use super::paths::Files;
use super::streamed::{self, BatchSource, NextBatch};
use super::text::TextFile;
use crate::files::FileObserver;

/// Keeps a batch of very long rows small in memory, and its offsets within 32 bits.
const BATCH_BYTES: usize = 32 << 20;

/// The options of `read_csv`. Whatever is unset is inferred.
#[derive(Debug, Default)]
pub(super) struct Options {
    pub(super) encoding: Option<&'static Encoding>,
    pub(super) delimiter: Option<u8>,
    pub(super) unquoted: bool,
    pub(super) skip: Option<usize>,
    pub(super) header: Option<bool>,
    pub(super) normalize_names: bool,
    pub(super) null_padding: bool,
    pub(super) nulls: Option<Vec<String>>,
    pub(super) decimal: Option<DecimalMark>,
    pub(super) date_order: Option<DateOrder>,
    pub(super) all_text: bool,
    pub(super) text_columns: Vec<String>,
}

pub(super) fn open(
    files: &Files,
    options: &Options,
    observer: &Arc<dyn FileObserver>,
) -> Result<Arc<dyn TableProvider>> {
    let mut layouts: Vec<Layout> = Vec::new();
    for path in files.paths() {
        let layout = Layout::detect(TextFile::open(path, options.encoding, observer)?, options)?;
        if let Some(first) = layouts.first().filter(|first| first.names != layout.names) {
            return Err(layout.file.error(format_args!(
                "its columns are {:?}, but those of the first file are {:?}",
                layout.names, first.names
            )));
        }
        layouts.push(layout);
    }
    let Some(first) = layouts.first() else {
        return plan_err!("{files} holds no data files");
    };
    if let Some(unknown) = (options.text_columns.iter()).find(|name| !first.names.contains(name)) {
        return plan_err!("{files} has no column {unknown:?} for text_columns");
    }
    if let Some(name) = first.names.iter().find(|name| name.contains('.')) {
        first.file.note(format_args!(
            "a Lance table cannot have a dot in a column's name, as {name:?} has; to store it, \
             use {}",
            first.file.with_option("normalize_names => true")
        ));
    }
    let formats: Arc<[ColumnFormat]> = inference::infer_columns(first, &layouts, options)?.into();
    let columns = first.names.iter().zip(formats.iter());
    let fields = columns.map(|(name, format)| Field::new(name, format.data_type(), true));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let sources = layouts.into_iter().map(|layout| CsvFile {
        layout,
        formats: Arc::clone(&formats),
    });
    streamed::table(schema, sources.collect())
}

struct CsvFile {
    layout: Layout,
    formats: Arc<[ColumnFormat]>,
}

impl BatchSource for CsvFile {
    fn start(&self, schema: SchemaRef, batch_size: usize) -> Result<NextBatch> {
        let mut records = Records::open(&self.layout)?;
        let formats = Arc::clone(&self.formats);
        Ok(Box::new(move || {
            let mut columns: Vec<_> = formats.iter().map(ColumnBuilder::new).collect();
            let (mut rows, mut bytes) = (0, 0);
            while rows < batch_size && bytes < BATCH_BYTES && records.advance()? {
                for (column, cell) in columns.iter_mut().zip(records.cells()) {
                    if column.push(cell).is_none() {
                        let cause = format!("{cell:?} does not fit its column: the file changed");
                        return Err(records.error(cause));
                    }
                    bytes += cell.len();
                }
                rows += 1;
            }
            if rows == 0 {
                return Ok(None);
            }
            let arrays = columns.into_iter().map(ColumnBuilder::finish);
            let arrays = arrays.collect::<Result<_>>()?;
            Ok(Some(RecordBatch::try_new(Arc::clone(&schema), arrays)?))
        }))
    }
}
