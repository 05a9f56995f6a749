//! Runs the statements about one existing table: checks that they are allowed, finds the table, and
//! hands over to the module that does the work.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use datafusion::common::{TableReference, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::prelude::SQLOptions;

use super::parse::{Action, MetadataAction};
use super::versions::dataset_at;
use super::{alter, expressions, metadata, require_ddl, require_dml};
use crate::catalog;
use crate::maintenance::indexes::{self, IndexDefinition};
use crate::maintenance::{check, vacuum, versions};
use crate::options::LanceOptions;
use crate::provider::LanceTableProvider;
use crate::table::TableVersion;

impl Action {
    /// Refuses the action if it is forbidden, and says whether it writes.
    fn authorize(&self, allowed: SQLOptions) -> Result<bool> {
        let (statement, touches_rows) = match self {
            Self::ShowIndexes | Self::ShowBranches | Self::Check | Self::VacuumDryRun(_) => {
                return Ok(false);
            }
            Self::CreateTag { .. } => ("CREATE TAG", false),
            Self::DropTag { .. } => ("DROP TAG", false),
            Self::Branch(_) => ("a change to branches", false),
            Self::CreateIndex(_) => ("CREATE INDEX", false),
            Self::DropIndex { .. } => ("DROP INDEX", false),
            Self::AlterColumns(changes) => {
                ("ALTER TABLE", changes.iter().any(alter::writes_values))
            }
            Self::Metadata(action) => match action.writing_statement() {
                Some(statement) => (statement, action.can_remove_data()),
                None => return Ok(false),
            },
            Self::Analyze => ("ANALYZE", true),
            Self::Optimize(_) | Self::OptimizeIndexes(..) => ("OPTIMIZE", true),
            Self::Vacuum(_) => ("VACUUM", true),
            Self::Restore(_) => ("RESTORE", true),
        };
        require_ddl(allowed, statement)?;
        if touches_rows {
            require_dml(allowed, statement)?;
        }
        Ok(true)
    }
}

pub(super) async fn run(
    state: &SessionState,
    name: &TableReference,
    action: Action,
    allowed: SQLOptions,
) -> Result<Option<RecordBatch>> {
    let writes = action.authorize(allowed)?;
    let table = catalog::table(state, name).await;
    if let Action::Vacuum(options) = &action
        && let Some(schema) = catalog::lance_schema(state, name)
    {
        schema.clear_dropped().await?;
        let unverified = options.clone().flag("delete_unverified")?.unwrap_or(false);
        if table.is_err()
            && let Some(removed) = schema.clear_remains(name.table(), unverified).await?
        {
            return removed.to_row().map(Some);
        }
    }
    let table = table?;
    let table = match table.table().is_pinned() {
        true if writes || matches!(action, Action::VacuumDryRun(_)) => {
            return plan_err!("'{name}' is pinned to a version, so it is read-only");
        }
        true => table,
        // The columns that count are those of now, not those that the table was registered with.
        false => table.at_version(TableVersion::Latest).await?,
    };
    if writes {
        table.table().check_writable()?;
    }
    let (dataset, session) = (table.table().opened(), &table.source().options(state));

    match action {
        Action::Analyze => {
            let files = Arc::new(UInt64Array::from(vec![table.analyze().await? as u64]));
            return Ok(Some(RecordBatch::try_from_iter([(
                "files_analyzed",
                files as ArrayRef,
            )])?));
        }
        Action::Check => return Box::pin(check::check_table(dataset)).await.map(Some),
        Action::Metadata(action) => {
            let changes_columns = matches!(action, MetadataAction::AddPrimaryKey(_));
            let rows = Box::pin(metadata::run(state, &table, action)).await?;
            if changes_columns {
                register_again(state, name, table).await?;
            }
            return Ok(rows);
        }
        Action::Optimize(statement) => {
            return super::optimize::run(state, name, &table, *statement)
                .await
                .map(Some);
        }
        Action::Vacuum(options) => return vacuum::run(dataset, options).await?.to_row().map(Some),
        Action::VacuumDryRun(options) => {
            let found = Box::pin(vacuum::dry_run(dataset, options)).await?;
            return found.to_row().map(Some);
        }
        Action::ShowIndexes => return indexes::show(dataset).await.map(Some),
        Action::CreateTag {
            name,
            if_not_exists,
            version,
        } => {
            let tagged = match version {
                Some(clause) => dataset_at(state, &table, &clause).await?,
                None => Arc::clone(dataset),
            };
            versions::create_tag(&tagged, &name, if_not_exists).await?;
        }
        Action::DropTag { name, if_exists } => {
            versions::drop_tag(dataset, &name, if_exists).await?
        }
        Action::Branch(action) => Box::pin(super::branches::alter(state, &table, action)).await?,
        Action::ShowBranches => return crate::maintenance::branches::show(dataset).await.map(Some),
        Action::CreateIndex(index) => {
            let column = index.column.into_iter();
            let index = IndexDefinition {
                name: index.name,
                or_replace: index.or_replace,
                if_not_exists: index.if_not_exists,
                column: column.map(|part| expressions::name(state, part)).collect(),
                kind: index.kind,
                options: index.options,
            };
            indexes::create(dataset, session, index).await?
        }
        Action::DropIndex { name, if_exists } => {
            indexes::drop(dataset, session, &name, if_exists).await?
        }
        Action::OptimizeIndexes(name, options) => {
            indexes::optimize(dataset, session, name, options).await?
        }
        Action::Restore(version) => {
            let old = dataset_at(state, &table, &version).await?;
            versions::restore(dataset, &old, session).await?;
            register_again(state, name, table).await?;
        }
        Action::AlterColumns(changes) => {
            alter::run(state, name, table.table(), changes).await?;
            register_again(state, name, table).await?;
        }
    }
    Ok(None)
}

/// A registered provider keeps its columns, so one whose columns this session changed is replaced.
pub(super) async fn register_again(
    state: &SessionState,
    name: &TableReference,
    table: LanceTableProvider,
) -> Result<()> {
    if !catalog::is_registered(state, name) {
        return Ok(());
    }
    let table = table.at_version(TableVersion::Latest).await?;
    let schema = state.schema_for_ref(name.clone())?;
    schema.deregister_table(name.table())?;
    schema
        .register_table(name.table().to_owned(), Arc::new(table))
        .map(|_| ())
}

/// Drops the index from the one table of the default schema that has it.
pub(super) async fn drop_index_anywhere(
    state: &SessionState,
    index: &str,
    if_exists: bool,
) -> Result<()> {
    catalog::refresh(state).await?;
    let schema = state.schema_for_ref(TableReference::bare(index))?;
    let mut owners = Vec::new();
    for name in schema.table_names() {
        let table = schema.table(&name).await?;
        if let Some(table) = table
            .as_ref()
            .and_then(|table| table.downcast_ref::<LanceTableProvider>())
            && table.table().check_writable().is_ok()
        {
            let dataset = table.dataset().await?;
            if indexes::exists(&dataset, index).await? {
                owners.push((name, dataset));
            }
        }
    }
    owners.sort_by(|a, b| a.0.cmp(&b.0));
    match owners.as_slice() {
        [] if if_exists => Ok(()),
        [] => plan_err!("index '{index}' does not exist"),
        [(_, dataset)] => {
            let session = LanceOptions::of(state.config_options());
            indexes::drop(dataset, &session, index, if_exists).await
        }
        [(first, _), (second, _), ..] => {
            plan_err!("both '{first}' and '{second}' have an index '{index}'; say which with ON")
        }
    }
}
