//! One version of one table, and how to tell that table from a later one in the same place.
//!
//! Version numbers start again when a table is dropped and created, so a number alone names
//! nothing. Tables made by this crate have an id in their config. For other tools' tables, the
//! time of a version that both sides know serves instead.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use lance::Dataset;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::stores;
use crate::error::without_credentials;

/// The config key of a table's id. Every Lance writer carries the config on to the next version.
pub(crate) const TABLE_ID_KEY: &str = "datafusion-lance:table-id";
/// The config key of the branch that the id belongs to. Absent on the main branch.
pub(crate) const BRANCH_KEY: &str = "datafusion-lance:branch";

pub(crate) fn table_id(dataset: &Dataset) -> Option<u128> {
    // A branch that another tool made has the id of its parent, as will the next of that name.
    if dataset.config().get(BRANCH_KEY) != dataset.manifest.branch.as_ref() {
        return None;
    }
    let id = Uuid::parse_str(dataset.config().get(TABLE_ID_KEY)?);
    id.ok().map(|id| id.as_u128())
}

/// A version that was read, as plain data that can travel to another process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ReadVersion {
    pub(crate) version: u64,
    nanos: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    table_id: Option<u128>,
}

/// Whether a later version belongs to the table that was read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lineage {
    Same,
    Replaced,
    /// The table has no id, and the version that was read has been cleaned up.
    Unknown,
}

impl ReadVersion {
    pub(crate) fn of(dataset: &Dataset) -> Self {
        Self {
            version: dataset.manifest.version,
            nanos: dataset.manifest.timestamp_nanos as u64,
            table_id: table_id(dataset),
        }
    }

    /// Whether `dataset` is this very version.
    pub(crate) fn is(&self, dataset: &Dataset) -> bool {
        let other = Self::of(dataset);
        (self.version, self.nanos) == (other.version, other.nanos)
    }

    pub(crate) async fn lineage(&self, latest: &Arc<Dataset>) -> Result<Lineage> {
        let is_same = match latest.manifest.version.cmp(&self.version) {
            Ordering::Less => false,
            Ordering::Equal => self.is(latest),
            Ordering::Greater if self.table_id.is_some() => self.table_id == table_id(latest),
            Ordering::Greater => match stores::stored_version(latest, self.version).await? {
                Some(found) => self.is(&found),
                None => return Ok(Lineage::Unknown),
            },
        };
        Ok(if is_same {
            Lineage::Same
        } else {
            Lineage::Replaced
        })
    }
}

/// Stays equal from snapshot to snapshot for as long as they are known to be of one table.
/// Caches are keyed by it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TableIdentity(Uuid);

/// A version of a table, open for reading.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(crate) dataset: Arc<Dataset>,
    pub(crate) identity: TableIdentity,
}

impl Snapshot {
    pub(crate) fn new(dataset: Arc<Dataset>) -> Self {
        let identity = TableIdentity(Uuid::new_v4());
        Self { dataset, identity }
    }

    /// The latest version of whichever table is in this place now.
    pub(crate) async fn refresh(&self) -> Result<Self> {
        let (read, latest) = (
            ReadVersion::of(&self.dataset),
            stores::latest(&self.dataset).await?,
        );
        if read.is(&latest) {
            return Ok(self.clone());
        }
        let is_same = read.lineage(&latest).await? == Lineage::Same;
        Ok(self.followed_by(latest, is_same).await)
    }

    /// `dataset`, which was checked out from this snapshot by number or tag.
    pub(super) async fn checked_out(&self, dataset: Dataset) -> Self {
        let is_same = table_id(&dataset) == table_id(&self.dataset)
            && dataset.manifest.branch == self.dataset.manifest.branch;
        self.followed_by(Arc::new(dataset), is_same).await
    }

    async fn followed_by(&self, dataset: Arc<Dataset>, is_same: bool) -> Self {
        if is_same {
            let identity = self.identity;
            return Self { dataset, identity };
        }
        stores::clear_cache(&dataset).await;
        Self::new(dataset)
    }
}

/// A `Dataset` prints its store's options, which may hold credentials.
impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let uri = without_credentials(self.dataset.uri());
        write!(f, "version {} of {uri}", self.dataset.version_id())
    }
}
