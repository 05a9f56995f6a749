//! Tags, restoring an old version, and finding a version by its time.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::common::plan_err;
use datafusion::error::Result;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::transaction::Operation;

use crate::error::{At, without_credentials};
use crate::options::LanceOptions;
use crate::transaction::{self, Change, StagedFiles, Target};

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
pub(crate) async fn create_tag(
    dataset: &Arc<Dataset>,
    name: &str,
    if_not_exists: bool,
) -> Result<()> {
    match dataset.tags().create(name, dataset.version_id()).await {
        Err(lance::Error::RefConflict { .. }) if if_not_exists => Ok(()),
        Err(lance::Error::RefConflict { .. }) => plan_err!("tag '{name}' already exists"),
        created => created.at(dataset.uri()),
    }
}

pub(crate) async fn drop_tag(dataset: &Arc<Dataset>, name: &str, if_exists: bool) -> Result<()> {
    match dataset.tags().delete(name).await {
        Err(lance::Error::RefNotFound { .. }) if if_exists => Ok(()),
        Err(lance::Error::RefNotFound { .. }) => plan_err!("tag '{name}' does not exist"),
        deleted => deleted.at(dataset.uri()),
    }
}

/// Adds a version with the rows, columns and indexes of an `old` one.
pub(crate) async fn restore(
    latest: &Arc<Dataset>,
    old: &Arc<Dataset>,
    options: &LanceOptions,
) -> Result<()> {
    if old.manifest().branch != latest.manifest().branch {
        return plan_err!("version {} is on another branch", old.version_id());
    }
    let target = Target::for_change(Arc::clone(latest), options, false).await?;
    let (mut change, staged) = (Restore(old.version_id()), StagedFiles::new(&target));
    transaction::commit(&target, &mut change, staged)
        .await
        .map(|_| ())
}

struct Restore(u64);

impl Change for Restore {
    fn operation<'a>(
        &'a mut self,
        _: Option<&'a Arc<Dataset>>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move { Ok(Some(Operation::Restore { version: self.0 })) })
    }
}
