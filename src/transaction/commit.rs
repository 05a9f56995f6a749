//! Publishes a staged change as one version.
//!
//! Each attempt checks the change against the latest version N and may publish only N + 1. On
//! losing that race it checks again. After a failure it finds out whether N + 1 is its own before
//! it does anything else. After winning it confirms that the number was not one that cleanup freed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::common::{DataFusionError, Result};
use lance::Dataset;
use lance::dataset::cleanup::{auto_cleanup_hook, build_cleanup_policy};
use lance::dataset::transaction::{Operation, TransactionBuilder};
use lance::dataset::{CommitBuilder, WriteDestination};
use lance_table::format::Fragment;

use super::change::Change;
use super::cloned::ClonedVersion;
use super::combined::{COMBINED_KEY, combine};
use super::conflict::{check_dependency, check_same_table, files_not_in, was_made_by};
use super::descent::{self, Descent};
use super::fence::Fence;
use super::folder_lock::FolderLock;
use super::lease::{Activity, Lease};
use super::staged_files::{StagedFiles, check_files};
use super::target::Target;
use crate::error::{At, Error};
use crate::table::{ReadVersion, dependents, mem_wal, stores};

/// How long a commit keeps losing races before it reports a conflict.
const CONTENTION_LIMIT: Duration = Duration::from_secs(600);
/// How often a step is tried when the store fails.
const TRIES: u32 = 3;

pub(super) struct Committer<'a> {
    target: &'a Target,
    id: &'a str,
    staged: &'a mut StagedFiles,
    /// The version that the next attempt goes on top of, or `None` if there is no table.
    latest: Option<Arc<Dataset>>,
    /// What Lance takes for that version, if the attempt also adds columns.
    base: Option<Box<Dataset>>,
    /// An earlier request for the next version may still take effect.
    in_doubt: bool,
    files_checked: bool,
    started: Instant,
    losses: u32,
    failures: u32,
}

/// Who has the version that an attempt tried to publish.
enum Outcome {
    Ours(Arc<Dataset>),
    Foreign,
    Absent,
    /// It was published and has been cleaned up since.
    Gone,
}

impl<'a> Committer<'a> {
    pub(super) fn new(target: &'a Target, id: &'a str, staged: &'a mut StagedFiles) -> Self {
        Self {
            target,
            id,
            staged,
            latest: None,
            base: None,
            in_doubt: false,
            files_checked: false,
            started: Instant::now(),
            losses: 0,
            failures: 0,
        }
    }

    /// Returns a version that has `change`. After an error, the staged files count as removable
    /// only if nothing can have been published.
    pub(super) async fn commit(mut self, change: &mut dyn Change) -> Result<Arc<Dataset>> {
        self.staged.seal().await?;
        if change.as_clone().is_some() {
            self.staged.check().await?;
        }
        self.latest = self.target.latest().await?;
        loop {
            let operation = match self.prepare(change).await {
                Ok(Some(operation)) => operation,
                Ok(None) => {
                    let removed = || Error::conflict(self.target.uri(), "the table was removed");
                    return self.latest.clone().ok_or_else(removed);
                }
                Err(error) => {
                    self.recover_from(error).await?;
                    continue;
                }
            };
            let cloned = change.as_clone();
            let locked = FolderLock::for_commit(self.target, cloned.is_some()).await;
            let lock = locked.map_err(|error| self.failure(error))?;
            if cloned.is_some() && lock.is_some() {
                // A table may have been created before the lock was ours.
                let latest = self.target.latest().await;
                self.latest = latest.map_err(|error| self.failure(error))?;
                if self.latest.is_some() {
                    continue;
                }
            }
            if let Some(published) = self.publish(operation, cloned).await?
                && self.confirm(&published, cloned.is_some()).await?
            {
                drop(lock);
                self.clean_up(&published).await;
                stores::forget_old_manifests(&published).await;
                return Ok(published);
            }
        }
    }

    /// Checks `change` against the latest version, and returns its operation.
    async fn prepare(&mut self, change: &mut dyn Change) -> Result<Option<Operation>> {
        let target = self.target;
        if let Some(read) = target.spec.read_version {
            check_same_table(target.uri(), read, self.latest.as_ref()).await?;
        }
        self.base = None;
        let operation = match &self.latest {
            None => change.creation(),
            Some(latest) => {
                if change.is_committed(latest).await? {
                    return Ok(None);
                }
                check_dependency(target, change.dependency(), latest).await?;
                let mut operation = change.operation(latest, self.staged).await?;
                if target.spec.new_columns > 0
                    && let Some(schema) = target.evolved_schema(latest)?
                {
                    let (combined, base) = Box::pin(combine(latest, schema, operation)).await?;
                    (operation, self.base) = (Some(combined), Some(Box::new(base)));
                }
                if let Some(operation) = &operation {
                    mem_wal::check(latest, operation).await?;
                }
                operation
            }
        };
        self.staged.seal().await?;
        if let Some(operation) = operation.as_ref().filter(|_| !self.files_checked) {
            check_files(target, &new_fragments(operation, self.latest.as_deref())).await?;
            self.files_checked = true;
        }
        Ok(operation)
    }

    /// Goes on if preparing may have failed because cleanup removed the version that it read.
    async fn recover_from(&mut self, error: DataFusionError) -> Result<()> {
        if !Error::is_conflict(&error)
            && let Some(read) = self.latest.as_deref().map(ReadVersion::of)
            && let Ok(latest) = self.target.latest().await
            && latest.as_ref().is_none_or(|latest| !read.is(latest))
            && !self.in_doubt
            && self.failures < TRIES
        {
            self.failures += 1;
            self.latest = latest;
            return Ok(());
        }
        Err(self.failure(error))
    }

    /// Tries to put the next manifest. `None` means that the caller should prepare again.
    async fn publish(
        &mut self,
        operation: Operation,
        cloned: Option<&ClonedVersion>,
    ) -> Result<Option<Arc<Dataset>>> {
        let (target, attempted) = (self.target, Instant::now());
        let fence = Arc::new(Fence::new(target, self.latest.clone(), &operation).await?);
        self.staged.set_removable(false);
        let base = self.base.as_deref().or(self.latest.as_deref());
        let mut properties = target.settings().properties.clone();
        if self.base.is_some() {
            let properties = properties.get_or_insert_default();
            properties.insert(COMBINED_KEY.to_owned(), "true".to_owned());
        }
        let published = match cloned {
            Some(cloned) => {
                let fenced = fence.around(&target.location.store);
                Box::pin(cloned.publish(&fenced)).await.at(target.uri())
            }
            None => attempt(target, self.id, operation, properties, base, &fence).await,
        };
        let error = match published {
            Ok(published) => return Ok(Some(Arc::new(published))),
            Err(error) => error,
        };
        self.set_in_doubt(self.in_doubt || fence.may_have_published());
        let (id, version) = (self.id, fence.version());
        let Ok((outcome, latest)) = retried(|| find_outcome(target, id, version)).await else {
            return Err(self.failure(error));
        };
        let was_removed = self.latest.is_some() && latest.is_none();
        match outcome {
            Outcome::Ours(published) => return Ok(Some(published)),
            Outcome::Gone if self.in_doubt => {
                let why = format!("version {version} was cleaned up before it could be examined");
                return Err(Error::outcome_unknown(target.uri(), why));
            }
            Outcome::Foreign | Outcome::Gone => self.set_in_doubt(false),
            // S3 refuses a conditional put while another for the same name is under way.
            Outcome::Absent if fence.was_refused() || was_removed => {}
            Outcome::Absent => {
                self.set_in_doubt(self.in_doubt && !fence.failures_are_final());
                self.failures += 1;
                if self.failures >= TRIES || !is_transient(&error) {
                    return Err(self.failure(error));
                }
                back_off(self.failures, attempted.elapsed()).await;
                self.latest = latest;
                return Ok(None);
            }
        }
        self.latest = latest;
        self.after_lost_race(attempted.elapsed()).await?;
        Ok(None)
    }

    async fn after_lost_race(&mut self, cost: Duration) -> Result<()> {
        if self.started.elapsed() > CONTENTION_LIMIT {
            let lost = Error::conflict(self.target.uri(), "other writers kept committing first");
            return Err(self.failure(lost));
        }
        self.losses += 1;
        if self.losses > 1 {
            back_off(self.losses, cost).await;
            // While in doubt, the next attempt has to be for the same version.
            if !self.in_doubt {
                self.latest = self.target.latest().await?;
            }
        }
        Ok(())
    }

    /// Whether the table goes on from `published`. If not, that manifest is taken back.
    async fn confirm(&mut self, published: &Arc<Dataset>, is_clone: bool) -> Result<bool> {
        self.set_in_doubt(true);
        let (location, parent) = (&self.target.location, self.latest.clone());
        let descent = retried(|| descent::check(location, parent.as_ref(), published)).await;
        match descent.map_err(|error| self.failure(error))? {
            Descent::Confirmed => return Ok(true),
            Descent::Orphaned => {}
            Descent::Unknown => {
                let version = published.version_id();
                let why =
                    format!("the versions around {version} were removed before it was confirmed");
                return Err(Error::outcome_unknown(self.target.uri(), why));
            }
        }
        let removed = retried(|| descent::remove_orphan(location, published)).await;
        removed.map_err(|error| self.failure(error))?;
        self.set_in_doubt(false);
        if is_clone {
            // A DROP TABLE of the clone has let go of its source.
            let why = "another writer created or dropped the table at the same time";
            return Err(Error::conflict(self.target.uri(), why));
        }
        // A cleanup that saw the orphan takes the staged files for those of an old version.
        Lease::check_absent(location, Activity::Vacuum).await?;
        self.staged.check().await?;
        self.files_checked = false;
        self.latest = self.target.latest().await?;
        Ok(false)
    }

    /// Runs the table's automatic cleanup, if this version is due for it.
    async fn clean_up(&self, published: &Dataset) {
        let target = self.target;
        let Some(parent) = self
            .latest
            .as_ref()
            .filter(|_| !target.settings().skip_auto_cleanup)
        else {
            return;
        };
        let cleaned = async {
            let policy = Box::pin(build_cleanup_policy(parent, &published.manifest)).await;
            let Some(mut policy) = policy.at(target.uri())? else {
                return Ok(());
            };
            let lease = Lease::for_cleanup(&target.location, parent).await?;
            let cleaned = async {
                dependents::spare(parent, &mut policy).await?;
                // Only the hook obeys `lance.auto_cleanup.delete_concurrency`.
                let cleaned = match policy.versions.is_some() {
                    true => parent.cleanup_with_policy(policy).await.map(Some),
                    false => Box::pin(auto_cleanup_hook(parent, &published.manifest)).await,
                };
                cleaned.map(|_| ()).at(target.uri())
            };
            let cleaned = Box::pin(cleaned).await;
            lease.release().await;
            cleaned
        };
        if let Err(error) = cleaned.await {
            log::warn!("the automatic cleanup after a commit failed: {error}");
        }
    }

    fn set_in_doubt(&mut self, in_doubt: bool) {
        self.in_doubt = in_doubt;
        self.staged.set_removable(!in_doubt);
    }

    fn failure(&self, error: DataFusionError) -> DataFusionError {
        match self.in_doubt {
            true => Error::outcome_unknown(self.target.uri(), error.to_string()),
            false => error,
        }
    }
}

/// The data files that `operation` adds, by fragment.
fn new_fragments(operation: &Operation, latest: Option<&Dataset>) -> Vec<Fragment> {
    match (operation, latest) {
        (
            Operation::Update {
                new_fragments,
                updated_fragments,
                fields_modified,
                ..
            },
            Some(latest),
        ) if !fields_modified.is_empty() => [
            new_fragments.clone(),
            files_not_in(latest, updated_fragments),
        ]
        .concat(),
        (
            Operation::Append { fragments }
            | Operation::Overwrite { fragments, .. }
            | Operation::Update {
                new_fragments: fragments,
                ..
            },
            _,
        ) => fragments.clone(),
        (Operation::Rewrite { groups, .. }, _) => {
            let groups = groups.iter();
            groups
                .flat_map(|group| group.new_fragments.clone())
                .collect()
        }
        (Operation::Merge { fragments, .. }, Some(latest)) => files_not_in(latest, fragments),
        _ => vec![],
    }
}

async fn attempt(
    target: &Target,
    id: &str,
    operation: Operation,
    properties: Option<HashMap<String, String>>,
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
        // Cleanup has to wait until the commit is confirmed.
        .with_skip_auto_cleanup(true)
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
        .transaction_properties(properties.map(Arc::new))
        .build();
    let committed = Box::pin(builder.execute(transaction))
        .await
        .at(target.uri())?;
    Ok(committed.with_object_store(Arc::clone(&location.store), None))
}

async fn find_outcome(
    target: &Target,
    id: &str,
    version: u64,
) -> Result<(Outcome, Option<Arc<Dataset>>)> {
    let latest = target.latest().await?;
    let outcome = match latest.as_ref().filter(|d| d.manifest.version >= version) {
        None => Outcome::Absent,
        Some(latest) => match stores::version_of(latest, version).await? {
            None => Outcome::Gone,
            Some(found) if was_made_by(&found, id) => Outcome::Ours(found),
            Some(_) => Outcome::Foreign,
        },
    };
    Ok((outcome, latest))
}

/// Runs `step` again when the store fails.
async fn retried<T, F: Future<Output = Result<T>>>(step: impl Fn() -> F) -> Result<T> {
    for tried in 1..TRIES {
        match Box::pin(step()).await {
            Err(DataFusionError::External(_)) => {}
            done => return done,
        }
        back_off(tried, Duration::from_millis(20)).await;
    }
    Box::pin(step()).await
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
