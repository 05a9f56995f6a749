//! Persistent views as files: `_views/NAME.sql` for the root, and `_views/SCHEMA.schema/NAME.sql`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use lance_object_store::local::LocalFileSystem;
use lance_object_store::path::Path;
use lance_object_store::{Error as StoreError, ObjectStore, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};

use super::folder::{Folder, check_name, is_table_name};
use super::stored::TableId;
use crate::error::At;
use crate::table::stores::Location;
use crate::transaction::sync_folders_above;

const VIEWS_DIR: &str = "_views";
const SUFFIX: &str = ".sql";
const HEADER_START: &str = "-- datafusion-lance view ";
const FORMAT: u32 = 1;

/// A view's statement, and what is needed to read it the same way in every session.
#[derive(Clone)]
pub(crate) struct StoredView {
    pub(crate) header: ViewHeader,
    pub(crate) sql: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ViewHeader {
    format: u32,
    /// What the view's author called the catalog and its root.
    pub(super) catalog: String,
    pub(super) root: String,
    /// The schema of the names that have none.
    pub(super) default_schema: String,
    /// The parser's options that did not have their default values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) settings: BTreeMap<String, String>,
}

impl ViewHeader {
    pub(super) fn new(catalog: &str, root: &str, default_schema: &str) -> Self {
        Self {
            format: FORMAT,
            catalog: catalog.to_owned(),
            root: root.to_owned(),
            default_schema: default_schema.to_owned(),
            settings: BTreeMap::new(),
        }
    }
}

impl StoredView {
    pub(super) fn decode(file: &[u8]) -> Result<Self> {
        let parts = std::str::from_utf8(file).ok().and_then(|text| {
            let (header, sql) = text.strip_prefix(HEADER_START)?.split_once('\n')?;
            Some((serde_json::from_str::<ViewHeader>(header).ok()?, sql))
        });
        match parts {
            Some((header, sql)) if header.format == FORMAT => Ok(Self {
                header,
                sql: sql.trim_end().to_owned(),
            }),
            _ => exec_err!("its file is damaged, or of a newer format"),
        }
    }

    fn encode(&self) -> Result<String> {
        let header = serde_json::to_string(&self.header);
        let header = header.map_err(|error| exec_datafusion_err!("{error}"))?;
        Ok(format!("{HEADER_START}{header}\n{}\n", self.sql))
    }
}

fn view_name(file: &str) -> Option<String> {
    let name = file.strip_suffix(SUFFIX).filter(|name| is_table_name(name));
    name.map(str::to_owned)
}

fn relative_folder(schema: Option<&str>) -> String {
    match schema {
        // The suffix keeps a schema's folder from being taken for a view.
        Some(schema) => format!("{VIEWS_DIR}/{schema}.schema"),
        None => VIEWS_DIR.to_owned(),
    }
}

fn relative_file(id: TableId<'_>) -> String {
    format!("{}/{}{SUFFIX}", relative_folder(id.schema), id.name)
}

impl Folder {
    /// The store, and the path in it of what is at `relative` in the folder.
    async fn path_of(&self, relative: &str) -> Result<(&Location, Path)> {
        let root = self.location().await?;
        // `join` would escape the characters of a name that are not ASCII.
        let path = Path::parse(format!("{}/{relative}", root.root));
        Ok((root, path.map_err(lance::Error::from).at(&root.uri)?))
    }

    fn local_views(&self, schema: Option<&str>) -> Option<PathBuf> {
        Some(self.local()?.join(relative_folder(schema)))
    }

    /// Whether the view exists, if that can be told without waiting for a network.
    pub(super) fn has_view_now(&self, id: TableId<'_>) -> Option<bool> {
        let folder = self.local()?;
        Some(is_table_name(id.name) && folder.join(relative_file(id)).is_file())
    }

    /// The views, if they can be listed without waiting for a network.
    pub(super) fn views_now(&self, schema: Option<&str>) -> Option<Vec<String>> {
        let entries = std::fs::read_dir(self.local_views(schema)?);
        let entries = entries.into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| view_name(entry.file_name().to_str()?));
        Some(names.collect())
    }

    pub(super) async fn views(&self, schema: Option<&str>) -> Result<Vec<String>> {
        if let Some(names) = self.views_now(schema) {
            return Ok(names);
        }
        let (root, path) = self.path_of(&relative_folder(schema)).await?;
        let files = root.store.read_dir(path).await.at(&root.uri)?;
        Ok(files.iter().filter_map(|file| view_name(file)).collect())
    }

    /// The view's file, or `None` if there is none.
    pub(super) async fn read_view(&self, id: TableId<'_>) -> Result<Option<bytes::Bytes>> {
        if !is_table_name(id.name) || self.has_view_now(id) == Some(false) {
            return Ok(None);
        }
        let (root, path) = self.path_of(&relative_file(id)).await?;
        let read = async { root.store.inner.get(&path).await?.bytes().await };
        match read.await {
            Err(StoreError::NotFound { .. }) => Ok(None),
            read => read.map(Some).map_err(lance::Error::from).at(&root.uri),
        }
    }

    /// Returns false if the view exists and is not to be replaced.
    pub(super) async fn write_view(
        &self,
        id: TableId<'_>,
        view: &StoredView,
        replace: bool,
    ) -> Result<bool> {
        check_name(id.name, "view")?;
        let (root, path) = self.path_of(&relative_file(id)).await?;
        let file = view.encode()?;
        let mode = match replace {
            true => PutMode::Overwrite,
            false => PutMode::Create,
        };
        let write = async {
            if self.local().is_none() {
                let store = &root.store.inner;
                return store
                    .put_opts(&path, file.into(), mode.into())
                    .await
                    .map(drop);
            }
            let synced = LocalFileSystem::new().with_fsync(true);
            synced.put_opts(&path, file.into(), mode.into()).await?;
            sync_folders_above(&path, usize::MAX).await
        };
        match write.await {
            Ok(()) => Ok(true),
            Err(StoreError::AlreadyExists { .. } | StoreError::Precondition { .. }) => Ok(false),
            Err(error) => Err(lance::Error::from(error)).at(&root.uri),
        }
    }

    pub(super) async fn delete_view(&self, id: TableId<'_>) -> Result<()> {
        let (root, path) = self.path_of(&relative_file(id)).await?;
        let delete = async {
            root.store.inner.delete(&path).await?;
            match self.local() {
                Some(_) => sync_folders_above(&path, 0).await,
                None => Ok(()),
            }
        };
        match delete.await {
            Err(StoreError::NotFound { .. }) => Ok(()),
            deleted => deleted.map_err(lance::Error::from).at(&root.uri),
        }
    }
}
