//! Copies the files of a version, with their statistics and checksums.
//!
//! Lance 14's `deep_clone` finds no files in the bases of a table on an object store, and neither
//! syncs its copies nor removes them after a failure.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance_object_store::ObjectMeta;
use lance_object_store::path::Path;
use lance_table::format::{BasePath, IndexMetadata, Manifest};
use lance_table::io::deletion::deletion_file_path;
use uuid::Uuid;

use crate::error::{At, without_credentials};
use crate::format::blob_files::blob_files;
use crate::format::paths::{base_folder, base_root, data_file_path, join_relative};
use crate::stats::{self, FileStats};
use crate::transaction::{StagedFile, StagedFiles, Target};

/// Each holds a few buffers of an upload.
const CONCURRENT_COPIES: usize = 4;

/// The files to copy, by the path of the copy.
type Copies = BTreeMap<Path, SourceFile>;

pub(super) struct SourceFile {
    base: Option<u32>,
    path: Path,
    stats: Option<FileStats>,
}

/// Stages the copies, and leaves in `manifest` only the bases that the clone still needs.
pub(super) async fn copy(
    source: &Arc<Dataset>,
    target: &Target,
    staged: &StagedFiles,
    manifest: &mut Manifest,
    indexes: &[IndexMetadata],
) -> Result<()> {
    let (root, mut statistics) = (&target.location.root, stats::for_copies(source).await?);
    let (mut files, mut blob_bases) = (Copies::new(), HashSet::new());
    let mut add = |to: Path, base: Option<u32>, path: Path, stats: Option<FileStats>| {
        files.entry(to).or_insert(SourceFile { base, path, stats });
    };
    for fragment in source.fragments().iter() {
        for file in Vec::from_iter(fragment.referenced_lance_files()) {
            let to = root.clone().join("data").join(file.path.as_str());
            let stats = statistics.remove(&file.path);
            add(to, file.base_id, data_file_path(source, file)?, stats);
            for (blob, _) in blob_files(source, fragment, file).await? {
                let to = join_relative(root, &blob.path)?;
                add(to, blob.base, blob.full_path(source)?, None);
                blob_bases.extend(blob.base);
            }
        }
        if let Some(file) = &fragment.deletion_file {
            let from = deletion_file_path(&base_root(source, file.base_id)?, fragment.id, file);
            let to = deletion_file_path(root, fragment.id, file);
            add(to, file.base_id, from, None);
        }
    }
    for index in indexes {
        files.extend(index_files(source, index, &index_folder(target, index.uuid)).await?);
    }
    keep_blob_bases(source, target, manifest, &blob_bases)?;
    copy_files(source, target, staged, files).await
}

pub(super) fn index_folder(target: &Target, id: Uuid) -> Path {
    let indexes = target.location.root.clone().join("_indices");
    indexes.join(id.to_string().as_str())
}

/// The files of `index`, to be copied into `folder`.
pub(super) async fn index_files(
    source: &Dataset,
    index: &IndexMetadata,
    folder: &Path,
) -> Result<Copies> {
    let (base, id) = (index.base_id, index.uuid.to_string());
    let from = base_folder(source, base, "_indices")?.join(id.as_str());
    let store = source.object_store(base).await.at(source.uri())?;
    let listed = store.list(Some(from.clone())).try_collect().await;
    let listed: Vec<ObjectMeta> = listed.at(source.uri())?;
    let mut files = Copies::new();
    for ObjectMeta { location: path, .. } in listed {
        let inner = path.prefix_match(&from).into_iter().flatten();
        let to: Path = folder.parts().chain(inner).collect();
        let stats = None;
        files.insert(to, SourceFile { base, path, stats });
    }
    Ok(files)
}

pub(super) async fn copy_files(
    source: &Dataset,
    target: &Target,
    staged: &StagedFiles,
    files: Copies,
) -> Result<()> {
    let mut copies = Vec::new();
    for (to, file) in files {
        copies.push(copy_file(source, target, staged, file, to));
    }
    let copies = stream::iter(copies).buffer_unordered(CONCURRENT_COPIES);
    copies.try_collect().await
}

/// The descriptor of a blob may name a base, and descriptors are copied as they are. So a base
/// whose blob files were copied now means the clone's folder, and one of external blobs stays.
fn keep_blob_bases(
    source: &Dataset,
    target: &Target,
    manifest: &mut Manifest,
    copied: &HashSet<u32>,
) -> Result<()> {
    let has_blobs = (source.schema().fields_pre_order()).any(|field| field.is_blob_v2());
    for (id, base) in std::mem::take(&mut manifest.base_paths) {
        let kept = match (base.is_dataset_root, copied.contains(&id)) {
            (true, true) => BasePath::new(id, target.uri().to_owned(), None, true),
            (false, true) => {
                return plan_err!(
                    "DEEP CLONE cannot copy the blobs in the base {}; use CREATE TABLE .. AS",
                    without_credentials(&base.path)
                );
            }
            (false, false) if has_blobs => base,
            _ => continue,
        };
        manifest.base_paths.insert(id, kept);
    }
    Ok(())
}

async fn copy_file(
    source: &Dataset,
    target: &Target,
    staged: &StagedFiles,
    file: SourceFile,
    to: Path,
) -> Result<()> {
    let from = source.object_store(file.base).await.at(source.uri())?;
    let store = &target.location.store;
    let copy = StagedFile {
        store: Arc::clone(store),
        path: to.clone(),
        stats: file.stats,
    };
    let written = Box::pin(from.copy_bulk(&file.path, store, &to));
    staged.write(copy, written).await
}
