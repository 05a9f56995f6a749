//! OPTIMIZE with ORDER BY or ZORDER BY: rewrites fragments with their rows in a new order.
//!
//! Lance's compaction only concatenates. So `rows` sorts and writes the rows, noting where each one
//! came from, and `moves` then carries their ids, versions and index entries over. All of it is one
//! of Lance's `Rewrite` operations, after a version that reserves the ids of the new fragments.

mod curve;
mod moves;
mod rows;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::{Result, not_impl_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr;
use futures::FutureExt;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::optimize::{CompactionMetrics, CompactionOptions};
use lance::dataset::transaction::{Operation, RewriteGroup, RewrittenIndex};
use lance_table::format::{Fragment, IndexMetadata};
use uuid::Uuid;

use super::clone::indexes::copy_inherited;
use super::compaction::{check_indexes, index_ids, reserve_ids};
use super::copy::metrics_of;
use super::coverage::Coverage;
use super::index_change::indexes_of;
use super::indexes::{self, drop_old_values};
use super::selection::selected_fragments;
use crate::error::Error;
use crate::options::{LanceOptions, StatementOptions};
use crate::scan::ScanSource;
use crate::transaction::{
    Change, Dependency, StagedFiles, Target, WriteTransaction, fragments_by_id,
    latest_of_same_table,
};
use moves::Origins;
use rows::SortedRows;

/// There are three steps that ready the indexes, and each runs once unless another writer undoes it.
const MAX_INDEX_STEPS: usize = 3;

/// The order to put rows in.
pub(crate) enum Clustering {
    Order(Vec<(Expr, SortOptions)>),
    /// Along a curve that keeps rows together which are close in all the keys.
    ZOrder(Vec<Expr>),
}

/// Clusters the fragments of `table`, which is pinned, that hold a row for which `filter` is true.
pub(super) async fn cluster(
    state: &SessionState,
    table: ScanSource,
    filter: Option<&Expr>,
    clustering: &Clustering,
    options: &CompactionOptions,
) -> Result<CompactionMetrics> {
    let (session, mut dataset) = (table.options(state), Arc::clone(table.table().opened()));
    let mut has_merged = false;
    for _ in 0..=MAX_INDEX_STEPS {
        let rows = SortedRows::plan(state, table.pinned_to(&dataset), clustering)?;
        let fragments = selected_fragments(state, table.pinned_to(&dataset), filter).await?;
        if fragments.is_empty() {
            return Ok(CompactionMetrics::default());
        }
        let target = Target::for_change(Arc::clone(&dataset), &session, true).await?;
        // Each of these readies the indexes for a remap, in versions of its own.
        let has_committed = copy_inherited(&target, &dataset).boxed().await?
            || drop_old_values(&dataset, &session).boxed().await?
            || !std::mem::replace(&mut has_merged, true)
                && merge_split_indexes(&dataset, &session, &fragments).await?;
        if !has_committed {
            return rewrite(&dataset, &session, &rows, fragments, options)
                .boxed()
                .await;
        }
        dataset = latest_of_same_table(&dataset).await?;
    }
    let reason = "another writer kept changing the indexes during OPTIMIZE; run it again";
    Err(Error::conflict(dataset.uri(), reason))
}

async fn rewrite(
    dataset: &Arc<Dataset>,
    session: &LanceOptions,
    rows: &SortedRows<'_>,
    fragments: Vec<Fragment>,
    options: &CompactionOptions,
) -> Result<CompactionMetrics> {
    let mut target = Target::for_change(Arc::clone(dataset), session, true).await?;
    if let Some(target) = Arc::get_mut(&mut target) {
        let settings = &mut target.spec.settings;
        settings.max_rows_per_file = options.target_rows_per_fragment;
        settings.max_bytes_per_file = options.max_bytes_per_file.unwrap_or(usize::MAX);
        // The limit guards against new partitions, and these exist.
        settings.max_partitions = usize::MAX;
        target.layout.order = rows.column_order();
    }
    let transaction = WriteTransaction::begin(&target);
    let staged = transaction.staged_files();
    let staged = stage(&target, dataset, rows, fragments, options, staged).boxed();
    let staged = staged.await;
    let (committed, Clustered { groups, .. }) = transaction.commit(staged).await?;

    if let Err(error) = cover_again(dataset, &committed, session, &groups).await {
        let uri = target.uri();
        log::warn!("run OPTIMIZE INDEXES on {uri} to index the clustered rows: {error}");
    }
    let mut metrics = CompactionMetrics::default();
    for group in &groups {
        metrics += metrics_of(&group.old_fragments, &group.new_fragments);
    }
    Ok(metrics)
}

fn covered<'a>(index: &IndexMetadata, fragments: impl IntoIterator<Item = &'a Fragment>) -> usize {
    let ids = index.fragment_bitmap.as_ref();
    let is_covered = |it: &&Fragment| ids.is_none_or(|ids| ids.contains(it.id as u32));
    fragments.into_iter().filter(is_covered).count()
}

/// Rows can change places only among fragments that the same segments cover. So an index with a
/// segment that covers only some of `fragments` becomes one for all rows. Says whether any did.
async fn merge_split_indexes(
    dataset: &Arc<Dataset>,
    session: &LanceOptions,
    fragments: &[Fragment],
) -> Result<bool> {
    let is_split =
        |index: &IndexMetadata| (1..fragments.len()).contains(&covered(index, fragments));
    let names = index_names(dataset, &is_split).await?;
    merge_indexes(dataset, session, &names).await?;
    Ok(!names.is_empty())
}

/// Builds again the indexes that covered `groups` in `before` and that Lance cannot remap.
async fn cover_again(
    before: &Dataset,
    after: &Arc<Dataset>,
    session: &LanceOptions,
    groups: &[RewriteGroup],
) -> Result<()> {
    let covers_old = |index: &IndexMetadata| {
        (groups.iter()).any(|group| covered(index, &group.old_fragments) > 0)
    };
    let covers_new = |index: &IndexMetadata| {
        (groups.iter()).any(|group| covered(index, &group.new_fragments) > 0)
    };
    let lost = &index_names(before, &covers_old).await? - &index_names(after, &covers_new).await?;
    merge_indexes(after, session, &lost).await
}

/// The indexes with a segment that `is_wanted`.
async fn index_names(
    dataset: &Dataset,
    is_wanted: &(dyn Fn(&IndexMetadata) -> bool + Sync),
) -> Result<BTreeSet<String>> {
    let indexes = indexes_of(dataset).await?;
    let wanted = indexes.iter().filter(|index| is_wanted(index));
    let wanted = wanted.filter(|index| !lance_index::is_system_index(index));
    Ok(wanted.map(|index| index.name.clone()).collect())
}

async fn merge_indexes(
    dataset: &Arc<Dataset>,
    session: &LanceOptions,
    names: &BTreeSet<String>,
) -> Result<()> {
    for name in names {
        let merge = StatementOptions::new(vec![("mode".to_owned(), "merge".to_owned())])?;
        let merged = indexes::optimize(dataset, session, Some(name.clone()), merge);
        merged.boxed().await?;
    }
    Ok(())
}

async fn stage(
    target: &Arc<Target>,
    dataset: &Arc<Dataset>,
    rows: &SortedRows<'_>,
    fragments: Vec<Fragment>,
    options: &CompactionOptions,
    staged: &StagedFiles,
) -> Result<Clustered> {
    let coverage = Coverage::of(dataset, options).await?;
    let mut alike = BTreeMap::<_, Vec<Fragment>>::new();
    for fragment in fragments {
        if !coverage.can_move(&fragment) {
            return not_impl_err!(
                "the rows cannot be clustered under an index that only a newer Lance can remap; drop it first"
            );
        }
        let segments = coverage.segments_over(&fragment);
        alike.entry(segments).or_default().push(fragment);
    }

    let (mut groups, mut origins) = (Vec::new(), Vec::new());
    for old_fragments in alike.into_values() {
        let mut new_fragments = rows.write(target, &old_fragments, staged).boxed().await?;
        let own = Origins::take(&mut new_fragments)?;
        if dataset.manifest.uses_stable_row_ids() {
            let carried = own.carry_lineage(dataset, &old_fragments, &mut new_fragments, staged);
            carried.boxed().await?;
        }
        origins.push(own);
        groups.push(RewriteGroup {
            old_fragments,
            new_fragments,
        });
    }

    let count: usize = groups.iter().map(|it| it.new_fragments.len()).sum();
    let last_id = reserve_ids(target, count as u32).await?.unwrap_or(0);
    let added = groups.iter_mut().flat_map(|it| &mut it.new_fragments);
    for (fragment, id) in added.rev().zip((0..=last_id).rev()) {
        fragment.id = id.into();
    }
    let remapped = moves::remap_indexes(dataset, &groups, &origins, staged).boxed();
    Ok(Clustered {
        rewritten_indices: remapped.await?,
        indexes: index_ids(dataset).await?,
        groups,
    })
}

struct Clustered {
    groups: Vec<RewriteGroup>,
    rewritten_indices: Vec<RewrittenIndex>,
    /// The indexes that the groups were chosen for.
    indexes: BTreeSet<Uuid>,
}

impl Change for Clustered {
    fn dependency(&self) -> Dependency {
        Dependency::Schema
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            check_indexes(latest, &self.indexes).await?;
            let now = fragments_by_id(latest);
            let mut read = self.groups.iter().flat_map(|group| &group.old_fragments);
            if read.any(|fragment| now.get(&fragment.id) != Some(&fragment)) {
                let reason = "another writer changed the rows during OPTIMIZE; run it again";
                return Err(Error::conflict(latest.uri(), reason));
            }
            Ok(Some(Operation::Rewrite {
                groups: self.groups.clone(),
                rewritten_indices: self.rewritten_indices.clone(),
                frag_reuse_index: None,
            }))
        })
    }
}
