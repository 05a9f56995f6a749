//! A search whose query is not known when it is planned: a parameter, a subquery, or a column of
//! the table that it is joined to.
//!
//! A table provider has no place for expressions. So the query travels among the filters of its
//! scan, as the arguments of a marker, where DataFusion binds, coerces and optimizes it.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::Search;

type MakeSearch = dyn Fn(&[ScalarValue]) -> Result<Search> + Send + Sync;

/// Makes the search for the values of the marker's arguments.
#[derive(Clone)]
pub(crate) struct DeferredQuery(pub(crate) Arc<MakeSearch>);

impl DeferredQuery {
    /// `template` with these queries. `None` if one is NULL, which finds nothing.
    pub(super) fn bind(&self, template: &Search, values: &[ScalarValue]) -> Result<Option<Search>> {
        if values.iter().any(ScalarValue::is_null) {
            return Ok(None);
        }
        let Search { vector, text, .. } = (self.0)(values)?;
        Ok(Some(Search {
            vector,
            text,
            ..template.clone()
        }))
    }
}

impl fmt::Debug for DeferredQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DeferredQuery")
    }
}

/// The filter that carries `arguments` to a provider.
pub(crate) fn marker(arguments: Vec<Expr>) -> Expr {
    // Volatile, so that it is never folded.
    ScalarUDF::from(Marker(Signature::variadic_any(Volatility::Volatile))).call(arguments)
}

/// The arguments of the marker among `filters`, and the other filters.
pub(super) fn split_marker(filters: &[Expr]) -> (Vec<Expr>, Vec<Expr>) {
    let (mut arguments, mut others) = (Vec::new(), Vec::new());
    for filter in filters {
        match filter {
            Expr::ScalarFunction(call) if call.func.inner().is::<Marker>() => {
                arguments.clone_from(&call.args);
            }
            other => others.push(other.clone()),
        }
    }
    (arguments, others)
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Marker(Signature);

impl ScalarUDFImpl for Marker {
    fn name(&self) -> &str {
        "lance_arguments"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        internal_err!("the arguments of a search were run as a filter")
    }
}
