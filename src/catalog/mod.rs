//! Finds Lance tables by name: in folders that are schemas, among registered tables, and by path.

mod folder;
mod opened;
mod paths;
mod schema;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use datafusion::catalog::{CatalogProvider, SchemaProvider};
use datafusion::common::{TableReference, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use parking_lot::Mutex;

use folder::Folder;
use opened::OpenTables;
use paths::WithPaths;
pub(crate) use paths::is_path;
pub(crate) use schema::LanceSchema;

use crate::error::without_credentials;
use crate::{LanceOptions, LanceTableProvider};

/// What a session shares with its schemas. It is an extension of the session's configuration.
#[derive(Debug, Default)]
pub(crate) struct Shared {
    /// The Lance schemas, by catalog and name. The catalog cannot say which they are, because
    /// wrappers such as that of `enable_url_table` hide the type of a schema.
    schemas: Mutex<HashMap<(String, String), Weak<LanceSchema>>>,
    /// `lance.string_views`: a schema is not told which session asks for a table.
    string_views: Arc<AtomicBool>,
    /// The datasets that functions were given by a path that does not end in `.lance`.
    other_paths: OnceLock<OpenTables>,
}

fn shared(state: &SessionState) -> Arc<Shared> {
    state.config().get_extension().unwrap_or_default()
}

/// Passes the session's settings on to the tables that are opened from now on.
pub(crate) fn follow_settings(state: &SessionState) {
    let options = state.config_options().extensions.get::<LanceOptions>();
    let string_views = options.is_none_or(|options| options.string_views);
    shared(state)
        .string_views
        .store(string_views, Ordering::Relaxed);
}

/// The catalog and schema that `table` is in.
fn schema_key(state: &SessionState, table: &TableReference) -> (String, String) {
    let defaults = &state.config_options().catalog;
    (
        table
            .catalog()
            .unwrap_or(&defaults.default_catalog)
            .to_owned(),
        table
            .schema()
            .unwrap_or(&defaults.default_schema)
            .to_owned(),
    )
}

fn default_catalog(state: &SessionState) -> Option<Arc<dyn CatalogProvider>> {
    state
        .catalog_list()
        .catalog(&state.config_options().catalog.default_catalog)
}

fn with_paths(state: &SessionState, schema: Arc<dyn SchemaProvider>) -> Arc<dyn SchemaProvider> {
    let tables = OpenTables::new(state, HashMap::new());
    Arc::new(WithPaths { schema, tables })
}

/// Lets paths stand for tables, if the session has a default schema that can be replaced.
pub(crate) fn enable_paths(state: &SessionState) {
    let name = &state.config_options().catalog.default_schema;
    if let Some(catalog) = default_catalog(state)
        && let Some(schema) = catalog.schema(name)
        && let Err(error) = catalog.register_schema(name, with_paths(state, schema))
    {
        log::debug!("paths cannot stand for Lance tables in this session: {error}");
    }
}

/// Makes the folder at `location` the schema `name` of the default catalog.
pub(crate) async fn register_schema(
    state: &SessionState,
    name: &str,
    location: &str,
    storage_options: HashMap<String, String>,
) -> Result<()> {
    let defaults = &state.config_options().catalog;
    let Some(catalog) = default_catalog(state) else {
        return plan_err!(
            "the session has no catalog '{}' to add a schema to",
            defaults.default_catalog
        );
    };
    let folder = Folder::new(location, OpenTables::new(state, storage_options))?;
    let functions = state.table_functions().keys();
    let functions = functions.filter(|name| name.starts_with("lance_")).cloned();
    let schema = Arc::new(LanceSchema::open(folder, functions.collect()).await?);
    let mut served: Arc<dyn SchemaProvider> = schema.clone();
    if name == defaults.default_schema {
        served = with_paths(state, served);
    }
    catalog.register_schema(name, served)?;
    let key = (defaults.default_catalog.clone(), name.to_owned());
    shared(state)
        .schemas
        .lock()
        .insert(key, Arc::downgrade(&schema));
    Ok(())
}

/// The Lance schema that `table` is in, or would be created in.
pub(crate) fn lance_schema(
    state: &SessionState,
    table: &TableReference,
) -> Option<Arc<LanceSchema>> {
    shared(state)
        .schemas
        .lock()
        .get(&schema_key(state, table))?
        .upgrade()
}

/// Lists every Lance schema again, for a statement that shows their tables.
pub(crate) async fn refresh(state: &SessionState) -> Result<()> {
    let schemas: Vec<_> = shared(state)
        .schemas
        .lock()
        .values()
        .filter_map(Weak::upgrade)
        .collect();
    for schema in schemas {
        schema.refresh().await?;
    }
    Ok(())
}

/// The Lance table of that name, or at that path.
pub(crate) async fn table(
    state: &SessionState,
    name: &TableReference,
) -> Result<LanceTableProvider> {
    let shown = || without_credentials(&name.to_string());
    let found = state
        .schema_for_ref(name.clone())?
        .table(name.table())
        .await?;
    let found = found.ok_or_else(|| plan_datafusion_err!("table '{}' not found", shown()))?;
    let lance = found.downcast_ref::<LanceTableProvider>().cloned();
    lance.ok_or_else(|| plan_datafusion_err!("'{}' is not a Lance table", shown()))
}

/// The name that a function's argument means: that of a table spelled exactly so, a path, or a
/// name as SQL spells it, such as `sales."Orders"`.
pub(crate) fn name_from_text(state: &SessionState, text: &str) -> TableReference {
    let exact = TableReference::bare(text);
    let is_table = state
        .schema_for_ref(exact.clone())
        .is_ok_and(|schema| schema.table_exist(text));
    if is_table || is_path(text) {
        exact
    } else {
        TableReference::parse_str(text)
    }
}

/// In a function, any text with a slash that names no table is a path.
pub(crate) async fn table_from_text(
    state: &SessionState,
    text: &str,
) -> Result<LanceTableProvider> {
    let name = name_from_text(state, text);
    if !text.contains('/') || is_path(text) || is_registered(state, &name) {
        return table(state, &name).await;
    }
    let shared = shared(state);
    let tables = (shared.other_paths).get_or_init(|| OpenTables::new(state, HashMap::new()));
    tables.at_path(text).await
}

/// Whether `name` is that of a provider that the session holds, as opposed to one it has to open.
pub(crate) fn is_registered(state: &SessionState, name: &TableReference) -> bool {
    match lance_schema(state, name) {
        Some(schema) => schema.registered().table_exist(name.table()),
        None => state
            .schema_for_ref(name.clone())
            .is_ok_and(|schema| schema.table_exist(name.table())),
    }
}
