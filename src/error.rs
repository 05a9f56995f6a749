//! The errors that callers can tell apart, and the one conversion from Lance's.

use std::fmt;

use datafusion::error::DataFusionError;

/// A failure of this crate. It travels inside a [`DataFusionError`]; [`Error::find`] gets it out.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// Another writer changed the table in a way that this write cannot be combined with.
    /// Nothing was committed.
    #[non_exhaustive]
    Conflict {
        /// The table's location, without credentials.
        table: String,
        /// What the other writer did.
        reason: String,
    },
    /// A commit may or may not have taken effect. Its files were left in place.
    #[non_exhaustive]
    OutcomeUnknown {
        /// The table's location, without credentials.
        table: String,
        /// Why the outcome could not be found out.
        reason: String,
    },
    /// Lance or the storage beneath it failed.
    #[non_exhaustive]
    Lance {
        /// The table or file concerned, without credentials.
        path: String,
        /// Lance's own error.
        source: Box<lance::Error>,
    },
}

impl Error {
    /// Finds this crate's error among the causes of `error`.
    pub fn find(error: &DataFusionError) -> Option<&Self> {
        let first: &(dyn std::error::Error + 'static) = error;
        std::iter::successors(Some(first), |cause| cause.source())
            .find_map(|cause| cause.downcast_ref())
    }

    pub(crate) fn is_conflict(error: &DataFusionError) -> bool {
        matches!(Self::find(error), Some(Self::Conflict { .. }))
    }

    pub(crate) fn conflict(table: &str, reason: impl Into<String>) -> DataFusionError {
        let (table, reason) = (without_credentials(table), reason.into());
        Self::Conflict { table, reason }.into()
    }

    pub(crate) fn outcome_unknown(table: &str, reason: impl Into<String>) -> DataFusionError {
        let (table, reason) = (without_credentials(table), reason.into());
        Self::OutcomeUnknown { table, reason }.into()
    }

    pub(crate) fn from_lance(path: &str, source: lance::Error) -> DataFusionError {
        use lance::Error::{
            CommitConflict, IncompatibleTransaction, RetryableCommitConflict,
            TooMuchWriteContention,
        };
        match source {
            CommitConflict { .. }
            | IncompatibleTransaction { .. }
            | RetryableCommitConflict { .. }
            | TooMuchWriteContention { .. } => Self::conflict(path, lance_message(&source)),
            source => Self::Lance {
                path: without_credentials(path),
                source: Box::new(source),
            }
            .into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Conflict { table, reason } => write!(f, "conflict on {table}: {reason}"),
            Self::OutcomeUnknown { table, reason } => {
                write!(f, "the outcome of a commit to {table} is unknown: {reason}")
            }
            Self::Lance { path, source } => write!(f, "{path}: {}", lance_message(source)),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Lance { source, .. } => Some(source.as_ref()),
            Self::Conflict { .. } | Self::OutcomeUnknown { .. } => None,
        }
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

/// Converts the result of a call into Lance, naming the table or file that it concerned.
pub(crate) trait At<T> {
    fn at(self, path: impl AsRef<str>) -> datafusion::error::Result<T>;
}

impl<T> At<T> for lance::Result<T> {
    fn at(self, path: impl AsRef<str>) -> datafusion::error::Result<T> {
        self.map_err(|source| Error::from_lance(path.as_ref(), source))
    }
}

/// A location fit for plans, logs and errors: no password and no query string, which may hold a
/// signature. A user name alone stays, because Azure spells its container that way.
pub(crate) fn without_credentials(location: &str) -> String {
    let Some((scheme, rest)) = location.split_once("://") else {
        return location.to_owned();
    };
    let rest = match rest.split_once('?') {
        None => rest,
        // The `?` is part of a password, because what stands before it is no host and port.
        Some((start, end))
            if !start.contains(['/', '@', '['])
                && (start.split_once(':'))
                    .is_some_and(|(_, port)| port.parse::<u16>().is_err())
                && let Some((_, host)) = end.split_once('@') =>
        {
            host.split('?').next().unwrap_or(host)
        }
        Some((start, _)) => start,
    };
    match rest.rsplit_once('@') {
        Some((user, host)) if user.contains(':') => format!("{scheme}://{host}"),
        _ => format!("{scheme}://{rest}"),
    }
}

fn lance_message(error: &lance::Error) -> String {
    without_source_positions(&error.to_string())
}

/// A message of Lance's without the positions in its source code, which mean nothing to a user.
pub(crate) fn without_source_positions(message: &str) -> String {
    let parts = message.split(", ").filter_map(|part| {
        let Some((_, position)) = part.split_once(".rs:") else {
            return Some(part);
        };
        let rest = position.trim_start_matches(|c: char| c.is_ascii_digit() || c == ':');
        Some(rest.trim_start()).filter(|rest| !rest.is_empty())
    });
    let words = parts.map(|part| {
        let words: Vec<_> = part.split(' ').map(without_credentials).collect();
        words.join(" ")
    });
    words.collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_lose_their_secrets() {
        for (given, shown) in [
            ("s3://key:se/cret@bucket/t", "s3://bucket/t"),
            ("s3://key:se?cret@bucket/t?a=b", "s3://bucket/t"),
            ("az://box/t?sig=secret", "az://box/t"),
            ("abfss://box@account/t", "abfss://box@account/t"),
            ("/data/a:b@c?.lance", "/data/a:b@c?.lance"),
        ] {
            assert_eq!(without_credentials(given), shown);
        }
    }

    #[test]
    fn lance_errors_name_the_path_and_no_source_file() {
        let error = Error::from_lance("t.lance", lance::Error::invalid_input("no, never"));
        let error = error.context("while reading");
        let found = Error::find(&error).unwrap();
        assert_eq!(found.to_string(), "t.lance: Invalid user input: no, never");
    }
}
