//! What a folder, a bucket and a REST namespace have in common.

use std::collections::HashMap;
use std::fmt;

use datafusion::error::Result;
use futures::future::BoxFuture;

use super::folder::Folder;
use crate::LanceTableProvider;

pub(super) type Pending<'a, T> = BoxFuture<'a, Result<T>>;

/// Names a table or a view within its catalog.
#[derive(Clone, Copy)]
pub(super) struct TableId<'a> {
    /// `None` for the catalog's root.
    pub(super) schema: Option<&'a str>,
    pub(super) name: &'a str,
}

impl fmt::Display for TableId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.schema {
            Some(schema) => write!(f, "{schema}.{}", self.name),
            None => f.write_str(self.name),
        }
    }
}

/// Where to write a table that is being created or replaced.
pub(crate) struct TablePlace {
    pub(crate) uri: String,
    pub(crate) storage_options: HashMap<String, String>,
    /// The location that the catalog has yet to record.
    pub(super) unlisted: Option<String>,
}

/// Tables that last: those at a root, and those in one level of schemas below it.
pub(super) trait Catalog: fmt::Debug + Send + Sync {
    /// The folder that holds the root's tables and all views. A server has none.
    fn folder(&self) -> Option<&Folder>;

    fn schemas(&self) -> Pending<'_, Vec<String>>;

    /// Returns false if the schema exists.
    fn create_schema<'a>(&'a self, name: &'a str) -> Pending<'a, bool>;

    /// Fails unless the schema is empty.
    fn drop_schema<'a>(&'a self, name: &'a str) -> Pending<'a, ()>;

    /// Whether other tools have made namespaces inside the schema, which SQL cannot name.
    fn has_nested_schemas<'a>(&'a self, name: &'a str) -> Pending<'a, bool>;

    /// `with_declared` adds the names that were taken for a table which has not been written.
    fn tables<'a>(
        &'a self,
        schema: Option<&'a str>,
        with_declared: bool,
    ) -> Pending<'a, Vec<String>>;

    fn open<'a>(&'a self, id: TableId<'a>) -> Pending<'a, Option<LanceTableProvider>>;

    /// Whether the table exists, even if it is too damaged to open.
    fn contains<'a>(&'a self, id: TableId<'a>) -> Pending<'a, bool>;

    fn place<'a>(&'a self, id: TableId<'a>) -> Pending<'a, TablePlace>;

    /// Makes the dataset that was written to `place` the table. A conflict if another came first.
    fn publish<'a>(&'a self, id: TableId<'a>, place: &'a TablePlace) -> Pending<'a, ()>;

    /// Deletes the table, or frees its name if it was only declared.
    fn delete<'a>(&'a self, id: TableId<'a>) -> Pending<'a, ()>;

    /// Takes effect in one step, or not at all.
    fn rename<'a>(&'a self, from: TableId<'a>, to: TableId<'a>) -> Pending<'a, ()>;
}
