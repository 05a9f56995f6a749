//! Finds the indexes that cannot take new rows as one more segment.
//!
//! With stable row ids an updated row keeps its id, and an index keeps that id under the old value.
//! Readers skip the entry while the row is in a fragment that the index does not cover. Once a new
//! segment covers that fragment, Lance 14 finds the row under both values: `select_segments_to_merge`
//! leaves the old segments alone in append mode, and in the default mode if the fragment of the old
//! row is gone. Merging all segments drops the old entries.

use datafusion::common::Result;
use lance::Dataset;
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance_table::format::{Fragment, RowDatasetVersionMeta};

use crate::error::At;

/// Whether index `name` may hold old values of the rows that it has yet to take.
pub(super) async fn has_stale_rows(dataset: &Dataset, name: &str) -> Result<bool> {
    if !dataset.manifest.uses_stable_row_ids() {
        return Ok(false);
    }
    let segments = dataset.load_indices_by_name(name).await.at(dataset.uri())?;
    // An updated row gets a new address, so an index of addresses is safe.
    if segments.iter().all(|index| index.results_are_row_addrs()) {
        return Ok(false);
    }
    let unindexed = dataset.unindexed_fragments(name).await.at(dataset.uri())?;
    Ok(unindexed.iter().any(may_have_updated_rows))
}

fn may_have_updated_rows(fragment: &Fragment) -> bool {
    use RowDatasetVersionMeta::Inline;
    let versions = (
        &fragment.created_at_version_meta,
        &fragment.last_updated_at_version_meta,
    );
    !matches!(versions, (Some(Inline(created)), Some(Inline(updated))) if created == updated)
}
