//! Refuses the clauses that sqlparser accepts and DataFusion's planner drops without an error.
//!
//! Each node is destructured without `..`, so a field that sqlparser adds breaks the build. A field
//! bound to `_` is one that `SqlToRel` of DataFusion 54.2 obeys or refuses itself, one that records
//! only a spelling, or a hint that cannot change a result. Check them again on each upgrade.

mod columns;
mod definition;
mod expression;
mod query;
mod statement;
mod table;

use std::ops::ControlFlow;

use datafusion::common::not_impl_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    Expr, Query, Select, Statement, TableFactor, VisitMut, VisitorMut,
};

pub(super) use statement::{check_command, check_copy, check_explain, check_external_table};
pub(super) use table::check_table;

/// Checks every node of `tree`, which must be within the limits on depth. Where a small change to
/// the tree makes DataFusion obey a clause, it is made.
pub(super) fn check(state: &SessionState, tree: &mut impl VisitMut) -> Result<()> {
    match tree.visit(&mut Checker(state)) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(error) => Err(error),
    }
}

/// Fails with the name of the first clause that is present.
fn refuse(clauses: &[(bool, &str)]) -> Result<()> {
    match clauses.iter().find(|(is_present, _)| *is_present) {
        Some((_, clause)) => not_impl_err!("{clause} is not supported"),
        None => Ok(()),
    }
}

struct Checker<'a>(&'a SessionState);

fn flow(outcome: Result<()>) -> ControlFlow<DataFusionError> {
    outcome.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl VisitorMut for Checker<'_> {
    type Break = DataFusionError;

    fn pre_visit_statement(&mut self, statement: &mut Statement) -> ControlFlow<Self::Break> {
        flow(statement::check_statement(self.0, statement))
    }

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        flow(query::check_query(query))
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        flow(query::check_select(select))
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Self::Break> {
        flow(check_table(table))
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        super::parse::restore_json_arrow(expr);
        flow(expression::check_expr(self.0, expr))
    }
}
