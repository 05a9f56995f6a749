//! Gives one statement tables that the default schema lacks.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, DynamicFileSchemaProvider, SchemaProvider, TableProvider,
    UrlTableFactory,
};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use futures::future::BoxFuture;
use parking_lot::Mutex;

use crate::forward::forward_async;

type Found = Option<Arc<dyn TableProvider>>;
pub(super) type FindTable = Arc<dyn Fn(String) -> BoxFuture<'static, Result<Found>> + Send + Sync>;

pub(super) fn enable(state: &mut SessionState, find: FindTable) {
    let defaults = &state.config_options().catalog;
    let fallback = Arc::new(Fallback {
        catalog: defaults.default_catalog.clone(),
        schema: defaults.default_schema.clone(),
        find,
        found: Mutex::default(),
    });
    let inner = Arc::clone(state.catalog_list());
    state.register_catalog_list(Arc::new(WithFallback { inner, fallback }));
}

struct Fallback {
    catalog: String,
    schema: String,
    find: FindTable,
    /// Planning may ask for a table several times, and must get the same one.
    found: Mutex<HashMap<String, Found>>,
}

impl Fallback {
    async fn table(&self, name: &str) -> Result<Found> {
        if let Some(found) = self.found.lock().get(name) {
            return Ok(found.clone());
        }
        let found = (self.find)(name.to_owned()).await?;
        self.found.lock().insert(name.to_owned(), found.clone());
        Ok(found)
    }
}

impl UrlTableFactory for Fallback {
    forward_async!(Fallback::table as try_new<'a>(name: &'a str) -> Result<Found>);
}

impl fmt::Debug for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fallback").finish_non_exhaustive()
    }
}

/// Wraps the list of catalogs, and then the default catalog.
#[derive(Debug)]
struct WithFallback<T> {
    inner: T,
    fallback: Arc<Fallback>,
}

impl CatalogProviderList for WithFallback<Arc<dyn CatalogProviderList>> {
    fn register_catalog(
        &self,
        name: String,
        catalog: Arc<dyn CatalogProvider>,
    ) -> Option<Arc<dyn CatalogProvider>> {
        self.inner.register_catalog(name, catalog)
    }

    fn catalog_names(&self) -> Vec<String> {
        self.inner.catalog_names()
    }

    fn catalog(&self, name: &str) -> Option<Arc<dyn CatalogProvider>> {
        let (inner, fallback) = (self.inner.catalog(name)?, Arc::clone(&self.fallback));
        Some(match name == fallback.catalog {
            true => Arc::new(WithFallback { inner, fallback }),
            false => inner,
        })
    }
}

impl CatalogProvider for WithFallback<Arc<dyn CatalogProvider>> {
    fn schema_names(&self) -> Vec<String> {
        self.inner.schema_names()
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        let (schema, fallback) = (self.inner.schema(name)?, Arc::clone(&self.fallback));
        Some(match name == fallback.schema {
            true => Arc::new(DynamicFileSchemaProvider::new(schema, fallback)),
            false => schema,
        })
    }

    fn register_schema(
        &self,
        name: &str,
        schema: Arc<dyn SchemaProvider>,
    ) -> Result<Option<Arc<dyn SchemaProvider>>> {
        self.inner.register_schema(name, schema)
    }

    fn deregister_schema(
        &self,
        name: &str,
        cascade: bool,
    ) -> Result<Option<Arc<dyn SchemaProvider>>> {
        self.inner.deregister_schema(name, cascade)
    }
}
