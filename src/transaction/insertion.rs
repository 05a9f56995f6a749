//! The change that adds staged fragments to a table, or makes them the whole table.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::Result;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance_table::format::{BasePath, Fragment};

use super::change::{Change, Dependency};
use super::conflict::{file_names, was_made_by};
use super::spec::{Mode, new_id};
use super::staged_files::StagedFiles;
use super::target::Target;
use crate::error::Error;
use crate::table::TABLE_ID_KEY;
use crate::table::stores::version_of;

/// The config key for the location of the table that registered the bases. A copy or clone of that
/// table names the same files there, and must not delete them.
pub(crate) const BASES_OWNER_KEY: &str = "datafusion-lance:bases-owner";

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
}

impl<'a> Insertion<'a> {
    pub(crate) fn new(target: &'a Target, parts: Vec<Part>) -> Self {
        Self { target, parts }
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

    fn fragments(&self) -> Vec<Fragment> {
        let parts = self.parts.iter();
        parts.flat_map(|part| part.fragments.clone()).collect()
    }

    fn initial_bases(&self) -> Vec<BasePath> {
        let bases = self.target.settings().initial_bases.iter();
        bases.map(BasePath::from).collect()
    }

    fn config(&self) -> HashMap<String, String> {
        self.target.settings().config.clone().into_iter().collect()
    }
}

impl Change for Insertion<'_> {
    fn dependency(&self) -> Dependency {
        self.target.input_dependency()
    }

    fn is_committed<'a>(&'a mut self, latest: &'a Arc<Dataset>) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move {
            let committed = self.remove_committed(latest).await?;
            if committed > 0 && !self.parts.is_empty() && self.target.spec.mode != Mode::Append {
                let why = "some of these transactions have been committed without the others";
                return Err(Error::conflict(self.target.uri(), why));
            }
            Ok(self.parts.is_empty())
        })
    }

    fn creation(&self) -> Option<Operation> {
        let (mut config, bases) = (self.config(), self.initial_bases());
        config.insert(TABLE_ID_KEY.to_owned(), new_id());
        if !bases.is_empty() {
            config.insert(BASES_OWNER_KEY.to_owned(), self.target.uri().to_owned());
        }
        Some(Operation::Overwrite {
            fragments: self.fragments(),
            schema: self.target.spec.schema.clone(),
            config_upsert_values: Some(config),
            initial_bases: Some(bases).filter(|bases| !bases.is_empty()),
        })
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move {
            let (spec, fragments) = (&self.target.spec, self.fragments());
            let registered =
                |base: &BasePath| latest.manifest.base_paths.get(&base.id) == Some(base);
            if spec.mode == Mode::Create || !self.initial_bases().iter().all(registered) {
                let why = "another writer created the table: it already exists";
                return Err(Error::conflict(self.target.uri(), why));
            }
            if spec.mode == Mode::Append && fragments.is_empty() {
                return Ok(None);
            }
            if spec.mode != Mode::Redefine {
                self.target.check_columns(latest)?;
            }
            let (schema, config) = match spec.mode {
                Mode::Append => return Ok(Some(Operation::Append { fragments })),
                Mode::Overwrite => (latest.schema(), HashMap::new()),
                Mode::Create | Mode::Redefine => (&spec.schema, self.config()),
            };
            Ok(Some(Operation::Overwrite {
                fragments,
                schema: schema.clone(),
                config_upsert_values: Some(config).filter(|config| !config.is_empty()),
                initial_bases: None,
            }))
        })
    }
}

pub(crate) fn row_count(fragments: &[Fragment]) -> u64 {
    fragments
        .iter()
        .filter_map(|fragment| fragment.physical_rows)
        .sum::<usize>() as u64
}
