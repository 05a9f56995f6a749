//! Compares the version that a change read with the latest one.
//!
//! Only the two manifests count. The transactions in between may have been cleaned up, so a check
//! that relied on them would miss conflicts.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::Result;
use lance::Dataset;
use lance::dataset::fragment::FileFragment;
use lance_core::datatypes::{Field, Schema};
use lance_table::format::Fragment;
use roaring::RoaringBitmap;

use super::change::Dependency;
use super::target::Target;
use crate::error::{At, Error};
use crate::table::{Lineage, ReadVersion, stores};

/// Ends the name of a data file whose rows were computed from its own table.
pub(super) const DERIVED_FILE_ENDING: &str = "-derived.lance";

/// Whether the writer of `fragment` read the table first, as far as the manifest shows.
pub(crate) fn is_derived(fragment: &Fragment) -> bool {
    (fragment.files.iter()).any(|file| file.path.ends_with(DERIVED_FILE_ENDING))
}

/// Whether the transaction named `id` made this version.
pub(crate) fn was_made_by(dataset: &Dataset, id: &str) -> bool {
    (dataset.manifest.transaction_file.as_ref()).is_some_and(|name| name.contains(id))
}

/// Fails if the table that was `read` has been removed or replaced.
pub(crate) async fn check_same_table(
    uri: &str,
    read: ReadVersion,
    latest: Option<&Arc<Dataset>>,
) -> Result<()> {
    let Some(latest) = latest else {
        return Err(Error::conflict(uri, "the table was removed"));
    };
    match read.lineage(latest).await? {
        Lineage::Replaced => Err(Error::conflict(
            uri,
            "the table was removed and created again",
        )),
        // The checks of columns and fragments that follow do not rely on this one.
        Lineage::Same | Lineage::Unknown => Ok(()),
    }
}

/// The latest version of the table that `dataset` belongs to. A conflict if that is gone.
pub(crate) async fn latest_of_same_table(dataset: &Dataset) -> Result<Arc<Dataset>> {
    let (uri, latest) = (dataset.uri(), stores::latest_if_any(dataset).await?);
    check_same_table(uri, ReadVersion::of(dataset), latest.as_ref()).await?;
    latest.ok_or_else(|| Error::conflict(uri, "the table was removed"))
}

pub(super) async fn check_dependency(
    target: &Target,
    dependency: Dependency,
    latest: &Arc<Dataset>,
) -> Result<()> {
    let Some(version) = (target.spec.read_version).filter(|_| dependency != Dependency::Identity)
    else {
        return Ok(());
    };
    let read = match target.dataset.clone().filter(|dataset| version.is(dataset)) {
        Some(read) => Some(read),
        None => stores::version_of(latest, version.version).await?,
    };
    let changed = match read.filter(|read| version.is(read)) {
        None => "the table",
        Some(read) if !same_fields(&read.schema().fields, &latest.schema().fields) => "the columns",
        Some(read)
            if dependency == Dependency::AllRows && read.fragments() != latest.fragments() =>
        {
            "the table"
        }
        Some(_) => return Ok(()),
    };
    let why =
        format!("another writer changed {changed} after this statement read it; run it again");
    Err(Error::conflict(target.uri(), why))
}

pub(crate) fn fragments_by_id(dataset: &Dataset) -> HashMap<u64, &Fragment> {
    let fragments = dataset.fragments().iter();
    fragments.map(|fragment| (fragment.id, fragment)).collect()
}

pub(super) fn file_names(fragments: &[Fragment]) -> impl Iterator<Item = &str> {
    let files = fragments.iter().flat_map(|fragment| &fragment.files);
    files.map(|file| file.path.as_str())
}

/// `fragments`, each with only the data files that `dataset` lacks.
pub(crate) fn files_not_in(dataset: &Dataset, fragments: &[Fragment]) -> Vec<Fragment> {
    let known: HashSet<&str> = file_names(dataset.fragments()).collect();
    let mut fragments = fragments.to_vec();
    for fragment in &mut fragments {
        (fragment.files).retain(|file| !known.contains(file.path.as_str()));
    }
    fragments
}

/// The rows of a fragment that were deleted between its state `before` and its state `now`, both in
/// the table of `dataset`. `None` if RESTORE has brought rows back, or if that cannot be ruled out.
pub(crate) async fn deletions_since(
    dataset: &Arc<Dataset>,
    before: &Fragment,
    now: &Fragment,
) -> Result<Option<RoaringBitmap>> {
    if before.deletion_file == now.deletion_file {
        return Ok(Some(RoaringBitmap::new()));
    }
    let before = match deleted_rows(dataset, before).await {
        Err(error) if stores::is_missing(&error) => return Ok(None),
        rows => rows.at(dataset.uri())?,
    };
    let now = deleted_rows(dataset, now).await.at(dataset.uri())?;
    Ok(before.is_subset(&now).then(|| now - before))
}

async fn deleted_rows(dataset: &Arc<Dataset>, fragment: &Fragment) -> lance::Result<RoaringBitmap> {
    let fragment = FileFragment::new(Arc::clone(dataset), fragment.clone());
    let deleted = Box::pin(fragment.get_deletion_vector()).await?;
    Ok(deleted
        .map(|rows| RoaringBitmap::from(&*rows))
        .unwrap_or_default())
}

/// Fails unless files written with `staged` mean the same under `current`. Field ids are reused
/// after a column is dropped, so a matching id alone proves nothing.
pub(crate) fn check_schema(uri: &str, staged: &Schema, current: &Schema) -> Result<()> {
    let has = |schema: &Schema, field: &Field| schema.fields.iter().any(|f| f.id == field.id);
    let kept = |field: &&Field| current.fields.iter().any(|now| fits(field, now));
    let changed = staged.fields.iter().find(|field| !kept(field));
    let required = || (current.fields.iter()).find(|now| !now.nullable && !has(staged, now));
    match changed.or_else(required) {
        Some(field) => Err(Error::conflict(
            uri,
            format!(
                "another writer changed column \"{}\" during this write",
                field.name
            ),
        )),
        None => Ok(()),
    }
}

pub(crate) fn same_fields(left: &[Field], right: &[Field]) -> bool {
    left.len() == right.len()
        && left
            .iter()
            .zip(right)
            .all(|(l, r)| fits(l, r) && fits(r, l))
}

fn fits(staged: &Field, current: &Field) -> bool {
    let mut children = staged.children.iter().zip(&current.children);
    (staged.id, &staged.name, &staged.logical_type)
        == (current.id, &current.name, &current.logical_type)
        && (current.nullable || !staged.nullable)
        && staged.children.len() == current.children.len()
        && children.all(|(staged, current)| fits(staged, current))
}
