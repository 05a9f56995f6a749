//! Parses one SQL statement and dispatches it. DataFusion plans it where its hooks are enough, and
//! this crate plans the others.

mod alter;
mod branches;
mod clauses;
mod columns;
mod evolution;
mod expressions;
mod fallback;
mod functions;
mod limits;
mod maintenance;
mod metadata;
mod optimize;
mod parameters;
mod parse;
mod relations;
mod rename;
mod sample;
mod schemas;
mod secrets;
mod settings;
mod show_create;
mod stack_guard;
mod statement;
mod system_columns;
mod tables;
mod temporary;
mod types;
mod versions;
mod views;
mod with;

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::{DFSchema, TableReference, plan_err};
use datafusion::config::CatalogOptions;
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{
    self as logical, DdlStatement, DropTable, ExplainOption, LogicalPlan, LogicalPlanBuilder,
    LogicalTableSource,
};
use datafusion::prelude::{DataFrame, SQLOptions, SessionContext};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, ObjectName};

pub use self::secrets::has_credentials;
pub(crate) use self::stack_guard::DeepDefinitions;
pub use self::statement::{SqlOutput, SqlStatement};
pub(crate) use self::views::plan_view;
use crate::error::without_credentials;
use crate::{LanceOptions, catalog, dml, search};
use parse::{Command, Tokens};

/// Adds our hooks to a session.
pub(crate) fn install(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    let functions = functions::all().map(|function| (function.name().to_owned(), function));
    builder
        .table_functions()
        .get_or_insert_default()
        .extend(functions);
    builder
        .relation_planners()
        .get_or_insert_default()
        .push(Arc::new(functions::Relations));
    search::install(&mut builder);
    builder
        .file_formats()
        .get_or_insert_default()
        .push(Arc::new(dml::LanceFormat));
    builder.with_analyzer_rule(Arc::new(dml::PlanCopy))
}

pub(crate) async fn run(
    context: &SessionContext,
    sql: &str,
    allowed: SQLOptions,
) -> Result<DataFrame> {
    let state = context.state();
    let tokens = Tokens::new(sql, &state.config_options().sql_parser)?;
    let frame = run_tokens(context, state, tokens, allowed).await;
    frame.map_err(|error| secrets::hide_in_error(error, sql))
}

async fn run_tokens(
    context: &SessionContext,
    state: SessionState,
    tokens: Tokens,
    allowed: SQLOptions,
) -> Result<DataFrame> {
    catalog::follow_settings(&state);
    catalog::plan_views_with(context, plan_view);
    #[cfg(feature = "files")]
    let state = crate::files::enable(state)?;
    let depth = match parameters::repeats(&state) {
        true => usize::MAX,
        false => tokens.depth(),
    };
    let deep = DeepDefinitions::of(&state);
    let statement = Box::pin(dispatch(context, state, tokens, allowed));
    deep.on_stack(depth, statement).await
}

async fn dispatch(
    context: &SessionContext,
    state: SessionState,
    tokens: Tokens,
    allowed: SQLOptions,
) -> Result<DataFrame> {
    let is_lance = |name: &ObjectName| {
        let name = expressions::table_name(&state, name.clone());
        name.is_ok_and(|name| {
            catalog::lance_schema(&state, &name).is_some()
                || catalog::root_of(&state, &name).is_some()
                || catalog::branches::split(&state, &name).is_some()
        })
    };
    let command = tokens.parse(&state.config_options().sql_parser, is_lance)?;
    clauses::check_command(&command)?;
    let result = match command {
        Command::DataFusion(statement) => {
            return Box::pin(through_datafusion(context, state, *statement, allowed)).await;
        }
        Command::CreateTable(table) => {
            require_ddl(allowed, "CREATE TABLE")?;
            if table.query.is_some() || table.or_replace {
                require_dml(allowed, "CREATE TABLE that writes or replaces rows")?;
            }
            match table.temporary {
                true => Box::pin(temporary::create(state, *table)).await?,
                false => Box::pin(tables::create(state, *table)).await?,
            }
            None
        }
        Command::CloneTable(statement) => {
            require_ddl(allowed, "CREATE TABLE")?;
            require_dml(allowed, "CREATE TABLE .. CLONE")?;
            Box::pin(branches::clone_table(&state, *statement)).await?;
            None
        }
        Command::Catalog(command) => Box::pin(schemas::run(&state, *command, allowed)).await?,
        Command::OnTable(name, action) => {
            let name = expressions::table_name(&state, name)?;
            Box::pin(maintenance::run(&state, &name, *action, allowed)).await?
        }
        Command::DropIndex { name, if_exists } => {
            require_ddl(allowed, "DROP INDEX")?;
            Box::pin(maintenance::drop_index_anywhere(&state, &name, if_exists)).await?;
            None
        }
    };
    match result {
        Some(rows) => context.read_batch(rows),
        None => empty_frame(context),
    }
}

async fn through_datafusion(
    context: &SessionContext,
    mut state: SessionState,
    mut statement: Statement,
    allowed: SQLOptions,
) -> Result<DataFrame> {
    if let Some(row) = Box::pin(show_create::run(&state, &statement)).await? {
        return context.read_batch(row);
    }
    relations::open(&mut state, &mut statement).await?;
    Box::pin(with::resolve(&mut state, &mut statement)).await?;
    #[cfg(feature = "files")]
    Box::pin(crate::files::complete_copy(&state, &mut statement)).await?;
    if let Statement::Statement(inner) = &statement
        && let ast::Statement::ShowVariable { variable } = inner.as_ref()
        && let [prefix, key] = variable.as_slice()
        && prefix.value.eq_ignore_ascii_case("lance")
    {
        let options = LanceOptions::of(state.config_options());
        return context.read_batch(settings::show(&options, &key.value.to_lowercase())?);
    }
    let evolves_schema = evolution::evolves_schema(&statement);
    let plan = plan(&state, statement).await?;
    allowed.verify_plan(&plan)?;
    let mut plan = secrets::hide_in_plan(&state, plan)?;
    if evolves_schema {
        require_ddl(allowed, dml::SCHEMA_EVOLUTION)?;
        return Box::pin(evolution::run(context, state, plan)).await;
    }
    if !matches!(plan, LogicalPlan::Ddl(_) | LogicalPlan::Statement(_)) {
        return stack_guard::frame(state, plan);
    }
    DeepDefinitions::note(&state, limits::check_plan(&plan)?);
    if let LogicalPlan::Ddl(ddl) = &mut plan {
        // DataFusion refuses the word, though its views are all temporary.
        if let DdlStatement::CreateView(view) = ddl {
            view.temporary = false;
        }
        if Box::pin(schemas::run_ddl(&state, ddl)).await? {
            return empty_frame(context);
        }
    }

    match &plan {
        LogicalPlan::Ddl(DdlStatement::DropTable(DropTable {
            name, if_exists, ..
        })) => {
            if let Some(schema) = tables::owner(&state, name).await? {
                schema.delete(name.table()).await?;
                return empty_frame(context);
            }
            if *if_exists && let Some(schema) = catalog::lance_schema(&state, name) {
                schema.release(name.table()).await?;
            }
            if catalog::is_path(name.table()) && !context.table_exist(name.clone())? {
                return plan_err!(
                    "DROP TABLE takes a name, not the path {}",
                    without_credentials(name.table())
                );
            }
        }
        LogicalPlan::Statement(logical::Statement::ResetVariable(reset)) => {
            if let Some(key) = reset.variable.strip_prefix(settings::PREFIX) {
                settings::reset(context, key)?;
                return empty_frame(context);
            }
        }
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table))
            if catalog::lance_schema(&state, &table.name).is_some() =>
        {
            return plan_err!(
                "a Lance schema does not take this form; write CREATE TABLE {} AS ..",
                table.name
            );
        }
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table))
            if expects_lasting_tables(&state) =>
        {
            return plan_err!(
                "table '{}' would be kept in memory and lost when the session ends, because its schema is not a Lance folder; create it in a schema that is one",
                table.name
            );
        }
        _ => {}
    }
    let plan = crate::corrections::correct_view(plan)?;
    // For EXECUTE this returns the prepared plan, which may be deep.
    let (state, plan) = context.execute_logical_plan(plan).await?.into_parts();
    stack_guard::frame(state, plan)
}

/// Whether the default schema is a Lance folder, or was until a `SET` chose another.
fn expects_lasting_tables(state: &SessionState) -> bool {
    let initial = CatalogOptions::default();
    let tables = [
        TableReference::bare(""),
        TableReference::full(initial.default_catalog, initial.default_schema, ""),
    ];
    (tables.iter()).any(|table| catalog::lance_schema(state, table).is_some())
}

async fn plan(state: &SessionState, statement: Statement) -> Result<LogicalPlan> {
    let is_row_change = |statement: &Statement| {
        use ast::Statement::{Delete, Insert, Merge, Update};
        matches!(statement, Statement::Statement(inner)
            if matches!(**inner, Delete(_) | Merge(_) | Update(_))
                || matches!(&**inner, Insert(insert) if dml::has_nested_values(insert))
                || !dml::LoadClauses::names(inner).is_empty())
    };
    match statement {
        Statement::Statement(statement) => dml::plan_statement(state, *statement).await,
        Statement::Explain(explain) if is_row_change(&explain.statement) => {
            let format = explain.format.as_deref().map(str::parse).transpose()?;
            let options = ExplainOption::default()
                .with_analyze(explain.analyze)
                .with_verbose(explain.verbose)
                .with_format(
                    format.unwrap_or_else(|| state.config_options().explain.format.clone()),
                );
            let change = Box::pin(plan(state, *explain.statement)).await?;
            LogicalPlanBuilder::from(change)
                .explain_option_format(options)?
                .build()
        }
        other => state.statement_to_plan(other).await,
    }
}

/// The frame of a statement that returns no rows.
fn empty_frame(context: &SessionContext) -> Result<DataFrame> {
    Ok(DataFrame::new(
        context.state(),
        LogicalPlanBuilder::empty(false).build()?,
    ))
}

// `SQLOptions` has no getters, so these two ask it to verify a sample plan.
fn require_ddl(allowed: SQLOptions, statement: &str) -> Result<()> {
    let example = DropTable {
        name: TableReference::bare("t"),
        if_exists: false,
        schema: Arc::new(DFSchema::empty()),
    };
    let verified = allowed.verify_plan(&LogicalPlan::Ddl(DdlStatement::DropTable(example)));
    verified.or_else(|_| plan_err!("DDL not supported: {statement}"))
}

fn require_dml(allowed: SQLOptions, statement: &str) -> Result<()> {
    let table = Arc::new(LogicalTableSource::new(Arc::new(Schema::empty())));
    let rows = LogicalPlanBuilder::empty(false).build()?;
    let example = LogicalPlanBuilder::insert_into(rows, "t", table, InsertOp::Append)?.build()?;
    let verified = allowed.verify_plan(&example);
    verified.or_else(|_| plan_err!("DML not supported: {statement}"))
}
