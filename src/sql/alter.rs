//! `ALTER TABLE`: plans the names, types and expressions of its changes to columns.

use arrow::datatypes::FieldRef;
use datafusion::common::{internal_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{ColumnDef, ColumnOption, Ident};

use super::expressions;
use super::parse::ColumnChange;
use crate::maintenance::alter::{self, SchemaUpdate};
use crate::table::Table;

/// Whether the change stores values that the statement gives.
pub(super) fn writes_values(change: &ColumnChange) -> bool {
    match change {
        ColumnChange::Add { column, .. } => column
            .options
            .iter()
            .any(|given| matches!(given.option, ColumnOption::Default(_))),
        ColumnChange::Retype { .. } => true,
        _ => false,
    }
}

/// `table` must have been opened at its latest version.
pub(super) async fn run(
    state: &SessionState,
    table: &Table,
    changes: Vec<ColumnChange>,
) -> Result<()> {
    let mut update = SchemaUpdate::of(table)?;
    for change in changes {
        apply(state, &mut update, change).await?;
    }
    alter::commit(state, update).await
}

async fn apply(
    state: &SessionState,
    update: &mut SchemaUpdate<'_>,
    change: ColumnChange,
) -> Result<()> {
    let name = |column: &Ident| expressions::name(state, column.clone());
    let existing =
        |update: &SchemaUpdate<'_>, column: &Ident| match update.has_column(&name(column)) {
            true => Ok(name(column)),
            false => plan_err!("the table has no column '{}'", column.value),
        };
    match change {
        ColumnChange::Add {
            column,
            if_not_exists,
        } => {
            if if_not_exists && update.has_column(&name(&column.name)) {
                return Ok(());
            }
            add(state, update, column).await
        }
        ColumnChange::Drop { column, if_exists } => {
            if if_exists && !update.has_column(&name(&column)) {
                return Ok(());
            }
            update.drop_column(&existing(update, &column)?)
        }
        ColumnChange::Rename { column, to } => {
            update.rename(&existing(update, &column)?, name(&to))
        }
        ColumnChange::SetNullable { column, nullable } => {
            update.set_nullable(&existing(update, &column)?, nullable)
        }
        ColumnChange::Retype { column, to, using } => {
            existing(update, &column)?;
            let column = ColumnDef {
                name: column,
                data_type: to,
                options: Vec::new(),
            };
            let field = field_of(state, column).await?;
            let using = using.map(|using| expressions::plan(state, *using, update.before()));
            update.retype(&field, using.transpose()?).await
        }
    }
}

async fn add(
    state: &SessionState,
    update: &mut SchemaUpdate<'_>,
    mut column: ColumnDef,
) -> Result<()> {
    let mut value = None;
    for given in &column.options {
        match &given.option {
            ColumnOption::Null | ColumnOption::NotNull => {}
            ColumnOption::Default(expr) => {
                value = Some(expressions::plan(state, expr.clone(), update.before())?)
            }
            other => {
                return plan_err!("column {}: ADD COLUMN does not take {other}", column.name);
            }
        }
    }
    column
        .options
        .retain(|given| given.option == ColumnOption::NotNull);
    let field = field_of(state, column).await?;
    update.add(&field, value)
}

async fn field_of(state: &SessionState, column: ColumnDef) -> Result<FieldRef> {
    let schema = expressions::schema(state, vec![column]).await?;
    let field = schema.fields().first().cloned();
    field.ok_or_else(|| internal_datafusion_err!("a column has no field"))
}
