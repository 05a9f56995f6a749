//! JSON: one object a row and a line, alone or inside one array.

use std::io::Write;

use arrow::array::RecordBatch;
use arrow::json::WriterBuilder;
use arrow::json::writer::LineDelimited;

use super::{Encoder, is_control};
use crate::cli::failure::Failure;

pub(super) struct Json {
    is_array: bool,
    has_rows: bool,
}

impl Json {
    pub(super) fn array() -> Self {
        Self {
            is_array: true,
            has_rows: false,
        }
    }

    pub(super) fn lines() -> Self {
        Self {
            is_array: false,
            has_rows: false,
        }
    }
}

impl Encoder for Json {
    fn encode(&mut self, batch: &RecordBatch, text: &mut Vec<u8>) -> Result<(), Failure> {
        let builder = WriterBuilder::new().with_explicit_nulls(true);
        let mut writer = builder.build::<_, LineDelimited>(Vec::new());
        writer.write(batch)?;
        writer.finish()?;
        for row in String::from_utf8_lossy(&writer.into_inner()).lines() {
            if self.is_array {
                text.extend(if self.has_rows { &b",\n"[..] } else { b"[" });
            }
            self.has_rows = true;
            write_without_controls(row, text)?;
            if !self.is_array {
                text.push(b'\n');
            }
        }
        Ok(())
    }

    fn finish(&mut self, text: &mut Vec<u8>) -> Result<(), Failure> {
        if self.is_array {
            text.extend(if self.has_rows { &b"]\n"[..] } else { b"[]\n" });
        }
        Ok(())
    }
}

/// JSON allows DEL and the C1 controls in strings, but a terminal acts on them.
fn write_without_controls(mut json: &str, text: &mut Vec<u8>) -> std::io::Result<()> {
    while let Some((at, control)) = json.char_indices().find(|(_, c)| is_control(*c)) {
        write!(text, "{}\\u{:04x}", &json[..at], u32::from(control))?;
        json = &json[at + control.len_utf8()..];
    }
    text.write_all(json.as_bytes())
}
