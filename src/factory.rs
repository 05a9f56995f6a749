//! `CREATE EXTERNAL TABLE .. STORED AS LANCE`.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::{Constraint, Result, plan_err};
use datafusion::logical_expr::{CreateExternalTable, Expr};

use crate::builders::open_or_create;
use crate::forward::forward_async;
use crate::options::parsed;
use crate::table::TableDefinition;
use crate::{LanceOptions, LanceTableProvider, TableVersion};

/// Serves `CREATE EXTERNAL TABLE .. STORED AS LANCE`, once it is registered with a session under
/// the name `LANCE`.
///
/// The statement opens the dataset at its location. If there is none and the statement lists
/// columns, it creates one with its primary key, partitioning, order and options. The options
/// `version` and `tag` pin the table.
#[derive(Debug, Default, Clone)]
#[non_exhaustive]
pub struct LanceTableFactory;

impl LanceTableFactory {
    /// Creates the factory.
    pub fn new() -> Self {
        Self
    }
}

impl TableProviderFactory for LanceTableFactory {
    forward_async!(LanceTableFactory::open as create<'a, 'b>(
        session: &'a dyn Session,
        command: &'b CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>>);
}

impl LanceTableFactory {
    async fn open(
        &self,
        session: &dyn Session,
        command: &CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>> {
        let mut definition = definition_of(command)?;
        let mut take = |key: &str| {
            let prefixed = definition.options.remove(&format!("format.{key}"));
            prefixed.or_else(|| definition.options.remove(key))
        };
        let version = match (take("version"), take("tag")) {
            (None, None) => None,
            (Some(number), None) => Some(TableVersion::Number(parsed(
                "version",
                &number,
                "a version number",
            )?)),
            (None, Some(tag)) => Some(TableVersion::Tag(tag)),
            (Some(_), Some(_)) => return plan_err!("give the option 'version' or 'tag', not both"),
        };
        if version.is_some() && !definition.schema.fields().is_empty() {
            return plan_err!(
                "a table that is pinned to a version takes its columns from there; list none"
            );
        }
        let dataset = open_or_create(session, &command.location, &definition).await?;
        let string_views = LanceOptions::of(session.config_options()).string_views;
        let provider = LanceTableProvider::try_new(dataset)?.with_string_views(string_views);
        Ok(Arc::new(match version {
            Some(version) => provider.at_version(version).await?,
            None => provider,
        }))
    }
}

fn definition_of(command: &CreateExternalTable) -> Result<TableDefinition> {
    if command.unbounded {
        return plan_err!("a Lance table cannot be UNBOUNDED");
    }
    if let Some(name) = command.column_defaults.keys().min() {
        return plan_err!("column \"{name}\" cannot have a DEFAULT: Lance does not store them");
    }
    let mut definition = TableDefinition::new(Arc::clone(command.schema.inner()));
    definition.options = command.options.clone();
    definition.partition_by(&command.table_partition_cols)?;
    for constraint in command.constraints.iter() {
        let Constraint::PrimaryKey(columns) = constraint else {
            return plan_err!("a Lance table cannot have a UNIQUE constraint");
        };
        if !definition.primary_key.is_empty() {
            return plan_err!("a table can have only one primary key");
        }
        let fields = columns
            .iter()
            .filter_map(|column| command.schema.fields().get(*column));
        definition.primary_key = fields.map(|field| field.name().clone()).collect();
    }
    if command.order_exprs.len() > 1 {
        return plan_err!("a Lance table is stored in one order, so it takes one WITH ORDER");
    }
    for key in command.order_exprs.iter().flatten() {
        let Expr::Column(column) = &key.expr else {
            return plan_err!("a table is sorted by columns, not by {}", key.expr);
        };
        definition.order.push((
            column.name.clone(),
            SortOptions::new(!key.asc, key.nulls_first),
        ));
    }
    Ok(definition)
}
