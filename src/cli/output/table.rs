//! The table format. Column widths come from the first rows, and later rows stream under them.

use std::io::Write;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use unicode_width::UnicodeWidthStr;

use super::{Encoder, cell_text, escape_controls, fit};
use crate::cli::failure::Failure;

const ROWS_FOR_WIDTHS: usize = 1000;
/// A longer value overflows its column instead of widening every row.
const MAX_COLUMN_WIDTH: usize = 200;

pub(super) struct Table {
    /// Taken when it is printed.
    header: Option<Vec<String>>,
    widths: Vec<usize>,
    waiting: Vec<Vec<String>>,
    rows_left: usize,
    is_cut: bool,
    /// The result of `EXPLAIN`, whose line breaks are layout and not data.
    is_plan: bool,
    /// The width that lines must fit in, if any.
    max_width: Option<usize>,
    /// The number of columns that are printed. It is settled with the header.
    shown: usize,
}

/// Whether `schema` is that of `EXPLAIN`.
pub(super) fn is_plan(schema: &Schema) -> bool {
    let names = schema.fields().iter().map(|field| field.name());
    names.eq(["plan_type", "plan"])
}

impl Table {
    pub(super) fn new(schema: &Schema, max_rows: usize, max_width: Option<usize>) -> Self {
        let names = schema.fields().iter().map(|field| field.name());
        let header: Vec<_> = names
            .map(|name| escape_controls(name).into_owned())
            .collect();
        Self {
            widths: header.iter().map(|name| name.width()).collect(),
            is_plan: is_plan(schema),
            max_width: max_width.filter(|_| !is_plan(schema)),
            shown: header.len(),
            header: Some(header),
            waiting: Vec::new(),
            rows_left: max_rows,
            is_cut: false,
        }
    }

    fn add_row(&mut self, cells: &[String]) {
        let mut lines = vec![vec![String::new(); cells.len()]];
        for (column, cell) in cells.iter().enumerate() {
            for (number, line) in cell.split(|c| self.is_plan && c == '\n').enumerate() {
                if number == lines.len() {
                    lines.push(vec![String::new(); cells.len()]);
                }
                let line = escape_controls(line).into_owned();
                self.widths[column] = self.widths[column].max(line.width().min(MAX_COLUMN_WIDTH));
                lines[number][column] = line;
            }
        }
        self.waiting.extend(lines);
    }

    fn write_waiting(&mut self, text: &mut Vec<u8>) -> std::io::Result<()> {
        let header = self.header.take();
        if let (Some(limit), Some(_)) = (self.max_width, &header) {
            self.shown = fit::columns_that_fit(&self.widths, limit);
        }
        let widths = self.printed_widths();
        if let Some(header) = header {
            write_rule(&widths, text)?;
            self.write_line(&header, &widths, text)?;
            write_rule(&widths, text)?;
        }
        let waiting = std::mem::take(&mut self.waiting);
        (waiting.iter()).try_for_each(|line| self.write_line(line, &widths, text))
    }

    fn printed_widths(&self) -> Vec<usize> {
        let mut widths: Vec<_> = self.widths.iter().copied().take(self.shown).collect();
        widths.extend((self.shown < self.widths.len()).then_some(1));
        if let Some(limit) = self.max_width {
            fit::narrow(&mut widths, limit);
        }
        widths
    }

    fn write_line(
        &self,
        cells: &[String],
        widths: &[usize],
        text: &mut Vec<u8>,
    ) -> std::io::Result<()> {
        let cells = cells.iter().take(self.shown).map(String::as_str);
        for (cell, width) in cells.chain(["…"]).zip(widths) {
            let cell = match self.max_width {
                Some(_) => fit::cut(cell, *width),
                None => cell.into(),
            };
            let padding = " ".repeat(width.saturating_sub(cell.width()));
            write!(text, "| {cell}{padding} ")?;
        }
        writeln!(text, "|")
    }
}

fn write_rule(widths: &[usize], text: &mut Vec<u8>) -> std::io::Result<()> {
    for width in widths {
        write!(text, "+{}", "-".repeat(width + 2))?;
    }
    writeln!(text, "+")
}

impl Encoder for Table {
    fn encode(&mut self, batch: &RecordBatch, text: &mut Vec<u8>) -> Result<(), Failure> {
        let rows = batch.num_rows().min(self.rows_left);
        self.rows_left -= rows;
        self.is_cut |= rows < batch.num_rows();
        for row in 0..rows {
            let cells = batch.columns().iter().map(|c| cell_text(c, row));
            self.add_row(&cells.collect::<Result<Vec<_>, _>>()?);
        }
        if self.header.is_none() || self.waiting.len() >= ROWS_FOR_WIDTHS {
            self.write_waiting(text)?;
        }
        Ok(())
    }

    fn finish(&mut self, text: &mut Vec<u8>) -> Result<(), Failure> {
        if self.is_cut {
            self.add_row(&vec!["…".to_owned(); self.widths.len()]);
        }
        self.write_waiting(text)?;
        write_rule(&self.printed_widths(), text)?;
        if self.shown < self.widths.len() {
            writeln!(text, "{} of {} columns fit", self.shown, self.widths.len())?;
        }
        Ok(())
    }
}
