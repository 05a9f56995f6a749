//! Finds a file's delimiter, header and column names from its first lines.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;

use csv::{ReaderBuilder, StringRecord};
use datafusion::error::Result;

use super::Options;
use super::date::{self, DateOrder};
use super::number::{self, DecimalMark};
use crate::files::blocks::Blocks;
use crate::files::text::TextFile;

const SAMPLE_BYTES: u64 = 1 << 20;
const SAMPLE_ROWS: usize = 500;
/// A tie goes to the later one: commas also occur in numbers and prose, and tabs hardly ever.
const DELIMITERS: [u8; 4] = *b",|;\t";

#[derive(Debug, Clone, Copy)]
pub(super) struct Dialect {
    pub(super) delimiter: u8,
    quoted: bool,
    backslash_escapes: bool,
}

impl Dialect {
    pub(super) fn reader<R: Read>(self, text: R) -> csv::Reader<R> {
        ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(self.delimiter)
            .quoting(self.quoted)
            .escape(self.backslash_escapes.then_some(b'\\'))
            .buffer_capacity(1 << 16)
            .from_reader(text)
    }
}

#[derive(Debug, Clone)]
pub(super) struct Layout {
    pub(super) file: TextFile,
    pub(super) dialect: Dialect,
    /// Where the table starts in the file's text, in bytes.
    pub(super) start: u64,
    pub(super) header: Option<StringRecord>,
    pub(super) names: Vec<String>,
    /// The file has a space after each delimiter, which is no part of the values.
    pub(super) spaced: bool,
    pub(super) null_padding: bool,
    pub(super) ignore_errors: bool,
}

impl Layout {
    /// The table's text, from its header on.
    pub(super) fn blocks(&self) -> Result<Blocks> {
        Blocks::open(&self.file, self.start, self.dialect.quoted.then_some(b'"'))
    }

    /// `None` if the file has no rows, not even a header.
    pub(super) fn detect(file: TextFile, options: &Options) -> Result<Option<Self>> {
        let mut bytes = Vec::new();
        let read = file.read()?.take(SAMPLE_BYTES).read_to_end(&mut bytes);
        read.map_err(|error| file.error(error))?;
        let sample = String::from_utf8_lossy(&bytes);
        let (declared, rest) = after_preamble(&sample, options.skip.unwrap_or(0));

        let dialect_with = |delimiter| Dialect {
            delimiter,
            quoted: !options.unquoted,
            backslash_escapes: uses_backslash_escapes(rest, delimiter),
        };
        let dialect = match options.delimiter.or(declared) {
            Some(delimiter) => dialect_with(delimiter),
            None => likeliest(DELIMITERS.map(dialect_with), rest),
        };
        let rows = sample_rows(dialect, rest);
        let titles = match (options.skip, options.header) {
            (Some(_), _) | (_, Some(false)) => 0,
            _ => count_titles(&rows),
        };
        let Some(first) = rows.get(titles) else {
            if bytes.len() as u64 == SAMPLE_BYTES {
                return Err(file.error("the first MiB of the file has no header"));
            }
            return Ok(None);
        };
        let start = (sample.len() - rest.len()) as u64 + first.position().map_or(0, |p| p.byte());
        if titles > 0 {
            let line = file.line_at(start)?;
            file.note(format_args!(
                "line {line} is taken as the header, and the lines above it are left out \
                 (read_csv's option: skip)"
            ));
        }

        let body = &rows[titles + 1..];
        if options.header.is_none() {
            check_header(&file, start, first, body)?;
        }
        let header = options.header.unwrap_or(true).then(|| first.clone());
        // A delimiter at the end of each line adds no column.
        let width = rows[titles..].iter().map(used_width).max().unwrap_or(1);
        let width = width.min(first.len());
        let mut later_cells = first.iter().take(width).skip(1);
        Ok(Some(Self {
            names: column_names(header.as_ref(), width, options),
            spaced: width > 1 && later_cells.all(|cell| cell.starts_with(' ')),
            null_padding: options.null_padding,
            ignore_errors: options.ignore_errors,
            file,
            dialect,
            start,
            header,
        }))
    }
}

/// Skips `skip` lines or Excel's `sep=;` line. Returns that line's delimiter, and the rest.
fn after_preamble(sample: &str, skip: usize) -> (Option<u8>, &str) {
    fn split_line(text: &str) -> (&str, &str) {
        let (line, rest) = text.split_at(text.find(['\r', '\n']).unwrap_or(text.len()));
        let rest = rest.strip_prefix('\r').unwrap_or(rest);
        (line, rest.strip_prefix('\n').unwrap_or(rest))
    }
    let declared = match split_line(sample).0.trim_matches('"').as_bytes() {
        [b's', b'e', b'p', b'=', delimiter] => Some(*delimiter),
        _ => None,
    };
    let lines = skip.max(declared.iter().count()).min(sample.len());
    let rest = (0..lines).fold(sample, |rest, _| split_line(rest).1);
    (declared, rest)
}

/// Whether some value has `\"` inside it, and no value has a doubled quote.
fn uses_backslash_escapes(sample: &str, delimiter: u8) -> bool {
    let is_inside = |byte: &u8| ![delimiter, b'\r', b'\n', b'"', b'\\'].contains(byte);
    let any = |found: &dyn Fn(&[u8]) -> bool| sample.as_bytes().windows(3).any(found);
    any(&|w| w.starts_with(b"\\\"") && is_inside(&w[2]))
        && !any(&|w| w.ends_with(b"\"\"") && is_inside(&w[0]))
}

fn sample_rows(dialect: Dialect, sample: &str) -> Vec<StringRecord> {
    let records = dialect.reader(sample.as_bytes()).into_records();
    let rows = records.map_while(|record| record.ok());
    let rows = rows.filter(|row| used_width(row) > 0);
    rows.take(SAMPLE_ROWS).collect()
}

/// The dialect that splits the most rows into the same number of cells.
fn likeliest(dialects: [Dialect; 4], sample: &str) -> Dialect {
    let agreement = |dialect: Dialect| {
        let rows = sample_rows(dialect, sample);
        let (width, count) = commonest_width(&rows);
        // A column of decimal commas is cut in two on every line but its header.
        let has_names = |row: &StringRecord| !row.iter().all(is_value);
        let first_row = rows.iter().position(|row| row.len() == width);
        let has_header = first_row.is_some_and(|row| row == 0 || has_names(&rows[row]));
        match width > 1 && has_header {
            true => count * 1000 / rows.len(),
            false => 0,
        }
    };
    let scored = dialects.map(|dialect| (agreement(dialect), dialect));
    match scored.iter().max_by_key(|(agreement, _)| *agreement) {
        Some((1.., dialect)) => *dialect,
        _ => one_column(dialects, sample),
    }
}

/// For text that no delimiter splits evenly: keeps each line whole, unless the header has one.
fn one_column(dialects: [Dialect; 4], sample: &str) -> Dialect {
    let header = sample.trim_start().lines().next().unwrap_or_default();
    let in_header = |dialect: &&Dialect| {
        let rows = sample_rows(**dialect, header);
        rows.first().is_some_and(|row| row.len() > 1)
    };
    *dialects.iter().rfind(in_header).unwrap_or(&dialects[3])
}

/// The number of cells that most rows have, and how many rows have it.
fn commonest_width(rows: &[StringRecord]) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    for row in rows {
        *counts.entry(row.len()).or_insert(0) += 1;
    }
    let commonest = counts.into_iter().max_by_key(|(_, count)| *count);
    commonest.unwrap_or((0, 0))
}

/// The rows above the header: those at the top that fill half of the table's width at most.
fn count_titles(rows: &[StringRecord]) -> usize {
    let (cells, _) = commonest_width(rows);
    let usual_rows = rows.iter().filter(|row| row.len() == cells);
    let width = usual_rows.map(used_width).max().unwrap_or(0);
    let filled = |row: &StringRecord| row.iter().filter(|cell| !cell.trim().is_empty()).count();
    let is_header = |row: &StringRecord| {
        // pandas leaves the name of its index empty.
        let is_dense = filled(row) * 2 > width || (width == 2 && used_width(row) == 2);
        is_dense && row.len() >= width
    };
    let Some(titles) = rows.iter().position(is_header) else {
        return 0;
    };
    // Under a sparse or short header, the first dense row is data. It must not be lost.
    let values = rows[titles].iter().filter(|cell| is_value(cell)).count();
    let is_years = |row: &StringRecord| row.iter().skip(1).all(is_year);
    match values == 0 || is_years(&rows[titles]) {
        true => titles,
        false => 0,
    }
}

/// Refuses a first row that is clearly data, and adds a note if it may be.
fn check_header(
    file: &TextFile,
    start: u64,
    first: &StringRecord,
    body: &[StringRecord],
) -> Result<()> {
    let mut cells = first.iter().filter(|cell| !cell.trim().is_empty());
    let value_over_values = first.iter().enumerate().any(|(column, cell)| {
        let below = body.first().and_then(|row| row.get(column));
        is_value(cell) && !is_year(cell) && below.is_some_and(is_value)
    });
    if value_over_values || cells.all(is_value) {
        let cause = format!(
            "the first row looks like data, not column names; use {} or header => true",
            file.with_option("header => false")
        );
        return Err(file.error_at(start, cause));
    }
    if first.iter().any(is_value) {
        file.note("the first row is taken as column names (read_csv's option: header)");
    }
    Ok(())
}

/// Whether the cell is a number or a date in some spelling.
pub(super) fn is_value(cell: &str) -> bool {
    let cell = cell.trim();
    let is_number = |mark| number::parse(cell, mark).is_some();
    let is_date = |order| date::parse(cell, order).is_some();
    cell.contains(|c: char| c.is_ascii_digit())
        && (DecimalMark::ALL.into_iter().any(is_number) || DateOrder::ALL.into_iter().any(is_date))
}

fn is_year(cell: &str) -> bool {
    matches!(cell.trim().parse(), Ok(1800..2200))
}

/// The number of cells up to the last one that holds anything.
pub(super) fn used_width(row: &StringRecord) -> usize {
    // DOS ends a file with Ctrl-Z.
    let is_blank = |cell: &&str| matches!(cell.trim(), "" | "\x1a");
    row.len() - row.iter().rev().take_while(is_blank).count()
}

/// `Price (net)` as `price_net`, which needs no quotes in SQL.
fn normalized(name: &str) -> String {
    let words = name.split(|c: char| !c.is_alphanumeric());
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    words.join("_").to_lowercase()
}

/// Names from the header. An empty one becomes `column_3`, and a second `a` becomes `a_2`.
fn column_names(header: Option<&StringRecord>, width: usize, options: &Options) -> Vec<String> {
    let spelled = |column| {
        let name = header.and_then(|row| row.get(column)).map_or("", str::trim);
        match options.normalize_names {
            true => normalized(name),
            false => name.to_owned(),
        }
    };
    let names: Vec<_> = (0..width).map(spelled).collect();
    let given = |column: usize| names[column].as_str();
    let reserved: HashSet<_> = (0..width).map(given).collect();
    let mut taken = HashSet::new();
    let name = |column| {
        let base = match given(column) {
            "" => format!("column_{}", column + 1),
            name => name.to_owned(),
        };
        let (mut name, mut copy) = (base.clone(), 1);
        while taken.contains(&name) || (name != given(column) && reserved.contains(name.as_str())) {
            copy += 1;
            name = format!("{base}_{copy}");
        }
        taken.insert(name.clone());
        name
    };
    (0..width).map(name).collect()
}
