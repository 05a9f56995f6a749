//! One table's schema from its files' columns, which are matched by name.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::{exec_datafusion_err, plan_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use indexmap::IndexMap;

use super::convert::{Conversion, convert};
use super::widen::{widen, widen_field};

/// The same as a table's limit. Planning time grows with the square of the column count.
const MAX_COLUMNS: usize = 10_000;

/// The columns of the files seen so far, in the order of their first appearance.
#[derive(Default)]
pub(super) struct Columns(IndexMap<String, Column>);

struct Column {
    field: FieldRef,
    conversion: Conversion,
    /// How many files have the column.
    files: usize,
    /// Each type that it has in some file, with the first such file.
    origins: Vec<(DataType, String)>,
}

impl Columns {
    /// Adds columns of `file`. One that `declared` names gets that type.
    pub(super) fn add(
        &mut self,
        file: &str,
        fields: &Fields,
        declared: &IndexMap<String, DataType>,
    ) -> Result<()> {
        let mut names = HashSet::new();
        for field in fields {
            let (name, own) = (field.name(), field.data_type());
            if !names.insert(name) {
                return plan_err!("{file} has two columns named {name:?}");
            }
            let column = self.0.entry(name.clone()).or_insert_with(|| {
                let (field, conversion) = match declared.get(name) {
                    Some(given) => (Field::new(name, given.clone(), true), Conversion::Cast),
                    None => (field.as_ref().clone(), Conversion::Exact),
                };
                Column {
                    field: Arc::new(field),
                    conversion,
                    files: 0,
                    origins: Vec::new(),
                }
            });
            column.files += 1;
            match column.conversion {
                Conversion::Cast => check_cast(file, name, own, column.field.data_type())?,
                Conversion::Exact => {
                    let widened = widen_field(&column.field, field);
                    column.field = widened.ok_or_else(|| column.clash(file, own))?;
                }
            }
            if column.origins.iter().all(|(seen, _)| seen != own) {
                column.origins.push((own.clone(), file.to_owned()));
            }
        }
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The schema of a table of `files` files.
    pub(super) fn schema(&self, files: usize) -> Result<SchemaRef> {
        let field = |column: &Column| {
            let is_nullable = column.field.is_nullable() || column.files < files;
            column.field.as_ref().clone().with_nullable(is_nullable)
        };
        let schema = Schema::new(self.0.values().map(field).collect::<Fields>());
        match schema.flattened_fields().len() {
            ..=MAX_COLUMNS => Ok(Arc::new(schema)),
            count => plan_err!(
                "the table has {count} columns, nested ones included; the limit is {MAX_COLUMNS}"
            ),
        }
    }

    /// A note on the first two columns of different files that were probably meant to be one.
    pub(super) fn near_duplicate(&self, files: usize) -> Option<String> {
        let mut seen = HashMap::new();
        for (name, column) in self.0.iter().filter(|(_, column)| column.files < files) {
            let (_, file) = column.origins.first()?;
            if let Some((other, other_file)) = seen.insert(name.to_lowercase(), (name, file)) {
                return Some(format!(
                    "{other:?} in {other_file} and {name:?} in {file} are two columns, because \
                     their names differ in case"
                ));
            }
        }
        None
    }

    /// Converts `values`, which are `file`'s, to the table's type for the column `name`.
    pub(super) fn convert(&self, file: &str, name: &str, values: &ArrayRef) -> Result<ArrayRef> {
        let Some(column) = self.0.get(name) else {
            return Err(exec_datafusion_err!("{file}: no column {name:?}"));
        };
        let (own, to) = (values.data_type(), column.field.data_type());
        convert(values, to, column.conversion).map_err(|error| {
            let mut others = column.origins.iter().filter(|(other, _)| other != own);
            let widest = others.clone().find(|(other, _)| other == to);
            match (column.conversion, widest.or_else(|| others.next())) {
                (Conversion::Exact, Some((other, other_file))) => exec_datafusion_err!(
                    "column {name:?} is {own} in {file} and {other} in {other_file}, and {to} \
                     cannot hold its values: {error}; {USE_TYPES}"
                ),
                _ => exec_datafusion_err!("{file}: column {name:?} is not {to}: {error}"),
            }
        })
    }
}

const USE_TYPES: &str = "for Parquet, choose one with read_parquet's option types";

impl Column {
    fn clash(&self, file: &str, own: &DataType) -> DataFusionError {
        let name = self.field.name();
        let clashing = self.origins.iter().find(|(t, _)| widen(t, own).is_none());
        // Three types may clash though no two of them do.
        let (other, other_file) = match clashing.or(self.origins.last()) {
            Some((other, other_file)) => (other, other_file.as_str()),
            None => (own, file),
        };
        plan_datafusion_err!(
            "column {name:?} is {other} in {other_file} and {own} in {file}, and no type holds \
             both without loss; {USE_TYPES}"
        )
    }
}

/// Fails if no value of `from` can be cast to `to`.
pub(super) fn check_cast(file: &str, column: &str, from: &DataType, to: &DataType) -> Result<()> {
    match convert(&new_empty_array(from), to, Conversion::Cast) {
        Ok(_) => Ok(()),
        Err(_) => plan_err!("{file}: column {column:?} is {from}, which cannot be cast to {to}"),
    }
}
