//! The change that adds staged fragments to a table, or makes them the whole table.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::Result;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance_object_store::ObjectStoreExt;
use lance_table::format::{BasePath, Fragment};

use super::commit::Change;
use super::history::{version_of, was_made_by};
use super::spec::Mode;
use super::staged_files::{CONCURRENT_REQUESTS, StagedFile, StagedFiles};
use super::target::{Target, data_path};
use crate::error::Error;

/// The fragments that one transaction staged.
pub(crate) struct Part {
    pub(crate) id: String,
    pub(crate) fragments: Vec<Fragment>,
    /// The versions up to this one are known not to contain the part. `None` if it has never
    /// left this process, so that no other commit can have published it.
    pub(crate) absent_through: Option<u64>,
}

pub(crate) struct Insertion<'a> {
    target: &'a Target,
    parts: Vec<Part>,
    files_checked: bool,
}

impl<'a> Insertion<'a> {
    pub(crate) fn new(target: &'a Target, parts: Vec<Part>) -> Self {
        Self {
            target,
            parts,
            files_checked: false,
        }
    }

    /// Fragments that were staged just now, by this process.
    pub(crate) fn fresh(target: &'a Target, fragments: Vec<Fragment>) -> Self {
        let part = Part {
            id: String::new(),
            fragments,
            absent_through: None,
        };
        Self::new(target, vec![part])
    }

    /// Takes out the parts that some version already has, and returns how many there were.
    pub(crate) async fn remove_committed(&mut self, latest: &Arc<Dataset>) -> Result<usize> {
        let Some(oldest) = self
            .parts
            .iter()
            .filter_map(|part| part.absent_through)
            .min()
        else {
            return Ok(0);
        };
        let (count, newest) = (self.parts.len(), latest.manifest.version);
        for version in (oldest + 1..=newest).rev() {
            let unsure = |part: &Part| part.absent_through.is_some_and(|through| through < version);
            if !self.parts.iter().any(unsure) {
                break;
            }
            let Some(dataset) = version_of(latest, version).await? else {
                let why = format!(
                    "version {version} has been cleaned up, so there is no telling whether this \
                     transaction was committed before"
                );
                return Err(Error::outcome_unknown(self.target.uri(), why));
            };
            if was_made_by(&dataset, &self.target.spec.id) {
                self.parts.clear();
            }
            let files: HashSet<&str> = file_names(dataset.fragments()).collect();
            self.parts.retain(|part| {
                !was_made_by(&dataset, &part.id)
                    && !file_names(&part.fragments).any(|name| files.contains(name))
            });
        }
        for part in &mut self.parts {
            part.absent_through = part.absent_through.map(|through| through.max(newest));
        }
        Ok(count - self.parts.len())
    }
}

impl Change for Insertion<'_> {
    fn is_committed<'a>(
        &'a mut self,
        latest: Option<&'a Arc<Dataset>>,
    ) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move {
            let Some(latest) = latest else {
                return Ok(false);
            };
            let committed = self.remove_committed(latest).await?;
            if committed > 0 && !self.parts.is_empty() && self.target.spec.mode != Mode::Append {
                let why = "some of these transactions have been committed without the others";
                return Err(Error::conflict(self.target.uri(), why));
            }
            Ok(self.parts.is_empty())
        })
    }

    fn operation<'a>(
        &'a mut self,
        latest: Option<&'a Arc<Dataset>>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            let (spec, uri) = (&self.target.spec, self.target.uri());
            let fragments: Vec<_> = self
                .parts
                .iter()
                .flat_map(|part| part.fragments.clone())
                .collect();
            let bases: Vec<_> = spec
                .settings
                .initial_bases
                .iter()
                .map(BasePath::from)
                .collect();
            let config: HashMap<_, _> = spec.settings.config.clone().into_iter().collect();
            if let Some(latest) = latest {
                let registered =
                    |base: &BasePath| latest.manifest.base_paths.get(&base.id) == Some(base);
                if spec.mode == Mode::Create || !bases.iter().all(registered) {
                    return Err(Error::conflict(
                        uri,
                        "another writer created the table: it already exists",
                    ));
                }
                if spec.mode == Mode::Append && fragments.is_empty() {
                    return Ok(None);
                }
                if spec.mode != Mode::Redefine {
                    self.target.check_columns(latest)?;
                }
            }
            if !std::mem::replace(&mut self.files_checked, true) {
                check_files(self.target, &fragments).await?;
            }
            Ok(Some(match (spec.mode, latest) {
                (Mode::Append, Some(_)) => Operation::Append { fragments },
                (Mode::Overwrite, Some(latest)) => Operation::Overwrite {
                    fragments,
                    schema: latest.schema().clone(),
                    config_upsert_values: None,
                    initial_bases: None,
                },
                _ => Operation::Overwrite {
                    fragments,
                    schema: spec.schema.clone(),
                    config_upsert_values: Some(config).filter(|config| !config.is_empty()),
                    initial_bases: Some(bases)
                        .filter(|bases| latest.is_none() && !bases.is_empty()),
                },
            }))
        })
    }
}

fn file_names(fragments: &[Fragment]) -> impl Iterator<Item = &str> {
    fragments
        .iter()
        .flat_map(|fragment| &fragment.files)
        .map(|file| file.path.as_str())
}

/// The data files of `fragments`, each with the size that it was written with.
pub(crate) async fn locate(
    target: &Target,
    fragments: &[Fragment],
) -> Result<Vec<(StagedFile, Option<u64>)>> {
    let (mut bases, mut files) = (HashMap::new(), vec![]);
    for file in fragments.iter().flat_map(|fragment| &fragment.files) {
        let base = match bases.remove(&file.base_id) {
            Some(base) => base,
            None => target.base(file.base_id).await?,
        };
        let staged = StagedFile {
            store: Arc::clone(&base.object_store),
            path: data_path(&base, file),
            stats: None,
        };
        files.push((staged, file.file_size_bytes.get().map(u64::from)));
        bases.insert(file.base_id, base);
    }
    Ok(files)
}

/// Fails if a staged file is no longer there, whole: a version that names it could not be read.
pub(crate) async fn check_files(target: &Target, fragments: &[Fragment]) -> Result<()> {
    let checks =
        futures::stream::iter(locate(target, fragments).await?).map(|(file, size)| async move {
            let problem = match file.store.inner.head(&file.path).await {
                Ok(found) if size.is_none_or(|size| size == found.size) => return Ok(()),
                Ok(_) => "has changed in size",
                Err(lance_object_store::Error::NotFound { .. }) => "has been removed",
                Err(error) => return Err(Error::from_lance(target.uri(), error.into())),
            };
            Err(Error::conflict(
                target.uri(),
                format!("the staged file {} {problem}", file.path),
            ))
        });
    checks
        .buffer_unordered(CONCURRENT_REQUESTS)
        .try_collect()
        .await
}

pub(crate) fn row_count(fragments: &[Fragment]) -> u64 {
    fragments
        .iter()
        .filter_map(|fragment| fragment.physical_rows)
        .sum::<usize>() as u64
}
