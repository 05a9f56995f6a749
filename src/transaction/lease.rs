//! Marks a table as being created, dropped, vacuumed or cloned.
//!
//! DROP TABLE and VACUUM delete manifests by name, and stores have no conditional delete. If the
//! table were replaced beneath either, it would delete the new table's manifest of that name. So
//! each first writes a file under `_leases/`, then looks for the other's, and gives up if it finds
//! one. A local lease is live while its file is locked, which ends with its process. One in an
//! object store is renewed, and expires.

use std::fs::{File, TryLockError};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use futures::TryStreamExt;
use lance::Dataset;
use lance_io::object_store::ObjectStore;
use lance_object_store::path::Path;
use lance_object_store::{ObjectMeta, ObjectStoreExt, PutPayload};
use uuid::Uuid;

use super::conflict::latest_of_same_table;
use super::sync::local_path;
use crate::error::{At, Error};
use crate::table::stores::Location;

pub(crate) const LEASES_DIR: &str = "_leases";
const RENEWAL: Duration = Duration::from_secs(20);
const EXPIRY: TimeDelta = TimeDelta::minutes(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Create,
    Drop,
    Vacuum,
    /// Adding a branch or shallow clone of the table, or dropping a branch.
    Clone,
}

impl Activity {
    fn name(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Drop => "drop",
            Self::Vacuum => "vacuum",
            Self::Clone => "clone",
        }
    }

    fn new_path(self, location: &Location) -> Path {
        let name = format!("{}-{}", self.name(), Uuid::new_v4());
        location.root.clone().join(LEASES_DIR).join(name.as_str())
    }
}

pub(crate) struct Lease {
    path: Path,
    kept_alive: KeptAlive,
}

enum KeptAlive {
    /// `None` where files cannot be locked. Such a lease keeps nobody out.
    Lock {
        _file: Option<LockedFile>,
    },
    Renewed(Arc<ObjectStore>, SpawnedTask<()>),
}

impl Lease {
    /// A lease on a local table. `None` elsewhere, or if its file cannot be made and locked.
    pub(super) fn local(location: &Location, activity: Activity) -> Option<Self> {
        if !location.store.has_direct_local_paths() {
            return None;
        }
        let path = activity.new_path(location);
        // Another lease that ends may remove the folder between two of our steps.
        let file = (0..3).find_map(|_| LockedFile::create(local_path(&path)).ok())?;
        let kept_alive = KeptAlive::Lock { _file: Some(file) };
        Some(Self { path, kept_alive })
    }

    /// Takes a lease, unless one for an activity that it `excludes` is live.
    pub(crate) async fn acquire(
        location: &Location,
        activity: Activity,
        excludes: &[Activity],
    ) -> Result<Self> {
        let path = activity.new_path(location);
        let lease = if location.store.has_direct_local_paths() {
            let kept_alive = KeptAlive::Lock { _file: None };
            Self::local(location, activity).unwrap_or(Self { path, kept_alive })
        } else {
            let written = location
                .store
                .inner
                .put(&path, PutPayload::from_static(b"\n"))
                .await;
            written.map_err(lance::Error::from).at(&location.uri)?;
            let renewals = SpawnedTask::spawn(renew(Arc::clone(&location.store), path.clone()));
            let kept_alive = KeptAlive::Renewed(Arc::clone(&location.store), renewals);
            Self { path, kept_alive }
        };
        let checked = check_none_live(location, excludes, Some(&lease.path)).await;
        lease.kept_if(checked).await
    }

    /// Takes the lease for removing old versions of the table that `dataset` belongs to.
    pub(crate) async fn for_cleanup(location: &Location, dataset: &Dataset) -> Result<Self> {
        let lease = Self::acquire(
            location,
            Activity::Vacuum,
            &[Activity::Drop, Activity::Clone],
        )
        .await?;
        let checked = latest_of_same_table(dataset).await;
        lease.kept_if(checked.map(|_| ())).await
    }

    /// Follows a local table whose folder has been moved to `location`, with the lease in it.
    pub(crate) fn follow(&mut self, location: &Location) {
        let name = self.path.filename().unwrap_or_default();
        self.path = location.root.clone().join(LEASES_DIR).join(name);
        if let KeptAlive::Lock { _file: Some(file) } = &mut self.kept_alive {
            file.path = local_path(&self.path);
        }
    }

    /// A conflict if a lease for `activity` is live.
    pub(crate) async fn check_absent(location: &Location, activity: Activity) -> Result<()> {
        check_none_live(location, &[activity], None).await
    }

    async fn kept_if(self, checked: Result<()>) -> Result<Self> {
        if let Err(error) = checked {
            self.release().await;
            return Err(error);
        }
        Ok(self)
    }

    /// A lease in an object store that is dropped without this is left to expire.
    pub(crate) async fn release(self) {
        if let KeptAlive::Renewed(store, renewals) = self.kept_alive {
            drop(renewals);
            if let Err(error) = store.delete(&self.path).await {
                log::warn!("a lease is left to expire: {error}");
            }
        }
    }
}

async fn renew(store: Arc<ObjectStore>, path: Path) {
    loop {
        tokio::time::sleep(RENEWAL).await;
        if let Err(error) = store.inner.put(&path, PutPayload::from_static(b"\n")).await {
            log::warn!("a lease could not be renewed: {error}");
        }
    }
}

/// The file of a lease, whoever holds it.
pub(crate) struct LeaseFile {
    pub(crate) path: Path,
    pub(crate) activity: Activity,
    pub(crate) is_live: bool,
}

pub(crate) async fn leases(location: &Location) -> Result<Vec<LeaseFile>> {
    let listed = location
        .store
        .list(Some(location.root.clone().join(LEASES_DIR)));
    let files: Vec<ObjectMeta> = listed.try_collect().await.at(&location.uri)?;
    let leases = files.into_iter().filter_map(|file| {
        let (name, _) = file.location.filename()?.split_once('-')?;
        let mut activities = [
            Activity::Create,
            Activity::Drop,
            Activity::Vacuum,
            Activity::Clone,
        ]
        .into_iter();
        let is_live = match location.store.has_direct_local_paths() {
            true => is_locked(&file.location)?,
            false => Utc::now() - file.last_modified < EXPIRY,
        };
        Some(LeaseFile {
            activity: activities.find(|activity| activity.name() == name)?,
            is_live,
            path: file.location,
        })
    });
    Ok(leases.collect())
}

async fn check_none_live(
    location: &Location,
    activities: &[Activity],
    own: Option<&Path>,
) -> Result<()> {
    let found = leases(location).await?.into_iter().find(|lease| {
        lease.is_live && activities.contains(&lease.activity) && Some(&lease.path) != own
    });
    match found {
        Some(LeaseFile { activity, .. }) => {
            let statement = match activity {
                Activity::Clone => "change to the branches or clones".to_owned(),
                other => other.name().to_uppercase(),
            };
            let reason =
                format!("a {statement} of the table is under way; try again when it has ended");
            Err(Error::conflict(&location.uri, reason))
        }
        None => Ok(()),
    }
}

/// `None` if the file has gone.
fn is_locked(path: &Path) -> Option<bool> {
    let file = File::open(local_path(path)).ok()?;
    let is_locked = !matches!(file.try_lock_shared(), Ok(()) | Err(TryLockError::Error(_)));
    // A holder removes its file before it unlocks it, so one that is still there was abandoned.
    (is_locked || local_path(path).exists()).then_some(is_locked)
}

struct LockedFile {
    path: PathBuf,
    _lock: File,
}

impl LockedFile {
    fn create(path: PathBuf) -> io::Result<Self> {
        let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        std::fs::create_dir_all(folder)?;
        // It gets its name only once it is locked, so that nobody takes it for abandoned.
        let unnamed = folder.join(Uuid::new_v4().simple().to_string());
        let mut file = Self {
            _lock: File::create(&unnamed)?,
            path: unnamed,
        };
        file._lock.lock()?;
        std::fs::rename(&file.path, &path)?;
        file.path = path;
        Ok(file)
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
        // The folder of leases and that of the table, if the lease was all that they held.
        for folder in self.path.ancestors().skip(1).take(2) {
            let _ = std::fs::remove_dir(folder);
        }
    }
}
