//! What a statement says about the table that it creates, and the schema that stores it.

use std::collections::{HashMap, HashSet};
use std::fmt;

use arrow::compute::SortOptions;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{Result, plan_err};
use lance_core::datatypes::{LANCE_UNENFORCED_PRIMARY_KEY, LANCE_UNENFORCED_PRIMARY_KEY_POSITION};
use lance_file::version::ConcreteFileVersion;

use super::field_metadata::drop_blob_encoding;
use super::layout::{Layout, PartitionTerm, column_named, parse_order, parse_terms};
use super::types::storable_field;
use crate::options::TableOptions;

const MAX_COLUMNS: usize = 10_000;

#[derive(Clone)]
pub(crate) struct TableDefinition {
    pub(crate) schema: SchemaRef,
    pub(crate) primary_key: Vec<String>,
    pub(crate) partitioned_by: Vec<PartitionTerm>,
    pub(crate) order: Vec<(String, SortOptions)>,
    pub(crate) options: HashMap<String, String>,
}

impl fmt::Debug for TableDefinition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The options may hold credentials.
        let mut shown = f.debug_struct("TableDefinition");
        shown.field("schema", &self.schema).finish_non_exhaustive()
    }
}

impl TableDefinition {
    pub(crate) fn new(schema: SchemaRef) -> Self {
        Self {
            schema,
            primary_key: vec![],
            partitioned_by: vec![],
            order: vec![],
            options: HashMap::new(),
        }
    }

    /// Sets the partitioning from the terms that DataFusion passes on as text.
    pub(crate) fn partition_by(&mut self, terms: &[String]) -> Result<()> {
        let terms = terms.iter();
        let terms = terms.map(|term| PartitionTerm::from_text(term, &self.schema));
        self.partitioned_by = terms.collect::<Result<_>>()?;
        Ok(())
    }

    /// The options to send to another process. Storage options are left out: they hold credentials.
    pub(crate) fn options_without_storage(&self) -> Result<HashMap<String, String>> {
        Ok(TableOptions::parse(&self.options)?
            .write
            .into_iter()
            .collect())
    }

    /// The layout that the clauses and the options together declare for columns of `schema`.
    pub(crate) fn layout(&self, schema: &Schema, options: &TableOptions) -> Result<Layout> {
        let (mut terms, mut order) = (self.partitioned_by.clone(), self.order.clone());
        if let Some(list) = options.write.get("partitioned_by") {
            terms.extend(parse_terms(list)?);
        }
        if let Some(list) = options.write.get("order_by") {
            order.extend(parse_order(list)?);
        }
        Layout::declare(schema, &terms, &order)
    }

    /// The schema to store. It has this definition's key and layout, whatever the metadata of the
    /// input's fields says.
    pub(crate) fn stored_schema(
        &self,
        options: &TableOptions,
        version: ConcreteFileVersion,
    ) -> Result<Schema> {
        let mut fields: Vec<Field> = vec![];
        let mut names = HashSet::new();
        for field in self.schema.fields() {
            if !names.insert(field.name()) {
                return plan_err!(
                    "two columns are named \"{}\"; rename one with AS",
                    field.name()
                );
            }
            let mut field = storable_field(field, version)?;
            field.metadata_mut().remove(LANCE_UNENFORCED_PRIMARY_KEY);
            field
                .metadata_mut()
                .remove(LANCE_UNENFORCED_PRIMARY_KEY_POSITION);
            fields.push(field);
        }
        if fields.is_empty() {
            return plan_err!("a Lance table needs at least one column");
        }
        for (position, name) in (1..).zip(&self.primary_key) {
            let field = &mut fields[column_named(&self.schema, name, "make a key of")?];
            if field.data_type().is_nested() || field.data_type().is_null() {
                let data_type = field.data_type();
                return plan_err!("cannot make a key of column \"{name}\" of type {data_type}");
            }
            field.set_nullable(false);
            drop_blob_encoding(field);
            field.metadata_mut().extend([
                (LANCE_UNENFORCED_PRIMARY_KEY.to_owned(), "true".to_owned()),
                (
                    LANCE_UNENFORCED_PRIMARY_KEY_POSITION.to_owned(),
                    format!("{position}"),
                ),
            ]);
        }
        let layout = self.layout(&Schema::new(fields.clone()), options)?;
        // Rows cannot be compared or hashed by a blob, so such a column is stored as plain bytes.
        for column in layout.projected().1 {
            drop_blob_encoding(&mut fields[column]);
        }
        layout.store(&mut fields)?;
        Ok(Schema::new_with_metadata(
            fields,
            self.schema.metadata().clone(),
        ))
    }
}

/// The names of a table's key columns, in key order.
pub(crate) fn primary_key(schema: &lance_core::datatypes::Schema) -> Vec<String> {
    let key = schema.unenforced_primary_key().into_iter();
    let path = |field: &lance_core::datatypes::Field| match field.parent_id {
        ..0 => field.name.clone(),
        _ => schema.field_path(field.id).unwrap_or_default(),
    };
    key.map(path).collect()
}

pub(crate) fn check_column_count(count: usize) -> Result<()> {
    if count > MAX_COLUMNS {
        return plan_err!("{count} columns are too many; the limit is {MAX_COLUMNS}");
    }
    Ok(())
}
