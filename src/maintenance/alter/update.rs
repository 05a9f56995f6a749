//! A table's columns while `ALTER TABLE` changes them.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::{
    Column, DFSchema, ScalarValue, TableReference, plan_datafusion_err, plan_err,
};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, ExprSchemable, cast, lit};
use lance::Dataset;
use lance::datatypes::{Field as LanceField, Schema};
use lance::index::DatasetIndexExt;
use lance_arrow::FieldExt;
use lance_arrow::json::{arrow_json_to_lance_json, is_json_field};
use lance_file::version::ConcreteFileVersion;
use lance_table::format::Fragment;

use super::fill::NewColumn;
use super::queried::QueriedTable;
use crate::error::At;
use crate::scan::ScanSource;
use crate::table::{Table, check_column_count, storable_field};

pub(crate) struct SchemaUpdate<'a> {
    pub(super) dataset: &'a Arc<Dataset>,
    before: DFSchema,
    columns: Vec<PendingColumn>,
    string_views: bool,
    /// Set if a value has a subquery.
    pub(super) queried: Option<QueriedTable>,
}

enum PendingColumn {
    Kept(LanceField),
    /// Added, or retyped.
    New(NewColumn),
}

impl PendingColumn {
    fn name(&self) -> &str {
        match self {
            Self::Kept(field) => &field.name,
            Self::New(new) => new.field.name(),
        }
    }
}

impl<'a> SchemaUpdate<'a> {
    pub(crate) fn of(table: &'a Table) -> Result<Self> {
        let dataset = table.opened();
        let columns = dataset
            .schema()
            .fields
            .iter()
            .cloned()
            .map(PendingColumn::Kept)
            .collect();
        Ok(Self {
            dataset,
            before: DFSchema::try_from(Arc::clone(table.schema()))?,
            columns,
            string_views: table.has_string_views(),
            queried: None,
        })
    }

    /// Lets the values of new columns have subqueries, in which the table is called `name`.
    pub(crate) fn compute_by_query(&mut self, name: TableReference) {
        let source = ScanSource::new(Arc::clone(self.dataset)).pinned_to(self.dataset);
        let source = source.with_string_views(self.string_views);
        self.queried = Some(QueriedTable { name, source });
    }

    fn file_version(&self) -> ConcreteFileVersion {
        self.dataset
            .manifest()
            .data_storage_format
            .lance_file_format()
    }

    /// The columns before the statement, which is what its expressions see.
    pub(crate) fn before(&self) -> &DFSchema {
        &self.before
    }

    pub(crate) fn has_column(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column.name() == name)
    }

    /// The position and field of a column that the table had before the statement.
    fn kept(&self, name: &str) -> Result<(usize, LanceField)> {
        let at = self.columns.iter().position(|column| column.name() == name);
        let at = at.ok_or_else(|| plan_datafusion_err!("the table has no column '{name}'"))?;
        match &self.columns[at] {
            PendingColumn::Kept(field) => Ok((at, field.clone())),
            PendingColumn::New(_) => {
                plan_err!("column '{name}' is changed twice; use two statements")
            }
        }
    }

    fn check_unused(&self, name: &str) -> Result<()> {
        if self.has_column(name) {
            return plan_err!("column '{name}' already exists");
        }
        Ok(())
    }

    pub(crate) fn drop_column(&mut self, name: &str) -> Result<()> {
        let (at, field) = self.kept(name)?;
        refuse_if_key(&field, "dropped")?;
        self.columns.remove(at);
        Ok(())
    }

    pub(crate) fn rename(&mut self, name: &str, to: String) -> Result<()> {
        let (at, mut field) = self.kept(name)?;
        self.check_unused(&to)?;
        // Checks that the name can be stored. The type does not matter.
        storable_field(&Field::new(&to, DataType::Int32, true), self.file_version())?;
        field.name = to;
        self.columns[at] = PendingColumn::Kept(field);
        Ok(())
    }

    pub(crate) fn set_nullable(&mut self, name: &str, nullable: bool) -> Result<()> {
        let (at, mut field) = self.kept(name)?;
        if nullable {
            refuse_if_key(&field, "made nullable")?;
        }
        field.nullable = nullable;
        self.columns[at] = PendingColumn::Kept(field);
        Ok(())
    }

    /// `field` as the files hold it: JSON as JSONB, and a blob in the form of their version.
    fn stored(&self, field: &Field) -> Result<Field> {
        use ConcreteFileVersion::{V1, V2_0, V2_1};
        let field = arrow_json_to_lance_json(&storable_field(field, self.file_version())?);
        if !field.is_blob() || matches!(self.file_version(), V1 | V2_0 | V2_1) {
            return Ok(field);
        }
        let mut blob = LanceField::try_from(&field).at(self.dataset.uri())?;
        blob.promote_blob_v2().at(self.dataset.uri())?;
        Ok(Field::from(&blob))
    }

    fn new_column(&self, field: &Field, value: Expr) -> Result<PendingColumn> {
        let value = match self.queried {
            // Its columns may have the table's name, which `before` lacks. The query checks the cast.
            Some(_) => cast(value, field.data_type().clone()),
            None => value.cast_to(field.data_type(), &self.before)?,
        };
        Ok(PendingColumn::New(NewColumn {
            field: self.stored(field)?,
            value,
        }))
    }

    /// Adds a column whose existing rows get `value`, or NULL.
    pub(crate) fn add(&mut self, field: &Field, value: Option<Expr>) -> Result<()> {
        self.check_unused(field.name())?;
        check_column_count(self.columns.len() + 1)?;
        let value = match value {
            Some(value) => value,
            None => lit(ScalarValue::try_new_null(field.data_type())?),
        };
        self.columns.push(self.new_column(field, value)?);
        Ok(())
    }

    /// Gives the column that `field` names its type, by a cast of `using` or of the old values.
    pub(crate) async fn retype(&mut self, field: &Field, using: Option<Expr>) -> Result<()> {
        let (at, old) = self.kept(field.name())?;
        let mut metadata = Field::from(&old).metadata().clone();
        metadata.retain(|key, _| {
            !key.starts_with("ARROW:extension") && !key.starts_with("lance-encoding")
        });
        metadata.extend(field.metadata().clone());
        let field = field
            .clone()
            .with_nullable(old.nullable)
            .with_metadata(metadata);
        let kind = |field: Field| {
            (
                is_json_field(&field),
                field.is_blob(),
                field.data_type().clone(),
            )
        };
        if using.is_none() && kind(self.stored(&field)?) == kind(Field::from(&old)) {
            return Ok(());
        }

        let indexes = self.dataset.load_indices().await.at(self.dataset.uri())?;
        let covers = |id: &i32| *id == old.id || old.field_by_id(*id).is_some();
        if let Some(index) = indexes.iter().find(|index| index.fields.iter().any(covers)) {
            return plan_err!(
                "column '{}' has the index '{}'; drop that first",
                old.name,
                index.name
            );
        }
        let value = match using {
            Some(using) => using,
            None => Expr::Column(Column::from_name(&self.original(&old).name)),
        };
        self.columns[at] = self.new_column(&field, value)?;
        Ok(())
    }

    /// A kept field as it was before the statement.
    fn original<'f>(&'f self, field: &'f LanceField) -> &'f LanceField {
        self.dataset.schema().field_by_id(field.id).unwrap_or(field)
    }

    fn kept_fields(&self) -> impl Iterator<Item = &LanceField> {
        self.columns.iter().filter_map(|column| match column {
            PendingColumn::Kept(field) => Some(field),
            PendingColumn::New(_) => None,
        })
    }

    pub(super) fn new_columns(&self) -> Vec<NewColumn> {
        let new = self.columns.iter().filter_map(|column| match column {
            PendingColumn::Kept(_) => None,
            PendingColumn::New(new) => Some(new.clone()),
        });
        new.collect()
    }

    pub(super) fn is_changed(&self) -> bool {
        !self.new_columns().is_empty() || !self.kept_fields().eq(&self.dataset.schema().fields)
    }

    /// Lance cannot read a fragment without a data file. If only columns that were added as NULLs
    /// would be left of one, the first of them is written out.
    pub(super) fn keep_a_file(&mut self) -> Result<()> {
        if self.columns.is_empty() {
            return plan_err!("a table needs at least one column; DROP TABLE removes it");
        }
        let kept = Schema {
            fields: self.kept_fields().cloned().collect(),
            ..Schema::default()
        };
        let ids: HashSet<i32> = kept.field_ids().into_iter().collect();
        let keeps_a_file = |fragment: &Fragment| {
            fragment
                .files
                .iter()
                .any(|file| file.fields.iter().any(|id| ids.contains(id)))
        };
        if let Some(first) = kept.fields.first()
            && self.new_columns().is_empty()
            && !self.dataset.fragments().iter().all(keeps_a_file)
        {
            let value = Expr::Column(Column::from_name(&self.original(first).name));
            self.columns[0] = PendingColumn::New(NewColumn {
                field: Field::from(first),
                value,
            });
        }
        Ok(())
    }

    /// The columns that become NOT NULL, by their names before the statement.
    pub(super) fn made_required(&self) -> Vec<String> {
        let required = self.kept_fields().filter(|field| !field.nullable);
        let originals = required.map(|field| self.original(field));
        originals
            .filter(|field| field.nullable)
            .map(|field| field.name.clone())
            .collect()
    }

    /// Whether files have to be written. A column that no file has reads as NULL, where Lance
    /// allows that.
    pub(super) fn needs_values(&self) -> bool {
        let can_be_absent = |new: &NewColumn| {
            matches!(&new.value, Expr::Literal(value, _) if value.is_null())
                && new.field.is_nullable()
                // A 2.0 file cannot hold a NULL struct, so those rows could never be written again.
                && !(self.file_version() == ConcreteFileVersion::V2_0 && matches!(new.field.data_type(), DataType::Struct(_)))
                && self.file_version() != ConcreteFileVersion::V1
                && self.kept_fields().count() == self.before.fields().len()
                && !self
                    .before
                    .has_column_with_unqualified_name(new.field.name())
        };
        !self.new_columns().iter().all(can_be_absent)
    }

    /// The new schema, given the fields of the new columns, in their order.
    pub(super) fn finish(&self, new_fields: Vec<LanceField>) -> Result<Schema> {
        let mut new_fields = new_fields.into_iter();
        let fields = self.columns.iter().filter_map(|column| match column {
            PendingColumn::Kept(field) => Some(field.clone()),
            PendingColumn::New(_) => new_fields.next(),
        });
        let schema = Schema {
            fields: fields.collect(),
            metadata: self.dataset.schema().metadata.clone(),
        };
        schema.validate().at(self.dataset.uri())?;
        schema.verify_primary_key().at(self.dataset.uri())?;
        Ok(schema)
    }
}

/// With a part of its key gone, an upsert would take different rows for the same.
fn refuse_if_key(field: &LanceField, change: &str) -> Result<()> {
    if field.is_unenforced_primary_key() {
        return plan_err!(
            "column '{}' is in the PRIMARY KEY, so it cannot be {change}",
            field.name
        );
    }
    field
        .children
        .iter()
        .try_for_each(|child| refuse_if_key(child, change))
}
