//! The branches and shallow clones that read a table's files.
//!
//! Both name the table by its path. Lance lists a table's branches under `_refs/`. It keeps no
//! record of clones, so each one that we make has a tag there, which every client's cleanup obeys.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use datafusion::common::{Result, plan_err};
use lance::Dataset;
use lance::dataset::cleanup::CleanupPolicy;
use lance::dataset::refs::{
    BranchContents, TagContents, base_branches_contents_path, base_tags_path, branch_contents_path,
    tag_path,
};
use lance_object_store::path::Path;

use super::stores::{Location, is_missing};
use crate::error::{At, without_credentials};

/// The key of a clone's location in the metadata of its tag.
pub(crate) const CLONE_LOCATION_KEY: &str = "datafusion-lance:clone";
const CLONE_TAG_PREFIX: &str = "clone-";

/// The tag that keeps the files of the shallow clone with this table id.
pub(crate) fn clone_tag(table_id: u128) -> String {
    format!("{CLONE_TAG_PREFIX}{table_id:032x}")
}

/// A branch or a shallow clone, and the version that it started from.
pub(crate) struct Dependent {
    kind: Kind,
    /// `None` for the main branch.
    parent_branch: Option<String>,
    version: u64,
}

enum Kind {
    Branch(String),
    Clone { uri: String, tag: String },
}

impl Dependent {
    pub(crate) fn started_from(&self, branch: Option<&str>) -> bool {
        self.parent_branch.as_deref() == branch
    }
}

impl fmt::Display for Dependent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Branch(name) => write!(f, "branch '{name}'"),
            Kind::Clone { uri, tag } => write!(f, "the shallow clone made at {uri} (tag '{tag}')"),
        }
    }
}

/// The branches and shallow clones of the table at `main`, and of its branches. The table need not
/// be fit to open.
pub(crate) async fn list(main: &Location) -> Result<Vec<Dependent>> {
    let branches = branches(main).await?.into_iter();
    let mut found = Vec::from_iter(branches.map(|(name, branch)| Dependent {
        kind: Kind::Branch(name),
        parent_branch: branch.parent_branch,
        version: branch.parent_version,
    }));
    for tag in ref_names(main, base_tags_path(&main.root)).await? {
        if tag.starts_with(CLONE_TAG_PREFIX)
            && let Some(mut contents) = read_tag(main, &tag).await?
            && let Some(uri) = contents.metadata.remove(CLONE_LOCATION_KEY)
        {
            found.push(Dependent {
                kind: Kind::Clone { uri, tag },
                parent_branch: contents.branch,
                version: contents.version,
            });
        }
    }
    Ok(found)
}

/// Fails if there are `dependents`, saying that they keep us from an `action` such as "drop".
pub(crate) fn refuse(action: &str, uri: &str, dependents: &[Dependent]) -> Result<()> {
    if dependents.is_empty() {
        return Ok(());
    }
    let names = Vec::from_iter(dependents.iter().map(Dependent::to_string)).join(", ");
    let is_clone = |dependent: &Dependent| matches!(dependent.kind, Kind::Clone { .. });
    let advice = match dependents.iter().any(is_clone) {
        true => "Drop those first; if a clone is already gone, drop its tag",
        false => "Drop those first",
    };
    let uri = without_credentials(uri);
    plan_err!("cannot {action} {uri}: that would break {names}. {advice}")
}

/// Makes `policy` keep the versions of `dataset` that a branch or clone started from.
///
/// Lance 14's `process_branch_referenced_manifests` keeps a branch's files only if the table's URI
/// is spelled as it was when the branch was made.
pub(crate) async fn spare(dataset: &Dataset, policy: &mut CleanupPolicy) -> Result<()> {
    let mut dependents = list(&Location::of_main(dataset).await?).await?;
    dependents.retain(|dependent| dependent.started_from(dataset.manifest.branch.as_deref()));
    if !dependents.is_empty() {
        let kept: HashSet<u64> = dependents.iter().map(|found| found.version).collect();
        let stored = dataset.version_refs().await.at(dataset.uri())?;
        let stored = stored.iter().map(|version| version.version);
        policy.versions = Some(stored.filter(|version| !kept.contains(version)).collect());
    }
    Ok(())
}

pub(crate) async fn branches(main: &Location) -> Result<BTreeMap<String, BranchContents>> {
    let mut found = BTreeMap::new();
    for name in ref_names(main, base_branches_contents_path(&main.root)).await? {
        if let Some(contents) = read_branch(main, &name).await? {
            found.insert(name, contents);
        }
    }
    Ok(found)
}

pub(crate) async fn read_branch(main: &Location, name: &str) -> Result<Option<BranchContents>> {
    let path = branch_contents_path(&main.root, name);
    if_stored(BranchContents::from_path(&path, &main.store, name).await).at(&path)
}

pub(crate) async fn read_tag(main: &Location, name: &str) -> Result<Option<TagContents>> {
    let path = tag_path(&main.root, name);
    if_stored(TagContents::from_path(&path, &main.store).await).at(&path)
}

fn if_stored<T>(read: lance::Result<T>) -> lance::Result<Option<T>> {
    match read {
        Err(error) if is_missing(&error) => Ok(None),
        read => read.map(Some),
    }
}

async fn ref_names(main: &Location, folder: Path) -> Result<Vec<String>> {
    let files = main.store.read_dir(folder).await.at(&main.uri)?;
    let escaped = files.iter().filter_map(|file| file.strip_suffix(".json"));
    let names = escaped.filter_map(|name| Path::from_url_path(name).ok());
    let mut names = Vec::from_iter(names.map(String::from));
    names.sort();
    Ok(names)
}
