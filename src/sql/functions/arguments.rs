//! The constant arguments of a table function, given by position or by name.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Float64Type, UInt64Type};
use datafusion::common::{ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast;

pub(super) struct Arguments {
    function: &'static str,
    values: HashMap<&'static str, ScalarValue>,
}

impl Arguments {
    /// Matches `given` to `parameters`, of which the first `positional` need no name. A column in
    /// `given` is the name of the value after it.
    pub(super) fn bind(
        function: &'static str,
        parameters: &[&'static str],
        positional: usize,
        given: &[Expr],
    ) -> Result<Self> {
        let mut values: HashMap<&'static str, ScalarValue> = HashMap::new();
        let mut given = given.iter();
        while let Some(argument) = given.next() {
            let at = values.len();
            let (parameter, value) = match argument {
                Expr::Column(named) => match parameters.iter().find(|name| **name == named.name) {
                    Some(parameter) => (*parameter, given.next()),
                    None => {
                        return plan_err!(
                            "{function} has no argument {}; it has {}",
                            named.name,
                            parameters.join(", ")
                        );
                    }
                },
                value => match parameters.get(at).filter(|_| at < positional) {
                    Some(parameter) => (*parameter, Some(value)),
                    None => {
                        return plan_err!(
                            "{function} takes {positional} unnamed arguments at most; write others as name => value"
                        );
                    }
                },
            };
            let Some(Expr::Literal(value, _)) = value else {
                return plan_err!("argument {parameter} of {function} must be a constant");
            };
            if values.insert(parameter, value.clone()).is_some() {
                return plan_err!("argument {parameter} of {function} is given twice");
            }
        }
        Ok(Self { function, values })
    }

    fn must_be(&self, name: &str, what: &str) -> DataFusionError {
        plan_datafusion_err!("argument {name} of {} must be {what}", self.function)
    }

    fn get<T>(
        &self,
        name: &str,
        what: &str,
        read: impl Fn(&ScalarValue) -> Option<T>,
    ) -> Result<Option<T>> {
        let read = |value| read(value).ok_or_else(|| self.must_be(name, what));
        self.values.get(name).map(read).transpose()
    }

    fn required<T>(&self, name: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| plan_datafusion_err!("{} needs the argument {name}", self.function))
    }

    pub(super) fn value(&self, name: &str) -> Option<&ScalarValue> {
        self.values.get(name)
    }

    pub(super) fn text(&self, name: &str) -> Result<Option<String>> {
        self.get(name, "a string", |value| {
            value.try_as_str().flatten().map(str::to_owned)
        })
    }

    pub(super) fn required_text(&self, name: &str) -> Result<String> {
        self.required(name, self.text(name)?)
    }

    pub(super) fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.get(name, "true or false", |value| match value {
            ScalarValue::Boolean(flag) => *flag,
            _ => None,
        })
    }

    pub(super) fn count(&self, name: &str) -> Result<Option<usize>> {
        self.get(
            name,
            "a whole number that is not negative",
            |value| match value.cast_to(&DataType::UInt64) {
                Ok(ScalarValue::UInt64(count)) if value.data_type().is_integer() => {
                    usize::try_from(count?).ok()
                }
                _ => None,
            },
        )
    }

    pub(super) fn number(&self, name: &str) -> Result<Option<f32>> {
        self.get(name, "a finite number", |value| {
            match value.cast_to(&DataType::Float32) {
                Ok(ScalarValue::Float32(number)) if value.data_type().is_numeric() => {
                    number.filter(|number| number.is_finite())
                }
                _ => None,
            }
        })
    }

    pub(super) fn numbers(&self, name: &str) -> Result<Option<Vec<f64>>> {
        self.get(name, "a list of numbers, none of them NULL", numbers)
    }

    /// A list of numbers or a list of such lists, or a string that spells either.
    pub(super) fn required_vectors(&self, name: &str) -> Result<Vec<Vec<f64>>> {
        let what = "a list of numbers, none of them NULL, or a list of such lists";
        let vectors = self.get(name, what, |value| {
            if let Some(vector) = numbers(value) {
                return Some(vec![vector]);
            }
            if let Some(text) = value.try_as_str() {
                let lists = unbracketed(text?)?.split_inclusive(']');
                let lists = lists.filter(|list| !list.trim().is_empty()).enumerate();
                let vectors = lists.map(|(at, list)| match at {
                    0 => spelled_numbers(list),
                    _ => spelled_numbers(list.trim_start().strip_prefix(',')?),
                });
                return vectors
                    .collect::<Option<Vec<_>>>()
                    .filter(|all| !all.is_empty());
            }
            let lists = list_items(value)?;
            (0..lists.len())
                .map(|at| numbers(&ScalarValue::try_from_array(&lists, at).ok()?))
                .collect()
        })?;
        self.required(name, vectors)
    }

    /// A string, or a list of at least one, as the first and the others.
    pub(super) fn required_names(&self, name: &str) -> Result<(String, Vec<String>)> {
        let names = self.get(name, "a string or a list of strings", |value| {
            let mut names = match value.try_as_str() {
                Some(text) => vec![text?.to_owned()].into_iter(),
                None => strings(value)?.into_iter(),
            };
            Some((names.next()?, names.collect()))
        })?;
        self.required(name, names)
    }

    pub(super) fn ids(&self, name: &str) -> Result<Option<Vec<u64>>> {
        self.get(
            name,
            "a list of whole numbers that are not negative",
            |value| {
                let ids = items(value, &DataType::UInt64, DataType::is_integer)?;
                Some(ids.as_primitive_opt::<UInt64Type>()?.values().to_vec())
            },
        )
    }

    pub(super) fn texts(&self, name: &str) -> Result<Option<Vec<String>>> {
        self.get(name, "a list of strings", strings)
    }
}

fn strings(list: &ScalarValue) -> Option<Vec<String>> {
    let texts = items(list, &DataType::Utf8, DataType::is_string)?;
    let texts = texts.as_string_opt::<i32>()?.iter().flatten();
    Some(texts.map(str::to_owned).collect())
}

/// The numbers of a list, or of a string that spells one.
fn numbers(list: &ScalarValue) -> Option<Vec<f64>> {
    if let Some(text) = list.try_as_str() {
        return spelled_numbers(text?);
    }
    let numbers = items(list, &DataType::Float64, DataType::is_numeric)?;
    Some(numbers.as_primitive_opt::<Float64Type>()?.values().to_vec())
}

fn spelled_numbers(list: &str) -> Option<Vec<f64>> {
    let items = unbracketed(list)?.split(',');
    items.map(|item| item.trim().parse().ok()).collect()
}

fn unbracketed(list: &str) -> Option<&str> {
    list.trim().strip_prefix('[')?.strip_suffix(']')
}

/// The value of a list such as `[0.5, -1]`. DataFusion would plan, coerce and fold each number of a
/// query vector as an expression. `None` for anything else, and for a list of whole numbers.
pub(super) fn float_list(list: &ast::Expr) -> Option<ScalarValue> {
    let ast::Expr::Array(list) = list else {
        return None;
    };
    let (mut numbers, mut has_point) = (Vec::with_capacity(list.elem.len()), false);
    for item in &list.elem {
        let (sign, item) = match item {
            ast::Expr::UnaryOp { op, expr } if *op == ast::UnaryOperator::Minus => (-1.0, &**expr),
            other => (1.0, other),
        };
        let ast::Expr::Value(ast::ValueWithSpan {
            value: ast::Value::Number(digits, false),
            ..
        }) = item
        else {
            return None;
        };
        has_point |= digits.contains('.');
        numbers.push(Some(sign * digits.parse::<f64>().ok()?));
    }
    let list = ListArray::from_iter_primitive::<Float64Type, _, _>([Some(numbers)]);
    has_point.then(|| ScalarValue::List(Arc::new(list)))
}

/// The items of a list as `to`, if they are of the `accepted` kind and none is NULL.
fn items(list: &ScalarValue, to: &DataType, accepted: fn(&DataType) -> bool) -> Option<ArrayRef> {
    let items = list_items(list)?;
    let is_accepted = items.is_empty() || accepted(items.data_type());
    let items = cast_with_options(&items, to, &CastOptions::default()).ok()?;
    (is_accepted && items.null_count() == 0).then_some(items)
}

fn list_items(list: &ScalarValue) -> Option<ArrayRef> {
    match list {
        _ if list.is_null() => None,
        ScalarValue::List(list) => Some(list.value(0)),
        ScalarValue::LargeList(list) => Some(list.value(0)),
        ScalarValue::FixedSizeList(list) => Some(list.value(0)),
        _ => None,
    }
}
