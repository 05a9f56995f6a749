//! Opens the table that a definition describes, first making it, empty, if it does not exist.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::catalog::Session;
use datafusion::common::{Result, plan_err};
use lance::Dataset;

use crate::error::{Error, without_credentials};
use crate::options::{LanceOptions, Settings, TableOptions};
use crate::table::stores::Location;
use crate::table::{TableDefinition, primary_key, sql_field, storable_field};
use crate::transaction::{
    Insertion, Mode, Request, Target, WriteTransaction, check_kept_definition,
};

/// A definition without columns only opens.
pub(crate) async fn open_or_create(
    session: &dyn Session,
    uri: &str,
    definition: &TableDefinition,
) -> Result<Arc<Dataset>> {
    let options = TableOptions::parse(&definition.options)?;
    let location = Location::resolve(uri, &options.storage, Some(session.runtime_env())).await?;
    let session = LanceOptions::of(session.config_options());
    let mut existing = location.open().await?;
    if existing.is_none() && !definition.schema.fields().is_empty() {
        let target = Target::plan(Request {
            location: location.clone(),
            dataset: None,
            mode: Mode::Create,
            definition,
            session: &session,
            params: None,
            read: None,
        });
        let target = target.await?;
        let empty = Insertion::fresh(&target, vec![]);
        match WriteTransaction::begin(&target).commit(Ok(empty)).await {
            // Whoever was first may have made the very table that is wanted.
            Err(error) if Error::is_conflict(&error) => {
                existing = location.open().await?;
            }
            created => return created.map(|(dataset, _)| dataset),
        }
    }
    let Some(table) = existing else {
        let uri = without_credentials(uri);
        return plan_err!("there is no Lance table at {uri}; list its columns to create one");
    };
    check_matches(&table, definition, &options, &session)?;
    Ok(table)
}

/// Refuses a definition that says anything about `table` that is not so.
fn check_matches(
    table: &Dataset,
    definition: &TableDefinition,
    options: &TableOptions,
    session: &LanceOptions,
) -> Result<()> {
    let uri = without_credentials(table.uri());
    let version = table.manifest.data_storage_format.lance_file_format();
    check_kept_definition(table, definition, options, version)?;
    if !definition.primary_key.is_empty() && definition.primary_key != primary_key(table.schema()) {
        return plan_err!("{uri} exists with another primary key");
    }
    let (declared, stored) = (definition.schema.fields(), Schema::from(table.schema()));
    let names =
        |schema: &Schema| Vec::from_iter(schema.fields().iter().map(|field| field.name().clone()));
    if !declared.is_empty() && names(&definition.schema) != names(&stored) {
        let names = names(&stored).join(", ");
        return plan_err!("{uri} exists with the columns ({names}); list those, or none");
    }
    for (declared, stored) in declared.iter().zip(&table.schema().fields) {
        let shown = sql_field(stored, true);
        let types = [
            declared.data_type().clone(),
            storable_field(declared, version)?.data_type().clone(),
        ];
        if !types
            .iter()
            .any(|t| t.equals_datatype(shown.data_type()) || t.equals_datatype(&stored.data_type()))
        {
            let (name, data_type) = (&stored.name, shown.data_type());
            return plan_err!("{uri} exists, and its column \"{name}\" has type {data_type}");
        }
    }
    let mut current = Settings::new(session, Some(table.config()))?;
    current.file_version = Some(version.to_selector());
    current.stable_row_ids = table.manifest.uses_stable_row_ids();
    match current.first_difference(options)? {
        Some(key) => plan_err!(
            "{uri} exists with another value of option '{key}', which is set when a table is created"
        ),
        None => Ok(()),
    }
}
