//! One version of one dataset, as another process can find it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::{exec_err, not_impl_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use lance::Dataset;
use moka::future::Cache;
use prost::Message;

use crate::error::At;
use crate::scan::ScanCaches;
use crate::table::stores;
use crate::transaction::portable_uri;

const TABLES_KEPT_OPEN: u64 = 64;
const IDLE_TIME: Duration = Duration::from_secs(600);

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub(super) struct Source {
    #[prost(string, tag = "1")]
    pub(super) uri: String,
    #[prost(uint64, tag = "2")]
    pub(super) version: u64,
    /// Tells the version from one of the same number in a table made later in the same place.
    #[prost(uint64, tag = "3")]
    committed_at: u64,
}

impl Source {
    pub(super) fn of(dataset: &Dataset) -> Result<Self> {
        let uri = portable_uri(dataset.uri());
        if uri.starts_with("memory:") {
            return not_impl_err!("{uri} exists only in this process");
        }
        Ok(Self {
            uri,
            version: dataset.version_id(),
            committed_at: dataset.manifest.timestamp_nanos as u64,
        })
    }

    /// Credentials come from the stores registered with `runtime`, or else from the environment.
    pub(super) async fn open_latest(&self, runtime: &RuntimeEnv) -> Result<Arc<Dataset>> {
        stores::open(&self.uri, &HashMap::new(), Some(runtime)).await
    }

    pub(super) async fn open(&self, runtime: &RuntimeEnv) -> Result<Arc<Dataset>> {
        let Self { uri, version, .. } = self;
        let mut dataset = self.open_latest(runtime).await?;
        if dataset.version_id() != *version {
            let found = dataset.checkout_version(*version).await;
            dataset = Arc::new(found.at(format!("version {version} of {uri}"))?);
        }
        if dataset.manifest.timestamp_nanos as u64 != self.committed_at {
            return exec_err!("{uri} is not the table that this query was planned on");
        }
        Ok(dataset)
    }
}

/// Open versions, so that the tasks of a query read a manifest once in each process.
#[derive(Clone)]
pub(super) struct OpenVersions(Cache<Source, (Arc<Dataset>, Arc<ScanCaches>)>);

impl OpenVersions {
    pub(super) fn new() -> Self {
        Self(cache())
    }

    pub(super) async fn get(
        &self,
        source: &Source,
        runtime: &RuntimeEnv,
    ) -> Result<(Arc<Dataset>, Arc<ScanCaches>)> {
        let open = Box::pin(async { Ok((source.open(runtime).await?, Arc::default())) });
        (self.0.try_get_with_by_ref(source, open).await).map_err(DataFusionError::Shared)
    }
}

pub(super) fn cache<K, V>() -> Cache<K, V>
where
    K: Eq + std::hash::Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    let builder = Cache::builder().max_capacity(TABLES_KEPT_OPEN);
    builder.time_to_idle(IDLE_TIME).build()
}
