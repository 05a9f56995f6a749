//! Commits rows in the same version as the columns that they bring.
//!
//! Of Lance 14's operations only `Merge` adds columns and keeps the indexes, and it can neither
//! remove a fragment nor add one whose rows keep their ids. So the change to the rows is first applied
//! to a copy of the manifest in memory. On top of that copy, a `Merge` that lists the result is
//! valid, and other Lance writers see a change of columns, which is what they must conflict with.

use std::sync::Arc;

use datafusion::common::{Result, internal_err};
use lance::Dataset;
use lance::dataset::rowids::load_spilled_row_lineage;
use lance::dataset::transaction::{Operation, Transaction, TransactionBuilder, UpdateMode};
use lance_core::datatypes::Schema;
use lance_table::format::{Manifest, ManifestBuildConfig};

use crate::error::At;

/// The transaction property that tells such a commit from one that only changes columns.
pub(super) const COMBINED_KEY: &str = "datafusion-lance:schema-evolution";

/// Whether `transaction` may have changed any row, though its operation does not say which.
pub(super) fn is_combined(transaction: &Transaction) -> bool {
    let properties = transaction.transaction_properties.as_ref();
    properties.is_some_and(|properties| properties.contains_key(COMBINED_KEY))
}

/// `dataset` as if it had the columns of `schema`. It is for Lance's writer and commit, not for scans.
pub(super) fn with_schema(dataset: &Dataset, schema: Schema) -> Dataset {
    let mut dataset = dataset.clone();
    let manifest = Arc::make_mut(&mut dataset.manifest);
    manifest.schema = schema;
    manifest.update_max_field_id();
    dataset
}

/// One operation that makes the change `rows` to `latest` and gives it `schema`, and the dataset
/// that Lance has to commit it on.
pub(super) async fn combine(
    latest: &Dataset,
    schema: Schema,
    rows: Option<Operation>,
) -> Result<(Operation, Dataset)> {
    let mut base = match rows {
        Some(Operation::Overwrite {
            fragments,
            config_upsert_values,
            initial_bases,
            ..
        }) => {
            let overwrite = Operation::Overwrite {
                fragments,
                schema,
                config_upsert_values,
                initial_bases,
            };
            return Ok((overwrite, latest.clone()));
        }
        _ => with_schema(latest, schema),
    };
    if let Some(rows) = rows {
        let changed = applied(&base, rows).await?;
        let manifest = Arc::make_mut(&mut base.manifest);
        manifest.schema = changed.schema;
        manifest.fragments = changed.fragments;
        manifest.max_fragment_id = changed.max_fragment_id;
        manifest.max_allocated_field_id = changed.max_allocated_field_id;
        manifest.next_row_id = changed.next_row_id;
    }
    let merge = Operation::Merge {
        fragments: base.fragments().to_vec(),
        schema: base.schema().clone(),
        preserves_nullability: true,
    };
    Ok((merge, base))
}

/// The manifest that `rows` makes of `dataset`, but for its indexes.
async fn applied(dataset: &Dataset, rows: Operation) -> Result<Manifest> {
    let (uri, manifest) = (dataset.uri(), dataset.manifest());
    let spilled_row_lineage = match &rows {
        Operation::Append { .. } | Operation::Delete { .. } => Arc::default(),
        Operation::Update {
            update_mode: Some(UpdateMode::RewriteRows),
            fields_modified,
            ..
        } if fields_modified.is_empty() => {
            let lineage = load_spilled_row_lineage(dataset, manifest.fragments.as_slice());
            Box::pin(lineage).await.at(uri)?
        }
        // The indexes are carried over as they are, so no value may change in place.
        other => return internal_err!("{} cannot also add columns", other.name()),
    };
    let config = ManifestBuildConfig {
        auto_set_feature_flags: true,
        timestamp_nanos: 0,
        use_stable_row_ids: manifest.uses_stable_row_ids(),
        use_legacy_format: None,
        storage_format: None,
        disable_transaction_file: false,
        migration_next_row_id: None,
        activate_non_reusable_field_ids: false,
        spilled_row_lineage,
    };
    let transaction = TransactionBuilder::new(manifest.version, rows).build();
    let built = transaction.build_manifest(Some(manifest), vec![], "", &config);
    Ok(built.at(uri)?.0)
}
