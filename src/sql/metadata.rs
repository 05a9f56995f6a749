//! Runs the statements that describe a table, or change what is said about it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::Schema;
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use lance::Dataset;

use super::expressions;
use super::functions::describe_history;
use super::parse::MetadataAction;
use crate::LanceTableProvider;
use crate::maintenance::{detail, primary_key, properties};
use crate::options::{self, COMMENT_KEY, Property};
use crate::table::TableDefinition;

/// The option of `CREATE TABLE` that gives the metadata of the Arrow schema, as a JSON object.
pub(super) const SCHEMA_METADATA: &str = "schema_metadata";

impl MetadataAction {
    /// The name of the statement, if it changes the table.
    pub(super) fn writing_statement(&self) -> Option<&'static str> {
        match self {
            Self::DescribeHistory { .. }
            | Self::DescribeDetail
            | Self::ShowProperties(_)
            | Self::ShowComments => None,
            Self::SetProperties(_) | Self::UnsetProperties { .. } | Self::AddPrimaryKey(_) => {
                Some("ALTER TABLE")
            }
            Self::Comment { .. } => Some("COMMENT ON"),
        }
    }

    /// Whether it can turn on or tighten the automatic cleanup, which removes data as VACUUM does.
    pub(super) fn can_remove_data(&self) -> bool {
        let is_cleanup = |key: &String| key.to_lowercase().contains("cleanup");
        match self {
            Self::SetProperties(pairs) => pairs.iter().any(|(key, _)| is_cleanup(key)),
            Self::UnsetProperties { keys, .. } => keys.iter().any(is_cleanup),
            _ => false,
        }
    }
}

/// `table` must have been opened at its latest version, unless it is pinned.
pub(super) async fn run(
    state: &SessionState,
    table: &LanceTableProvider,
    action: MetadataAction,
) -> Result<Option<RecordBatch>> {
    let (dataset, session) = (table.table().opened(), &table.source().options(state));
    match action {
        MetadataAction::DescribeHistory { limit } => {
            let limit = limit.and_then(|limit| usize::try_from(limit).ok());
            return describe_history(dataset, limit).await.map(Some);
        }
        MetadataAction::DescribeDetail => return detail::describe(dataset).await.map(Some),
        MetadataAction::ShowProperties(key) => return show_properties(dataset, key).map(Some),
        MetadataAction::ShowComments => return show_comments(dataset).map(Some),
        MetadataAction::SetProperties(pairs) => properties::set(dataset, session, pairs).await?,
        MetadataAction::UnsetProperties { keys, if_exists } => {
            properties::unset(dataset, session, keys, if_exists).await?
        }
        MetadataAction::Comment { column, text } => {
            let column = column.map(|column| expressions::name(state, column));
            properties::comment(dataset, session, column, text).await?
        }
        MetadataAction::AddPrimaryKey(columns) => {
            let columns = columns.into_iter();
            let columns = columns
                .map(|column| expressions::name(state, column))
                .collect();
            primary_key::add(state, table.source(), columns).await?
        }
    }
    Ok(None)
}

fn show_properties(dataset: &Dataset, key: Option<String>) -> Result<RecordBatch> {
    let mut all = options::properties(dataset.config());
    if let Some(key) = key {
        let wanted = Property::named(&key)?;
        all.retain(|shown, _| Property::named(shown).is_ok_and(|found| found == wanted));
        if all.is_empty() {
            return plan_err!("the table has no property '{key}'");
        }
    }
    let keys: ArrayRef = Arc::new(StringArray::from_iter_values(all.keys()));
    let values: ArrayRef = Arc::new(StringArray::from_iter_values(all.values()));
    Ok(RecordBatch::try_from_iter([
        ("key", keys),
        ("value", values),
    ])?)
}

/// A row for the table, and one for each column.
fn show_comments(dataset: &Dataset) -> Result<RecordBatch> {
    let (mut names, mut comments) = (vec![None], vec![dataset.config().get(COMMENT_KEY)]);
    for field in &dataset.schema().fields {
        names.push(Some(&field.name));
        comments.push(field.metadata.get(COMMENT_KEY));
    }
    let texts = |texts: Vec<Option<&String>>| -> ArrayRef {
        Arc::new(texts.into_iter().collect::<StringArray>())
    };
    Ok(RecordBatch::try_from_iter_with_nullable([
        ("column_name", texts(names), true),
        ("comment", texts(comments), true),
    ])?)
}

/// Adds the properties of a `CREATE TABLE` to its options, and the schema's metadata to its schema.
pub(super) fn declare(
    definition: &mut TableDefinition,
    properties: Vec<(String, String)>,
) -> Result<()> {
    for (key, value) in properties {
        let option = Property::named(&key)?.option_key();
        if definition.options.insert(option, value).is_some() {
            return plan_err!("option {key} is given twice");
        }
    }
    if let Some(text) = definition.options.remove(SCHEMA_METADATA) {
        let fields = definition.schema.fields().clone();
        let metadata = parse_metadata(SCHEMA_METADATA, &text)?;
        definition.schema = Arc::new(Schema::new_with_metadata(fields, metadata));
    }
    Ok(())
}

pub(super) fn parse_metadata(option: &str, text: &str) -> Result<HashMap<String, String>> {
    serde_json::from_str(text).map_err(|error| {
        plan_datafusion_err!("option {option} takes a JSON object of strings: {error}")
    })
}
