//! `CHECK TABLE`: verifies the files of one version, and writes nothing.
//!
//! Every file must exist and have the size that the manifest gives. A file with a checksum is read
//! whole. A data file without one must end in Lance's footer, and a deletion file must decode to as
//! many rows as the manifest says.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray, UInt64Array};
use datafusion::common::exec_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance_io::object_store::ObjectStore;
use lance_object_store::path::Path;
use lance_table::format::{DeletionFile, Fragment, IndexMetadata};
use lance_table::io::deletion::{deletion_file_path, read_deletion_file};
use lance_table::io::manifest::read_manifest_indexes;

use crate::error::{At, without_credentials, without_source_positions};
use crate::format::blob_files::{BlobFile, blob_files};
use crate::format::checksum::{BlockChecksums, Verifier};
use crate::format::paths::{base_folder, base_root, data_file_path, display_path, join_relative};
use crate::stats::ChecksumCache;

const CONCURRENT_FILES: usize = 16;
const MAX_FILES_NAMED: usize = 1000;
const MAGIC: &[u8] = b"LANC";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum FileKind {
    Data,
    Blob,
    Deletion,
    Index,
}

const FILE_KINDS: [(FileKind, &str); 4] = [
    (FileKind::Data, "data"),
    (FileKind::Blob, "blob"),
    (FileKind::Deletion, "deletion"),
    (FileKind::Index, "index"),
];

/// Returns a row of counts for each kind of file, or an error that names the damaged files.
pub(crate) async fn check_table(dataset: &Arc<Dataset>) -> Result<RecordBatch> {
    let store = dataset.object_store(None).await.at(dataset.uri())?;
    // Not `load_indices`, which leaves out the kinds that this build cannot search.
    let indexes = read_manifest_indexes(&store, dataset.manifest_location(), dataset.manifest());
    let indexes = indexes.await.at(dataset.uri())?;
    check_files(dataset, dataset.fragments(), &indexes).await
}

/// [`check_table`] for some of the fragments and indexes of `dataset`.
pub(crate) async fn check_files(
    dataset: &Arc<Dataset>,
    fragments: &[Fragment],
    indexes: &[IndexMetadata],
) -> Result<RecordBatch> {
    let checker = Checker {
        dataset: Arc::clone(dataset),
        verifier: ChecksumCache::default().verifier(dataset).await?,
    };
    let mut tasks = Vec::new();
    for fragment in fragments {
        tasks.push(checker.clone().fragment(fragment.clone()).boxed());
    }
    let (mut findings, mut blobs) = (Vec::new(), BTreeMap::<BlobFile, u64>::new());
    for (found, referenced) in run_all(tasks).await? {
        findings.extend(found);
        // Fragments can share a blob file.
        for (blob, end) in referenced {
            let known = blobs.entry(blob).or_default();
            *known = end.max(*known);
        }
    }
    let mut files = Vec::new();
    for (blob, end) in blobs {
        files.push(ExpectedFile {
            kind: FileKind::Blob,
            base: blob.base,
            path: blob.full_path(dataset)?,
            size: Size::AtLeast(end),
        });
    }
    for index in indexes {
        files.extend(index_files(dataset, index).await?);
    }
    let mut tasks = Vec::new();
    for file in files {
        tasks.push(checker.clone().file(file).boxed());
    }
    findings.extend(run_all(tasks).await?);
    report(dataset, findings)
}

async fn run_all<T: Send + 'static>(tasks: Vec<BoxFuture<'static, Result<T>>>) -> Result<Vec<T>> {
    let (mut waiting, mut running) = (tasks.into_iter(), stream::FuturesUnordered::new());
    let mut results = Vec::new();
    loop {
        while running.len() < CONCURRENT_FILES
            && let Some(task) = waiting.next()
        {
            running.push(SpawnedTask::spawn(task));
        }
        match running.next().await {
            Some(Ok(result)) => results.push(result?),
            Some(Err(error)) => return Err(DataFusionError::ExecutionJoin(error.into())),
            None => return Ok(results),
        }
    }
}

struct ExpectedFile {
    kind: FileKind,
    base: Option<u32>,
    path: Path,
    size: Size,
}

#[derive(Clone, Copy)]
enum Size {
    Exactly(u64),
    AtLeast(u64),
}

struct Finding {
    kind: FileKind,
    name: String,
    has_checksum: bool,
    problem: Option<Problem>,
}

enum Problem {
    Damaged(String),
    Unreadable(lance::Error),
}

impl From<lance::Error> for Problem {
    fn from(error: lance::Error) -> Self {
        Self::Unreadable(error)
    }
}

#[derive(Clone)]
struct Checker {
    dataset: Arc<Dataset>,
    verifier: Arc<Verifier>,
}

impl Checker {
    /// Also returns the fragment's blob files, if its other files are sound.
    async fn fragment(self, fragment: Fragment) -> Result<(Vec<Finding>, Vec<(BlobFile, u64)>)> {
        let mut findings = Vec::new();
        let files: Vec<_> = fragment.referenced_lance_files().collect();
        for file in files {
            let size = file.file_size_bytes.get();
            let expected = ExpectedFile {
                kind: FileKind::Data,
                base: file.base_id,
                path: data_file_path(&self.dataset, file)?,
                size: size.map_or(Size::AtLeast(0), |size| Size::Exactly(size.get())),
            };
            findings.push(self.clone().file(expected).await?);
        }
        if let Some(file) = &fragment.deletion_file {
            findings.push(self.deletion_file(&fragment, file).await?);
        }
        let mut blobs = Vec::new();
        if findings.iter().all(|finding| finding.problem.is_none()) {
            for file in &fragment.files {
                blobs.extend(blob_files(&self.dataset, &fragment, file).await?);
            }
        }
        Ok((findings, blobs))
    }

    async fn file(self, file: ExpectedFile) -> Result<Finding> {
        let store = self.store(file.base).await?;
        let checksums = self.verifier.checksums_of(&file.path).map(Arc::as_ref);
        Ok(Finding {
            kind: file.kind,
            name: display_path(&store, &file.path),
            has_checksum: checksums.is_some(),
            problem: check_contents(&store, &file, checksums).await.err(),
        })
    }

    async fn deletion_file(&self, fragment: &Fragment, file: &DeletionFile) -> Result<Finding> {
        let store = self.store(file.base_id).await?;
        let root = base_root(&self.dataset, file.base_id)?;
        // Arrow 58's IPC reader panics on some damaged files.
        let read = AssertUnwindSafe(read_deletion_file(fragment.id, file, &root, &store).boxed());
        // Writers too early to record their own version also recorded wrong counts.
        let has_counts = self.dataset.manifest.writer_version.is_some();
        let problem = match read.catch_unwind().await {
            Err(_) => Some(Problem::Damaged("it does not decode".to_owned())),
            Ok(Err(error)) => Some(Problem::Unreadable(error)),
            Ok(Ok(deleted)) => {
                let rows = fragment.physical_rows.unwrap_or(usize::MAX);
                let fits = file
                    .num_deleted_rows
                    .is_none_or(|count| count == deleted.len())
                    && deleted.iter().all(|row| (row as usize) < rows);
                let what = "its rows do not agree with the manifest";
                (has_counts && !fits).then(|| Problem::Damaged(what.to_owned()))
            }
        };
        Ok(Finding {
            kind: FileKind::Deletion,
            name: display_path(&store, &deletion_file_path(&root, fragment.id, file)),
            has_checksum: false,
            problem,
        })
    }

    async fn store(&self, base: Option<u32>) -> Result<Arc<ObjectStore>> {
        self.dataset.object_store(base).await.at(self.dataset.uri())
    }
}

async fn check_contents(
    store: &ObjectStore,
    file: &ExpectedFile,
    checksums: Option<&BlockChecksums>,
) -> Result<(), Problem> {
    let size = match checksums {
        Some(recorded) => {
            let found = BlockChecksums::compute(store, &file.path, checksums).await?;
            recorded.compare(&found).map_err(Problem::Damaged)?;
            found.size
        }
        None => store.size(&file.path).await?,
    };
    let wrong_size = match file.size {
        Size::Exactly(expected) => (size != expected).then(|| expected.to_string()),
        Size::AtLeast(least) => (size < least).then(|| format!("at least {least}")),
    };
    if let Some(expected) = wrong_size {
        let what = format!("it has {size} bytes instead of {expected}");
        return Err(Problem::Damaged(what));
    }
    if file.kind == FileKind::Data && checksums.is_none() {
        let tail = (size as usize).saturating_sub(MAGIC.len())..size as usize;
        if tail.is_empty() || store.read_one_range(&file.path, tail).await? != MAGIC {
            let what = "it does not end in a Lance footer";
            return Err(Problem::Damaged(what.to_owned()));
        }
    }
    Ok(())
}

async fn index_files(dataset: &Dataset, index: &IndexMetadata) -> Result<Vec<ExpectedFile>> {
    let folder = base_folder(dataset, index.base_id, "_indices")?.join(index.uuid.to_string());
    let expected = |path: Path, size: Size| ExpectedFile {
        kind: FileKind::Index,
        base: index.base_id,
        path,
        size,
    };
    let mut files = Vec::new();
    if let Some(listed) = &index.files {
        for file in listed {
            let path = join_relative(&folder, &file.path)?;
            files.push(expected(path, Size::Exactly(file.size_bytes)));
        }
        return Ok(files);
    }
    // Older manifests name only the folder.
    let store = dataset.object_store(index.base_id).await;
    let mut listed = store.at(dataset.uri())?.list(Some(folder.clone()));
    while let Some(file) = listed.try_next().await.at(&folder)? {
        files.push(expected(file.location, Size::AtLeast(1)));
    }
    let covers_rows = (index.fragment_bitmap.as_ref()).is_none_or(|ids| !ids.is_empty());
    if files.is_empty() && covers_rows && !lance_index::is_system_index(index) {
        // The folder is then reported as missing.
        files.push(expected(folder, Size::AtLeast(1)));
    }
    Ok(files)
}

fn report(dataset: &Dataset, findings: Vec<Finding>) -> Result<RecordBatch> {
    let count = |counts: &dyn Fn(&Finding) -> bool| -> ArrayRef {
        let by_kind = FILE_KINDS.map(|(kind, _)| {
            let files = findings.iter().filter(|file| file.kind == kind);
            files.filter(|file| counts(file)).count() as u64
        });
        Arc::new(UInt64Array::from_iter_values(by_kind))
    };
    let kinds = StringArray::from_iter_values(FILE_KINDS.map(|(_, name)| name));
    let counts = RecordBatch::try_from_iter([
        ("file_kind", Arc::new(kinds) as ArrayRef),
        ("files_checked", count(&|_| true)),
        ("files_without_checksum", count(&|file| !file.has_checksum)),
    ])?;
    let total = findings.len();
    let mut problems: Vec<_> = findings.into_iter().filter_map(Finding::describe).collect();
    if problems.is_empty() {
        return Ok(counts);
    }
    let failed = problems.len();
    problems.sort_unstable();
    if failed > MAX_FILES_NAMED {
        problems.truncate(MAX_FILES_NAMED);
        problems.push(format!("and {} more", failed - MAX_FILES_NAMED));
    }
    exec_err!(
        "{failed} of {total} files of {}, version {}, failed the check:\n{}",
        without_credentials(dataset.uri()),
        dataset.version_id(),
        problems.join("\n")
    )
}

impl Finding {
    fn describe(self) -> Option<String> {
        let name = self.name;
        Some(match self.problem? {
            Problem::Damaged(what) => format!("{name} is damaged: {what}"),
            Problem::Unreadable(lance::Error::NotFound { .. }) => format!("{name} is missing"),
            Problem::Unreadable(error) => {
                let error = without_source_positions(&error.to_string());
                format!("{name} cannot be read: {error}")
            }
        })
    }
}
