//! Phase two: the one path by which every change to rows becomes a version.
//!
//! Each attempt checks the change against the newest version N and may publish only N + 1. On
//! losing that race it checks again. After a failure it finds out whether N + 1 is its own before
//! it does anything else.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::common::{DataFusionError, Result};
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::transaction::{Operation, TransactionBuilder};
use lance::dataset::{CommitBuilder, WriteDestination};

use super::fence::Fence;
use super::history::{check_same_table, check_unchanged, version_of, was_made_by};
use super::spec::{ReadVersion, new_id};
use super::staged_files::StagedFiles;
use super::target::Target;
use crate::error::{At, Error};
use crate::table::stores;

/// How long a commit keeps losing races before it reports a conflict.
const CONTENTION_LIMIT: Duration = Duration::from_secs(600);
/// How often a step is tried when the store fails.
const TRIES: u32 = 3;

/// A change whose files have been staged.
pub(crate) trait Change: Send {
    /// Whether an earlier commit has already made this change. Asked before any other check.
    fn is_committed<'a>(
        &'a mut self,
        _latest: Option<&'a Arc<Dataset>>,
    ) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move { Ok(false) })
    }

    /// The operation that makes the change on top of `latest`, or `None` if it changes nothing.
    /// Files that it stages go into `ledger`.
    fn operation<'a>(
        &'a mut self,
        latest: Option<&'a Arc<Dataset>>,
        ledger: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>>;
}

/// Commits `change` under the name `id`, and returns a version that has it. After an error,
/// `ledger` is armed only if nothing can have been published.
pub(crate) async fn publish(
    target: &Target,
    id: &str,
    change: &mut dyn Change,
    ledger: &mut StagedFiles,
) -> Result<Arc<Dataset>> {
    let (uri, started) = (target.uri(), Instant::now());
    let mut latest = newest(target).await?;
    let (mut losses, mut failures) = (0, 0);
    // An earlier request for the version that is about to be tried may still take effect.
    let mut in_doubt = false;
    loop {
        let operation = match prepare(target, change, latest.as_ref(), ledger).await {
            Err(error) if in_doubt => return Err(Error::outcome_unknown(uri, error.to_string())),
            prepared => prepared?,
        };
        let Some(operation) = operation else {
            return latest.ok_or_else(|| Error::conflict(uri, "the table was removed"));
        };
        let version = latest.as_ref().map_or(0, |latest| latest.manifest.version) + 1;
        let sync = target.settings().sync_writes;
        let fence = Arc::new(Fence::new(&target.location, version, sync));
        let attempted = Instant::now();
        ledger.set_armed(false);
        let error = match attempt(target, id, operation, latest.as_deref(), &fence).await {
            Ok(committed) => return Ok(Arc::new(committed)),
            Err(error) => error,
        };
        in_doubt |= fence.may_have_published();
        ledger.set_armed(!in_doubt);
        let (outcome, newer) = match find_outcome(target, id, version).await {
            Ok(found) => found,
            Err(_) if in_doubt => return Err(Error::outcome_unknown(uri, error.to_string())),
            Err(_) => return Err(error),
        };
        match (outcome, newer) {
            (Outcome::Ours, Some(newer)) => {
                ledger.set_armed(false);
                return Ok(newer);
            }
            (Outcome::Gone, _) if in_doubt => {
                let why = format!("version {version} was cleaned up before it could be examined");
                return Err(Error::outcome_unknown(uri, why));
            }
            (Outcome::Foreign | Outcome::Gone, newer) => {
                in_doubt = false;
                ledger.set_armed(true);
                if started.elapsed() > CONTENTION_LIMIT {
                    return Err(Error::conflict(uri, "other writers kept committing first"));
                }
                losses += 1;
                latest = newer;
                if losses > 1 {
                    back_off(losses, attempted.elapsed()).await;
                    latest = newest(target).await?;
                }
            }
            (_, _) => {
                in_doubt &= !fence.failures_are_final();
                ledger.set_armed(!in_doubt);
                failures += 1;
                match (failures < TRIES && is_transient(&error), in_doubt) {
                    (true, _) => back_off(failures, attempted.elapsed()).await,
                    (false, true) => return Err(Error::outcome_unknown(uri, error.to_string())),
                    (false, false) => return Err(error),
                }
            }
        }
    }
}

/// Commits a change that this process staged, and removes its files if that fails.
pub(crate) async fn commit(
    target: &Target,
    change: &mut dyn Change,
    mut ledger: StagedFiles,
) -> Result<Arc<Dataset>> {
    let published = publish(target, &new_id(), change, &mut ledger).await;
    ledger.settle(published).await
}

async fn prepare(
    target: &Target,
    change: &mut dyn Change,
    latest: Option<&Arc<Dataset>>,
    ledger: &mut StagedFiles,
) -> Result<Option<Operation>> {
    let mut read = None;
    if let Some(basis) = target.spec.basis {
        read = check_same_table(target.uri(), basis, latest).await?;
    }
    if change.is_committed(latest).await? {
        return Ok(None);
    }
    if let Some(latest) = latest.filter(|_| target.spec.reads_target) {
        let planned = (target.dataset.as_ref())
            .filter(|dataset| Some(ReadVersion::of(dataset)) == target.spec.basis);
        check_unchanged(
            target.uri(),
            read.as_ref().or(planned).map(|d| &**d),
            latest,
        )?;
    }
    let operation = change.operation(latest, ledger).await?;
    ledger.seal().await?;
    Ok(operation)
}

pub(crate) async fn newest(target: &Target) -> Result<Option<Arc<Dataset>>> {
    match &target.dataset {
        Some(dataset) => stores::latest_if_any(dataset).await,
        None => target.location.open().await,
    }
}

async fn attempt(
    target: &Target,
    id: &str,
    operation: Operation,
    latest: Option<&Dataset>,
    fence: &Arc<Fence>,
) -> Result<Dataset> {
    let (location, settings) = (&target.location, target.settings());
    let store = fence.around(&location.store);
    let defines_table = matches!(operation, Operation::Overwrite { .. });
    let destination = match latest {
        Some(latest) => Arc::new(latest.with_object_store(Arc::clone(&store), None)).into(),
        None => WriteDestination::Uri(&location.uri),
    };
    let mut builder = CommitBuilder::new(destination)
        .with_object_store(store)
        .with_store_params(location.params.clone())
        .with_session(Arc::clone(&location.session))
        .use_stable_row_ids(settings.stable_row_ids)
        .enable_v2_manifest_paths(settings.v2_manifest_paths)
        .with_skip_auto_cleanup(settings.skip_auto_cleanup)
        .with_max_retries(0);
    if defines_table {
        builder = builder.with_storage_format(target.file_version.to_selector());
    }
    if let Some(handler) = target
        .params
        .commit_handler
        .as_ref()
        .or(location.commit_handler.as_ref())
    {
        builder = builder.with_commit_handler(Arc::clone(handler));
    }
    let transaction = TransactionBuilder::new(latest.map_or(0, |d| d.manifest.version), operation)
        .uuid(id.to_owned())
        .transaction_properties(settings.properties.clone().map(Arc::new))
        .build();
    let committed = Box::pin(builder.execute(transaction))
        .await
        .at(target.uri())?;
    Ok(committed.with_object_store(Arc::clone(&location.store), None))
}

/// Who has the version that an attempt tried to publish.
enum Outcome {
    Ours,
    Foreign,
    Absent,
    /// It was published and has been cleaned up since.
    Gone,
}

async fn find_outcome(
    target: &Target,
    id: &str,
    version: u64,
) -> Result<(Outcome, Option<Arc<Dataset>>)> {
    let look = || async {
        let latest = newest(target).await?;
        let outcome = match latest.as_ref().filter(|d| d.manifest.version >= version) {
            None => Outcome::Absent,
            Some(latest) => match version_of(latest, version).await? {
                None => Outcome::Gone,
                Some(found) if was_made_by(&found, id) => Outcome::Ours,
                Some(_) => Outcome::Foreign,
            },
        };
        Ok((outcome, latest))
    };
    for tried in 1..TRIES {
        match look().await {
            Ok(found) => return Ok(found),
            Err(DataFusionError::External(_)) => back_off(tried, Duration::from_millis(20)).await,
            Err(other) => return Err(other),
        }
    }
    look().await
}

/// Waits a random while that grows with the number of `tries` and the `cost` of one.
pub(crate) async fn back_off(tries: u32, cost: Duration) {
    let longest = cost
        .saturating_mul(1 << tries.min(4))
        .min(Duration::from_secs(5));
    tokio::time::sleep(longest.mul_f64(rand::random())).await;
}

/// Whether the store failed, as opposed to Lance refusing the change.
fn is_transient(error: &DataFusionError) -> bool {
    use lance::Error::{InvalidInput, NotSupported, Schema, SchemaMismatch};
    let Some(Error::Lance { source, .. }) = Error::find(error) else {
        return true;
    };
    !matches!(
        **source,
        InvalidInput { .. } | NotSupported { .. } | Schema { .. } | SchemaMismatch { .. }
    )
}
