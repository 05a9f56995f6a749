//! Finds the version that a clause such as `VERSION AS OF` means.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use chrono::{DateTime, Utc};
use datafusion::common::{ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast;
use lance::Dataset;

use super::expressions;
use crate::error::without_credentials;
use crate::maintenance::versions;
use crate::{Error, LanceTableProvider, TableVersion};

/// The version of `dataset` that `clause` means.
async fn find(
    state: &SessionState,
    dataset: &Dataset,
    clause: &ast::TableVersion,
) -> Result<TableVersion> {
    match clause {
        ast::TableVersion::VersionAsOf(value) => match expressions::constant(state, value)? {
            ScalarValue::Int64(Some(number)) if number > 0 => {
                Ok(TableVersion::Number(number.unsigned_abs()))
            }
            ScalarValue::UInt64(Some(number)) if number > 0 => Ok(TableVersion::Number(number)),
            other => match other.try_as_str().flatten() {
                Some(tag) => Ok(TableVersion::Tag(tag.to_owned())),
                None => plan_err!(
                    "VERSION AS OF takes a version, from 1, or a tag in quotes, not {value}"
                ),
            },
        },
        ast::TableVersion::TimestampAsOf(value) | ast::TableVersion::ForSystemTimeAsOf(value) => {
            let time = instant(state, expressions::constant(state, value)?);
            let time = time.ok_or_else(|| {
                plan_datafusion_err!(
                    "TIMESTAMP AS OF takes a time such as '2026-01-31 12:00:00', not {value}"
                )
            })?;
            versions::latest_at(dataset, time)
                .await
                .map(TableVersion::Number)
        }
        other => plan_err!("{other} is not supported; use VERSION AS OF or TIMESTAMP AS OF"),
    }
}

/// A time without a zone is in the session's, or else in UTC.
fn instant(state: &SessionState, value: ScalarValue) -> Option<DateTime<Utc>> {
    let given = value.data_type();
    if !given.is_string()
        && !matches!(
            given,
            DataType::Timestamp(..) | DataType::Date32 | DataType::Date64
        )
    {
        return None;
    }
    let zone = state
        .config_options()
        .execution
        .time_zone
        .as_deref()
        .unwrap_or("+00:00");
    let cast = |unit| value.cast_to(&DataType::Timestamp(unit, Some(zone.into())));
    // Nanoseconds reach only the years 1677 to 2262.
    match cast(TimeUnit::Nanosecond)
        .or_else(|_| cast(TimeUnit::Second))
        .ok()?
    {
        ScalarValue::TimestampNanosecond(time, _) => time.map(DateTime::from_timestamp_nanos),
        ScalarValue::TimestampSecond(time, _) => DateTime::from_timestamp(time?, 0),
        _ => None,
    }
}

/// `table`, pinned to the version that `clause` means, with the columns it had then.
pub(super) async fn checkout(
    state: &SessionState,
    table: LanceTableProvider,
    clause: &ast::TableVersion,
) -> Result<LanceTableProvider> {
    let version = find(state, table.table().opened(), clause).await?;
    let wanted = match &version {
        TableVersion::Number(number) => format!("version {number}"),
        TableVersion::Tag(tag) => format!("tag '{tag}'"),
        TableVersion::Latest => "version".to_owned(),
    };
    let name = without_credentials(table.table().uri());
    table.at_version(version).await.map_err(|error| {
        use lance::Error::{DatasetNotFound, NotFound, RefNotFound, VersionNotFound};
        let is_missing = matches!(Error::find(&error), Some(Error::Lance { source, .. })
            if matches!(**source, DatasetNotFound { .. } | NotFound { .. } | RefNotFound { .. } | VersionNotFound { .. }));
        match is_missing {
            true => plan_datafusion_err!(
                "{name} has no {wanted}; lance_versions and lance_tags list what it has"
            ),
            false => error,
        }
    })
}

pub(super) async fn dataset_at(
    state: &SessionState,
    table: &LanceTableProvider,
    clause: &ast::TableVersion,
) -> Result<Arc<Dataset>> {
    checkout(state, table.clone(), clause)
        .await?
        .dataset()
        .await
}
