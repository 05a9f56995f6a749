//! Adds statistics to the data files that lack them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::Schema;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::fragment::{FileFragment, FragReadConfig};
use lance_core::datatypes::Schema as LanceSchema;
use lance_table::format::{DataFile, Fragment};

use super::cache::StatsCache;
use super::collect::{FileStats, StatsCollector};
use super::column::Bucket;
use super::store::{folder_of, record};
use super::zone::ZONE_ROWS;
use crate::error::At;
use crate::table::{ColumnLocation, StoredColumn, fragment_sizes};

/// Statistics are stored after this many files, so an interrupted run keeps most of its work.
const FILES_PER_PACK: usize = 1024;
const BATCH_BYTES: u64 = 16 << 20;

/// A data file, as a fragment of its own, and the fields to read from it.
struct FileTask {
    fragment: Fragment,
    file: DataFile,
    field_ids: Vec<i32>,
    /// The bucket and the order that the writer gave the rows, by top-level column of the table.
    bucket: Option<(usize, Bucket)>,
    order: Vec<(usize, SortOptions)>,
}

/// Returns how many data files of this version were read.
pub(crate) async fn analyze(dataset: &Arc<Dataset>) -> Result<usize> {
    run(dataset, files_without_statistics(dataset).await?).await
}

/// Analyzes just the named `files`, each with the bucket that all its rows are in, and records
/// `order` for those that turn out to be in it.
pub(crate) async fn analyze_rewritten(
    dataset: &Arc<Dataset>,
    files: &HashMap<String, Option<(usize, Bucket)>>,
    order: &[(usize, SortOptions)],
) -> Result<usize> {
    let tasks = files_without_statistics(dataset).await?.into_iter();
    let tasks = tasks.filter_map(|task| {
        let (bucket, order) = (*files.get(&task.file.path)?, order.to_vec());
        Some(FileTask {
            bucket,
            order,
            ..task
        })
    });
    run(dataset, tasks.collect()).await
}

async fn run(dataset: &Arc<Dataset>, tasks: Vec<FileTask>) -> Result<usize> {
    let count = tasks.len();
    let (store, root) = folder_of(dataset).await?;
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let dataset = Arc::clone(dataset);
    let mut packs = stream::iter(tasks)
        .map(move |task| SpawnedTask::spawn(read_file(Arc::clone(&dataset), task)))
        .buffer_unordered(threads)
        .map(|joined| joined.map_err(|error| DataFusionError::ExecutionJoin(error.into()))?)
        .try_chunks(FILES_PER_PACK)
        .boxed();
    while let Some(files) = packs.next().await {
        record(&store, &root, files.map_err(|failed| failed.1)?).await?;
    }
    Ok(count)
}

async fn files_without_statistics(dataset: &Arc<Dataset>) -> Result<Vec<FileTask>> {
    let sizes = fragment_sizes(dataset).await?;
    let tops = dataset.schema().fields.iter();
    let leaves: Vec<_> = tops.flat_map(StoredColumn::leaves).collect();
    let known = StatsCache::default().load(dataset, &sizes, &leaves).await;
    let mut tasks = Vec::new();
    for (index, (fragment, size)) in dataset.fragments().iter().zip(&sizes).enumerate() {
        for file in &fragment.files {
            let missing = leaves.iter().zip(&known).filter(|(leaf, stats)| {
                let is_here = matches!(leaf.locate(fragment), ColumnLocation::File { file: at, .. } if at.path == file.path);
                is_here && !stats[index].as_ref().is_some_and(|stats| stats.is_stored)
            });
            let field_ids: Vec<_> = missing.map(|(leaf, _)| leaf.field.id).collect();
            if field_ids.is_empty() {
                continue;
            }
            // Without deletions and overlays, because older versions read these rows too.
            let mut fragment = fragment.clone();
            fragment.files = vec![file.clone()];
            fragment.overlays.clear();
            fragment.deletion_file = None;
            fragment.physical_rows = Some(size.rows as usize);
            tasks.push(FileTask {
                fragment,
                file: file.clone(),
                field_ids,
                bucket: None,
                order: Vec::new(),
            });
        }
    }
    Ok(tasks)
}

async fn read_file(dataset: Arc<Dataset>, task: FileTask) -> Result<FileStats> {
    let name = format!("{}, data file {}", dataset.uri(), task.file.path);
    let projection: LanceSchema = dataset.schema().project_by_ids(&task.field_ids, true);
    let rows = task.fragment.physical_rows.unwrap_or(0).max(1) as u64;
    let row_bytes = task
        .file
        .file_size_bytes
        .get()
        .map_or(0, |size| size.get() / rows);
    let batch_rows = (BATCH_BYTES / row_bytes.max(1)).clamp(1, ZONE_ROWS.into()) as u32;

    let fragment = FileFragment::new(Arc::clone(&dataset), task.fragment);
    let reader = fragment
        .open(&projection, FragReadConfig::default())
        .await
        .at(&name)?;
    let mut batches = reader.read_all(batch_rows).await.at(&name)?.buffered(2);
    let mut collector = StatsCollector::new(&Schema::from(&projection));
    if projection.top_level_field_ids() == dataset.schema().top_level_field_ids() {
        collector = collector.with_order(task.order);
        if let Some((column, bucket)) = task.bucket {
            collector.set_bucket(column, bucket);
        }
    }
    while let Some(batch) = batches.try_next().await.at(&name)? {
        collector.push(&batch)?;
    }
    Ok(collector.finish_as_read(&task.file, dataset.schema()))
}
