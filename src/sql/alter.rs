//! `ALTER TABLE`: plans the names, types and expressions of its changes to columns.

use std::ops::ControlFlow;

use arrow::datatypes::FieldRef;
use datafusion::common::{TableReference, internal_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, ColumnDef, ColumnOption, Ident, Visit, Visitor};

use super::parse::ColumnChange;
use super::{expressions, limits, relations};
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
    name: &TableReference,
    table: &Table,
    changes: Vec<ColumnChange>,
) -> Result<()> {
    let mut update = SchemaUpdate::of(table)?;
    for change in changes {
        apply(state, name, &mut update, change).await?;
    }
    alter::commit(state, update).await
}

async fn apply(
    state: &SessionState,
    table: &TableReference,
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
            add(state, table, update, column).await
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
    table: &TableReference,
    update: &mut SchemaUpdate<'_>,
    mut column: ColumnDef,
) -> Result<()> {
    let mut value = None;
    for given in &column.options {
        match &given.option {
            ColumnOption::Null | ColumnOption::NotNull => {}
            ColumnOption::Comment(_) | ColumnOption::Options(_) => {}
            ColumnOption::Default(expr) if has_subquery(expr)? => {
                value = Some(Box::pin(plan_in_query(state, table, expr.clone())).await?);
                update.compute_by_query(table.clone());
            }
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
        .retain(|given| !matches!(given.option, ColumnOption::Default(_)));
    let field = field_of(state, column).await?;
    update.add(&field, value)
}

fn has_subquery(expr: &ast::Expr) -> Result<bool> {
    struct Finder;
    impl Visitor for Finder {
        type Break = ();

        fn pre_visit_query(&mut self, _: &ast::Query) -> ControlFlow<()> {
            ControlFlow::Break(())
        }
    }
    limits::check_tree(expr)?;
    Ok(expr.visit(&mut Finder).is_break())
}

/// `expr` as in `SELECT expr FROM table`.
async fn plan_in_query(
    state: &SessionState,
    table: &TableReference,
    expr: ast::Expr,
) -> Result<Expr> {
    let name = table.to_vec().into_iter();
    let name = Vec::from_iter(name.map(|part| Ident::with_quote('"', part)));
    let query = ast::Statement::Query(expressions::query_of(vec![expr], name.into())?);
    let (mut state, mut query) = (state.clone(), Statement::Statement(Box::new(query)));
    relations::open(&mut state, &mut query).await?;
    match &state.statement_to_plan(query).await? {
        LogicalPlan::Projection(select)
            if matches!(*select.input, LogicalPlan::TableScan(_))
                && let [value] = &select.expr[..] =>
        {
            Ok(value.clone().unalias())
        }
        _ => plan_err!("an aggregate, a window function or unnest cannot be used here"),
    }
}

async fn field_of(state: &SessionState, column: ColumnDef) -> Result<FieldRef> {
    let schema = expressions::schema(state, vec![column]).await?;
    let field = schema.fields().first().cloned();
    field.ok_or_else(|| internal_datafusion_err!("a column has no field"))
}
