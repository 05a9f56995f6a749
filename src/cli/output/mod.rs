//! Prints results to standard output as they arrive, in the chosen format.

mod cell;
mod delimited;
mod expanded;
mod fit;
mod ipc;
mod json;
mod table;
mod views;

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;

pub use self::cell::cell_text;
pub use self::views::{plain_batches, plain_schema};
use crate::cli::activity::Activity;
use crate::cli::failure::Failure;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Table,
    Csv,
    Tsv,
    Json,
    #[value(alias = "nd-json", alias = "jsonl")]
    Ndjson,
    /// An Arrow IPC stream
    Arrow,
}

impl Format {
    /// Refuses to send binary data to a terminal.
    pub(crate) fn checked(self) -> Result<Self, Failure> {
        match self == Self::Arrow && io::stdout().is_terminal() {
            true => Err(Failure::new(
                "the arrow format is binary; send the output to a file or a pipe",
            )),
            false => Ok(self),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Style {
    pub(crate) format: Format,
    pub(crate) max_rows: usize,
    pub(crate) escape_formulas: bool,
    /// In the table format, one column a line.
    pub(crate) is_expanded: bool,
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
    pub(crate) fn new(
        schema: &Schema,
        style: Style,
        activity: Arc<Activity>,
    ) -> Result<Self, Failure> {
        let delimited = |delimiter| delimited::Delimited {
            header: Some(schema.fields().iter().map(|f| f.name().clone()).collect()),
            delimiter,
            escape_formulas: style.escape_formulas,
            escape_controls: io::stdout().is_terminal(),
        };
        let encoder: Box<dyn Encoder> = match style.format {
            Format::Table if style.is_expanded && !table::is_plan(schema) => {
                Box::new(expanded::Expanded::new(schema, style.max_rows))
            }
            Format::Table => {
                let size = terminal_size::terminal_size_of(io::stdout());
                let width = size.map(|(width, _)| usize::from(width.0));
                Box::new(table::Table::new(schema, style.max_rows, width))
            }
            Format::Arrow => Box::new(ipc::Ipc::new(schema)?),
            Format::Csv => Box::new(delimited(b',')),
            Format::Tsv => Box::new(delimited(b'\t')),
            Format::Json => Box::new(json::Json::array()),
            Format::Ndjson => Box::new(json::Json::lines()),
        };
        Ok(Self {
            encoder,
            text: Vec::new(),
            activity,
        })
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

/// The first `max_rows` of `batches` in the table format, at most `max_width` wide.
pub fn table_text(
    schema: &Schema,
    batches: &[RecordBatch],
    max_rows: usize,
    max_width: Option<usize>,
) -> Result<String, String> {
    let (mut table, mut text) = (table::Table::new(schema, max_rows, max_width), Vec::new());
    let encoded = (batches.iter()).try_for_each(|batch| table.encode(batch, &mut text));
    match encoded.and_then(|()| table.finish(&mut text)) {
        Err(Failure::Error { message, .. }) => Err(message),
        _ => Ok(String::from_utf8_lossy(&text).into_owned()),
    }
}

/// Whether a terminal would act on the character: a control, or a mark that reorders its line.
fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells control characters as `\n`, `\t` or `\u{1b}`.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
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
