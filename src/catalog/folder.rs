//! A folder or bucket prefix that holds datasets, `NAME.lance` for the table `NAME`.

use std::fmt;
use std::path::PathBuf;

use datafusion::common::plan_err;
use datafusion::error::Result;
use futures::{StreamExt, TryStreamExt, stream};
use lance_object_store::path::Path;
use tokio::sync::OnceCell;

use super::opened::OpenTables;
use crate::LanceTableProvider;
use crate::error::{At, without_credentials};
use crate::maintenance::drop::drop_table;
use crate::maintenance::remains;
use crate::maintenance::vacuum::Removed;
use crate::table::stores::{Location, VERSIONS_DIR, manifest_version};

pub(super) const SUFFIX: &str = ".lance";
/// Leaves room for the suffix within the 255 bytes that file systems allow.
const MAX_NAME_BYTES: usize = 200;
pub(super) const CONCURRENT_LISTINGS: usize = 16;

pub(super) struct Folder {
    uri: String,
    /// The same place, if it is on this machine.
    local: Option<PathBuf>,
    tables: OpenTables,
    location: OnceCell<Location>,
}

impl fmt::Debug for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&without_credentials(&self.uri))
    }
}

/// Whether `name` is one path segment, read the same way in a file name and in a URL.
pub(super) fn is_table_name(name: &str) -> bool {
    let is_special = |c: char| c.is_control() || "/\\:?#%".contains(c);
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.starts_with('.')
        && !name.ends_with(SUFFIX)
        && !name.contains(is_special)
}

/// Refuses a name that cannot be given to a table, view or schema: the `kind`.
pub(super) fn check_name(name: &str, kind: &str) -> Result<()> {
    if is_table_name(name) {
        return Ok(());
    }
    let hint = if kind == "table" {
        ". COPY writes to a path"
    } else {
        ""
    };
    plan_err!(
        "'{}' cannot name a {kind}: a name has 1 to {MAX_NAME_BYTES} bytes, none of / \\ : ? # %, and neither starts with a dot nor ends with {SUFFIX}{hint}",
        without_credentials(name).escape_debug()
    )
}

fn table_name(entry: &str) -> Option<String> {
    let name = entry
        .strip_suffix(SUFFIX)
        .filter(|name| is_table_name(name));
    name.map(str::to_owned)
}

impl Folder {
    pub(super) fn new(location: &str, tables: OpenTables) -> Result<Self> {
        let url = lance_io::object_store::uri_to_url(location).at(location)?;
        let local = (url.scheme() == "file")
            .then(|| url.to_file_path().ok())
            .flatten();
        if local
            .as_ref()
            .is_some_and(|path| path.is_file() || path.join(VERSIONS_DIR).is_dir())
        {
            return plan_err!(
                "{location} is not a folder of tables; name the folder that holds it"
            );
        }
        // An absolute path stays right when the program changes its working folder.
        let uri = match local.as_ref().and_then(|path| path.to_str()) {
            Some(path) => path.to_owned(),
            None => location.to_owned(),
        };
        Ok(Self {
            uri,
            local,
            tables,
            location: OnceCell::new(),
        })
    }

    pub(super) fn tables(&self) -> &OpenTables {
        &self.tables
    }

    pub(super) fn local(&self) -> Option<&std::path::Path> {
        self.local.as_deref()
    }

    pub(super) async fn location(&self) -> Result<&Location> {
        (self
            .location
            .get_or_try_init(|| self.tables.locate(&self.uri)))
        .await
    }

    /// The location of what the manifest puts at `relative`, which has to be inside the folder.
    pub(super) fn uri_of(&self, relative: &str) -> Result<String> {
        let parts = Vec::from_iter(relative.split('/').filter(|part| !part.is_empty()));
        if parts.is_empty() || parts.iter().any(|part| matches!(*part, "." | "..")) {
            return plan_err!("'{}' is not inside {self:?}", relative.escape_debug());
        }
        if self.local.is_some() {
            return Ok(format!(
                "{}/{}",
                self.uri.trim_end_matches('/'),
                parts.join("/")
            ));
        }
        let mut url = lance_io::object_store::uri_to_url(&self.uri).at(&self.uri)?;
        match url.path_segments_mut() {
            Ok(mut path) => path.pop_if_empty().extend(parts),
            Err(()) => return plan_err!("{self:?} is not a folder"),
        };
        Ok(url.into())
    }

    /// Where the table `name` is, or would be.
    pub(super) fn table_uri(&self, name: &str) -> Result<String> {
        check_name(name, "table")?;
        let (folder, query) = match self.uri.find('?').filter(|_| self.local.is_none()) {
            Some(at) => self.uri.split_at(at),
            None => (self.uri.as_str(), ""),
        };
        let separator = if folder.ends_with('/') { "" } else { "/" };
        Ok(format!("{folder}{separator}{name}{SUFFIX}{query}"))
    }

    /// Whether `uri` is where the table `name` is.
    pub(super) fn is_place_of(&self, name: &str, uri: &str) -> bool {
        let place = |uri: &str| {
            let url = lance_io::object_store::uri_to_url(uri).ok()?;
            Some(url.as_str().trim_end_matches('/').to_owned())
        };
        let own = self.table_uri(name).ok().and_then(|own| place(&own));
        own.is_some() && own == place(uri)
    }

    pub(super) async fn open(&self, name: &str) -> Result<Option<LanceTableProvider>> {
        if !is_table_name(name) || self.contains_now(name) == Some(false) {
            return Ok(None);
        }
        self.tables.get(&self.table_uri(name)?).await
    }

    /// Whether the table exists, if that can be told without waiting for a network.
    pub(super) fn contains_now(&self, name: &str) -> Option<bool> {
        let folder = self.local.as_ref()?;
        // A write that has not committed yet, or never did, leaves a folder with no manifest.
        let has_manifest = || {
            let versions = folder.join(format!("{name}{SUFFIX}")).join(VERSIONS_DIR);
            match std::fs::read_dir(versions) {
                Ok(files) => files.flatten().any(|file| {
                    file.file_name()
                        .to_str()
                        .and_then(manifest_version)
                        .is_some()
                }),
                // Opening it will say what is wrong.
                Err(error) => error.kind() == std::io::ErrorKind::PermissionDenied,
            }
        };
        Some(is_table_name(name) && has_manifest())
    }

    /// The tables, if they can be listed without waiting for a network.
    pub(super) fn list_now(&self) -> Option<Vec<String>> {
        let entries = std::fs::read_dir(self.local.as_ref()?)
            .into_iter()
            .flatten()
            .flatten();
        let names = entries.filter_map(|entry| table_name(entry.file_name().to_str()?));
        Some(
            names
                .filter(|name| self.contains_now(name) == Some(true))
                .collect(),
        )
    }

    pub(super) async fn list(&self) -> Result<Vec<String>> {
        if let Some(names) = self.list_now() {
            return Ok(names);
        }
        let folder = self.location().await?;
        let entries = folder
            .store
            .read_dir(folder.root.clone())
            .await
            .at(&self.uri)?;
        let names: Vec<String> = entries
            .iter()
            .filter_map(|entry| table_name(entry))
            .collect();
        let committed = |name: String| async move {
            // `join` would escape the characters of a name that are not ASCII.
            let Ok(root) = Path::parse(format!("{}/{name}{SUFFIX}", folder.root)) else {
                return Ok(None);
            };
            let table = Location {
                root,
                ..folder.clone()
            };
            Ok(table.has_manifest().await?.then_some(name))
        };
        let found = stream::iter(names)
            .map(committed)
            .buffered(CONCURRENT_LISTINGS);
        found
            .try_filter_map(|name| async { Ok(name) })
            .try_collect()
            .await
    }

    /// Whether the table exists, even if it is too damaged to open.
    pub(super) async fn contains(&self, name: &str) -> Result<bool> {
        if let Some(found) = self.contains_now(name) {
            return Ok(found);
        }
        let Ok(uri) = self.table_uri(name) else {
            return Ok(false);
        };
        self.tables.locate(&uri).await?.has_manifest().await
    }

    pub(super) async fn delete(&self, name: &str) -> Result<()> {
        drop_table(&self.tables.locate(&self.table_uri(name)?).await?).await?;
        self.clear_dropped().await
    }

    /// Finishes the DROP TABLE statements that were killed in this folder.
    pub(super) async fn clear_dropped(&self) -> Result<()> {
        match &self.local {
            Some(folder) => remains::clear_dropped(folder).await,
            None => Ok(()),
        }
    }

    /// Clears what a killed statement left in the place of the table `name`, if it does not exist.
    pub(super) async fn clear_remains(
        &self,
        name: &str,
        unverified: bool,
    ) -> Result<Option<Removed>> {
        self.clear_dropped().await?;
        match self.table_uri(name) {
            Ok(uri) => remains::clear(&self.tables.locate(&uri).await?, unverified).await,
            Err(_) => Ok(None),
        }
    }
}
