//! The operation that deletes stored rows and adds staged ones, as UPDATE, DELETE, MERGE and
//! REPLACE do.

use std::sync::Arc;

use datafusion::common::{Result, internal_err};
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::transaction::{Operation, UpdateMode};
use lance_table::format::Fragment;
use lance_table::io::deletion::deletion_file_path;
use roaring::{RoaringBitmap, RoaringTreemap};

use super::insertion::check_files;
use super::staged_files::{CONCURRENT_REQUESTS, StagedFile, StagedFiles};
use super::sync::sync_file;
use super::target::Target;
use crate::error::At;

pub(crate) struct RowChange<'a> {
    /// Addresses in the version that the operation is for.
    pub(crate) deleted: &'a RoaringTreemap,
    pub(crate) added: &'a [Fragment],
    /// The columns in which rows that keep their id may differ. `None` for all.
    pub(crate) changed_columns: Option<&'a [String]>,
}

impl RowChange<'_> {
    /// Stages the deletion files. `None` if nothing changes.
    pub(crate) async fn operation(
        &self,
        target: &Target,
        latest: &Arc<Dataset>,
        ledger: &StagedFiles,
    ) -> Result<Option<Operation>> {
        if !self.added.is_empty() {
            target.check_columns(latest)?;
            check_files(target, self.added).await?;
        }
        let fragments = self.added.to_vec();
        if self.deleted.is_empty() {
            return Ok((!fragments.is_empty()).then_some(Operation::Append { fragments }));
        }
        let deletions = self
            .deleted
            .bitmaps()
            .map(|(id, rows)| delete_rows(target, latest, ledger, id, rows));
        let deletions =
            futures::stream::iter(Vec::from_iter(deletions)).buffered(CONCURRENT_REQUESTS);
        let (mut updated_fragments, mut removed) = (vec![], vec![]);
        for (id, left) in deletions.try_collect::<Vec<_>>().await? {
            match left {
                Some(fragment) => updated_fragments.push(fragment),
                None => removed.push(u64::from(id)),
            }
        }
        if fragments.is_empty() {
            return Ok(Some(Operation::Delete {
                updated_fragments,
                deleted_fragment_ids: removed,
                predicate: "rows selected by a DataFusion statement".to_owned(),
            }));
        }
        Ok(Some(Operation::Update {
            removed_fragment_ids: removed,
            updated_fragments,
            new_fragments: fragments,
            fields_modified: vec![],
            compacted_sstables: vec![],
            fields_for_preserving_frag_bitmap: self.stale_fields(latest),
            update_mode: Some(UpdateMode::RewriteRows),
            inserted_rows_filter: None,
            updated_fragment_offsets: None,
        }))
    }

    /// With stable row ids, an index on any other field takes the added fragments as its own. That
    /// is right only if it already knows every one of their rows.
    fn stale_fields(&self, latest: &Dataset) -> Vec<u32> {
        let all_rows_known = self
            .added
            .iter()
            .all(|fragment| fragment.row_id_meta.is_some());
        let changed = self.changed_columns.filter(|_| all_rows_known);
        let columns = latest.schema().fields.iter();
        let mut fields: Vec<_> = columns
            .filter(|f| changed.is_none_or(|names| names.contains(&f.name)))
            .collect();
        let mut ids = vec![];
        while let Some(field) = fields.pop() {
            ids.push(field.id.unsigned_abs());
            fields.extend(&field.children);
        }
        ids
    }
}

/// Returns the fragment without `rows`, or `None` if that leaves it empty.
async fn delete_rows(
    target: &Target,
    latest: &Dataset,
    ledger: &StagedFiles,
    id: u32,
    rows: &RoaringBitmap,
) -> Result<(u32, Option<Fragment>)> {
    let Some(fragment) = latest.get_fragment(id as usize) else {
        return internal_err!("rows to delete are in fragment {id}, which the table does not have");
    };
    let left = Box::pin(fragment.extend_deletions(rows.clone()))
        .await
        .at(target.uri())?;
    let left = left.map(|fragment| fragment.metadata().clone());
    if let Some(file) = left
        .as_ref()
        .and_then(|fragment| fragment.deletion_file.as_ref())
    {
        let store = Arc::clone(&target.location.store);
        let path = deletion_file_path(&target.location.root, id.into(), file);
        let sync = target.settings().sync_writes && store.has_direct_local_paths();
        ledger.record(StagedFile {
            store,
            path: path.clone(),
            stats: None,
        });
        if sync {
            sync_file(&path)
                .await
                .map_err(lance::Error::from)
                .at(target.uri())?;
        }
    }
    Ok((id, left))
}
