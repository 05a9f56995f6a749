//! Lets `t.branch_b` stand for the branch `b` of the table `t`.
//!
//! DataFusion reads that name as a table in the schema `t`. So for one statement, the table becomes
//! such a schema. A real schema of that name comes first.

use std::sync::Arc;

use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProviderList, SchemaProvider, TableProvider,
};
use datafusion::common::{TableReference, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use futures::future::BoxFuture;

use crate::LanceTableProvider;
use crate::error::without_credentials;
use crate::forward::forward_async;

pub(crate) const PREFIX: &str = "branch_";

/// A name has at most three parts, so the table of `catalog.schema.t.branch_b` goes into one.
pub(crate) fn one_part(table: [&str; 3]) -> String {
    table
        .map(|part| format!("\"{}\"", part.replace('"', "\"\"")))
        .join(".")
}

/// The name that `text` spells, if that is `catalog.schema.t.branch_b`.
pub(super) fn long_name(text: &str) -> Option<TableReference> {
    let (table, branch) = text.rsplit_once('.')?;
    let (table, branch) = (
        TableReference::parse_str(table),
        TableReference::parse_str(branch),
    );
    let table = one_part([table.catalog()?, table.schema()?, table.table()]);
    (branch.table().starts_with(PREFIX)).then(|| TableReference::partial(table, branch.table()))
}

/// The table and the branch that `name` means, if it has that form.
pub(crate) fn split<'a>(
    state: &SessionState,
    name: &'a TableReference,
) -> Option<(TableReference, &'a str)> {
    let (branch, table) = (name.table().strip_prefix(PREFIX)?, name.schema()?);
    if state.schema_for_ref(name.clone()).is_ok() {
        return None;
    }
    let table = match name.catalog() {
        Some(schema) => TableReference::partial(schema, table),
        None if table.starts_with('"') => TableReference::parse_str(table),
        None => TableReference::bare(table),
    };
    Some((table, branch))
}

/// The table whose branch is asked for. Boxed, because finding a branch finds a table.
pub(super) fn owner<'a>(
    state: &'a SessionState,
    table: &'a TableReference,
) -> BoxFuture<'a, Result<LanceTableProvider>> {
    Box::pin(async move {
        // It would show in plans, as the name of a schema.
        let shown = without_credentials(table.table());
        if shown != table.table() {
            return plan_err!("to use a branch of {shown}, give the table a name first");
        }
        super::table(state, table).await
    })
}

/// Lets DataFusion's planner find the branches among `names` in `state`.
pub(crate) async fn expose(state: &mut SessionState, names: &[TableReference]) -> Result<()> {
    for name in names {
        let (Some((table, _)), Some(schema_name)) = (split(state, name), name.schema()) else {
            continue;
        };
        let table = owner(state, &table).await?;
        let is_sibling = |other: &&TableReference| {
            (other.catalog(), other.schema()) == (name.catalog(), name.schema())
        };
        let siblings = names.iter().filter(is_sibling);
        let names = siblings.map(|name| name.table().to_owned()).collect();

        let (catalogs, exposed) = (state.catalog_list(), MemoryCatalogProviderList::new());
        for name in catalogs.catalog_names() {
            if let Some(catalog) = catalogs.catalog(&name) {
                exposed.register_catalog(name, catalog);
            }
        }
        let default = &state.config_options().catalog.default_catalog;
        let catalog_name = name.catalog().unwrap_or(default).to_owned();
        let catalog = WithBranches {
            catalog: catalogs.catalog(&catalog_name),
            name: schema_name.to_owned(),
            schema: Arc::new(BranchSchema { table, names }),
        };
        exposed.register_catalog(catalog_name, Arc::new(catalog));
        state.register_catalog_list(Arc::new(exposed));
    }
    Ok(())
}

/// A catalog, or none, with one more schema.
#[derive(Debug)]
struct WithBranches {
    catalog: Option<Arc<dyn CatalogProvider>>,
    name: String,
    schema: Arc<dyn SchemaProvider>,
}

impl CatalogProvider for WithBranches {
    fn schema_names(&self) -> Vec<String> {
        let own = self.catalog.iter().flat_map(|inner| inner.schema_names());
        own.chain([self.name.clone()]).collect()
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        match name == self.name {
            true => Some(Arc::clone(&self.schema)),
            false => self.catalog.as_ref()?.schema(name),
        }
    }
}

#[derive(Debug)]
struct BranchSchema {
    table: LanceTableProvider,
    /// Those in the statement, which `SHOW COLUMNS` looks up in `information_schema`.
    names: std::collections::BTreeSet<String>,
}

impl BranchSchema {
    async fn find(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        match name.strip_prefix(PREFIX) {
            Some(branch) => Ok(Some(Arc::new(self.table.branch(branch).await?))),
            None => Ok(None),
        }
    }
}

impl SchemaProvider for BranchSchema {
    fn table_names(&self) -> Vec<String> {
        self.names.iter().cloned().collect()
    }

    forward_async!(BranchSchema::find as table<'a>(name: &'a str) -> Result<Option<Arc<dyn TableProvider>>>);

    fn table_exist(&self, name: &str) -> bool {
        self.names.contains(name)
    }
}
