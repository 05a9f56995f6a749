//! Reads the text of rows as an index sees it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeStringArray, RecordBatch};
use arrow::datatypes::{DataType, Field, UInt64Type};
use datafusion::common::{Result, internal_err};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance_core::datatypes::format_field_path;
use lance_table::format::Fragment;

use crate::error::At;
use crate::scan::ScanColumn;
use crate::search::read::RowReader;

/// Rows, each with its id or address and one text.
pub(super) struct Documents {
    rows: Vec<u64>,
    texts: ArrayRef,
}

pub(super) type DocumentStream = BoxStream<'static, Result<Documents>>;

impl Documents {
    /// `batch` has the values and then the rows. `below` leads from a value to its strings.
    fn new(batch: &RecordBatch, below: &[String]) -> Result<Self> {
        if let [values, rows] = batch.columns()
            && let Some(rows) = rows.as_primitive_opt::<UInt64Type>()
        {
            return Ok(Self {
                rows: rows.values().to_vec(),
                texts: documents(values, below)?,
            });
        }
        internal_err!("the text of a search was read without its rows")
    }

    /// The rows whose text is not NULL.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &str)> {
        let rows = self.rows.iter().zip(self.texts.as_string::<i64>());
        rows.filter_map(|(row, text)| Some((*row, text?)))
    }
}

/// What to read for `column`, and the path from there to its strings. A scan can select a field of
/// a struct, but not one of a list's items.
fn selection(dataset: &Dataset, column: &str) -> Result<(ScanColumn, Vec<String>)> {
    let fields = dataset.schema().resolve(column).unwrap_or_default();
    let mut path: Vec<String> = fields.iter().map(|field| field.name.clone()).collect();
    let Some(at) = (fields.iter()).position(|field| !field.logical_type.is_struct()) else {
        return internal_err!("column {column} has gone");
    };
    let below = path.split_off(at + 1);
    let field = Field::new("text", fields[at].data_type(), true).into();
    Ok((ScanColumn { path, field }, below))
}

/// The documents of `fragments`, by row id.
pub(super) async fn of_fragments(
    dataset: &Dataset,
    column: &str,
    fragments: Vec<Fragment>,
) -> Result<DocumentStream> {
    let uri = dataset.uri().to_owned();
    let (selected, below) = selection(dataset, column)?;
    let selected = format_field_path(&Vec::from_iter(selected.path.iter().map(String::as_str)));
    let mut scanner = dataset.scan();
    scanner.with_fragments(fragments).with_row_id();
    scanner.project(&[selected]).at(&uri)?;
    let batches = scanner.try_into_stream().await.at(&uri)?;
    let documents = batches.map(move |batch| Documents::new(&batch.at(&uri)?, &below));
    Ok(documents.boxed())
}

/// The documents at `addresses`, by address.
pub(super) async fn of_rows(
    reader: &RowReader,
    column: &str,
    addresses: Vec<u64>,
) -> Result<DocumentStream> {
    let (selected, below) = selection(&reader.dataset, column)?;
    let batches = reader.scan(vec![selected], addresses).await?;
    let documents =
        batches.and_then(move |batch| std::future::ready(Documents::new(&batch, &below)));
    Ok(documents.boxed())
}

/// One text for each row. As in an index, the strings of a list are joined by spaces.
fn documents(values: &ArrayRef, path: &[String]) -> Result<ArrayRef> {
    if !values.data_type().is_nested() {
        return Ok(arrow::compute::cast(values, &DataType::LargeUtf8)?);
    }
    let texts = (0..values.len()).map(|row| {
        let mut strings = vec![];
        add_strings(values, row, path, &mut strings);
        (!strings.is_empty()).then(|| strings.join(" "))
    });
    Ok(Arc::new(texts.collect::<LargeStringArray>()))
}

fn add_strings(values: &ArrayRef, row: usize, path: &[String], strings: &mut Vec<String>) {
    if values.is_null(row) {
        return;
    }
    let (item, items) = match values.data_type() {
        DataType::Utf8 => return strings.push(values.as_string::<i32>().value(row).to_owned()),
        DataType::LargeUtf8 => {
            return strings.push(values.as_string::<i64>().value(row).to_owned());
        }
        DataType::Struct(_) => {
            if let Some((name, below)) = path.split_first()
                && let Some(child) = values.as_struct().column_by_name(name)
            {
                add_strings(child, row, below, strings);
            }
            return;
        }
        DataType::List(item) => (item, values.as_list::<i32>().value(row)),
        DataType::LargeList(item) => (item, values.as_list::<i64>().value(row)),
        _ => return,
    };
    let below = match path {
        [name, below @ ..] if name == item.name() => below,
        _ => path,
    };
    for at in 0..items.len() {
        add_strings(&items, at, below, strings);
    }
}
