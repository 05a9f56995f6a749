//! The transforms of `PARTITIONED BY`, which put the same rows together as Apache Iceberg's do.

use std::fmt::Display;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, Int64Array, StringViewArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Int64Type, TimeUnit, UInt64Type};
use chrono::{Datelike, NaiveDate};
use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::Ident;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use serde::{Deserialize, Serialize};

use super::bucket::{bucket_of, can_bucket};

const SECONDS_PER_HOUR: i64 = 3_600;
const SECONDS_PER_DAY: i64 = 86_400;
/// The Gregorian calendar repeats after 400 years.
const DAYS_PER_CYCLE: i64 = 146_097;
const YEARS_PER_CYCLE: i64 = 400;
/// 1970-01-01, where 0001-01-01 is day 1.
const EPOCH_DAY: i64 = 719_163;

/// How a column's value gives its partition. The serialised names are part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Transform {
    Identity,
    Bucket(u32),
    Truncate(u32),
    Year,
    Month,
    Day,
    Hour,
}

impl Transform {
    /// The transform that SQL calls `name`. If it takes a number, that is `number`.
    fn named(name: &str, number: u32) -> Option<Self> {
        // Spark also has the plurals.
        Some(match name.to_ascii_lowercase().as_str() {
            "bucket" => Self::Bucket(number),
            "truncate" => Self::Truncate(number),
            "year" | "years" => Self::Year,
            "month" | "months" => Self::Month,
            "day" | "days" => Self::Day,
            "hour" | "hours" => Self::Hour,
            _ => return None,
        })
    }

    pub(crate) fn is_name(name: &str) -> bool {
        Self::named(name, 1).is_some()
    }

    /// Parses one term of `PARTITIONED BY`, such as `region`, `day(ts)` or `bucket(16, id)`.
    pub(crate) fn parse(parser: &mut Parser) -> Result<(Self, Ident), ParserError> {
        let name = parser.parse_identifier()?;
        if !parser.consume_token(&Token::LParen) {
            return Ok((Self::Identity, name));
        }
        Self::parse_arguments(&name.value, parser).ok_or_else(|| {
            ParserError::ParserError(format!(
                "cannot partition by this {name}(..): give a column; year, month, day or hour of \
                 a column; or bucket(n, column) or truncate(n, column) with n above 0"
            ))
        })
    }

    fn parse_arguments(name: &str, parser: &mut Parser) -> Option<(Self, Ident)> {
        let mut transform = Self::named(name, 1)?;
        if let Self::Bucket(number) | Self::Truncate(number) = &mut transform {
            let given = i32::try_from(parser.parse_literal_uint().ok()?).ok();
            *number = given.filter(|given| *given > 0)?.unsigned_abs();
            parser.expect_token(&Token::Comma).ok()?;
        }
        let column = parser.parse_identifier().ok()?;
        parser.expect_token(&Token::RParen).ok()?;
        Some((transform, column))
    }

    /// The term that applies this to `column`, as SQL spells it.
    pub(crate) fn term(self, column: impl Display) -> String {
        match self {
            Self::Identity => column.to_string(),
            Self::Bucket(count) => format!("bucket({count}, {column})"),
            Self::Truncate(width) => format!("truncate({width}, {column})"),
            Self::Year => format!("year({column})"),
            Self::Month => format!("month({column})"),
            Self::Day => format!("day({column})"),
            Self::Hour => format!("hour({column})"),
        }
    }

    pub(super) fn accepts(self, data_type: &DataType) -> bool {
        use DataType::*;
        match (self, data_type) {
            (Self::Identity, _) => true,
            (Self::Bucket(0) | Self::Truncate(0), _) => false,
            (Self::Bucket(_), _) => can_bucket(data_type),
            (_, Dictionary(_, values)) => self.accepts(values),
            (Self::Truncate(_), Binary | LargeBinary | BinaryView | Decimal128(..)) => true,
            (Self::Truncate(_), _) => data_type.is_integer() || data_type.is_string(),
            (Self::Hour, _) => matches!(data_type, Timestamp(..)),
            _ => matches!(data_type, Timestamp(..) | Date32 | Date64),
        }
    }

    /// A key for each of `values`. Two have the same key if they are in the same partition.
    pub(super) fn apply(self, values: &ArrayRef) -> Result<ArrayRef> {
        let data_type = values.data_type();
        if !self.accepts(data_type) {
            return plan_err!("{} takes no values of type {data_type}", self.term(".."));
        }
        Ok(match (self, data_type) {
            (Self::Identity, _) => Arc::clone(values),
            (Self::Bucket(count), _) => Arc::new(bucket_of(values, count)?),
            (_, DataType::Dictionary(_, plain)) => self.apply(&cast(values, plain)?)?,
            (Self::Truncate(width), _) => truncated(values, width)?,
            (Self::Hour, _) => Arc::new(periods(values, SECONDS_PER_HOUR)?),
            (Self::Day, _) => Arc::new(periods(values, SECONDS_PER_DAY)?),
            (Self::Month, _) => Arc::new(months(values, 1)?),
            (Self::Year, _) => Arc::new(months(values, 12)?),
        })
    }
}

/// Which period of `seconds` since the epoch each value is in. A time zone plays no part.
fn periods(values: &ArrayRef, seconds: i64) -> Result<Int64Array> {
    let ticks = match values.data_type() {
        DataType::Date32 => 1,
        DataType::Timestamp(TimeUnit::Second, _) => seconds,
        DataType::Timestamp(TimeUnit::Microsecond, _) => seconds * 1_000_000,
        DataType::Timestamp(TimeUnit::Nanosecond, _) => seconds * 1_000_000_000,
        _ => seconds * 1_000,
    };
    divided(values, ticks)
}

/// Which period of `length` months each value is in.
fn months(values: &ArrayRef, length: i64) -> Result<Int64Array> {
    let days = periods(values, SECONDS_PER_DAY)?;
    Ok(days.unary_opt(|day| {
        // A stored date can be far outside chrono's range.
        let in_cycle = i32::try_from(EPOCH_DAY + day.rem_euclid(DAYS_PER_CYCLE)).ok()?;
        let date = NaiveDate::from_num_days_from_ce_opt(in_cycle)?;
        let year = i64::from(date.year()) + day.div_euclid(DAYS_PER_CYCLE) * YEARS_PER_CYCLE;
        Some((year * 12 + i64::from(date.month0())).div_euclid(length))
    }))
}

/// Rounds down, also below zero.
fn divided(values: &ArrayRef, divisor: i64) -> Result<Int64Array> {
    let numbers = cast(values, &DataType::Int64)?;
    let numbers = numbers.as_primitive::<Int64Type>();
    Ok(numbers.unary(|number| number.div_euclid(divisor)))
}

/// A number's key is its quotient, since the multiple of `width` below it may not fit its type.
fn truncated(values: &ArrayRef, width: u32) -> Result<ArrayRef> {
    let length = width as usize;
    Ok(match values.data_type() {
        DataType::UInt64 => {
            let numbers = values.as_primitive::<UInt64Type>();
            Arc::new(numbers.unary::<_, UInt64Type>(|number| number / u64::from(width)))
        }
        DataType::Decimal128(..) => {
            let numbers = values.as_primitive::<Decimal128Type>();
            Arc::new(numbers.unary::<_, Decimal128Type>(|number| number.div_euclid(width.into())))
        }
        other if other.is_integer() => Arc::new(divided(values, width.into())?),
        other if other.is_string() => {
            let texts = cast(values, &DataType::Utf8View)?;
            let prefixes = texts.as_string_view().iter().map(|text| {
                let end = text?.char_indices().nth(length);
                end.map_or(text, |(end, _)| text?.get(..end))
            });
            Arc::new(StringViewArray::from_iter(prefixes))
        }
        _ => {
            let values = cast(values, &DataType::BinaryView)?;
            let prefixes = values.as_binary_view().iter();
            let prefixes = prefixes.map(|bytes| bytes?.get(..length).or(bytes));
            Arc::new(BinaryViewArray::from_iter(prefixes))
        }
    })
}
