//! Commits new index segments, or the removal of an index.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use datafusion::common::Result;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance::index::DatasetIndexExt;
use lance_core::datatypes::{Field, Schema};
use lance_index::frag_reuse::FRAG_REUSE_INDEX_NAME;
use lance_table::format::{Fragment, IndexMetadata};
use uuid::Uuid;

use super::dry_run::DryRun;
use crate::error::{At, Error};
use crate::transaction::{
    Change, Dependency, StagedFiles, deletions_since, fragments_by_id, same_fields,
};

pub(super) async fn indexes_of(dataset: &Dataset) -> Result<Arc<Vec<IndexMetadata>>> {
    Box::pin(dataset.load_indices()).await.at(dataset.uri())
}

/// Segments that were built from the version `read`, and those that they replace.
pub(super) struct NewSegments {
    read: Arc<Dataset>,
    read_indexes: Arc<Vec<IndexMetadata>>,
    added: Vec<IndexMetadata>,
    removed: Vec<IndexMetadata>,
}

impl NewSegments {
    pub(super) async fn on(read: &Arc<Dataset>) -> Result<Self> {
        Ok(Self {
            read: Arc::clone(read),
            read_indexes: indexes_of(read).await?,
            added: vec![],
            removed: vec![],
        })
    }

    /// Takes over what Lance built in `run`.
    pub(super) async fn add(&mut self, run: &DryRun, staged: &StagedFiles) -> Result<()> {
        let Some(Operation::CreateIndex {
            new_indices,
            removed_indices,
        }) = run.operation().await?
        else {
            return Ok(());
        };
        for index in &new_indices {
            if self.read_indexes.iter().all(|old| old.uuid != index.uuid) {
                staged.adopt_index(index.uuid).await?;
            }
        }
        self.added.extend(new_indices);
        self.removed.extend(removed_indices);
        Ok(())
    }

    /// What another writer did that makes the segments wrong for `latest`.
    async fn conflict(&self, latest: &Arc<Dataset>) -> Result<Option<&'static str>> {
        let now = indexes_of(latest).await?;
        if self.rivals(&self.read_indexes) != self.rivals(&now) {
            return Ok(Some("changed the index"));
        }
        let fields: HashSet<i32> = self
            .added
            .iter()
            .flat_map(|index| index.fields.clone())
            .collect();
        let columns = columns_with(self.read.schema(), &fields);
        if !same_fields(
            &columns.fields,
            &columns_with(latest.schema(), &fields).fields,
        ) {
            return Ok(Some("changed the indexed column"));
        }
        let ids: HashSet<i32> = columns.field_ids().into_iter().collect();
        let (fragments, mut covered, mut left) = (fragments_by_id(latest), 0, 0);
        for before in self.read.fragments().iter() {
            if !self.added.iter().any(|index| covers(index, before)) {
                continue;
            }
            covered += 1;
            // Rows that have moved are in a fragment that the index does not claim.
            let Some(&now) = fragments.get(&before.id) else {
                continue;
            };
            left += 1;
            if files_with(before, &ids) != files_with(now, &ids)
                || before.overlays != now.overlays
                || deletions_since(latest, before, now).await?.is_none()
            {
                return Ok(Some("changed the indexed rows"));
            }
        }
        Ok((covered > 0 && left == 0).then_some("rewrote all the indexed rows"))
    }

    /// The segments of the indexes that change here, and the record of rows that have moved.
    fn rivals(&self, indexes: &[IndexMetadata]) -> BTreeSet<Uuid> {
        let is_rival = |index: &&IndexMetadata| {
            let mut changed = self.added.iter().chain(&self.removed);
            index.name == FRAG_REUSE_INDEX_NAME || changed.any(|ours| ours.name == index.name)
        };
        indexes
            .iter()
            .filter(is_rival)
            .map(|index| index.uuid)
            .collect()
    }
}

fn covers(index: &IndexMetadata, fragment: &Fragment) -> bool {
    (index.fragment_bitmap.as_ref()).is_none_or(|ids| ids.contains(fragment.id as u32))
}

/// The top-level columns that are, or hold, one of the fields with these `ids`.
fn columns_with(schema: &Schema, ids: &HashSet<i32>) -> Schema {
    let holds = |column: &&Field| {
        ids.iter()
            .any(|id| column.id == *id || column.field_by_id(*id).is_some())
    };
    Schema {
        fields: schema.fields.iter().filter(holds).cloned().collect(),
        ..Schema::default()
    }
}

fn files_with<'a>(fragment: &'a Fragment, ids: &HashSet<i32>) -> Vec<&'a str> {
    let files = fragment.files.iter();
    let files = files.filter(|file| file.fields.iter().any(|id| ids.contains(id)));
    files.map(|file| file.path.as_str()).collect()
}

impl Change for NewSegments {
    fn dependency(&self) -> Dependency {
        Dependency::Identity
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            if self.added.is_empty() && self.removed.is_empty() {
                return Ok(None);
            }
            if let Some(what) = self.conflict(latest).await? {
                let reason =
                    format!("another writer {what} while the index was built; run it again");
                return Err(Error::conflict(latest.uri(), reason));
            }
            Ok(Some(Operation::CreateIndex {
                new_indices: self.added.clone(),
                removed_indices: self.removed.clone(),
            }))
        })
    }
}

/// Removes whichever segments the index of this name has when the commit is made.
pub(super) struct DropIndex<'a>(pub(super) &'a str);

impl Change for DropIndex<'_> {
    fn dependency(&self) -> Dependency {
        Dependency::Identity
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            let mut removed_indices = indexes_of(latest).await?.to_vec();
            removed_indices.retain(|index| index.name == self.0);
            Ok(
                (!removed_indices.is_empty()).then_some(Operation::CreateIndex {
                    new_indices: vec![],
                    removed_indices,
                }),
            )
        })
    }
}
