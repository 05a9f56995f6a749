//! Sets and removes a table's properties and its columns' comments.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::transaction::{Operation, UpdateMap, UpdateMapEntry};

use crate::options::{COMMENT_KEY, LanceOptions, Property};
use crate::table::TableDefinition;
use crate::table::stores::Location;
use crate::transaction::{
    Change, Dependency, Mode, Request, StagedFiles, Target, WriteTransaction,
};

pub(crate) async fn set(
    dataset: &Arc<Dataset>,
    session: &LanceOptions,
    pairs: Vec<(String, String)>,
) -> Result<()> {
    let mut definition = TableDefinition::new(Arc::new(Schema::empty()));
    let mut change = MetadataChange::default();
    for (key, value) in pairs {
        let property = Property::named(&key)?;
        change.config.insert(property.config_key()?, None);
        change
            .config
            .extend(property.replaces().map(|key| (key, None)));
        if (definition.options.insert(property.option_key(), value)).is_some() {
            return plan_err!("property '{key}' is given twice");
        }
    }
    // Planning a write with the options refuses the values that would make later writes fail.
    let target = Target::plan(Request {
        location: Location::of(dataset).await?,
        dataset: Some(Arc::clone(dataset)),
        mode: Mode::Append,
        definition: &definition,
        session,
        params: None,
        read: None,
    })
    .await?;
    for (key, value) in target.settings().config.clone() {
        match change.config.get_mut(&key) {
            Some(given) => *given = Some(value),
            None => change.defaults.push((key, value)),
        }
    }
    commit(&target, change).await
}

pub(crate) async fn unset(
    dataset: &Arc<Dataset>,
    session: &LanceOptions,
    keys: Vec<String>,
    if_exists: bool,
) -> Result<()> {
    let mut change = MetadataChange::default();
    for key in keys {
        let property = Property::named(&key)?;
        let stored = property.config_key()?;
        let is_custom = matches!(property, Property::Custom(_));
        let is_set = (dataset.config().get(&stored)).is_some_and(|v| is_custom || !v.is_empty());
        if !is_set && !if_exists {
            return plan_err!("the table has no property '{key}'");
        }
        let removed = property.removed_with().into_iter().chain([stored]);
        change.config.extend(removed.map(|key| (key, None)));
    }
    let target = Target::for_change(Arc::clone(dataset), session, false).await?;
    commit(&target, change).await
}

/// Sets the comment of a column, or without one that of the table. `None` removes it.
pub(crate) async fn comment(
    dataset: &Arc<Dataset>,
    session: &LanceOptions,
    column: Option<String>,
    text: Option<String>,
) -> Result<()> {
    let mut change = MetadataChange::default();
    match column {
        Some(column) => change.comment = Some((column, text)),
        None => change.config.extend([(COMMENT_KEY.to_owned(), text)]),
    }
    let target = Target::for_change(Arc::clone(dataset), session, false).await?;
    commit(&target, change).await
}

async fn commit(target: &Arc<Target>, change: MetadataChange) -> Result<()> {
    let committed = WriteTransaction::begin(target).commit(Ok(change)).await;
    committed.map(|_| ())
}

/// It names only the keys that it changes, so it is right on top of any version.
#[derive(Default)]
struct MetadataChange {
    /// `None` removes a key.
    config: BTreeMap<String, Option<String>>,
    /// Entries of the config that are set only if it lacks them.
    defaults: Vec<(String, String)>,
    /// A column and its comment.
    comment: Option<(String, Option<String>)>,
}

impl MetadataChange {
    fn on_top_of(&self, latest: &Dataset) -> Result<Option<Operation>> {
        let config = latest.config();
        let missing = (self.defaults.iter()).filter(|(key, _)| !config.contains_key(key));
        let missing = missing.map(|(key, value)| (key.clone(), Some(value.clone())));
        let config_updates = updates(config, self.config.clone().into_iter().chain(missing));

        let mut field_metadata_updates = HashMap::new();
        if let Some((column, text)) = &self.comment {
            let field = (latest.schema().fields.iter()).find(|field| field.name == *column);
            let field =
                field.ok_or_else(|| plan_datafusion_err!("the table has no column '{column}'"))?;
            let entry = (COMMENT_KEY.to_owned(), text.clone());
            let update = updates(&field.metadata, std::iter::once(entry));
            field_metadata_updates.extend(update.map(|update| (field.id, update)));
        }
        if config_updates.is_none() && field_metadata_updates.is_empty() {
            return Ok(None);
        }
        Ok(Some(Operation::UpdateConfig {
            config_updates,
            table_metadata_updates: None,
            schema_metadata_updates: None,
            field_metadata_updates,
        }))
    }
}

/// The `entries` that would change `stored`, if there are any.
fn updates(
    stored: &HashMap<String, String>,
    entries: impl Iterator<Item = (String, Option<String>)>,
) -> Option<UpdateMap> {
    let changed = entries.filter(|(key, value)| stored.get(key) != value.as_ref());
    let update_entries: Vec<_> = changed.map(UpdateMapEntry::from).collect();
    (!update_entries.is_empty()).then_some(UpdateMap {
        update_entries,
        replace: false,
    })
}

impl Change for MetadataChange {
    fn dependency(&self) -> Dependency {
        Dependency::Identity
    }

    fn operation<'a>(
        &'a mut self,
        latest: &'a Arc<Dataset>,
        _: &'a StagedFiles,
    ) -> BoxFuture<'a, Result<Option<Operation>>> {
        Box::pin(async move { self.on_top_of(latest) })
    }
}
