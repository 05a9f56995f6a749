//! The limits on the types that a statement names.
//!
//! Arrow recurses through a type without a guard, and allocates a fixed-size value in full even when
//! it is NULL. Neither counts in the memory pool, so both are checked before planning.

use arrow::datatypes::DataType;
use datafusion::common::{not_impl_err, plan_err};
use datafusion::error::Result;
use datafusion::sql::sqlparser::ast::{self, ArrayElemTypeDef, ExactNumberInfo, StructField};

use super::limits::{MAX_TYPE_DEPTH, type_too_deep};
use super::stack_guard;

/// The numbers, bytes and so on in the fixed-size lists and binaries of one value, or of one row.
const MAX_FIXED_ITEMS: u64 = 10_000_000;
/// The parentheses in the text of an Arrow type. Its parser goes no deeper than their number.
const MAX_TYPE_PARTS: usize = 10_000;
/// The bits of precision that DataFusion gives `FLOAT(p)`, whatever `p` is.
const FLOAT_PRECISION: u64 = 24;

pub(super) fn check_sql_type(data_type: &ast::DataType) -> Result<()> {
    sql_items(data_type, 0).map(drop)
}

/// Checks the types of a table's columns, each alone and all together.
pub(super) fn check_sql_row<'a>(types: impl Iterator<Item = &'a ast::DataType>) -> Result<()> {
    let items: Result<u64> = types.map(|column| sql_items(column, 0)).sum();
    within_limit(items?).map(drop)
}

/// Like [`check_sql_row`].
pub(super) fn check_arrow_row<'a>(types: impl Iterator<Item = &'a DataType>) -> Result<()> {
    let items: Result<u64> = types.map(|column| arrow_items(column, 0)).sum();
    within_limit(items?).map(drop)
}

/// Checks a type as `arrow_cast` takes it. One that does not parse is left to DataFusion.
pub(super) fn check_arrow_type(text: &str) -> Result<()> {
    let parts = text.matches('(').count();
    if parts > MAX_TYPE_PARTS {
        return plan_err!(
            "a type is too deep or too wide; the limit is {MAX_TYPE_DEPTH} levels and {MAX_TYPE_PARTS} parts"
        );
    }
    // A level of a type takes more stack than a token of an expression.
    stack_guard::with_stack(2 * parts, || match text.parse::<DataType>() {
        Ok(data_type) => arrow_items(&data_type, 0).map(drop),
        // DataFusion would parse it again, on a stack that may not fit it.
        Err(error) if parts > MAX_TYPE_DEPTH => plan_err!("{:.200}", error.to_string()),
        Err(_) => Ok(()),
    })
}

/// The items that one value takes up, NULL or not. `depth` is the number of types around it.
fn sql_items(data_type: &ast::DataType, depth: usize) -> Result<u64> {
    if depth > MAX_TYPE_DEPTH {
        return Err(type_too_deep());
    }
    within_limit(match data_type {
        // DataFusion 54 loses the metadata of a constant list's items.
        ast::DataType::Array(
            ArrayElemTypeDef::SquareBracket(item, _) | ArrayElemTypeDef::AngleBracket(item),
        ) if matches!(**item, ast::DataType::JSON | ast::DataType::JSONB) => {
            return not_impl_err!("a list of JSON is not supported; a JSON value can be an array");
        }
        ast::DataType::Array(ArrayElemTypeDef::SquareBracket(item, Some(size))) => {
            sql_items(item, depth + 1)?.max(1).saturating_mul(*size)
        }
        ast::DataType::Array(
            ArrayElemTypeDef::SquareBracket(item, None)
            | ArrayElemTypeDef::AngleBracket(item)
            | ArrayElemTypeDef::Parenthesis(item),
        ) => sql_items(item, depth + 1).map(|_| 1)?,
        ast::DataType::Struct(fields, _) => {
            let mut items = 0;
            for StructField {
                field_name: _,
                field_type,
                options,
            } in fields
            {
                if options.is_some() {
                    return not_impl_err!("OPTIONS on a field of a struct is not supported");
                }
                items += sql_items(field_type, depth + 1)?;
            }
            items
        }
        ast::DataType::Blob(_) if depth > 0 => {
            return not_impl_err!("BLOB inside a struct or list is not supported; write BYTEA");
        }
        ast::DataType::Float(
            ExactNumberInfo::Precision(bits) | ExactNumberInfo::PrecisionAndScale(bits, _),
        ) if *bits > FLOAT_PRECISION => {
            return not_impl_err!(
                "{data_type} is not supported: FLOAT has {FLOAT_PRECISION} bits of precision; write DOUBLE"
            );
        }
        // `make_decimal_type` narrows both to a byte before it checks them.
        ast::DataType::Decimal(size) | ast::DataType::Numeric(size) if !fits_a_byte(size) => {
            return plan_err!("the precision or the scale of {data_type} is out of range");
        }
        _ => 1,
    })
}

fn fits_a_byte(size: &ExactNumberInfo) -> bool {
    match *size {
        ExactNumberInfo::None => true,
        ExactNumberInfo::Precision(precision) => u8::try_from(precision).is_ok(),
        ExactNumberInfo::PrecisionAndScale(precision, scale) => {
            u8::try_from(precision).is_ok() && i8::try_from(scale).is_ok()
        }
    }
}

/// Like [`sql_items`].
fn arrow_items(data_type: &DataType, depth: usize) -> Result<u64> {
    use DataType::*;
    if depth > MAX_TYPE_DEPTH {
        return Err(type_too_deep());
    }
    let inner = |data_type: &DataType| arrow_items(data_type, depth + 1);
    let size = |size: i32| {
        u64::try_from(size).or_else(|_| plan_err!("a type cannot have the size {size}"))
    };
    within_limit(match data_type {
        FixedSizeBinary(bytes) => size(*bytes)?,
        FixedSizeList(item, length) => inner(item.data_type())?.max(1) * size(*length)?,
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) | Map(item, _) => {
            inner(item.data_type()).map(|_| 1)?
        }
        Struct(fields) => {
            let fields = fields.iter().map(|field| inner(field.data_type()));
            fields.sum::<Result<u64>>()?
        }
        Union(fields, _) => {
            let fields = fields.iter().map(|(_, field)| inner(field.data_type()));
            fields.sum::<Result<u64>>()?
        }
        Dictionary(keys, values) => inner(keys)?.max(inner(values)?),
        RunEndEncoded(ends, values) => inner(ends.data_type())?.max(inner(values.data_type())?),
        _ => 1,
    })
}

fn within_limit(items: u64) -> Result<u64> {
    if items > MAX_FIXED_ITEMS {
        return plan_err!(
            "a value or a row would have a fixed size of {items} items, and the limit is {MAX_FIXED_ITEMS}; use a list without a size"
        );
    }
    Ok(items)
}
