//! `hash(..)`: XXH3 of an encoding that depends on the values alone.
//!
//! `docs/sql/types.md` specifies the encoding. Users store these hashes, so it must never change.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{
    DataType, Decimal256Type, Float64Type, Int64Type, TimeUnit, UInt64Type, i256,
};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};
use xxhash_rust::xxh3::xxh3_64;

const NANOS_PER_MILLI: i128 = 1_000_000;
const NANOS_PER_DAY: i128 = 86_400_000 * NANOS_PER_MILLI;
const TEN: i256 = i256::from_i128(10);

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Hash(Signature);

impl Hash {
    pub(super) fn new() -> Self {
        Self(Signature::variadic_any(Volatility::Immutable))
    }
}

impl ScalarUDFImpl for Hash {
    fn name(&self) -> &str {
        "hash"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        for data_type in given {
            encoder(&arrow::array::new_empty_array(data_type)).map(drop)?;
        }
        Ok(DataType::Int64)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let columns = (call.args.iter()).map(|values| encoder(&values.to_array(call.number_rows)?));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let mut bytes = Vec::new();
        let hashes = (0..call.number_rows).map(|row| {
            bytes.clear();
            columns.iter().for_each(|encode| encode(row, &mut bytes));
            // Never negative, so that `hash(x) % n` is not either.
            (xxh3_64(&bytes) >> 1) as i64
        });
        let hashes = Int64Array::from_iter_values(hashes);
        Ok(ColumnarValue::Array(Arc::new(hashes)))
    }
}

/// Appends the encoding of one row's value.
type Encoder = Box<dyn Fn(usize, &mut Vec<u8>)>;

fn encoder(values: &ArrayRef) -> Result<Encoder> {
    let (nulls, encode) = (values.logical_nulls(), valid_encoder(values)?);
    Ok(match nulls {
        None => encode,
        Some(nulls) => Box::new(move |row, out| match nulls.is_null(row) {
            true => out.push(b'n'),
            false => encode(row, out),
        }),
    })
}

/// For the rows that are not NULL.
fn valid_encoder(values: &ArrayRef) -> Result<Encoder> {
    use DataType::*;
    Ok(match values.data_type() {
        Null => Box::new(|_, _| {}),
        Dictionary(_, plain) => encoder(&cast(values, plain)?)?,
        RunEndEncoded(_, plain) => encoder(&cast(values, plain.data_type())?)?,
        Boolean => {
            let values = values.as_boolean().clone();
            Box::new(move |row, out| put(out, b'b', values.value(row).into()))
        }
        UInt64 => {
            let values = values.as_primitive::<UInt64Type>().clone();
            Box::new(move |row, out| put(out, b'i', values.value(row).into()))
        }
        Int8 | Int16 | Int32 | Int64 | UInt8 | UInt16 | UInt32 => integers(values, b'i', 1)?,
        Float16 | Float32 | Float64 => {
            let values = cast(values, &Float64)?;
            let values = values.as_primitive::<Float64Type>().clone();
            Box::new(move |row, out| put_float(out, values.value(row)))
        }
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => {
            let (values, scale) = (cast(values, &Decimal256(76, *scale))?, *scale);
            let values = values.as_primitive::<Decimal256Type>().clone();
            Box::new(move |row, out| put_decimal(out, values.value(row), scale))
        }
        Utf8 | LargeUtf8 | Utf8View => {
            let values = cast(values, &Utf8View)?.as_string_view().clone();
            Box::new(move |row, out| put_bytes(out, b's', values.value(row).as_bytes()))
        }
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => {
            let values = cast(values, &LargeBinary)?.as_binary::<i64>().clone();
            Box::new(move |row, out| put_bytes(out, b'x', values.value(row)))
        }
        Date32 => integers(values, b't', NANOS_PER_DAY)?,
        Date64 => integers(values, b't', NANOS_PER_MILLI)?,
        Timestamp(unit, _) => integers(values, b't', nanos(unit))?,
        Time32(unit) => integers(&cast(values, &Int32)?, b'c', nanos(unit))?,
        Time64(unit) => integers(values, b'c', nanos(unit))?,
        Duration(unit) => integers(values, b'p', nanos(unit))?,
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _) => {
            let item = Arc::new(item.as_ref().clone().with_nullable(true));
            let lists = cast(values, &LargeList(item))?;
            let lists = lists.as_list::<i64>();
            let (offsets, encode) = (lists.offsets().clone(), encoder(lists.values())?);
            Box::new(move |row, out| {
                let items = offsets[row] as usize..offsets[row + 1] as usize;
                put(out, b'l', items.len() as i128);
                items.for_each(|item| encode(item, out));
            })
        }
        Struct(_) => {
            let fields = values.as_struct().columns().iter().map(encoder);
            let fields = fields.collect::<Result<Vec<_>>>()?;
            Box::new(move |row, out| {
                put(out, b'r', fields.len() as i128);
                fields.iter().for_each(|encode| encode(row, out));
            })
        }
        other @ (Interval(_) | Map(..) | Union(..)) => {
            return plan_err!("hash does not take a value of type {other}");
        }
    })
}

fn integers(values: &ArrayRef, tag: u8, factor: i128) -> Result<Encoder> {
    let values = cast(values, &DataType::Int64)?;
    let values = values.as_primitive::<Int64Type>().clone();
    Ok(Box::new(move |row, out| {
        put(out, tag, i128::from(values.value(row)) * factor);
    }))
}

fn nanos(unit: &TimeUnit) -> i128 {
    match unit {
        TimeUnit::Second => 1_000 * NANOS_PER_MILLI,
        TimeUnit::Millisecond => NANOS_PER_MILLI,
        TimeUnit::Microsecond => 1_000,
        TimeUnit::Nanosecond => 1,
    }
}

fn put(out: &mut Vec<u8>, tag: u8, number: i128) {
    out.push(tag);
    out.extend_from_slice(&number.to_le_bytes());
}

fn put_bytes(out: &mut Vec<u8>, tag: u8, bytes: &[u8]) {
    put(out, tag, bytes.len() as i128);
    out.extend_from_slice(bytes);
}

fn put_float(out: &mut Vec<u8>, value: f64) {
    const NAN_BITS: i128 = 0x7ff8_0000_0000_0000;
    if value.is_nan() {
        put(out, b'f', NAN_BITS);
    } else if value.fract() == 0.0 && (i128::MIN as f64..i128::MAX as f64).contains(&value) {
        put(out, b'i', value as i128);
    } else {
        put(out, b'f', value.to_bits().into());
    }
}

fn put_decimal(out: &mut Vec<u8>, mut digits: i256, scale: i8) {
    if digits == i256::ZERO {
        return put(out, b'i', 0);
    }
    let mut exponent = -i32::from(scale);
    while digits.wrapping_rem(TEN) == i256::ZERO {
        (digits, exponent) = (digits.wrapping_div(TEN), exponent + 1);
    }
    let whole = || {
        let power = 10_i128.checked_pow(exponent.try_into().ok()?)?;
        digits.to_i128()?.checked_mul(power)
    };
    match whole() {
        Some(whole) => put(out, b'i', whole),
        None => {
            put(out, b'd', exponent.into());
            out.extend_from_slice(&digits.to_le_bytes());
        }
    }
}
