//! A [`Folder`] as a DataFusion schema.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::catalog::{MemTable, MemorySchemaProvider, SchemaProvider, TableProvider};
use datafusion::common::{exec_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::TableType;
use parking_lot::Mutex;

use super::Folder;
use crate::LanceTableProvider;
use crate::forward::forward_async;

/// Serves each dataset of a folder as it is when a statement is planned. Views and tables that
/// were registered live beside them, in memory, and come first.
#[derive(Debug)]
pub(crate) struct LanceSchema {
    folder: Folder,
    registered: MemorySchemaProvider,
    /// The names of the `lance_*` table functions.
    functions: BTreeSet<String>,
    /// The tables last seen in a bucket, for the questions that DataFusion asks synchronously.
    seen: Mutex<BTreeSet<String>>,
}

impl LanceSchema {
    pub(super) async fn open(folder: Folder, functions: BTreeSet<String>) -> Result<Self> {
        let schema = Self {
            folder,
            functions,
            registered: MemorySchemaProvider::new(),
            seen: Mutex::default(),
        };
        schema.refresh().await?;
        Ok(schema)
    }

    pub(crate) fn folder(&self) -> &Folder {
        &self.folder
    }

    /// The views, external tables and registered providers.
    pub(crate) fn registered(&self) -> &MemorySchemaProvider {
        &self.registered
    }

    pub(crate) async fn refresh(&self) -> Result<()> {
        let names = self.folder.list().await?;
        *self.seen.lock() = names.into_iter().collect();
        Ok(())
    }

    pub(crate) fn note(&self, name: &str, exists: bool) {
        let mut seen = self.seen.lock();
        match exists {
            true => seen.insert(name.to_owned()),
            false => seen.remove(name),
        };
    }

    /// Deletes a dataset of the folder.
    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        self.folder.delete(name).await?;
        self.note(name, false);
        Ok(())
    }

    async fn find(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if let Some(table) = self.registered.table(name).await? {
            return Ok(Some(table));
        }
        // DataFusion looks up a table function's name as a table's too, which costs a request.
        if self.functions.contains(name) && !self.is_dataset(name) {
            return Ok(None);
        }
        let table = self.folder.open(name).await?;
        self.note(name, table.is_some());
        Ok(table.map(|table| Arc::new(table) as _))
    }

    // Opens nothing, so that one damaged table does not break SHOW TABLES.
    async fn find_type(&self, name: &str) -> Result<Option<TableType>> {
        let registered = self.registered.table_type(name).await?;
        Ok(registered.or_else(|| self.is_dataset(name).then_some(TableType::Base)))
    }

    fn is_dataset(&self, name: &str) -> bool {
        let found = self.folder.contains_now(name);
        found.unwrap_or_else(|| self.seen.lock().contains(name))
    }
}

impl SchemaProvider for LanceSchema {
    fn table_names(&self) -> Vec<String> {
        let mut names = match self.folder.list_now() {
            Some(names) => names.into_iter().collect(),
            None => self.seen.lock().clone(),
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
        let is_same =
            lance.is_some_and(|lance| self.folder.is_place_of(&name, lance.table().uri()));
        if !is_same && self.is_dataset(&name) {
            return exec_err!("table '{name}' already exists");
        }
        self.registered.register_table(name, table)
    }

    fn deregister_table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let removed = self.registered.deregister_table(name)?;
        if removed.is_none() && self.is_dataset(name) {
            let message = format!(
                "'{name}' is a dataset in the schema's folder: run DROP TABLE or CREATE OR REPLACE TABLE through `lance_sql`"
            );
            // DataFusion's DROP TABLE discards this error, and says that there is no such table.
            log::warn!("{message}");
            return plan_err!("{message}");
        }
        Ok(removed)
    }

    fn table_exist(&self, name: &str) -> bool {
        self.registered.table_exist(name) || self.is_dataset(name)
    }
}
