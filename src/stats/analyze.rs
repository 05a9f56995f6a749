//! Adds statistics and checksums to the data files that lack them.

use std::collections::{BTreeMap, HashMap};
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
use super::checksums::RecordedChecksums;
use super::collect::{FileStats, StatsCollector};
use super::column::{Bucket, FileIdentity};
use super::store::{folder_of, record};
use super::zone::ZONE_ROWS;
use crate::error::At;
use crate::format::blob_files::{BlobFile, blob_files};
use crate::format::checksum::BlockChecksums;
use crate::format::decode::damaged_file;
use crate::format::paths::{data_file_path, display_path};
use crate::table::{ColumnLocation, StoredColumn, fragment_sizes};

/// Statistics are stored after this many files, so an interrupted run keeps most of its work.
const FILES_PER_PACK: usize = 1024;
const BATCH_BYTES: u64 = 16 << 20;

/// A data file that lacks a checksum, or the statistics of some fields.
struct FileTask {
    fragment: Fragment,
    rows: u32,
    file: DataFile,
    /// The fields that lack statistics.
    field_ids: Vec<i32>,
    /// The bucket and the order that the writer gave the rows, by top-level column of the table.
    bucket: Option<(usize, Bucket)>,
    order: Vec<(usize, SortOptions)>,
}

/// Returns how many data files of this version were read.
pub(crate) async fn analyze(dataset: &Arc<Dataset>) -> Result<usize> {
    let (tasks, recorded) = plan(dataset).await?;
    run(dataset, tasks, recorded).await
}

/// Analyzes just the named `files`, each with the bucket that all its rows are in, and records
/// `order` for those that turn out to be in it.
pub(crate) async fn analyze_rewritten(
    dataset: &Arc<Dataset>,
    files: &HashMap<String, Option<(usize, Bucket)>>,
    order: &[(usize, SortOptions)],
) -> Result<usize> {
    let (tasks, recorded) = plan(dataset).await?;
    let tasks = tasks.into_iter().filter_map(|task| {
        let (bucket, order) = (*files.get(&task.file.path)?, order.to_vec());
        Some(FileTask {
            bucket,
            order,
            ..task
        })
    });
    run(dataset, tasks.collect(), recorded).await
}

async fn run(
    dataset: &Arc<Dataset>,
    tasks: Vec<FileTask>,
    recorded: RecordedChecksums,
) -> Result<usize> {
    let count = tasks.len();
    let (store, root) = folder_of(dataset).await?;
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let (dataset, recorded) = (Arc::clone(dataset), Arc::new(recorded));
    let mut packs = stream::iter(tasks)
        .map(move |task| {
            let (dataset, recorded) = (Arc::clone(&dataset), Arc::clone(&recorded));
            SpawnedTask::spawn(analyze_file(dataset, recorded, task))
        })
        .buffer_unordered(threads)
        .map(|joined| joined.map_err(|error| DataFusionError::ExecutionJoin(error.into()))?)
        .try_chunks(FILES_PER_PACK)
        .boxed();
    while let Some(files) = packs.next().await {
        record(&store, &root, files.map_err(|failed| failed.1)?).await?;
    }
    Ok(count)
}

/// Finds the files that lack something, and loads the checksums that there are.
async fn plan(dataset: &Arc<Dataset>) -> Result<(Vec<FileTask>, RecordedChecksums)> {
    let sizes = fragment_sizes(dataset).await?;
    let tops = dataset.schema().fields.iter();
    let leaves: Vec<_> = tops.flat_map(StoredColumn::leaves).collect();
    let known = StatsCache::default().load(dataset, &sizes, &leaves).await;
    let mut recorded = RecordedChecksums::default();
    recorded.load(dataset).await?;
    let mut tasks = Vec::new();
    for (index, (fragment, size)) in dataset.fragments().iter().zip(&sizes).enumerate() {
        for file in fragment.referenced_lance_files() {
            let missing = leaves.iter().zip(&known).filter(|(leaf, stats)| {
                let is_here = matches!(leaf.locate(fragment), ColumnLocation::File { file: at, .. } if at.path == file.path);
                is_here && !stats[index].as_ref().is_some_and(|stats| stats.is_stored)
            });
            let field_ids: Vec<_> = missing.map(|(leaf, _)| leaf.field.id).collect();
            if field_ids.is_empty() && recorded.of_file(file).is_some() {
                continue;
            }
            tasks.push(FileTask {
                fragment: fragment.clone(),
                rows: size.rows,
                file: file.clone(),
                field_ids,
                bucket: None,
                order: Vec::new(),
            });
        }
    }
    Ok((tasks, recorded))
}

/// A file that has a checksum keeps it, and must match it before statistics are taken from it.
async fn analyze_file(
    dataset: Arc<Dataset>,
    recorded: Arc<RecordedChecksums>,
    task: FileTask,
) -> Result<FileStats> {
    let store = dataset.object_store(task.file.base_id).await;
    let (store, path) = (
        store.at(dataset.uri())?,
        data_file_path(&dataset, &task.file)?,
    );
    let name = display_path(&store, &path);
    let known = recorded.of_file(&task.file).map(Arc::as_ref);
    let found = BlockChecksums::compute(&store, &path, known).await;
    let found = found.at(&name)?;
    if let Some(known) = known {
        (known.compare(&found)).map_err(|what| damaged_file(&name, what))?;
        return collect_statistics(&dataset, task).await;
    }
    let size = task.file.file_size_bytes.get();
    if let Some(size) = size.filter(|size| size.get() != found.size) {
        let what = format!("it has {} bytes instead of {size}", found.size);
        return Err(damaged_file(&name, what));
    }
    let blobs = blob_checksums(&dataset, &recorded, &task).await?;
    let statistics = match task.field_ids.is_empty() {
        true => FileStats {
            file: Arc::new(FileIdentity::new(&task.file, task.rows)),
            columns: BTreeMap::new(),
        },
        false => collect_statistics(&dataset, task).await?,
    };
    Ok(statistics.with_checksums(found, blobs))
}

/// A blob file that came from an earlier data file keeps the checksum that it had there.
async fn blob_checksums(
    dataset: &Arc<Dataset>,
    recorded: &RecordedChecksums,
    task: &FileTask,
) -> Result<BTreeMap<BlobFile, BlockChecksums>> {
    let mut all = BTreeMap::new();
    for (blob, end) in blob_files(dataset, &task.fragment, &task.file).await? {
        let checksums = match recorded.of_blob(&blob) {
            Some(known) => BlockChecksums::clone(known),
            None => {
                let store = dataset.object_store(blob.base).await.at(dataset.uri())?;
                let path = blob.full_path(dataset)?;
                let name = display_path(&store, &path);
                let found = BlockChecksums::compute(&store, &path, None).await;
                let found = found.at(&name)?;
                if found.size < end {
                    return Err(damaged_file(&name, "it is truncated"));
                }
                found
            }
        };
        all.insert(blob, checksums);
    }
    Ok(all)
}

async fn collect_statistics(dataset: &Arc<Dataset>, mut task: FileTask) -> Result<FileStats> {
    // Without deletions and overlays, because older versions read these rows too.
    task.fragment.files = vec![task.file.clone()];
    task.fragment.overlays.clear();
    task.fragment.deletion_file = None;
    task.fragment.physical_rows = Some(task.rows as usize);

    let name = format!("{}, data file {}", dataset.uri(), task.file.path);
    let projection: LanceSchema = dataset.schema().project_by_ids(&task.field_ids, true);
    let rows = u64::from(task.rows.max(1));
    let row_bytes = task
        .file
        .file_size_bytes
        .get()
        .map_or(0, |size| size.get() / rows);
    let batch_rows = (BATCH_BYTES / row_bytes.max(1)).clamp(1, ZONE_ROWS.into()) as u32;

    let fragment = FileFragment::new(Arc::clone(dataset), task.fragment);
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
