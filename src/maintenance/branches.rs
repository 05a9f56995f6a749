//! Creates, drops and lists branches.
//!
//! A branch is a shallow clone in `tree/NAME`, and exists while `_refs/branches/NAME.json` does.
//! That file is written last and removed first, so an interrupted statement leaves no half branch.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray, TimestampSecondArray, UInt64Array};
use chrono::Utc;
use datafusion::common::{Result, exec_datafusion_err, plan_err};
use lance::Dataset;
use lance::dataset::refs::{BranchContents, BranchIdentifier, MAIN_BRANCH, branch_contents_path};

use super::clone::{self, Kind, leased, pin};
use super::{drop, remains};
use crate::error::{At, Error};
use crate::options::{LanceOptions, Settings};
use crate::table::dependents::{self, read_branch};
use crate::table::stores::{self, Location};
use crate::transaction::{
    Activity, Lease, latest_of_same_table, local_path, sync_file, sync_folders_above,
};

type Branches = BTreeMap<String, BranchContents>;

/// Starts the branch `name` at the version that `source` has checked out.
pub(crate) async fn create(
    source: &Arc<Dataset>,
    session: &LanceOptions,
    name: &str,
    if_not_exists: bool,
) -> Result<()> {
    let main = Location::of_main(source).await?;
    let tree = Location::of_branch(source, name).await?;
    let created = async {
        let branches = dependents::branches(&main).await?;
        if branches.contains_key(name) {
            return Ok(false);
        }
        if let Some(other) = nested(&branches, name) {
            return plan_err!("branch '{name}' cannot share a folder with branch '{other}'");
        }
        leased(&tree, start(source, session, name, &main, &tree)).await
    };
    match leased(&Location::of(source).await?, created).await? {
        false if !if_not_exists => plan_err!("branch '{name}' already exists"),
        _ => Ok(()),
    }
}

/// Returns false if another writer has made the branch.
async fn start(
    source: &Arc<Dataset>,
    session: &LanceOptions,
    name: &str,
    main: &Location,
    tree: &Location,
) -> Result<bool> {
    let parent = source.branch_identifier().await.at(source.uri())?;
    let contents = BranchContents {
        parent_branch: source.manifest.branch.clone(),
        identifier: BranchIdentifier::new(&parent, source.version_id()),
        parent_version: source.version_id(),
        create_at: Utc::now().timestamp().unsigned_abs(),
        manifest_size: pin::manifest_size(source, main).await?,
        metadata: HashMap::new(),
    };
    let cloned = clone::commit(source, tree.clone(), Kind::Branch(name), session);
    if let Err(error) = Box::pin(cloned).await {
        if !Error::is_conflict(&error) || !tree.has_manifest().await? {
            return Err(error);
        } else if read_branch(main, name).await?.is_some() {
            return Ok(false);
        }
        let why = format!(
            "another statement is creating branch '{name}', or was interrupted; DROP BRANCH IF EXISTS clears what it left"
        );
        return Err(Error::conflict(&main.uri, why));
    }
    let syncs = Settings::new(session, Some(source.config()))?.sync_writes;
    put_ref(main, name, &contents, syncs).await?;
    // Another client's cleanup takes no lease, and spares the version only from now on.
    if !stores::is_stored(source).await? {
        delete_ref(main, name).await?;
        Box::pin(drop::delete(tree)).await?;
        let why = format!("version {} has been removed", source.version_id());
        return Err(Error::conflict(source.uri(), why));
    }
    Ok(true)
}

async fn put_ref(
    main: &Location,
    name: &str,
    contents: &BranchContents,
    syncs: bool,
) -> Result<()> {
    let path = branch_contents_path(&main.root, name);
    let json = serde_json::to_vec_pretty(contents);
    let json = json.map_err(|error| exec_datafusion_err!("{error}"))?;
    if let Err(error) = main.store.put_if_absent(&path, json.into()).await {
        // Only the reply may have been lost.
        let stored = read_branch(main, name).await.ok().flatten();
        if stored.is_none_or(|stored| stored.identifier != contents.identifier) {
            let why = format!("branch '{name}' may not have been recorded: {error}");
            return Err(Error::outcome_unknown(&main.uri, why));
        }
    }
    if syncs && main.store.has_direct_local_paths() {
        let synced = async {
            sync_file(&path).await?;
            sync_folders_above(&path, 2).await
        };
        synced.await.map_err(lance::Error::from).at(&main.uri)?;
    }
    Ok(())
}

async fn delete_ref(main: &Location, name: &str) -> Result<()> {
    let path = branch_contents_path(&main.root, name);
    match main.store.delete(&path).await {
        Err(error) if stores::is_missing(&error) => Ok(()),
        deleted => deleted.at(&main.uri),
    }
}

/// Whether the folder of the branch `inner` is in that of `outer`.
fn is_inside(inner: &str, outer: &str) -> bool {
    (inner.strip_prefix(outer)).is_some_and(|rest| rest.starts_with('/'))
}

fn nested<'a>(branches: &'a Branches, name: &str) -> Option<&'a String> {
    (branches.keys()).find(|other| is_inside(other, name) || is_inside(name, other))
}

/// Deletes the branch `name` of the table of `dataset`. With `if_exists`, also what an interrupted
/// statement left of it.
pub(crate) async fn drop_branch(dataset: &Dataset, name: &str, if_exists: bool) -> Result<()> {
    let main = Location::of_main(dataset).await?;
    let tree = Location::of_branch(dataset, name).await?;
    let dropped = async {
        latest_of_same_table(dataset).await?;
        let excluded = [Activity::Drop, Activity::Vacuum, Activity::Clone];
        let lease = Lease::acquire(&tree, Activity::Drop, &excluded).await?;
        let deleted = Box::pin(delete(dataset, name, if_exists, &main, &tree)).await;
        lease.release().await;
        deleted
    };
    // Otherwise the table could be replaced, and a branch of the new one deleted.
    leased(&main, dropped).await
}

async fn delete(
    dataset: &Dataset,
    name: &str,
    if_exists: bool,
    main: &Location,
    tree: &Location,
) -> Result<()> {
    let branches = dependents::branches(main).await?;
    if branches.contains_key(name) {
        check_unused(dataset, name, main, &branches).await?;
        delete_ref(main, name).await?;
    } else if !if_exists {
        return plan_err!("branch '{name}' does not exist");
    } else if nested(&branches, name).is_some() {
        return Ok(());
    }
    if tree.has_manifest().await? {
        Box::pin(drop::delete(tree)).await?;
    } else {
        remains::clear(tree, false).await?;
    }
    match local_path(&tree.root).parent() {
        Some(folder) if tree.store.has_direct_local_paths() => remains::clear_dropped(folder).await,
        _ => Ok(()),
    }
}

async fn check_unused(
    dataset: &Dataset,
    name: &str,
    main: &Location,
    branches: &Branches,
) -> Result<()> {
    let mut dependents = dependents::list(main).await?;
    dependents.retain(|dependent| dependent.started_from(Some(name)));
    dependents::refuse(&format!("drop branch '{name}' of"), &main.uri, &dependents)?;
    if let Some(inner) = branches.keys().find(|other| is_inside(other, name)) {
        return plan_err!("cannot drop branch '{name}': its folder holds branch '{inner}'");
    }
    let mut tags = dataset.tags().fetch_tags().await.at(&main.uri)?;
    tags.retain(|(_, tag)| tag.branch.as_deref() == Some(name));
    match tags.into_iter().map(|(tag, _)| tag).min() {
        Some(tag) => {
            plan_err!("cannot drop branch '{name}': it has the tag '{tag}'; drop that first")
        }
        None => Ok(()),
    }
}

pub(crate) async fn show(dataset: &Dataset) -> Result<RecordBatch> {
    let branches = dependents::branches(&Location::of_main(dataset).await?).await?;
    let names = StringArray::from_iter_values(branches.keys());
    let all = || branches.values();
    let parents = all().map(|branch| branch.parent_branch.as_deref().unwrap_or(MAIN_BRANCH));
    let parents = StringArray::from_iter_values(parents);
    let versions = UInt64Array::from_iter_values(all().map(|branch| branch.parent_version));
    let times = all().map(|branch| i64::try_from(branch.create_at).ok());
    let times = TimestampSecondArray::from_iter(times).with_timezone("+00:00");
    Ok(RecordBatch::try_from_iter([
        ("name", Arc::new(names) as ArrayRef),
        ("parent_branch", Arc::new(parents)),
        ("parent_version", Arc::new(versions)),
        ("created_at", Arc::new(times)),
    ])?)
}
