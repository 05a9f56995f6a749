//! The types that a column can still have. Each value removes the candidates that it does not fit.

use arrow::datatypes::DataType;
use chrono::Timelike;

use super::Options;
use super::column::{ColumnType, parse_boolean};
use super::date::{self, DateOrder, ParsedDate};
use super::layout::is_value;
use super::number::{self, DecimalMark, Number};

/// What programs write for a missing value. These mean NULL among text too.
pub(super) const NULL_WORDS: [&str; 6] = ["NA", "N/A", "#N/A", "<NA>", "NULL", "\\N"];
/// These are ordinary words among text, and mean NULL only among numbers, dates and booleans.
const WEAK_NULL_WORDS: [&str; 9] = [
    "null", "Null", "n/a", "na", "None", "NaT", "-", "\u{2013}", "\u{2014}",
];
const MAX_NULL_WORD_BYTES: usize = 4;
/// Above this, a 64-bit float does not hold every integer.
const MAX_EXACT_IN_FLOAT: u64 = 1 << 53;
const MAX_LATER_VALUES: u64 = 200;

/// A value to quote in a message, and where it was.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Example {
    pub(super) position: Position,
    pub(super) text: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Position {
    pub(super) file: usize,
    pub(super) offset: u64,
}

/// Facts about a column's values, parsed as numbers with one decimal mark.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct NumberStats {
    pub(super) has_fraction: bool,
    has_large_integer: bool,
}

/// Facts about a column's values, parsed as dates in one order.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct DateStats {
    pub(super) has_time: bool,
    pub(super) has_zone: bool,
    pub(super) has_short_year: bool,
    pub(super) has_nanoseconds: bool,
    lacks_zone: bool,
    exceeds_nanoseconds: bool,
}

/// What the options say about a column.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    #[default]
    Inferred,
    /// Text as it is written, where no word means NULL.
    Verbatim,
    /// Declared as a number: only the decimal mark is inferred.
    Number,
    /// Declared as a date or a timestamp: only the order is inferred.
    Date,
    /// Declared as any other type.
    Other,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub(super) struct TypeCandidates {
    pub(super) kind: Kind,
    /// The values seen while the column could still be something other than text.
    pub(super) typed_values: u64,
    pub(super) is_boolean: bool,
    /// By [`DecimalMark::ALL`]; `None` once ruled out.
    pub(super) numbers: [Option<NumberStats>; 2],
    /// By [`DateOrder::ALL`]; `None` once ruled out.
    pub(super) dates: [Option<DateStats>; 2],
    /// The first value that the two marks, or the two orders, read differently.
    pub(super) ambiguous: Option<Example>,
    /// The value that removed the last candidate other than text.
    first_text: Option<Example>,
    pub(super) null_words: Vec<&'static str>,
    /// Some value is two capitals, like `US`. Then `NA` is likely Namibia.
    pub(super) has_country_code: bool,
    /// Whole numbers grouped by spaces or points, all of one length, are likely phone numbers.
    pub(super) could_be_codes: bool,
    /// The length and the file of the first value.
    first_length: usize,
    first_file: usize,
    /// Of the first values after `first_text`: how many there were, and how many had a type.
    later_values: u64,
    later_typed: u64,
}

impl TypeCandidates {
    pub(super) fn new(options: &Options, name: &String) -> Self {
        let kind = match options.types.get(name) {
            Some(given) if given.is_string() => Kind::Verbatim,
            Some(given) if given.is_numeric() => Kind::Number,
            Some(DataType::Date32 | DataType::Date64 | DataType::Timestamp(..)) => Kind::Date,
            Some(_) => Kind::Other,
            None if options.all_text || options.text_columns.contains(name) => Kind::Verbatim,
            None => Kind::Inferred,
        };
        let allows_mark = |mark| {
            matches!(kind, Kind::Inferred | Kind::Number)
                && options.decimal.is_none_or(|given| given == mark)
        };
        let allows_order = |order| {
            matches!(kind, Kind::Inferred | Kind::Date)
                && options.date_order.is_none_or(|given| given == order)
        };
        Self {
            kind,
            is_boolean: kind == Kind::Inferred,
            numbers: DecimalMark::ALL.map(|mark| allows_mark(mark).then(NumberStats::default)),
            dates: DateOrder::ALL.map(|order| allows_order(order).then(DateStats::default)),
            could_be_codes: options.decimal.is_none(),
            ..Self::default()
        }
    }

    /// Whether any further values would do the same to both. They may have counted different numbers.
    pub(super) fn behaves_as(&self, other: &Self) -> bool {
        let uncounted = |candidates: &Self| Self {
            typed_values: candidates.typed_values.min(1),
            ..candidates.clone()
        };
        uncounted(self) == uncounted(other)
    }

    pub(super) fn is_text(&self) -> bool {
        !self.is_boolean
            && self.numbers.iter().all(Option::is_none)
            && self.dates.iter().all(Option::is_none)
    }

    /// The value that made a column text, if no fewer values around it have another type, or if all
    /// those of an earlier file do.
    pub(super) fn surprising_text(&self) -> Option<&Example> {
        let example = self.first_text.as_ref()?;
        let typed = self.typed_values + self.later_typed;
        let text = 1 + self.later_values - self.later_typed;
        let differs_by_file = self.typed_values > 0 && self.first_file < example.position.file;
        // A code with a leading zero is text on purpose.
        let is_code = example.text.starts_with('0') && number::is_digits(&example.text);
        ((typed >= text || differs_by_file) && !is_code).then_some(example)
    }

    /// Whether `wider`, which other files need, would lose some value of this column.
    pub(super) fn loses_values_as(&self, wider: ColumnType) -> bool {
        match wider {
            ColumnType::Float(mark) => {
                self.numbers[mark as usize].is_some_and(|seen| seen.has_large_integer)
            }
            ColumnType::Timestamp {
                order,
                in_nanoseconds: true,
                ..
            } => self.dates[order as usize].is_some_and(|seen| seen.exceeds_nanoseconds),
            _ => false,
        }
    }

    pub(super) fn observe(
        &mut self,
        cell: &str,
        position: Position,
        given_nulls: Option<&[String]>,
    ) {
        let text = cell.trim();
        if text.is_empty() || self.is_null(text, given_nulls) {
            return;
        }
        self.has_country_code |= text.len() == 2 && text.bytes().all(|b| b.is_ascii_uppercase());
        if self.is_text() {
            if self.later_values < MAX_LATER_VALUES {
                self.later_values += 1;
                self.later_typed += u64::from(looks_typed(text));
            }
            return;
        }
        if self.typed_values == 0 {
            self.first_length = text.len();
            self.first_file = position.file;
        }
        self.could_be_codes = self.could_be_codes
            && text.len() == self.first_length
            && text.matches([' ', '.']).count() > 1;
        self.is_boolean = self.is_boolean && parse_boolean(text).is_some();
        let before = (self.numbers, self.dates);
        let is_ambiguous = (self.numbers != [None; 2] && self.observe_number(text))
            | (self.dates != [None; 2] && self.observe_date(text));

        let example = || {
            let text = text.chars().take(40).collect();
            Example { position, text }
        };
        if self.is_text() {
            match self.kind {
                Kind::Inferred => self.first_text = Some(example()),
                // The cast decides on this value.
                _ => (self.numbers, self.dates) = before,
            }
            return;
        }
        if is_ambiguous {
            self.ambiguous.get_or_insert_with(example);
        }
        self.typed_values += 1;
    }

    fn is_null(&mut self, text: &str, given_nulls: Option<&[String]>) -> bool {
        if let Some(nulls) = given_nulls {
            return nulls.iter().any(|null| null == text);
        }
        if text.len() > MAX_NULL_WORD_BYTES || text.starts_with(|c: char| c.is_ascii_digit()) {
            return false;
        }
        let mut words = NULL_WORDS.iter().chain(&WEAK_NULL_WORDS);
        let Some(word) = words.find(|word| **word == text) else {
            return false;
        };
        if !self.null_words.contains(word) {
            self.null_words.push(word);
        }
        true
    }

    /// True if both marks read the value, and differently.
    fn observe_number(&mut self, text: &str) -> bool {
        let mut read = |i: usize| {
            let mut seen = self.numbers[i].take()?;
            let value = number::parse(text, DecimalMark::ALL[i])?;
            match value {
                Number::Integer(n) => {
                    seen.has_large_integer |= n.unsigned_abs() > MAX_EXACT_IN_FLOAT
                }
                Number::Float(_) => seen.has_fraction = true,
            }
            self.numbers[i] = Some(seen).filter(|s| !(s.has_fraction && s.has_large_integer));
            Some(value.as_f64().to_bits())
        };
        matches!([read(0), read(1)], [Some(point), Some(comma)] if point != comma)
    }

    /// True if both orders read the value, and differently.
    fn observe_date(&mut self, text: &str) -> bool {
        let mut read = |i: usize| {
            let seen = self.dates[i].take()?;
            let value = date::parse(text, DateOrder::ALL[i])?;
            self.dates[i] = seen.with(value);
            Some(value)
        };
        matches!([read(0), read(1)], [Some(day_first), Some(month_first)] if day_first != month_first)
    }
}

/// Amounts count, so that a column of them gets a note though it has no plain number.
fn looks_typed(text: &str) -> bool {
    is_value(text.trim_matches(['$', '€', '£', '¥', '%'])) || parse_boolean(text).is_some()
}

impl DateStats {
    /// `None` if no one type holds all the values exactly.
    fn with(mut self, value: ParsedDate) -> Option<Self> {
        self.has_time |= value.has_time;
        self.has_zone |= value.has_zone;
        self.lacks_zone |= !value.has_zone;
        self.has_short_year |= value.has_short_year;
        self.has_nanoseconds |= !value.at.nanosecond().is_multiple_of(1000);
        self.exceeds_nanoseconds |= value.at.and_utc().timestamp_nanos_opt().is_none();
        let is_mixed = (self.has_zone && self.lacks_zone)
            || (self.has_nanoseconds && self.exceeds_nanoseconds);
        (!is_mixed).then_some(self)
    }
}
