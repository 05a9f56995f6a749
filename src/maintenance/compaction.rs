//! Rewrites chosen groups of fragments, and commits those that no other writer has changed.
//!
//! Where there are indexes or stable row ids to move, Lance copies the rows. An index needs the ids of
//! the new fragments before they are committed, so a version that reserves them comes first.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::common::{Result, internal_err};
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::index::DatasetIndexRemapperOptions;
use lance::dataset::optimize::{
    CompactionMetrics, CompactionOptions, CompactionTask, RewriteResult, TaskData,
    commit_compaction,
};
use lance::dataset::transaction::Operation;
use lance_object_store::path::Path;
use lance_table::format::Fragment;
use uuid::Uuid;

use super::bases;
use super::copy::{RowCopier, metrics_of};
use super::dry_run::DryRun;
use super::index_change::indexes_of;
use crate::error::{At, Error};
use crate::stats::{self, Bucket};
use crate::transaction::{
    Change, Dependency, StagedFiles, Target, WriteTransaction, fragments_by_id, locate,
};

/// Fragments to rewrite together, with their rows in this order.
pub(super) struct Group {
    pub(super) fragments: Vec<Fragment>,
    /// The bucket that all their rows are in.
    pub(super) bucket: Option<u32>,
}

struct Rewritten<'a> {
    group: &'a Group,
    result: RewriteResult,
    files: Vec<Path>,
}

/// Returns what was committed, and whether that was every group.
pub(super) async fn compact(
    target: &Arc<Target>,
    dataset: &Arc<Dataset>,
    groups: &[Group],
    options: &CompactionOptions,
    copier: Option<&RowCopier<'_>>,
) -> Result<(CompactionMetrics, bool)> {
    let transaction = WriteTransaction::begin(target);
    let staged = transaction.staged_files();
    let staged = stage(target, dataset, groups, options, copier, staged).await;
    let (committed, Compaction { rewritten, .. }) = transaction.commit(staged).await?;

    let (mut metrics, mut buckets) = (CompactionMetrics::default(), HashMap::new());
    for Rewritten { group, result, .. } in &rewritten {
        metrics += result.metrics.clone();
        let bucket = target.layout.bucket.zip(group.bucket);
        let bucket = bucket.map(|((column, count), value)| (column, Bucket { count, value }));
        let files = result
            .new_fragments
            .iter()
            .flat_map(|fragment| &fragment.files);
        buckets.extend(files.map(|file| (file.path.clone(), bucket)));
    }
    if let Err(error) = stats::analyze_rewritten(&committed, &buckets, &target.layout.order).await {
        log::warn!(
            "no statistics were recorded for the compacted files of {}: {error}",
            target.uri()
        );
    }
    Ok((metrics, rewritten.len() == groups.len()))
}

async fn stage<'a>(
    target: &Arc<Target>,
    dataset: &Dataset,
    groups: &'a [Group],
    options: &'a CompactionOptions,
    copier: Option<&RowCopier<'_>>,
    staged: &StagedFiles,
) -> Result<Compaction<'a>> {
    let indexes = index_ids(dataset).await?;
    let writers = options.num_threads.unwrap_or(2).min(groups.len()).max(1);
    let mut rewrites = vec![];
    for (turn, group) in groups.iter().enumerate() {
        rewrites.push(async move {
            if let Some(copier) = copier
                && let copy = copier.copy(
                    target,
                    &group.fragments,
                    group.bucket,
                    (turn, writers),
                    staged,
                )
                && let Some(new_fragments) = Box::pin(copy).await?
            {
                return copied(target, dataset, group, new_fragments).await;
            }
            rewrite_in_lance(target, dataset, group, turn, options, staged).await
        });
    }
    let rewrites = futures::stream::iter(rewrites).buffered(writers);
    let rewritten: Vec<_> = rewrites.try_collect().await?;
    let count = rewritten
        .iter()
        .map(|group| group.result.new_fragments.len());
    let count: usize = count.sum();
    Ok(Compaction {
        last_reserved_id: reserve_ids(target, count as u32).await?,
        rewritten,
        indexes,
        options,
        operation: None,
        remapped_indexes: vec![],
    })
}

async fn copied<'a>(
    target: &Target,
    dataset: &Dataset,
    group: &'a Group,
    new_fragments: Vec<Fragment>,
) -> Result<Rewritten<'a>> {
    let files = locate(target, &new_fragments).await?.into_iter();
    Ok(Rewritten {
        group,
        files: files.map(|(file, _)| file.path).collect(),
        result: RewriteResult {
            metrics: metrics_of(&group.fragments, &new_fragments),
            new_fragments,
            read_version: dataset.version_id(),
            original_fragments: group.fragments.clone(),
            row_addrs: None,
        },
    })
}

async fn rewrite_in_lance<'a>(
    target: &Target,
    dataset: &Dataset,
    group: &'a Group,
    turn: usize,
    options: &CompactionOptions,
    staged: &StagedFiles,
) -> Result<Rewritten<'a>> {
    let task = CompactionTask {
        task: TaskData {
            fragments: group.fragments.clone(),
        },
        read_version: dataset.version_id(),
        options: options.clone(),
    };
    let mut result = Box::pin(task.execute(dataset)).await.at(target.uri())?;
    let files = bases::place(target, &mut result.new_fragments, turn, staged).await?;
    Ok(Rewritten {
        group,
        result,
        files,
    })
}

/// Returns the last of `count` new fragment ids.
pub(super) async fn reserve_ids(target: &Arc<Target>, count: u32) -> Result<Option<u32>> {
    let reserve = Operation::ReserveFragments {
        num_fragments: count,
    };
    match WriteTransaction::begin(target).commit(Ok(reserve)).await {
        Ok((dataset, _)) => Ok(dataset.manifest.max_fragment_id),
        // Whether it took effect makes no difference to the table's rows.
        Err(error) if matches!(Error::find(&error), Some(Error::OutcomeUnknown { .. })) => {
            Err(Error::conflict(
                target.uri(),
                "no ids could be reserved for the new fragments",
            ))
        }
        Err(error) => Err(error),
    }
}

pub(super) async fn index_ids(dataset: &Dataset) -> Result<BTreeSet<Uuid>> {
    Ok(indexes_of(dataset)
        .await?
        .iter()
        .map(|index| index.uuid)
        .collect())
}

/// Fails unless `latest` has just the index segments that a rewrite was planned for.
pub(super) async fn check_indexes(latest: &Dataset, planned: &BTreeSet<Uuid>) -> Result<()> {
    if index_ids(latest).await? != *planned {
        let reason = "another writer changed the indexes during OPTIMIZE; run it again";
        return Err(Error::conflict(latest.uri(), reason));
    }
    Ok(())
}

struct Compaction<'a> {
    /// The groups that no other writer is known to have changed.
    rewritten: Vec<Rewritten<'a>>,
    /// The indexes that the groups were chosen for.
    indexes: BTreeSet<Uuid>,
    options: &'a CompactionOptions,
    last_reserved_id: Option<u32>,
    /// The operation for `rewritten`, and the folders of its new indexes.
    operation: Option<Operation>,
    remapped_indexes: Vec<Path>,
}

impl Compaction<'_> {
    fn drop_changed_groups(&mut self, latest: &Dataset, staged: &StagedFiles) {
        let fragments = fragments_by_id(latest);
        let is_changed = |rewritten: &mut Rewritten<'_>| {
            let mut read = rewritten.group.fragments.iter();
            read.any(|fragment| fragments.get(&fragment.id) != Some(&fragment))
        };
        for dropped in self.rewritten.extract_if(.., is_changed) {
            self.operation = None;
            let files = dropped
                .files
                .into_iter()
                .chain(self.remapped_indexes.drain(..));
            files.for_each(|path| staged.discard(path));
        }
    }

    /// Has Lance remap the indexes, and returns its operation.
    async fn remap(&mut self, latest: &Dataset, staged: &StagedFiles) -> Result<Operation> {
        let results = self.rewritten.iter().map(|rewritten| RewriteResult {
            read_version: latest.version_id(),
            ..rewritten.result.clone()
        });
        let results: Vec<_> = results.collect();
        let mut run = DryRun::on(latest, self.last_reserved_id).await?;
        let remapper = Arc::new(DatasetIndexRemapperOptions::default());
        let committed = commit_compaction(&mut run.dataset, results, remapper, self.options);
        Box::pin(committed).await.at(latest.uri())?;
        let Some(Operation::Rewrite {
            groups,
            rewritten_indices,
            frag_reuse_index,
        }) = run.operation().await?
        else {
            return internal_err!("Lance did not rewrite the compacted fragments");
        };
        let remapped = rewritten_indices.iter().map(|index| index.new_id);
        let mut ids: Vec<Uuid> = remapped
            .chain(frag_reuse_index.as_ref().map(|index| index.uuid))
            .collect();
        ids.retain(|id| !self.indexes.contains(id));
        for id in ids {
            self.remapped_indexes.push(staged.adopt_index(id).await?);
        }
        Ok(Operation::Rewrite {
            groups,
            rewritten_indices,
            frag_reuse_index,
        })
    }
}

impl Change for Compaction<'_> {
    fn dependency(&self) -> Dependency {
        Dependency::Schema
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        staged: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            check_indexes(latest, &self.indexes).await?;
            self.drop_changed_groups(latest, staged);
            if self.operation.is_none() && !self.rewritten.is_empty() {
                self.operation = Some(self.remap(latest, staged).await?);
            }
            Ok(self.operation.clone())
        })
    }
}
