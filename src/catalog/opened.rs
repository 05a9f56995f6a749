//! Keeps tables open between statements, so that their statistics and indexes stay cached.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::future::BoxFuture;
use lance::dataset::WriteParams;
use lance_io::object_store::{ObjectStoreParams, StorageOptionsAccessor};
use moka::sync::Cache;

use crate::error::{At, without_credentials};
use crate::table::stores::Location;
use crate::{LanceTableProvider, TableVersion};

const MAX_OPEN_TABLES: u64 = 256;

pub(super) struct OpenTables {
    pub(super) storage_options: HashMap<String, String>,
    runtime: Arc<RuntimeEnv>,
    string_views: Arc<AtomicBool>,
    by_url: Cache<String, LanceTableProvider>,
}

impl OpenTables {
    pub(super) fn new(state: &SessionState, storage_options: HashMap<String, String>) -> Self {
        Self {
            storage_options,
            runtime: Arc::clone(state.runtime_env()),
            string_views: Arc::clone(&super::shared(state).string_views),
            by_url: Cache::new(MAX_OPEN_TABLES),
        }
    }

    pub(super) async fn locate(&self, uri: &str) -> Result<Location> {
        Location::resolve(uri, &self.storage_options, Some(&self.runtime)).await
    }

    /// Like [`Self::locate`], with `options` in place of its own.
    pub(super) async fn locate_with(
        &self,
        uri: &str,
        options: StorageOptionsAccessor,
    ) -> Result<Location> {
        let params = WriteParams {
            store_params: Some(ObjectStoreParams {
                storage_options_accessor: Some(Arc::new(options)),
                ..ObjectStoreParams::default()
            }),
            ..WriteParams::default()
        };
        Location::for_write(uri, &params, Some(&self.runtime)).await
    }

    /// Has the table at `uri` opened afresh the next time.
    pub(super) fn forget(&self, uri: &str) {
        if let Ok(url) = lance_io::object_store::uri_to_url(uri) {
            self.by_url.invalidate(url.as_str());
        }
    }

    /// The table at `uri` with the columns that it has now, or `None` if there is none.
    pub(super) async fn get(&self, uri: &str) -> Result<Option<LanceTableProvider>> {
        self.get_from(uri, Box::pin(self.locate(uri))).await
    }

    /// Like [`Self::get`]. It waits for `location` only if the table is not open.
    pub(super) async fn get_from(
        &self,
        uri: &str,
        location: BoxFuture<'_, Result<Location>>,
    ) -> Result<Option<LanceTableProvider>> {
        let string_views = self.string_views.load(Ordering::Relaxed);
        Ok(self
            .open(uri, location)
            .await?
            .map(|table| table.with_string_views(string_views)))
    }

    pub(super) async fn at_path(&self, path: &str) -> Result<LanceTableProvider> {
        match self.get(path).await? {
            Some(table) => Ok(table),
            None => plan_err!("there is no Lance dataset at {}", without_credentials(path)),
        }
    }

    async fn open(
        &self,
        uri: &str,
        location: BoxFuture<'_, Result<Location>>,
    ) -> Result<Option<LanceTableProvider>> {
        let url = String::from(lance_io::object_store::uri_to_url(uri).at(uri)?);
        if let Some(open) = self.by_url.get(&url)
            && let Ok(latest) = open.clone().at_version(TableVersion::Latest).await
        {
            let (before, now) = (open.table(), latest.table());
            if before.identity() == now.identity()
                && before.opened().schema() == now.opened().schema()
            {
                // Views hold this provider too, and sharing it gives a query one version of the table.
                return Ok(Some(open));
            }
            self.by_url.insert(url, latest.clone());
            return Ok(Some(latest));
        }
        self.by_url.invalidate(&url);
        let table = location.await?.open().await?;
        let table = table.map(LanceTableProvider::in_folder);
        Ok(table.inspect(|table| self.by_url.insert(url, table.clone())))
    }
}

// The storage options are left out, because they hold credentials.
impl std::fmt::Debug for OpenTables {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpenTables").finish_non_exhaustive()
    }
}
