//! Confirms that the table goes on from a manifest that was just put.
//!
//! Winning the put of version N + 1 proves nothing. Another writer may have had that number and
//! cleanup may have freed it, or the table may have been dropped. The manifest is then an orphan:
//! no later version has its change. Manifests do not name their parent, so the evidence is:
//!
//! - a later version has a file that only this commit made, or does not fit on top of it;
//! - cleanup removes old versions together, transaction files first, and spares only the newer ones
//!   and those that a tag or branch names. So a version that is whole and unnamed shows that no
//!   cleanup has removed a later one since it was put.
//!
//! This holds for the cleanup of every Lance client.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::Result;
use lance::Dataset;
use lance::dataset::transaction::{Operation, UpdateMode};
use lance::index::DatasetIndexExt;
use lance_object_store::path::Path;
use lance_table::format::Fragment;
use uuid::Uuid;

use super::conflict::{file_names, same_fields};
use super::lease::{Activity, Lease};
use crate::error::{At, Error};
use crate::table::stores::{self, Location};
use crate::table::{Lineage, ReadVersion};

pub(super) enum Descent {
    Confirmed,
    Orphaned,
    Unknown,
}

/// `ours` was put on top of `parent`, or as the first version of a table.
pub(super) async fn check(
    location: &Location,
    parent: Option<&Arc<Dataset>>,
    ours: &Arc<Dataset>,
) -> Result<Descent> {
    let version = ReadVersion::of(ours);
    let mut latest = stores::latest_if_any(ours).await?;
    if latest.as_ref().is_some_and(|latest| version.is(latest)) {
        let descent = check_newest(location, parent, ours).await?;
        if !matches!(descent, Descent::Orphaned) {
            return Ok(descent);
        }
        // A later commit and a cleanup since the first look would leave the same signs.
        latest = stores::latest_if_any(ours).await?;
    }
    match latest {
        Some(latest)
            if !version.is(&latest) && version.lineage(&latest).await? != Lineage::Replaced =>
        {
            check_overtaken(location, parent, ours, &latest).await
        }
        _ => Ok(Descent::Orphaned),
    }
}

/// No version is newer than `ours`, so it is an orphan only if the table was dropped beneath it.
async fn check_newest(
    location: &Location,
    parent: Option<&Arc<Dataset>>,
    ours: &Dataset,
) -> Result<Descent> {
    let Some(parent) = parent else {
        return Ok(Descent::Confirmed);
    };
    let is_same_table = match stores::stored_version(ours, parent.version_id()).await? {
        Some(found) => ReadVersion::of(parent).is(&found),
        // The fence saw the parent after our transaction file was written. Cleanup keeps that
        // file, and a DROP TABLE that has finished has removed it.
        None => match Lease::check_absent(location, Activity::Drop).await {
            Err(error) if Error::is_conflict(&error) => return Ok(Descent::Unknown),
            checked => {
                checked?;
                has_transaction_file(location, ours).await?
            }
        },
    };
    Ok(if is_same_table {
        Descent::Confirmed
    } else {
        Descent::Orphaned
    })
}

async fn check_overtaken(
    location: &Location,
    parent: Option<&Arc<Dataset>>,
    ours: &Arc<Dataset>,
    latest: &Arc<Dataset>,
) -> Result<Descent> {
    // A new table has a new id, and `latest` has the same.
    let Some(parent) = parent else {
        return Ok(Descent::Confirmed);
    };
    if has_new_file(latest, parent, ours).await? {
        return Ok(Descent::Confirmed);
    }
    let Some(next) = stores::version_of(latest, ours.version_id() + 1).await? else {
        return Ok(match escaped_cleanup(location, ours).await? {
            true => Descent::Orphaned,
            false => Descent::Unknown,
        });
    };
    Ok(match follows(&next, parent, ours).await? {
        Some(true) => Descent::Confirmed,
        Some(false) => Descent::Orphaned,
        None if escaped_cleanup(location, parent).await? => Descent::Confirmed,
        None => Descent::Unknown,
    })
}

/// Whether `later` has a data file, deletion file or index that `ours` added to `parent`.
async fn has_new_file(later: &Dataset, parent: &Dataset, ours: &Dataset) -> Result<bool> {
    if keeps_an_addition([parent, ours, later].map(|d| file_names(d.fragments()).collect()))
        || keeps_an_addition([parent, ours, later].map(deletion_files))
    {
        return Ok(true);
    }
    let indexes = index_ids(ours).await?;
    // The parent's list is cached, since Lance's commit has read it.
    Ok(!indexes.is_empty()
        && keeps_an_addition([index_ids(parent).await?, indexes, index_ids(later).await?]))
}

fn keeps_an_addition<T: Eq + std::hash::Hash>([parent, ours, later]: [HashSet<T>; 3]) -> bool {
    ours.difference(&parent).any(|added| later.contains(added))
}

fn deletion_files(dataset: &Dataset) -> HashSet<(u64, (u64, u64))> {
    let fragments = dataset.fragments().iter();
    let files = fragments.filter_map(|fragment| Some((fragment.id, state(fragment).1?)));
    files.collect()
}

async fn index_ids(dataset: &Dataset) -> Result<HashSet<Uuid>> {
    let indexes = Box::pin(dataset.load_indices()).await.at(dataset.uri())?;
    Ok(indexes.iter().map(|index| index.uuid).collect())
}

/// The data files and the deletion file of a fragment.
type State<'a> = (Vec<&'a str>, Option<(u64, u64)>);

fn state(fragment: &Fragment) -> State<'_> {
    let deletions = fragment.deletion_file.as_ref();
    (
        file_names(std::slice::from_ref(fragment)).collect(),
        deletions.map(|file| (file.read_version, file.id)),
    )
}

fn states(dataset: &Dataset) -> HashMap<u64, State<'_>> {
    let fragments = dataset.fragments().iter();
    fragments
        .map(|fragment| (fragment.id, state(fragment)))
        .collect()
}

/// Whether `next`, the version right after `ours`, was built on it. `None` if its operation could
/// have hidden the signs.
async fn follows(next: &Dataset, parent: &Dataset, ours: &Dataset) -> Result<Option<bool>> {
    if has_new_file(next, parent, ours).await? {
        return Ok(Some(true));
    }
    let Ok(Some(transaction)) = Box::pin(next.read_transaction()).await else {
        return Ok(None);
    };
    let [before, mine, after] = [parent, ours, next].map(states);
    let ids_used = |dataset: &Dataset| dataset.manifest.max_fragment_id().map_or(0, |id| id + 1);
    let (appended, new_ids) = match &transaction.operation {
        Operation::Append { fragments } => (fragments.len(), fragments.len() as u64),
        Operation::ReserveFragments { num_fragments } => (0, u64::from(*num_fragments)),
        // These never bring a fragment back, nor replace its data files.
        Operation::Delete { .. }
        | Operation::Rewrite { .. }
        | Operation::CreateIndex { .. }
        | Operation::Update {
            update_mode: Some(UpdateMode::RewriteRows),
            ..
        } => {
            let contradicts = after.iter().any(|(id, found)| match mine.get(id) {
                Some(own) if own == found => false,
                Some(own) if !own.0.iter().any(|file| found.0.contains(file)) => true,
                _ => before.get(id) == Some(found),
            });
            return Ok((contradicts || ids_used(next) < ids_used(ours)).then_some(false));
        }
        _ => return Ok(None),
    };
    let keeps_all = after.len() == mine.len() + appended
        && mine.iter().all(|(id, own)| after.get(id) == Some(own))
        && ids_used(next) >= ids_used(ours) + new_ids
        && same_fields(&ours.schema().fields, &next.schema().fields);
    Ok(Some(
        keeps_all && index_ids(next).await? == index_ids(ours).await?,
    ))
}

/// Whether a cleanup that removed a later version would have removed this one too, and none has.
async fn escaped_cleanup(location: &Location, dataset: &Dataset) -> Result<bool> {
    let (uri, version) = (dataset.uri(), dataset.version_id());
    let tags = dataset.tags().list().await.at(uri)?;
    let branches = dataset.branches().list().await.at(uri)?;
    Ok(tags.values().all(|tag| tag.version != version)
        && branches
            .values()
            .all(|branch| branch.parent_version != version)
        && stores::is_stored(dataset).await?
        && has_transaction_file(location, dataset).await?)
}

fn transaction_file(location: &Location, dataset: &Dataset) -> Option<Path> {
    let name = dataset.manifest.transaction_file.as_deref();
    let folder = location.root.clone().join("_transactions");
    name.filter(|name| !name.is_empty())
        .map(|name| folder.join(name))
}

/// True for a version that was written without one.
async fn has_transaction_file(location: &Location, dataset: &Dataset) -> Result<bool> {
    match transaction_file(location, dataset) {
        Some(path) => location.store.exists(&path).await.at(&location.uri),
        None => Ok(true),
    }
}

pub(super) async fn remove_orphan(location: &Location, orphan: &Dataset) -> Result<()> {
    let is_stored = stores::is_stored(orphan).await?;
    let manifest = is_stored.then(|| orphan.manifest_location().path.clone());
    for path in manifest
        .into_iter()
        .chain(transaction_file(location, orphan))
    {
        match location.store.delete(&path).await {
            Err(error) if stores::is_missing(&error) => {}
            deleted => deleted.at(&location.uri)?,
        }
    }
    stores::clear_cache(orphan).await;
    Ok(())
}
