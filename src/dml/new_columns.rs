//! Finds the columns that a statement WITH SCHEMA EVOLUTION adds to its table.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;

use crate::table::without_cast_extensions;

/// The columns of `rows` that have these `names`, as they would be added to a table.
pub(super) fn new_columns(
    state: &SessionState,
    rows: &LogicalPlan,
    names: &[String],
) -> Result<Vec<FieldRef>> {
    if names.is_empty() {
        return Ok(vec![]);
    }
    // Only the analyzer knows the types of, say, a UNION.
    let (analyzer, options) = (state.analyzer(), state.config_options());
    let analyzed = analyzer.execute_and_check(rows.clone(), options, |_, _| {})?;
    let schema = without_cast_extensions(analyzed.schema().inner(), rows)?;
    let columns = names.iter().map(|name| {
        let field = schema.field_with_name(name)?;
        if field.data_type().is_null() {
            return plan_err!("the new column \"{name}\" is only NULL; give it a type with CAST");
        }
        Ok(Arc::new(field.clone().with_nullable(true)))
    });
    columns.collect()
}

/// Fails if values of type `given` have a struct field that `column` lacks. A cast would drop it.
pub(super) fn check_struct_fields(given: &DataType, column: &Field) -> Result<()> {
    match unknown_field(given, column.data_type()) {
        None => Ok(()),
        Some(field) => plan_err!(
            "column \"{}\" has no field \"{field}\"; a load adds only whole columns, so change its \
             type with ALTER TABLE",
            column.name()
        ),
    }
}

fn unknown_field<'a>(given: &'a DataType, stored: &DataType) -> Option<&'a String> {
    use DataType::{FixedSizeList, LargeList, List, Struct};
    match (given, stored) {
        (Struct(given), Struct(stored)) => {
            given
                .iter()
                .find_map(|field| match stored.find(field.name()) {
                    Some((_, stored)) => unknown_field(field.data_type(), stored.data_type()),
                    None => Some(field.name()),
                })
        }
        (
            List(given) | LargeList(given) | FixedSizeList(given, _),
            List(stored) | LargeList(stored) | FixedSizeList(stored, _),
        ) => unknown_field(given.data_type(), stored.data_type()),
        _ => None,
    }
}
