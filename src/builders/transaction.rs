//! Rows that have been staged and not yet committed.

use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use lance_table::format::Fragment;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::transaction::row_count;
use crate::transaction::{Part, WriteSpec, same_fields, spec};

/// A write whose files are in place, and that no reader sees until a
/// [`CommitBuilder`](crate::CommitBuilder) publishes it.
///
/// It holds no credentials, and can be sent to another process as bytes. However often it is
/// committed, its rows are added once.
#[derive(Debug, Clone)]
pub struct Transaction(Arc<Contents>);

#[derive(Debug, Serialize, Deserialize)]
struct Contents {
    spec: WriteSpec,
    fragments: Vec<Fragment>,
}

impl Transaction {
    pub(super) fn new(spec: WriteSpec, fragments: Vec<Fragment>) -> Self {
        Self(Arc::new(Contents { spec, fragments }))
    }

    /// The transaction's unique id.
    pub fn id(&self) -> &str {
        &self.0.spec.id
    }

    /// The version of the table when the rows were staged, or 0 if there was no table.
    pub fn read_version(&self) -> u64 {
        self.0.spec.read_version.map_or(0, |read| read.version)
    }

    /// The number of rows staged.
    pub fn num_rows(&self) -> u64 {
        row_count(&self.0.fragments)
    }

    /// The staged fragments. They get their ids when they are committed.
    pub fn fragments(&self) -> &[Fragment] {
        &self.0.fragments
    }

    /// Serialises the transaction, with a format version and a checksum.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        spec::to_bytes(&*self.0)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(Self(Arc::new(spec::from_bytes(bytes, "transaction")?)))
    }

    pub(super) fn spec(&self) -> &WriteSpec {
        &self.0.spec
    }

    /// The one write that `transactions` make up, and its parts in order.
    pub(super) fn combine(transactions: &[Self]) -> Result<(WriteSpec, Vec<Part>)> {
        let Some(first) = transactions.first() else {
            return plan_err!("there are no transactions to commit");
        };
        let (mut spec, mut parts) = (first.spec().clone(), Vec::<Part>::new());
        let mut id = 0;
        for transaction in transactions {
            let other = transaction.spec();
            if parts.iter().any(|part| part.id == other.id) {
                continue;
            }
            if other.mode != spec.mode {
                return plan_err!(
                    "transactions that commit together must have the same write mode"
                );
            }
            if !same_fields(&other.schema.fields, &spec.schema.fields)
                || other.settings.initial_bases != spec.settings.initial_bases
            {
                return plan_err!(
                    "transactions that commit together must have the same schema and bases"
                );
            }
            if let Some(properties) = &other.settings.properties {
                spec.settings
                    .properties
                    .get_or_insert_default()
                    .extend(properties.clone());
            }
            spec.settings.sync_writes |= other.settings.sync_writes;
            // The same transactions get the same id in any order, and no other set does.
            id ^= Uuid::parse_str(&other.id).unwrap_or_default().as_u128();
            parts.push(Part {
                id: other.id.clone(),
                fragments: transaction.fragments().to_vec(),
                absent_through: Some(transaction.read_version()),
            });
        }
        spec.id = Uuid::from_u128(id).hyphenated().to_string();
        Ok((spec, parts))
    }
}
