//! Has Lance rewrite chosen groups of fragments, which also moves indexes and stable row ids, and
//! adds what Lance leaves out: syncing, cleaning up after a failure, and statistics.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::index::DatasetIndexRemapperOptions;
use lance::dataset::optimize::{
    CompactionMetrics, CompactionOptions, CompactionTask, RewriteResult, TaskData,
    commit_compaction,
};
use lance_table::format::Fragment;

use crate::error::At;
use crate::stats;
use crate::stats::Bucket;
use crate::transaction::{
    ReadVersion, StagedFiles, Target, check_files, check_same_table, durable, locate, newest,
    sync_file,
};

/// Rewrites each group of fragments of `dataset`, with its rows in the order given. A group's
/// number is the bucket that all its rows are in.
pub(crate) async fn compact(
    target: &Arc<Target>,
    dataset: &Arc<Dataset>,
    groups: Vec<(Vec<Fragment>, Option<u32>)>,
    options: &CompactionOptions,
) -> Result<CompactionMetrics> {
    let mut ledger = StagedFiles::new(target);
    let rewritten = async {
        let rewrites = groups
            .iter()
            .map(|(fragments, _)| rewrite(target, dataset, fragments, options, &ledger));
        let rewrites = futures::stream::iter(Vec::from_iter(rewrites))
            .buffered(options.num_threads.unwrap_or(2));
        let results: Vec<_> = rewrites.try_collect().await?;
        ledger.seal().await?;
        check_same_table(
            target.uri(),
            ReadVersion::of(dataset),
            newest(target).await?.as_ref(),
        )
        .await?;
        let fragments = results
            .iter()
            .flat_map(|result| result.new_fragments.clone());
        check_files(target, &Vec::from_iter(fragments)).await?;
        Ok(results)
    };
    let rewritten = rewritten.await;
    // From here the files may be published. If they are not, VACUUM removes them.
    let results = ledger.settle(rewritten).await?;
    let mut buckets = HashMap::new();
    for (result, (_, value)) in results.iter().zip(&groups) {
        let bucket = target.layout.bucket.zip(*value);
        let bucket = bucket.map(|((column, count), value)| (column, Bucket { count, value }));
        let files = result
            .new_fragments
            .iter()
            .flat_map(|fragment| &fragment.files);
        buckets.extend(files.map(|file| (file.path.clone(), bucket)));
    }
    let mut compacted = match target.settings().sync_writes {
        true => durable(dataset).await?,
        false => Dataset::clone(dataset),
    };
    let remapper = Arc::new(DatasetIndexRemapperOptions::default());
    let metrics = Box::pin(commit_compaction(
        &mut compacted,
        results,
        remapper,
        options,
    ))
    .await
    .at(target.uri())?;
    if let Err(error) =
        stats::analyze_rewritten(&Arc::new(compacted), &buckets, &target.layout.order).await
    {
        log::warn!(
            "no statistics were recorded for the compacted files of {}: {error}",
            target.uri()
        );
    }
    Ok(metrics)
}

async fn rewrite(
    target: &Target,
    dataset: &Dataset,
    fragments: &[Fragment],
    options: &CompactionOptions,
    ledger: &StagedFiles,
) -> Result<RewriteResult> {
    let task = CompactionTask {
        task: TaskData {
            fragments: fragments.to_vec(),
        },
        read_version: dataset.version_id(),
        options: options.clone(),
    };
    let result = Box::pin(task.execute(dataset)).await.at(target.uri())?;
    for (file, _) in locate(target, &result.new_fragments).await? {
        let (path, is_local) = (file.path.clone(), file.store.has_direct_local_paths());
        ledger.record(file);
        if target.settings().sync_writes && is_local {
            sync_file(&path)
                .await
                .map_err(lance::Error::from)
                .at(target.uri())?;
        }
    }
    Ok(result)
}
