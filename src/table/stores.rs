//! From a location to the store that holds it, and to the dataset there.
//!
//! Lance knows local paths and the cloud schemes that are compiled in. A store registered with
//! DataFusion comes first, unless the caller gives storage options of its own.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err, plan_err};
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::{Stream, TryStreamExt};
use lance::Dataset;
use lance::dataset::builder::DatasetBuilder;
use lance::dataset::refs::check_valid_branch;
use lance::dataset::{DEFAULT_INDEX_CACHE_SIZE, DEFAULT_METADATA_CACHE_SIZE, WriteParams};
use lance::session::Session;
use lance_io::local::to_local_path;
use lance_io::object_store::{
    ObjectStore, ObjectStoreParams, ObjectStoreRegistry, StorageOptionsAccessor, uri_to_url,
};
use lance_io::object_writer::get_etag;
use lance_object_store::ObjectMeta;
use lance_object_store::path::Path;
use lance_table::io::commit::{
    CommitHandler, ConditionalPutCommitHandler, ManifestNamingScheme, commit_handler_from_url,
    uses_version_hint,
};
use lance_table::io::manifest::read_manifest;

use super::registered_store::RegisteredProvider;
use super::snapshot::ReadVersion;
use crate::error::{At, Error, without_credentials};

pub(crate) const VERSIONS_DIR: &str = "_versions";
/// How often to look again when cleanup removes the newest manifest before it has been read.
const LOOKUPS: usize = 10;
/// Leaves room for the endings of its file within the 255 bytes that file systems allow.
const MAX_BRANCH_BYTES: usize = 200;
/// About how many fragments the manifests of a table's recent commits may list together.
const MAX_CACHED_FRAGMENTS: u64 = 50_000;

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

    /// The table that `dataset` is, or is a branch of.
    pub(crate) async fn of_main(dataset: &Dataset) -> Result<Self> {
        let main = dataset.branch_location().find_main().at(dataset.uri())?;
        Ok(Self {
            uri: main.uri,
            root: main.path,
            ..Self::of(dataset).await?
        })
    }

    /// Where the branch `name` of the table of `dataset` is, or would be.
    pub(crate) async fn of_branch(dataset: &Dataset, name: &str) -> Result<Self> {
        check_branch_name(name)?;
        let branch = dataset.branch_location().find_branch(Some(name));
        let (branch, own) = (branch.at(dataset.uri())?, Self::of(dataset).await?);
        Ok(Self {
            commit_handler: own.resolve_other(&branch.uri).await?.commit_handler,
            uri: branch.uri,
            root: branch.path,
            ..own
        })
    }

    /// Resolves `uri` as a table here does for its bases: with its own stores and storage options.
    pub(crate) async fn resolve_other(&self, uri: &str) -> Result<Self> {
        let params = WriteParams {
            session: Some(Arc::clone(&self.session)),
            store_params: Some(self.params.clone()),
            ..WriteParams::default()
        };
        Self::for_write(uri, &params, None).await
    }

    /// The newest version, or `None` if there is no dataset here.
    pub(crate) async fn open(&self) -> Result<Option<Arc<Dataset>>> {
        match self.load().await {
            Ok(dataset) => Ok(Some(Arc::new(dataset))),
            Err(lance::Error::DatasetNotFound { .. }) => Ok(None),
            Err(error) => Err(self.explain(error).await),
        }
    }

    /// Whether there is a dataset here, even one that is too damaged to open.
    pub(crate) async fn has_manifest(&self) -> Result<bool> {
        let mut manifests = std::pin::pin!(self.manifests());
        Ok(manifests.try_next().await.at(&self.uri)?.is_some())
    }

    /// Each manifest with its version, in no order.
    fn manifests(&self) -> impl Stream<Item = lance::Result<(u64, ObjectMeta)>> + Send + use<> {
        let files = self.store.list(Some(self.root.clone().join(VERSIONS_DIR)));
        files.try_filter_map(|file| async move {
            let version = file.location.filename().and_then(manifest_version);
            Ok(version.map(|version| (version, file)))
        })
    }

    async fn load(&self) -> lance::Result<Dataset> {
        for _ in 1..LOOKUPS {
            match self.load_once().await {
                Err(error) if is_missing(&error) && self.has_manifest().await.unwrap_or(true) => {}
                loaded => return loaded,
            }
        }
        self.load_once().await
    }

    async fn load_once(&self) -> lance::Result<Dataset> {
        let mut builder = DatasetBuilder::from_uri(&self.uri)
            .with_store_params(self.params.clone())
            .with_session(Arc::clone(&self.session));
        if let Some(handler) = &self.commit_handler {
            builder = builder.with_commit_handler(Arc::clone(handler));
        }
        for (base, params) in self.base_params.iter().flatten() {
            builder = builder.with_base_store_params(base, params.clone());
        }
        let dataset = Box::pin(builder.load()).await?;
        match trusts_version_hint(&self.store) {
            true => load_latest(&dataset).await,
            false => Ok(dataset),
        }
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
        let mut manifests: Vec<_> = self.manifests().try_collect().await.ok()?;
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
    let mut lookups = 0;
    loop {
        lookups += 1;
        let error = match load_latest(dataset).await {
            Ok(latest) => return Ok(Some(Arc::new(latest))),
            Err(error) => error,
        };
        let location = Location::of(dataset).await?;
        if !is_missing(&error) || lookups == LOOKUPS {
            return Err(location.explain(error).await);
        }
        if !location.has_manifest().await? {
            return Ok(None);
        }
    }
}

async fn load_latest(dataset: &Dataset) -> lance::Result<Dataset> {
    let store = dataset.object_store(None).await?;
    let has_e_tags = dataset.manifest_location().naming_scheme == ManifestNamingScheme::V2;
    if store.has_direct_local_paths() && has_e_tags {
        // Lance 14's `checkout_latest` spells a local e-tag without the quotes that a commit gives
        // it, so it would read again each manifest that this session has just written.
        let version = dataset.latest_version_id().await?;
        return match version == dataset.version_id() && has_local_manifest(dataset) {
            true => Ok(dataset.clone()),
            false => Box::pin(dataset.checkout_version(version)).await,
        };
    }
    if !trusts_version_hint(&store) {
        let mut latest = dataset.clone();
        Box::pin(latest.checkout_latest()).await?;
        return Ok(latest);
    }
    match dataset.version_refs().await?.last() {
        Some(latest) => Box::pin(dataset.checkout_version(latest.version)).await,
        None => {
            let uri = without_credentials(dataset.uri());
            Err(lance::Error::dataset_not_found(
                uri,
                "it has no version".into(),
            ))
        }
    }
}

/// Whether the file that `dataset` was read from is still in its place on the local disk.
fn has_local_manifest(dataset: &Dataset) -> bool {
    let manifest = dataset.manifest_location();
    let stored = std::fs::metadata(to_local_path(&manifest.path)).map(|file| get_etag(&file));
    (stored.ok().zip(manifest.e_tag.as_ref()))
        .is_some_and(|(now, read)| now == read.trim_matches('"'))
}

/// On a store that does not list in order, Lance 14's `current_manifest_path` counts up from a hint
/// until a version is missing. Not every client updates the hint, so that can end at a tagged
/// version that cleanup has left behind. There we list the versions instead.
fn trusts_version_hint(store: &ObjectStore) -> bool {
    !store.has_direct_local_paths() && uses_version_hint(store)
}

/// What is stored as `version` in the place of `dataset`, or `None` if nothing is.
pub(crate) async fn stored_version(
    dataset: &Dataset,
    version: u64,
) -> Result<Option<Arc<Dataset>>> {
    match Box::pin(dataset.checkout_version(version)).await {
        Ok(found) => Ok(Some(Arc::new(found))),
        Err(error) if is_missing(&error) => Ok(None),
        Err(error) => Err(error).at(dataset.uri()),
    }
}

/// An older version of `latest`, or `None` if it has been cleaned up.
pub(crate) async fn version_of(
    latest: &Arc<Dataset>,
    version: u64,
) -> Result<Option<Arc<Dataset>>> {
    match latest.manifest.version == version {
        true => Ok(Some(Arc::clone(latest))),
        false => stored_version(latest, version).await,
    }
}

/// Whether the manifest of `dataset` has been neither removed nor replaced.
pub(crate) async fn is_stored(dataset: &Dataset) -> Result<bool> {
    let found = stored_version(dataset, dataset.manifest.version).await?;
    Ok(found.is_some_and(|found| ReadVersion::of(dataset).is(&found)))
}

/// Lance 14 caches live rows and transactions by version number, so its cache is wrong once a
/// number has been used twice.
pub(crate) async fn clear_cache(dataset: &Dataset) {
    dataset.session().file_metadata_cache().clear().await;
}

/// Lance 14 caches every manifest that it writes or reads, and cannot evict one by name. A run of
/// small commits would fill the cache with old ones, so it is emptied now and then.
pub(crate) async fn forget_old_manifests(published: &Dataset) {
    let versions = MAX_CACHED_FRAGMENTS / published.fragments().len().max(1) as u64;
    if published.version_id().is_multiple_of(versions.max(1)) {
        clear_cache(published).await;
    }
}

pub(crate) fn check_branch_name(name: &str) -> Result<()> {
    let has_hidden_part = name.split('/').any(|part| part.starts_with('.'));
    let escaped_bytes = Path::default().join(name).as_ref().len();
    if check_valid_branch(name).is_err() || has_hidden_part || escaped_bytes > MAX_BRANCH_BYTES {
        return plan_err!(
            "'{}' cannot name a branch: a name has up to {MAX_BRANCH_BYTES} letters, digits and . - _ /, does not start with a dot, and is not 'main'",
            name.escape_debug()
        );
    }
    Ok(())
}

pub(crate) fn is_missing(error: &lance::Error) -> bool {
    use lance::Error::{DatasetNotFound, VersionNotFound};
    matches!(error, DatasetNotFound { .. } | VersionNotFound { .. }) || error.is_not_found()
}

pub(crate) fn manifest_version(file_name: &str) -> Option<u64> {
    ManifestNamingScheme::detect_scheme(file_name)?.parse_version(file_name)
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
