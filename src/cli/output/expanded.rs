//! The table format after `\x`: one column a line.

use std::io::Write;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use unicode_width::UnicodeWidthStr;

use super::{Encoder, cell_text, escape_controls};
use crate::cli::failure::Failure;

pub(super) struct Expanded {
    /// Padded to one width.
    names: Vec<String>,
    rows: usize,
    max_rows: usize,
}

impl Expanded {
    pub(super) fn new(schema: &Schema, max_rows: usize) -> Self {
        let names = schema.fields().iter();
        let names: Vec<_> = names.map(|field| escape_controls(field.name())).collect();
        let width = names.iter().map(|name| name.width()).max().unwrap_or(0);
        let padded = |name: &str| format!("{name}{}", " ".repeat(width - name.width()));
        Self {
            names: names.iter().map(|name| padded(name)).collect(),
            rows: 0,
            max_rows,
        }
    }
}

impl Encoder for Expanded {
    fn encode(&mut self, batch: &RecordBatch, text: &mut Vec<u8>) -> Result<(), Failure> {
        for row in 0..batch.num_rows().min(self.max_rows - self.rows) {
            self.rows += 1;
            writeln!(text, "-[ row {} ]-", self.rows)?;
            for (name, column) in self.names.iter().zip(batch.columns()) {
                let value = cell_text(column, row)?;
                writeln!(text, "{name} | {}", escape_controls(&value))?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, _: &mut Vec<u8>) -> Result<(), Failure> {
        Ok(())
    }
}
