//! `lance_changes`. Its columns are those of the table, so `lance_sql` opens that before planning
//! starts. The versions are looked up each time the query runs.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Fields, SchemaRef};
use datafusion::catalog::{Session, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Column, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType, lit};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::sql::sqlparser::ast::{self, TableFactor, TableVersion};
use futures::FutureExt;

use super::arguments::Arguments;
use super::{call, identifier_text, session_state, split};
use crate::error::without_credentials;
use crate::forward::forward_async;
use crate::history::{ChangeQuery, can_prune, change_schema};
use crate::sql::{expressions, versions};
use crate::table::QueryGuard;
use crate::{LanceTableProvider, catalog};

pub(super) const NAME: &str = "lance_changes";

/// The arguments of one call.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::sql) struct ChangesCall {
    table: String,
    /// `None` is version 0, from before the table had rows.
    from: Option<TableVersion>,
    /// `None` is the latest.
    to: Option<TableVersion>,
    with_row_id: bool,
}

/// The table and the columns of each call in a statement.
struct OpenedCalls(HashMap<ChangesCall, (LanceTableProvider, Fields)>);

impl ChangesCall {
    /// The call that `relation` is. Wrong arguments are left for the planner to report.
    pub(in crate::sql) fn of(state: &SessionState, relation: &TableFactor) -> Option<Self> {
        let (_, arguments) = call(relation).filter(|(function, _)| *function == NAME)?;
        let mut planned = Vec::new();
        for argument in arguments {
            let (name, value) = split(argument)?;
            let name = name.map(|name| Column::from_name(name.to_ascii_lowercase()));
            planned.extend(name.map(Expr::Column));
            let text = identifier_text(value, &|ident| expressions::name(state, ident));
            planned.push(match text {
                Some(text) => lit(text),
                None => lit(expressions::constant(state, value).ok()?),
            });
        }
        Self::bind(&planned).ok()
    }

    /// Opens the tables of `calls` for the statement that `state` is about to plan.
    pub(in crate::sql) async fn open(state: &mut SessionState, calls: Vec<Self>) -> Result<()> {
        let mut opened = HashMap::new();
        for call in calls {
            let table = catalog::table_from_text(state, &call.table).await?;
            let last = match &call.to {
                Some(clause) => versions::checkout(state, table.clone(), clause).await?,
                None => table.clone(),
            };
            opened.insert(call, (table, last.table().schema().fields().clone()));
        }
        if !opened.is_empty() {
            let opened = Arc::new(OpenedCalls(opened));
            state.config_mut().set_extension(opened);
        }
        Ok(())
    }

    fn bind(given: &[Expr]) -> Result<Self> {
        let parameters = ["table", "from_version", "to_version", "with_row_id"];
        let given = Arguments::bind(NAME, &parameters, 3, given)?;
        let table = given.required_text("table")?;
        let from = given.value("from_version");
        let from =
            from.ok_or_else(|| plan_datafusion_err!("{NAME} needs the argument from_version"))?;
        let is_zero = matches!(given.count("from_version"), Ok(Some(0)));
        let to = given.value("to_version");
        Ok(Self {
            table,
            from: (!is_zero)
                .then(|| clause("from_version", from))
                .transpose()?,
            to: to.map(|to| clause("to_version", to)).transpose()?,
            with_row_id: given.flag("with_row_id")?.unwrap_or(false),
        })
    }

    fn opened(&self, session: &dyn Session) -> Result<(LanceTableProvider, Fields)> {
        let opened = session.config().get_extension::<OpenedCalls>();
        if let Some(found) = opened.as_ref().and_then(|opened| opened.0.get(self)) {
            return Ok(found.clone());
        }
        // The lookup of a registered provider does no I/O, so its future is ready at once.
        let state = session_state(session)?;
        let reference = catalog::name_from_text(state, &self.table);
        let found = catalog::is_registered(state, &reference)
            .then(|| catalog::table(state, &reference).now_or_never());
        let Some(table) = found.flatten().transpose()? else {
            return plan_err!(
                "'{}' is not a registered table. For the changes of a path or a table of a folder, run the query through `lance_sql`",
                without_credentials(&self.table)
            );
        };
        let columns = table.table().schema().fields().clone();
        Ok((table, columns))
    }
}

/// The version clause that means the same as an argument.
fn clause(name: &str, value: &ScalarValue) -> Result<TableVersion> {
    let text = |value: &ScalarValue| {
        let text = value.cast_to(&DataType::Utf8).ok()?;
        text.try_as_str().flatten().map(str::to_owned)
    };
    let string = |text: String| ast::Expr::value(ast::Value::SingleQuotedString(text));
    let found = match value.data_type() {
        DataType::Timestamp(..) | DataType::Date32 | DataType::Date64 => {
            text(value).map(string).map(TableVersion::TimestampAsOf)
        }
        given if given.is_string() => text(value).map(string).map(TableVersion::VersionAsOf),
        given if given.is_integer() => {
            let digits = text(value).filter(|digits| !digits.starts_with(['-', '0']));
            let number = digits.map(|digits| ast::Expr::value(ast::Value::Number(digits, false)));
            number.map(TableVersion::VersionAsOf)
        }
        _ => None,
    };
    found.ok_or_else(|| {
        plan_datafusion_err!(
            "argument {name} of {NAME} must be a version, a tag in quotes or a timestamp"
        )
    })
}

#[derive(Debug)]
pub(super) struct ChangesFunction;

impl TableFunctionImpl for ChangesFunction {
    fn call_with_args(&self, given: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let call = ChangesCall::bind(given.exprs())?;
        let (table, columns) = call.opened(given.session())?;
        Ok(Arc::new(ChangesTable {
            schema: change_schema(&columns, call.with_row_id)?,
            call,
            table,
            columns,
        }))
    }
}

struct ChangesTable {
    call: ChangesCall,
    table: LanceTableProvider,
    columns: Fields,
    schema: SchemaRef,
}

impl std::fmt::Debug for ChangesTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{NAME}({})", without_credentials(&self.call.table))
    }
}

impl TableProvider for ChangesTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = filters.iter().map(|filter| match can_prune(filter) {
            true => TableProviderFilterPushDown::Inexact,
            false => TableProviderFilterPushDown::Unsupported,
        });
        Ok(support.collect())
    }

    forward_async!(ChangesTable::plan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}

impl ChangesTable {
    async fn plan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let state = session_state(session)?;
        let old = match &self.call.from {
            Some(clause) => Some(versions::dataset_at(state, &self.table, clause).await?),
            None => None,
        };
        let (new, guard) = match &self.call.to {
            Some(clause) => {
                let new = versions::dataset_at(state, &self.table, clause).await?;
                (new, QueryGuard::default())
            }
            None => {
                let (snapshot, guard) = self.table.table().snapshot(session).await?;
                (snapshot.dataset, guard)
            }
        };
        let query = ChangeQuery {
            source: self.table.source(),
            old,
            new,
            guard,
            columns: &self.columns,
            with_row_id: self.call.with_row_id,
        };
        Box::pin(query.plan(state, projection, filters)).await
    }
}
