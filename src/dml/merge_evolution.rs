//! What WITH SCHEMA EVOLUTION changes in a MERGE.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef};
use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::new_columns::{check_struct_fields, new_columns};
use super::rewrite::column_of;

/// What a `*` sets: every column of the source, whether or not the `table` has it.
pub(super) fn source_values(
    source: &LogicalPlan,
    table: &[FieldRef],
) -> Result<Vec<(String, Expr)>> {
    let values = source.schema().fields().iter().map(|given| {
        let name = given.name();
        if let Some(stored) = table.iter().find(|stored| stored.name() == name) {
            check_struct_fields(given.data_type(), stored)?;
        }
        Ok((name.clone(), column_of(source, name)?))
    });
    values.collect()
}

/// The columns that a MERGE sets and its table lacks, in the order of their first mention.
pub(super) struct AddedColumns(Vec<(String, Expr)>);

impl AddedColumns {
    pub(super) fn among<'a>(
        values: impl Iterator<Item = &'a (String, Expr)>,
        table: &[FieldRef],
    ) -> Self {
        let mut added: Vec<(String, Expr)> = vec![];
        for value @ (name, _) in values {
            if table.iter().all(|stored| stored.name() != name)
                && added.iter().all(|(known, _)| known != name)
            {
                added.push(value.clone());
            }
        }
        Self(added)
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.0.iter().map(|(name, _)| name.clone()).collect()
    }

    /// Their types are those that `query` computes from the values of all the clauses. That loses
    /// the metadata which marks JSON and blobs, so a column of the `source` passes its own on.
    pub(super) fn fields(
        &self,
        state: &SessionState,
        query: &LogicalPlan,
        source: &LogicalPlan,
    ) -> Result<Vec<FieldRef>> {
        let fields = new_columns(state, query, &self.names())?.into_iter();
        let fields = fields.zip(&self.0).map(|(field, (_, value))| {
            let given = value.try_as_col().and_then(|column| {
                let (_, given) = source.schema().qualified_field_from_column(column).ok()?;
                Some(given).filter(|given| given.data_type() == field.data_type())
            });
            let metadata = given.map(|given| given.metadata().clone());
            Arc::new(Field::clone(&field).with_metadata(metadata.unwrap_or_default()))
        });
        Ok(fields.collect())
    }
}
