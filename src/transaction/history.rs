//! Questions that a commit asks of the versions since its write was planned.

use std::sync::Arc;

use datafusion::common::Result;
use lance::Dataset;
use lance_core::datatypes::{Field, Schema};

use super::spec::ReadVersion;
use crate::error::{At, Error};

/// An older version of `latest`, or `None` if it has been cleaned up.
pub(crate) async fn version_of(
    latest: &Arc<Dataset>,
    version: u64,
) -> Result<Option<Arc<Dataset>>> {
    use lance::Error::{DatasetNotFound, NotFound, VersionNotFound};
    if latest.manifest.version == version {
        return Ok(Some(Arc::clone(latest)));
    }
    match Box::pin(latest.checkout_version(version)).await {
        Ok(dataset) => Ok(Some(Arc::new(dataset))),
        Err(DatasetNotFound { .. } | NotFound { .. } | VersionNotFound { .. }) => Ok(None),
        Err(error) => Err(error).at(latest.uri()),
    }
}

/// Whether the transaction named `id` made this version.
pub(crate) fn was_made_by(dataset: &Dataset, id: &str) -> bool {
    (dataset.manifest.transaction_file.as_ref()).is_some_and(|name| name.contains(id))
}

/// Fails unless `latest` descends from `basis`. Returns that version if it is still there.
pub(crate) async fn check_same_table(
    uri: &str,
    basis: ReadVersion,
    latest: Option<&Arc<Dataset>>,
) -> Result<Option<Arc<Dataset>>> {
    let Some(latest) = latest else {
        return Err(Error::conflict(uri, "the table was removed"));
    };
    if latest.manifest.version >= basis.version {
        let found = version_of(latest, basis.version).await?;
        if found
            .as_ref()
            .is_none_or(|found| ReadVersion::of(found) == basis)
        {
            return Ok(found);
        }
    }
    Err(Error::conflict(
        uri,
        "the table was removed and created again",
    ))
}

/// Fails if rows or columns differ between the version that a write `read` and `latest`.
pub(crate) fn check_unchanged(uri: &str, read: Option<&Dataset>, latest: &Dataset) -> Result<()> {
    let same = |read: &Dataset| {
        read.fragments() == latest.fragments()
            && same_fields(&read.schema().fields, &latest.schema().fields)
    };
    if read.is_some_and(same) {
        return Ok(());
    }
    let why = "another writer changed the table after this statement read it; run it again";
    Err(Error::conflict(uri, why))
}

/// Fails unless files written with `staged` mean the same under `current`. Field ids are reused
/// after a column is dropped, so a matching id alone proves nothing.
pub(crate) fn check_schema(uri: &str, staged: &Schema, current: &Schema) -> Result<()> {
    let has = |schema: &Schema, field: &Field| schema.fields.iter().any(|f| f.id == field.id);
    let kept = |field: &&Field| current.fields.iter().any(|now| fits(field, now));
    let changed = staged.fields.iter().find(|field| !kept(field));
    let required = || (current.fields.iter()).find(|now| !now.nullable && !has(staged, now));
    match changed.or_else(required) {
        Some(field) => Err(Error::conflict(
            uri,
            format!(
                "another writer changed column \"{}\" during this write",
                field.name
            ),
        )),
        None => Ok(()),
    }
}

pub(crate) fn same_fields(left: &[Field], right: &[Field]) -> bool {
    left.len() == right.len()
        && left
            .iter()
            .zip(right)
            .all(|(l, r)| fits(l, r) && fits(r, l))
}

fn fits(staged: &Field, current: &Field) -> bool {
    let mut children = staged.children.iter().zip(&current.children);
    (staged.id, &staged.name, &staged.logical_type)
        == (current.id, &current.name, &current.logical_type)
        && (current.nullable || !staged.nullable)
        && staged.children.len() == current.children.len()
        && children.all(|(staged, current)| fits(staged, current))
}
