//! The root of a stored [`Catalog`], or one of its schemas, as a DataFusion schema.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use datafusion::catalog::{MemTable, MemorySchemaProvider, SchemaProvider, TableProvider};
use datafusion::common::{exec_err, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::TableType;
use parking_lot::Mutex;

use super::folder::Folder;
use super::opened::OpenTables;
use super::paths::is_path;
use super::stored::{Catalog, TableId, TablePlace};
use super::view_files::{StoredView, ViewHeader};
use super::views::{BrokenView, Planner};
use crate::LanceTableProvider;
use crate::forward::forward_async;
use crate::maintenance::vacuum::Removed;

/// A stored catalog as one session has it. Its schemas share this.
#[derive(Debug, Clone)]
pub(super) struct Mounted {
    pub(super) catalog: Arc<dyn Catalog>,
    pub(super) catalog_name: String,
    pub(super) root_name: String,
    /// The names of the `lance_*` table functions.
    pub(super) functions: BTreeSet<String>,
    pub(super) planner: Arc<Planner>,
    /// The datasets that were named by path, since any of its schemas can become the default.
    /// `None` inside a persistent view.
    pub(super) paths: Option<Arc<OpenTables>>,
    /// The persistent views that are being planned, each inside the one before it.
    pub(super) within: Vec<(Option<String>, String)>,
}

/// Serves each stored table and view as it is when a statement is planned. Views and tables that
/// were registered live beside them, in memory, and come first.
#[derive(Debug)]
pub(crate) struct LanceSchema {
    mounted: Arc<Mounted>,
    /// `None` for the root.
    stored_name: Option<String>,
    registered: MemorySchemaProvider,
    /// The tables and views last seen, for the questions that DataFusion asks synchronously.
    seen: Mutex<BTreeMap<String, TableType>>,
    /// The schemas last seen below the root.
    children: Mutex<BTreeMap<String, Arc<Self>>>,
}

impl LanceSchema {
    fn new(mounted: Arc<Mounted>, stored_name: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            mounted,
            stored_name,
            registered: MemorySchemaProvider::new(),
            seen: Mutex::default(),
            children: Mutex::default(),
        })
    }

    pub(super) fn root(mounted: Mounted) -> Arc<Self> {
        Self::new(Arc::new(mounted), None)
    }

    pub(crate) fn catalog_name(&self) -> &str {
        &self.mounted.catalog_name
    }

    pub(crate) fn name(&self) -> &str {
        (self.stored_name.as_ref()).unwrap_or(&self.mounted.root_name)
    }

    pub(crate) fn is_root(&self) -> bool {
        self.stored_name.is_none()
    }

    /// The views, temporary and external tables, and registered providers.
    pub(crate) fn registered(&self) -> &MemorySchemaProvider {
        &self.registered
    }

    fn catalog(&self) -> &dyn Catalog {
        self.mounted.catalog.as_ref()
    }

    fn id<'a>(&'a self, name: &'a str) -> TableId<'a> {
        let schema = self.stored_name.as_deref();
        TableId { schema, name }
    }

    /// The folder in which the table `NAME` is `NAME.lance`, if this is its schema.
    fn root_folder(&self) -> Option<&Folder> {
        self.catalog().folder().filter(|_| self.is_root())
    }

    /// Whether its folder is a local one that has yet to be made.
    pub(crate) fn lacks_folder(&self) -> bool {
        let local = self.catalog().folder().and_then(Folder::local);
        local.is_some_and(|folder| !folder.exists())
    }

    fn shares_catalog(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.mounted, &other.mounted)
    }

    pub(super) fn child(&self, name: &str) -> Option<Arc<Self>> {
        self.children.lock().get(name).cloned()
    }

    pub(crate) fn children(&self) -> Vec<Arc<Self>> {
        self.children.lock().values().cloned().collect()
    }

    /// Lists the schemas below the root again.
    pub(crate) async fn refresh_children(&self) -> Result<()> {
        let names = self.catalog().schemas().await?;
        let mut children = self.children.lock();
        let mut known = std::mem::take(&mut *children);
        for name in names {
            let new = || Self::new(Arc::clone(&self.mounted), Some(name.clone()));
            let child = known.remove(&name).unwrap_or_else(new);
            children.entry(name).or_insert(child);
        }
        Ok(())
    }

    /// Returns false if the schema exists.
    pub(crate) async fn create_child(&self, name: &str) -> Result<bool> {
        let created = self.catalog().create_schema(name).await?;
        self.refresh_children().await?;
        Ok(created)
    }

    /// Drops `child`, and with `cascade` all that it holds.
    pub(crate) async fn drop_child(&self, child: &Self, cascade: bool) -> Result<()> {
        let (catalog, name) = (self.catalog(), child.name());
        if catalog.has_nested_schemas(name).await? {
            return plan_err!("schema '{name}' holds namespaces; drop them where they were made");
        }
        let (tables, views) = (
            catalog.tables(Some(name), true).await?,
            child.views().await?,
        );
        let registered = child.registered.table_names();
        let first = tables.first().or(views.first()).or(registered.first());
        if let Some(first) = first.filter(|_| !cascade) {
            return plan_err!(
                "schema '{name}' is not empty: it holds '{first}'; CASCADE drops all that it holds"
            );
        }
        child.delete_all(tables).await?;
        for view in &views {
            child.delete_view(view).await?;
        }
        catalog.drop_schema(name).await?;
        self.children.lock().remove(name);
        Ok(())
    }

    /// A table that has shallow clones among `tables` can be dropped only after them.
    async fn delete_all(&self, mut tables: Vec<String>) -> Result<()> {
        loop {
            let (mut left, mut refusal) = (Vec::new(), None);
            for table in &tables {
                if let Err(error) = self.delete(table).await {
                    left.push(table.clone());
                    refusal = Some(error);
                }
            }
            match refusal {
                None => return Ok(()),
                Some(error) if left.len() == tables.len() => return Err(error),
                Some(_) => tables = left,
            }
        }
    }

    async fn views(&self) -> Result<Vec<String>> {
        match self.catalog().folder() {
            Some(folder) => folder.views(self.stored_name.as_deref()).await,
            None => Ok(Vec::new()),
        }
    }

    pub(crate) async fn refresh(&self) -> Result<()> {
        let schema = self.stored_name.as_deref();
        let tables = self.catalog().tables(schema, false).await?;
        let views = self.views().await?;
        let views = views.into_iter().map(|name| (name, TableType::View));
        let tables = tables.into_iter().map(|name| (name, TableType::Base));
        *self.seen.lock() = views.chain(tables).collect();
        Ok(())
    }

    fn note(&self, name: &str, found: Option<TableType>) {
        let mut seen = self.seen.lock();
        match found {
            Some(kind) => seen.insert(name.to_owned(), kind),
            None => seen.remove(name),
        };
    }

    /// Whether a table of that name is stored, even if it is too damaged to open.
    pub(crate) async fn has_table(&self, name: &str) -> Result<bool> {
        self.catalog().contains(self.id(name)).await
    }

    /// Whether a persistent view of that name is stored.
    pub(crate) async fn has_view(&self, name: &str) -> Result<bool> {
        Ok(self.view_file(name).await?.is_some())
    }

    /// Whether anything has that name, be it stored or registered.
    pub(crate) async fn is_taken(&self, name: &str) -> Result<bool> {
        Ok(self.registered.table_exist(name)
            || self.has_table(name).await?
            || self.has_view(name).await?)
    }

    /// Where to write the table `name`. [`Self::publish`] has to follow the write.
    pub(crate) async fn place(&self, name: &str) -> Result<TablePlace> {
        self.catalog().place(self.id(name)).await
    }

    pub(crate) async fn publish(&self, name: &str, place: &TablePlace) -> Result<()> {
        self.catalog().publish(self.id(name), place).await?;
        self.note(name, Some(TableType::Base));
        Ok(())
    }

    /// Deletes a stored table.
    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        self.catalog().delete(self.id(name)).await?;
        self.note(name, None);
        Ok(())
    }

    /// Finishes the DROP TABLE statements that were killed in the folder.
    pub(crate) async fn clear_dropped(&self) -> Result<()> {
        match self.catalog().folder() {
            Some(folder) => folder.clear_dropped().await,
            None => Ok(()),
        }
    }

    /// Clears what a killed statement left in the place of the table `name`, if it does not exist.
    pub(crate) async fn clear_remains(
        &self,
        name: &str,
        unverified: bool,
    ) -> Result<Option<Removed>> {
        match self.root_folder() {
            Some(folder) => folder.clear_remains(name, unverified).await,
            None => Ok(None),
        }
    }

    /// For `DROP TABLE IF EXISTS` of a table that does not exist: frees its place and its name.
    pub(crate) async fn release(&self, name: &str) -> Result<()> {
        match self.root_folder() {
            Some(folder) => folder.clear_remains(name, false).await.map(drop),
            None => self.delete(name).await,
        }
    }

    /// Gives a stored table the name `to` in `schema`.
    pub(crate) async fn rename(&self, name: &str, schema: &Self, to: &str) -> Result<()> {
        if !self.shares_catalog(schema) {
            return plan_err!(
                "a table cannot move to another folder or server; copy it with CREATE TABLE .. AS"
            );
        }
        self.catalog().rename(self.id(name), schema.id(to)).await?;
        self.note(name, None);
        schema.note(to, Some(TableType::Base));
        Ok(())
    }

    fn view_folder(&self) -> Result<&Folder> {
        let none = || plan_datafusion_err!("a REST namespace cannot store a view");
        self.catalog().folder().ok_or_else(none)
    }

    async fn view_file(&self, name: &str) -> Result<Option<bytes::Bytes>> {
        match self.catalog().folder() {
            Some(folder) => folder.read_view(self.id(name)).await,
            None => Ok(None),
        }
    }

    /// The header of a new view in this schema, for a session whose default schema is `default`.
    pub(crate) fn view_header(&self, default: Option<&Self>) -> Result<ViewHeader> {
        self.view_folder()?;
        let default = default.filter(|default| self.shares_catalog(default));
        let (catalog, root) = (self.catalog_name(), &self.mounted.root_name);
        Ok(ViewHeader::new(
            catalog,
            root,
            default.unwrap_or(self).name(),
        ))
    }

    /// Plans `view` as it would be planned if it were stored under `name`.
    pub(crate) async fn plan_view(
        &self,
        name: &str,
        view: StoredView,
    ) -> Result<Arc<dyn TableProvider>> {
        let mounted = &self.mounted;
        mounted.planner.plan(mounted, self.id(name), view).await
    }

    /// Returns false if the view exists and is not to be replaced.
    pub(crate) async fn write_view(
        &self,
        name: &str,
        view: &StoredView,
        replace: bool,
    ) -> Result<bool> {
        let folder = self.view_folder()?;
        if let Some(schema) = &self.stored_name
            && !self.catalog().schemas().await?.contains(schema)
        {
            return plan_err!("schema '{schema}' does not exist");
        }
        let written = folder.write_view(self.id(name), view, replace).await?;
        self.note(name, Some(TableType::View));
        Ok(written)
    }

    pub(crate) async fn delete_view(&self, name: &str) -> Result<()> {
        self.view_folder()?.delete_view(self.id(name)).await?;
        self.note(name, None);
        Ok(())
    }

    async fn open_view(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let Some(file) = self.view_file(name).await? else {
            return Ok(None);
        };
        let (sql, planned) = match StoredView::decode(&file) {
            Ok(view) => (Some(view.sql.clone()), self.plan_view(name, view).await),
            Err(error) => (None, Err(error)),
        };
        Ok(Some(match planned {
            Ok(view) => view,
            Err(error) => Arc::new(BrokenView::new(self.id(name), sql, &error)),
        }))
    }

    async fn find(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if let Some(table) = self.registered.table(name).await? {
            return Ok(Some(table));
        }
        if let Some(paths) = self.mounted.paths.as_ref().filter(|_| is_path(name)) {
            return Ok(Some(Arc::new(paths.at_path(name).await?)));
        }
        // DataFusion looks up a table function's name as a table's too, which costs a request.
        if self.mounted.functions.contains(name) && self.stored_type(name).is_none() {
            return Ok(None);
        }
        let found = match self.catalog().open(self.id(name)).await? {
            Some(table) => Some(Arc::new(table) as Arc<dyn TableProvider>),
            None => Box::pin(self.open_view(name)).await?,
        };
        self.note(name, found.as_ref().map(|table| table.table_type()));
        Ok(found)
    }

    // Opens nothing, so that one damaged table does not break SHOW TABLES.
    async fn find_type(&self, name: &str) -> Result<Option<TableType>> {
        let registered = self.registered.table_type(name).await?;
        Ok(registered.or_else(|| self.stored_type(name)))
    }

    fn stored_type(&self, name: &str) -> Option<TableType> {
        let now = self.root_folder().and_then(|folder| {
            Some((
                folder.contains_now(name)?,
                folder.has_view_now(self.id(name))?,
            ))
        });
        match now {
            Some((true, _)) => Some(TableType::Base),
            Some((false, is_view)) => is_view.then_some(TableType::View),
            None => self.seen.lock().get(name).copied(),
        }
    }
}

impl SchemaProvider for LanceSchema {
    fn table_names(&self) -> Vec<String> {
        let now = self
            .root_folder()
            .and_then(|folder| Some([folder.list_now()?, folder.views_now(None)?].concat()));
        let mut names: BTreeSet<_> = match now {
            Some(names) => names.into_iter().collect(),
            None => self.seen.lock().keys().cloned().collect(),
        };
        names.extend(self.registered.table_names());
        names.into_iter().collect()
    }

    forward_async!(LanceSchema::find as table<'a>(name: &'a str) -> Result<Option<Arc<dyn TableProvider>>>);

    forward_async!(LanceSchema::find_type as table_type<'a>(name: &'a str) -> Result<Option<TableType>>);

    fn register_table(
        &self,
        name: String,
        table: Arc<dyn TableProvider>,
    ) -> Result<Option<Arc<dyn TableProvider>>> {
        // This is how DataFusion's CREATE TABLE arrives. Its rows would vanish with the session.
        if table.is::<MemTable>() {
            return plan_err!(
                "a Lance schema holds no in-memory tables: run CREATE TABLE through `lance_sql`, or register '{name}' in another schema"
            );
        }
        // CREATE EXTERNAL TABLE may just have made the dataset of that name.
        let lance = table.downcast_ref::<LanceTableProvider>();
        let is_same = (lance.zip(self.root_folder()))
            .is_some_and(|(lance, folder)| folder.is_place_of(&name, lance.table().uri()));
        if !is_same && self.stored_type(&name).is_some() {
            return exec_err!("table '{name}' already exists");
        }
        self.registered.register_table(name, table)
    }

    fn deregister_table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let removed = self.registered.deregister_table(name)?;
        let message = match self.stored_type(name).filter(|_| removed.is_none()) {
            None => return Ok(removed),
            Some(TableType::View) => format!(
                "'{name}' is a persistent view: run DROP VIEW or CREATE OR REPLACE PERSISTENT VIEW through `lance_sql`"
            ),
            Some(_) => format!(
                "'{name}' is a dataset in the schema's folder: run DROP TABLE or CREATE OR REPLACE TABLE through `lance_sql`"
            ),
        };
        // DataFusion's DROP TABLE discards this error, and says that there is no such table.
        log::warn!("{message}");
        plan_err!("{message}")
    }

    fn table_exist(&self, name: &str) -> bool {
        self.registered.table_exist(name) || self.stored_type(name).is_some()
    }
}
