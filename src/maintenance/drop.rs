//! DROP TABLE. If it is interrupted, the table is gone or still has its latest rows.
//!
//! A local table is renamed and then deleted. In an object store, the table ends with its last
//! manifest, and another may be created at once. So files whose names a new table could use go
//! before that manifest, and afterwards only files that were listed before it.

use std::path::PathBuf;

use datafusion::common::{Result, exec_datafusion_err};
use futures::TryStreamExt;
use lance::Dataset;
use lance_object_store::path::Path;

use super::bases::BaseFiles;
use super::clone::pin;
use super::remains::{
    DROPPED_PREFIX, TOMBSTONES_DIR, delete_all, is_data, remove_folder, write_tombstone,
};
use crate::error::At;
use crate::table::stores::{Location, VERSIONS_DIR, manifest_version};
use crate::table::{dependents, table_id};
use crate::transaction::{Activity, LEASES_DIR, Lease, local_path};

pub(crate) async fn drop_table(location: &Location) -> Result<()> {
    let lease = Lease::acquire(
        location,
        Activity::Drop,
        &[Activity::Drop, Activity::Vacuum, Activity::Clone],
    )
    .await?;
    let dropped = Box::pin(async {
        check_unused(location).await?;
        delete(location).await
    })
    .await;
    lease.release().await;
    dropped
}

/// Fails if a branch or a shallow clone reads the table's files.
pub(crate) async fn check_unused(location: &Location) -> Result<()> {
    dependents::refuse("drop", &location.uri, &dependents::list(location).await?)
}

/// Lets go of the source of `dropped`, if that was a shallow clone.
pub(crate) async fn release_source(dropped: &Dataset, location: &Location) {
    if let Err(error) = Box::pin(pin::release(dropped, location)).await {
        log::warn!("the tag of a dropped clone is left on its source: {error}");
    }
}

/// The caller holds the lease.
pub(super) async fn delete(location: &Location) -> Result<()> {
    // A table that is too damaged to open can still be dropped.
    let dataset = location.open().await.ok().flatten();
    let base_files = match &dataset {
        Some(dataset) => BaseFiles::of(dataset).await?,
        None => BaseFiles::default(),
    };
    match location.store.has_direct_local_paths() {
        true => delete_folder(local_path(&location.root)).await?,
        false => delete_objects(location, dataset.as_deref().and_then(table_id)).await?,
    }
    if let Some(dataset) = &dataset {
        base_files.delete(dataset).await?;
        release_source(dataset, location).await;
    }
    Ok(())
}

async fn delete_folder(folder: PathBuf) -> Result<()> {
    let hidden = folder.with_file_name(format!("{DROPPED_PREFIX}{}", uuid::Uuid::new_v4()));
    let failed = |error| exec_datafusion_err!("cannot drop {}: {error}", folder.display());
    tokio::fs::rename(&folder, &hidden).await.map_err(failed)?;
    remove_folder(&hidden).await.map_err(failed)
}

/// The objects of a table.
#[derive(Default)]
struct Listing {
    /// Oldest first.
    manifests: Vec<(u64, Path)>,
    /// Files with random names.
    data: Vec<Path>,
    /// Tags, branches and whatever else there is.
    others: Vec<Path>,
}

impl Listing {
    async fn of(location: &Location) -> Result<Self> {
        let (mut listing, root) = (Self::default(), &location.root);
        let mut files = location.store.list(Some(root.clone()));
        while let Some(file) = files.try_next().await.at(&location.uri)? {
            let path = file.location;
            let is_in = |folder: &str| path.prefix_matches(&root.clone().join(folder));
            match path
                .filename()
                .and_then(manifest_version)
                .filter(|_| is_in(VERSIONS_DIR))
            {
                Some(version) => listing.manifests.push((version, path)),
                None if is_data(root, &path) || is_in(TOMBSTONES_DIR) => listing.data.push(path),
                None if is_in(LEASES_DIR) => {}
                None => listing.others.push(path),
            }
        }
        listing.manifests.sort();
        Ok(listing)
    }
}

async fn delete_objects(location: &Location, id: Option<u128>) -> Result<()> {
    let mut listing = Listing::of(location).await?;
    let (mut data, mut tombstones, mut last_version) = (vec![], vec![], 0);
    // A writer may commit another version before the last manifest has gone.
    while let Some((version, latest)) = listing.manifests.pop() {
        tombstones.push(write_tombstone(location, &listing.data).await?);
        data.append(&mut listing.data);
        let older = listing.manifests.into_iter().map(|(_, path)| path);
        delete_all(location, listing.others.into_iter().chain(older).collect()).await?;
        delete_all(location, vec![latest]).await?;
        last_version = version;
        listing = Listing::of(location).await?;
        if !continues(location, &listing, last_version, id).await? {
            break;
        }
    }
    // A writer whose manifest is still on its way learns of the drop from the loss of this file.
    let newest = listing.manifests.last().map_or(0, |(version, _)| *version);
    data.extend(listing.data.into_iter().filter(|path| {
        transaction_read_version(path).is_some_and(|read| read == last_version && read > newest)
    }));
    data.retain(|path| !tombstones.contains(path));
    data.sort();
    data.dedup();
    delete_all(location, data).await?;
    delete_all(location, tombstones).await
}

/// Whether the listed manifests are later versions of the table that is being dropped.
async fn continues(
    location: &Location,
    listing: &Listing,
    after: u64,
    id: Option<u128>,
) -> Result<bool> {
    if listing
        .manifests
        .first()
        .is_none_or(|(version, _)| *version <= after)
    {
        return Ok(false);
    }
    Ok(location
        .open()
        .await?
        .is_some_and(|latest| table_id(&latest) == id))
}

fn transaction_read_version(path: &Path) -> Option<u64> {
    let (version, _) = path.filename()?.strip_suffix(".txn")?.split_once('-')?;
    version.parse().ok()
}
