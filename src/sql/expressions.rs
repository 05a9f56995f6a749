//! Plans the names, types and expressions inside our own statements, by DataFusion's rules.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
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

use super::limits;
use super::parse::Tokens;

pub(super) fn name(state: &SessionState, ident: Ident) -> String {
    IdentNormalizer::new(state.config_options().sql_parser.enable_ident_normalization)
        .normalize(ident)
}

pub(super) fn table_name(state: &SessionState, name: ObjectName) -> Result<TableReference> {
    object_name_to_table_reference(
        name,
        state.config_options().sql_parser.enable_ident_normalization,
    )
}

/// The columns that `columns` define.
pub(super) async fn schema(state: &SessionState, columns: Vec<ColumnDef>) -> Result<SchemaRef> {
    limits::check_columns(columns.len())?;
    let create = CreateTableBuilder::new(vec![Ident::new("columns")].into())
        .columns(columns)
        .build();
    let statement = Statement::Statement(Box::new(ast::Statement::CreateTable(create)));
    match state.statement_to_plan(statement).await? {
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table)) => {
            Ok(Arc::clone(table.input.schema().inner()))
        }
        other => internal_err!("a list of columns was planned as {}", other.display()),
    }
}

/// `expr` over the columns of `schema`, with its types coerced and its constants folded.
pub(super) fn plan(state: &SessionState, expr: ast::Expr, schema: &DFSchema) -> Result<Expr> {
    limits::check_tree(&expr)?;
    let expr =
        state.create_logical_expr_from_sql_expr(ExprWithAlias { expr, alias: None }, schema)?;
    let context = SimplifyContext::builder()
        .with_schema(Arc::new(schema.clone()))
        .with_config_options(Arc::clone(state.config_options()))
        .with_query_execution_start_time(state.execution_props().query_execution_start_time)
        .build();
    let simplifier = ExprSimplifier::new(context);
    simplifier.simplify(simplifier.coerce(expr, schema)?)
}

/// Like [`plan`], for an expression that was given as a string.
pub(super) fn from_text(state: &SessionState, text: &str, schema: &DFSchema) -> Result<Expr> {
    let options = &state.config_options().sql_parser;
    let tokens = Tokens::new(text, options)?;
    limits::with_stack(tokens.depth(), || {
        plan(state, tokens.parse_expr(options)?, schema)
    })
}

pub(super) fn constant(state: &SessionState, expr: &ast::Expr) -> Result<ScalarValue> {
    match plan(state, expr.clone(), &DFSchema::empty())? {
        Expr::Literal(value, _) => Ok(value),
        _ => plan_err!("{expr} is not a constant"),
    }
}
