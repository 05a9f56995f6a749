//! Plans the names, types and expressions inside our own statements, by DataFusion's rules.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, ScalarValue, TableReference, internal_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{DdlStatement, Expr, LogicalPlan};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::sql::parser::Statement;
use datafusion::sql::planner::{IdentNormalizer, object_name_to_table_reference};
use datafusion::sql::sqlparser::ast::helpers::stmt_create_table::CreateTableBuilder;
use datafusion::sql::sqlparser::ast::{self, ColumnDef, ExprWithAlias, Ident, ObjectName};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;

use super::parse::Tokens;
use super::{clauses, limits, parameters};
use crate::table::check_column_count;

pub(super) fn name(state: &SessionState, ident: Ident) -> String {
    IdentNormalizer::new(state.config_options().sql_parser.enable_ident_normalization)
        .normalize(ident)
}

pub(super) fn table_name(state: &SessionState, mut name: ObjectName) -> Result<TableReference> {
    super::branches::shorten(state, &mut name);
    object_name_to_table_reference(
        name,
        state.config_options().sql_parser.enable_ident_normalization,
    )
}

/// The columns that `columns` define.
pub(super) async fn schema(state: &SessionState, mut columns: Vec<ColumnDef>) -> Result<SchemaRef> {
    check_column_count(columns.len())?;
    let mut names = HashSet::new();
    for column in &columns {
        if let Some(twice) = names.replace(name(state, column.name.clone())) {
            return plan_err!("two columns are named '{twice}'");
        }
    }
    let extras = super::columns::take_extras(&mut columns)?;
    let create = CreateTableBuilder::new(vec![Ident::new("columns")].into())
        .columns(columns)
        .build();
    let statement = Statement::Statement(Box::new(ast::Statement::CreateTable(create)));
    match state.statement_to_plan(statement).await? {
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table)) => {
            super::columns::with_extras(table.input.schema().inner(), extras)
        }
        other => internal_err!("a list of columns was planned as {}", other.display()),
    }
}

/// `SELECT values FROM table`, or `SELECT 1` if there are none. It is put together as syntax.
pub(super) fn query_of(values: Vec<ast::Expr>, table: ObjectName) -> Result<Box<ast::Query>> {
    let template = Parser::new(&GenericDialect).try_with_sql("SELECT 1 FROM t");
    let mut query = template?.parse_query()?;
    if let ast::SetExpr::Select(select) = &mut *query.body
        && let [from] = &mut select.from[..]
        && let ast::TableFactor::Table { name, .. } = &mut from.relation
    {
        *name = table;
        if !values.is_empty() {
            select.projection = (values.into_iter().map(ast::SelectItem::UnnamedExpr)).collect();
        }
        return Ok(query);
    }
    internal_err!("a SELECT did not parse as one")
}

/// `expr` over the columns of `schema`, with its types coerced and its constants folded.
pub(super) fn plan(state: &SessionState, mut expr: ast::Expr, schema: &DFSchema) -> Result<Expr> {
    limits::check_tree(&expr)?;
    parameters::bind(state, &mut expr)?;
    clauses::check(state, &mut expr)?;
    let expr =
        state.create_logical_expr_from_sql_expr(ExprWithAlias { expr, alias: None }, schema)?;
    let expr = crate::functions::rewrite_casts(expr)?.data;
    let needs_other_rows = |part: &Expr| {
        Ok(matches!(
            part,
            Expr::AggregateFunction(_)
                | Expr::WindowFunction(_)
                | Expr::Unnest(_)
                | Expr::ScalarSubquery(_)
                | Expr::InSubquery(_)
                | Expr::Exists(_)
                | Expr::SetComparison(_)
        ))
    };
    if expr.exists(needs_other_rows)? {
        return plan_err!(
            "a subquery, an aggregate, a window function or unnest cannot be used here"
        );
    }
    let context = SimplifyContext::builder()
        .with_schema(Arc::new(schema.clone()))
        .with_config_options(Arc::clone(state.config_options()))
        .with_query_execution_start_time(state.execution_props().query_execution_start_time)
        .build();
    crate::corrections::simplify(&ExprSimplifier::new(context), expr, schema)
}

/// Like [`plan`], for an expression that was given as a string.
pub(super) fn from_text(state: &SessionState, text: &str, schema: &DFSchema) -> Result<Expr> {
    let options = &state.config_options().sql_parser;
    plan(
        state,
        Tokens::new(text, options)?.parse_expr(options)?,
        schema,
    )
}

pub(super) fn constant(state: &SessionState, expr: &ast::Expr) -> Result<ScalarValue> {
    match plan(state, expr.clone(), &DFSchema::empty())? {
        Expr::Literal(value, _) => Ok(value),
        _ => plan_err!("{expr} is not a constant"),
    }
}
