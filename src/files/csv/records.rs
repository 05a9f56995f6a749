//! The rows of a file under its header, each checked to have the header's width.

use std::fmt;
use std::io::Read;

use csv::{ByteRecord, StringRecord};
use datafusion::error::{DataFusionError, Result};

use super::layout::{Layout, used_width};
use crate::files::blocks::Block;
use crate::files::skipped::Skipped;

/// A sentinel line after the text. `csv` 1 accepts a quote that is never closed, and the sentinel
/// then ends up inside the last value.
const END: &str = "\0end of file\0";

pub(super) struct Records<'a> {
    layout: Layout,
    reader: csv::Reader<Box<dyn Read + 'a>>,
    /// Where the reader's text starts in the file's.
    start: u64,
    row: StringRecord,
    /// The previous row's buffer, to read the next one into.
    spare: Option<ByteRecord>,
    pub(super) skipped: Skipped,
}

/// The place of a row in its file.
#[derive(Debug, Clone, Copy)]
pub(super) struct Span {
    offset: u64,
    lines: u64,
}

impl<'a> Records<'a> {
    pub(super) fn open(layout: &Layout) -> Result<Self> {
        Self::new(layout, layout.file.read_from(layout.start)?, layout.start)
    }

    /// The rows of a block that starts where a row does. If it ends inside one, that is an error.
    pub(super) fn of_block(layout: &Layout, block: &'a Block) -> Result<Self> {
        if block.offset == layout.start {
            return Self::new(layout, &block.bytes[..], block.offset);
        }
        // With the line break before it, so that `csv` looks for no byte-order mark here.
        let text = b"\n".chain(&block.bytes[..]);
        Ok(Self::headless(layout, text, block.offset - 1))
    }

    fn new(layout: &Layout, text: impl Read + 'a, start: u64) -> Result<Self> {
        let mut records = Self::headless(layout, text, start);
        if layout.header.is_some() {
            records.read_row()?;
        }
        Ok(records)
    }

    fn headless(layout: &Layout, text: impl Read + 'a, start: u64) -> Self {
        let text = Box::new(text.chain(&b"\n"[..]).chain(END.as_bytes()));
        Self {
            reader: layout.dialect.reader(text as _),
            start,
            layout: layout.clone(),
            row: StringRecord::new(),
            spare: None,
            skipped: Skipped::default(),
        }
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
            let advice = if used > width {
                "; quote the values that hold the delimiter, or set read_csv's delimiter, skip or \
                 ignore_errors"
                    .to_owned()
            } else if cells < width && !self.layout.null_padding {
                let padded = self.layout.file.with_option("null_padding => true");
                format!("; if the missing ones are NULL, use {padded}")
            } else {
                return Ok(true);
            };
            let cause = format!(
                "the row has {cells} of the table's {width} columns, split at {:?}",
                char::from(self.layout.dialect.delimiter)
            );
            self.reject(self.span(), cause, &advice)?;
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
        self.start + self.row.position().map_or(0, |position| position.byte())
    }

    pub(super) fn error(&self, cause: impl fmt::Display) -> DataFusionError {
        self.layout.file.error_at(self.offset(), cause)
    }

    /// Where the current row is. A quoted value may span lines.
    pub(super) fn span(&self) -> Span {
        // Only the report of `ignore_errors` counts lines.
        let breaks = match self.layout.ignore_errors {
            true => self.row.as_slice().matches('\n').count(),
            false => 0,
        };
        Span {
            offset: self.offset(),
            lines: 1 + breaks as u64,
        }
    }

    /// Fails for a bad row, or with `ignore_errors` counts it.
    pub(super) fn reject(&mut self, row: Span, cause: String, advice: &str) -> Result<()> {
        if !self.layout.ignore_errors {
            return Err((self.layout.file).error_at(row.offset, cause + advice));
        }
        self.skipped.add(row.offset, row.lines, cause);
        Ok(())
    }

    /// A row that is not valid text comes back empty, if it is to be left out.
    fn read_row(&mut self) -> Result<bool> {
        let mut bytes = self.spare.take().unwrap_or_default();
        let found = self.reader.read_byte_record(&mut bytes);
        let found = found.map_err(|error| self.layout.file.error(error))?;
        let offset = self.start + bytes.position().map_or(0, |position| position.byte());
        match bytes.as_slice().strip_suffix(END.as_bytes()) {
            None => {}
            Some([]) => return Ok(false),
            Some(_) => {
                let cause = format!(
                    "a quote is never closed; if quotes are ordinary characters here, use {}",
                    self.layout.file.with_option("quoted => false")
                );
                return Err(self.layout.file.error_at(offset, cause));
            }
        }
        match StringRecord::from_byte_record(bytes) {
            Ok(row) => self.spare = Some(std::mem::replace(&mut self.row, row).into_byte_record()),
            Err(invalid) => {
                self.row.clear();
                let bytes = invalid.into_byte_record();
                let lines = bytes.as_slice().split(|byte| *byte == b'\n').count() as u64;
                let cause = "the text is not in the file's encoding".to_owned();
                self.reject(Span { offset, lines }, cause, "")?;
            }
        }
        Ok(found)
    }
}

/// Trims and unquotes a cell: the parser ignores quotes that follow a space.
fn without_space(cell: &str) -> &str {
    let cell = cell.trim_matches(' ');
    let unquoted = cell.strip_prefix('"').and_then(|c| c.strip_suffix('"'));
    unquoted.unwrap_or(cell)
}
