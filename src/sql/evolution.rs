//! Runs a statement WITH SCHEMA EVOLUTION. Like `ALTER TABLE`, it is DDL and takes effect at once.

use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::Statement;

use super::{maintenance, stack_guard};
use crate::catalog;
use crate::dml::{LoadClauses, SCHEMA_EVOLUTION};

pub(super) fn evolves_schema(statement: &Statement) -> bool {
    match statement {
        Statement::Explain(explain) => evolves_schema(&explain.statement),
        Statement::Statement(inner) => LoadClauses::names(inner).contains(&SCHEMA_EVOLUTION),
        _ => false,
    }
}

pub(super) async fn run(
    context: &SessionContext,
    state: SessionState,
    plan: LogicalPlan,
) -> Result<DataFrame> {
    let change = match &plan {
        LogicalPlan::Analyze(analyze) => &*analyze.input,
        other => other,
    };
    let LogicalPlan::Dml(change) = change else {
        return stack_guard::frame(state, plan);
    };
    let name = change.table_name.clone();
    let result = stack_guard::frame(state, plan)?.collect().await?;
    // In the statement's own state, a branch would look registered.
    let state = context.state();
    if catalog::is_registered(&state, &name) {
        let table = catalog::table(&state, &name).await?;
        maintenance::register_again(&state, &name, table).await?;
    }
    context.read_batches(result)
}
