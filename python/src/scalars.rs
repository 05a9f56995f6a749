//! Python objects as the values of parameters.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::compute::kernels::cast_utils::parse_decimal;
use arrow::datatypes::{DataType, Decimal128Type, Decimal256Type, Field, TimeUnit};
use datafusion::common::scalar::ScalarStructBuilder;
use datafusion::common::{ParamValues, ScalarValue};
use datafusion::logical_expr::type_coercion::binary::type_union_resolution;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDate, PyDateTime, PyDelta, PyDict, PyFloat, PyInt, PyList,
    PyMapping, PyMemoryView, PyString, PyTime, PyTuple, PyTzInfo,
};

use crate::errors::{DataError, ProgrammingError, to_python};
use crate::objects::epoch;

/// Also stops a list that contains itself.
const MAX_DEPTH: usize = 32;

/// A mapping by name, or any other collection by position.
pub(crate) fn parameters(given: &Bound<'_, PyAny>) -> PyResult<ParamValues> {
    if let Ok(named) = given.cast::<PyMapping>() {
        let mut values = HashMap::new();
        for item in named.items()? {
            let (name, value): (String, Bound<'_, PyAny>) = item.extract()?;
            values.insert(name, scalar(&value, 0)?);
        }
        return Ok(values.into());
    }
    let is_value = given.is_instance_of::<PyString>() || given.is_instance_of::<PyBytes>();
    if is_value || !given.hasattr("__getitem__")? {
        return Err(ProgrammingError::new_err(format!(
            "parameters are a list or a dict of values, not {}",
            given.get_type().name()?
        )));
    }
    Ok(items(given, 0)?.into())
}

fn items(collection: &Bound<'_, PyAny>, depth: usize) -> PyResult<Vec<ScalarValue>> {
    let items = collection.try_iter()?;
    items.map(|item| scalar(&item?, depth)).collect()
}

fn scalar(value: &Bound<'_, PyAny>, depth: usize) -> PyResult<ScalarValue> {
    let py = value.py();
    if depth > MAX_DEPTH {
        return Err(DataError::new_err(format!(
            "a parameter is nested more than {MAX_DEPTH} deep"
        )));
    }
    Ok(if value.is_none() {
        ScalarValue::Null
    } else if let Ok(flag) = value.cast::<PyBool>() {
        flag.is_true().into()
    } else if value.is_instance_of::<PyInt>() {
        match (value.extract::<i64>()).map_err(|_| value.extract::<u64>()) {
            Ok(signed) => signed.into(),
            Err(Ok(unsigned)) => unsigned.into(),
            Err(Err(_)) => decimal(value.str()?.to_str()?)?,
        }
    } else if let Ok(number) = value.cast::<PyFloat>() {
        number.value().into()
    } else if let Ok(text) = value.cast::<PyString>() {
        text.to_str()?.into()
    } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        list(items(value, depth + 1)?)?
    } else if value.is_instance_of::<PyBytes>()
        || value.is_instance_of::<PyByteArray>()
        || value.is_instance_of::<PyMemoryView>()
    {
        ScalarValue::Binary(Some(PyByteArray::from(value)?.to_vec()))
    } else if matches!(value.get_type().name()?.to_str()?, "NaTType" | "NAType") {
        // The missing values of pandas.
        ScalarValue::Null
    } else if value.is_instance_of::<PyDateTime>() {
        timestamp(value)?
    } else if value.is_instance_of::<PyDate>() {
        let days = value.sub(PyDate::new(py, 1970, 1, 1)?)?.getattr("days")?;
        ScalarValue::Date32(Some(days.extract()?))
    } else if value.is_instance_of::<PyTime>() && value.getattr("tzinfo")?.is_none() {
        let midnight = epoch(py, None)?;
        let time = midnight.call_method1("combine", (&midnight, value))?;
        ScalarValue::Time64Microsecond(Some(length(&time.sub(midnight)?)?.0))
    } else if value.is_instance_of::<PyDelta>() {
        let (length, unit) = length(value)?;
        cast(&length.into(), &DataType::Duration(unit))?
    } else if let Ok(fields) = value.cast::<PyDict>() {
        structure(fields, depth + 1)?
    } else if value.is_instance(&py.import("decimal")?.getattr("Decimal")?)? {
        decimal(
            &value
                .call_method1("__format__", ("f",))?
                .extract::<String>()?,
        )?
    } else if value.hasattr("dtype")? && value.hasattr("tolist")? {
        array(value, depth + 1)?
    } else {
        return Err(ProgrammingError::new_err(format!(
            "a parameter cannot be of type {}",
            value.get_type().name()?
        )));
    })
}

fn cast(value: &ScalarValue, to: &DataType) -> PyResult<ScalarValue> {
    value.cast_to(to).map_err(to_python)
}

/// `text` is a number without an exponent.
fn decimal(text: &str) -> PyResult<ScalarValue> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = whole.trim_start_matches(['-', '0']).len() + fraction.len();
    let parsed = match (u8::try_from(digits.max(1)), fraction.len() as i8) {
        (Ok(digits @ ..=38), scale) => parse_decimal::<Decimal128Type>(text, digits, scale)
            .map(|value| ScalarValue::Decimal128(Some(value), digits, scale)),
        (Ok(digits @ ..=76), scale) => parse_decimal::<Decimal256Type>(text, digits, scale)
            .map(|value| ScalarValue::Decimal256(Some(value), digits, scale)),
        _ => return Err(DataError::new_err("a number has more than 76 digits")),
    };
    parsed.map_err(to_python)
}

/// A `timedelta` in microseconds, or in nanoseconds if it is one of pandas' and has any.
fn length(delta: &Bound<'_, PyAny>) -> PyResult<(i64, TimeUnit)> {
    let part = |name| (delta.getattr_opt(name)?).map_or(Ok(0), |part| part.extract::<i128>());
    let micros = (part("days")? * 86_400 + part("seconds")?) * 1_000_000 + part("microseconds")?;
    let (length, unit) = match part("nanoseconds")? {
        0 => (micros, TimeUnit::Microsecond),
        nanos => (micros * 1_000 + nanos, TimeUnit::Nanosecond),
    };
    let length = i64::try_from(length).map_err(|_| DataError::new_err("a duration is too long"))?;
    Ok((length, unit))
}

/// A time with a zone becomes that instant in UTC.
fn timestamp(time: &Bound<'_, PyAny>) -> PyResult<ScalarValue> {
    let (py, has_zone) = (time.py(), !time.call_method0("utcoffset")?.is_none());
    let utc = PyTzInfo::utc(py)?;
    let (since, unit) = length(&time.sub(epoch(py, has_zone.then_some(&*utc))?)?)?;
    let zone = has_zone.then(|| "UTC".into());
    cast(&since.into(), &DataType::Timestamp(unit, zone))
}

fn list(items: Vec<ScalarValue>) -> PyResult<ScalarValue> {
    let mut types: Vec<_> = items.iter().map(ScalarValue::data_type).collect();
    types.retain(|data_type| !data_type.is_null());
    types.dedup();
    // DataFusion would also unite numbers or dates with text.
    let is_text = |data_type| leaf(data_type).is_string();
    let is_mixed =
        types.iter().any(is_text) && !types.iter().all(|t| is_text(t) || leaf(t).is_null());
    let common = match types.as_slice() {
        [] => Some(DataType::Null),
        [only] => Some(only.clone()),
        several => type_union_resolution(several).filter(|_| !is_mixed),
    };
    let common =
        common.ok_or_else(|| DataError::new_err("the items of a list must have one type"))?;
    // DataFusion would unite times in the coarser unit.
    let finest = match leaf(&common) {
        DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Nanosecond, zone.clone()),
        _ => DataType::Duration(TimeUnit::Nanosecond),
    };
    let has_nanoseconds = |data_type| {
        use {DataType::*, TimeUnit::Nanosecond};
        matches!(
            leaf(data_type),
            Timestamp(Nanosecond, _) | Duration(Nanosecond)
        )
    };
    let common = match types.iter().any(has_nanoseconds) {
        true => with_leaf(&common, finest),
        false => common,
    };
    let unite = |item: ScalarValue| match item.data_type() == common {
        true => Ok(item),
        false => cast(&item, &common),
    };
    let items = items.into_iter().map(unite).collect::<PyResult<Vec<_>>>()?;
    let items = match items.is_empty() {
        true => arrow::array::new_empty_array(&common),
        false => ScalarValue::iter_to_array(items).map_err(to_python)?,
    };
    let list = datafusion::common::utils::SingleRowListArrayBuilder::new(items);
    Ok(list.build_list_scalar())
}

fn structure(fields: &Bound<'_, PyDict>, depth: usize) -> PyResult<ScalarValue> {
    let mut builder = ScalarStructBuilder::new();
    for (name, value) in fields {
        let value = scalar(&value, depth)?;
        let field = Field::new(name.extract::<String>()?, value.data_type(), true);
        builder = builder.with_scalar(field, value);
    }
    builder.build().map_err(to_python)
}

/// The type inside any number of lists.
fn leaf(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::List(item) => leaf(item.data_type()),
        other => other,
    }
}

fn with_leaf(data_type: &DataType, leaf: DataType) -> DataType {
    match data_type {
        DataType::List(item) => {
            let item = with_leaf(item.data_type(), leaf);
            DataType::List(Arc::new(Field::new_list_field(item, true)))
        }
        _ => leaf,
    }
}

/// A numpy array or number, or anything like it.
fn array(array: &Bound<'_, PyAny>, depth: usize) -> PyResult<ScalarValue> {
    let value = scalar(&array.call_method0("tolist")?, depth)?;
    let (data_type, dtype) = (value.data_type(), array.getattr("dtype")?.str()?);
    // `tolist` widens these floats, and gives these times as plain numbers.
    let exact = match dtype.to_str()?.trim_start_matches("torch.") {
        "float16" | "float32" => DataType::Float32,
        "datetime64[ns]" => DataType::Timestamp(TimeUnit::Nanosecond, None),
        "timedelta64[ns]" => DataType::Duration(TimeUnit::Nanosecond),
        other if other.contains("64[") && leaf(&data_type).is_integer() => {
            return Err(DataError::new_err(format!(
                "a parameter cannot be of type {other}"
            )));
        }
        _ => return Ok(value),
    };
    cast(&value, &with_leaf(&data_type, exact))
}
