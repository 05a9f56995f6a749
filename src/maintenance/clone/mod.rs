//! Makes a new table, or the start of a branch, from one version of another table.
//!
//! A shallow clone names the files of its source, which a tag there keeps from cleanup. A deep clone
//! copies them, and writes nothing to its source.

mod deep;
pub(super) mod indexes;
pub(super) mod pin;

use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use lance::Dataset;
use lance::dataset::WriteParams;
use lance::dataset::transaction::Operation;
use lance_table::feature_flags::{
    FLAG_BASE_PATHS, FLAG_DISABLE_TRANSACTION_FILE, FLAG_TABLE_CONFIG,
};
use lance_table::format::{BasePath, IndexMetadata, Manifest};
use lance_table::io::manifest::read_manifest_indexes;
use lance_table::system_index::frag_reuse::metadata::is_tagged;
use uuid::Uuid;

use super::versions::check_still_stored;
use crate::error::{At, without_credentials};
use crate::options::{LanceOptions, Settings};
use crate::table::mem_wal::{self, Unsupported};
use crate::table::stores::Location;
use crate::table::{BRANCH_KEY, TABLE_ID_KEY};
use crate::transaction::spec::new_id;
use crate::transaction::{
    Activity, BASES_OWNER_KEY, ClonedVersion, Lease, Mode, StagedFiles, Target, WriteSpec,
    WriteTransaction, check_files, files_not_in, latest_of_same_table, portable_uri,
};

#[derive(Clone, Copy)]
pub(super) enum Kind<'a> {
    Branch(&'a str),
    Shallow,
    Deep,
}

pub(crate) async fn shallow(
    source: &Arc<Dataset>,
    destination: Location,
    session: &LanceOptions,
) -> Result<()> {
    pin::check_reachable(source, &destination).await?;
    let location = Location::of(source).await?;
    let cloned = commit(source, destination, Kind::Shallow, session);
    leased(&location, cloned).await
}

pub(crate) async fn deep(
    source: &Arc<Dataset>,
    destination: Location,
    session: &LanceOptions,
) -> Result<()> {
    Box::pin(commit(source, destination, Kind::Deep, session)).await
}

/// Runs `work` while nobody drops or vacuums what is at `location`.
pub(super) async fn leased<T>(
    location: &Location,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let work = Box::pin(work);
    let excluded = [Activity::Drop, Activity::Vacuum];
    let lease = Lease::acquire(location, Activity::Clone, &excluded).await?;
    let done = work.await;
    lease.release().await;
    done
}

/// Publishes `source` as the first version at `destination`.
pub(super) async fn commit(
    source: &Arc<Dataset>,
    destination: Location,
    kind: Kind<'_>,
    session: &LanceOptions,
) -> Result<()> {
    let origin = Target::for_change(Arc::clone(source), session, false).await?;
    let spec = WriteSpec {
        id: new_id(),
        uri: portable_uri(&destination.uri),
        mode: Mode::Create,
        read_version: None,
        ..origin.spec.clone()
    };
    let target = Target::new(spec, destination, None, WriteParams::default())?;
    let transaction = WriteTransaction::resume(&target);
    let staged = transaction.staged_files();
    let cloned = match Box::pin(stage(source, &origin, &target, staged, kind)).await {
        // Reading fails in many ways when the version gets removed.
        Err(error) => Err(check_still_stored(source).await.err().unwrap_or(error)),
        cloned => cloned,
    };
    Box::pin(transaction.commit(cloned)).await.map(|_| ())
}

async fn stage(
    source: &Arc<Dataset>,
    origin: &Target,
    target: &Arc<Target>,
    staged: &StagedFiles,
    kind: Kind<'_>,
) -> Result<ClonedVersion> {
    mem_wal::refuse(source, Unsupported::Clone).await?;
    let latest = latest_of_same_table(source).await?;
    let (mut manifest, mut indexes) = (new_manifest(source), indexes_of(source, origin).await?);
    let id = Uuid::new_v4();
    (manifest.config).insert(TABLE_ID_KEY.to_owned(), id.to_string());
    match kind {
        Kind::Branch(name) => {
            manifest.branch = Some(name.to_owned());
            (manifest.config).insert(BRANCH_KEY.to_owned(), name.to_owned());
        }
        Kind::Shallow => pin::stage(source, target, staged, id, &mut manifest).await?,
        Kind::Deep => deep::copy(source, target, staged, &mut manifest, &indexes).await?,
    }
    let is_shallow = !matches!(kind, Kind::Deep);
    if is_shallow {
        // A cleanup that was interrupted leaves versions whose files are gone.
        check_files(origin, &files_not_in(&latest, source.fragments())).await?;
        let id = BasePath::unused_id(manifest.base_paths.keys().copied()).at(origin.uri())?;
        let (uri, branch) = (origin.uri().to_owned(), source.manifest.branch.clone());
        (manifest.base_paths).insert(id, BasePath::new(id, uri, branch, true));
        rebase(&mut manifest, &mut indexes, |base| base.or(Some(id)));
    } else {
        rebase(&mut manifest, &mut indexes, |_| None);
    }
    check_still_stored(source).await?;
    set_flags(&mut manifest);
    let operation = Operation::Clone {
        is_shallow,
        ref_name: source.manifest.branch.clone(),
        ref_version: source.version_id(),
        ref_path: origin.uri().to_owned(),
        branch_name: manifest.branch.clone(),
    };
    ClonedVersion::stage(target, staged, operation, manifest, indexes).await
}

/// The manifest of `source`, without what belongs to that table alone.
fn new_manifest(source: &Dataset) -> Manifest {
    let mut manifest = source.manifest().clone();
    (manifest.branch, manifest.tag) = (None, None);
    (manifest.index_section, manifest.transaction_section) = (None, None);
    for key in [BRANCH_KEY, BASES_OWNER_KEY, pin::SOURCE_KEY] {
        manifest.config.remove(key);
    }
    // Only the source deletes files in its bases, so new ones there would never go.
    Settings::remove_target_bases(&mut manifest.config);
    manifest
}

/// Every index, even those that this release of Lance cannot use.
async fn indexes_of(source: &Dataset, origin: &Target) -> Result<Vec<IndexMetadata>> {
    let (store, location) = (&origin.location.store, source.manifest_location());
    let indexes = read_manifest_indexes(store, location, source.manifest()).await;
    let indexes = indexes.at(source.uri())?;
    if indexes.iter().any(is_tagged) {
        return plan_err!(
            "cannot branch or clone {}: its indexes await a remap whose record cannot be copied",
            without_credentials(source.uri())
        );
    }
    Ok(indexes)
}

/// Replaces the base of each file.
fn rebase(
    manifest: &mut Manifest,
    indexes: &mut [IndexMetadata],
    new_base: impl Fn(Option<u32>) -> Option<u32>,
) {
    for fragment in Arc::make_mut(&mut manifest.fragments) {
        for file in fragment.referenced_lance_files_mut() {
            file.base_id = new_base(file.base_id);
        }
        if let Some(file) = &mut fragment.deletion_file {
            file.base_id = new_base(file.base_id);
        }
    }
    for index in indexes {
        index.base_id = new_base(index.base_id);
    }
}

/// The source's flags still hold, except for these.
fn set_flags(manifest: &mut Manifest) {
    let bases = match manifest.base_paths.is_empty() {
        true => 0,
        false => FLAG_BASE_PATHS,
    };
    let kept = !(FLAG_BASE_PATHS | FLAG_DISABLE_TRANSACTION_FILE);
    manifest.reader_feature_flags = (manifest.reader_feature_flags & kept) | bases;
    manifest.writer_feature_flags =
        (manifest.writer_feature_flags & kept) | bases | FLAG_TABLE_CONFIG;
}
