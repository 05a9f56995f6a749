//! The rows that may differ between two versions, from their manifests and deletion files.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::error::Result;
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::fragment::FileFragment;
use lance_table::format::{DataFile, Fragment};
use roaring::{RoaringBitmap, RoaringTreemap};

use super::columns::ColumnPair;
use crate::error::At;
use crate::format::paths::data_file_path;
use crate::table::{StoredColumn, fragment_sizes};

const FRAGMENTS_AT_ONCE: usize = 16;

/// Row addresses, in the older and in the newer version.
#[derive(Debug, Clone, Default)]
pub(super) struct RowSets {
    pub(super) old: RoaringTreemap,
    pub(super) new: RoaringTreemap,
}

#[derive(Debug, Default)]
pub(super) struct FragmentDiff {
    /// Rows that the other version does not have at that address. It may have them elsewhere.
    pub(super) unmatched: RowSets,
    /// Rows that both have, in fragments of which some columns were written again.
    pub(super) rewritten: RoaringTreemap,
    /// The positions of those columns.
    pub(super) rewritten_columns: BTreeSet<usize>,
    /// How many fragments have any of these rows.
    pub(super) fragments: usize,
}

/// A fragment of one version, and the number of rows in its files.
#[derive(Clone)]
struct Stored {
    fragment: FileFragment,
    rows: u32,
}

impl FragmentDiff {
    /// Compares what is stored for `columns`, and with `by_row_id` the row ids too. Without `old`,
    /// every row is new.
    pub(super) async fn new(
        old: Option<&Arc<Dataset>>,
        new: &Arc<Dataset>,
        columns: &[ColumnPair],
        by_row_id: bool,
    ) -> Result<Self> {
        let mut earlier = HashMap::new();
        if let Some(old) = old {
            let fragments = stored(old).await?.into_iter();
            earlier.extend(fragments.map(|stored| (stored.fragment.id(), stored)));
        }
        let same_ids = (columns.iter()).all(|pair| {
            let old = pair.old.as_ref();
            old.is_some_and(|old| old.family == pair.new.family)
        });
        let mut diff = Self::default();
        // The fragment before and after, and whether some of its columns were written again.
        let mut differing: Vec<(Option<Stored>, Option<Stored>, bool)> = Vec::new();
        for after in stored(new).await? {
            let Some(before) = earlier.remove(&after.fragment.id()) else {
                differing.push((None, Some(after), false));
                continue;
            };
            let (was, is) = (before.fragment.metadata(), after.fragment.metadata());
            let rewritten = match same_ids && was.files == is.files && was.overlays == is.overlays {
                true => Vec::new(),
                false => rewritten_columns(&before.fragment, &after.fragment, columns),
            };
            // Early writers used the ids of fragments again after an overwrite.
            let is_unrelated = before.rows != after.rows
                || (by_row_id && was.row_id_meta != is.row_id_meta)
                || (!rewritten.is_empty() && rewritten.len() == columns.len());
            if is_unrelated {
                differing.extend([(Some(before), None, false), (None, Some(after), false)]);
            } else if !rewritten.is_empty() || was.deletion_file != is.deletion_file {
                differing.push((Some(before), Some(after), !rewritten.is_empty()));
                diff.rewritten_columns.extend(rewritten);
            }
        }
        differing.extend((earlier.into_values()).map(|before| (Some(before), None, false)));
        diff.fragments = differing.len();

        let live = stream::iter(differing).map(|(before, after, is_rewritten)| async move {
            let rows = (live_rows(before).await?, live_rows(after).await?);
            Result::<_>::Ok((rows, is_rewritten))
        });
        let mut live = live.buffer_unordered(FRAGMENTS_AT_ONCE).boxed();
        while let Some(((before, after), is_rewritten)) = live.try_next().await? {
            diff.unmatched.old |= &before - &after;
            diff.unmatched.new |= &after - &before;
            if is_rewritten {
                diff.rewritten |= before & after;
            }
        }
        Ok(diff)
    }
}

async fn stored(dataset: &Arc<Dataset>) -> Result<Vec<Stored>> {
    let sizes = fragment_sizes(dataset).await?;
    let fragments = dataset.fragments().iter().zip(sizes);
    let fragments = fragments.map(|(fragment, size)| Stored {
        fragment: FileFragment::new(Arc::clone(dataset), fragment.clone()),
        rows: size.rows,
    });
    Ok(fragments.collect())
}

async fn live_rows(stored: Option<Stored>) -> Result<RoaringTreemap> {
    let Some(Stored { fragment, rows }) = stored else {
        return Ok(RoaringTreemap::new());
    };
    let mut live = RoaringBitmap::new();
    live.insert_range(0..rows);
    let deleted = Box::pin(fragment.get_deletion_vector()).await;
    if let Some(deleted) = deleted.at(fragment.dataset().uri())? {
        live -= RoaringBitmap::from(&*deleted);
    }
    let live = (!live.is_empty()).then_some((fragment.id() as u32, live));
    Ok(RoaringTreemap::from_bitmaps(live))
}

/// The positions of the columns that the two states of a fragment store in different places.
fn rewritten_columns(was: &FileFragment, is: &FileFragment, columns: &[ColumnPair]) -> Vec<usize> {
    // A branch has the files of its source under other base ids.
    let same_file = |old: &DataFile, new: &DataFile| {
        let paths = || {
            (
                data_file_path(was.dataset(), old),
                data_file_path(is.dataset(), new),
            )
        };
        old.path == new.path
            && (old.base_id == new.base_id || matches!(paths(), (Ok(old), Ok(new)) if old == new))
    };
    let (was, is) = (was.metadata(), is.metadata());
    let holds = |file: &DataFile, ids: &[i32]| ids.iter().any(|id| file.fields.contains(id));
    let differs = |pair: &ColumnPair| {
        let old = pair.old.as_ref().map_or(&[][..], |old| &old.family);
        let new = &pair.new.family;
        let old_overlays = (was.overlays.iter()).filter(|overlay| holds(&overlay.data_file, old));
        let new_overlays = (is.overlays.iter()).filter(|overlay| holds(&overlay.data_file, new));
        let (old, new) = (places(was, old), places(is, new));
        old.len() != new.len()
            || !(old.iter().zip(&new)).all(|(old, new)| old.1 == new.1 && same_file(old.0, new.0))
            || !old_overlays.eq(new_overlays)
    };
    (0..columns.len())
        .filter(|at| differs(&columns[*at]))
        .collect()
}

/// The file and the column in it, for each of these fields that the fragment stores.
fn places<'a>(fragment: &'a Fragment, ids: &[i32]) -> Vec<(&'a DataFile, Option<u32>)> {
    let mut places = Vec::new();
    for file in &fragment.files {
        for id in ids.iter().filter(|id| file.fields.contains(id)) {
            places.push((file, StoredColumn::slot_of(*id, file)));
        }
    }
    places
}
