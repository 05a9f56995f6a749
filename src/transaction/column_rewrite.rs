//! The operation that gives some columns of stored rows new values, and leaves the rows in place.
//!
//! Each fragment gains one file with those columns for all of its physical rows. Its older files
//! stay, and mark the columns as superseded.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{Result, internal_err};
use lance::Dataset;
use lance::dataset::rowids::load_spilled_row_lineage;
use lance::dataset::transaction::{Operation, UpdateMode, UpdatedFragmentOffsets};
use lance_file::version::ConcreteFileVersion;
use lance_table::format::overlay::TOMBSTONE_FIELD_ID;
use lance_table::format::{DataFile, Fragment};
use lance_table::rowids::version::refresh_row_latest_update_meta_for_partial_frag_rewrite_cols as stamp_rows;
use roaring::{RoaringBitmap, RoaringTreemap};

use super::conflict::fragments_by_id;
use super::target::Target;
use crate::error::{At, Error};
use crate::table::{LAYOUT_KEY, has_narrow_dictionary, holds_blobs};

/// What Lance reads as the version of a row whose fragment records none.
const UNRECORDED_VERSION: u64 = 1;

/// Whether rows of `dataset` can get new values for the `assigned` columns without moving, and
/// there is another column that this spares.
pub(crate) fn can_rewrite_columns(dataset: &Dataset, assigned: &[String]) -> bool {
    let fields = dataset.schema().fields.iter();
    let (changed, kept): (Vec<_>, Vec<_>) = fields.partition(|f| assigned.contains(&f.name));
    // Legacy files of one fragment must have the same row groups.
    dataset.manifest.data_storage_format.lance_file_format() != ConcreteFileVersion::V1
        && !changed.is_empty()
        && !kept.is_empty()
        && changed.iter().all(|field| {
            // The row may belong in another partition, or elsewhere in the order.
            !field.metadata.contains_key(LAYOUT_KEY)
                && !field.is_blob()
                && !holds_blobs(field)
                // One file may not be able to count all the values.
                && !has_narrow_dictionary(&field.data_type())
        })
}

impl Target {
    /// The same write, for files that have only the columns `names` and are never split.
    pub(crate) fn for_columns(&self, names: &[String]) -> Result<Arc<Self>> {
        let mut spec = self.spec.clone();
        spec.schema.fields.retain(|f| names.contains(&f.name));
        spec.settings.max_rows_per_file = u32::MAX as usize;
        spec.settings.max_bytes_per_file = usize::MAX;
        // Lance's writer refuses files that lack a NOT NULL column of the table that it is shown.
        let narrowed = self.dataset.as_deref().cloned().map(|mut dataset| {
            Arc::make_mut(&mut dataset.manifest).schema = spec.schema.clone();
            Arc::new(dataset)
        });
        Self::new(spec, self.location.clone(), narrowed, self.params.clone())
    }
}

/// A staged file for the fragment with the id `fragment`, in which `rows` have new values.
pub(crate) struct ColumnFile {
    pub(crate) fragment: u64,
    pub(crate) file: DataFile,
    pub(crate) rows: RoaringBitmap,
}

#[derive(Default)]
pub(crate) struct ColumnRewrite {
    /// The ids of the columns, and of every field inside them.
    pub(crate) fields: Vec<i32>,
    pub(crate) files: Vec<ColumnFile>,
}

impl ColumnRewrite {
    /// The rows that it updates.
    pub(crate) fn addresses(&self) -> RoaringTreemap {
        let files = self.files.iter();
        RoaringTreemap::from_bitmaps(files.map(|it| (it.fragment as u32, it.rows.clone())))
    }

    /// Adds the files to `rest`, which deletes and adds the statement's other rows. The caller has
    /// checked that the fragments have the values in `latest` that it read.
    pub(crate) async fn join(
        &self,
        rest: Option<Operation>,
        latest: &Dataset,
    ) -> Result<Option<Operation>> {
        if self.files.is_empty() {
            return Ok(rest);
        }
        let (mut updated, removed, added, stale_fields) = match rest {
            None => (vec![], vec![], vec![], vec![]),
            Some(Operation::Append { fragments }) => (vec![], vec![], fragments, vec![]),
            Some(Operation::Delete {
                updated_fragments,
                deleted_fragment_ids,
                ..
            }) => (updated_fragments, deleted_fragment_ids, vec![], vec![]),
            Some(Operation::Update {
                updated_fragments,
                removed_fragment_ids,
                new_fragments,
                fields_for_preserving_frag_bitmap: stale,
                ..
            }) => (
                updated_fragments,
                removed_fragment_ids,
                new_fragments,
                stale,
            ),
            Some(other) => return internal_err!("{other} cannot be joined to new column files"),
        };
        // Other Lance writers take `RewriteColumns` as proof that no row has left its fragment.
        let mode = match updated.is_empty() && removed.is_empty() {
            true => UpdateMode::RewriteColumns,
            false => UpdateMode::RewriteRows,
        };
        let (stored, mut offsets) = (fragments_by_id(latest), HashMap::new());
        for column_file in &self.files {
            let id = column_file.fragment;
            let with_deletions = updated.iter().position(|fragment| fragment.id == id);
            let mut fragment = match (with_deletions, stored.get(&id)) {
                (Some(at), _) => updated.swap_remove(at),
                (None, Some(&fragment)) => fragment.clone(),
                (None, None) => {
                    let reason = format!("fragment {id} was removed");
                    return Err(Error::conflict(latest.uri(), reason));
                }
            };
            if latest.manifest.uses_stable_row_ids() {
                set_row_versions(&mut fragment, &column_file.rows, latest).await?;
            }
            self.add_file(&mut fragment, &column_file.file);
            updated.push(fragment);
            offsets.insert(id, column_file.rows.clone());
        }
        Ok(Some(Operation::Update {
            removed_fragment_ids: removed,
            updated_fragments: updated,
            new_fragments: added,
            // In either mode, Lance takes the updated fragments out of the indexes on these.
            fields_modified: self.fields.iter().map(|id| id.unsigned_abs()).collect(),
            compacted_sstables: vec![],
            fields_for_preserving_frag_bitmap: stale_fields,
            update_mode: Some(mode),
            inserted_rows_filter: None,
            // `DESCRIBE HISTORY` counts these.
            updated_fragment_offsets: Some(UpdatedFragmentOffsets(offsets)),
        }))
    }

    /// Lance's commit then drops the files of which no column is left.
    fn add_file(&self, fragment: &mut Fragment, file: &DataFile) {
        let superseded = |id: &i32| match self.fields.contains(id) {
            true => TOMBSTONE_FIELD_ID,
            false => *id,
        };
        for old in &mut fragment.files {
            old.fields = old.fields.iter().map(superseded).collect();
        }
        fragment.files.push(file.clone());
    }
}

/// Lance 14 does this only in the mode `RewriteColumns`. The fence fixes the next version's number.
async fn set_row_versions(
    fragment: &mut Fragment,
    rows: &RoaringBitmap,
    latest: &Dataset,
) -> Result<()> {
    let spilled = Box::pin(load_spilled_row_lineage(latest, [&*fragment])).await;
    let (spilled, version) = (spilled.at(latest.uri())?, latest.version_id() + 1);
    let offsets = Vec::from_iter(rows.iter().map(|row| row as usize));
    stamp_rows(fragment, &offsets, version, UNRECORDED_VERSION, &spilled).at(latest.uri())
}
