//! Schema inference: reads every value of the files, then chooses each column's type.
//!
//! An ambiguous column (`03/04/2024`, `1.234`) follows the file's other columns, or a strong
//! convention. Otherwise it is an error that names the option to set.

use std::collections::HashMap;

use datafusion::error::{DataFusionError, Result};
use indexmap::IndexMap;

use super::Options;
use super::candidates::{Example, Kind, NULL_WORDS, TypeCandidates};
use super::column::{ColumnFormat, ColumnType, Spelling};
use super::date::DateOrder;
use super::layout::Layout;
use super::number::DecimalMark;
use super::observation::{FileValues, Reading};

/// A column of the files that have one delimiter. Files with another come from another program or
/// country, and may spell their numbers and dates differently.
struct Column<'a> {
    name: &'a str,
    /// The first file that has it.
    first: &'a Layout,
    candidates: TypeCandidates,
}

/// For each file, the formats of its columns and what reading it has shown.
pub(super) fn infer_columns(
    layouts: &[Layout],
    options: &Options,
) -> Result<Vec<(Vec<ColumnFormat>, Reading)>> {
    let mut columns: Vec<Column> = Vec::new();
    let mut known = HashMap::new();
    let mut files = Vec::new();
    for (file, layout) in layouts.iter().enumerate() {
        let mut own = Vec::new();
        for name in &layout.names {
            let entry = known.entry((layout.dialect.delimiter, name));
            own.push(*entry.or_insert_with(|| {
                columns.push(Column {
                    name,
                    first: layout,
                    candidates: TypeCandidates::new(options, name),
                });
                columns.len() - 1
            }));
        }
        let mut candidates = Vec::from_iter(own.iter().map(|at| columns[*at].candidates.clone()));
        let values = FileValues {
            layout: layout.clone(),
            file,
            nulls: options.nulls.clone(),
        };
        let reading = values.observe(&mut candidates)?;
        for (at, candidates) in own.iter().zip(candidates) {
            columns[*at].candidates = candidates;
        }
        files.push((own, reading));
    }

    let formats = choose_formats(&columns, layouts, options)?;
    let of_file = |(own, reading): (Vec<usize>, Reading)| {
        let own = own.into_iter().map(|column| formats[column].clone());
        (own.collect(), reading)
    };
    Ok(files.into_iter().map(of_file).collect())
}

fn choose_formats(
    columns: &[Column],
    layouts: &[Layout],
    options: &Options,
) -> Result<Vec<ColumnFormat>> {
    let mut conventions = HashMap::new();
    let mut chosen = Vec::new();
    let mut by_name: IndexMap<&str, Vec<usize>> = IndexMap::new();
    for (number, column) in columns.iter().enumerate() {
        let delimiter = column.first.dialect.delimiter;
        let (file_mark, file_order) = *conventions.entry(delimiter).or_insert_with(|| {
            let peers = (columns.iter())
                .filter(|other| other.first.dialect.delimiter == delimiter)
                .map(|other| &other.candidates);
            let mark = unanimous(peers.clone().filter_map(proven_mark));
            (mark, unanimous(peers.filter_map(proven_order)))
        });
        let inference = Inference {
            first: column.first,
            layouts,
            options,
            file_mark,
            file_order,
        };
        chosen.push((
            inference.column_type(column.name, &column.candidates)?,
            inference,
        ));
        by_name.entry(column.name).or_default().push(number);
    }

    let mut types = vec![ColumnType::Text; columns.len()];
    for same_name in by_name.values() {
        let group: Vec<_> = same_name
            .iter()
            .map(|at| (&columns[*at], chosen[*at].0))
            .collect();
        for (at, column_type) in same_name.iter().zip(common_types(&group)) {
            types[*at] = column_type;
        }
    }
    let formats =
        (columns.iter().zip(&chosen).zip(types)).map(|((column, chosen), column_type)| {
            let nulls = match &options.nulls {
                Some(nulls) => nulls.clone(),
                None if column.candidates.kind == Kind::Verbatim => Vec::new(),
                None => chosen.1.nulls(column.name, &column.candidates, column_type),
            };
            ColumnFormat { column_type, nulls }
        });
    Ok(formats.collect())
}

/// Gives columns of one name the same Arrow type. Each keeps its own spelling.
fn common_types(group: &[(&Column, Option<ColumnType>)]) -> Vec<ColumnType> {
    let known: Vec<ColumnType> = group.iter().filter_map(|(_, own)| *own).collect();
    let widened = |own: Option<ColumnType>| {
        let own = own.or(known.first().copied()).unwrap_or(ColumnType::Text);
        known.iter().copied().fold(own, ColumnType::widen)
    };
    let types: Vec<_> = group.iter().map(|(_, own)| widened(*own)).collect();
    let is_text = |column_type: &ColumnType| matches!(column_type, ColumnType::Text);
    let is_lossy = (group.iter().zip(&types))
        .any(|((column, _), wider)| column.candidates.loses_values_as(*wider));
    if !is_lossy && !types.iter().any(is_text) {
        return types;
    }
    if !known.iter().all(is_text) {
        let with_values = group.iter().filter(|(_, own)| own.is_some());
        let files: Vec<_> = with_values.map(|(c, _)| c.first.file.name()).collect();
        if let Some((column, _)) = group.first() {
            column.first.file.note(format_args!(
                "column {:?} is text, because its types differ in {}",
                column.name,
                files.join(" and ")
            ));
        }
    }
    vec![ColumnType::Text; group.len()]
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

/// Chooses the type of one column.
struct Inference<'a> {
    /// The first file that has the column.
    first: &'a Layout,
    layouts: &'a [Layout],
    options: &'a Options,
    file_mark: Option<DecimalMark>,
    file_order: Option<DateOrder>,
}

impl Inference<'_> {
    /// `None` if the column has only NULLs.
    fn column_type(&self, name: &str, column: &TypeCandidates) -> Result<Option<ColumnType>> {
        if let Some(example) = column.surprising_text() {
            let file = &self.layout_of(example).file;
            let (line, text) = (file.line_at(example.position.offset)?, &example.text);
            file.note(format_args!(
                "column {name:?} is text, because line {line} has {text:?}"
            ));
        }
        Ok(Some(match column.kind {
            Kind::Number => {
                let mark = self.decimal_mark(name, column)?;
                self.note_decimal_commas(name, mark);
                ColumnType::Declared(Spelling::Number(mark))
            }
            Kind::Date => ColumnType::Declared(Spelling::Date(self.date_order(name, column)?)),
            Kind::Other => ColumnType::Declared(Spelling::Other),
            _ if column.is_text() => ColumnType::Text,
            _ if column.typed_values == 0 => return Ok(None),
            _ if column.is_boolean => ColumnType::Boolean,
            _ if column.numbers.iter().any(Option::is_some) => self.number_type(name, column)?,
            _ => self.date_type(name, column)?,
        }))
    }

    fn decimal_mark(&self, name: &str, column: &TypeCandidates) -> Result<DecimalMark> {
        match (column.numbers, &column.ambiguous) {
            ([None, _], _) => Ok(DecimalMark::Comma),
            ([_, Some(_)], Some(example)) => self.likely_mark(name, example),
            _ => Ok(DecimalMark::Point),
        }
    }

    fn is_surprising(&self, mark: DecimalMark) -> bool {
        let is_expected = self.options.decimal.is_some() || self.first.dialect.delimiter == b';';
        mark == DecimalMark::Comma && !is_expected
    }

    fn note_decimal_commas(&self, name: &str, mark: DecimalMark) {
        if self.is_surprising(mark) {
            self.first.file.note(format_args!(
                "column {name:?} is read with decimal commas (read_csv's option: decimal)"
            ));
        }
    }

    fn number_type(&self, name: &str, column: &TypeCandidates) -> Result<ColumnType> {
        let mark = self.decimal_mark(name, column)?;
        let has_fraction = column.numbers[mark as usize].is_some_and(|n| n.has_fraction);
        // Outside a European file, `192.168.100.200` is not a number.
        if self.is_surprising(mark) && !has_fraction && self.file_mark != Some(mark) {
            return Ok(ColumnType::Text);
        }
        self.note_decimal_commas(name, mark);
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

    fn date_order(&self, name: &str, column: &TypeCandidates) -> Result<DateOrder> {
        match (column.dates, &column.ambiguous) {
            ([None, _], _) => Ok(DateOrder::MonthFirst),
            ([_, Some(_)], Some(example)) => self.likely_order(name, example),
            _ => Ok(DateOrder::DayFirst),
        }
    }

    fn date_type(&self, name: &str, column: &TypeCandidates) -> Result<ColumnType> {
        let order = self.date_order(name, column)?;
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
