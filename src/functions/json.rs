//! `json_get` and its kin, over the parser of `datafusion-functions-json`.
//!
//! That crate's functions are not registered as they are. In 0.54 its `json_get_int` and
//! `json_get_float` give NULL for a negative number, and its `json_get` panics on a large integer
//! and returns a union, which cannot be compared or stored. It also takes no narrow integer, no
//! negative index and no column among several keys.

use std::str::FromStr;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, PrimitiveArray, new_empty_array};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Field, FieldRef, Float64Type, Int64Type, UInt64Type,
};
use datafusion::common::{Result, ScalarValue, internal_err, plan_err};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use datafusion_functions_json::udfs;

use crate::table::json;

/// What a function makes of the value that it finds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Output {
    Json,
    Text,
    String,
    Integer,
    Float,
    Boolean,
    Items,
    Keys,
    Length,
    Exists,
}

pub(super) fn all() -> impl Iterator<Item = ScalarUDF> {
    use Output::*;
    let outputs = [
        Json, Text, String, Integer, Float, Boolean, Items, Keys, Length, Exists,
    ];
    outputs.into_iter().map(Output::function)
}

impl Output {
    pub(super) fn function(self) -> ScalarUDF {
        let aliases: &[&str] = match self {
            Self::Json => &["json_get_json"],
            // Lance's own name for it.
            Self::String => &["json_get_string"],
            _ => &[],
        };
        ScalarUDF::from(JsonFunction {
            output: self,
            aliases: aliases.iter().map(ToString::to_string).collect(),
            signature: Signature::user_defined(Volatility::Immutable),
        })
    }

    fn name(self) -> &'static str {
        match self {
            Self::Json => "json_get",
            Self::Text => "json_as_text",
            Self::String => "json_get_str",
            Self::Integer => "json_get_int",
            Self::Float => "json_get_float",
            Self::Boolean => "json_get_bool",
            Self::Items => "json_get_array",
            Self::Keys => "json_object_keys",
            Self::Length => "json_length",
            Self::Exists => "json_contains",
        }
    }

    fn parser(self) -> Arc<ScalarUDF> {
        match self {
            Self::Json => udfs::json_get_json_udf(),
            Self::Text | Self::Integer | Self::Float => udfs::json_as_text_udf(),
            Self::String => udfs::json_get_str_udf(),
            Self::Boolean => udfs::json_get_bool_udf(),
            Self::Items => udfs::json_get_array_udf(),
            Self::Keys => udfs::json_object_keys_udf(),
            Self::Length => udfs::json_length_udf(),
            Self::Exists => udfs::json_contains_udf(),
        }
    }

    fn field(self) -> Result<Field> {
        let data_type = match self {
            Self::Json => return Ok(json::field(self.name())),
            Self::Integer | Self::Length => DataType::Int64,
            Self::Float => DataType::Float64,
            // DataFusion 54 cannot combine lists whose items differ in their metadata.
            Self::Items => DataType::new_list(DataType::Utf8, true),
            _ => (self.parser()).return_type(&[DataType::Utf8, DataType::Utf8])?,
        };
        Ok(Field::new(self.name(), data_type, true))
    }

    /// Runs the crate's function, which looks only at the values of its arguments.
    fn parse(self, args: Vec<ColumnarValue>, call: &ScalarFunctionArgs) -> Result<ArrayRef> {
        let found = self.parser().inner().invoke_with_args(ScalarFunctionArgs {
            args,
            arg_fields: Vec::new(),
            number_rows: call.number_rows,
            return_field: Arc::clone(&call.return_field),
            config_options: Arc::clone(&call.config_options),
        });
        found?.into_array(call.number_rows)
    }
}

/// Takes a document, then the keys and indexes that lead to a value in it.
#[derive(Debug, PartialEq, Eq, Hash)]
struct JsonFunction {
    output: Output,
    aliases: Vec<String>,
    signature: Signature,
}

impl ScalarUDFImpl for JsonFunction {
    fn name(&self) -> &str {
        self.output.name()
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        let types = given.iter().enumerate().map(|(at, given)| {
            let values = match given {
                DataType::Dictionary(_, values) => values,
                other => other,
            };
            match values {
                DataType::Null => Ok(DataType::Utf8),
                _ if values.is_string() => Ok(values.clone()),
                _ if at == 0 => plan_err!("it reads JSON or text, not {given}"),
                _ if values.is_integer() => Ok(DataType::Int64),
                _ => plan_err!("a key of JSON is text or an integer, not {given}"),
            }
        });
        types.collect()
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.output.field()?.data_type().clone())
    }

    fn return_field_from_args(&self, _: ReturnFieldArgs) -> Result<FieldRef> {
        self.output.field().map(Arc::new)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let Some((document, path)) = call.args.split_first() else {
            return internal_err!("{} has no arguments", self.name());
        };
        // The crate fails on a constant document with an empty column of keys.
        if call.number_rows == 0 {
            return Ok(ColumnarValue::Array(new_empty_array(call.return_type())));
        }
        let is_plain = |key: &ColumnarValue| match key {
            ColumnarValue::Scalar(key) => !matches!(key, ScalarValue::Int64(Some(..0))),
            ColumnarValue::Array(_) => false,
        };
        let mut args = call.args.clone();
        if !path.iter().all(is_plain) {
            let mut value = document.clone();
            for key in path {
                let key = from_start(&value, key, &call)?;
                value = ColumnarValue::Array(Output::Json.parse(vec![value, key], &call)?);
            }
            args = vec![value];
        }
        let found = self.output.parse(args, &call)?;
        Ok(ColumnarValue::Array(match self.output {
            Output::Integer => numbers::<Int64Type>(&found),
            Output::Float => numbers::<Float64Type>(&found),
            _ => arrow::compute::cast(&found, call.return_type())?,
        }))
    }
}

/// `key`, with each negative index counted from the end of its array in `value`.
fn from_start(
    value: &ColumnarValue,
    key: &ColumnarValue,
    call: &ScalarFunctionArgs,
) -> Result<ColumnarValue> {
    if key.data_type() != DataType::Int64 {
        return Ok(key.clone());
    }
    let indexes = key.to_array(call.number_rows)?;
    let indexes = indexes.as_primitive::<Int64Type>();
    if indexes.iter().flatten().all(|index| index >= 0) {
        return Ok(key.clone());
    }
    let lengths = Output::Length.parse(vec![value.clone()], call)?;
    let pairs = indexes.iter().zip(lengths.as_primitive::<UInt64Type>());
    let indexes = pairs.map(|(index, length)| match index? {
        index @ 0.. => Some(index),
        index => index.checked_add_unsigned(length?),
    });
    let indexes: Int64Array = indexes.collect();
    Ok(ColumnarValue::Array(Arc::new(indexes)))
}

fn numbers<T: ArrowPrimitiveType<Native: FromStr>>(texts: &ArrayRef) -> ArrayRef {
    let texts = texts.as_string::<i32>().iter();
    let numbers = texts.map(|text| text?.parse::<T::Native>().ok());
    Arc::new(numbers.collect::<PrimitiveArray<T>>())
}
