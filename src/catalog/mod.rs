//! Finds Lance tables by name: in stored catalogs, among registered tables, and by path.
//!
//! A stored [`Catalog`] is a `directory` or a `rest` server. Its root and each of its schemas is a
//! [`LanceSchema`], and `list` gives them their names in a session.

pub(crate) mod branches;
mod client;
mod directory;
mod folder;
mod list;
mod manifest;
mod opened;
mod paths;
mod rest;
mod schema;
mod stored;
mod temporary;
mod view_files;
mod views;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use datafusion::catalog::{CatalogProvider, SchemaProvider};
use datafusion::common::{TableReference, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use parking_lot::Mutex;

pub(crate) use client::Server;
use directory::Directory;
use folder::Folder;
pub(crate) use list::{detach, install as install_list, is_attached};
use opened::OpenTables;
use paths::WithPaths;
pub(crate) use paths::is_path;
use rest::RestCatalog;
pub(crate) use schema::LanceSchema;
use schema::Mounted;
use stored::Catalog;
pub(crate) use temporary::{is_temporary, temporary_uri};
pub(crate) use view_files::StoredView;
pub(crate) use views::{check_view, plan_views_with, view_scope};

use crate::error::without_credentials;
use crate::{LanceOptions, LanceTableProvider};

/// The name of the root of an attached catalog.
const ROOT_SCHEMA: &str = "public";

/// What a session shares with its schemas. It is an extension of the session's configuration.
#[derive(Debug, Default)]
pub(crate) struct Shared {
    /// The roots of the stored catalogs, by catalog and name. The catalog cannot say which they are, because
    /// wrappers such as that of `enable_url_table` hide the type of a schema.
    schemas: Mutex<HashMap<(String, String), Weak<LanceSchema>>>,
    /// `lance.string_views`: a schema is not told which session asks for a table.
    string_views: Arc<AtomicBool>,
    /// The datasets that functions were given by a path that does not end in `.lance`.
    other_paths: OnceLock<OpenTables>,
    catalogs: Mutex<Weak<list::Catalogs>>,
    planner: Arc<views::Planner>,
    view_scope: Option<String>,
    temporary: Mutex<Option<temporary::TemporaryFolder>>,
}

impl Shared {
    fn remember(&self, root: &Arc<LanceSchema>) {
        let key = (root.catalog_name().to_owned(), root.name().to_owned());
        self.schemas.lock().insert(key, Arc::downgrade(root));
    }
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
    let stored = Arc::new(Directory::new(folder));
    let root = mount(state, stored, &defaults.default_catalog, name);
    root.refresh().await?;
    let is_default = name == defaults.default_schema;
    let mut served: Arc<dyn SchemaProvider> = root.clone();
    if is_default {
        served = with_paths(state, served);
    }
    catalog.register_schema(name, served)?;
    shared(state).remember(&root);
    if is_default {
        list::mount_root(state, &root)?;
        // A damaged manifest must not keep the root's tables from being used.
        if let Err(error) = refresh_below(&root).await {
            log::warn!("the schemas of a folder cannot be listed: {error}");
        }
    }
    Ok(())
}

fn mount(
    state: &SessionState,
    catalog: Arc<dyn Catalog>,
    catalog_name: &str,
    root_name: &str,
) -> Arc<LanceSchema> {
    let functions = state.table_functions().keys();
    let functions = functions.filter(|name| name.starts_with("lance_")).cloned();
    LanceSchema::root(Mounted {
        catalog,
        catalog_name: catalog_name.to_owned(),
        root_name: root_name.to_owned(),
        functions: functions.collect(),
        planner: Arc::clone(&shared(state).planner),
        paths: Some(Arc::new(OpenTables::new(state, HashMap::new()))),
        within: Vec::new(),
    })
}

/// The root of a catalog that is to be called `name`: a folder, or with a `server` a namespace there.
pub(crate) async fn open_root(
    state: &SessionState,
    name: &str,
    location: &str,
    server: Option<Server>,
    storage_options: HashMap<String, String>,
) -> Result<Arc<LanceSchema>> {
    let tables = OpenTables::new(state, storage_options);
    let catalog: Arc<dyn Catalog> = match server {
        Some(server) => Arc::new(RestCatalog::connect(server, location, tables).await?),
        None if location.is_empty() => {
            return plan_err!("the location of a folder cannot be empty");
        }
        None => Arc::new(Directory::new(Folder::new(location, tables)?)),
    };
    Ok(mount(state, catalog, name, ROOT_SCHEMA))
}

/// Adds the catalog of `root` to the session, if it can be listed.
pub(crate) async fn attach(state: &SessionState, root: &Arc<LanceSchema>) -> Result<()> {
    root.refresh().await?;
    root.refresh_children().await?;
    list::attach_root(state, root)
}

/// The Lance schema that `table` is in, or would be created in, among those that have been seen.
pub(crate) fn lance_schema(
    state: &SessionState,
    table: &TableReference,
) -> Option<Arc<LanceSchema>> {
    let key = schema_key(state, table);
    let root = shared(state)
        .schemas
        .lock()
        .get(&key)
        .and_then(Weak::upgrade);
    root.or_else(|| list::catalogs(state)?.stored_schema(&key.0, &key.1))
}

/// The root of the stored catalog that has the schema of `table`, or would get it.
pub(crate) fn root_of(state: &SessionState, table: &TableReference) -> Option<Arc<LanceSchema>> {
    let (catalogs, (catalog, schema)) = (list::catalogs(state)?, schema_key(state, table));
    catalogs
        .root(&catalog)
        .filter(|_| !catalogs.is_hidden(&catalog, &schema))
}

/// Like [`lance_schema`], but it also finds a schema that another session has just created.
pub(crate) async fn find_schema(
    state: &SessionState,
    table: &TableReference,
) -> Result<Option<Arc<LanceSchema>>> {
    if let Some(known) = lance_schema(state, table) {
        return Ok(Some(known));
    }
    let Some(root) = root_of(state, table) else {
        return Ok(None);
    };
    root.refresh_children().await?;
    Ok(lance_schema(state, table))
}

async fn refresh_below(root: &LanceSchema) -> Result<()> {
    root.refresh_children().await?;
    for schema in root.children() {
        schema.refresh().await?;
    }
    Ok(())
}

/// Lists every Lance schema again, for a statement that shows their tables.
pub(crate) async fn refresh(state: &SessionState) -> Result<()> {
    let roots: Vec<_> = shared(state)
        .schemas
        .lock()
        .values()
        .filter_map(Weak::upgrade)
        .collect();
    for root in roots {
        root.refresh().await?;
    }
    let roots = list::catalogs(state).map(|catalogs| catalogs.roots());
    for root in roots.unwrap_or_default() {
        refresh_below(&root).await?;
    }
    Ok(())
}

/// The Lance table of that name, or at that path.
pub(crate) async fn table(
    state: &SessionState,
    name: &TableReference,
) -> Result<LanceTableProvider> {
    find_schema(state, name).await?;
    if let Some((table, branch)) = branches::split(state, name) {
        return branches::owner(state, &table).await?.branch(branch).await;
    }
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
        branches::long_name(text).unwrap_or_else(|| TableReference::parse_str(text))
    }
}

/// In a function, any text with a slash that names no table is a path.
pub(crate) async fn table_from_text(
    state: &SessionState,
    text: &str,
) -> Result<LanceTableProvider> {
    let name = name_from_text(state, text);
    let is_branch = name.schema().is_some() && name.table().starts_with(branches::PREFIX);
    if is_branch || !text.contains('/') || is_path(text) || is_registered(state, &name) {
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
