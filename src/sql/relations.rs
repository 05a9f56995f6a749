//! Opens the old versions that a statement reads, and the tables that it searches. That happens
//! before planning, because DataFusion's planner is synchronous.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::{TableReference, plan_datafusion_err, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{LogicalPlanBuilder, TableSource};
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{
    self, FromTable, Query, TableAlias, TableFactor, TableVersion, Visit, VisitMut, VisitorMut,
};

use super::functions::{self, ChangesCall, SearchedTables};
use super::parse::restore_version_clause;
use super::{clauses, expressions, limits, parameters, schemas, secrets, system_columns, versions};
use crate::error::without_credentials;
use crate::{LanceTableProvider, catalog};

/// Checks the size and the clauses of `statement`, and gives `state` what it needs to plan it.
pub(super) async fn open(state: &mut SessionState, mut statement: &mut Statement) -> Result<()> {
    while let Statement::Explain(explain) = statement {
        clauses::check_explain(explain)?;
        statement = &mut explain.statement;
    }
    Box::pin(schemas::discover(state, statement)).await?;
    Box::pin(super::branches::open(state, statement)).await?;
    let references = match statement {
        Statement::Statement(statement) => {
            if let ast::Statement::Insert(insert) = &mut **statement
                && let Some(source) = &mut insert.source
            {
                parameters::repeat_rows(state, source)?;
            }
            References::of(state, statement)?
        }
        Statement::CopyTo(copy) => {
            clauses::check_copy(state, copy)?;
            match &mut copy.source {
                CopyToSource::Query(query) => References::of(state, query)?,
                CopyToSource::Relation(_) => return Ok(()),
            }
        }
        Statement::CreateExternalTable(table) => {
            crate::table::check_column_count(table.columns.len())?;
            limits::check_tree(&table.columns)?;
            limits::check_tree(&table.constraints)?;
            limits::check_tree(&table.order_exprs)?;
            clauses::check_external_table(table)?;
            clauses::check(state, &mut table.columns)?;
            return clauses::check(state, &mut table.order_exprs);
        }
        Statement::Explain(_) | Statement::Reset(_) => return Ok(()),
    };
    let References {
        versions,
        searched,
        changes,
        shows_tables,
        ctes,
        ..
    } = references;

    if shows_tables {
        catalog::refresh(state).await?;
    }
    #[cfg(feature = "files")]
    Box::pin(crate::files::open_calls(state, statement)).await?;
    let mut old = Vec::new();
    for (name, version) in versions {
        if name.schema().is_none() && ctes.contains(name.table()) {
            return plan_err!("'{name}' is defined by WITH, so it has no {version}");
        }
        let table = catalog::table(state, &name).await?;
        let table = versions::checkout(state, table, &version).await?;
        old.push((name, version, table));
    }
    Box::pin(ChangesCall::open(state, changes)).await?;
    let mut tables = SearchedTables::default();
    for name in searched {
        let table = catalog::table_from_text(state, &name).await?;
        tables.0.insert(name, table);
    }
    state.config_mut().set_extension(Arc::new(tables));
    state.register_relation_planner(Arc::new(OldVersions(old)))?;
    Box::pin(system_columns::expose(state, statement)).await
}

/// The versions and tables to open for a statement.
struct References<'a> {
    state: &'a SessionState,
    versions: Vec<(TableReference, TableVersion)>,
    searched: HashSet<String>,
    changes: Vec<ChangesCall>,
    ctes: HashSet<String>,
    shows_tables: bool,
}

impl<'a> References<'a> {
    fn of(state: &'a SessionState, tree: &mut (impl Visit + VisitMut)) -> Result<Self> {
        limits::check_tree(tree)?;
        parameters::bind(state, tree)?;
        let mut references = Self {
            state,
            versions: Vec::new(),
            searched: HashSet::new(),
            changes: Vec::new(),
            ctes: HashSet::new(),
            shows_tables: false,
        };
        if let ControlFlow::Break(error) = VisitMut::visit(tree, &mut references) {
            return Err(error);
        }
        // Only now, because a version clause looked like a list of arguments until that visit.
        clauses::check(state, tree)?;
        Ok(references)
    }

    fn collect(&mut self, relation: &mut TableFactor) -> Result<()> {
        restore_version_clause(relation);
        secrets::alias_path(relation);
        self.changes.extend(ChangesCall::of(self.state, relation));
        let normalize = |ident| expressions::name(self.state, ident);
        self.searched
            .extend(functions::searched_table(relation, &normalize));
        if let TableFactor::Table {
            name,
            version,
            args,
            ..
        } = relation
        {
            let name = expressions::table_name(self.state, name.clone())?;
            self.shows_tables |= name.schema() == Some("information_schema");
            match (version, args) {
                (Some(version), None) => self.versions.push((name, version.clone())),
                (Some(version), Some(_)) => return plan_err!("a function has no {version}"),
                (None, _) => {}
            }
        }
        Ok(())
    }
}

impl VisitorMut for References<'_> {
    type Break = DataFusionError;

    fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<Self::Break> {
        self.collect(relation)
            .map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        self.ctes
            .extend(ctes.map(|cte| expressions::name(self.state, cte.alias.name.clone())));
        ControlFlow::Continue(())
    }

    fn post_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<Self::Break> {
        self.shows_tables |= matches!(
            statement,
            ast::Statement::ShowTables { .. }
                | ast::Statement::ShowColumns { .. }
                | ast::Statement::ShowCreate { .. }
        );
        // DataFusion takes only the name of the table that a statement changes.
        let changed = match &*statement {
            ast::Statement::Delete(delete) => {
                let (FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from)) =
                    &delete.from;
                from.first().map(|from| &from.relation)
            }
            ast::Statement::Update(update) => Some(&update.table.relation),
            ast::Statement::Merge(merge) => Some(&merge.table),
            _ => None,
        };
        match changed {
            Some(TableFactor::Table {
                version: Some(version),
                ..
            }) => ControlFlow::Break(plan_datafusion_err!(
                "a table with {version} cannot be changed; RESTORE makes an old version the latest"
            )),
            _ => ControlFlow::Continue(()),
        }
    }
}

/// Plans the tables with a version clause of one statement.
#[derive(Debug)]
struct OldVersions(Vec<(TableReference, TableVersion, LanceTableProvider)>);

impl RelationPlanner for OldVersions {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        if let TableFactor::Table {
            name,
            alias,
            version: Some(version),
            // The planner of samples asks again without it.
            sample: None,
            ..
        } = &relation
        {
            let name = context.object_name_to_table_reference(name.clone())?;
            if let Some((.., table)) = self.0.iter().find(|old| old.0 == name && old.1 == *version)
            {
                let source = provider_as_source(Arc::new(table.clone()));
                let manifest = table.table().opened().manifest();
                let branch = manifest.branch.as_deref().unwrap_or("main");
                let shown = without_credentials(&name.to_string());
                let unique = format!("{shown}@{branch}:{}", manifest.version);
                return plan_scan(source, unique, name, alias.clone());
            }
        }
        Ok(RelationPlanning::Original(Box::new(relation)))
    }
}

/// A scan of `source`, which the query knows as `alias` or else as `name`.
///
/// `TableScan::eq` of DataFusion 54 compares names and not sources, so subqueries can be merged wrongly.
/// So the scan itself gets a `unique` name, which no source with other rows may have.
pub(super) fn plan_scan(
    source: Arc<dyn TableSource>,
    unique: String,
    name: TableReference,
    alias: Option<TableAlias>,
) -> Result<RelationPlanning> {
    let mut plan = LogicalPlanBuilder::scan(TableReference::bare(unique), source, None)?;
    if alias.is_none() {
        plan = plan.alias(name)?;
    }
    let planned = PlannedRelation::new(plan.build()?, alias);
    Ok(RelationPlanning::Planned(Box::new(planned)))
}
