//! Confirms that the table goes on from a manifest that was just put.
//!
//! Winning the put of version N + 1 proves nothing. Another writer may have had that number and
//! cleanup may have freed it, or the table may have been dropped. The manifest is then an orphan:
//! no later version has its change. Manifests do not name their parent, so the evidence is:
//!
//! 1. A later version has, or compacted, a file that only this commit made.
//! 2. Version N + 2 is, or is not, what its own operation would make of this manifest.
//! 3. Only where those say nothing: Lance's cleanup removes old versions together, transaction files
//!    first, and spares those that a tag or branch names. So a version that is whole and unnamed
//!    shows that no such cleanup has removed a later one since it was put.
//!
//! The last does not hold for a cleanup of chosen versions, or if a tag was dropped just after.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::Result;
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance::index::DatasetIndexExt;
use lance_object_store::path::Path;
use lance_table::format::Fragment;
use uuid::Uuid;

use super::combined::is_combined;
use super::conflict::{file_names, fragments_by_id, same_fields};
use super::lease::{Activity, Lease};
use super::metadata_descent::{Trace, trace};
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

/// No version is newer than `ours`, so it is an orphan only if the table was dropped or
/// created beneath it.
async fn check_newest(
    location: &Location,
    parent: Option<&Arc<Dataset>>,
    ours: &Dataset,
) -> Result<Descent> {
    let Some(parent) = parent else {
        return Ok(match hides_another_table(ours).await? {
            true => Descent::Orphaned,
            false => Descent::Confirmed,
        });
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

/// A clone does not start at version 1, so winning its put does not show that it came first.
async fn hides_another_table(first: &Dataset) -> Result<bool> {
    if first.version_id() == 1 {
        return Ok(false);
    }
    let stored = first.version_refs().await.at(first.uri())?;
    Ok((stored.iter()).any(|other| other.version < first.version_id()))
}

async fn check_overtaken(
    location: &Location,
    parent: Option<&Arc<Dataset>>,
    ours: &Arc<Dataset>,
    latest: &Arc<Dataset>,
) -> Result<Descent> {
    // A new table has a new id, and `latest` has the same.
    let Some(parent) = parent else {
        return Ok(match hides_another_table(ours).await? {
            true => Descent::Unknown,
            false => Descent::Confirmed,
        });
    };
    if has_new_file(latest, parent, ours).await? {
        return Ok(Descent::Confirmed);
    }
    let later = ours.version_refs().await.at(ours.uri())?.into_iter();
    let first = later
        .map(|found| found.version)
        .find(|version| *version > ours.version_id());
    let Some(next) = stores::version_of(latest, first.unwrap_or(latest.version_id())).await? else {
        return Ok(Descent::Unknown);
    };
    let operation = Box::pin(next.read_transaction()).await.ok().flatten();
    let operation = operation.filter(|transaction| !is_combined(transaction));
    let operation = operation.map(|transaction| transaction.operation);
    if has_new_file(&next, parent, ours).await?
        || compacts_new_file(operation.as_ref(), parent, ours)
    {
        return Ok(Descent::Confirmed);
    }
    if next.version_id() > ours.version_id() + 1 {
        // A cleanup took the parent and the versions after ours, so ours was not there yet.
        let came_late =
            escaped_cleanup(location, ours).await? && !escaped_cleanup(location, parent).await?;
        return Ok(if came_late {
            Descent::Orphaned
        } else {
            Descent::Unknown
        });
    }
    let indexes = [
        index_ids(parent).await?,
        index_ids(ours).await?,
        index_ids(&next).await?,
    ];
    match operation.and_then(|operation| compare([parent, ours, &next], &operation, &indexes)) {
        Some(descent) => Ok(descent),
        None if escaped_cleanup(location, parent).await? => Ok(Descent::Confirmed),
        None => Ok(Descent::Unknown),
    }
}

fn compacts_new_file(operation: Option<&Operation>, parent: &Dataset, ours: &Dataset) -> bool {
    let Some(Operation::Rewrite { groups, .. }) = operation else {
        return false;
    };
    let read = Vec::from_iter(groups.iter().flat_map(|group| group.old_fragments.clone()));
    shares_new_file([parent.fragments(), ours.fragments(), &read])
}

/// Whether `later` has a data file, deletion file or index that `ours` added to `parent`.
async fn has_new_file(later: &Dataset, parent: &Dataset, ours: &Dataset) -> Result<bool> {
    if shares_new_file([parent.fragments(), ours.fragments(), later.fragments()]) {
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

fn shares_new_file(versions: [&[Fragment]; 3]) -> bool {
    keeps_an_addition(versions.map(|fragments| file_names(fragments).collect()))
        || keeps_an_addition(versions.map(deletion_files))
}

fn deletion_files(fragments: &[Fragment]) -> HashSet<(u64, (u64, u64))> {
    let files = fragments
        .iter()
        .filter_map(|fragment| Some((fragment.id, deletion_file(fragment)?)));
    files.collect()
}

fn deletion_file(fragment: &Fragment) -> Option<(u64, u64)> {
    let file = fragment.deletion_file.as_ref()?;
    Some((file.read_version, file.id))
}

async fn index_ids(dataset: &Dataset) -> Result<HashSet<Uuid>> {
    let indexes = Box::pin(dataset.load_indices()).await.at(dataset.uri())?;
    Ok(indexes.iter().map(|index| index.uuid).collect())
}

/// What an operation does to the fragments that it finds.
#[derive(Default)]
struct Footprint {
    removed: HashSet<u64>,
    /// Those of which it deletes some rows, or rewrites some columns.
    changed: HashSet<u64>,
    /// The fields of those columns.
    rewritten: HashSet<i32>,
    added: usize,
    /// How many fragment ids it uses up.
    new_ids: u64,
}

impl Footprint {
    /// `None` for an operation that may replace any fragment or file.
    fn of(operation: &Operation) -> Option<Self> {
        let ids = |fragments: &[Fragment]| fragments.iter().map(|fragment| fragment.id).collect();
        let mut footprint = Self::default();
        match operation {
            Operation::Append { fragments } => footprint.added = fragments.len(),
            Operation::Delete {
                updated_fragments,
                deleted_fragment_ids,
                ..
            } => {
                footprint.changed = ids(updated_fragments);
                footprint.removed.extend(deleted_fragment_ids);
            }
            Operation::Update {
                updated_fragments,
                removed_fragment_ids,
                new_fragments,
                update_mode: Some(_),
                fields_modified,
                ..
            } => {
                footprint.rewritten = fields_modified.iter().map(|id| id.cast_signed()).collect();
                footprint.changed = ids(updated_fragments);
                footprint.removed.extend(removed_fragment_ids);
                footprint.added = new_fragments.len();
            }
            Operation::Rewrite { groups, .. } => {
                for group in groups {
                    footprint
                        .removed
                        .extend(group.old_fragments.iter().map(|fragment| fragment.id));
                    footprint.added += group.new_fragments.len();
                }
            }
            Operation::ReserveFragments { num_fragments } => {
                footprint.new_ids = (*num_fragments).into()
            }
            Operation::CreateIndex { .. }
            | Operation::Merge { .. }
            | Operation::Project { .. }
            | Operation::UpdateConfig { .. } => {}
            _ => return None,
        }
        if matches!(operation, Operation::Append { .. }) {
            footprint.new_ids = footprint.added as u64;
        }
        Some(footprint)
    }
}

/// Compares `next` with what its `operation` would make of `ours`. `None` if they agree only
/// because that operation wiped out what `ours` changed.
fn compare(
    [parent, ours, next]: [&Dataset; 3],
    operation: &Operation,
    [old_indexes, own_indexes, next_indexes]: &[HashSet<Uuid>; 3],
) -> Option<Descent> {
    let (footprint, after) = (Footprint::of(operation)?, fragments_by_id(next));
    let fields: HashSet<i32> = next.schema().field_ids().into_iter().collect();
    let is_kept = |own: &Fragment| match after.get(&own.id) {
        None => footprint.removed.contains(&own.id),
        Some(found) => {
            let is_changed = footprint.changed.contains(&own.id);
            let is_superseded = |id: &i32| is_changed && footprint.rewritten.contains(id);
            let stays = |id: &i32| fields.contains(id) && !is_superseded(id);
            let mut needed = (own.files.iter()).filter(|file| file.fields.iter().any(stays));
            (is_changed || deletion_file(own) == deletion_file(found))
                && needed.all(|file| found.files.iter().any(|kept| kept.path == file.path))
        }
    };
    let left = ours
        .fragments()
        .iter()
        .filter(|own| !footprint.removed.contains(&own.id));
    let ids_used = |dataset: &Dataset| dataset.manifest.max_fragment_id().map_or(0, |id| id + 1);
    let alters = matches!(
        operation,
        Operation::Merge { .. } | Operation::Project { .. }
    );
    let appends = matches!(
        operation,
        Operation::Append { .. } | Operation::ReserveFragments { .. }
    );
    let same_columns = |left: &Dataset, right: &Dataset| {
        same_fields(&left.schema().fields, &right.schema().fields)
    };
    let metadata = trace([parent, ours, next], operation);
    let fits = ours.fragments().iter().all(is_kept)
        && metadata != Trace::Missing
        && after.len() == left.count() + footprint.added
        && ids_used(next) >= ids_used(ours) + footprint.new_ids
        && (alters || same_columns(ours, next))
        && old_indexes
            .difference(own_indexes)
            .all(|id| !next_indexes.contains(id))
        && (!appends || own_indexes == next_indexes);
    if !fits {
        // A merge that is put together by hand may also replace a fragment's files.
        let may_replace_files = matches!(operation, Operation::Merge { .. });
        return Some(if may_replace_files {
            Descent::Unknown
        } else {
            Descent::Orphaned
        });
    }
    // Any file that ours added is gone from `next`, so only a removal or metadata can be seen there.
    let only_removed = !shares_new_file([parent.fragments(), ours.fragments(), ours.fragments()])
        && own_indexes.is_subset(old_indexes)
        && metadata == Trace::Kept
        && (!alters || same_columns(parent, ours));
    only_removed.then_some(Descent::Confirmed)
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
