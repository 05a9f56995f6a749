//! Schema inference: reads every value of the files, then chooses each column's type.
//!
//! An ambiguous column (`03/04/2024`, `1.234`) follows the file's other columns, or a strong
//! convention. Otherwise it is an error that names the option to set.

use datafusion::error::{DataFusionError, Result};

use super::Options;
use super::candidates::{Example, NULL_WORDS, Position, TypeCandidates};
use super::column::{ColumnFormat, ColumnType};
use super::date::DateOrder;
use super::layout::Layout;
use super::number::DecimalMark;
use super::records::Records;

pub(super) fn infer_columns(
    first: &Layout,
    layouts: &[Layout],
    options: &Options,
) -> Result<Vec<ColumnFormat>> {
    let is_text = |name: &String| options.all_text || options.text_columns.contains(name);
    let start = |name| TypeCandidates::new(options, is_text(name));
    let mut columns: Vec<_> = first.names.iter().map(start).collect();
    for (file, layout) in layouts.iter().enumerate() {
        let mut records = Records::open(layout)?;
        while records.advance()? {
            let offset = records.offset();
            for (column, cell) in columns.iter_mut().zip(records.cells()) {
                column.observe(cell, Position { file, offset }, options.nulls.as_deref());
            }
        }
    }

    let inference = Inference {
        first,
        layouts,
        options,
        file_mark: unanimous(columns.iter().filter_map(proven_mark)),
        file_order: unanimous(columns.iter().filter_map(proven_order)),
    };
    let format = |(name, column): (&String, &TypeCandidates)| {
        let column_type = inference.column_type(name, column)?;
        let nulls = match &options.nulls {
            Some(nulls) => nulls.clone(),
            None if is_text(name) => Vec::new(),
            None => inference.nulls(name, column, column_type),
        };
        Ok(ColumnFormat { column_type, nulls })
    };
    first.names.iter().zip(&columns).map(format).collect()
}

fn proven_mark(column: &TypeCandidates) -> Option<DecimalMark> {
    match column.numbers {
        [Some(numbers), None] if numbers.has_fraction => Some(DecimalMark::Point),
        [None, Some(numbers)] if numbers.has_fraction => Some(DecimalMark::Comma),
        _ => None,
    }
}

fn proven_order(column: &TypeCandidates) -> Option<DateOrder> {
    match column.dates {
        [Some(_), None] => Some(DateOrder::DayFirst),
        [None, Some(_)] => Some(DateOrder::MonthFirst),
        _ => None,
    }
}

/// The common value, if all of `values` are equal.
fn unanimous<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    (values.next()).filter(|first| values.all(|other| other == *first))
}

struct Inference<'a> {
    first: &'a Layout,
    layouts: &'a [Layout],
    options: &'a Options,
    file_mark: Option<DecimalMark>,
    file_order: Option<DateOrder>,
}

impl Inference<'_> {
    fn column_type(&self, name: &str, column: &TypeCandidates) -> Result<ColumnType> {
        if let Some(example) = column.surprising_text() {
            let file = &self.layout_of(example).file;
            let (line, text) = (file.line_at(example.position.offset)?, &example.text);
            file.note(format_args!(
                "column {name:?} is text, because line {line} has {text:?}"
            ));
        }
        if column.is_text() || column.typed_values == 0 {
            Ok(ColumnType::Text)
        } else if column.is_boolean {
            Ok(ColumnType::Boolean)
        } else if column.numbers.iter().any(Option::is_some) {
            self.number_type(name, column)
        } else {
            self.date_type(name, column)
        }
    }

    fn number_type(&self, name: &str, column: &TypeCandidates) -> Result<ColumnType> {
        let mark = match (column.numbers, &column.ambiguous) {
            ([None, _], _) => DecimalMark::Comma,
            ([_, Some(_)], Some(example)) => self.likely_mark(name, example)?,
            _ => DecimalMark::Point,
        };
        let has_fraction = column.numbers[mark as usize].is_some_and(|n| n.has_fraction);
        let is_expected = self.options.decimal.is_some() || self.first.dialect.delimiter == b';';
        if mark == DecimalMark::Comma && !is_expected {
            // Outside a European file, `192.168.100.200` is not a number.
            if !has_fraction && self.file_mark != Some(mark) {
                return Ok(ColumnType::Text);
            }
            self.first.file.note(format_args!(
                "column {name:?} is read with decimal commas (read_csv's option: decimal)"
            ));
        }
        Ok(match has_fraction {
            true => ColumnType::Float(mark),
            false if column.could_be_codes => ColumnType::Text,
            false => ColumnType::Integer(mark),
        })
    }

    fn likely_mark(&self, name: &str, example: &Example) -> Result<DecimalMark> {
        let layout = self.layout_of(example);
        match (
            self.file_mark,
            layout.dialect.delimiter,
            example.text.contains(','),
        ) {
            (Some(mark), ..) => Ok(mark),
            (None, b';', true) => Ok(DecimalMark::Comma),
            (None, delimiter, false) if delimiter != b';' => Ok(DecimalMark::Point),
            _ => Err(self.ambiguous(
                name,
                example,
                "has either a decimal mark or a thousands separator",
                ["decimal => '.'", "decimal => ','"],
            )),
        }
    }

    fn date_type(&self, name: &str, column: &TypeCandidates) -> Result<ColumnType> {
        let order = match (column.dates, &column.ambiguous) {
            ([None, _], _) => DateOrder::MonthFirst,
            ([_, Some(_)], Some(example)) => self.likely_order(name, example)?,
            _ => DateOrder::DayFirst,
        };
        let dates = column.dates[order as usize].unwrap_or_default();
        if dates.has_short_year {
            self.first.file.note(format_args!(
                "column {name:?} is read as dates whose two-digit years come last and lie in 1969 \
                 to 2068 (read_csv's option: text_columns)"
            ));
        }
        Ok(match dates.has_time {
            false => ColumnType::Date(order),
            true => ColumnType::Timestamp {
                order,
                in_nanoseconds: dates.has_nanoseconds,
                has_zone: dates.has_zone,
            },
        })
    }

    fn likely_order(&self, name: &str, example: &Example) -> Result<DateOrder> {
        let is_dotted = example.text.chars().find(|c| !c.is_ascii_digit()) == Some('.');
        // No country writes the month first with points.
        let order = is_dotted.then_some(DateOrder::DayFirst).or(self.file_order);
        order.ok_or_else(|| {
            self.ambiguous(
                name,
                example,
                "is an ambiguous date: either the day or the month comes first",
                ["date_order => 'dmy'", "date_order => 'mdy'"],
            )
        })
    }

    fn nulls(&self, name: &str, column: &TypeCandidates, column_type: ColumnType) -> Vec<String> {
        let mut words = column.null_words.clone();
        if let ColumnType::Text = column_type {
            let note = |guess: String| {
                let file = &self.first.file;
                file.note(format_args!("{guess} (read_csv's option: nulls)"));
            };
            if column.has_country_code && words.contains(&"NA") {
                words.retain(|word| *word != "NA");
                note(format!(
                    "NA stays text in column {name:?}, among other two-letter codes"
                ));
            }
            words.retain(|word| NULL_WORDS.contains(word));
            if !words.is_empty() {
                note(format!(
                    "{} is read as NULL in column {name:?}",
                    words.join(" or ")
                ));
            }
        }
        words.into_iter().map(str::to_owned).collect()
    }

    fn ambiguous(
        &self,
        name: &str,
        example: &Example,
        cause: &str,
        [one, other]: [&str; 2],
    ) -> DataFusionError {
        let (file, text) = (&self.layout_of(example).file, &example.text);
        let one = file.with_option(one);
        let message = format!("{text:?} in column {name:?} {cause}; use {one} or {other}");
        file.error_at(example.position.offset, message)
    }

    fn layout_of(&self, example: &Example) -> &Layout {
        self.layouts
            .get(example.position.file)
            .unwrap_or(self.first)
    }
}
