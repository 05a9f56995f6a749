//! CSV and TSV, with whole values. NULL is an empty cell.

use std::borrow::Cow;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::{Encoder, escape_controls};
use crate::cli::failure::Failure;

pub(super) struct Delimited {
    /// Taken when it is printed.
    pub(super) header: Option<Vec<String>>,
    pub(super) delimiter: u8,
    pub(super) escape_formulas: bool,
    pub(super) escape_controls: bool,
}

impl Delimited {
    fn writer<'a>(&mut self, text: &'a mut Vec<u8>) -> Result<Writer<'a>, Failure> {
        let mut builder = csv::WriterBuilder::new();
        let mut writer = builder.delimiter(self.delimiter).from_writer(text);
        if let Some(names) = self.header.take() {
            for name in names {
                writer.write_field(self.cell(&name, true).as_bytes())?;
            }
            writer.write_record(None::<&[u8]>)?;
        }
        Ok(writer)
    }

    fn cell<'a>(&self, value: &'a str, is_text: bool) -> Cow<'a, str> {
        let is_formula = || {
            value.starts_with(['\t', '\r']) || value.trim_start().starts_with(['=', '+', '-', '@'])
        };
        let cell = match self.escape_controls {
            true => escape_controls(value),
            false => value.into(),
        };
        match self.escape_formulas && is_text && is_formula() {
            true => format!("'{cell}").into(),
            false => cell,
        }
    }
}

type Writer<'a> = csv::Writer<&'a mut Vec<u8>>;

impl Encoder for Delimited {
    fn encode(&mut self, batch: &RecordBatch, text: &mut Vec<u8>) -> Result<(), Failure> {
        let options = FormatOptions::new().with_display_error(false);
        let mut columns = Vec::new();
        for column in batch.columns() {
            // Inside a list or a struct, an empty string could not be told from NULL.
            let null = if column.data_type().is_nested() {
                "NULL"
            } else {
                ""
            };
            let formatter = ArrayFormatter::try_new(column, &options.clone().with_null(null))?;
            columns.push((
                formatter,
                column.logical_nulls(),
                is_text(column.data_type()),
            ));
        }
        let mut writer = self.writer(text)?;
        let mut value = String::new();
        for row in 0..batch.num_rows() {
            for (formatter, nulls, is_text) in &columns {
                value.clear();
                if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                    formatter.value(row).write(&mut value)?;
                }
                writer.write_field(self.cell(&value, *is_text).as_bytes())?;
            }
            writer.write_record(None::<&[u8]>)?;
        }
        Ok(writer.flush()?)
    }

    fn finish(&mut self, text: &mut Vec<u8>) -> Result<(), Failure> {
        Ok(self.writer(text)?.flush()?)
    }
}

/// Numbers are not escaped, though a negative one starts with `-`.
fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        other => !other.is_numeric(),
    }
}

impl From<csv::Error> for Failure {
    fn from(error: csv::Error) -> Self {
        Self::new(error.to_string())
    }
}
