//! Lists the files of a path, a folder or a pattern, and tells their format by extension.

use std::fmt;
use std::path::{Path, PathBuf};

use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::error::Result;
use url::Url;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Csv,
    Json,
    Parquet,
    Arrow,
}

impl Format {
    fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let extensions = name.split('.').skip(1);
        let compression = ["gz", "gzip", "zst", "bz2", "xz"];
        match extensions.filter(|e| !compression.contains(e)).last()? {
            "csv" | "tsv" | "tab" | "psv" | "txt" => Some(Self::Csv),
            "json" | "jsonl" | "ndjson" => Some(Self::Json),
            "parquet" | "parq" | "pq" => Some(Self::Parquet),
            "arrow" | "feather" | "ipc" => Some(Self::Arrow),
            _ => None,
        }
    }
}

/// Whether a name after `FROM` is a path for this module. `catalog` opens `*.lance` paths.
pub(super) fn looks_like_files(name: &str) -> bool {
    let path = Path::new(name);
    let is_lance = path.extension().is_some_and(|e| e == "lance");
    let is_path = name.contains(['.', '/', '*']) && (name.contains('*') || path.exists());
    !is_lance && (Format::of(path).is_some() || is_path)
}

/// One or more local files, in the order of their names.
pub(super) struct Files {
    name: String,
    folder: Option<PathBuf>,
    paths: Vec<PathBuf>,
}

impl Files {
    pub(super) fn find(name: &str) -> Result<Self> {
        let path = local_path(name)?;
        let folder = path.is_dir().then(|| path.clone());
        let paths = if path.is_file() {
            vec![path]
        } else if folder.is_some() {
            let everything = glob::Pattern::escape(&path.to_string_lossy()) + "/**/*";
            let mut paths = matching(&everything)?;
            paths.retain(|path| Format::of(path).is_some());
            paths
        } else if path.exists() {
            return plan_err!("{name} is not a regular file; save its data to one first");
        } else if name.contains(['*', '?', '[']) {
            matching(&path.to_string_lossy())?
        } else {
            return plan_err!("there is no file {name}");
        };
        if paths.is_empty() {
            return plan_err!("{name} holds no data files");
        }
        let name = name.to_owned();
        Ok(Self {
            name,
            folder,
            paths,
        })
    }

    pub(super) fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    pub(super) fn format(&self) -> Result<Format> {
        let mut formats = self.paths.iter().map(|path| Format::of(path));
        let first = formats.next().flatten();
        match first {
            _ if formats.any(|format| format != first) => plan_err!(
                "{self} holds files of several formats; choose some with a pattern such as *.csv"
            ),
            Some(format) => Ok(format),
            None => plan_err!(
                "{self} is not named like a CSV, JSON, Parquet or Arrow file; \
                 if it is delimited text, use read_csv('{self}')"
            ),
        }
    }

    pub(super) fn is_folder(&self) -> bool {
        self.folder.is_some()
    }

    /// The extension of a folder's data files, which excludes the other files in it.
    pub(super) fn extension_in_folder(&self) -> String {
        let first = self.folder.as_ref().and(self.paths.first());
        let extension = first.and_then(|path| path.extension());
        extension.map_or_else(String::new, |e| format!(".{}", e.to_string_lossy()))
    }

    /// A folder stays one URL, so that its `column=value` subfolders become columns.
    pub(super) fn urls(&self) -> Result<Vec<ListingTableUrl>> {
        let url = |path: &PathBuf| {
            let path = path.canonicalize()?;
            let url = match self.folder {
                Some(_) => Url::from_directory_path(path),
                None => Url::from_file_path(path),
            };
            let url = url.map_err(|()| plan_datafusion_err!("{self} is not a usable path"))?;
            ListingTableUrl::try_new(url, None)
        };
        match &self.folder {
            Some(folder) => Ok(vec![url(folder)?]),
            None => self.paths.iter().map(url).collect(),
        }
    }
}

impl fmt::Display for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

fn local_path(name: &str) -> Result<PathBuf> {
    if name.contains("://") {
        // The name is left out of the message: it may hold credentials.
        let path = Url::parse(name).ok().filter(|url| url.scheme() == "file");
        return (path.and_then(|url| url.to_file_path().ok())).ok_or_else(|| {
            plan_datafusion_err!("only Lance tables can be read from a URL; copy the file here")
        });
    }
    Ok(match (name.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => name.into(),
    })
}

/// Leaves out what Spark and editors put beside data: `_SUCCESS`, `.part-0.crc`.
fn matching(pattern: &str) -> Result<Vec<PathBuf>> {
    let is_hidden = |path: &Path| {
        let name = path.file_name().unwrap_or_default();
        name.to_string_lossy().starts_with(['.', '_'])
    };
    let mut paths = Vec::new();
    for path in glob::glob(pattern).map_err(|e| plan_datafusion_err!("{pattern}: {e}"))? {
        let path = path.map_err(|e| plan_datafusion_err!("{e}"))?;
        if path.is_file() && !is_hidden(&path) {
            paths.push(path);
        }
    }
    Ok(paths)
}
