//! The tag by which a shallow clone keeps the files of its source.
//!
//! It is put before the clone exists and removed after the clone has gone, so a crash can only
//! leave one too many. Nothing else removes it: a clone that we cannot find may have been moved, or
//! may be on another machine.

use std::collections::HashMap;

use chrono::Utc;
use datafusion::common::{Result, exec_datafusion_err, plan_err};
use lance::Dataset;
use lance::dataset::refs::{TagContents, tag_path};
use lance_table::format::Manifest;
use uuid::Uuid;

use crate::error::{At, without_credentials};
use crate::table::dependents::{CLONE_LOCATION_KEY, clone_tag, read_tag};
use crate::table::stores::{Location, is_missing};
use crate::table::table_id;
use crate::transaction::{StagedFiles, Target, portable_uri};

/// The config key for the location of the table that has a shallow clone's tag.
pub(super) const SOURCE_KEY: &str = "datafusion-lance:clone-of";

/// A clone reads the files of its source with its own storage options.
pub(super) async fn check_reachable(source: &Dataset, destination: &Location) -> Result<()> {
    let uri = portable_uri(source.uri());
    let found = async { destination.resolve_other(&uri).await?.has_manifest().await };
    let reason = match found.await {
        Ok(true) => return Ok(()),
        Ok(false) => "there is no table".to_owned(),
        Err(error) => error.strip_backtrace(),
    };
    plan_err!(
        "a shallow clone at {} could not read {uri} with its own storage options ({reason}); use DEEP CLONE",
        without_credentials(&destination.uri)
    )
}

/// Tags `source` for the clone with this `id`, and notes that in the clone's `manifest`.
pub(super) async fn stage(
    source: &Dataset,
    target: &Target,
    staged: &StagedFiles,
    id: Uuid,
    manifest: &mut Manifest,
) -> Result<()> {
    let (main, now) = (Location::of_main(source).await?, Some(Utc::now()));
    let contents = TagContents {
        branch: source.manifest.branch.clone(),
        version: source.version_id(),
        created_at: now,
        updated_at: now,
        manifest_size: manifest_size(source, &main).await?,
        metadata: HashMap::from([(CLONE_LOCATION_KEY.to_owned(), target.uri().to_owned())]),
    };
    let json = serde_json::to_vec_pretty(&contents);
    let json = json.map_err(|error| exec_datafusion_err!("{error}"))?;
    let path = tag_path(&main.root, &clone_tag(id.as_u128()));
    staged.put(&main.store, path, &json).await?;
    (manifest.config).insert(SOURCE_KEY.to_owned(), portable_uri(&main.uri));
    Ok(())
}

/// Lance records it in tags and branches.
pub(in crate::maintenance) async fn manifest_size(
    dataset: &Dataset,
    main: &Location,
) -> Result<usize> {
    let manifest = dataset.manifest_location();
    let size = match manifest.size {
        Some(size) => size,
        None => main.store.size(&manifest.path).await.at(&main.uri)?,
    };
    Ok(size as usize)
}

/// Removes the tag of `dropped`, which was at `location`, if that was a shallow clone.
pub(in crate::maintenance) async fn release(dropped: &Dataset, location: &Location) -> Result<()> {
    let (Some(source), Some(id)) = (dropped.config().get(SOURCE_KEY), table_id(dropped)) else {
        return Ok(());
    };
    let (source, tag) = (location.resolve_other(source).await?, clone_tag(id));
    let contents = read_tag(&source, &tag).await?;
    let Some(made_at) = contents.and_then(|mut tag| tag.metadata.remove(CLONE_LOCATION_KEY)) else {
        return Ok(());
    };
    // What was dropped may have been a copy of the clone's folder.
    if made_at != portable_uri(&location.uri)
        && let Some(original) = location.resolve_other(&made_at).await?.open().await?
        && table_id(&original) == Some(id)
    {
        return Ok(());
    }
    match source.store.delete(&tag_path(&source.root, &tag)).await {
        Err(error) if is_missing(&error) => Ok(()),
        deleted => deleted.at(&source.uri),
    }
}
