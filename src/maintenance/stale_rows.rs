//! Finds the indexes that cannot take new rows as one more segment.
//!
//! A row that keeps its id or its address through an update stays in an index under its old value.
//! Readers skip the entry while the row is in a fragment that the index does not cover. Once a new
//! segment covers that fragment, Lance 14 finds the row under both values: `select_segments_to_merge`
//! leaves the old segments alone in append mode, and in the default mode if the fragment of the old
//! row is gone. Merging all segments drops the old entries.

use std::collections::BTreeSet;

use datafusion::common::Result;
use lance::Dataset;
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance_table::format::{Fragment, IndexMetadata, RowDatasetVersionMeta};

use super::index_change::indexes_of;
use crate::error::At;

/// Whether index `name` may hold old values of the rows that it has yet to take.
pub(super) async fn has_stale_rows(dataset: &Dataset, name: &str) -> Result<bool> {
    let segments = dataset.load_indices_by_name(name).await.at(dataset.uri())?;
    let unindexed = dataset.unindexed_fragments(name).await.at(dataset.uri())?;
    // A row that moves gets a new address, so it cannot mislead an index of addresses.
    let follows_rows = dataset.manifest.uses_stable_row_ids()
        && !segments.iter().all(|index| index.results_are_row_addrs());
    let covered = segments.iter().filter_map(|it| it.fragment_bitmap.as_ref());
    let last_covered = covered.filter_map(|ids| ids.max()).max().map(u64::from);
    // Rewriting a column also uncovers the fragments from which its statement only deleted rows.
    // Their values are as they were, which matters to an index that would give a row twice.
    let repeats_rows = segments.iter().any(|it| is_of(it, "InvertedIndexDetails"));
    let may_have_been_covered = |fragment: &Fragment| {
        may_have_rewritten_columns(fragment)
            || last_covered.is_some_and(|last| fragment.id < last)
            || repeats_rows && fragment.deletion_file.is_some()
    };
    Ok(follows_rows && unindexed.iter().any(may_have_updated_rows)
        || segments.iter().any(leaks_uncovered_rows) && unindexed.iter().any(may_have_been_covered))
}

/// The indexes that must be brought up to date before rows are compacted. Lance would remap their
/// old entries too, and the new fragments would no longer show that there are any.
pub(super) async fn stale_indexes(dataset: &Dataset) -> Result<Vec<String>> {
    let indexes = indexes_of(dataset).await?;
    let leaking = indexes.iter().filter(|index| leaks_uncovered_rows(index));
    let mut stale = vec![];
    for name in BTreeSet::from_iter(leaking.map(|index| index.name.clone())) {
        let unindexed = dataset.unindexed_fragments(&name).await.at(dataset.uri())?;
        if unindexed.iter().any(may_have_rewritten_columns) {
            stale.push(name);
        }
    }
    Ok(stale)
}

/// Lance limits a segment's results to its own fragments only in a vector search.
fn leaks_uncovered_rows(segment: &IndexMetadata) -> bool {
    segment.fragment_bitmap.is_some()
        && !lance_index::is_system_index(segment)
        && !is_of(segment, "VectorIndexDetails")
}

fn is_of(segment: &IndexMetadata, kind: &str) -> bool {
    (segment.index_details.as_ref()).is_some_and(|details| details.type_url.ends_with(kind))
}

/// An update rewrites columns only where it leaves a file of others.
fn may_have_rewritten_columns(fragment: &Fragment) -> bool {
    fragment.files.len() > 1
}

fn may_have_updated_rows(fragment: &Fragment) -> bool {
    use RowDatasetVersionMeta::Inline;
    let versions = (
        &fragment.created_at_version_meta,
        &fragment.last_updated_at_version_meta,
    );
    !matches!(versions, (Some(Inline(created)), Some(Inline(updated))) if created == updated)
}
