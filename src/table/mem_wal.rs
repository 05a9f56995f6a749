//! Refuses the changes that would break a table's MemWAL.
//!
//! A MemWAL is a log in which other Lance tools keep rows until they merge them into the table. We
//! neither read nor write it, so a change must stay right for rows that we cannot see. The rules for
//! columns are those of `reject_on_mem_wal` in Lance 14's `schema_evolution.rs`.

use datafusion::common::{Result, plan_err};
use lance::Dataset;
use lance::dataset::mem_wal::DatasetMemWalExt;
use lance::dataset::transaction::Operation;
use lance_core::datatypes::Schema;

use crate::error::{At, without_credentials};

/// A change that a table with a MemWAL does not allow.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Unsupported {
    /// An overwrite or `TRUNCATE`.
    ReplaceRows,
    ReplaceWhere,
    Restore,
    /// A new column with values, or a new type for a column.
    ComputeColumn,
    SetNotNull,
    AddKey,
    RenameKey,
    /// A branch or a clone.
    Clone,
}

/// Fails if `table` has a MemWAL.
pub(crate) async fn refuse(table: &Dataset, change: Unsupported) -> Result<()> {
    let uri = table.uri();
    if (table.mem_wal_index_details().await.at(uri)?).is_none() {
        return Ok(());
    }
    let (action, reason) = match change {
        Unsupported::ReplaceRows => ("replace all rows", "the rows in the log would remain"),
        Unsupported::ReplaceWhere => ("run REPLACE WHERE", "the rows in the log would remain"),
        Unsupported::Restore => (
            "restore a version",
            "the record of which logged rows are in the table would go back too",
        ),
        Unsupported::ComputeColumn => (
            "fill or retype a column",
            "the rows in the log would have no value for it",
        ),
        Unsupported::SetNotNull => ("make a column NOT NULL", "the log may hold NULLs"),
        Unsupported::Clone => ("branch or clone", "the rows in the log would be missing"),
        Unsupported::AddKey => ("add a PRIMARY KEY", "the log may hold a key twice"),
        Unsupported::RenameKey => ("rename a key column", "writers of the log use its name"),
    };
    let uri = without_credentials(uri);
    plan_err!("cannot {action}: {uri} has a MemWAL, and {reason}")
}

/// Fails if `operation` would break the MemWAL of `latest`.
pub(crate) async fn check(latest: &Dataset, operation: &Operation) -> Result<()> {
    let unsupported = match operation {
        Operation::Overwrite { .. } => Some(Unsupported::ReplaceRows),
        Operation::Restore { .. } => Some(Unsupported::Restore),
        Operation::Project { schema, .. } | Operation::Merge { schema, .. } => {
            column_change(latest.schema(), schema)
        }
        _ => None,
    };
    match unsupported {
        Some(change) => refuse(latest, change).await,
        None => Ok(()),
    }
}

fn column_change(before: &Schema, after: &Schema) -> Option<Unsupported> {
    after.fields.iter().find_map(|new| {
        let old = before.fields.iter().find(|old| old.id == new.id);
        if new.is_unenforced_primary_key()
            && old.is_some_and(|old| !old.is_unenforced_primary_key())
        {
            return Some(Unsupported::AddKey);
        }
        if !new.nullable && old.is_none_or(|old| old.nullable) {
            return Some(Unsupported::SetNotNull);
        }
        old.filter(|old| old.is_unenforced_primary_key() && old.name != new.name)
            .map(|_| Unsupported::RenameKey)
    })
}
