//! Tags, restoring an old version, and finding a version by its time.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::common::plan_err;
use datafusion::error::Result;
use lance::Dataset;
use lance::dataset::transaction::Operation;
use uuid::Uuid;

use crate::error::{At, Error, without_credentials};
use crate::options::LanceOptions;
use crate::table::stores::{self, Location};
use crate::transaction::{
    Activity, Lease, Target, WriteTransaction, check_files, files_not_in, latest_of_same_table,
};

/// The version that was the latest at `time`.
pub(crate) async fn latest_at(dataset: &Dataset, time: DateTime<Utc>) -> Result<u64> {
    let table = without_credentials(dataset.uri());
    let versions = dataset.versions().await.at(dataset.uri())?;
    let Some(at) = versions
        .iter()
        .rposition(|version| version.timestamp <= time)
    else {
        let oldest = versions
            .first()
            .map(|version| version.timestamp)
            .unwrap_or_default();
        return plan_err!("{table} has no version as of {time}; its oldest is from {oldest}");
    };
    // After a tagged version that VACUUM kept, the one that was the latest then may be gone.
    let found = &versions[at];
    match versions.get(at + 1) {
        Some(next) if next.version != found.version + 1 && found.timestamp != time => plan_err!(
            "{table} has no version as of {time}: those between {} and {} were removed",
            found.version,
            next.version
        ),
        _ => Ok(found.version),
    }
}

/// Tags the version that `dataset` has checked out.
pub(crate) async fn create_tag(dataset: &Dataset, name: &str, if_not_exists: bool) -> Result<()> {
    latest_of_same_table(dataset).await?;
    let created = match dataset.tags().create(name, dataset.version_id()).await {
        Err(lance::Error::RefConflict { .. }) if if_not_exists => return Ok(()),
        Err(lance::Error::RefConflict { .. }) => return plan_err!("tag '{name}' already exists"),
        created => created.at(dataset.uri()),
    };
    let checked = check_still_stored(dataset).await;
    if created.is_ok() && checked.is_err() {
        delete_tag(dataset, name).await?;
    }
    checked.and(created)
}

/// Fails unless a tag that has just been put came in time to keep the version of `dataset`.
pub(super) async fn check_still_stored(dataset: &Dataset) -> Result<()> {
    // DROP BRANCH may have looked for tags already, and they outlast its folder.
    if dataset.manifest.branch.is_some() {
        Lease::check_absent(&Location::of(dataset).await?, Activity::Drop).await?;
    }
    // A VACUUM that is under way may have listed the tags already. It keeps the latest version.
    if latest_of_same_table(dataset).await?.version_id() != dataset.version_id() {
        Lease::check_absent(&Location::of(dataset).await?, Activity::Vacuum).await?;
    }
    if !stores::is_stored(dataset).await? {
        let reason = format!("version {} has been removed", dataset.version_id());
        return Err(Error::conflict(dataset.uri(), reason));
    }
    Ok(())
}

pub(crate) async fn drop_tag(dataset: &Dataset, name: &str, if_exists: bool) -> Result<()> {
    latest_of_same_table(dataset).await?;
    if !delete_tag(dataset, name).await? && !if_exists {
        return plan_err!("tag '{name}' does not exist");
    }
    Ok(())
}

/// Returns whether there was such a tag.
async fn delete_tag(dataset: &Dataset, name: &str) -> Result<bool> {
    match dataset.tags().delete(name).await {
        Err(error) if matches!(error, lance::Error::RefNotFound { .. }) || error.is_not_found() => {
            Ok(false)
        }
        deleted => deleted.at(dataset.uri()).map(|()| true),
    }
}

/// Adds a version with the rows, columns and indexes of an `old` one.
pub(crate) async fn restore(
    latest: &Arc<Dataset>,
    old: &Dataset,
    session: &LanceOptions,
) -> Result<()> {
    let version = old.version_id();
    if old.manifest().branch != latest.manifest().branch {
        return plan_err!("version {version} is on another branch");
    }
    let target = Target::for_change(Arc::clone(latest), session, false).await?;
    // Every client's cleanup spares a tagged version, and so the files that are about to be used again.
    let tag = format!("restore-{}", Uuid::new_v4().simple());
    create_tag(old, &tag, false).await?;
    // A cleanup that was interrupted leaves versions whose files are gone.
    let checked = check_files(&target, &files_not_in(latest, old.fragments())).await;
    let restore = checked.map(|()| Operation::Restore { version });
    let restored = WriteTransaction::begin(&target).commit(restore).await;
    if let Err(error) = delete_tag(old, &tag).await {
        log::warn!("the tag {tag} is left behind: {error}");
    }
    restored.map(|_| ())
}
