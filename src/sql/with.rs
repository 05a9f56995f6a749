//! `WITH` before INSERT, UPDATE, DELETE and MERGE, which DataFusion parses and does not plan.
//!
//! Each named query is planned alone, and the statement reads those plans as tables.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::{internal_err, plan_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, Expr, FromTable, Ident, ObjectName, Query, SetExpr, TableFactor, VisitMut, VisitorMut,
    With,
};

use super::expressions;

/// Leaves `statement` without its WITH clause, and lets `state` find the tables that this named.
pub(super) async fn resolve(state: &mut SessionState, mut statement: &mut Statement) -> Result<()> {
    while let Statement::Explain(explain) = statement {
        statement = &mut explain.statement;
    }
    let Statement::Statement(statement) = statement else {
        return Ok(());
    };
    let ast::Statement::Query(query) = &mut **statement else {
        return Ok(());
    };
    let (
        Some(with),
        SetExpr::Insert(change)
        | SetExpr::Update(change)
        | SetExpr::Delete(change)
        | SetExpr::Merge(change),
    ) = (&query.with, &*query.body)
    else {
        return Ok(());
    };
    let mut tables = NamedQueries(HashMap::new());
    for cte in &with.cte_tables {
        let plan = plan_named(state, with, &cte.alias.name).await?;
        let name = expressions::name(state, cte.alias.name.clone());
        tables.0.insert(name, plan);
    }
    let mut change = change.clone();
    // The table that is changed is always a stored one.
    let target = target_of(&mut change).cloned();
    if let ControlFlow::Break(error) = change.visit(&mut Marker(state, &tables)) {
        return Err(error);
    }
    if let (Some(marked), Some(target)) = (target_of(&mut change), target) {
        *marked = target;
    }
    **statement = change;
    state.register_relation_planner(Arc::new(tables))
}

/// The table that `with` calls `name`.
async fn plan_named(state: &SessionState, with: &With, name: &Ident) -> Result<LogicalPlan> {
    let mut query = expressions::query_of(vec![], ObjectName::from(vec![name.clone()]))?;
    query.with = Some(with.clone());
    let query = Statement::Statement(Box::new(ast::Statement::Query(query)));
    match Box::pin(state.statement_to_plan(query)).await? {
        LogicalPlan::Projection(select) => Ok(Arc::unwrap_or_clone(select.input)),
        other => internal_err!("a query of WITH was planned as {}", other.display()),
    }
}

fn target_of(change: &mut ast::Statement) -> Option<&mut TableFactor> {
    match change {
        ast::Statement::Update(update) => Some(&mut update.table.relation),
        ast::Statement::Merge(merge) => Some(&mut merge.table),
        ast::Statement::Delete(delete) => {
            let (FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from)) =
                &mut delete.from;
            from.first_mut().map(|table| &mut table.relation)
        }
        _ => None,
    }
}

/// Gives each mention of a named query its name as a hint. `clauses` has refused the user's hints.
struct Marker<'a>(&'a SessionState, &'a NamedQueries);

impl Marker<'_> {
    fn known(&self, name: &Ident) -> Option<String> {
        Some(expressions::name(self.0, name.clone())).filter(|name| self.1.0.contains_key(name))
    }
}

impl VisitorMut for Marker<'_> {
    type Break = DataFusionError;

    /// DataFusion refuses this in a query too.
    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        let mut ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        match ctes.find_map(|cte| self.known(&cte.alias.name)) {
            Some(name) => ControlFlow::Break(plan_datafusion_err!(
                "WITH query name {name:?} specified more than once"
            )),
            None => ControlFlow::Continue(()),
        }
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Self::Break> {
        if let TableFactor::Table {
            name,
            args: None,
            with_hints,
            ..
        } = table
            && let [part] = &name.0[..]
            && let Some(name) = part.as_ident().and_then(|name| self.known(name))
        {
            *with_hints = vec![Expr::Identifier(Ident::new(name))];
        }
        ControlFlow::Continue(())
    }
}

#[derive(Debug)]
struct NamedQueries(HashMap<String, LogicalPlan>);

impl RelationPlanner for NamedQueries {
    fn plan_relation(
        &self,
        relation: TableFactor,
        _: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        if let TableFactor::Table {
            alias,
            with_hints,
            // The planner of samples asks again without it.
            sample: None,
            ..
        } = &relation
            && let [Expr::Identifier(name)] = &with_hints[..]
            && let Some(plan) = self.0.get(&name.value)
        {
            let planned = PlannedRelation::new(plan.clone(), alias.clone());
            return Ok(RelationPlanning::Planned(Box::new(planned)));
        }
        Ok(RelationPlanning::Original(Box::new(relation)))
    }
}
