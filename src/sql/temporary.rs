//! `CREATE TEMP TABLE`. The table is a dataset in a temporary folder, so every statement works on it.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{TableReference, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use lance::dataset::WriteMode;

use super::parse::CreateTable;
use super::{expressions, stack_guard, tables};
use crate::dml::WriteTarget;
use crate::error::without_credentials;
use crate::maintenance::drop::drop_table;
use crate::table::stores::{self, Location};
use crate::{LanceOptions, LanceTableProvider, catalog};

/// The location of the temporary table `name`, if there is one.
async fn find(state: &SessionState, name: &TableReference) -> Option<String> {
    if !catalog::is_registered(state, name) {
        return None;
    }
    let table = catalog::table(state, name).await.ok()?;
    let uri = table.table().uri();
    catalog::is_temporary(state, uri).then(|| uri.to_owned())
}

pub(super) async fn create(mut state: SessionState, table: CreateTable) -> Result<()> {
    let reference = expressions::table_name(&state, table.name.clone())?;
    let name = reference.table();
    if catalog::is_path(name) {
        let path = without_credentials(name);
        return plan_err!("CREATE TEMP TABLE takes a name, not the path {path}");
    }
    let stored = catalog::find_schema(&state, &reference).await?;
    let schema = state.schema_for_ref(reference.clone())?;
    let is_taken = match stored {
        Some(stored) => stored.is_taken(name).await?,
        None => schema.table_exist(name),
    };
    let (uri, mode) = match find(&state, &reference).await {
        Some(uri) if table.or_replace => (uri, WriteMode::Overwrite),
        _ if !is_taken => (catalog::temporary_uri(&state)?, WriteMode::Create),
        _ if table.if_not_exists => return Ok(()),
        Some(_) => return plan_err!("table '{reference}' already exists"),
        None => return plan_err!("'{reference}' already exists, and is no temporary table"),
    };

    let string_views = LanceOptions::of(state.config_options()).string_views;
    let (definition, rows) = tables::define(&mut state, table).await?;
    let target = WriteTarget {
        uri: uri.clone(),
        definition,
        mode,
    };
    let frame = stack_guard::frame(state, target.plan(rows)?)?;
    frame.collect().await?;
    let dataset = stores::open(&uri, &HashMap::new(), None).await?;
    let provider = LanceTableProvider::in_folder(dataset).with_string_views(string_views);
    if is_taken {
        schema.deregister_table(name)?;
    }
    let registered = schema.register_table(name.to_owned(), Arc::new(provider));
    registered.map(|_| ())
}

/// Drops `name` if it is a temporary table, and says whether it was.
pub(super) async fn drop(state: &SessionState, name: &TableReference) -> Result<bool> {
    let Some(uri) = find(state, name).await else {
        return Ok(false);
    };
    drop_table(&Location::resolve(&uri, &HashMap::new(), None).await?).await?;
    let schema = state.schema_for_ref(name.clone())?;
    schema.deregister_table(name.table()).map(|_| true)
}
