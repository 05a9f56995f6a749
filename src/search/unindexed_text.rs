//! Full-text search of a column that has no index.
//!
//! Lance 14's `FlatMatchQueryExec` then only splits the text, where a default index also lower-cases
//! it, stems it and drops stop words. This runs Lance's scorer with the tokenizer of a default index,
//! so that creating one changes no result.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeStringArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::index::DatasetIndexExt;
use lance_core::ROW_ID;
use lance_core::datatypes::format_field_path;
use lance_index::IndexCriteria;
use lance_index::scalar::InvertedIndexParams;
use lance_index::scalar::inverted::flat_bm25_search_stream_with_metrics;

use super::rank::add_scored_ids;
use super::{Query, SCORE};
use crate::error::At;

const TEXT: &str = "text";
const BATCH_ROWS: usize = 8192;

pub(super) async fn has_text_index(dataset: &Dataset, column: &str) -> Result<bool> {
    let criteria = IndexCriteria::default().for_column(column).supports_fts();
    let index = dataset.load_scalar_index(criteria).await;
    Ok(index.at(dataset.uri())?.is_some())
}

/// The id and the BM25 score of every row that has one of the query's words.
pub(super) async fn matches(dataset: &Dataset, query: &Query<String>) -> Result<Vec<(u64, f32)>> {
    let uri = dataset.uri();
    let fields = dataset.schema().resolve(&query.column).unwrap_or_default();
    let path: Vec<String> = fields.iter().map(|field| field.name.clone()).collect();
    // Lance can select a field of a struct, but not one of a list's items.
    let structs = (fields.iter()).take_while(|field| field.logical_type.is_struct());
    let (selected, below) = path.split_at((structs.count() + 1).min(path.len()));
    let selected = format_field_path(&Vec::from_iter(selected.iter().map(String::as_str)));
    let below = below.to_vec();

    let mut scanner = dataset.scan();
    scanner.with_row_id().project(&[selected]).at(uri)?;
    let batches = scanner.try_into_stream().await.at(uri)?;
    let schema = Arc::new(Schema::new(vec![
        Field::new(TEXT, DataType::LargeUtf8, true),
        Field::new(ROW_ID, DataType::UInt64, true),
    ]));
    let (table, text_schema) = (uri.to_owned(), Arc::clone(&schema));
    let documents = batches.map(move |batch| -> Result<RecordBatch> {
        let batch = batch.at(&table)?;
        let ids = batch.column_by_name(ROW_ID);
        let ids = ids.ok_or_else(|| internal_datafusion_err!("Lance did not read {ROW_ID}"))?;
        let columns = vec![documents(batch.column(0), &below)?, Arc::clone(ids)];
        Ok(RecordBatch::try_new(Arc::clone(&text_schema), columns)?)
    });

    let scored = flat_bm25_search_stream_with_metrics(
        Box::pin(RecordBatchStreamAdapter::new(schema, documents)),
        TEXT.to_owned(),
        query.value.clone(),
        InvertedIndexParams::default().build().at(uri)?,
        None,
        BATCH_ROWS,
        None,
    );
    let (mut scored, mut found) = (scored.await?, vec![]);
    while let Some(batch) = scored.try_next().await? {
        add_scored_ids(&batch, SCORE, &mut found)?;
    }
    Ok(found)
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
