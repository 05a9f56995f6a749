//! The change that starts a branch or a clone with a copy of another table's manifest.
//!
//! Lance 14's own `Operation::Clone` would give the copy the id of its source, and reads that source
//! again by its number. So the manifest is put together beforehand, and only published here.

use std::sync::Arc;

use datafusion::common::Result;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::builder::DatasetBuilder;
use lance::dataset::transaction::{Operation, TransactionBuilder};
use lance_io::object_store::ObjectStore;
use lance_table::format::{IndexMetadata, Manifest, pb};
use lance_table::io::commit::{
    CommitHandler, ConditionalPutCommitHandler, ManifestNamingScheme, write_manifest_file_to_path,
};
use prost::Message;

use super::change::{Change, Dependency};
use super::staged_files::StagedFiles;
use super::target::Target;
use crate::error::{At, Error};

/// The first version of a branch or clone. It has the number of the version that it copies, since
/// indexes and row versions refer to those numbers.
pub(crate) struct ClonedVersion {
    target: Arc<Target>,
    operation: Operation,
    transaction: pb::Transaction,
    manifest: Manifest,
    indexes: Vec<IndexMetadata>,
}

impl ClonedVersion {
    /// Stages the transaction file. The commit must [resume](super::WriteTransaction::resume) `target`.
    pub(crate) async fn stage(
        target: &Arc<Target>,
        staged: &StagedFiles,
        operation: Operation,
        mut manifest: Manifest,
        indexes: Vec<IndexMetadata>,
    ) -> Result<Self> {
        let (location, id) = (&target.location, &target.spec.id);
        let transaction = TransactionBuilder::new(manifest.version, operation.clone());
        let transaction = transaction.uuid(id.clone()).build();
        let transaction = pb::Transaction::try_from(&transaction).at(target.uri())?;
        let name = format!("{}-{id}.txn", manifest.version);
        let folder = location.root.clone().join("_transactions");
        let bytes = transaction.encode_to_vec();
        (staged.put(&location.store, folder.join(name.as_str()), &bytes)).await?;
        manifest.transaction_file = Some(name);
        Ok(Self {
            target: Arc::clone(target),
            operation,
            transaction,
            manifest,
            indexes,
        })
    }

    /// Puts the manifest through `fenced`.
    pub(super) async fn publish(&self, fenced: &ObjectStore) -> lance::Result<Dataset> {
        let location = self.target.location.clone();
        let handler: Arc<dyn CommitHandler> = match location.commit_handler {
            Some(handler) => handler,
            None => Arc::new(ConditionalPutCommitHandler),
        };
        let mut manifest = self.manifest.clone();
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        manifest.set_timestamp(now.as_nanos());
        let committed = handler.commit(
            &mut manifest,
            Some(self.indexes.clone()).filter(|indexes| !indexes.is_empty()),
            &location.root,
            fenced,
            write_manifest_file_to_path,
            ManifestNamingScheme::V2,
            Some(self.transaction.clone().into()),
        );
        committed.await?;
        let opened = DatasetBuilder::load_by_uri(
            location.session,
            Some(manifest),
            None,
            location.uri,
            None,
            location.store,
            location.root,
            handler,
            Some(location.params),
            None,
        );
        Box::pin(opened).await
    }
}

impl Change for ClonedVersion {
    fn dependency(&self) -> Dependency {
        Dependency::Identity
    }

    fn creation(&self) -> Option<Operation> {
        Some(self.operation.clone())
    }

    fn as_clone(&self) -> Option<&ClonedVersion> {
        Some(self)
    }

    fn operation<'a>(
        &'a mut self,
        _: &'a Arc<Dataset>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        let why = "another writer created it first: it already exists";
        Box::pin(async move { Err(Error::conflict(self.target.uri(), why)) })
    }
}
