//! A table's columns while `ALTER TABLE` changes them.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{
    Column, DFSchema, ScalarValue, internal_datafusion_err, plan_datafusion_err, plan_err,
};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, ExprSchemable, lit};
use datafusion::sql::sqlparser::ast::{self, ColumnDef, ColumnOption, Ident};
use lance::Dataset;
use lance::datatypes::{Field as LanceField, Schema};
use lance::index::DatasetIndexExt;
use lance_file::version::ConcreteFileVersion;
use lance_table::format::Fragment;

use super::fill::NewColumn;
use crate::error::At;
use crate::sql::expressions;
use crate::sql::parse::ColumnChange;
use crate::table::check_column_count;
use crate::table::{Table, storable_field};

pub(super) struct SchemaUpdate<'a> {
    state: &'a SessionState,
    dataset: &'a Dataset,
    /// The columns before the statement, which is what its expressions see.
    before: DFSchema,
    columns: Vec<PendingColumn>,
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
    pub(super) fn of(state: &'a SessionState, table: &'a Table) -> Result<Self> {
        let dataset = table.opened();
        let columns = dataset
            .schema()
            .fields
            .iter()
            .cloned()
            .map(PendingColumn::Kept)
            .collect();
        Ok(Self {
            state,
            dataset,
            before: DFSchema::try_from(Arc::clone(table.schema()))?,
            columns,
        })
    }

    fn file_version(&self) -> ConcreteFileVersion {
        self.dataset
            .manifest()
            .data_storage_format
            .lance_file_format()
    }

    fn position(&self, column: &Ident) -> Option<usize> {
        let name = expressions::name(self.state, column.clone());
        self.columns.iter().position(|column| column.name() == name)
    }

    /// The position and field of a column that the table had before the statement.
    fn kept(&self, column: &Ident) -> Result<(usize, LanceField)> {
        let at = self.position(column);
        let at =
            at.ok_or_else(|| plan_datafusion_err!("the table has no column '{}'", column.value))?;
        match &self.columns[at] {
            PendingColumn::Kept(field) => Ok((at, field.clone())),
            PendingColumn::New(_) => plan_err!(
                "column '{}' is changed twice; use two statements",
                column.value
            ),
        }
    }

    fn unused(&self, column: &Ident) -> Result<String> {
        match self.position(column) {
            Some(at) => plan_err!("column '{}' already exists", self.columns[at].name()),
            None => Ok(expressions::name(self.state, column.clone())),
        }
    }

    pub(super) async fn apply(&mut self, change: ColumnChange) -> Result<()> {
        match change {
            ColumnChange::Add {
                column,
                if_not_exists: true,
            } if self.position(&column.name).is_some() => {}
            ColumnChange::Add { column, .. } => self.add(column).await?,
            ColumnChange::Drop {
                column,
                if_exists: true,
            } if self.position(&column).is_none() => {}
            ColumnChange::Drop { column, .. } => {
                let (at, field) = self.kept(&column)?;
                refuse_if_key(&field, "dropped")?;
                self.columns.remove(at);
            }
            ColumnChange::Rename { column, to } => {
                let (at, mut field) = self.kept(&column)?;
                field.name = self.unused(&to)?;
                // Only the name is in question.
                storable_field(
                    &Field::new(&field.name, DataType::Int32, true),
                    self.file_version(),
                )?;
                self.columns[at] = PendingColumn::Kept(field);
            }
            ColumnChange::SetNullable { column, nullable } => {
                let (at, mut field) = self.kept(&column)?;
                if nullable {
                    refuse_if_key(&field, "made nullable")?;
                }
                field.nullable = nullable;
                self.columns[at] = PendingColumn::Kept(field);
            }
            ColumnChange::Retype { column, to, using } => {
                self.retype(column, to, using.map(|using| *using)).await?
            }
        }
        Ok(())
    }

    async fn field_of(&self, column: ColumnDef) -> Result<FieldRef> {
        let schema = expressions::schema(self.state, vec![column]).await?;
        schema
            .fields()
            .first()
            .cloned()
            .ok_or_else(|| internal_datafusion_err!("a column has no field"))
    }

    fn new_column(&self, field: &Field, value: Expr) -> Result<PendingColumn> {
        let value = value.cast_to(field.data_type(), &self.before)?;
        Ok(PendingColumn::New(NewColumn {
            field: storable_field(field, self.file_version())?,
            value,
        }))
    }

    async fn add(&mut self, mut column: ColumnDef) -> Result<()> {
        self.unused(&column.name)?;
        check_column_count(self.columns.len() + 1)?;
        let mut value = None;
        for given in &column.options {
            match &given.option {
                ColumnOption::Null | ColumnOption::NotNull => {}
                ColumnOption::Default(expr) => {
                    value = Some(expressions::plan(self.state, expr.clone(), &self.before)?)
                }
                other => {
                    return plan_err!("column {}: ADD COLUMN does not take {other}", column.name);
                }
            }
        }
        column
            .options
            .retain(|given| given.option == ColumnOption::NotNull);
        let field = self.field_of(column).await?;
        let value = match value {
            Some(value) => value,
            None => lit(ScalarValue::try_new_null(field.data_type())?),
        };
        self.columns.push(self.new_column(&field, value)?);
        Ok(())
    }

    async fn retype(
        &mut self,
        name: Ident,
        data_type: ast::DataType,
        using: Option<ast::Expr>,
    ) -> Result<()> {
        let (at, old) = self.kept(&name)?;
        let field = self
            .field_of(ColumnDef {
                name,
                data_type,
                options: Vec::new(),
            })
            .await?;
        let mut metadata = Field::from(&old).metadata().clone();
        metadata.retain(|key, _| {
            !key.starts_with("ARROW:extension") && !key.starts_with("lance-encoding")
        });
        metadata.extend(field.metadata().clone());
        let field = Field::clone(&field)
            .with_nullable(old.nullable)
            .with_metadata(metadata);
        if using.is_none()
            && storable_field(&field, self.file_version())?.data_type() == &old.data_type()
        {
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
            Some(using) => expressions::plan(self.state, using, &self.before)?,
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
