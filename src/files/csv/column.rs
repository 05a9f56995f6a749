//! Parses a column's cells into an array of its inferred type.

use std::sync::Arc;

use arrow::array::{ArrayRef, Date32Builder};
use arrow::array::{BooleanBuilder, Float64Builder, Int64Builder, StringBuilder};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Date32Type, TimeUnit};
use datafusion::error::Result;

use super::date::{self, DateOrder};
use super::number::{self, DecimalMark, Number};

#[derive(Debug, Clone, Copy)]
pub(super) enum ColumnType {
    Text,
    Boolean,
    Integer(DecimalMark),
    Float(DecimalMark),
    Date(DateOrder),
    Timestamp {
        order: DateOrder,
        in_nanoseconds: bool,
        has_zone: bool,
    },
    /// The option `types` names the column. It is read as text that Arrow can cast to that type.
    Declared(Spelling),
}

/// How a declared column's values are written.
#[derive(Debug, Clone, Copy)]
pub(super) enum Spelling {
    Number(DecimalMark),
    Date(DateOrder),
    Other,
}

impl ColumnType {
    /// The type that also holds the values of `other`, spelled as this one's are.
    pub(super) fn widen(self, other: Self) -> Self {
        use ColumnType::*;
        match (self, other) {
            (Declared(_), _)
            | (Boolean, Boolean)
            | (Integer(_) | Float(_), Integer(_))
            | (Date(_), Date(_)) => self,
            (Integer(mark) | Float(mark), Float(_)) => Float(mark),
            (
                Timestamp {
                    has_zone: false, ..
                },
                Date(_),
            ) => self,
            (
                Date(order),
                Timestamp {
                    has_zone: false,
                    in_nanoseconds,
                    ..
                },
            ) => Timestamp {
                order,
                in_nanoseconds,
                has_zone: false,
            },
            (
                Timestamp {
                    order,
                    in_nanoseconds,
                    has_zone,
                },
                Timestamp {
                    in_nanoseconds: other_nanoseconds,
                    has_zone: other_zone,
                    ..
                },
            ) if has_zone == other_zone => Timestamp {
                order,
                in_nanoseconds: in_nanoseconds || other_nanoseconds,
                has_zone,
            },
            _ => Text,
        }
    }
}

#[derive(Debug, Clone)]
pub(super) struct ColumnFormat {
    pub(super) column_type: ColumnType,
    /// The words that mean NULL in this column. An empty cell always does.
    pub(super) nulls: Vec<String>,
}

impl ColumnFormat {
    pub(super) fn data_type(&self) -> DataType {
        match self.column_type {
            ColumnType::Text | ColumnType::Declared(_) => DataType::Utf8,
            ColumnType::Boolean => DataType::Boolean,
            ColumnType::Integer(_) => DataType::Int64,
            ColumnType::Float(_) => DataType::Float64,
            ColumnType::Date(_) => DataType::Date32,
            ColumnType::Timestamp {
                in_nanoseconds,
                has_zone,
                ..
            } => {
                let unit = match in_nanoseconds {
                    true => TimeUnit::Nanosecond,
                    false => TimeUnit::Microsecond,
                };
                DataType::Timestamp(unit, has_zone.then(|| "UTC".into()))
            }
        }
    }
}

pub(super) fn parse_boolean(text: &str) -> Option<bool> {
    let is_true = text.eq_ignore_ascii_case("true");
    (is_true || text.eq_ignore_ascii_case("false")).then_some(is_true)
}

pub(super) struct ColumnBuilder<'a> {
    format: &'a ColumnFormat,
    values: Values,
}

enum Values {
    Text(StringBuilder),
    Declared(StringBuilder, Spelling),
    Boolean(BooleanBuilder),
    Integer(Int64Builder, DecimalMark),
    Float(Float64Builder, DecimalMark),
    Date(Date32Builder, DateOrder),
    Timestamp(Int64Builder, DateOrder, bool),
}

impl<'a> ColumnBuilder<'a> {
    pub(super) fn new(format: &'a ColumnFormat) -> Self {
        let values = match format.column_type {
            ColumnType::Text => Values::Text(StringBuilder::new()),
            ColumnType::Declared(spelling) => Values::Declared(StringBuilder::new(), spelling),
            ColumnType::Boolean => Values::Boolean(BooleanBuilder::new()),
            ColumnType::Integer(mark) => Values::Integer(Int64Builder::new(), mark),
            ColumnType::Float(mark) => Values::Float(Float64Builder::new(), mark),
            ColumnType::Date(order) => Values::Date(Date32Builder::new(), order),
            ColumnType::Timestamp {
                order,
                in_nanoseconds,
                ..
            } => Values::Timestamp(Int64Builder::new(), order, in_nanoseconds),
        };
        Self { format, values }
    }

    /// `None` if the cell is not of the column's type.
    pub(super) fn push(&mut self, cell: &str) -> Option<()> {
        let text = cell.trim();
        let is_blank = match self.values {
            Values::Text(_) => cell.is_empty(),
            _ => text.is_empty(),
        };
        if is_blank || self.format.nulls.iter().any(|null| null == text) {
            self.push_null();
            return Some(());
        }
        match &mut self.values {
            Values::Text(values) => values.append_value(cell),
            Values::Declared(values, spelling) => {
                let canonical = match *spelling {
                    Spelling::Number(mark) => number::canonical(text, mark),
                    Spelling::Date(order) => date::canonical(text, order),
                    Spelling::Other => None,
                };
                values.append_value(canonical.as_deref().unwrap_or(text));
            }
            Values::Boolean(values) => values.append_value(parse_boolean(text)?),
            Values::Integer(values, mark) => match number::parse(text, *mark)? {
                Number::Integer(value) => values.append_value(value),
                Number::Float(_) => return None,
            },
            Values::Float(values, mark) => {
                values.append_value(number::parse(text, *mark)?.as_f64());
            }
            Values::Date(values, order) => {
                let date = date::parse(text, *order)?.at.date();
                values.append_value(Date32Type::from_naive_date(date));
            }
            Values::Timestamp(values, order, in_nanoseconds) => {
                let at = date::parse(text, *order)?.at.and_utc();
                values.append_value(match in_nanoseconds {
                    true => at.timestamp_nanos_opt()?,
                    false => at.timestamp_micros(),
                });
            }
        }
        Some(())
    }

    fn push_null(&mut self) {
        match &mut self.values {
            Values::Text(values) | Values::Declared(values, _) => values.append_null(),
            Values::Boolean(values) => values.append_null(),
            Values::Integer(values, _) | Values::Timestamp(values, ..) => values.append_null(),
            Values::Float(values, _) => values.append_null(),
            Values::Date(values, _) => values.append_null(),
        }
    }

    pub(super) fn finish(self) -> Result<ArrayRef> {
        Ok(match self.values {
            Values::Text(mut values) | Values::Declared(mut values, _) => Arc::new(values.finish()),
            Values::Boolean(mut values) => Arc::new(values.finish()),
            Values::Integer(mut values, _) => Arc::new(values.finish()),
            Values::Float(mut values, _) => Arc::new(values.finish()),
            Values::Date(mut values, _) => Arc::new(values.finish()),
            Values::Timestamp(mut values, ..) => cast(&values.finish(), &self.format.data_type())?,
        })
    }
}
