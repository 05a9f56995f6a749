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
mod observation;
mod records;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::plan_err;
use datafusion::error::Result;

use self::column::{ColumnBuilder, ColumnFormat};
pub(super) use self::date::DateOrder;
use self::layout::Layout;
pub(super) use self::number::DecimalMark;
use self::records::Records;
use super::convert::cast_rows;
use super::options::Options;
use super::schema::check_cast;
use super::skipped::{self, Skipped};
use super::text::{LocalCopy, NextBatch, TextFile, TextRows};

/// Keeps a batch of very long rows small in memory, and its offsets within 32 bits.
const MAX_BATCH_BYTES: usize = 32 << 20;
/// The size of the batches in which values are checked against `types`.
const CHECK_BATCH_ROWS: usize = 1024;

/// The rows of each file, or `None` for an empty one. A column has one type in all of them.
pub(super) fn open(
    source: &str,
    copies: Vec<LocalCopy>,
    options: &Options,
) -> Result<Vec<Option<Arc<dyn TextRows>>>> {
    let mut opened: Vec<Option<Arc<dyn TextRows>>> = vec![None; copies.len()];
    let (mut layouts, mut numbers) = (Vec::new(), Vec::new());
    for (number, copy) in copies.into_iter().enumerate() {
        if let Some(layout) = Layout::detect(TextFile::open(copy, options)?, options)? {
            layouts.push(layout);
            numbers.push(number);
        }
    }
    check_names(source, &layouts, options)?;

    let inferred = inference::infer_columns(&layouts, options)?;
    let mut skipped = Vec::new();
    for ((layout, number), (formats, reading)) in layouts.iter().zip(numbers).zip(inferred) {
        let field = |(name, format): (&String, &ColumnFormat)| {
            let given = options.types.get(name).cloned();
            Field::new(name, given.unwrap_or_else(|| format.data_type()), true)
        };
        let fields: Vec<_> = layout.names.iter().zip(&formats).map(field).collect();
        let rows = CsvRows {
            layout: layout.clone(),
            formats: formats.into(),
            schema: Arc::new(Schema::new(fields)),
            has_whole_blocks: reading.has_whole_blocks,
        };
        let left_out = match options.ignore_errors && !options.types.is_empty() {
            true => rows.count_bad_rows()?,
            false => reading.skipped,
        };
        skipped.push((&layout.file, left_out));
        opened[number] = Some(Arc::new(rows));
    }
    skipped::report(&skipped)?;
    Ok(opened)
}

fn check_names(source: &str, layouts: &[Layout], options: &Options) -> Result<()> {
    if layouts.is_empty() {
        return plan_err!("{source} has no rows, so it has no columns");
    }
    let is_known = |name: &String| layouts.iter().any(|layout| layout.names.contains(name));
    if let Some(unknown) = options.text_columns.iter().find(|name| !is_known(name)) {
        return plan_err!("{source} has no column {unknown:?} for text_columns");
    }
    for (name, given) in &options.types {
        check_cast(source, name, &DataType::Utf8, given)?;
    }
    for Layout { file, names, .. } in layouts {
        if let Some(name) = names.iter().find(|name| name.contains('.')) {
            file.note(format_args!(
                "a Lance table cannot have a dot in a column's name, as {name:?} has; to store \
                 it, use {}",
                file.with_option("normalize_names => true")
            ));
            break;
        }
    }
    Ok(())
}

#[derive(Clone)]
struct CsvRows {
    layout: Layout,
    formats: Arc<[ColumnFormat]>,
    schema: SchemaRef,
    has_whole_blocks: bool,
}

impl CsvRows {
    /// Reads the file as a scan does, which also finds the values that do not fit `types`.
    fn count_bad_rows(&self) -> Result<Skipped> {
        let mut records = Records::open(&self.layout)?;
        while self.next_batch(&mut records, CHECK_BATCH_ROWS)?.is_some() {}
        Ok(records.skipped)
    }

    fn next_batch(
        &self,
        records: &mut Records<'_>,
        batch_size: usize,
    ) -> Result<Option<RecordBatch>> {
        let mut columns: Vec<_> = self.formats.iter().map(ColumnBuilder::new).collect();
        let (mut spans, mut bytes) = (Vec::new(), 0);
        while spans.len() < batch_size && bytes < MAX_BATCH_BYTES && records.advance()? {
            for (column, cell) in columns.iter_mut().zip(records.cells()) {
                if column.push(cell).is_none() {
                    let cause = format!("{cell:?} does not fit its column: the file changed");
                    return Err(records.error(cause));
                }
                bytes += cell.len();
            }
            spans.push(records.span());
        }
        if spans.is_empty() {
            return Ok(None);
        }
        let arrays = columns.into_iter().map(ColumnBuilder::finish);
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let mut reject = |row: usize, cause: String| records.reject(spans[row], cause, "");
        cast_rows(&arrays, &self.schema, &mut reject).map(Some)
    }
}

impl TextRows for CsvRows {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn start(&self, batch_size: usize) -> Result<NextBatch> {
        let rows = self.clone();
        // All rows of a block are in memory at once, and padding can make them very many values.
        if !self.has_whole_blocks || self.layout.null_padding {
            let mut records = Records::open(&self.layout)?;
            return Ok(Box::new(move || rows.next_batch(&mut records, batch_size)));
        }
        let (blocks, file) = (self.layout.blocks()?, self.layout.file.clone());
        Ok(blocks.into_batches(file, move |block, batches| {
            let mut records = Records::of_block(&rows.layout, &block)?;
            while let Some(batch) = rows.next_batch(&mut records, batch_size)? {
                batches.push(batch);
            }
            Ok(())
        }))
    }
}
