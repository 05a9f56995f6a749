//! The `lance_*` table functions.
//!
//! DataFusion calls a table function synchronously and refuses named arguments. [`Relations`] sees
//! the call first, and passes `k => 5` on as two arguments: the column `k`, then `5`. It cannot use
//! an alias, which the simplifier would remove.

mod arguments;
mod changes;
mod deferred;
mod listings;
mod search;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use datafusion::catalog::{Session, TableFunction, TableFunctionImpl};
use datafusion::common::{Column, DFSchema, TableReference, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{
    RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{Expr, lit};
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, ObjectName, TableFactor,
};

use super::{clauses, relations, sample, views};
pub(super) use changes::ChangesCall;
pub(super) use deferred::check_bare_queries;
use listings::Listing;
pub(super) use listings::{describe_history, listed_table};
use search::SearchFunction;
pub(super) use search::SearchedTables;

pub(super) fn all() -> impl Iterator<Item = Arc<TableFunction>> {
    let function = |name: &str, body: Arc<dyn TableFunctionImpl>| {
        Arc::new(TableFunction::new(name.to_owned(), body))
    };
    let listings = Listing::ALL.map(|listing| function(listing.name(), Arc::new(listing)));
    let searches = SearchFunction::ALL
        .map(|search| function(search.name(), Arc::new(deferred::Deferring(search))));
    let changes = function(changes::NAME, Arc::new(changes::ChangesFunction));
    listings.into_iter().chain([changes]).chain(searches)
}

fn names() -> impl Iterator<Item = &'static str> {
    let listings = Listing::ALL.map(Listing::name).into_iter();
    let listings = listings.chain([changes::NAME]);
    listings.chain(SearchFunction::ALL.map(SearchFunction::name))
}

fn is_named(name: &ObjectName, function: &str) -> bool {
    matches!(name.0.as_slice(), [part]
        if part.as_ident().is_some_and(|ident| ident.value.eq_ignore_ascii_case(function)))
}

/// The name and arguments, if `relation` calls one of the functions.
fn call(relation: &TableFactor) -> Option<(&'static str, &[FunctionArg])> {
    let (name, arguments) = match relation {
        TableFactor::Table {
            name,
            args: Some(args),
            version: None,
            ..
        } => (name, &args.args),
        TableFactor::Function { name, args, .. } => (name, args),
        _ => return None,
    };
    Some((
        names().find(|function| is_named(name, function))?,
        arguments,
    ))
}

fn is_lateral(relation: &TableFactor) -> bool {
    matches!(relation, TableFactor::Function { lateral: true, .. })
}

pub(super) fn is_call(relation: &TableFactor) -> bool {
    call(relation).is_some()
}

/// The name of the argument, if it has one, and its value.
fn split(argument: &FunctionArg) -> Option<(Option<&str>, &ast::Expr)> {
    let (name, value) = match argument {
        FunctionArg::Unnamed(value) => (None, value),
        FunctionArg::Named { name, arg, .. }
        | FunctionArg::ExprNamed {
            name: ast::Expr::Identifier(name),
            arg,
            ..
        } => (Some(name.value.as_str()), arg),
        FunctionArg::ExprNamed { .. } => return None,
    };
    match value {
        FunctionArgExpr::Expr(value) => Some((name, value)),
        _ => None,
    }
}

/// A table or column written without quotes, as the string that means the same.
fn identifier_text(value: &ast::Expr, normalize: &dyn Fn(ast::Ident) -> String) -> Option<String> {
    let parts = match value {
        ast::Expr::Identifier(ident) => std::slice::from_ref(ident),
        ast::Expr::CompoundIdentifier(idents) => idents,
        _ => return None,
    };
    Some(
        parts
            .iter()
            .cloned()
            .map(normalize)
            .collect::<Vec<_>>()
            .join("."),
    )
}

/// The table that `relation` searches, if it calls a search function.
pub(super) fn searched_table(
    relation: &TableFactor,
    normalize: &dyn Fn(ast::Ident) -> String,
) -> Option<String> {
    let (function, arguments) = call(relation)?;
    SearchFunction::ALL
        .iter()
        .find(|search| search.name() == function)?;
    let mut arguments = arguments.iter().filter_map(split);
    let (_, table) =
        arguments.find(|(name, _)| name.is_none_or(|name| name.eq_ignore_ascii_case("table")))?;
    match table {
        ast::Expr::Value(value) => value.value.clone().into_string(),
        other => identifier_text(other, normalize),
    }
}

fn session_state(session: &dyn Session) -> Result<&SessionState> {
    let state = session.as_any().downcast_ref();
    state.ok_or_else(|| {
        plan_datafusion_err!("the lance_* functions need the catalog of a SessionState")
    })
}

/// Plans calls of the functions, and samples. Being the last planner, it also refuses the clauses of
/// a table that no other took and DataFusion would drop. That covers `SessionContext::sql` too.
#[derive(Debug)]
pub(super) struct Relations;

impl RelationPlanner for Relations {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        clauses::check_table(&relation)?;
        views::check_readable(&relation, context)?;
        let relation = match sample::plan(relation, context)? {
            RelationPlanning::Original(relation) => *relation,
            planned => return Ok(planned),
        };
        if let TableFactor::Table {
            version: Some(version),
            ..
        } = &relation
        {
            return plan_err!("{version} works only on a Lance table, through `lance_sql`");
        }
        let Some((function, arguments)) = call(&relation) else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let (mut planned, mut queries) = (Vec::new(), Vec::new());
        for (position, argument) in arguments.iter().enumerate() {
            let Some((name, value)) = split(argument) else {
                return plan_err!("{function} cannot take {argument} as an argument");
            };
            let value = if let Some(list) = arguments::float_list(value) {
                lit(list)
            } else if let Some(stand_in) = deferred::stand_in(function, name, position) {
                match deferred::plan_query(function, value, is_lateral(&relation), context)? {
                    (constant, false) => constant,
                    (query, true) => {
                        queries.push((stand_in.clone(), query));
                        stand_in
                    }
                }
            } else {
                match identifier_text(value, &|ident| context.normalize_ident(ident)) {
                    Some(text) => lit(text),
                    None => context.sql_to_expr(value.clone(), &DFSchema::empty())?,
                }
            };
            let name = name.map(|name| Column::from_name(name.to_ascii_lowercase()));
            planned.extend(name.map(Expr::Column));
            planned.push(value);
        }
        let source = context
            .context_provider()
            .get_table_function_source(function, planned)?;
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(arguments);
        let alias = match relation {
            TableFactor::Table { alias, .. } | TableFactor::Function { alias, .. } => alias,
            _ => None,
        };
        // Renaming would put a projection between a search and the WHERE that should apply before it.
        if alias
            .as_ref()
            .is_some_and(|alias| !alias.columns.is_empty())
        {
            return plan_err!("the alias of {function} cannot rename columns; do that in SELECT");
        }
        let unique = format!("{function}#{hash:016x}");
        let scan = relations::plan_scan(source, unique, TableReference::bare(function), alias)?;
        deferred::attach(scan, &queries)
    }
}
