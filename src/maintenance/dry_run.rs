//! Runs one of Lance's own operations without its commit.
//!
//! Lance 14 builds, merges and remaps indexes only in functions that also commit, and that commit
//! looks for conflicts in transactions which cleanup may have removed. On a dry-run dataset they
//! write their files and then find that their commit has succeeded. What they would have committed
//! goes through our transaction instead.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::{Result, not_impl_err};
use futures::StreamExt;
use futures::stream::BoxStream;
use lance::Dataset;
use lance::dataset::builder::DatasetBuilder;
use lance::dataset::transaction::Operation;
use lance::dataset::{DEFAULT_INDEX_CACHE_SIZE, DEFAULT_METADATA_CACHE_SIZE};
use lance::session::Session;
use lance_io::object_store::ObjectStore;
use lance_object_store::path::Path;
use lance_table::format::{IndexMetadata, Manifest, Transaction};
use lance_table::io::commit::{
    CommitError, CommitHandler, ConditionalPutCommitHandler, ManifestLocation,
    ManifestNamingScheme, ManifestWriter,
};

use crate::error::At;
use crate::table::stores::Location;

pub(super) struct DryRun {
    /// Give this to Lance.
    pub(super) dataset: Dataset,
    read_version: u64,
}

impl DryRun {
    /// If Lance reserves fragment ids, it gets those that end with `last_reserved_id`.
    pub(super) async fn on(dataset: &Dataset, last_reserved_id: Option<u32>) -> Result<Self> {
        let location = Location::of(dataset).await?;
        // The pretended version must not reach the caches of the real session.
        let (indexes, metadata) = (DEFAULT_INDEX_CACHE_SIZE, DEFAULT_METADATA_CACHE_SIZE);
        let session = Session::new(indexes, metadata, location.session.store_registry());
        let handler = NoCommits {
            read: dataset.manifest_location().clone(),
            last_reserved_id,
        };
        let opened = DatasetBuilder::load_by_uri(
            Arc::new(session),
            Some(Manifest::clone(&dataset.manifest)),
            None,
            location.uri,
            None,
            location.store,
            location.root,
            Arc::new(handler),
            Some(location.params),
            None,
        );
        Ok(Self {
            dataset: Box::pin(opened).await.at(dataset.uri())?,
            read_version: dataset.version_id(),
        })
    }

    /// What Lance would have committed, if anything.
    pub(super) async fn operation(&self) -> Result<Option<Operation>> {
        match self.dataset.version_id() - self.read_version {
            0 => Ok(None),
            1 => {
                let transaction = Box::pin(self.dataset.read_transaction()).await;
                Ok(transaction
                    .at(self.dataset.uri())?
                    .map(|transaction| transaction.operation))
            }
            _ => not_impl_err!("Lance would need several versions for this change to the table"),
        }
    }
}

/// Shows one version as the latest, and accepts commits without storing them.
#[derive(Debug)]
struct NoCommits {
    read: ManifestLocation,
    last_reserved_id: Option<u32>,
}

#[async_trait]
impl CommitHandler for NoCommits {
    async fn resolve_latest_location(
        &self,
        _: &Path,
        _: &ObjectStore,
    ) -> lance::Result<ManifestLocation> {
        Ok(self.read.clone())
    }

    async fn resolve_version_location(
        &self,
        root: &Path,
        version: u64,
        store: &dyn lance_object_store::ObjectStore,
    ) -> lance::Result<ManifestLocation> {
        if version == self.read.version {
            return Ok(self.read.clone());
        }
        ConditionalPutCommitHandler
            .resolve_version_location(root, version, store)
            .await
    }

    fn list_manifest_locations_since<'a>(
        &self,
        _: &Path,
        _: &'a ObjectStore,
        _: u64,
    ) -> BoxStream<'a, lance::Result<ManifestLocation>> {
        futures::stream::empty().boxed()
    }

    async fn commit(
        &self,
        manifest: &mut Manifest,
        _: Option<Vec<IndexMetadata>>,
        root: &Path,
        store: &ObjectStore,
        _: ManifestWriter,
        _: ManifestNamingScheme,
        _: Option<Transaction>,
    ) -> Result<ManifestLocation, CommitError> {
        if let Some(name) = &manifest.transaction_file {
            // If this fails, VACUUM removes the file.
            let _ = store
                .delete(&root.clone().join("_transactions").join(name.as_str()))
                .await;
        }
        manifest
            .config
            .retain(|key, _| !key.starts_with("lance.auto_cleanup."));
        manifest.max_fragment_id = self.last_reserved_id.or(manifest.max_fragment_id);
        Ok(ManifestLocation {
            version: manifest.version,
            ..self.read.clone()
        })
    }
}
