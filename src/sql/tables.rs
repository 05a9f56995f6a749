//! `CREATE TABLE` and `DROP TABLE` in a Lance schema.
//!
//! DataFusion's own `CREATE TABLE` collects the rows in memory, and with `OR REPLACE` drops the
//! table before the query has run. Here the rows stream into one new version.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::SchemaProvider;
use datafusion::common::{Column, DFSchema, TableReference, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    EmptyRelation, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, TableType,
};
use datafusion::sql::parser::Statement;
use datafusion::sql::planner::NullOrdering;
use datafusion::sql::sqlparser::ast::{
    self, ColumnDef, ColumnOption, Ident, OrderByExpr, SelectItem, SetExpr, TableConstraint,
};
use lance::dataset::WriteMode;

use super::parse::{CreateTable, Partition};
use super::{expressions, limits, relations, stack_guard};
use crate::catalog::{self, LanceSchema};
use crate::dml::WriteTarget;
use crate::table::{PartitionTerm, TableDefinition};

pub(super) async fn create(mut state: SessionState, table: CreateTable) -> Result<()> {
    let reference = expressions::table_name(&state, table.name.clone())?;
    let schema = catalog::find_schema(&state, &reference).await?;
    if catalog::branches::split(&state, &reference).is_some() {
        return Box::pin(super::branches::replace(state, &reference, table)).await;
    }
    let Some(schema) = schema else {
        return plan_err!("the schema of '{reference}' does not exist; CREATE SCHEMA makes one");
    };
    let name = reference.table();

    let is_other = schema.registered().table_exist(name) || schema.has_view(name).await?;
    if is_other || schema.has_table(name).await? {
        if table.if_not_exists {
            return Ok(());
        } else if !table.or_replace {
            return plan_err!("table '{reference}' already exists");
        } else if is_other {
            return plan_err!(
                "'{reference}' is a view, or a temporary or external table; drop it first"
            );
        }
    }

    let (if_not_exists, mode) = (
        table.if_not_exists,
        if table.or_replace {
            WriteMode::Overwrite
        } else {
            WriteMode::Create
        },
    );
    let (mut definition, rows) = define(&mut state, table).await?;
    let place = schema.place(name).await?;
    for (key, value) in &place.storage_options {
        definition
            .options
            .insert(format!("storage.{key}"), value.clone());
    }
    let plan = WriteTarget {
        uri: place.uri.clone(),
        definition,
        mode,
    }
    .plan(rows)?;
    let created = match stack_guard::frame(state, plan)?.collect().await {
        Ok(_) => schema.publish(name, &place).await,
        Err(error) => Err(error),
    };
    match created {
        Err(error) if if_not_exists && is_taken(&error) && schema.has_table(name).await? => Ok(()),
        created => created,
    }
}

/// Whether a write failed because another had created the table.
fn is_taken(error: &datafusion::error::DataFusionError) -> bool {
    match crate::Error::find(error) {
        Some(crate::Error::Conflict { .. }) => true,
        Some(crate::Error::Lance { source, .. }) => {
            matches!(**source, lance::Error::DatasetAlreadyExists { .. })
        }
        _ => false,
    }
}

/// The table's definition, and the plan of its first rows.
pub(super) async fn define(
    state: &mut SessionState,
    mut table: CreateTable,
) -> Result<(TableDefinition, LogicalPlan)> {
    limits::check_tree(&table.columns)?;
    limits::check_tree(&table.constraints)?;
    limits::check_tree(&table.order)?;
    let primary_key = primary_key(state, &table.columns, &table.constraints)?;
    if let Some(query) = &mut table.query {
        crate::corrections::cast_values(query, &table.columns);
    }
    let declared = expressions::schema(state, table.columns).await?;
    let mut rows = match table.query {
        Some(query) => Box::pin(plan_query(state, query)).await?,
        None => LogicalPlan::EmptyRelation(EmptyRelation {
            produce_one_row: false,
            schema: Arc::new(DFSchema::try_from(Arc::clone(&declared))?),
        }),
    };
    limits::check_plan(&rows)?;
    if matches!(rows, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_)) {
        return plan_err!("CREATE TABLE .. AS takes a query that changes nothing");
    }

    let schema = if declared.fields().is_empty() {
        // Only the analyzer knows the types of, say, a UNION.
        let analyzed =
            state
                .analyzer()
                .execute_and_check(rows.clone(), state.config_options(), |_, _| {})?;
        // That a query gives no NULL does not mean that its table should refuse them.
        let fields = analyzed
            .schema()
            .fields()
            .iter()
            .map(|field| Field::clone(field).with_nullable(true));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    } else {
        rows = cast_to(rows, &declared)?;
        declared
    };
    let mut definition = TableDefinition::new(schema);
    definition.primary_key = primary_key;
    definition.partitioned_by = table
        .partitioned_by
        .into_iter()
        .map(|key| partition(state, key))
        .collect();
    definition.order = table
        .order
        .into_iter()
        .map(|key| sort_key(state, key))
        .collect::<Result<_>>()?;
    definition.options = table.options.into_map();
    super::metadata::declare(&mut definition, table.properties)?;
    Ok((definition, rows))
}

/// Plans the query of `CREATE TABLE .. AS`. A stored name cannot have a dot, so if DataFusion gives
/// a column a name such as `sum(t.v)`, the columns are named after their SQL text instead.
async fn plan_query(state: &mut SessionState, mut query: Box<ast::Query>) -> Result<LogicalPlan> {
    let statement = |query| Statement::Statement(Box::new(ast::Statement::Query(query)));
    limits::check_tree(&query)?;
    let mut written = statement(query.clone());
    relations::open(state, &mut written).await?;
    let rows = state.statement_to_plan(written).await?;
    let has_dot = (rows.schema().fields().iter()).any(|field| field.name().contains('.'));
    if !has_dot {
        return Ok(rows);
    }
    let _ = ast::visit_expressions_mut(&mut query, |expr| {
        super::parse::restore_json_arrow(expr);
        std::ops::ControlFlow::<()>::Continue(())
    });
    name_as_written(&mut query.body);
    let mut named = statement(query);
    relations::open(state, &mut named).await?;
    state.statement_to_plan(named).await
}

fn name_as_written(body: &mut SetExpr) {
    let items = match body {
        SetExpr::Select(select) => &mut select.projection,
        SetExpr::Query(query) => return name_as_written(&mut query.body),
        SetExpr::SetOperation { left, .. } => return name_as_written(left),
        _ => return,
    };
    for item in items {
        let SelectItem::UnnamedExpr(expr) = &*item else {
            continue;
        };
        let alias = match expr {
            ast::Expr::Identifier(_) => None,
            ast::Expr::CompoundIdentifier(parts) => parts.last().cloned(),
            other => Some(Ident::with_quote('"', other.to_string().replace('.', "_"))),
        };
        if let Some(alias) = alias {
            let expr = expr.clone();
            *item = SelectItem::ExprWithAlias { expr, alias };
        }
    }
}

fn cast_to(rows: LogicalPlan, schema: &SchemaRef) -> Result<LogicalPlan> {
    let (wanted, given) = (schema.fields().len(), rows.schema().fields().len());
    if wanted != given {
        return plan_err!("the table has {wanted} columns, but the query gives {given}");
    }
    let casts = rows.schema().iter().zip(schema.fields()).map(|(from, to)| {
        let value = Expr::Column(Column::from(from)).cast_to(to.data_type(), rows.schema())?;
        Ok(value.alias(to.name()))
    });
    let casts = casts.collect::<Result<Vec<_>>>()?;
    LogicalPlanBuilder::from(rows).project(casts)?.build()
}

/// The columns of the key. Refuses every constraint that a dataset would not keep.
fn primary_key(
    state: &SessionState,
    columns: &[ColumnDef],
    constraints: &[TableConstraint],
) -> Result<Vec<String>> {
    let mut keys = Vec::new();
    for column in columns {
        for definition in &column.options {
            match &definition.option {
                ColumnOption::Null | ColumnOption::NotNull => {}
                ColumnOption::Comment(_) | ColumnOption::Options(_) => {}
                ColumnOption::PrimaryKey(_) => {
                    keys.push(vec![expressions::name(state, column.name.clone())])
                }
                other => {
                    return plan_err!("column {}: a Lance table cannot keep {other}", column.name);
                }
            }
        }
    }
    for constraint in constraints {
        let TableConstraint::PrimaryKey(key) = constraint else {
            return plan_err!("a Lance table cannot keep {constraint}");
        };
        let names = key
            .columns
            .iter()
            .map(|key| column_name(state, &key.column.expr));
        keys.push(names.collect::<Result<_>>()?);
    }
    if keys.len() > 1 {
        return plan_err!(
            "a table has one PRIMARY KEY; write PRIMARY KEY (a, b) for several columns"
        );
    }
    Ok(keys.pop().unwrap_or_default())
}

fn column_name(state: &SessionState, expr: &ast::Expr) -> Result<String> {
    match expr {
        ast::Expr::Identifier(ident) => Ok(expressions::name(state, ident.clone())),
        other => plan_err!("{other} is not the name of a column"),
    }
}

fn partition(state: &SessionState, key: Partition) -> PartitionTerm {
    PartitionTerm {
        column: expressions::name(state, key.column),
        transform: key.transform,
    }
}

fn sort_key(state: &SessionState, key: OrderByExpr) -> Result<(String, SortOptions)> {
    let ascending = key.options.asc.unwrap_or(true);
    let default = NullOrdering::from(
        state
            .config_options()
            .sql_parser
            .default_null_ordering
            .as_str(),
    );
    let nulls_first = key
        .options
        .nulls_first
        .unwrap_or_else(|| default.nulls_first(ascending));
    Ok((
        column_name(state, &key.expr)?,
        SortOptions {
            descending: !ascending,
            nulls_first,
        },
    ))
}

/// The schema whose folder holds `table`, if dropping it means deleting a dataset.
pub(super) async fn owner(
    state: &SessionState,
    table: &TableReference,
) -> Result<Option<Arc<LanceSchema>>> {
    let Some(schema) = catalog::find_schema(state, table).await? else {
        return Ok(None);
    };
    let name = table.table();
    match schema.registered().table_type(name).await? {
        Some(TableType::View) => {}
        Some(_) => return Ok(None),
        None if schema.has_table(name).await? => return Ok(Some(schema)),
        None if schema.has_view(name).await? => {}
        None => return Ok(None),
    }
    plan_err!("'{table}' is a view; use DROP VIEW")
}
