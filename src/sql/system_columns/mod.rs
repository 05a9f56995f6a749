//! Lets a statement name `_rowid` and the other system columns, while `*` leaves them out.
//!
//! DataFusion 54 has no hidden columns. So `scopes` finds the tables whose system columns each
//! `SELECT` names, `wildcards` takes those out of its `*`, and the planner here adds them to the
//! scans. A table is known by the span of its name, since another use of it may need none.

mod scopes;
mod wildcards;

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{TableReference, not_impl_err, plan_err};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::parser::{CopyToSource, CopyToStatement, Statement};
use datafusion::sql::sqlparser::ast::{
    Ident, ObjectNamePart, TableFactor, Visit, VisitMut, visit_relations,
};
use datafusion::sql::sqlparser::tokenizer::Span;

use super::expressions;
use crate::scan::ScanSource;
use crate::search::SearchTable;
use crate::table::SystemColumn;
use crate::{LanceTableProvider, catalog};

/// Gives `state` what it needs to plan the system columns that `statement` names.
pub(super) async fn expose(state: &mut SessionState, statement: &mut Statement) -> Result<()> {
    match statement {
        Statement::Statement(statement) => expose_in(state, statement).await,
        Statement::CopyTo(CopyToStatement {
            source: CopyToSource::Query(query),
            ..
        }) => expose_in(state, query).await,
        _ => Ok(()),
    }
}

async fn expose_in(state: &mut SessionState, tree: &mut (impl Visit + VisitMut)) -> Result<()> {
    if !scopes::names_any(state, tree) {
        return Ok(());
    }
    let mut names = Vec::new();
    let _ = visit_relations(&*tree, |name| {
        names.extend(expressions::table_name(state, name.clone()));
        ControlFlow::<()>::Continue(())
    });
    let mut tables = HashMap::<TableReference, LanceTableProvider>::new();
    for name in names {
        // The planner reports a table that cannot be opened.
        if let Ok(table) = catalog::table(state, &name).await {
            tables.insert(name, table);
        }
    }
    let wanted = scopes::resolve(state, &tables, tree)?;
    state.register_relation_planner(Arc::new(AddColumns(wanted)))
}

/// The last part of the name of a table or function.
fn name_of(relation: &mut TableFactor) -> Option<&mut Ident> {
    let (TableFactor::Table { name, .. } | TableFactor::Function { name, .. }) = relation else {
        return None;
    };
    match name.0.last_mut()? {
        ObjectNamePart::Identifier(ident) => Some(ident),
        ObjectNamePart::Function(_) => None,
    }
}

/// The columns to add, by the span of a table's name.
#[derive(Debug)]
struct AddColumns(HashMap<Span, Vec<SystemColumn>>);

impl RelationPlanner for AddColumns {
    fn plan_relation(
        &self,
        mut relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        // The planner of samples asks again without the sample.
        let is_sampled = matches!(&relation, TableFactor::Table { sample, .. } if sample.is_some());
        let name = name_of(&mut relation).filter(|_| !is_sampled);
        let Some((columns, name)) = name.and_then(|name| Some((self.0.get(&name.span)?, name)))
        else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        // Now only the other planners take it.
        name.span = Span::empty();
        let plan = with_columns(&context.plan(relation)?, columns)?;
        let planned = PlannedRelation::new(plan, None);
        Ok(RelationPlanning::Planned(Box::new(planned)))
    }
}

fn with_columns(plan: &LogicalPlan, columns: &[SystemColumn]) -> Result<LogicalPlan> {
    let unsupported = || not_impl_err!("system columns cannot be read from this form of table");
    let scan = match plan {
        LogicalPlan::TableScan(scan) => scan,
        LogicalPlan::SubqueryAlias(named) => {
            let input = LogicalPlanBuilder::from(with_columns(&named.input, columns)?);
            return input.alias(named.alias.clone())?.build();
        }
        _ => return unsupported(),
    };
    let names: Vec<_> = columns.iter().map(|column| column.name()).collect();
    let provider = source_as_provider(&scan.source)?;
    let provider: Arc<dyn TableProvider> =
        if let Some(table) = provider.downcast_ref::<LanceTableProvider>() {
            check_versions(table.source(), columns)?;
            Arc::new(table.clone().with_system_columns(&names)?)
        } else if let Some(search) = provider.downcast_ref::<SearchTable>() {
            check_versions(&search.table, columns)?;
            let table = search.table.clone().with_system_columns(&names)?;
            let mut wider = SearchTable::try_new(table, search.search.clone())?;
            wider.deferred.clone_from(&search.deferred);
            Arc::new(wider)
        } else {
            return unsupported();
        };
    let (name, source) = (scan.table_name.clone(), provider_as_source(provider));
    // The filters of a search hold its query, if that is not a constant.
    LogicalPlanBuilder::scan_with_filters(name, source, None, scan.filters.clone())?.build()
}

/// Without stable row ids Lance records no versions, and gives 1 for every row.
fn check_versions(source: &ScanSource, columns: &[SystemColumn]) -> Result<()> {
    use SystemColumn::{CreatedAtVersion, UpdatedAtVersion};
    let version = (columns.iter()).find(|it| matches!(it, CreatedAtVersion | UpdatedAtVersion));
    match version {
        Some(column) if !source.table().opened().manifest.uses_stable_row_ids() => plan_err!(
            "{} needs a table that was created WITH (enable_stable_row_ids = true)",
            column.name()
        ),
        _ => Ok(()),
    }
}
