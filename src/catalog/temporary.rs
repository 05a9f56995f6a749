//! The folder that holds a session's temporary tables, and goes when the session does.

use std::fs::DirBuilder;
use std::path::{Path, PathBuf};

use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use uuid::Uuid;

use super::shared;

#[derive(Debug)]
pub(super) struct TemporaryFolder(PathBuf);

impl TemporaryFolder {
    /// It lies among DataFusion's spill files, so the session's settings for those apply.
    fn create(state: &SessionState) -> Result<Self> {
        let disk = &state.runtime_env().disk_manager;
        let file = disk.create_tmp_file("creating a temporary table")?;
        let path = (file.path()).with_file_name(format!("tables-{}", Uuid::new_v4().simple()));
        let builder = &mut DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(builder, 0o700);
        builder.create(&path)?;
        Ok(Self(std::path::absolute(path)?))
    }
}

impl Drop for TemporaryFolder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// The location for a new temporary table.
pub(crate) fn temporary_uri(state: &SessionState) -> Result<String> {
    let shared = shared(state);
    let mut known = shared.temporary.lock();
    let folder = match known.take() {
        Some(folder) => folder,
        None => TemporaryFolder::create(state)?,
    };
    let path = (known.insert(folder).0).join(format!("{}.lance", Uuid::new_v4().simple()));
    let uri = path.to_str().map(str::to_owned);
    uri.ok_or_else(|| exec_datafusion_err!("the path {} is not UTF-8", path.display()))
}

/// Whether `uri` came from [`temporary_uri`].
pub(crate) fn is_temporary(state: &SessionState, uri: &str) -> bool {
    let shared = shared(state);
    let folder = shared.temporary.lock();
    (folder.as_ref()).is_some_and(|folder| Path::new(uri).parent() == Some(folder.0.as_path()))
}
