//! Keeps a local table's folder from being renamed in the middle of a commit.
//!
//! A manifest that is put just before the folder moves goes along with it, while its writer finds
//! the table gone and reports a conflict. A retry would then double the rows. So a commit shares a
//! lock on the folder from its put to its confirmation, and a rename takes that lock alone.
//!
//! So does a clone. It does not start at version 1, so its put would succeed beside a table that was
//! just created there, and hide it.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use datafusion::common::{Result, exec_datafusion_err};

use super::sync::local_path;
use super::target::Target;
use crate::error::Error;
use crate::table::stores::Location;

const WAIT_LIMIT: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(1);

/// Held until it is dropped, or its process ends.
pub(crate) struct FolderLock {
    _folder: File,
}

impl FolderLock {
    /// `None` where folders cannot be locked. No table is renamed there.
    pub(super) async fn for_commit(target: &Target, is_clone: bool) -> Result<Option<Self>> {
        if !target.location.store.has_direct_local_paths() {
            return Ok(None);
        }
        // A branch lies inside the folder of its table.
        let main = (target.dataset.as_ref()).and_then(|d| d.branch_location().find_main().ok());
        let root = main.map_or_else(|| target.location.root.clone(), |main| main.path);
        let try_lock: fn(&File) -> Result<(), TryLockError> = match is_clone {
            true => File::try_lock,
            false => File::try_lock_shared,
        };
        match Self::acquire(&local_path(&root), try_lock).await {
            Ok(None) => Err(Error::conflict(
                target.uri(),
                "another writer keeps its folder locked",
            )),
            Err(error)
                if error.kind() == io::ErrorKind::NotFound
                    && target.spec.read_version.is_some() =>
            {
                Err(Error::conflict(target.uri(), "the table was removed"))
            }
            locked => Ok(locked.ok().flatten()),
        }
    }

    pub(crate) async fn for_rename(location: &Location) -> Result<Self> {
        match Self::acquire(&local_path(&location.root), File::try_lock).await {
            Ok(Some(lock)) => Ok(lock),
            Ok(None) => Err(Error::conflict(
                &location.uri,
                "other writers kept committing",
            )),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Error::conflict(&location.uri, "the table was removed"))
            }
            Err(error) => Err(exec_datafusion_err!(
                "cannot rename {location:?}: its folder cannot be locked against writers: {error}"
            )),
        }
    }

    /// `None` if others held the lock for too long.
    async fn acquire(
        path: &Path,
        try_lock: fn(&File) -> Result<(), TryLockError>,
    ) -> io::Result<Option<Self>> {
        let started = Instant::now();
        while started.elapsed() < WAIT_LIMIT {
            let folder = File::open(path)?;
            match try_lock(&folder) {
                Ok(()) if is_at(&folder, path)? => return Ok(Some(Self { _folder: folder })),
                Ok(()) | Err(TryLockError::WouldBlock) => drop(folder),
                Err(TryLockError::Error(error)) => return Err(error),
            }
            tokio::time::sleep(PAUSE).await;
        }
        Ok(None)
    }
}

/// Whether the open `folder` has not been moved from `path`.
#[cfg(unix)]
fn is_at(folder: &File, path: &Path) -> io::Result<bool> {
    use std::os::unix::fs::MetadataExt;
    Ok(folder.metadata()?.ino() == std::fs::metadata(path)?.ino())
}

#[cfg(not(unix))]
fn is_at(_: &File, _: &Path) -> io::Result<bool> {
    Err(io::ErrorKind::Unsupported.into())
}
