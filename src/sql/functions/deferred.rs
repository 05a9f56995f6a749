//! Plans a search whose query is a parameter, a subquery or a column of another table.
//!
//! The function is called with an example in the query's place, which checks the other arguments
//! and gives the columns. The real values later go through the same code as constants do.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, ScalarValue, internal_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::planner::{RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::sql::sqlparser::ast;

use super::search::{SearchFunction, searched};
use crate::search::{DeferredQuery, SearchTable, marker, vector_shape};

/// The ids of the placeholders that stand for deferred queries in a call.
const VECTOR: &str = "$lance vector";
const TEXT: &str = "$lance text";

/// What stands for the argument with this name or else position, if it is a query.
pub(super) fn stand_in(function: &str, name: Option<&str>, position: usize) -> Option<Expr> {
    let is = |wanted: &str, at| name.map_or(position == at, |it| it.eq_ignore_ascii_case(wanted));
    let mut searches = SearchFunction::ALL.into_iter();
    let id = match searches.find(|search| search.name() == function)? {
        SearchFunction::Vector if is("query", 2) => VECTOR,
        SearchFunction::Text if is("query", 2) => TEXT,
        SearchFunction::Hybrid if is("vector", 2) => VECTOR,
        SearchFunction::Hybrid if is("query", 4) => TEXT,
        _ => return None,
    };
    Some(Expr::Placeholder(Placeholder::new_with_field(
        id.to_owned(),
        None,
    )))
}

/// Plans a query argument. Also says whether its value is unknown until the statement runs.
pub(super) fn plan_query(
    function: &str,
    query: &ast::Expr,
    is_lateral: bool,
    context: &mut dyn RelationPlannerContext,
) -> Result<(Expr, bool)> {
    let mut planned = context.sql_expr_to_logical_expr(query.clone(), &DFSchema::empty())?;
    if let (Expr::Column(word), ast::Expr::Identifier(_), false) = (&planned, query, is_lateral) {
        // Like the other arguments, a text needs no quotes.
        return Ok((lit(&word.name), false));
    }
    if planned.any_column_refs() {
        planned = context.sql_expr_to_logical_expr(lists_as_calls(query), &DFSchema::empty())?;
    }
    if let Some(column) = planned.column_refs().into_iter().min() {
        return unseen_column(function, column);
    }
    let is_deferred = planned.exists(|part| {
        // A constant NULL goes the same way, so that it too finds nothing.
        let is_null = part.as_literal().is_some_and(ScalarValue::is_null);
        Ok(is_null
            || matches!(
                part,
                Expr::Placeholder(_)
                    | Expr::OuterReferenceColumn(..)
                    | Expr::ScalarSubquery(_)
                    | Expr::InSubquery(_)
                    | Expr::Exists(_)
            ))
    })?;
    Ok((planned, is_deferred))
}

fn unseen_column<T>(function: &str, column: &dyn std::fmt::Display) -> Result<T> {
    plan_err!(
        "the query of {function} names {column}, which is not a column that it can see; quote a text, or write LATERAL before {function} to use the columns of the tables before it"
    )
}

/// Refuses a query without quotes in a search that follows other tables without `LATERAL`. It would
/// be taken for a text, and may well be meant as one of their columns.
pub(in crate::sql) fn check_bare_queries(from: &[ast::TableWithJoins]) -> Result<()> {
    let tables = from.iter().flat_map(|table| {
        let joined = table.joins.iter().map(|join| &join.relation);
        std::iter::once(&table.relation).chain(joined)
    });
    let calls = tables.skip(1).filter(|table| !super::is_lateral(table));
    for (function, arguments) in calls.filter_map(super::call) {
        for (position, argument) in arguments.iter().enumerate() {
            if let Some((name, ast::Expr::Identifier(word))) = super::split(argument)
                && stand_in(function, name, position).is_some()
            {
                return unseen_column(function, word);
            }
        }
    }
    Ok(())
}

/// `SqlToRel::sql_array_literal` of DataFusion 54 hides the outer query from a list's items.
fn lists_as_calls(query: &ast::Expr) -> ast::Expr {
    let mut query = query.clone();
    let _: ControlFlow<()> = ast::visit_expressions_mut(&mut query, |part| {
        if let ast::Expr::Array(list) = part {
            let items = list.elem.drain(..);
            let arguments = ast::FunctionArgumentList {
                duplicate_treatment: None,
                args: (items.map(|item| ast::FunctionArg::Unnamed(item.into()))).collect(),
                clauses: Vec::new(),
            };
            *part = ast::Expr::Function(ast::Function {
                name: vec![ast::Ident::new("make_array")].into(),
                uses_odbc_syntax: false,
                parameters: ast::FunctionArguments::None,
                args: ast::FunctionArguments::List(arguments),
                filter: None,
                null_treatment: None,
                over: None,
                within_group: Vec::new(),
            });
        }
        ControlFlow::Continue(())
    });
    query
}

/// Gives the deferred `queries`, each after its stand-in, to the scan of a search.
pub(super) fn attach(
    planning: RelationPlanning,
    queries: &[(Expr, Expr)],
) -> Result<RelationPlanning> {
    match planning {
        RelationPlanning::Planned(mut planned) if !queries.is_empty() => {
            let plan = std::mem::take(&mut planned.plan).transform_up(|node| {
                let LogicalPlan::TableScan(mut scan) = node else {
                    return Ok(Transformed::no(node));
                };
                let vector = SearchTable::of(&scan).and_then(|table| table.query_vector_type());
                let typed = queries.iter().map(|(stand_in, query)| {
                    let vector = vector
                        .clone()
                        .filter(|_| stand_in_id(stand_in) == Some(VECTOR));
                    with_type(query.clone(), vector.unwrap_or(DataType::Utf8))
                });
                scan.filters.push(marker(typed.collect()));
                Ok(Transformed::yes(LogicalPlan::TableScan(scan)))
            });
            planned.plan = plan.data()?;
            Ok(RelationPlanning::Planned(planned))
        }
        other => Ok(other),
    }
}

/// Types a parameter, because `PREPARE` fails if it can infer the types of only some.
fn with_type(mut query: Expr, data_type: DataType) -> Expr {
    if let Expr::Placeholder(parameter) = &mut query {
        (parameter.field).get_or_insert_with(|| Arc::new(Field::new("", data_type, true)));
    }
    query
}

/// A search function that also takes stand-ins for its queries.
#[derive(Debug)]
pub(super) struct Deferring(pub(super) SearchFunction);

impl TableFunctionImpl for Deferring {
    fn call_with_args(&self, call: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let (function, given, session) = (self.0, call.exprs().to_vec(), call.session());
        let ids: Vec<&str> = given.iter().filter_map(stand_in_id).collect();
        if ids.is_empty() {
            return function.call_with_args(call);
        }
        let mut examples = vec![ScalarValue::from("?"); ids.len()];
        let named = function.bind(&with_values(&given, &examples))?;
        if named.flag("json")? == Some(true) {
            examples.fill(r#"{"match": {"terms": "?"}}"#.into());
        }
        if let Some(at) = ids.iter().position(|id| *id == VECTOR) {
            let column = named.required_text(match function {
                SearchFunction::Hybrid => "vector_column",
                _ => "column",
            })?;
            let table = searched(session, &named.required_text("table")?)?;
            let (_, dimension) = vector_shape(table.table().opened().schema(), &column)?;
            examples[at] = format!("[{}]", vec!["1"; dimension].join(",")).into();
        }
        let example = with_values(&given, &examples);
        let table = function.call_with_args(TableFunctionArgs::new(&example, session))?;
        let Some(table) = table.downcast_ref::<SearchTable>() else {
            return internal_err!("{} gave no search", function.name());
        };
        let query = DeferredQuery(Arc::new(move |values| {
            function.search(&function.bind(&with_values(&given, values))?)
        }));
        Ok(Arc::new(table.clone().with_deferred_query(query)))
    }
}

fn stand_in_id(argument: &Expr) -> Option<&str> {
    match argument {
        Expr::Placeholder(it) if it.id == VECTOR || it.id == TEXT => Some(&it.id),
        _ => None,
    }
}

/// `given` with `values` in the places of its stand-ins.
fn with_values(given: &[Expr], values: &[ScalarValue]) -> Vec<Expr> {
    let mut values = values.iter();
    let filled =
        given.iter().map(
            |argument| match stand_in_id(argument).and_then(|_| values.next()) {
                Some(value) => lit(value.clone()),
                None => argument.clone(),
            },
        );
    filled.collect()
}
