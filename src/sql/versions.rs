//! Version clauses, tags and `RESTORE`.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use chrono::{DateTime, Utc};
use datafusion::common::{ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::transaction::Operation;

use super::expressions;
use crate::error::{At, without_credentials};
use crate::transaction;
use crate::transaction::{Change, StagedFiles, Target};
use crate::{Error, LanceOptions, LanceTableProvider, TableVersion};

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
            latest_at(dataset, time).await.map(TableVersion::Number)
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

/// The version that was the latest at `time`.
async fn latest_at(dataset: &Dataset, time: DateTime<Utc>) -> Result<u64> {
    let table = without_credentials(dataset.uri());
    let versions = dataset.versions().await.at(dataset.uri())?;
    let Some(at) = versions
        .iter()
        .rposition(|version| version.timestamp <= time)
    else {
        let oldest = versions
            .first()
            .map(|version| version.timestamp)
            .unwrap_or_default();
        return plan_err!("{table} has no version as of {time}; its oldest is from {oldest}");
    };
    // After a tagged version that VACUUM kept, the one that was the latest then may be gone.
    let found = &versions[at];
    match versions.get(at + 1) {
        Some(next) if next.version != found.version + 1 && found.timestamp != time => plan_err!(
            "{table} has no version as of {time}: those between {} and {} were removed",
            found.version,
            next.version
        ),
        _ => Ok(found.version),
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

async fn dataset_at(
    state: &SessionState,
    table: &LanceTableProvider,
    clause: &ast::TableVersion,
) -> Result<Arc<Dataset>> {
    checkout(state, table.clone(), clause)
        .await?
        .dataset()
        .await
}

pub(super) async fn create_tag(
    state: &SessionState,
    table: &LanceTableProvider,
    name: &str,
    clause: Option<&ast::TableVersion>,
    if_not_exists: bool,
) -> Result<()> {
    let dataset = match clause {
        Some(clause) => dataset_at(state, table, clause).await?,
        None => table.dataset().await?,
    };
    match dataset.tags().create(name, dataset.version_id()).await {
        Err(lance::Error::RefConflict { .. }) if if_not_exists => Ok(()),
        Err(lance::Error::RefConflict { .. }) => plan_err!("tag '{name}' already exists"),
        created => created.at(dataset.uri()),
    }
}

pub(super) async fn drop_tag(dataset: &Dataset, name: &str, if_exists: bool) -> Result<()> {
    match dataset.tags().delete(name).await {
        Err(lance::Error::RefNotFound { .. }) if if_exists => Ok(()),
        Err(lance::Error::RefNotFound { .. }) => plan_err!("tag '{name}' does not exist"),
        deleted => deleted.at(dataset.uri()),
    }
}

/// Adds a version with the rows, columns and indexes of an old one.
pub(super) async fn restore(
    state: &SessionState,
    table: &LanceTableProvider,
    clause: &ast::TableVersion,
) -> Result<()> {
    let old = dataset_at(state, table, clause).await?;
    if old.manifest().branch != table.table().opened().manifest().branch {
        return plan_err!("{clause} is on another branch");
    }
    let target = Target::for_change(
        Arc::clone(table.table().opened()),
        &LanceOptions::of(state.config_options()),
        false,
    )
    .await?;
    transaction::commit(
        &target,
        &mut Restore(old.version_id()),
        StagedFiles::new(&target),
    )
    .await
    .map(|_| ())
}

struct Restore(u64);

impl Change for Restore {
    fn operation<'a>(
        &'a mut self,
        _: Option<&'a Arc<Dataset>>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move { Ok(Some(Operation::Restore { version: self.0 })) })
    }
}
