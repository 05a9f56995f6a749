//! `ALTER TABLE .. RENAME TO`.

use datafusion::common::{TableReference, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::ObjectName;

use super::expressions;
use crate::catalog;
use crate::error::without_credentials;

pub(super) async fn run(
    state: &SessionState,
    from: ObjectName,
    to: ObjectName,
    if_exists: bool,
) -> Result<()> {
    let from = expressions::table_name(state, from)?;
    // A new name alone leaves the table in its schema.
    let to = match (expressions::table_name(state, to)?, from.clone()) {
        (TableReference::Bare { table }, TableReference::Partial { schema, .. }) => {
            TableReference::partial(schema, table)
        }
        (
            to,
            TableReference::Full {
                catalog, schema, ..
            },
        ) if to.catalog().is_none() => {
            TableReference::full(catalog, to.schema().unwrap_or(&schema), to.table())
        }
        (to, _) => to,
    };
    if let Some(path) = [&from, &to].iter().find(|it| catalog::is_path(it.table())) {
        let path = without_credentials(path.table());
        return plan_err!("RENAME TO takes names, not the path {path}");
    }
    let (old, new) = (from.table(), to.table());
    let source = catalog::find_schema(state, &from).await?;
    if catalog::branches::split(state, &from).is_some()
        && Box::pin(catalog::table(state, &from)).await.is_ok()
    {
        return plan_err!("'{from}' is a branch, which cannot be renamed");
    }
    let is_registered = catalog::is_registered(state, &from);
    let stored = match source {
        _ if is_registered => None,
        Some(schema) if schema.has_table(old).await? => Some(schema),
        Some(schema) if schema.has_view(old).await? => {
            return plan_err!("'{from}' is a persistent view; create it under the new name");
        }
        _ if if_exists => return Ok(()),
        _ => return plan_err!("table '{from}' not found"),
    };

    let target = catalog::find_schema(state, &to).await?;
    let is_taken = match &target {
        Some(schema) => schema.is_taken(new).await?,
        None => state.schema_for_ref(to.clone())?.table_exist(new),
    };
    if is_taken {
        return plan_err!("table '{to}' already exists");
    }
    match (stored, target) {
        (Some(source), Some(target)) => source.rename(old, &target, new).await,
        (Some(_), None) => {
            plan_err!("the schema of '{to}' is not stored, so it cannot take '{from}'")
        }
        (None, _) => rename_registered(state, &from, &to).await,
    }
}

/// Renames what the session holds: a view, or a temporary or external table.
async fn rename_registered(
    state: &SessionState,
    from: &TableReference,
    to: &TableReference,
) -> Result<()> {
    let source = state.schema_for_ref(from.clone())?;
    let target = state.schema_for_ref(to.clone())?;
    let Some(table) = source.table(from.table()).await? else {
        return plan_err!("table '{from}' not found");
    };
    target.register_table(to.table().to_owned(), table)?;
    if let Err(error) = source.deregister_table(from.table()) {
        target.deregister_table(to.table())?;
        return Err(error);
    }
    Ok(())
}
