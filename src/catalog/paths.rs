//! Lets a path stand where the name of a table does: `FROM 'data/t.lance'`.

use std::sync::Arc;

use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::TableType;

use super::opened::OpenTables;
use crate::error::without_credentials;
use crate::forward::forward_async;

/// Whether `name` is read as the path of a dataset.
pub(crate) fn is_path(name: &str) -> bool {
    name.trim_end_matches('/').ends_with(".lance")
}

/// Wraps the default schema, which is where DataFusion looks for such a name.
#[derive(Debug)]
pub(super) struct WithPaths {
    pub(super) schema: Arc<dyn SchemaProvider>,
    pub(super) tables: OpenTables,
}

impl WithPaths {
    async fn find(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if !is_path(name) || self.schema.table_exist(name) {
            return self.schema.table(name).await;
        }
        Ok(Some(Arc::new(self.tables.at_path(name).await?)))
    }

    async fn find_type(&self, name: &str) -> Result<Option<TableType>> {
        self.schema.table_type(name).await
    }
}

impl SchemaProvider for WithPaths {
    fn owner_name(&self) -> Option<&str> {
        self.schema.owner_name()
    }

    fn table_names(&self) -> Vec<String> {
        self.schema.table_names()
    }

    forward_async!(WithPaths::find as table<'a>(name: &'a str) -> Result<Option<Arc<dyn TableProvider>>>);

    forward_async!(WithPaths::find_type as table_type<'a>(name: &'a str) -> Result<Option<TableType>>);

    fn register_table(
        &self,
        name: String,
        table: Arc<dyn TableProvider>,
    ) -> Result<Option<Arc<dyn TableProvider>>> {
        self.schema.register_table(name, table)
    }

    fn deregister_table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if is_path(name) && !self.schema.table_exist(name) {
            return plan_err!(
                "{} is a path, not a registered table",
                without_credentials(name)
            );
        }
        self.schema.deregister_table(name)
    }

    fn table_exist(&self, name: &str) -> bool {
        self.schema.table_exist(name)
    }
}
