//! Row counts of fragments that can be relied on.

use std::sync::Arc;

use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::fragment::FileFragment;
use lance_table::format::Fragment;

use crate::error::At;

const FRAGMENTS_COUNTED_AT_ONCE: usize = 16;

#[derive(Debug, Clone, Copy)]
pub(crate) struct FragmentSize {
    /// Rows in the data files, deleted ones included.
    pub(crate) rows: u32,
    pub(crate) deleted: u32,
}

/// The size of each fragment, in the manifest's order.
pub(crate) async fn fragment_sizes(dataset: &Arc<Dataset>) -> Result<Vec<FragmentSize>> {
    // Writers too early to record their own version also recorded wrong counts.
    let trusted = dataset.manifest.writer_version.is_some();
    let fragments = dataset.fragments();
    if let Some(sizes) = fragments.iter().map(recorded).collect::<Option<Vec<_>>>()
        && trusted
    {
        return Ok(sizes);
    }
    stream::iter(dataset.get_fragments())
        .map(move |fragment| async move {
            match recorded(fragment.metadata()) {
                Some(size) if trusted => Ok(size),
                _ => counted(&fragment).await,
            }
        })
        .buffered(FRAGMENTS_COUNTED_AT_ONCE)
        .try_collect()
        .await
}

fn recorded(fragment: &Fragment) -> Option<FragmentSize> {
    let deleted = match &fragment.deletion_file {
        Some(file) => file.num_deleted_rows?,
        None => 0,
    };
    checked(fragment.physical_rows?, deleted)
}

async fn counted(fragment: &FileFragment) -> Result<FragmentSize> {
    let uri = fragment.dataset().uri();
    let rows = fragment.physical_rows().await.at(uri)?;
    let deletions = fragment.get_deletion_vector().await.at(uri)?;
    let deleted = deletions.map_or(0, |deleted| deleted.len());
    checked(rows, deleted).ok_or_else(|| {
        let id = fragment.id();
        exec_datafusion_err!("fragment {id} claims {rows} rows, {deleted} of them deleted")
    })
}

fn checked(rows: usize, deleted: usize) -> Option<FragmentSize> {
    let (rows, deleted) = (rows.try_into().ok()?, deleted.try_into().ok()?);
    (deleted <= rows).then_some(FragmentSize { rows, deleted })
}
