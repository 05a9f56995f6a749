//! `VACUUM`: removes old versions, the files that only they used, abandoned files, and the
//! statistics of all of those.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use chrono::{DateTime, TimeDelta, Utc};
use datafusion::common::exec_err;
use datafusion::error::Result;
use futures::TryStreamExt;
use lance::Dataset;
use lance::dataset::cleanup::{CleanupFileKind, CleanupPolicy};

use super::bases::BaseFiles;
use crate::error::{At, Error, without_credentials};
use crate::options::StatementOptions;
use crate::stats;
use crate::table::dependents;
use crate::table::stores::{Location, is_missing, manifest_version};
use crate::transaction::Lease;

/// How long a version stays readable after it stopped being the latest, unless told otherwise.
const DEFAULT_RETENTION: TimeDelta = TimeDelta::days(7);
const MAX_SECONDS: i64 = 1_000 * 366 * 86_400;

/// What a VACUUM removed.
#[derive(Default)]
pub(crate) struct Removed {
    pub(super) versions: u64,
    pub(super) data_files: u64,
    pub(super) bytes: u64,
}

impl Removed {
    pub(crate) fn to_row(&self) -> Result<RecordBatch> {
        let number = |value| Arc::new(UInt64Array::from(vec![value])) as ArrayRef;
        Ok(RecordBatch::try_from_iter([
            ("versions_removed", number(self.versions)),
            ("data_files_removed", number(self.data_files)),
            ("bytes_removed", number(self.bytes)),
        ])?)
    }
}

pub(crate) async fn run(dataset: &Arc<Dataset>, options: StatementOptions) -> Result<Removed> {
    let lease = Lease::for_cleanup(&Location::of(dataset).await?, dataset).await?;
    let removed = Box::pin(clean(dataset, options)).await;
    lease.release().await;
    removed
}

/// What [`run`] would remove now. It writes nothing, not even a lease.
pub(crate) async fn dry_run(dataset: &Arc<Dataset>, options: StatementOptions) -> Result<Removed> {
    let policy = policy(dataset, options).await?;
    let cleanup = dataset.cleanup(policy).with_max_candidate_files(usize::MAX);
    let found = unless_overtaken(dataset, Box::pin(cleanup.explain()).await)?;
    let manifests = (found.candidate_files.iter())
        .filter(|file| file.kind == CleanupFileKind::Manifest)
        .filter_map(|file| manifest_version(file.path.rsplit('/').next()?));
    let manifests: HashSet<u64> = manifests.collect();
    let kept = BaseFiles::outside(dataset, &manifests).await?;
    let unused = unused_in_bases(dataset, BaseFiles::of(dataset).await?, &kept).await?;
    let (files, bytes) = unused.measure(dataset).await?;
    Ok(Removed {
        versions: found.stats.old_versions,
        data_files: found.stats.data_files_removed + files,
        bytes: found.stats.bytes_removed + bytes,
    })
}

fn unless_overtaken<T>(dataset: &Dataset, cleaned: lance::Result<T>) -> Result<T> {
    match cleaned {
        Err(error) if is_missing(&error) => Err(Error::conflict(
            dataset.uri(),
            "another cleanup removed a version first; try again",
        )),
        cleaned => cleaned.at(dataset.uri()),
    }
}

async fn unused_in_bases(dataset: &Dataset, all: BaseFiles, kept: &BaseFiles) -> Result<BaseFiles> {
    let (uri, unused) = (dataset.uri(), all.without(kept));
    // A branch may still use files that no version of the table names.
    if unused.names().next().is_some() && !dataset.branches().list().await.at(uri)?.is_empty() {
        return Ok(BaseFiles::default());
    }
    Ok(unused)
}

async fn clean(dataset: &Arc<Dataset>, options: StatementOptions) -> Result<Removed> {
    let uri = dataset.uri();
    let policy = policy(dataset, options).await?;
    let base_files = BaseFiles::of(dataset).await?;
    let removed = unless_overtaken(dataset, dataset.cleanup_with_policy(policy).await)?;
    let kept = BaseFiles::of(dataset).await?;
    let unused = unused_in_bases(dataset, base_files, &kept).await?;
    let (files, bytes) = unused.delete(dataset).await?;
    forget_removed_files(dataset, &kept).await?;
    if removed.failed_deletes > 0 {
        return exec_err!(
            "VACUUM could not delete {} files of {}; it is safe to run again",
            removed.failed_deletes,
            without_credentials(uri)
        );
    }
    Ok(Removed {
        versions: removed.old_versions,
        data_files: removed.data_files_removed + files,
        bytes: removed.bytes_removed + bytes,
    })
}

/// A version is removed only if every option given allows it.
async fn policy(dataset: &Dataset, mut options: StatementOptions) -> Result<CleanupPolicy> {
    let older_than = options.number("older_than_seconds", 0..=MAX_SECONDS)?;
    let before_time = options.number("before_timestamp_millis", 0..=MAX_SECONDS * 1_000)?;
    let before_version = options.number("before_version", 1..=u64::MAX)?;
    let retained = options.number("retain_n_versions", 1..=usize::MAX)?;
    let delete_unverified = options.flag("delete_unverified")?.unwrap_or(false);
    let error_if_tagged_old_versions = options
        .flag("error_if_tagged_old_versions")?
        .unwrap_or(false);
    options.finish("VACUUM")?;

    let is_default = older_than.is_none()
        && before_time.is_none()
        && before_version.is_none()
        && retained.is_none();
    let age = older_than
        .map(TimeDelta::seconds)
        .or(is_default.then_some(DEFAULT_RETENTION));
    let times = [
        age.map(|age| Utc::now() - age),
        before_time.and_then(DateTime::from_timestamp_millis),
    ];

    let mut oldest_kept = before_version.unwrap_or(u64::MAX).min(dataset.version_id());
    if let Some(count) = retained {
        let versions = dataset.version_refs().await.at(dataset.uri())?;
        let oldest = versions
            .iter()
            .rev()
            .take(count)
            .map(|version| version.version)
            .min();
        oldest_kept = oldest_kept.min(oldest.unwrap_or(0));
    }
    if let Some(time) = times.into_iter().flatten().min() {
        // Lance goes by when a version was written. One written long ago may have been the latest
        // until a moment ago, and a query or a write in progress may still be reading it.
        let versions = dataset.versions().await.at(dataset.uri())?;
        let earlier = versions
            .iter()
            .take_while(|version| version.timestamp <= time);
        oldest_kept = oldest_kept.min(earlier.last().map_or(0, |version| version.version));
    }
    let mut policy = CleanupPolicy {
        before_version: Some(oldest_kept),
        delete_unverified,
        error_if_tagged_old_versions,
        ..CleanupPolicy::default()
    };
    dependents::spare(dataset, &mut policy).await?;
    Ok(policy)
}

/// Keeps the statistics of the files that are still stored, staged ones included.
async fn forget_removed_files(dataset: &Dataset, in_bases: &BaseFiles) -> Result<()> {
    // A file is stored before its statistics are, so only those recorded by now can be outdated.
    let recorded = stats::recorded_files(dataset).await?;
    let uri = dataset.uri();
    let store = dataset.object_store(None).await.at(uri)?;
    let stored = store
        .list(Some(dataset.data_dir()))
        .map_ok(|file| file.location.filename().map(str::to_owned));
    let mut kept: HashSet<String> = stored
        .try_filter_map(|name| async { Ok(name) })
        .try_collect()
        .await
        .at(uri)?;
    // These may be under other base paths.
    let files = dataset
        .fragments()
        .iter()
        .flat_map(|fragment| &fragment.files);
    kept.extend(files.map(|file| file.path.clone()));
    kept.extend(in_bases.names().cloned());
    stats::retain(dataset, &|file| {
        kept.contains(file) || !recorded.contains(file)
    })
    .await
}
