//! What an UPDATE, DELETE or MERGE depends on, and whether other writers have changed that.
//!
//! The level is WriteSerializable. If the others only appended, without reading the table, the
//! statement is ordered before them, and it conflicts only where it inserts a key that they added.
//! Otherwise it is ordered after them, which holds if they left the rows that it read alone, and
//! wrote none that it would select.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, lit};
use futures::TryStreamExt;
use lance::Dataset;
use lance_table::format::Fragment;
use roaring::{RoaringBitmap, RoaringTreemap};

use crate::error::Error;
use crate::scan::ScanSource;
use crate::stats::ZONE_ROWS;
use crate::transaction::{deletions_since, fragments_by_id, is_derived};

/// Which rows of its table a statement could select.
#[derive(Debug, Clone, Default)]
pub(crate) struct Selection {
    /// Conditions that all of them meet.
    pub(crate) filters: Vec<Expr>,
    /// The table's side of the equalities that a MERGE joins on.
    pub(crate) keys: Vec<Expr>,
    /// It selects only rows whose `keys` are those of a source row.
    pub(crate) by_keys_only: bool,
    /// It also reads the table in a subquery or as its source, so any row may matter.
    pub(crate) reads_any_row: bool,
}

/// What a statement met while it ran.
#[derive(Default)]
pub(super) struct RowsRead {
    /// The addresses of the rows that it changed or matched.
    pub(super) addresses: RoaringTreemap,
    /// Hashes of the keys of the source rows that a MERGE matched, and of those that it did not.
    pub(super) matched_keys: Vec<u64>,
    pub(super) unmatched_keys: Vec<u64>,
}

/// With no key columns, all rows have one hash.
pub(super) fn hash_keys(keys: &[ArrayRef], rows: usize) -> Result<Vec<u64>> {
    let mut hashes = vec![0; rows];
    create_hashes(keys, &RandomState::default(), &mut hashes)?;
    Ok(hashes)
}

pub(super) struct ReadSet<'a> {
    source: &'a ScanSource,
    state: &'a SessionState,
    read: &'a Arc<Dataset>,
    selection: &'a Selection,
    rows: RowsRead,
    inserts: bool,
    /// Other writers' fragments that have passed a check, as they were then.
    checked: HashMap<u64, Fragment>,
    /// Whether that check was the one for more than appends.
    checked_fully: bool,
}

impl<'a> ReadSet<'a> {
    pub(super) fn new(
        source: &'a ScanSource,
        state: &'a SessionState,
        read: &'a Arc<Dataset>,
        selection: &'a Selection,
        rows: RowsRead,
        inserts: bool,
    ) -> Self {
        Self {
            source,
            state,
            read,
            selection,
            rows,
            inserts,
            checked: HashMap::new(),
            checked_fully: false,
        }
    }

    /// Fails unless the statement can be committed on top of `latest`, whose columns are unchanged.
    pub(super) async fn check(&mut self, latest: &Arc<Dataset>) -> Result<()> {
        let (before, now) = (fragments_by_id(self.read), fragments_by_id(latest));
        let only_appends = before
            .iter()
            .all(|(id, fragment)| now.get(id) == Some(fragment))
            && now
                .iter()
                .all(|(id, fragment)| before.contains_key(id) || !is_derived(fragment));
        if !only_appends && self.selection.reads_any_row {
            return Err(self.conflict("changed the table"));
        }
        let rows: HashMap<u64, &RoaringBitmap> = (self
            .rows
            .addresses
            .bitmaps()
            .map(|(id, rows)| (id.into(), rows)))
        .collect();
        if rows
            .keys()
            .any(|id| !before.contains_key(id) || !now.contains_key(id))
        {
            return Err(self.conflict("changed rows"));
        }
        if !only_appends && !self.checked_fully {
            self.checked.clear();
        }
        self.checked_fully = !only_appends;

        let (mut changed, mut written) = (vec![], vec![]);
        for fragment in latest.fragments().iter() {
            let old = before.get(&fragment.id).copied();
            if old == Some(fragment) || self.checked.get(&fragment.id) == Some(fragment) {
                continue;
            }
            let deleted = match old.filter(|old| has_same_values(old, fragment)) {
                Some(old) => deletions_since(latest, old, fragment).await?,
                None => None,
            };
            match (deleted, rows.get(&fragment.id)) {
                (Some(_), None) => {}
                (Some(deleted), Some(rows)) if deleted.is_disjoint(rows) => {}
                (_, Some(_)) => return Err(self.conflict("changed rows")),
                (None, None) => written.push(fragment),
            }
            changed.push(fragment);
        }
        if !written.is_empty()
            && (self.inserts || !only_appends)
            && self.would_select(latest, &written, only_appends).await?
        {
            return Err(self.conflict("wrote rows that match"));
        }
        for fragment in changed {
            self.checked.insert(fragment.id, fragment.clone());
        }
        Ok(())
    }

    /// Whether a row of `fragments` could be selected, or with `only_appends`, has an inserted key.
    async fn would_select(
        &mut self,
        latest: &Arc<Dataset>,
        fragments: &[&Fragment],
        only_appends: bool,
    ) -> Result<bool> {
        let by_keys = only_appends || self.selection.by_keys_only;
        let mut columns = self.selection.keys.clone();
        if columns.is_empty() {
            columns.push(lit(true));
        }
        let named = (0..)
            .zip(columns)
            .map(|(n, key): (u32, Expr)| key.alias(format!("key{n}")));

        // Each request here makes the next race likelier to be lost.
        let mut options = self.source.options(self.state);
        let rows = fragments
            .iter()
            .map(|fragment| fragment.physical_rows.unwrap_or(0));
        options.use_statistics &= rows.sum::<usize>() > ZONE_ROWS as usize;
        options.use_scalar_indexes = false;
        options.string_views = self.source.table().has_string_views();
        let ids = Vec::from_iter(fragments.iter().map(|fragment| fragment.id));
        let conditions = self.selection.filters.iter().chain(&self.selection.keys);
        let used = conditions.flat_map(Expr::column_refs);
        let mut system: Vec<_> = used.map(|column| column.name()).collect();
        system.retain(|name| self.source.table().schema().index_of(name).is_err());
        let source = self
            .source
            .pinned_to(latest)
            .with_system_columns(&system)?
            .with_options(options)
            .with_fragments(ids);

        let filter = conjunction(self.selection.filters.iter().cloned());
        let mut batches = source.query(self.state, named.collect(), filter).await?;
        self.rows.matched_keys.sort_unstable();
        self.rows.unmatched_keys.sort_unstable();
        while let Some(batch) = batches.try_next().await? {
            if batch.num_rows() > 0 && (!by_keys || self.has_key(&batch, only_appends)?) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn has_key(&self, batch: &RecordBatch, only_unmatched: bool) -> Result<bool> {
        let keys = &batch.columns()[..self.selection.keys.len()];
        Ok(hash_keys(keys, batch.num_rows())?.iter().any(|hash| {
            self.rows.unmatched_keys.binary_search(hash).is_ok()
                || !only_unmatched && self.rows.matched_keys.binary_search(hash).is_ok()
        }))
    }

    fn conflict(&self, what: &str) -> DataFusionError {
        let reason =
            format!("another writer {what} after this statement read the table; run it again");
        Error::conflict(self.read.uri(), reason)
    }
}

/// Whether at most the deletions of a fragment differ.
fn has_same_values(before: &Fragment, now: &Fragment) -> bool {
    (&before.files, &before.overlays) == (&now.files, &now.overlays)
}
