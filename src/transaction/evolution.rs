//! A write whose files have columns that its table lacks so far.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema as ArrowSchema};
use datafusion::common::{Result, plan_err};
use lance::Dataset;
use lance_core::datatypes::{Field, Schema};
use lance_file::version::ConcreteFileVersion;

use super::conflict::check_schema;
use super::target::{Target, lance_schema};
use crate::error::{At, Error};
use crate::options::TableOptions;
use crate::table::{TableDefinition, check_column_count};

impl Target {
    /// This write, which also adds those of `columns` that the table does not have.
    pub(crate) async fn with_new_columns(
        self: Arc<Self>,
        columns: &[FieldRef],
    ) -> Result<Arc<Self>> {
        let is_new = |column: &&FieldRef| self.schema.index_of(column.name()).is_err();
        let new = Vec::from_iter(columns.iter().filter(is_new).cloned());
        let Some(table) = self.dataset.as_ref().filter(|_| !new.is_empty()) else {
            return Ok(self);
        };
        check_column_count(self.schema.fields().len() + new.len())?;
        let version = self.file_version;
        let new = TableDefinition::new(Arc::new(ArrowSchema::new(new)))
            .stored_schema(&TableOptions::default(), version)?;
        for column in new.fields() {
            let is_struct = matches!(column.data_type(), DataType::Struct(_));
            if version == ConcreteFileVersion::V1
                || version == ConcreteFileVersion::V2_0 && is_struct
            {
                return plan_err!(
                    "cannot add column \"{}\": files of data_storage_version {version} could not \
                     hold NULL for the rows that lack it",
                    column.name()
                );
            }
        }
        let mut new = Box::pin(lance_schema(&self.location, new, version)).await?;
        new.try_reassign_field_ids(Some(table.manifest.max_field_id()))
            .at(self.uri())?;
        let mut spec = self.spec.clone();
        spec.new_columns = new.fields.len();
        spec.schema.fields.extend(new.fields);
        let (location, dataset) = (self.location.clone(), self.dataset.clone());
        Self::new(spec, location, dataset, self.params.clone())
    }

    /// The schema that `latest` needs for the files of this write, if that is not the one it has.
    /// A conflict if there is none in which they would mean the same.
    pub(super) fn evolved_schema(&self, latest: &Dataset) -> Result<Option<Schema>> {
        let staged = &self.spec.schema;
        let first_new = staged.fields.len().saturating_sub(self.spec.new_columns);
        let new = staged.fields.get(first_new..).unwrap_or_default();
        let mut schema = latest.schema().clone();
        // Another load may have added the very same columns.
        match check_schema(self.uri(), staged, &schema) {
            Err(_) if !new.is_empty() => {}
            checked => return checked.map(|()| None),
        }
        let max_id = latest.manifest.max_field_id();
        let is_taken = |field: &Field| {
            field.id <= max_id || schema.fields.iter().any(|other| other.name == field.name)
        };
        if new.iter().any(is_taken) {
            let why = "another writer changed the columns during this write; run it again";
            return Err(Error::conflict(self.uri(), why));
        }
        schema.fields.extend_from_slice(new);
        check_schema(self.uri(), staged, &schema).map(|()| Some(schema))
    }
}
