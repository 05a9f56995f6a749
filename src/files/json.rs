//! JSON files: an array of objects, JSON Lines, or objects one after another.

use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use arrow::json::ReaderBuilder;
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use serde::de::IgnoredAny;

use super::convert::cast_rows;
use super::json_lines;
use super::json_type::JsonType;
use super::options::Options;
use super::schema::check_cast;
use super::skipped::{self, Skipped};
use super::text::{LocalCopy, NextBatch, TextFile, TextRows};

/// The size of the batches in which values are checked against `types`.
const CHECK_BATCH_ROWS: usize = 1024;
/// Finding the line for a note costs a pass over the file.
const MAX_NOTES: usize = 10;

/// The rows of each file. A column has one type in all of them.
pub(super) fn open(
    source: &str,
    copies: Vec<LocalCopy>,
    options: &Options,
) -> Result<Vec<Option<Arc<dyn TextRows>>>> {
    let mut files: Vec<(JsonFile, JsonType, Skipped)> = Vec::new();
    let (mut merged, mut inferred) = (JsonType::Null, Fields::empty());
    for copy in copies {
        let (file, own, skipped) = JsonFile::infer(TextFile::open(copy, options)?, options)?;
        merged.merge(own.clone());
        inferred = (merged.fields()).map_err(|field| clash(&field, &file, &own, &files))?;
        files.push((file, own, skipped));
    }
    if inferred.is_empty() {
        return plan_err!("{source} holds no object with a field, so it has no columns");
    }

    let (mut parsed, mut declared) = (Vec::<FieldRef>::new(), Vec::<FieldRef>::new());
    for field in &inferred {
        let with_type = |to: &DataType| -> FieldRef {
            Arc::new(field.as_ref().clone().with_data_type(to.clone()))
        };
        let given = options.types.get(field.name());
        // As text, a number keeps all its digits.
        let parsed_field = match given.is_some() && !field.data_type().is_nested() {
            true => with_type(&DataType::Utf8),
            false => Arc::clone(field),
        };
        if let Some(given) = given {
            check_cast(source, field.name(), parsed_field.data_type(), given)?;
        }
        parsed.push(parsed_field);
        declared.push(with_type(given.unwrap_or(field.data_type())));
    }
    note_scalar_mixes(&files, &merged, options)?;

    let (mut opened, mut skipped) = (Vec::new(), Vec::new());
    for (file, own, bad_lines) in &files {
        // Arrow's reader needs a column to count the rows of `{}`.
        let is_empty = !inferred.iter().any(|field| own.has_field(field.name()));
        let of_file = |fields: &[FieldRef]| {
            let fields = fields
                .iter()
                .filter(|f| is_empty || own.has_field(f.name()));
            Arc::new(Schema::new(fields.cloned().collect::<Fields>()))
        };
        let rows = JsonRows {
            file: file.clone(),
            parsed: of_file(&parsed),
            schema: of_file(&declared),
            ignore_errors: options.ignore_errors,
        };
        let mut left_out = bad_lines.clone();
        if options.ignore_errors && !options.types.is_empty() {
            rows.count_misfits(&mut left_out)?;
        }
        skipped.push((&file.text, left_out));
        opened.push(Some(Arc::new(rows) as Arc<dyn TextRows>));
    }
    skipped::report(&skipped)?;
    Ok(opened)
}

/// Notes the line at which each field with values of several types became text.
fn note_scalar_mixes(
    files: &[(JsonFile, JsonType, Skipped)],
    merged: &JsonType,
    options: &Options,
) -> Result<()> {
    let mut pending = merged.scalar_mixes();
    pending.retain(|path| path.first().is_some_and(|c| !options.types.contains_key(c)));
    pending.truncate(MAX_NOTES);
    let mut seen = JsonType::Null;
    for (file, ..) in files {
        let reader = file.objects()?;
        let mut rows = serde_json::Deserializer::from_reader(reader).into_iter::<JsonType>();
        while !pending.is_empty()
            && let Some(row) = rows.next()
        {
            seen.merge(row.map_err(|error| file.text.error(error))?);
            let mixed = seen.scalar_mixes();
            for path in pending.extract_if(.., |path| mixed.contains(path)) {
                let line = (file.text).line_at(rows.byte_offset().saturating_sub(1) as u64)?;
                file.text.note(format_args!(
                    "column {:?} is text, because its value on line {line} has another type than \
                     those before it",
                    path.join(".")
                ));
            }
        }
        if pending.is_empty() {
            break;
        }
    }
    Ok(())
}

/// Names the earlier file that `file` disagrees with, unless it disagrees with itself.
fn clash(
    field: &str,
    file: &JsonFile,
    own: &JsonType,
    earlier: &[(JsonFile, JsonType, Skipped)],
) -> DataFusionError {
    let disagrees = |other: &JsonType| {
        let mut both = other.clone();
        both.merge(own.clone());
        both.fields().is_err()
    };
    let name = file.text.name();
    let files = match earlier.iter().find(|(_, other, _)| disagrees(other)) {
        Some((other, ..)) if own.fields().is_ok() => format!("{} and {name}", other.text.name()),
        _ => name.to_owned(),
    };
    plan_datafusion_err!(
        "{files}: the field {field} has no single type: it mixes lists, objects or plain values"
    )
}

#[derive(Clone)]
struct JsonFile {
    text: TextFile,
    /// The bytes of the lines that `ignore_errors` leaves out, in order.
    bad_lines: Arc<[Range<u64>]>,
    /// The most rows in one block, if the file is JSON Lines.
    block_rows: Option<usize>,
}

impl JsonFile {
    fn infer(text: TextFile, options: &Options) -> Result<(Self, JsonType, Skipped)> {
        let lines = json_lines::infer(&text);
        let file = Self {
            text,
            bad_lines: Vec::new().into(),
            block_rows: lines.as_ref().map(|lines| lines.block_rows),
        };
        match lines.map_or_else(|| file.row_type(), |lines| Ok(lines.row_type)) {
            Ok(row_type) => Ok((file, row_type, Skipped::default())),
            Err(error) if options.ignore_errors => file.infer_by_line(error),
            Err(error) => Err(error),
        }
    }

    fn row_type(&self) -> Result<JsonType> {
        let mut merged = JsonType::Null;
        let rows = serde_json::Deserializer::from_reader(self.objects()?).into_iter();
        for (row, number) in rows.zip(1_u64..) {
            match row {
                Ok(row @ JsonType::Object(_)) => merged.merge(row),
                Ok(_) => return Err((self.text).error(format!("row {number} is not an object"))),
                Err(error) => return Err(self.text.error(syntax_error(&error))),
            }
        }
        Ok(merged)
    }

    /// Reads JSON Lines past `error`. In other JSON, nothing shows where the next row starts.
    fn infer_by_line(self, error: DataFusionError) -> Result<(Self, JsonType, Skipped)> {
        let (mut merged, mut skipped) = (JsonType::Null, Skipped::default());
        let (mut bad_lines, mut end, mut is_first) = (Vec::new(), 0, true);
        for line in BufReader::new(self.text.read()?).split(b'\n') {
            let line = line.map_err(|error| self.text.error(error))?;
            let bytes = end..end + line.len() as u64;
            end = bytes.end + 1;
            let line = line.trim_ascii();
            if line.is_empty() {
                continue;
            }
            if std::mem::take(&mut is_first) && (line.starts_with(b"[") || line == b"{") {
                return Err(error.context("ignore_errors needs one object a line"));
            }
            let cause = match serde_json::from_slice(line) {
                Ok(row @ JsonType::Object(_)) => {
                    merged.merge(row);
                    continue;
                }
                Ok(_) => "it is not an object",
                Err(_) => "it is not valid JSON",
            };
            skipped.add(bytes.start, 1, cause.to_owned());
            bad_lines.push(bytes);
        }
        let file = Self {
            bad_lines: bad_lines.into(),
            ..self
        };
        Ok((file, merged, skipped))
    }

    fn objects(&self) -> Result<BufReader<Box<dyn Read>>> {
        let text = WithoutBadLines {
            inner: self.text.read()?,
            bad_lines: Arc::clone(&self.bad_lines),
            offset: 0,
        };
        Ok(BufReader::new(Box::new(WithoutOuterArray::new(text))))
    }

    /// The offset of the brace that closes a row.
    fn offset_of(&self, row: usize) -> Result<u64> {
        let mut rows =
            serde_json::Deserializer::from_reader(self.objects()?).into_iter::<IgnoredAny>();
        (rows.nth(row).transpose()).map_err(|error| self.text.error(error))?;
        Ok(rows.byte_offset().saturating_sub(1) as u64)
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

fn arrow_reader(schema: &SchemaRef, batch_size: usize) -> ReaderBuilder {
    ReaderBuilder::new(Arc::clone(schema))
        .with_batch_size(batch_size)
        // A field that holds both numbers and strings is text.
        .with_coerce_primitive(true)
}

#[derive(Clone)]
struct JsonRows {
    file: JsonFile,
    /// What Arrow's reader gives, before `types` is applied.
    parsed: SchemaRef,
    schema: SchemaRef,
    ignore_errors: bool,
}

impl JsonRows {
    fn reader(&self, batch_size: usize) -> Result<Batches> {
        let reader = arrow_reader(&self.parsed, batch_size).build(self.file.objects()?)?;
        Ok(Batches {
            rows: self.clone(),
            reader,
            next_row: 0,
            misfits: 0,
            first_misfit: None,
        })
    }

    /// Adds the rows with a value that does not fit its type in `types`.
    fn count_misfits(&self, skipped: &mut Skipped) -> Result<()> {
        let mut batches = self.reader(CHECK_BATCH_ROWS)?;
        while batches.next_batch()?.is_some() {}
        if let Some((row, cause)) = batches.first_misfit {
            skipped.add(self.file.offset_of(row)?, batches.misfits, cause);
        }
        Ok(())
    }
}

impl TextRows for JsonRows {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn start(&self, batch_size: usize) -> Result<NextBatch> {
        let fit = |rows| json_lines::fit_in_memory(rows, &self.schema);
        // A cast that fails is reported by its row's number, which a block does not know.
        if self.parsed == self.schema && self.file.block_rows.is_some_and(fit) {
            let schema = Arc::clone(&self.schema);
            return json_lines::batches(&self.file.text, move || arrow_reader(&schema, batch_size));
        }
        let mut batches = self.reader(batch_size)?;
        Ok(Box::new(move || batches.next_batch()))
    }
}

struct Batches {
    rows: JsonRows,
    reader: arrow::json::Reader<BufReader<Box<dyn Read>>>,
    next_row: usize,
    misfits: u64,
    first_misfit: Option<(usize, String)>,
}

impl Batches {
    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let file = &self.rows.file;
        let batch = self.reader.next().transpose();
        let Some(batch) = batch.map_err(|error| file.text.error(error))? else {
            return Ok(None);
        };
        let first_row = self.next_row;
        self.next_row += batch.num_rows();
        let mut reject = |row: usize, cause: String| -> Result<()> {
            if !self.rows.ignore_errors {
                return Err(file.text.error_at(file.offset_of(first_row + row)?, cause));
            }
            self.misfits += 1;
            self.first_misfit.get_or_insert((first_row + row, cause));
            Ok(())
        };
        cast_rows(batch.columns(), &self.rows.schema, &mut reject).map(Some)
    }
}

/// Replaces the bad lines with spaces, which keeps the offsets of the others.
struct WithoutBadLines<R> {
    inner: R,
    bad_lines: Arc<[Range<u64>]>,
    offset: u64,
}

impl<R: Read> Read for WithoutBadLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        let (start, end) = (self.offset, self.offset + length as u64);
        let passed = self.bad_lines.partition_point(|line| line.end <= start);
        for line in self.bad_lines[passed..]
            .iter()
            .take_while(|l| l.start < end)
        {
            let (from, to) = (line.start.max(start) - start, line.end.min(end) - start);
            buffer[from as usize..to as usize].fill(b' ');
        }
        self.offset = end;
        Ok(length)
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
