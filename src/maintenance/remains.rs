//! Clears what a killed DROP TABLE or CREATE TABLE left where there is no table.
//!
//! Such files look like those of a write in progress. They go only if a dead writer's lease or a
//! DROP TABLE's tombstone accounts for them, or if they are as old as Lance's cleanup requires.

use std::collections::HashSet;
use std::io;

use chrono::{TimeDelta, Utc};
use datafusion::common::{Result, exec_datafusion_err};
use futures::{StreamExt, TryStreamExt, stream};
use lance_object_store::ObjectMeta;
use lance_object_store::path::Path;

use super::vacuum::Removed;
use crate::error::At;
use crate::table::stores::{Location, VERSIONS_DIR};
use crate::transaction::{Activity, LEASES_DIR, leases, local_path};

/// Starts the name of a local table's folder while it is being deleted.
pub(super) const DROPPED_PREFIX: &str = ".dropped-";
/// Holds lists of the files that a DROP TABLE in an object store is about to delete.
pub(super) const TOMBSTONES_DIR: &str = "_dropped";
const DATA_DIRS: [&str; 6] = [
    "data",
    "_blobs",
    "_deletions",
    "_indices",
    "_stats",
    "_transactions",
];
const ABANDONED_AFTER: TimeDelta = TimeDelta::days(7);

/// Whether `path` is where a table at `root` keeps files with random names.
pub(super) fn is_data(root: &Path, path: &Path) -> bool {
    DATA_DIRS
        .iter()
        .any(|folder| path.prefix_matches(&root.clone().join(*folder)))
}

/// Whether a Lance writer made the file at `path`, as opposed to someone who put it there.
fn is_staged(root: &Path, path: &Path) -> bool {
    let name = path.filename().unwrap_or_default();
    let is_ours = !path.prefix_matches(&root.clone().join("data"))
        || name.starts_with(".tmp")
        || name.contains(".lance")
        || name.ends_with(".blob");
    is_ours && is_data(root, path)
}

pub(super) async fn write_tombstone(location: &Location, files: &[Path]) -> Result<Path> {
    let name = uuid::Uuid::new_v4().to_string();
    let path = location
        .root
        .clone()
        .join(TOMBSTONES_DIR)
        .join(name.as_str());
    let lines = Vec::from_iter(files.iter().map(Path::to_string)).join("\n");
    location
        .store
        .put(&path, lines.as_bytes())
        .await
        .at(&location.uri)?;
    Ok(path)
}

/// Returns `None` if there is a table at `location`, or nothing at all. With `unverified`, files go
/// whatever their age, unless their writer is known to be alive.
pub(crate) async fn clear(location: &Location, unverified: bool) -> Result<Option<Removed>> {
    let (uri, root) = (&location.uri, &location.root);
    if location.store.has_direct_local_paths() && !local_path(root).is_dir() {
        return Ok(None);
    }
    // In this order: a writer has its lease before it has files, and a manifest before it lets go.
    let files: Vec<ObjectMeta> = location
        .store
        .list(Some(root.clone()))
        .try_collect()
        .await
        .at(uri)?;
    let leases = leases(location).await?;
    if files.is_empty() || location.has_manifest().await? {
        return Ok(None);
    }
    let creators = Vec::from_iter(
        leases
            .iter()
            .filter(|lease| lease.activity == Activity::Create),
    );
    if creators.iter().any(|lease| lease.is_live) {
        return Ok(Some(Removed::default()));
    }
    let all_abandoned = unverified || !creators.is_empty();

    let (mut buried, mut markers) = (HashSet::new(), vec![]);
    for file in &files {
        if file
            .location
            .prefix_matches(&root.clone().join(TOMBSTONES_DIR))
        {
            let lines = location.store.read_one_all(&file.location).await.at(uri)?;
            buried.extend(String::from_utf8_lossy(&lines).lines().map(str::to_owned));
            markers.push(file.location.clone());
        }
    }
    let (mut removed, mut paths) = (Removed::default(), vec![]);
    for file in files {
        let is_abandoned = all_abandoned || Utc::now() - file.last_modified > ABANDONED_AFTER;
        if buried.contains(file.location.as_ref())
            || is_abandoned && is_staged(root, &file.location)
        {
            removed.data_files += u64::from(file.location.extension() == Some("lance"));
            removed.bytes += file.size;
            paths.push(file.location);
        }
    }
    delete_all(location, paths).await?;
    markers.extend(
        leases
            .into_iter()
            .filter(|lease| !lease.is_live)
            .map(|lease| lease.path),
    );
    delete_all(location, markers).await?;
    if location.store.has_direct_local_paths() {
        remove_empty_folders(&local_path(root));
    }
    Ok(Some(removed))
}

fn remove_empty_folders(root: &std::path::Path) {
    for folder in DATA_DIRS.iter().chain(&[LEASES_DIR, VERSIONS_DIR]) {
        let inner = std::fs::read_dir(root.join(folder))
            .into_iter()
            .flatten()
            .flatten();
        for path in inner.map(|entry| entry.path()).chain([root.join(folder)]) {
            let _ = std::fs::remove_dir(path);
        }
    }
    let _ = std::fs::remove_dir(root);
}

/// Deletes the tables in a local `folder` that were dropped and not yet deleted.
pub(crate) async fn clear_dropped(folder: &std::path::Path) -> Result<()> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let is_dropped = |entry: &std::fs::DirEntry| {
        let name = entry.file_name();
        let id = name
            .to_str()
            .and_then(|name| name.strip_prefix(DROPPED_PREFIX));
        id.is_some_and(|id| uuid::Uuid::parse_str(id).is_ok())
    };
    let dropped = Vec::from_iter(entries.filter(is_dropped).map(|entry| entry.path()));
    for path in dropped {
        let failed = |error| exec_datafusion_err!("cannot delete {}: {error}", path.display());
        remove_folder(&path).await.map_err(failed)?;
    }
    Ok(())
}

/// Another statement may be deleting the same folder.
pub(super) async fn remove_folder(path: &std::path::Path) -> io::Result<()> {
    match tokio::fs::remove_dir_all(path).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

pub(super) async fn delete_all(location: &Location, paths: Vec<Path>) -> Result<()> {
    let mut deleted = location
        .store
        .remove_stream(stream::iter(paths).map(Ok).boxed());
    while let Some(result) = deleted.next().await {
        match result {
            Err(error) if !error.is_not_found() => return Err(error).at(&location.uri),
            _ => {}
        }
    }
    Ok(())
}
