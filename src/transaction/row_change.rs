//! The operation that deletes stored rows and adds staged ones, as UPDATE, DELETE, MERGE and
//! REPLACE do.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::fragment::FileFragment;
use lance::dataset::transaction::{Operation, UpdateMode};
use lance_object_store::path::Path;
use lance_table::format::Fragment;
use lance_table::io::deletion::deletion_file_path;
use roaring::{RoaringBitmap, RoaringTreemap};

use super::conflict::fragments_by_id;
use super::staged_files::{CONCURRENT_REQUESTS, StagedFiles};
use super::target::Target;
use crate::error::{At, Error};

pub(crate) struct RowChange {
    added: Vec<Fragment>,
    /// The columns in which rows that keep their id may differ. `None` for all.
    changed_columns: Option<Vec<String>>,
    /// What the last attempt staged, by fragment id.
    deletions: HashMap<u64, Deletion>,
}

/// A staged deletion of `rows` from a fragment in the state `before`.
struct Deletion {
    before: Fragment,
    rows: RoaringBitmap,
    /// The fragment and its new deletion file. `None` if no row is left.
    after: Option<(Fragment, Option<Path>)>,
}

impl RowChange {
    pub(crate) fn new(added: Vec<Fragment>, changed_columns: Option<Vec<String>>) -> Self {
        Self {
            added,
            changed_columns,
            deletions: HashMap::new(),
        }
    }

    /// Stages deletion files for the `deleted` addresses of `latest`. `None` if nothing changes.
    pub(crate) async fn operation(
        &mut self,
        target: &Target,
        deleted: &RoaringTreemap,
        latest: &Arc<Dataset>,
        staged: &StagedFiles,
    ) -> Result<Option<Operation>> {
        if !self.added.is_empty() {
            target.check_columns(latest)?;
        }
        self.stage_deletions(target, deleted, latest, staged)
            .await?;
        let fragments = self.added.clone();
        if deleted.is_empty() {
            return Ok((!fragments.is_empty()).then_some(Operation::Append { fragments }));
        }
        let (mut updated_fragments, mut removed) = (vec![], vec![]);
        for (id, _) in deleted.bitmaps() {
            match self
                .deletions
                .get(&u64::from(id))
                .and_then(|deletion| deletion.after.as_ref())
            {
                Some((fragment, _)) => updated_fragments.push(fragment.clone()),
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

    /// Writes deletion files only for the fragments that changed since the last attempt.
    async fn stage_deletions(
        &mut self,
        target: &Target,
        deleted: &RoaringTreemap,
        latest: &Arc<Dataset>,
        staged: &StagedFiles,
    ) -> Result<()> {
        let (fragments, mut earlier) =
            (fragments_by_id(latest), std::mem::take(&mut self.deletions));
        let mut writes = vec![];
        for (id, rows) in deleted.bitmaps() {
            let id = u64::from(id);
            let Some(&fragment) = fragments.get(&id) else {
                return Err(Error::conflict(
                    target.uri(),
                    format!("fragment {id} was removed"),
                ));
            };
            if earlier
                .get(&id)
                .is_some_and(|done| done.before == *fragment && done.rows == *rows)
            {
                self.deletions.extend(earlier.remove_entry(&id));
            } else {
                writes.push(delete_rows(target, latest, staged, fragment, rows));
            }
        }
        let unused = earlier
            .into_values()
            .filter_map(|deletion| deletion.after?.1);
        unused.for_each(|path| staged.discard(path));
        let written = futures::stream::iter(writes).buffered(CONCURRENT_REQUESTS);
        for deletion in written.try_collect::<Vec<_>>().await? {
            self.deletions.insert(deletion.before.id, deletion);
        }
        Ok(())
    }

    /// With stable row ids, an index on any other field takes the added fragments as its own. That
    /// is right only if it already knows every one of their rows.
    fn stale_fields(&self, latest: &Dataset) -> Vec<u32> {
        let all_rows_known = self
            .added
            .iter()
            .all(|fragment| fragment.row_id_meta.is_some());
        let changed = self.changed_columns.as_ref().filter(|_| all_rows_known);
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

async fn delete_rows(
    target: &Target,
    latest: &Arc<Dataset>,
    staged: &StagedFiles,
    before: &Fragment,
    rows: &RoaringBitmap,
) -> Result<Deletion> {
    let fragment = FileFragment::new(Arc::clone(latest), before.clone());
    let left = Box::pin(fragment.extend_deletions(rows.clone())).await;
    let after = left.at(target.uri())?.map(|left| {
        let file = left.metadata().deletion_file.as_ref();
        let path = file.map(|file| deletion_file_path(&target.location.root, before.id, file));
        (left.metadata().clone(), path)
    });
    if let Some((_, Some(path))) = &after {
        staged
            .adopt_file(&target.location.store, path.clone())
            .await?;
    }
    Ok(Deletion {
        before: before.clone(),
        rows: rows.clone(),
        after,
    })
}
