//! Describes each version from what every Lance writer records, so no data file is read.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::error::Result;
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::transaction::{Operation, Transaction, UpdateMode};

use super::columns::ColumnPair;
use super::fragments::FragmentDiff;
use crate::error::At;
use crate::table::stores::{is_missing, version_of};
use crate::table::{StoredColumn, fragment_sizes};
use crate::transaction::row_count;

const VERSIONS_AT_ONCE: usize = 8;

/// One version. `None` is what was not recorded, or went with the version before.
pub(crate) struct Commit {
    pub(crate) version: u64,
    pub(crate) timestamp: DateTime<Utc>,
    pub(crate) operation: Option<String>,
    pub(crate) rows_added: Option<u64>,
    pub(crate) rows_removed: Option<u64>,
    pub(crate) properties: BTreeMap<String, String>,
}

struct Version {
    dataset: Arc<Dataset>,
    transaction: Option<Transaction>,
    rows: u64,
}

/// The versions up to that of `dataset`, newest first, and at most `limit` of them.
pub(crate) async fn commits(dataset: &Arc<Dataset>, limit: Option<usize>) -> Result<Vec<Commit>> {
    let listed = dataset.version_refs().await.at(dataset.uri())?;
    let numbers = listed.iter().rev().map(|listed| listed.version);
    let numbers = Vec::from_iter(numbers.filter(|number| *number <= dataset.version_id()));
    let newest = Arc::clone(dataset);
    let versions = stream::iter(numbers).map(move |number| open(Arc::clone(&newest), number));
    let mut versions = versions.buffered(VERSIONS_AT_ONCE).boxed();

    let (mut commits, mut later) = (Vec::new(), None::<Version>);
    while commits.len() < limit.unwrap_or(usize::MAX) {
        let earlier = match versions.try_next().await? {
            // A cleanup has removed it since it was listed.
            Some(None) => continue,
            found => found.flatten(),
        };
        if let Some(version) = &later {
            let number = version.dataset.version_id();
            let parent = (earlier.as_ref()).filter(|old| old.dataset.version_id() + 1 == number);
            commits.push(describe(version, parent).await?);
        }
        later = earlier;
        if later.is_none() {
            break;
        }
    }
    Ok(commits)
}

async fn open(newest: Arc<Dataset>, number: u64) -> Result<Option<Version>> {
    let Some(dataset) = version_of(&newest, number).await? else {
        return Ok(None);
    };
    // `read_transaction` of Lance 14 caches by version number, which a new table uses again.
    let transaction = match Box::pin(dataset.read_transaction_by_version(number)).await {
        Err(error) if is_missing(&error) => None,
        read => read.at(dataset.uri())?,
    };
    let sizes = fragment_sizes(&dataset).await?.into_iter();
    Ok(Some(Version {
        rows: sizes.map(|size| u64::from(size.rows - size.deleted)).sum(),
        dataset,
        transaction,
    }))
}

async fn describe(version: &Version, parent: Option<&Version>) -> Result<Commit> {
    let transaction = version.transaction.as_ref();
    let (rows_added, rows_removed) = count_rows(version, parent).await?;
    let properties = transaction.and_then(|found| found.transaction_properties.as_deref());
    Ok(Commit {
        version: version.dataset.version_id(),
        timestamp: version.dataset.manifest.timestamp(),
        operation: transaction.map(|found| found.operation.to_string()),
        rows_added,
        rows_removed,
        properties: BTreeMap::from_iter(properties.cloned().unwrap_or_default()),
    })
}

/// The rows added and the rows removed. An updated row counts as both.
async fn count_rows(
    version: &Version,
    parent: Option<&Version>,
) -> Result<(Option<u64>, Option<u64>)> {
    let rows = version.rows;
    if version.dataset.version_id() == 1 {
        return Ok((Some(rows), Some(0)));
    }
    let rows_before = parent.map(|parent| parent.rows);
    let with_added = |added: u64| {
        let removed = rows_before.and_then(|before| (before + added).checked_sub(rows));
        (Some(added), removed)
    };
    let operation = version.transaction.as_ref().map(|found| &found.operation);
    Ok(match operation {
        Some(Operation::Append { fragments }) => {
            let grown = rows_before.and_then(|before| rows.checked_sub(before));
            (grown.or(Some(row_count(fragments))), Some(0))
        }
        Some(Operation::Clone { .. }) => (Some(rows), Some(0)),
        Some(Operation::Overwrite { .. }) => with_added(rows),
        Some(Operation::Delete { .. }) => with_added(0),
        Some(Operation::Update {
            new_fragments,
            fields_modified,
            update_mode,
            updated_fragment_offsets,
            ..
        }) => {
            let offsets = updated_fragment_offsets.as_ref();
            let updated = offsets.map(|offsets| offsets.0.values().map(|rows| rows.len()).sum());
            let is_in_place =
                !fields_modified.is_empty() || *update_mode == Some(UpdateMode::RewriteColumns);
            match if is_in_place { updated } else { Some(0_u64) } {
                Some(updated) => with_added(updated + row_count(new_fragments)),
                None => (None, None),
            }
        }
        // These do not say which rows got other values.
        Some(Operation::DataReplacement { .. } | Operation::DataOverlay { .. }) => (None, None),
        Some(
            Operation::Rewrite { .. }
            | Operation::ReserveFragments { .. }
            | Operation::CreateIndex { .. }
            | Operation::Project { .. }
            | Operation::UpdateConfig { .. }
            | Operation::UpdateBases { .. }
            | Operation::UpdateMemWalState { .. },
        ) => (Some(0), Some(0)),
        // A `Merge` adds columns, and may list other fragments with them.
        Some(Operation::Merge { .. } | Operation::Restore { .. } | Operation::Unknown { .. })
        | None => match parent {
            Some(parent) => count_stored(&parent.dataset, &version.dataset).await?,
            None => (None, None),
        },
    })
}

/// The rows that only `new` stores where it does, and those that only `old` does.
async fn count_stored(
    old: &Arc<Dataset>,
    new: &Arc<Dataset>,
) -> Result<(Option<u64>, Option<u64>)> {
    let kept: HashSet<i32> = old.schema().top_level_field_ids().into_iter().collect();
    let fields = (new.schema().fields.iter()).filter(|field| kept.contains(&field.id));
    let pairs = fields.filter_map(|field| {
        let new = StoredColumn::find(new.schema(), std::slice::from_ref(&field.name))?;
        let old = Some(new.clone());
        Some(ColumnPair { old, new })
    });
    let pairs: Vec<_> = pairs.collect();
    let diff = FragmentDiff::new(Some(old), new, &pairs, false).await?;
    if !diff.rewritten.is_empty() {
        return Ok((None, None));
    }
    let (added, removed) = (diff.unmatched.new.len(), diff.unmatched.old.len());
    Ok((Some(added), Some(removed)))
}
