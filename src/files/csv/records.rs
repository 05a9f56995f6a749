//! The rows of a file under its header, each checked to have the header's width.

use std::fmt;
use std::io::{self, Read};

use csv::StringRecord;
use datafusion::error::{DataFusionError, Result};

use super::layout::{Layout, used_width};

/// A sentinel line after the text. `csv` 1 accepts a quote that is never closed, and the sentinel
/// then ends up inside the last value.
const END: &str = "\0end of file\0";

pub(super) struct Records {
    layout: Layout,
    reader: csv::Reader<Box<dyn Read>>,
    row: StringRecord,
}

impl Records {
    pub(super) fn open(layout: &Layout) -> Result<Self> {
        let mut text = layout.file.read()?;
        let skipped = io::copy(&mut text.by_ref().take(layout.start), &mut io::sink());
        skipped.map_err(|error| layout.file.error(error))?;
        let text = Box::new(text.chain(&b"\n"[..]).chain(END.as_bytes()));
        let mut records = Self {
            reader: layout.dialect.reader(text as _),
            layout: layout.clone(),
            row: StringRecord::new(),
        };
        if layout.header.is_some() {
            records.read_row()?;
        }
        Ok(records)
    }

    /// Moves to the next row, past empty ones. False at the end.
    pub(super) fn advance(&mut self) -> Result<bool> {
        let width = self.layout.names.len();
        while self.read_row()? {
            let used = used_width(&self.row);
            // Files that were joined end to end repeat their header.
            if used == 0 || (width > 1 && self.layout.header.as_ref() == Some(&self.row)) {
                continue;
            }
            let cells = self.row.len();
            let option = if used > width {
                "quote the values that hold the delimiter, or set read_csv's delimiter or skip"
                    .to_owned()
            } else if cells < width && !self.layout.null_padding {
                let padded = self.layout.file.with_option("null_padding => true");
                format!("if the missing ones are NULL, use {padded}")
            } else {
                return Ok(true);
            };
            return Err(self.error(format_args!(
                "the row has {cells} of the table's {width} columns, split at {:?}; {option}",
                char::from(self.layout.dialect.delimiter)
            )));
        }
        Ok(false)
    }

    /// The cells of the current row, padded endlessly with empty ones.
    pub(super) fn cells(&self) -> impl Iterator<Item = &str> {
        let cells = self.row.iter().map(|cell| match self.layout.spaced {
            true => without_space(cell),
            false => cell,
        });
        cells.chain(std::iter::repeat(""))
    }

    /// Where the current row starts in the file's text.
    pub(super) fn offset(&self) -> u64 {
        self.layout.start + self.row.position().map_or(0, |position| position.byte())
    }

    pub(super) fn error(&self, cause: impl fmt::Display) -> DataFusionError {
        self.layout.file.error_at(self.offset(), cause)
    }

    fn read_row(&mut self) -> Result<bool> {
        let found = self.reader.read_record(&mut self.row);
        let found = found.map_err(|error| match error.kind() {
            csv::ErrorKind::Utf8 { .. } => self.error("the text is not in the given encoding"),
            _ => self.layout.file.error(error),
        })?;
        match self.row.as_slice().strip_suffix(END) {
            None => Ok(found),
            Some("") => Ok(false),
            Some(_) => Err(self.error(format_args!(
                "a quote is never closed; if quotes are ordinary characters here, use {}",
                self.layout.file.with_option("quoted => false")
            ))),
        }
    }
}

/// Trims and unquotes a cell: the parser ignores quotes that follow a space.
fn without_space(cell: &str) -> &str {
    let cell = cell.trim_matches(' ');
    let unquoted = cell.strip_prefix('"').and_then(|c| c.strip_suffix('"'));
    unquoted.unwrap_or(cell)
}
