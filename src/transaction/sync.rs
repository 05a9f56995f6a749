//! Flushes local files and folders to the disk. Lance flushes nothing itself.

use std::io;
use std::path::PathBuf;

use datafusion::common::runtime::SpawnedTask;
use lance_object_store::path::Path;
use lance_object_store::{Error, Result};

pub(crate) fn local_path(path: &Path) -> PathBuf {
    lance_io::local::to_local_path(path).into()
}

pub(crate) async fn sync_file(path: &Path) -> Result<()> {
    let file = local_path(path);
    blocking(path, move || flush_file(&file)).await
}

/// Makes the name of the file at `path` durable.
pub(crate) async fn sync_folder_of(path: &Path) -> Result<()> {
    let file = local_path(path);
    blocking(path, move || file.parent().map_or(Ok(()), flush_folder)).await
}

/// Makes durable the names in the folder of `path` and in `levels` folders above it, any of which
/// may be new.
pub(crate) async fn sync_folders_above(path: &Path, levels: usize) -> Result<()> {
    let file = local_path(path);
    blocking(path, move || {
        let mut folders = file.ancestors().skip(1);
        folders.next().map_or(Ok(()), flush_folder)?;
        folders
            .take(levels)
            .try_for_each(|folder| match flush_folder(folder) {
                // A folder that we may not even open is not one that we have just made.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
                other => other,
            })
    })
    .await
}

/// Flushes the files in the folder at `path`, if there is one.
pub(crate) async fn sync_contents(path: &Path) -> Result<()> {
    let folder = local_path(path);
    blocking(path, move || {
        if !folder.is_dir() {
            return Ok(());
        }
        for entry in std::fs::read_dir(&folder)? {
            match flush_file(&entry?.path()) {
                // Another writer's temporary file.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                other => other?,
            }
        }
        flush_folder(&folder)
    })
    .await
}

fn flush_file(path: &std::path::Path) -> io::Result<()> {
    // Windows flushes only files that are open for writing.
    let file = std::fs::File::options()
        .read(true)
        .write(cfg!(windows))
        .open(path)?;
    file.sync_all()
}

fn flush_folder(path: &std::path::Path) -> io::Result<()> {
    if !cfg!(unix) {
        return Ok(());
    }
    match std::fs::File::open(path)?.sync_all() {
        // Some network and FUSE file systems have no such operation.
        Err(e)
            if matches!(
                e.kind(),
                io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported
            ) =>
        {
            Ok(())
        }
        other => other,
    }
}

async fn blocking(
    path: &Path,
    work: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> Result<()> {
    let done = SpawnedTask::spawn_blocking(work).join().await;
    let done = done.unwrap_or_else(|stopped| Err(io::Error::other(stopped)));
    done.map_err(|error| Error::Generic {
        store: "LocalFileSystem",
        source: format!("cannot sync /{path}: {error}").into(),
    })
}
