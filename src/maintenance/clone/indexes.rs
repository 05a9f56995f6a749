//! Gives a branch or shallow clone its own copy of the indexes that it has from its source.
//!
//! When a compaction remaps an index, Lance 14's `handle_rewrite_indices` keeps the index's base,
//! though the new files are in the table's folder. So no index may be in a base by then.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::Result;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance_table::format::IndexMetadata;
use uuid::Uuid;

use super::deep::{copy_files, index_files, index_folder};
use crate::error::At;
use crate::maintenance::index_change::indexes_of;
use crate::transaction::{
    Change, Dependency, StagedFiles, Target, WriteTransaction, sync_folders_above,
};

/// Returns whether `dataset` had any such index. The copies are then in a later version.
pub(in crate::maintenance) async fn copy_inherited(
    target: &Arc<Target>,
    dataset: &Dataset,
) -> Result<bool> {
    let mut inherited = indexes_of(dataset).await?.to_vec();
    inherited.retain(|index| index.base_id.is_some() && !lance_index::is_system_index(index));
    if inherited.is_empty() {
        return Ok(false);
    }
    let transaction = WriteTransaction::begin(target);
    let copies = stage(target, dataset, &inherited, transaction.staged_files()).await;
    Box::pin(transaction.commit(copies)).await.map(|_| true)
}

async fn stage(
    target: &Arc<Target>,
    dataset: &Dataset,
    inherited: &[IndexMetadata],
    staged: &StagedFiles,
) -> Result<CopiedIndexes> {
    let mut ids = HashMap::new();
    for index in inherited {
        let id = Uuid::new_v4();
        let folder = index_folder(target, id);
        let files = index_files(dataset, index, &folder).await?;
        let is_local = !files.is_empty() && target.location.store.has_direct_local_paths();
        copy_files(dataset, target, staged, files).await?;
        if is_local && target.settings().sync_writes {
            let synced = sync_folders_above(&folder, 1).await;
            synced.map_err(lance::Error::from).at(target.uri())?;
        }
        ids.insert(index.uuid, id);
    }
    let target = Arc::clone(target);
    Ok(CopiedIndexes { target, ids })
}

struct CopiedIndexes {
    target: Arc<Target>,
    /// The id of each copy, by that of its original.
    ids: HashMap<Uuid, Uuid>,
}

impl Change for CopiedIndexes {
    fn dependency(&self) -> Dependency {
        Dependency::Identity
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        staged: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            // Other writers may have dropped a segment, or changed the fragments that it covers.
            let mut removed_indices = indexes_of(latest).await?.to_vec();
            removed_indices.retain(|index| self.ids.contains_key(&index.uuid));
            let is_gone = |id: &Uuid| removed_indices.iter().all(|index| index.uuid != *id);
            for (_, copy) in self.ids.extract_if(|id, _| is_gone(id)) {
                staged.discard(index_folder(&self.target, copy));
            }
            let new_indices = Vec::from_iter(removed_indices.iter().filter_map(|index| {
                Some(IndexMetadata {
                    uuid: *self.ids.get(&index.uuid)?,
                    base_id: None,
                    ..index.clone()
                })
            }));
            Ok((!new_indices.is_empty()).then_some(Operation::CreateIndex {
                new_indices,
                removed_indices,
            }))
        })
    }
}
