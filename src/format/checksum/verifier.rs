//! The checksums of one version of a table, and a view of that version that verifies all reads.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::error::Result;
use futures::FutureExt;
use lance::Dataset;
use lance::dataset::builder::DatasetBuilder;
use lance::dataset::{DEFAULT_INDEX_CACHE_SIZE, DEFAULT_METADATA_CACHE_SIZE};
use lance::session::Session;
use lance_io::object_store::{
    ObjectStore, ObjectStoreParams, ObjectStoreProvider, ObjectStoreRegistry, uri_to_url,
};
use lance_object_store::path::Path;
use lance_table::io::commit::ConditionalPutCommitHandler;
use tokio::sync::OnceCell;
use url::Url;

use super::BlockChecksums;
use super::store::{ChecksumsByPath, Mode, wrap};
use crate::error::At;

pub(crate) struct Verifier {
    dataset: Arc<Dataset>,
    checksums: Arc<ChecksumsByPath>,
    verified: OnceCell<Arc<Dataset>>,
}

impl Verifier {
    pub(crate) fn new(
        dataset: Arc<Dataset>,
        checksums: HashMap<Path, Arc<BlockChecksums>>,
    ) -> Self {
        Self {
            dataset,
            checksums: Arc::new(checksums),
            verified: OnceCell::new(),
        }
    }

    pub(crate) fn is_for(&self, dataset: &Dataset) -> bool {
        Arc::ptr_eq(&self.dataset.manifest, &dataset.manifest)
    }

    pub(crate) fn checksums_of(&self, path: &Path) -> Option<&Arc<BlockChecksums>> {
        self.checksums.get(path)
    }

    /// The same version for Lance's readers, on stores that verify. It is only for reading, since
    /// it lacks the table's commit handler.
    pub(crate) async fn dataset(&self) -> Result<&Arc<Dataset>> {
        let opened = self.verified.get_or_try_init(|| self.open().boxed());
        opened.await.at(self.dataset.uri())
    }

    async fn open(&self) -> lance::Result<Arc<Dataset>> {
        let dataset = &self.dataset;
        let store = dataset.object_store(None).await?;
        let store = wrap(&store, Mode::Verify(Arc::clone(&self.checksums)))?;
        // The table's own session may have cached footers and dictionaries that were not verified.
        let registry = Arc::new(self.registry()?);
        let session = Session::new(
            DEFAULT_INDEX_CACHE_SIZE,
            DEFAULT_METADATA_CACHE_SIZE,
            registry,
        );
        let mut params = dataset.store_params().cloned().unwrap_or_default();
        // The stores that we wrap already have it.
        params.object_store_wrapper = None;
        let opened = DatasetBuilder::load_by_uri(
            Arc::new(session),
            Some(dataset.manifest().clone()),
            None,
            dataset.uri().to_owned(),
            None,
            Arc::new(store),
            dataset.branch_location().path,
            Arc::new(ConditionalPutCommitHandler),
            Some(params),
            None,
        );
        opened.await.map(Arc::new)
    }

    /// Lance gets the stores of a table's other bases from its session's registry.
    fn registry(&self) -> lance::Result<ObjectStoreRegistry> {
        let original = self.dataset.session().store_registry();
        let registry = ObjectStoreRegistry::default();
        let bases = self.dataset.manifest.base_paths.values();
        for uri in (bases.map(|base| base.path.as_str())).chain([self.dataset.uri()]) {
            let url = uri_to_url(uri)?;
            if let Some(inner) = original.get_provider(url.scheme()) {
                let provider = VerifyingProvider {
                    inner,
                    dataset: Arc::clone(&self.dataset),
                    checksums: Arc::clone(&self.checksums),
                };
                registry.insert(url.scheme(), Arc::new(provider));
            }
        }
        Ok(registry)
    }
}

/// A `Dataset` prints its store's options, which may hold credentials.
impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verifier").finish_non_exhaustive()
    }
}

struct VerifyingProvider {
    inner: Arc<dyn ObjectStoreProvider>,
    dataset: Arc<Dataset>,
    checksums: Arc<ChecksumsByPath>,
}

impl VerifyingProvider {
    fn base_at(&self, url: &Url) -> Option<u32> {
        let mut bases = self.dataset.manifest.base_paths.values();
        let base = bases.find(|base| uri_to_url(&base.path).is_ok_and(|found| found == *url));
        base.map(|base| base.id)
    }
}

#[async_trait]
impl ObjectStoreProvider for VerifyingProvider {
    async fn new_store(&self, url: Url, params: &ObjectStoreParams) -> lance::Result<ObjectStore> {
        let store = match self.base_at(&url) {
            // Only the dataset knows the options that were given for this base.
            Some(id) => self.dataset.object_store(Some(id)).await?,
            None => Arc::new(self.inner.new_store(url, params).await?),
        };
        wrap(&store, Mode::Verify(Arc::clone(&self.checksums)))
    }

    fn extract_path(&self, url: &Url) -> lance::Result<Path> {
        self.inner.extract_path(url)
    }

    fn calculate_object_store_prefix(
        &self,
        url: &Url,
        options: Option<&HashMap<String, String>>,
    ) -> lance::Result<String> {
        self.inner.calculate_object_store_prefix(url, options)
    }
}

impl fmt::Debug for VerifyingProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerifyingProvider").finish_non_exhaustive()
    }
}
