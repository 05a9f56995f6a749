//! Arrow values as Python objects, without pyarrow.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{
    DataType, Date32Type, Float64Type, Int64Type, IntervalMonthDayNanoType, IntervalUnit,
    Time64MicrosecondType, TimeUnit, UInt64Type,
};
use datafusion::common::ScalarValue;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDate, PyDateTime, PyDelta, PyDict, PyTzInfo};

use crate::errors::{DataError, NotSupportedError, to_python};

type Object<'py> = Bound<'py, PyAny>;

const MICROS_PER_DAY: i128 = 86_400_000_000;

pub(crate) fn object<'py>(py: Python<'py>, value: &ScalarValue) -> PyResult<Object<'py>> {
    first(py, &value.to_array().map_err(to_python)?)
}

fn first<'py>(py: Python<'py>, array: &dyn Array) -> PyResult<Object<'py>> {
    objects(py, array)?.first().into_bound_py_any(py)
}

/// One object for each row of `array`.
pub(crate) fn objects<'py>(py: Python<'py>, array: &dyn Array) -> PyResult<Vec<Object<'py>>> {
    use DataType::*;
    let cast = |to: DataType| -> PyResult<ArrayRef> {
        let exact = CastOptions {
            safe: false,
            ..CastOptions::default()
        };
        cast_with_options(array, &to, &exact).map_err(to_python)
    };
    let rows = || (0..array.len()).map(|row| array.is_valid(row).then_some(row));
    match array.data_type() {
        Null => Ok(vec![py.None().into_bound(py); array.len()]),
        Boolean => each(py, array.as_boolean(), Ok),
        UInt64 => each(py, array.as_primitive::<UInt64Type>(), Ok),
        integer if integer.is_integer() => each(py, cast(Int64)?.as_primitive::<Int64Type>(), Ok),
        Float16 | Float32 | Float64 => each(py, cast(Float64)?.as_primitive::<Float64Type>(), Ok),
        Utf8 | LargeUtf8 | Utf8View => each(py, cast(Utf8View)?.as_string_view(), Ok),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => {
            each(py, cast(LargeBinary)?.as_binary::<i64>(), |bytes| {
                Ok(PyBytes::new(py, bytes))
            })
        }
        Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..) => {
            let decimal = py.import("decimal")?.getattr("Decimal")?;
            each(py, cast(Utf8)?.as_string::<i32>(), |text| {
                decimal.call1((text,))
            })
        }
        Date32 | Date64 => {
            let epoch = PyDate::new(py, 1970, 1, 1)?;
            each(py, cast(Date32)?.as_primitive::<Date32Type>(), |days| {
                after(&epoch, i128::from(days) * MICROS_PER_DAY)
            })
        }
        Time32(_) | Time64(_) => {
            let (midnight, times) = (epoch(py, None)?, cast(Time64(TimeUnit::Microsecond))?);
            each(py, times.as_primitive::<Time64MicrosecondType>(), |time| {
                after(&midnight, time.into())?.call_method0("time")
            })
        }
        Timestamp(unit, zone) => {
            let zone = zone.as_ref().map(|zone| time_zone(py, zone)).transpose()?;
            let utc = PyTzInfo::utc(py)?;
            let epoch = epoch(py, zone.as_ref().map(|_| &*utc))?;
            each(py, cast(Int64)?.as_primitive::<Int64Type>(), |time| {
                let time = after(&epoch, micros(time, unit))?;
                match &zone {
                    Some(zone) => time.call_method1("astimezone", (zone,)),
                    None => Ok(time),
                }
            })
        }
        Duration(unit) => each(py, cast(Int64)?.as_primitive::<Int64Type>(), |length| {
            delta(py, micros(length, unit))
        }),
        Interval(_) => {
            let lengths = cast(Interval(IntervalUnit::MonthDayNano))?;
            each(
                py,
                lengths.as_primitive::<IntervalMonthDayNanoType>(),
                |n| Ok((n.months, n.days, n.nanoseconds)),
            )
        }
        List(item)
        | LargeList(item)
        | FixedSizeList(item, _)
        | ListView(item)
        | LargeListView(item) => {
            let lists = cast(LargeList(item.clone()))?;
            each(py, lists.as_list::<i64>().iter(), |list| objects(py, &list))
        }
        Struct(fields) => {
            let columns = array.as_struct().columns().iter();
            let columns = (columns.map(|c| objects(py, c))).collect::<PyResult<Vec<_>>>()?;
            each(py, rows(), |row| {
                let names = fields.iter().map(|field| field.name());
                dict(py, names.zip(columns.iter().map(|column| &column[row])))
            })
        }
        Map(..) => each(py, rows(), |row| {
            let entries = array.as_map().value(row);
            let keys = objects(py, entries.column(0))?.into_iter();
            dict(py, keys.zip(objects(py, entries.column(1))?))
        }),
        Union(..) => each(py, rows(), |row| first(py, &array.as_union().value(row))),
        Dictionary(_, values) => objects(py, &cast(DataType::clone(values))?),
        RunEndEncoded(_, values) => objects(py, &cast(values.data_type().clone())?),
        other => Err(NotSupportedError::new_err(format!(
            "Python has no type for {other}"
        ))),
    }
}

fn each<'py, T, U: IntoPyObject<'py>>(
    py: Python<'py>,
    values: impl IntoIterator<Item = Option<T>>,
    convert: impl Fn(T) -> PyResult<U>,
) -> PyResult<Vec<Object<'py>>> {
    let object = |value: Option<T>| value.map(&convert).transpose()?.into_bound_py_any(py);
    values.into_iter().map(object).collect()
}

fn dict<'py>(
    py: Python<'py>,
    entries: impl Iterator<Item = (impl IntoPyObject<'py>, impl IntoPyObject<'py>)>,
) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (key, value) in entries {
        dict.set_item(key, value)?;
    }
    Ok(dict)
}

/// Python's times have no nanoseconds.
fn micros(value: i64, unit: &TimeUnit) -> i128 {
    let value = i128::from(value);
    match unit {
        TimeUnit::Second => value * 1_000_000,
        TimeUnit::Millisecond => value * 1_000,
        TimeUnit::Microsecond => value,
        TimeUnit::Nanosecond => value.div_euclid(1_000),
    }
}

fn out_of_range(_: impl Sized) -> PyErr {
    DataError::new_err("a date or a duration is out of Python's range; use to_arrow()")
}

fn delta(py: Python<'_>, micros: i128) -> PyResult<Bound<'_, PyDelta>> {
    let days = i32::try_from(micros.div_euclid(MICROS_PER_DAY)).map_err(out_of_range)?;
    let rest = micros.rem_euclid(MICROS_PER_DAY);
    let (seconds, micros) = ((rest / 1_000_000) as i32, (rest % 1_000_000) as i32);
    PyDelta::new(py, days, seconds, micros, false).map_err(out_of_range)
}

fn after<'py>(start: &Object<'py>, micros: i128) -> PyResult<Object<'py>> {
    start.add(delta(start.py(), micros)?).map_err(out_of_range)
}

pub(crate) fn epoch<'py>(
    py: Python<'py>,
    zone: Option<&Bound<'py, PyTzInfo>>,
) -> PyResult<Bound<'py, PyDateTime>> {
    PyDateTime::new(py, 1970, 1, 1, 0, 0, 0, 0, zone)
}

fn time_zone<'py>(py: Python<'py>, name: &str) -> PyResult<Object<'py>> {
    let offset = match name {
        "UTC" => "+00:00".to_owned(),
        // Arrow also takes `+02`, which Python does not.
        _ if name.starts_with(['+', '-']) => format!("{name:0<5}"),
        _ => return Ok(PyTzInfo::timezone(py, name)?.into_any()),
    };
    let parsed = (py.get_type::<PyDateTime>()).call_method1("strptime", (offset, "%z"))?;
    parsed.getattr("tzinfo")
}
