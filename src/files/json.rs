//! JSON files: an array of objects, JSON Lines, or objects one after another.

use std::io::{self, BufReader, Read};
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use arrow::json::ReaderBuilder;
use datafusion::catalog::TableProvider;
use datafusion::common::plan_err;
use datafusion::error::Result;

use super::json_type::JsonType;
use super::paths::Files;
use super::streamed::{self, BatchSource, NextBatch};
use super::text::TextFile;
use crate::files::FileObserver;

pub(super) fn open(
    files: &Files,
    observer: &Arc<dyn FileObserver>,
) -> Result<Arc<dyn TableProvider>> {
    let open = |path: &std::path::PathBuf| TextFile::open(path, None, observer).map(JsonFile);
    let sources = files.paths().iter().map(open).collect::<Result<Vec<_>>>()?;

    let mut json_type = JsonType::Null;
    for source in &sources {
        source.infer_into(&mut json_type)?;
    }
    match json_type.fields() {
        Err(field) => plan_err!(
            "{files}: the field {field} has no single type: it mixes lists, objects or plain values"
        ),
        Ok(fields) if fields.is_empty() => {
            plan_err!("{files} holds no object with a field, so it has no columns")
        }
        Ok(fields) => streamed::table(Arc::new(Schema::new(fields)), sources),
    }
}

struct JsonFile(TextFile);

impl JsonFile {
    fn objects(&self) -> Result<BufReader<impl Read + use<>>> {
        Ok(BufReader::new(WithoutOuterArray::new(self.0.read()?)))
    }

    fn infer_into(&self, json_type: &mut JsonType) -> Result<()> {
        let rows = serde_json::Deserializer::from_reader(self.objects()?).into_iter();
        for (row, number) in rows.zip(1_u64..) {
            match row {
                Ok(row @ JsonType::Object(_)) => json_type.merge(row),
                Ok(_) => return Err(self.0.error(format_args!("row {number} is not an object"))),
                Err(error) => return Err(self.0.error(syntax_error(&error))),
            }
        }
        Ok(())
    }
}

fn syntax_error(error: &serde_json::Error) -> String {
    let cause = error.to_string();
    // Python writes NaN and Infinity unless it is told not to.
    let hint = match cause.starts_with("expected value") {
        true => "; JSON has no NaN, Infinity, comments or single quotes",
        false => "",
    };
    format!("invalid JSON: {cause}{hint}")
}

impl BatchSource for JsonFile {
    fn start(&self, schema: SchemaRef, batch_size: usize) -> Result<NextBatch> {
        let mut reader = ReaderBuilder::new(schema)
            .with_batch_size(batch_size)
            // A field that holds both numbers and strings is text.
            .with_coerce_primitive(true)
            .build(self.objects()?)?;
        let file = self.0.clone();
        Ok(Box::new(move || {
            reader.next().transpose().map_err(|error| file.error(error))
        }))
    }
}

/// Blanks the brackets and commas of an outermost array, which leaves its elements one after
/// another at the same line and column. An array of any size can then be streamed.
struct WithoutOuterArray<R> {
    inner: R,
    in_array: bool,
    /// Open brackets and braces, not counting the outermost array's.
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl<R> WithoutOuterArray<R> {
    fn new(inner: R) -> Self {
        Self {
            inner,
            in_array: false,
            depth: 0,
            in_string: false,
            escaped: false,
        }
    }

    fn belongs_to_outer_array(&mut self, byte: u8) -> bool {
        if self.in_string {
            self.in_string = self.escaped || byte != b'"';
            self.escaped = !self.escaped && byte == b'\\';
            return false;
        }
        match (byte, self.depth, self.in_array) {
            (b'[', 0, false) | (b']', 0, true) => {
                self.in_array = !self.in_array;
                return true;
            }
            (b',', 0, true) => return true,
            (b'"', ..) => self.in_string = true,
            (b'[' | b'{', ..) => self.depth += 1,
            (b']' | b'}', 1.., _) => self.depth -= 1,
            _ => {}
        }
        false
    }
}

impl<R: Read> Read for WithoutOuterArray<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        if length == 0 && self.in_array && !buffer.is_empty() {
            return Err(io::Error::other("the file ends inside its array"));
        }
        for byte in &mut buffer[..length] {
            if self.belongs_to_outer_array(*byte) {
                *byte = b' ';
            }
        }
        Ok(length)
    }
}
