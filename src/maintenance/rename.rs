//! Renames a table whose name is that of its folder, by moving the folder in one step.

use std::io::ErrorKind;

use datafusion::common::{Result, exec_err, plan_err};
use futures::TryStreamExt;
use lance::Dataset;
use lance_object_store::path::Path;

use super::remains;
use crate::error::{At, Error};
use crate::table::dependents;
use crate::table::stores::Location;
use crate::transaction::{
    Activity, BASES_OWNER_KEY, FolderLock, Lease, local_path, portable_uri, sync_folders_above,
};

/// Refuses a table that would break, or break another, if its files moved.
pub(crate) async fn check_movable(dataset: &Dataset) -> Result<()> {
    let uri = portable_uri(dataset.uri());
    let found = dependents::list(&Location::of(dataset).await?).await?;
    dependents::refuse("rename", &uri, &found)?;
    let mut bases = dataset.manifest.base_paths.values();
    let is_inside = |path: &str| std::path::Path::new(&portable_uri(path)).starts_with(&uri);
    if dataset.config().contains_key(BASES_OWNER_KEY) || bases.any(|base| is_inside(&base.path)) {
        return plan_err!("cannot rename {uri}: it has other bases, which are tied to its path");
    }
    Ok(())
}

pub(crate) async fn move_table(from: &Location, to: &Location) -> Result<()> {
    if !from.store.has_direct_local_paths() {
        return plan_err!(
            "cannot rename {from:?}: its name is its path, and an object store cannot move a table's files in one step. A table in a schema can be renamed there"
        );
    }
    let _commits = FolderLock::for_rename(from).await?;
    // To the others, a table that leaves its place is one that is dropped.
    let excluded = [Activity::Drop, Activity::Vacuum, Activity::Clone];
    let mut lease = Lease::acquire(from, Activity::Drop, &excluded).await?;
    let Some(dataset) = from.open().await? else {
        return Err(Error::conflict(&from.uri, "the table was removed"));
    };
    check_movable(&dataset).await?;

    let (old, new) = (local_path(&from.root), local_path(&to.root));
    let _late_commits = make_room(to).await?;
    // This replaces no folder that has anything in it.
    match std::fs::rename(&old, &new) {
        Ok(()) => lease.follow(to),
        Err(_) if to.has_manifest().await? => {
            return Err(Error::conflict(&to.uri, "the table already exists"));
        }
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
            let reason = "it holds files of a write that has not committed; try again, or clear \
                          them with VACUUM .. WITH (delete_unverified = true)";
            return Err(Error::conflict(&to.uri, reason));
        }
        Err(error) => return exec_err!("cannot rename {from:?}: {error}"),
    }
    drop(lease);
    let synced = sync_folders_above(&to.root, 0).await;
    synced.map_err(|error| Error::outcome_unknown(&to.uri, error.to_string()))
}

/// Clears what writers left who found a table gone from `place`, and keeps them from committing.
///
/// They remove their data files, but not their folders, statistics or transaction files. No version
/// needs those, whereas any other file may belong to a write that can still commit.
async fn make_room(place: &Location) -> Result<Option<FolderLock>> {
    let folder = local_path(&place.root);
    if !folder.is_dir() {
        return Ok(None);
    }
    let lock = FolderLock::for_rename(place).await?;
    let listed = place.store.list(Some(place.root.clone()));
    let files: Vec<_> = listed.try_collect().await.at(&place.uri)?;
    let is_unneeded =
        |folder: &str, file: &Path| file.prefix_matches(&place.root.clone().join(folder));
    let (unneeded, needed): (Vec<_>, Vec<_>) = (files.into_iter().map(|file| file.location))
        .partition(|file| is_unneeded("_stats", file) || is_unneeded("_transactions", file));
    match needed.is_empty() {
        true => remains::delete_all(place, unneeded).await?,
        false => remains::clear(place, false).await.map(|_| ())?,
    }
    remove_if_empty(&folder);
    Ok(Some(lock))
}

fn remove_if_empty(folder: &std::path::Path) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_if_empty(&entry.path());
        }
    }
    let _ = std::fs::remove_dir(folder);
}
