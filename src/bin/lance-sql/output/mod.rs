//! Prints results to standard output as they arrive, in the chosen format.

mod cell;
mod delimited;
mod json;
mod table;

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;

use crate::activity::Activity;
use crate::failure::Failure;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Table,
    Csv,
    Tsv,
    Json,
    #[value(alias = "nd-json", alias = "jsonl")]
    Ndjson,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Style {
    pub(crate) format: Format,
    pub(crate) max_rows: usize,
    pub(crate) escape_formulas: bool,
}

impl Style {
    /// Only the table format leaves rows out: the others are read by programs.
    pub(crate) fn rows_shown(&self, rows: usize) -> usize {
        match self.format {
            Format::Table => rows.min(self.max_rows),
            _ => rows,
        }
    }
}

/// Turns one result into text.
trait Encoder: Send {
    fn encode(&mut self, batch: &RecordBatch, text: &mut Vec<u8>) -> Result<(), Failure>;

    fn finish(&mut self, text: &mut Vec<u8>) -> Result<(), Failure>;
}

pub(crate) struct Printer {
    encoder: Box<dyn Encoder>,
    text: Vec<u8>,
    activity: Arc<Activity>,
}

impl Printer {
    pub(crate) fn new(schema: &Schema, style: Style, activity: Arc<Activity>) -> Self {
        let delimited = |delimiter| delimited::Delimited {
            header: Some(schema.fields().iter().map(|f| f.name().clone()).collect()),
            delimiter,
            escape_formulas: style.escape_formulas,
            escape_controls: io::stdout().is_terminal(),
        };
        let encoder: Box<dyn Encoder> = match style.format {
            Format::Table => Box::new(table::Table::new(schema, style.max_rows)),
            Format::Csv => Box::new(delimited(b',')),
            Format::Tsv => Box::new(delimited(b'\t')),
            Format::Json => Box::new(json::Json::array()),
            Format::Ndjson => Box::new(json::Json::lines()),
        };
        Self {
            encoder,
            text: Vec::new(),
            activity,
        }
    }

    pub(crate) fn print(&mut self, batch: &RecordBatch) -> Result<(), Failure> {
        self.encoder.encode(batch, &mut self.text)?;
        self.flush()
    }

    pub(crate) fn finish(mut self) -> Result<(), Failure> {
        self.encoder.finish(&mut self.text)?;
        self.flush()
    }

    fn flush(&mut self) -> Result<(), Failure> {
        if !self.text.is_empty() {
            self.activity.end_progress();
            let mut stdout = io::stdout().lock();
            stdout.write_all(&self.text)?;
            stdout.flush()?;
            self.text.clear();
        }
        Ok(())
    }
}

/// Whether a terminal would act on the character: a control, or a mark that reorders its line.
fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells control characters as `\n`, `\t` or `\u{1b}`.
pub(crate) fn escape_controls(text: &str) -> Cow<'_, str> {
    if !text.contains(is_control) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match is_control(character) {
            true => escaped.extend(character.escape_default()),
            false => escaped.push(character),
        }
    }
    escaped.into()
}
