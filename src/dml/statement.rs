//! Plans DELETE, UPDATE and MERGE from their syntax tree. DataFusion's plan of them loses aliases
//! and the qualifiers of assigned columns.

use std::sync::Arc;

use datafusion::common::{Result, not_impl_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::parser::Statement as DataFusionStatement;
use datafusion::sql::planner::IdentNormalizer;
use datafusion::sql::sqlparser::ast::{
    Assignment, AssignmentTarget, Delete, FromTable, Ident, ObjectName, Statement, TableFactor,
    Update,
};

use super::load::{has_nested_values, plan_load};
use super::merge::{plan_merge, select};
use super::rewrite::{Assignments, lance_provider, rewrite_changes};
use super::update_from::plan_update_from;

/// A statement that does not change a Lance table is planned as DataFusion plans it.
pub(crate) async fn plan_statement(
    state: &SessionState,
    statement: Statement,
) -> Result<LogicalPlan> {
    let mut update = match statement {
        Statement::Merge(merge) => return Box::pin(plan_merge(state, merge, "MERGE")).await,
        Statement::Delete(delete) => return Box::pin(plan_delete(state, delete)).await,
        Statement::Update(update) if update.from.is_some() => {
            return Box::pin(plan_update_from(state, update)).await;
        }
        Statement::Update(update) => update,
        Statement::Insert(insert)
            if !insert.optimizer_hints.is_empty() || has_nested_values(&insert) =>
        {
            return Box::pin(plan_load(state, insert)).await;
        }
        other => return plan_with_datafusion(state, other).await,
    };
    let names = assigned_columns(state, &update.table.relation, &update.assignments);
    // DataFusion looks the columns up without folding their case.
    for (assignment, name) in update.assignments.iter_mut().zip(names.iter().flatten()) {
        let name = ObjectName::from(vec![Ident::with_quote('"', name)]);
        assignment.target = AssignmentTarget::ColumnName(name);
    }
    let plan = plan_with_datafusion(state, Statement::Update(update)).await;
    if !matches!(&plan, Ok(LogicalPlan::Dml(change)) if lance_provider(&change.target).is_none()) {
        names?;
    }
    Ok(rewrite_changes(plan?, Assignments::Checked)?.data)
}

/// `delete_to_plan` of DataFusion 54 drops the table's alias. If there is one, the condition is
/// planned as part of a query instead.
async fn plan_delete(state: &SessionState, delete: Delete) -> Result<LogicalPlan> {
    let (FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from)) = &delete.from;
    if let Some(table @ TableFactor::Table { alias: Some(_), .. }) =
        from.first().map(|table| &table.relation)
        && let Some(condition) = &delete.selection
    {
        let unconditional = Statement::Delete(Delete {
            selection: None,
            ..delete.clone()
        });
        if let LogicalPlan::Dml(mut change) = plan_with_datafusion(state, unconditional).await?
            && lance_provider(&change.target).is_some()
        {
            let (mut planned, rows) = select(state, vec![condition.clone()], table, None).await?;
            let rows = LogicalPlanBuilder::from(rows).filter(planned.remove(0))?;
            change.input = Arc::new(match &*change.input {
                LogicalPlan::Limit(limit) => rows
                    .limit_by_expr(None, limit.fetch.as_deref().cloned())?
                    .build()?,
                _ => rows.build()?,
            });
            return Ok(LogicalPlan::Dml(change));
        }
    }
    plan_with_datafusion(state, Statement::Delete(delete)).await
}

pub(super) async fn plan_with_datafusion(
    state: &SessionState,
    statement: Statement,
) -> Result<LogicalPlan> {
    let statement = DataFusionStatement::Statement(Box::new(statement));
    Box::pin(state.statement_to_plan(statement)).await
}

/// For an UPDATE that DataFusion plans alone. It takes `SET s.x` for `SET x`, and of two values for
/// one column it keeps the last.
pub(crate) fn check_assignments(state: &SessionState, update: &Update) -> Result<()> {
    assigned_columns(state, &update.table.relation, &update.assignments).map(drop)
}

/// The column of `table` that each assignment sets.
pub(super) fn assigned_columns(
    state: &SessionState,
    table: &TableFactor,
    assignments: &[Assignment],
) -> Result<Vec<String>> {
    let names = assignments
        .iter()
        .map(|assignment| match &assignment.target {
            AssignmentTarget::ColumnName(name) => Ok(name),
            AssignmentTarget::Tuple(_) => {
                not_impl_err!("set one column at a time, not a list of them")
            }
        });
    column_names(state, table, names.collect::<Result<_>>()?)
}

/// Resolves `names`, each a column of `table` that may be qualified by it.
pub(super) fn column_names(
    state: &SessionState,
    table: &TableFactor,
    names: Vec<&ObjectName>,
) -> Result<Vec<String>> {
    let folds_case = state.config_options().sql_parser.enable_ident_normalization;
    let folded = |ident: &Ident| IdentNormalizer::new(folds_case).normalize(ident.clone());
    let parts = |name: &ObjectName| {
        Vec::from_iter(name.0.iter().filter_map(|part| part.as_ident().map(folded)))
    };
    let qualifier = match table {
        TableFactor::Table {
            alias: Some(alias), ..
        } => vec![folded(&alias.name)],
        TableFactor::Table { name, .. } => parts(name),
        _ => vec![],
    };
    let mut columns = vec![];
    for name in names {
        let mut path = parts(name);
        let Some(column) = path.pop().filter(|_| qualifier.ends_with(&path)) else {
            return not_impl_err!(
                "cannot set {name}: a field of a struct is changed by setting the whole column"
            );
        };
        if columns.contains(&column) {
            return plan_err!("column \"{column}\" is set twice");
        }
        columns.push(column);
    }
    Ok(columns)
}
