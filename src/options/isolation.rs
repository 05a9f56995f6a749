//! The isolation level of statements that change stored rows.

use std::fmt;
use std::str::FromStr;

use datafusion::common::config::{ConfigField, Visit};
use datafusion::common::{DataFusionError, Result, plan_err};

/// Which concurrent commits make `UPDATE`, `DELETE` and `MERGE` run again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum IsolationLevel {
    /// Only changes to the rows that the statement depends on. It counts as having run before the
    /// appends that committed meanwhile.
    #[default]
    WriteSerializable,
    /// Any change to the table's rows, appends included.
    Serializable,
}

impl fmt::Display for IsolationLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::WriteSerializable => "write_serializable",
            Self::Serializable => "serializable",
        })
    }
}

impl FromStr for IsolationLevel {
    type Err = DataFusionError;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().replace('_', "").as_str() {
            "writeserializable" => Ok(Self::WriteSerializable),
            "serializable" => Ok(Self::Serializable),
            _ => plan_err!(
                "the isolation level is 'write_serializable' or 'serializable', not '{text}'"
            ),
        }
    }
}

impl ConfigField for IsolationLevel {
    fn visit<V: Visit>(&self, visitor: &mut V, key: &str, description: &'static str) {
        visitor.some(key, self, description);
    }

    fn set(&mut self, _: &str, value: &str) -> Result<()> {
        *self = value.parse()?;
        Ok(())
    }
}
