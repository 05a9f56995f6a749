//! Lists the files of a path, a folder or a pattern, on disk or in an object store.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use datafusion::common::{exec_datafusion_err, plan_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::TryStreamExt;
use glob::{MatchOptions, Pattern};
use object_store::path::Path as ObjectPath;
use object_store::{ObjectMeta, ObjectStoreExt};
use url::Url;

use super::format::Format;
use super::store::Store;
use crate::error::without_credentials;

const VERSIONS: &str = "_versions";
/// How Hive and Spark spell NULL in a `column=value` folder.
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

/// Whether a name that is no table's is a path for this module. `catalog` opens `*.lance` paths.
pub(super) fn is_path(name: &str, is_quoted: bool) -> bool {
    let path = Path::new(name);
    let exists = || local_path(name).is_some_and(|path| path.exists());
    path.extension().is_none_or(|e| e != "lance")
        && (Format::of(name).is_some()
            || name.contains("://")
            || name.contains('*')
            || ((is_quoted || name.contains(['.', '/'])) && exists()))
}

/// A file, a folder or a pattern.
pub(super) struct Source {
    /// As the user wrote it, without credentials.
    name: String,
    pub(super) store: Store,
    address: Address,
}

enum Address {
    Local(PathBuf),
    /// The file or folder at `root`, or the files under it that match `pattern`.
    Remote {
        root: ObjectPath,
        /// `root` as a URL, without credentials.
        root_name: String,
        pattern: Option<Pattern>,
    },
}

/// One version of a file: it differs from a later listing's if the file has changed.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct DataFile {
    /// The path or URL, without credentials.
    pub(super) name: String,
    pub(super) object: Object,
    /// The `column=value` folders between the source and the file.
    pub(super) partition: Vec<(String, Option<String>)>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Object {
    Local {
        path: PathBuf,
        size: u64,
        modified: SystemTime,
    },
    Remote(ObjectMeta),
}

/// What a listing found. Each file of a folder or pattern comes with its path below the source.
enum Listed {
    File(DataFile),
    Folder(Vec<(Vec<String>, DataFile)>),
    Matches(Vec<(Vec<String>, DataFile)>),
}

impl Source {
    pub(super) async fn resolve(
        name: &str,
        storage_options: &HashMap<String, String>,
        runtime: &RuntimeEnv,
    ) -> Result<Self> {
        let shown = without_credentials(name);
        let (store, address) = match local_path(name) {
            Some(path) => (Store::local(runtime)?, Address::Local(path)),
            None => {
                let (root_uri, pattern) = split_pattern(name);
                let pattern = pattern.map(Pattern::new).transpose();
                let pattern = pattern.map_err(|e| plan_datafusion_err!("{shown}: {e}"))?;
                let (store, root) = Store::remote(&root_uri, storage_options, runtime).await?;
                let address = Address::Remote {
                    root,
                    root_name: without_credentials(&root_uri),
                    pattern,
                };
                (store, address)
            }
        };
        Ok(Self {
            name: shown,
            store,
            address,
        })
    }

    /// Whether this is the folder of a Lance dataset, or of one of its branches.
    pub(super) async fn is_dataset(&self) -> bool {
        match &self.address {
            Address::Local(path) => path.join(VERSIONS).is_dir(),
            Address::Remote {
                pattern: Some(_), ..
            } => false,
            Address::Remote { root, .. } => {
                let versions = root.clone().join(VERSIONS);
                // Permission to read a file does not include permission to list under it.
                let mut manifests = self.store.objects.list(Some(&versions));
                let first = manifests.try_next().await;
                first.is_ok_and(|first| first.is_some())
            }
        }
    }

    /// The URL of this source, if it is a folder on disk.
    pub(super) fn local_folder(&self) -> Option<Url> {
        match &self.address {
            Address::Local(path) if path.is_dir() => {
                Url::from_directory_path(path.canonicalize().ok()?).ok()
            }
            _ => None,
        }
    }

    /// The files in the order of their names. Of a folder, only those named like `format` count,
    /// or without one, like any format.
    pub(super) async fn list(&self, format: Option<Format>) -> Result<Vec<DataFile>> {
        let (found, is_folder) = match self.listing().await? {
            Listed::File(file) => return Ok(vec![file]),
            Listed::Folder(found) => (found, true),
            Listed::Matches(found) => (found, false),
        };
        let mut files = Vec::new();
        for (parts, mut file) in found {
            let Some((file_name, folders)) = parts.split_last() else {
                continue;
            };
            if is_folder && folders.iter().any(|folder| folder == "_delta_log") {
                return plan_err!(
                    "{self} holds a Delta table, whose files include rows that were deleted; \
                     export it to Parquet first"
                );
            }
            // Spark, Lance and editors keep their own files under such names.
            let is_hidden = |name: &String| name.starts_with(['.', '_']);
            if is_hidden(file_name) || folders.iter().any(|f| is_hidden(f) && !f.contains('=')) {
                continue;
            }
            if is_folder {
                let named = Format::of(file_name);
                if named.is_none() || (format.is_some() && named != format) {
                    continue;
                }
                file.partition = folders.iter().filter_map(|f| partition_value(f)).collect();
            }
            files.push(file);
        }
        if files.is_empty() {
            return plan_err!("{self} holds no data files");
        }
        Ok(files)
    }

    /// The files of any format, in the order of their names. Only a dot hides one, since cameras
    /// start names with `_`.
    pub(super) async fn list_any(&self) -> Result<Vec<DataFile>> {
        let mut found = match self.listing().await? {
            Listed::File(file) => return Ok(vec![file]),
            Listed::Folder(found) | Listed::Matches(found) => found,
        };
        found.retain(|(parts, _)| !parts.is_empty() && !parts.iter().any(|p| p.starts_with('.')));
        if found.is_empty() {
            return plan_err!("{self} holds no files");
        }
        Ok(found.into_iter().map(|(_, file)| file).collect())
    }

    async fn listing(&self) -> Result<Listed> {
        match &self.address {
            Address::Local(path) => self.list_local(path),
            Address::Remote {
                root,
                root_name,
                pattern,
            } => self.list_remote(root, root_name, pattern.as_ref()).await,
        }
    }

    /// The format that all of `files` are named like.
    pub(super) fn format_of(&self, files: &[DataFile]) -> Result<Format> {
        let mut formats = files.iter().map(|file| Format::of(&file.name));
        let first = formats.next().flatten();
        match first {
            _ if formats.any(|format| format != first) => plan_err!(
                "{self} holds files of several formats; choose some with a pattern such as *.csv"
            ),
            Some(format) => Ok(format),
            None => plan_err!(
                "{self} is not named like a CSV, JSON, Parquet or Arrow file; \
                 use read_csv('{self}'), read_json or read_parquet"
            ),
        }
    }

    fn list_local(&self, path: &Path) -> Result<Listed> {
        let text = path.to_string_lossy();
        if path.is_file() {
            Ok(Listed::File(local_file(path)?))
        } else if path.is_dir() {
            let everything = Pattern::escape(text.trim_end_matches('/')) + "/**/*";
            Ok(Listed::Folder(glob_under(path, &everything)?))
        } else if path.exists() {
            plan_err!("{self} is not a regular file; save its data to one first")
        } else if let Some(wildcard) = text.find(['*', '?', '[']) {
            let folder = text[..wildcard].rfind('/').map_or("", |end| &text[..=end]);
            Ok(Listed::Matches(glob_under(Path::new(folder), &text)?))
        } else {
            plan_err!("there is no file {self}")
        }
    }

    async fn list_remote(
        &self,
        root: &ObjectPath,
        root_name: &str,
        pattern: Option<&Pattern>,
    ) -> Result<Listed> {
        let objects = &self.store.objects;
        let failed = |error: object_store::Error| exec_datafusion_err!("{self}: {error}");
        let mut empty_file = None;
        if pattern.is_none() && !root.as_ref().is_empty() && !root_name.ends_with('/') {
            match objects.head(root).await {
                // Some stores answer so for a folder.
                Ok(meta) if meta.size == 0 => empty_file = Some(meta),
                Ok(meta) => return Ok(Listed::File(remote_file(root_name.to_owned(), meta))),
                Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(failed(error)),
            }
        }
        let is_flat = |p: &Pattern| !p.as_str().contains('/') && !p.as_str().contains("**");
        let mut listed: Vec<ObjectMeta> = if pattern.is_some_and(is_flat) {
            let listed = objects.list_with_delimiter(Some(root)).await;
            listed.map_err(failed)?.objects
        } else {
            let listed = objects.list(Some(root)).try_collect::<Vec<_>>().await;
            listed.map_err(failed)?
        };
        if listed.is_empty() && pattern.is_none() {
            return match empty_file {
                Some(meta) => Ok(Listed::File(remote_file(root_name.to_owned(), meta))),
                None => plan_err!("there is no file {self}"),
            };
        }
        listed.sort_by(|a, b| a.location.cmp(&b.location));
        let within_folders = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };
        let mut found = Vec::new();
        for meta in listed {
            let parts = meta.location.prefix_match(root).into_iter().flatten();
            let parts: Vec<String> = parts.map(|part| part.as_ref().to_owned()).collect();
            let below = parts.join("/");
            if pattern.is_none_or(|pattern| pattern.matches_with(&below, within_folders)) {
                let name = format!("{}/{below}", root_name.trim_end_matches('/'));
                found.push((parts, remote_file(name, meta)));
            }
        }
        Ok(match pattern {
            Some(_) => Listed::Matches(found),
            None => Listed::Folder(found),
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl DataFile {
    /// The file as DataFusion's readers address it.
    pub(super) fn meta(&self) -> Result<ObjectMeta> {
        match &self.object {
            Object::Remote(meta) => Ok(meta.clone()),
            Object::Local {
                path,
                size,
                modified,
            } => Ok(ObjectMeta {
                location: ObjectPath::from_filesystem_path(path).map_err(|e| self.error(e))?,
                last_modified: (*modified).into(),
                size: *size,
                e_tag: None,
                version: None,
            }),
        }
    }

    pub(super) fn error(&self, cause: impl fmt::Display) -> DataFusionError {
        exec_datafusion_err!("{}: {cause}", self.name)
    }
}

/// `None` for the URL of an object store.
fn local_path(name: &str) -> Option<PathBuf> {
    if name.contains("://") {
        let url = Url::parse(name).ok().filter(|url| url.scheme() == "file");
        return url?.to_file_path().ok();
    }
    Some(match (name.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => name.into(),
    })
}

/// Splits a URL into the folder before its first wildcard, with the query string, and the rest.
fn split_pattern(url: &str) -> (String, Option<&str>) {
    let (plain, query) = url.split_at(url.find('?').unwrap_or(url.len()));
    let path_start = plain.match_indices('/').nth(2).map_or(plain.len(), |m| m.0);
    let wildcard = plain[path_start..].find(['*', '[']);
    match wildcard.and_then(|at| plain[..path_start + at].rfind('/')) {
        Some(end) => (
            format!("{}{query}", &plain[..=end]),
            Some(&plain[end + 1..]),
        ),
        None => (url.to_owned(), None),
    }
}

/// The files that match `pattern`, each with its path below `folder`.
fn glob_under(folder: &Path, pattern: &str) -> Result<Vec<(Vec<String>, DataFile)>> {
    let parts = |path: &Path| -> Vec<String> {
        let parts = path.iter().filter(|part| *part != ".");
        parts.map(|p| p.to_string_lossy().into_owned()).collect()
    };
    let depth = parts(folder).len();
    let mut files = Vec::new();
    for path in glob::glob(pattern).map_err(|e| plan_datafusion_err!("{pattern}: {e}"))? {
        let path = path.map_err(|e| plan_datafusion_err!("{e}"))?;
        if path.is_file() {
            let below = parts(&path).into_iter().skip(depth).collect();
            files.push((below, local_file(&path)?));
        }
    }
    Ok(files)
}

pub(super) fn local_file(path: &Path) -> Result<DataFile> {
    let name = path.display().to_string();
    let failed = |error: std::io::Error| exec_datafusion_err!("{name}: {error}");
    let metadata = path.metadata().map_err(failed)?;
    let object = Object::Local {
        path: path.to_owned(),
        size: metadata.len(),
        modified: metadata.modified().map_err(failed)?,
    };
    Ok(DataFile {
        name,
        object,
        partition: Vec::new(),
    })
}

fn remote_file(name: String, meta: ObjectMeta) -> DataFile {
    DataFile {
        name,
        object: Object::Remote(meta),
        partition: Vec::new(),
    }
}

/// The column and value of a `column=value` folder, whose writers escape with `%`.
fn partition_value(folder: &str) -> Option<(String, Option<String>)> {
    folder.find('=').filter(|at| *at > 0)?;
    let pair = folder.replace('+', "%2B").replace('&', "%26");
    let (column, value) = url::form_urlencoded::parse(pair.as_bytes()).next()?;
    let value = (value != NULL_PARTITION).then(|| value.into_owned());
    Some((column.into_owned(), value))
}
