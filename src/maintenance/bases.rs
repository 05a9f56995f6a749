//! Data files in a table's other base paths, which Lance's compaction and cleanup pass over.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::Result;
use lance::Dataset;
use lance::dataset::write::PRIMARY_BASE_ID;
use lance_object_store::path::Path;
use lance_table::format::{DataFile, Fragment};

use crate::error::{At, Error};
use crate::options::LanceOptions;
use crate::table::stores;
use crate::transaction::{
    BASES_OWNER_KEY, StagedFiles, Target, data_path, locate, portable_uri, remove_files,
};

/// Moves the files that Lance wrote to the table's folder into the bases that take new files,
/// starting with the one whose `turn` it is. Stages them, and returns where they are.
pub(super) async fn place(
    target: &Target,
    fragments: &mut [Fragment],
    turn: usize,
    staged: &StagedFiles,
) -> Result<Vec<Path>> {
    let (bases, own) = (target.bases_in_turn().await?, target.base(None).await?);
    // Large blobs are in further files, which their data file finds by its own path.
    let can_move = !target
        .spec
        .schema
        .fields_pre_order()
        .any(|field| field.is_blob_v2());
    let mut paths = vec![];
    for (at, fragment) in fragments.iter_mut().enumerate() {
        let base = &bases[(turn + at) % bases.len()];
        for file in &mut fragment.files {
            let mut path = staged.adopt(file).await?;
            if can_move && base.base_id != PRIMARY_BASE_ID {
                let moved = data_path(base, file);
                let copied = own
                    .object_store
                    .copy_bulk(&path, &base.object_store, &moved);
                Box::pin(copied).await.at(target.uri())?;
                staged.discard(path);
                file.base_id = Some(base.base_id);
                path = staged.adopt(file).await?;
            }
            paths.push(path);
        }
    }
    Ok(paths)
}

/// The files in other bases that belong to a table, by name.
#[derive(Default)]
pub(super) struct BaseFiles(HashMap<String, DataFile>);

impl BaseFiles {
    /// Those that any version names. A copy or clone of a table names the original's files, and so
    /// has none of its own.
    pub(super) async fn of(dataset: &Dataset) -> Result<Self> {
        Self::outside(dataset, &HashSet::new()).await
    }

    /// Those that would be left without these `versions`.
    pub(super) async fn outside(dataset: &Dataset, versions: &HashSet<u64>) -> Result<Self> {
        let (uri, mut files) = (portable_uri(dataset.uri()), Self::default());
        let owner = dataset.config().get(BASES_OWNER_KEY);
        if owner.is_none_or(|owner| owner.trim_end_matches('/') != uri.trim_end_matches('/')) {
            return Ok(files);
        }
        for version in dataset.version_refs().await.at(&uri)? {
            if versions.contains(&version.version) {
                continue;
            }
            // Its files may live on in a later version, which came too late for this listing.
            let Some(found) = stores::stored_version(dataset, version.version).await? else {
                let reason =
                    "another cleanup of the table is under way; try again when it has ended";
                return Err(Error::conflict(&uri, reason));
            };
            let stored = found
                .fragments()
                .iter()
                .flat_map(|fragment| &fragment.files);
            let in_bases =
                stored.filter(|file| file.base_id.is_some_and(|id| id != PRIMARY_BASE_ID));
            files
                .0
                .extend(in_bases.map(|file| (file.path.clone(), file.clone())));
        }
        Ok(files)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub(super) fn without(mut self, kept: &Self) -> Self {
        self.0.retain(|name, _| !kept.0.contains_key(name));
        self
    }

    /// Deletes the files, and returns their number and bytes.
    pub(super) async fn delete(self, dataset: &Arc<Dataset>) -> Result<(u64, u64)> {
        self.count(dataset, true).await
    }

    /// What [`Self::delete`] would return.
    pub(super) async fn measure(self, dataset: &Arc<Dataset>) -> Result<(u64, u64)> {
        self.count(dataset, false).await
    }

    async fn count(self, dataset: &Arc<Dataset>, deletes: bool) -> Result<(u64, u64)> {
        if self.0.is_empty() {
            return Ok((0, 0));
        }
        let target =
            Target::for_change(Arc::clone(dataset), &LanceOptions::default(), false).await?;
        let mut all = Fragment::new(0);
        all.files = self.0.into_values().collect();
        let (files, sizes): (Vec<_>, Vec<_>) = locate(&target, &[all]).await?.into_iter().unzip();
        if deletes {
            remove_files(&target, files, false).await?;
        }
        Ok((sizes.len() as u64, sizes.into_iter().flatten().sum()))
    }
}
