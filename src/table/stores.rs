//! From a location to the store that holds it, and to the dataset there.
//!
//! Lance knows local paths and the cloud schemes that are compiled in. A store registered with
//! DataFusion comes first, unless the caller gives storage options of its own.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::TryStreamExt;
use lance::Dataset;
use lance::dataset::builder::DatasetBuilder;
use lance::dataset::{DEFAULT_INDEX_CACHE_SIZE, DEFAULT_METADATA_CACHE_SIZE, WriteParams};
use lance::session::Session;
use lance_io::object_store::{
    ObjectStore, ObjectStoreParams, ObjectStoreRegistry, StorageOptionsAccessor, uri_to_url,
};
use lance_object_store::path::Path;
use lance_table::io::commit::{
    CommitHandler, ConditionalPutCommitHandler, ManifestNamingScheme, commit_handler_from_url,
};
use lance_table::io::manifest::read_manifest;

use super::registered_store::RegisteredProvider;
use crate::error::{At, Error, without_credentials};

/// A folder in a store, which may or may not hold a dataset.
#[derive(Clone)]
pub(crate) struct Location {
    pub(crate) uri: String,
    pub(crate) store: Arc<ObjectStore>,
    pub(crate) root: Path,
    pub(crate) session: Arc<Session>,
    pub(crate) params: ObjectStoreParams,
    pub(crate) base_params: Option<HashMap<String, ObjectStoreParams>>,
    /// `None` for a caller's dataset, which keeps its own.
    pub(crate) commit_handler: Option<Arc<dyn CommitHandler>>,
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&without_credentials(&self.uri))
    }
}

impl Location {
    pub(crate) async fn resolve(
        uri: &str,
        storage_options: &HashMap<String, String>,
        runtime: Option<&RuntimeEnv>,
    ) -> Result<Self> {
        let params = WriteParams {
            store_params: store_params(storage_options),
            ..WriteParams::default()
        };
        Self::for_write(uri, &params, runtime).await
    }

    /// Resolves `uri` with the store, session and commit handler that `params` ask for.
    pub(crate) async fn for_write(
        uri: &str,
        params: &WriteParams,
        runtime: Option<&RuntimeEnv>,
    ) -> Result<Self> {
        let url = uri_to_url(uri).at(uri)?;
        let session = params.session.clone().unwrap_or_else(|| {
            let registry = ObjectStoreRegistry::default();
            if let Some(runtime) = runtime.filter(|_| params.store_params.is_none()) {
                RegisteredProvider::install(&registry, runtime, &url);
            }
            let (indexes, metadata) = (DEFAULT_INDEX_CACHE_SIZE, DEFAULT_METADATA_CACHE_SIZE);
            Arc::new(Session::new(indexes, metadata, Arc::new(registry)))
        });
        let registry = session.store_registry();
        if let Some(feature) = feature_for(url.scheme())
            && registry.get_provider(url.scheme()).is_none()
        {
            return Err(exec_datafusion_err!(
                "{} needs the `{feature}` feature of datafusion-lance, or a store registered with the session",
                without_credentials(uri)
            ));
        }
        let store_params = params.store_params.clone().unwrap_or_default();
        crate::options::check_storage_options(url.scheme(), store_params.storage_options())?;
        let resolved = ObjectStore::from_uri_and_params(registry, uri, &store_params);
        let (store, root) = Box::pin(resolved).await.at(uri)?;
        let commit_handler = match (&params.commit_handler, url.scheme()) {
            (Some(handler), _) => Arc::clone(handler),
            (None, "file" | "cos" | "s3+ddb") => commit_handler_from_url(uri, &params.store_params)
                .await
                .at(uri)?,
            // Lance gives schemes that it does not know a handler that loses concurrent commits.
            (None, _) => Arc::new(ConditionalPutCommitHandler),
        };
        Ok(Self {
            uri: uri.to_owned(),
            store,
            root,
            session,
            params: store_params,
            base_params: params.base_store_params.clone(),
            commit_handler: Some(commit_handler),
        })
    }

    pub(crate) async fn of(dataset: &Dataset) -> Result<Self> {
        Ok(Self {
            uri: dataset.uri().to_owned(),
            store: dataset.object_store(None).await.at(dataset.uri())?,
            root: dataset.branch_location().path,
            session: dataset.session(),
            params: dataset.store_params().cloned().unwrap_or_default(),
            base_params: None,
            commit_handler: None,
        })
    }

    /// The newest version, or `None` if there is no dataset here.
    pub(crate) async fn open(&self) -> Result<Option<Arc<Dataset>>> {
        match self.load().await {
            Ok(dataset) => Ok(Some(Arc::new(dataset))),
            Err(lance::Error::DatasetNotFound { .. }) => Ok(None),
            Err(error) => Err(self.explain(error).await),
        }
    }

    async fn load(&self) -> lance::Result<Dataset> {
        let mut builder = DatasetBuilder::from_uri(&self.uri)
            .with_store_params(self.params.clone())
            .with_session(Arc::clone(&self.session));
        if let Some(handler) = &self.commit_handler {
            builder = builder.with_commit_handler(Arc::clone(handler));
        }
        for (base, params) in self.base_params.iter().flatten() {
            builder = builder.with_base_store_params(base, params.clone());
        }
        Box::pin(builder.load()).await
    }

    /// Turns a failure to load the newest version into an error that says how to recover, if the
    /// cause is a damaged manifest.
    async fn explain(&self, error: lance::Error) -> DataFusionError {
        use lance::Error::{DatasetNotFound, NotSupported};
        let damage = match error {
            DatasetNotFound { .. } | NotSupported { .. } => None,
            _ => self.damaged_manifest().await,
        };
        let error = match damage {
            Some(damage) => lance::Error::io(damage),
            None => error,
        };
        Error::from_lance(&self.uri, error)
    }

    async fn damaged_manifest(&self) -> Option<String> {
        let folder = self.root.clone().join("_versions");
        let listed: Vec<_> = self
            .store
            .inner
            .list(Some(&folder))
            .try_collect()
            .await
            .ok()?;
        let mut manifests: Vec<_> = (listed.into_iter())
            .filter_map(|file| {
                let name = file.location.filename()?;
                let version = ManifestNamingScheme::detect_scheme(name)?.parse_version(name)?;
                Some((version, file))
            })
            .collect();
        manifests.sort_by_key(|(version, _)| std::cmp::Reverse(*version));
        let newest = &manifests.first()?.1.location;
        for (version, file) in &manifests {
            // Reading the bytes first tells damage apart from a store that is failing.
            if file.size > 0 {
                self.store.read_one_all(&file.location).await.ok()?;
            }
            let read = read_manifest(&self.store, &file.location, Some(file.size));
            if file.size > 0 && Box::pin(read).await.is_ok() {
                return (&file.location != newest).then(|| {
                    format!(
                        "the newest manifest, {newest}, is empty or damaged; the last good version \
                         is {version}, and removing the manifests after it brings the table back"
                    )
                });
            }
        }
        Some(format!(
            "the newest manifest, {newest}, is empty or damaged, and there is no good version before it"
        ))
    }
}

/// Opens the newest version of the dataset at `uri`.
pub(crate) async fn open(
    uri: &str,
    storage_options: &HashMap<String, String>,
    runtime: Option<&RuntimeEnv>,
) -> Result<Arc<Dataset>> {
    let location = Location::resolve(uri, storage_options, runtime).await?;
    match location.load().await {
        Ok(dataset) => Ok(Arc::new(dataset)),
        Err(error) => Err(location.explain(error).await),
    }
}

/// The newest version of an open dataset.
pub(crate) async fn latest(dataset: &Dataset) -> Result<Arc<Dataset>> {
    let removed = || {
        lance::Error::dataset_not_found(without_credentials(dataset.uri()), "it was removed".into())
    };
    latest_if_any(dataset)
        .await?
        .ok_or_else(removed)
        .at(dataset.uri())
}

/// The newest version of an open dataset, or `None` if the dataset has been removed.
pub(crate) async fn latest_if_any(dataset: &Dataset) -> Result<Option<Arc<Dataset>>> {
    let mut latest = dataset.clone();
    match Box::pin(latest.checkout_latest()).await {
        Ok(()) => Ok(Some(Arc::new(latest))),
        Err(lance::Error::DatasetNotFound { .. } | lance::Error::NotFound { .. }) => Ok(None),
        Err(error) => Err(Location::of(dataset).await?.explain(error).await),
    }
}

fn store_params(options: &HashMap<String, String>) -> Option<ObjectStoreParams> {
    (!options.is_empty()).then(|| ObjectStoreParams {
        storage_options_accessor: Some(Arc::new(StorageOptionsAccessor::with_static_options(
            options.clone(),
        ))),
        ..ObjectStoreParams::default()
    })
}

fn feature_for(scheme: &str) -> Option<&'static str> {
    match scheme {
        "s3" => Some("s3"),
        "gs" => Some("gcs"),
        "az" | "abfss" => Some("azure"),
        _ => None,
    }
}
