//! What a column's definition can say beyond DataFusion's SQL: any Arrow type, a comment, and the
//! metadata of its fields. With these, `SHOW CREATE TABLE` can spell the columns of other tools.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::sql::sqlparser::ast::{self, ColumnDef, ColumnOption, SqlOption};

use super::metadata::parse_metadata;
use super::types;
use crate::options::COMMENT_KEY;

/// The parts of one definition that DataFusion does not plan.
#[derive(Default)]
pub(super) struct Extras {
    data_type: Option<DataType>,
    /// By the name of the option that gives it.
    metadata: HashMap<String, HashMap<String, String>>,
}

/// Takes the extras out of `columns`, and leaves what DataFusion can plan.
pub(super) fn take_extras(columns: &mut [ColumnDef]) -> Result<Vec<Extras>> {
    let extras = columns.iter_mut().map(Extras::take);
    let extras = extras.collect::<Result<Vec<_>>>()?;
    types::check_arrow_row(extras.iter().filter_map(|extras| extras.data_type.as_ref()))?;
    Ok(extras)
}

/// Puts them into the schema that DataFusion planned.
pub(super) fn with_extras(schema: &Schema, extras: Vec<Extras>) -> Result<SchemaRef> {
    let fields = schema.fields().iter().zip(extras);
    let fields = fields.map(|(field, extras)| extras.apply(field));
    Ok(Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?)))
}

impl Extras {
    fn take(column: &mut ColumnDef) -> Result<Self> {
        let (mut extras, mut comment, name) = (Self::default(), None, &column.name);
        if let ast::DataType::Custom(kind, arguments) = &column.data_type
            && kind.to_string().eq_ignore_ascii_case("arrow")
        {
            let [text] = arguments.as_slice() else {
                return plan_err!("column {name}: ARROW takes one string, as in ARROW('Float16')");
            };
            types::check_arrow_type(text)?;
            let parsed = text.parse::<DataType>();
            let parsed = parsed.map_err(|error| plan_datafusion_err!("column {name}: {error}"));
            extras.data_type = Some(parsed?);
            column.data_type = ast::DataType::Boolean;
        }
        for given in &column.options {
            match &given.option {
                ColumnOption::Comment(text) if comment.is_none() => comment = Some(text.clone()),
                ColumnOption::Comment(_) => return plan_err!("column {name} has two comments"),
                ColumnOption::Options(options) => {
                    options.iter().try_for_each(|option| extras.add(option))?
                }
                _ => {}
            }
        }
        if let Some(text) = comment {
            let own = extras.metadata.entry(metadata_option("")).or_default();
            own.insert(COMMENT_KEY.to_owned(), text);
        }
        Ok(extras)
    }

    fn add(&mut self, option: &SqlOption) -> Result<()> {
        if let SqlOption::KeyValue { key, value } = option
            && let ast::Expr::Value(value) = value
            && let Some(text) = value.value.clone().into_string()
        {
            let key = match key.quote_style {
                Some(_) => key.value.clone(),
                None => key.value.to_lowercase(),
            };
            if !key.ends_with(&metadata_option("")) {
                return plan_err!("a column has no option {key}; it has metadata");
            }
            let metadata = parse_metadata(&key, &text)?;
            return match self.metadata.insert(key.clone(), metadata) {
                Some(_) => plan_err!("option {key} is given twice"),
                None => Ok(()),
            };
        }
        plan_err!("the OPTIONS of a column take metadata = 'a JSON object'")
    }

    fn apply(mut self, planned: &Field) -> Result<Field> {
        let mut field = planned.clone();
        if let Some(data_type) = self.data_type {
            field.set_data_type(data_type);
        }
        let field = edit_metadata(&field, "", &mut |option, metadata| {
            metadata.extend(self.metadata.remove(&option).unwrap_or_default());
        });
        match self.metadata.keys().min() {
            Some(option) => plan_err!(
                "column {} has no field for the option {option}",
                field.name()
            ),
            None => Ok(field),
        }
    }
}

/// The option for the metadata of the field at `path`, such as `a.b.`, or of the column itself.
fn metadata_option(path: &str) -> String {
    format!("{path}metadata")
}

/// Calls `edit` with the option's name and the metadata, for `field` and each field inside it.
pub(super) fn edit_metadata(
    field: &Field,
    path: &str,
    edit: &mut dyn FnMut(String, &mut HashMap<String, String>),
) -> Field {
    use DataType::*;
    let mut edited = field.clone();
    edit(metadata_option(path), edited.metadata_mut());
    let mut child = |child: &FieldRef| {
        let path = format!("{path}{}.", child.name());
        Arc::new(edit_metadata(child, &path, edit))
    };
    edited.with_data_type(match field.data_type() {
        List(item) => List(child(item)),
        LargeList(item) => LargeList(child(item)),
        FixedSizeList(item, size) => FixedSizeList(child(item), *size),
        Map(entries, sorted) => Map(child(entries), *sorted),
        Struct(fields) => Struct(fields.iter().map(child).collect()),
        other => other.clone(),
    })
}
