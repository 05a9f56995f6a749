//! Persistent views: storing their text, and planning it again.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use datafusion::catalog::cte_worktable::CteWorkTable;
use datafusion::catalog::view::ViewTable;
use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{TableReference, plan_datafusion_err, plan_err};
use datafusion::config::{ConfigOptions, SqlParserOptions};
use datafusion::datasource::source_as_provider;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{DdlStatement, LogicalPlan, SubqueryAlias, TableScan, TableType};
use datafusion::optimizer::Analyzer;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion::sql::sqlparser::ast::TableFactor;
use futures::future::BoxFuture;

use super::parse::{CatalogCommand, Command, PersistentView, Tokens};
use super::stack_guard::{self, DeepDefinitions};
use super::{expressions, functions, limits, relations, secrets};
use crate::catalog::{self, StoredView};

/// The options that change what a statement's text means start with this.
const PARSER_OPTIONS: &str = "datafusion.sql_parser.";
/// No table has this in its name.
const SCOPE_MARK: &str = " in #";

pub(super) async fn create(state: &SessionState, view: PersistentView) -> Result<()> {
    let reference = expressions::table_name(state, view.name)?;
    let name = reference.table();
    let Some(schema) = catalog::find_schema(state, &reference).await? else {
        return plan_err!("view '{reference}' cannot be stored: its schema is not a Lance folder");
    };
    if secrets::has_credentials(&view.sql) {
        return plan_err!("a persistent view is stored as text, so it cannot hold credentials");
    }
    let is_other = schema.registered().table_exist(name) || schema.has_table(name).await?;
    if is_other || !view.or_replace && schema.has_view(name).await? {
        return match (view.if_not_exists, is_other) {
            (true, _) => Ok(()),
            (false, true) => plan_err!("'{reference}' already exists, and is no persistent view"),
            (false, false) => plan_err!("view '{reference}' already exists"),
        };
    }

    let default = catalog::lance_schema(state, &TableReference::bare(name));
    let mut header = schema.view_header(default.as_deref())?;
    header.settings = parser_settings(state.config_options());
    let stored = StoredView {
        header,
        sql: view.sql,
    };
    schema
        .plan_view(name, stored.clone())
        .await
        .map_err(explain)?;
    if !schema.write_view(name, &stored, view.or_replace).await? && !view.if_not_exists {
        return plan_err!("view '{reference}' already exists");
    }
    Ok(())
}

/// Says why a table that the session has may not be found.
fn explain(error: DataFusionError) -> DataFusionError {
    match error.find_root() {
        DataFusionError::Plan(message) if message.contains("not found") => plan_datafusion_err!(
            "{message}; a persistent view reads only the tables and persistent views that are stored in its own folder"
        ),
        _ => error,
    }
}

fn parser_settings(options: &ConfigOptions) -> BTreeMap<String, String> {
    let of = |options: &ConfigOptions| -> BTreeMap<_, _> {
        let entries = options.entries().into_iter();
        let entries = entries.filter(|entry| entry.key.starts_with(PARSER_OPTIONS));
        (entries.filter_map(|entry| Some((entry.key, entry.value?)))).collect()
    };
    let (mut settings, defaults) = (of(options), of(&ConfigOptions::new()));
    settings.retain(|key, value| defaults.get(key) != Some(&*value));
    settings
}

/// Plans `view` in `state`, which sees its catalog alone.
pub(crate) fn plan_view(
    state: SessionState,
    view: StoredView,
) -> BoxFuture<'static, Result<Arc<dyn TableProvider>>> {
    // The statement that reads the view says nothing of its depth.
    Box::pin(stack_guard::on_stack(
        usize::MAX,
        Box::pin(plan(state, view)),
    ))
}

async fn plan(mut state: SessionState, view: StoredView) -> Result<Arc<dyn TableProvider>> {
    let options = state.config_mut().options_mut();
    options.sql_parser = SqlParserOptions::default();
    for (key, value) in &view.header.settings {
        if key.starts_with(PARSER_OPTIONS) {
            options.set(key, value)?;
        }
    }
    let options = &state.config_options().sql_parser;
    let Command::Catalog(command) = Tokens::new(&view.sql, options)?.parse(options, |_| false)?
    else {
        return plan_err!("its file holds another statement");
    };
    let CatalogCommand::CreateView(PersistentView { mut plain, .. }) = *command else {
        return plan_err!("its file holds another statement");
    };
    Box::pin(relations::open(&mut state, &mut plain)).await?;
    let planned = Box::pin(state.statement_to_plan(*plain)).await?;
    let depth = limits::check_plan(&planned)?;
    let LogicalPlan::Ddl(DdlStatement::CreateView(planned)) =
        crate::corrections::correct_view(planned)?
    else {
        return plan_err!("its file holds another statement");
    };
    let query = Arc::unwrap_or_clone(planned.input);
    // These functions look for their table only when they run.
    for name in listed_tables(&query)? {
        Box::pin(catalog::table_from_text(&state, &name)).await?;
    }
    let query = finish(&state, query)?;
    if DeepDefinitions::note(&state, depth) {
        // The statement that waits for this plan goes on with a larger stack.
        tokio::task::yield_now().await;
    }
    Ok(Arc::new(ViewTable::new(query, Some(view.sql))))
}

fn listed_tables(query: &LogicalPlan) -> Result<Vec<String>> {
    let mut names = Vec::new();
    query.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && !scan.table_name.table().contains(SCOPE_MARK)
            && let Ok(table) = source_as_provider(&scan.source)
        {
            names.extend(functions::listed_table(table.as_ref()));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(names)
}

fn finish(state: &SessionState, query: LogicalPlan) -> Result<LogicalPlan> {
    if !query.get_parameter_names()?.is_empty() {
        return plan_err!("a persistent view cannot have parameters");
    }
    if matches!(query, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_)) {
        return plan_err!("a view takes a query that changes nothing");
    }
    let coercion = Analyzer::with_rules(vec![Arc::new(TypeCoercion::new())]);
    let query = coercion.execute_and_check(query, state.config_options(), |_, _| {})?;
    let mut names = HashSet::new();
    for field in query.schema().fields() {
        if !names.insert(field.name().clone()) {
            return plan_err!("two columns are named '{}'; rename one", field.name());
        }
    }
    name_scans(&catalog::view_scope(state).unwrap_or_default(), query)
}

/// DataFusion 54 takes scans of one name for the same rows, and `t` may be another table outside
/// the view. So each scan is named after the view's `scope` too, and keeps its name as an alias.
fn name_scans(scope: &str, query: LogicalPlan) -> Result<LogicalPlan> {
    let renamed = query.transform_up_with_subqueries(|node| match node {
        LogicalPlan::TableScan(scan) if needs_name(&scan) => {
            let name = scan.table_name;
            let unique = TableReference::bare(format!("{name}{SCOPE_MARK}{scope}"));
            let scan = TableScan::try_new(
                unique,
                scan.source,
                scan.projection,
                scan.filters,
                scan.fetch,
            )?;
            let alias = SubqueryAlias::try_new(Arc::new(LogicalPlan::TableScan(scan)), name)?;
            Ok(Transformed::yes(LogicalPlan::SubqueryAlias(alias)))
        }
        // A WHERE reaches a search through one alias only.
        LogicalPlan::SubqueryAlias(ref outer)
            if let LogicalPlan::SubqueryAlias(inner) = outer.input.as_ref()
                && matches!(*inner.input, LogicalPlan::TableScan(_)) =>
        {
            let alias = SubqueryAlias::try_new(Arc::clone(&inner.input), outer.alias.clone())?;
            Ok(Transformed::yes(LogicalPlan::SubqueryAlias(alias)))
        }
        other => Ok(Transformed::no(other)),
    })?;
    Ok(renamed.data)
}

/// A view inside this one has named its scans, and a recursive query finds its own rows by name.
fn needs_name(scan: &TableScan) -> bool {
    !scan.table_name.table().contains(SCOPE_MARK)
        && !source_as_provider(&scan.source).is_ok_and(|table| table.is::<CteWorkTable>())
}

/// Fails with the reason if `relation` is a persistent view that cannot be planned.
pub(super) fn check_readable(
    relation: &TableFactor,
    context: &dyn RelationPlannerContext,
) -> Result<()> {
    if let TableFactor::Table {
        name, args: None, ..
    } = relation
        && let Ok(name) = context.object_name_to_table_reference(name.clone())
        && let Ok(source) = context.context_provider().get_table_source(name)
        && source.table_type() == TableType::View
        && let Ok(view) = source_as_provider(&source)
    {
        return catalog::check_view(view.as_ref());
    }
    Ok(())
}
