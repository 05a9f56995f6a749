//! Carries stable row ids, row versions and index entries over to where the rows have gone.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{Result, internal_datafusion_err, internal_err};
use futures::FutureExt;
use lance::Dataset;
use lance::dataset::index::DatasetIndexRemapperOptions;
use lance::dataset::optimize::IndexRemapperOptions;
use lance::dataset::rowids::{
    RowLineage, RowVersionKind, load_row_id_sequence, load_row_version_sequence, place_row_lineage,
};
use lance::dataset::transaction::{RewriteGroup, RewrittenIndex};
use lance_core::utils::row_addr_remap::RowAddrRemap;
use lance_index::frag_reuse::FRAG_REUSE_INDEX_NAME;
use lance_table::format::{Fragment, IndexMetadata, RowDatasetVersionSequence, RowIdMeta};
use lance_table::rowids::{RowIdSequence, read_row_ids};

use super::covered;
use crate::error::At;
use crate::maintenance::index_change::indexes_of;
use crate::table::fragment_sizes;
use crate::transaction::StagedFiles;

/// For each new fragment of a group, the old address of each row.
pub(super) struct Origins(Vec<RowIdSequence>);

/// One value for each stored row, by fragment id.
type ByFragment = HashMap<u64, Vec<u64>>;

impl Origins {
    /// Takes out the addresses that `fragments` were given in place of row ids.
    pub(super) fn take(fragments: &mut [Fragment]) -> Result<Self> {
        let take = |fragment: &mut Fragment| match fragment.row_id_meta.take() {
            Some(RowIdMeta::Inline(addresses)) => read_row_ids(&addresses).at("row addresses"),
            _ => internal_err!("rows were clustered without their addresses"),
        };
        Ok(Self(fragments.iter_mut().map(take).collect::<Result<_>>()?))
    }

    /// Gives the rows of `new` the ids and versions that they have in `old`.
    pub(super) async fn carry_lineage(
        &self,
        dataset: &Dataset,
        old: &[Fragment],
        new: &mut [Fragment],
        staged: &StagedFiles,
    ) -> Result<()> {
        let uri = dataset.uri();
        let mut values = ByFragment::new();
        for fragment in old {
            let ids = load_row_id_sequence(dataset, fragment).await.at(uri)?;
            values.insert(fragment.id, ids.iter().collect());
        }
        let row_ids = self.rearrange(&values, |ids| RowIdSequence::from(ids))?;
        // As readers see it, a row with no record was created in version 1, and not updated since.
        values.values_mut().for_each(|values| values.fill(1));
        load_versions(dataset, old, RowVersionKind::CreatedAt, &mut values).await?;
        let created = self.rearrange(&values, RowDatasetVersionSequence::from_versions)?;
        load_versions(dataset, old, RowVersionKind::LastUpdatedAt, &mut values).await?;
        let updated = self.rearrange(&values, RowDatasetVersionSequence::from_versions)?;

        let lineages = row_ids.into_iter().zip(created).zip(updated);
        for (fragment, ((row_ids, created_at), last_updated_at)) in new.iter_mut().zip(lineages) {
            let lineage = RowLineage {
                row_ids,
                created_at,
                last_updated_at,
            };
            let placed = place_row_lineage(dataset, &lineage).boxed().await.at(uri)?;
            if let Some(file) = &placed.file {
                staged.adopt(file).await?;
            }
            placed.apply(fragment);
        }
        Ok(())
    }

    /// The values of the rows of each new fragment, as `pack` keeps them.
    fn rearrange<T>(&self, values: &ByFragment, pack: fn(&[u64]) -> T) -> Result<Vec<T>> {
        let value = |address: u64| {
            let value =
                (values.get(&(address >> 32))).and_then(|it| it.get(address as u32 as usize));
            (value.copied()).ok_or_else(|| internal_datafusion_err!("a row has no id or version"))
        };
        let packed = self.0.iter().map(|addresses| {
            let values: Vec<u64> = addresses.iter().map(value).collect::<Result<_>>()?;
            Ok(pack(&values))
        });
        packed.collect()
    }
}

/// Replaces the `values` of the fragments that record this `kind` of version.
async fn load_versions(
    dataset: &Dataset,
    fragments: &[Fragment],
    kind: RowVersionKind,
    values: &mut ByFragment,
) -> Result<()> {
    for fragment in fragments {
        let versions = load_row_version_sequence(dataset, fragment, kind).boxed();
        if let Some(versions) = versions.await.at(dataset.uri())? {
            values.insert(fragment.id, versions.versions().collect());
        }
    }
    Ok(())
}

/// Has Lance write copies of the indexes that hold addresses. The new fragments must have their ids.
pub(super) async fn remap_indexes(
    dataset: &Arc<Dataset>,
    groups: &[RewriteGroup],
    origins: &[Origins],
    staged: &StagedFiles,
) -> Result<Vec<RewrittenIndex>> {
    let (uri, indexes) = (dataset.uri(), indexes_of(dataset).await?);
    let old = Vec::from_iter(groups.iter().flat_map(|group| &group.old_fragments));
    // With stable row ids, Lance 14.0.2's `reject_eager_remap_over_undrained_fri` rules out a remap
    // while an earlier one is deferred.
    let is_deferred = (indexes.iter()).any(|index| index.name == FRAG_REUSE_INDEX_NAME);
    let needs_remap = |index: &IndexMetadata| {
        covered(index, old.iter().copied()) > 0
            && (!dataset.manifest.uses_stable_row_ids()
                || index.supports_eager_remap() && !is_deferred)
    };
    if !indexes.iter().any(needs_remap) {
        return Ok(Vec::new());
    }
    let options = DatasetIndexRemapperOptions::default();
    let Some(remapper) = options.create_remapper(dataset).await.at(uri)? else {
        return Ok(Vec::new());
    };

    let mut ids = Vec::from_iter(old.iter().map(|fragment| fragment.id));
    ids.sort_unstable();
    let mut moves = HashMap::new();
    let sizes = fragment_sizes(dataset).await?;
    for (fragment, size) in dataset.fragments().iter().zip(sizes) {
        if ids.binary_search(&fragment.id).is_ok() {
            // A deleted row goes nowhere.
            moves.extend((0..u64::from(size.rows)).map(|row| (fragment.id << 32 | row, None)));
        }
    }
    for (group, Origins(origins)) in groups.iter().zip(origins) {
        for (fragment, addresses) in group.new_fragments.iter().zip(origins) {
            moves.extend(addresses.iter().zip((fragment.id << 32..).map(Some)));
        }
    }
    let remapped = remapper.remap_indices(RowAddrRemap::direct(moves), &ids);
    let mut rewritten = Vec::new();
    for index in remapped.await.at(uri)? {
        if index.new_id != index.old_id {
            staged.adopt_index(index.new_id).await?;
        }
        rewritten.push(RewrittenIndex {
            old_id: index.old_id,
            new_id: index.new_id,
            new_index_details: index.index_details,
            new_index_version: index.index_version,
            new_index_files: index.files,
        });
    }
    Ok(rewritten)
}
