//! Turns string and binary views into the plain types, which every Arrow library computes with.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use arrow::error::ArrowError;

/// `schema` without views.
pub fn plain_schema(schema: &Schema) -> SchemaRef {
    let fields: Fields = schema.fields().iter().map(plain_field).collect();
    Arc::new(Schema::new(fields))
}

fn plain_field(field: &FieldRef) -> FieldRef {
    Arc::new(Field::clone(field).with_data_type(plain_type(field.data_type())))
}

fn plain_type(data_type: &DataType) -> DataType {
    use DataType::*;
    match data_type {
        Utf8View => Utf8,
        BinaryView => Binary,
        List(item) => List(plain_field(item)),
        LargeList(item) => LargeList(plain_field(item)),
        FixedSizeList(item, size) => FixedSizeList(plain_field(item), *size),
        Map(entries, is_sorted) => Map(plain_field(entries), *is_sorted),
        Struct(fields) => Struct(fields.iter().map(plain_field).collect()),
        Dictionary(key, values) => Dictionary(key.clone(), Box::new(plain_type(values))),
        other => other.clone(),
    }
}

/// The rows of `batch` with the names and types of `schema`. They are split into several batches
/// if a column has more bytes than a plain type holds.
pub fn plain_batches(
    batch: &RecordBatch,
    schema: &SchemaRef,
) -> Result<Vec<RecordBatch>, ArrowError> {
    let rows = batch.num_rows();
    if rows > 1 && (batch.columns().iter()).any(|column| view_bytes(column) > i32::MAX as u64) {
        let mut batches = plain_batches(&batch.slice(0, rows / 2), schema)?;
        batches.extend(plain_batches(
            &batch.slice(rows / 2, rows - rows / 2),
            schema,
        )?);
        return Ok(batches);
    }
    let exact = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    let columns = batch.columns().iter().zip(schema.fields());
    let columns = columns.map(|(column, to)| cast_with_options(column, to.data_type(), &exact));
    Ok(vec![RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns.collect::<Result<_, _>>()?,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )?])
}

fn view_bytes(column: &ArrayRef) -> u64 {
    match column.data_type() {
        DataType::Utf8View => column.as_string_view().lengths().map(u64::from).sum(),
        DataType::BinaryView => column.as_binary_view().lengths().map(u64::from).sum(),
        _ => 0,
    }
}
