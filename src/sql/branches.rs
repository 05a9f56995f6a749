//! Runs the statements about branches and clones, and finds the branches that others name.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::{TableReference, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{self, Ident, ObjectName, ObjectType, visit_relations_mut};
use lance::Dataset;
use lance::dataset::WriteMode;

use super::parse::{BranchAction, CloneTable, CreateTable};
use super::versions::dataset_at;
use super::{expressions, stack_guard, tables};
use crate::LanceTableProvider;
use crate::catalog::{self, branches::PREFIX};
use crate::dml::WriteTarget;
use crate::error::At;
use crate::maintenance::{branches, clone};
use crate::table::stores::Location;

/// Gives `catalog.schema.t.branch_b` no more parts than DataFusion takes.
pub(super) fn shorten(state: &SessionState, name: &mut ObjectName) {
    if name.0.len() != 4 {
        return;
    }
    let parts = name.0.iter().filter_map(|part| part.as_ident().cloned());
    let parts = Vec::from_iter(parts.map(|part| expressions::name(state, part)));
    if let [catalog, schema, table, branch] = parts.as_slice()
        && branch.starts_with(PREFIX)
    {
        let table = catalog::branches::one_part([catalog, schema, table]);
        let parts = [table, branch.clone()].map(|part| Ident::with_quote('"', part));
        *name = ObjectName::from(parts.to_vec());
    }
}

/// Gives `state` the branches that `statement` names.
pub(super) async fn open(state: &mut SessionState, statement: &mut Statement) -> Result<()> {
    let mut names = Vec::new();
    let mut note = |name: &mut ObjectName| {
        if name.0.len() > 1 {
            shorten(state, name);
            let name = expressions::table_name(state, name.clone()).ok();
            names.extend(name.filter(|name| name.table().starts_with(PREFIX)));
        }
        ControlFlow::<()>::Continue(())
    };
    let _ = match statement {
        Statement::Statement(statement) => visit_relations_mut(statement, &mut note),
        Statement::CopyTo(copy) => match &mut copy.source {
            CopyToSource::Query(query) => visit_relations_mut(query, &mut note),
            CopyToSource::Relation(name) => note(name),
        },
        _ => return Ok(()),
    };
    if let Statement::Statement(statement) = statement
        && let ast::Statement::Drop {
            object_type: ObjectType::Table,
            names,
            ..
        } = statement.as_ref()
    {
        for name in names {
            refuse_drop(state, &expressions::table_name(state, name.clone())?).await?;
        }
    }
    catalog::branches::expose(state, &names).await
}

/// DataFusion would say that there is no such table, or nothing with `IF EXISTS`.
async fn refuse_drop(state: &SessionState, name: &TableReference) -> Result<()> {
    match catalog::branches::split(state, name) {
        Some((_, branch)) if catalog::table(state, name).await.is_ok() => {
            plan_err!("'{branch}' is a branch; use ALTER TABLE .. DROP BRANCH")
        }
        _ => Ok(()),
    }
}

async fn version_or_latest(
    state: &SessionState,
    table: &LanceTableProvider,
    version: Option<ast::TableVersion>,
) -> Result<Arc<Dataset>> {
    match version {
        Some(clause) => dataset_at(state, table, &clause).await,
        None => table.dataset().await,
    }
}

pub(super) async fn alter(
    state: &SessionState,
    table: &LanceTableProvider,
    action: BranchAction,
) -> Result<()> {
    match action {
        BranchAction::Create {
            name,
            if_not_exists,
            version,
        } => {
            let source = version_or_latest(state, table, version.map(|boxed| *boxed)).await?;
            let session = table.source().options(state);
            branches::create(&source, &session, &name, if_not_exists).await
        }
        BranchAction::Drop { name, if_exists } => {
            branches::drop_branch(table.table().opened(), &name, if_exists).await
        }
    }
}

/// `CREATE OR REPLACE TABLE t.branch_b`, where `name` is that of a branch.
pub(super) async fn replace(
    mut state: SessionState,
    name: &TableReference,
    table: CreateTable,
) -> Result<()> {
    if !table.or_replace {
        return plan_err!("that names a branch; ALTER TABLE .. CREATE BRANCH makes one");
    }
    let branch = catalog::table(&state, name).await?;
    branch.table().check_writable()?;
    let dataset = branch.table().opened();
    let (mut definition, rows) = tables::define(&mut state, table).await?;
    let storage = dataset.store_params().and_then(|it| it.storage_options());
    for (key, value) in storage.into_iter().flatten() {
        (definition.options).insert(format!("storage.{key}"), value.clone());
    }
    let target = WriteTarget {
        uri: dataset.uri().to_owned(),
        definition,
        mode: WriteMode::Overwrite,
    };
    let written = stack_guard::frame(state, target.plan(rows)?)?.collect();
    written.await.map(|_| ())
}

pub(super) async fn clone_table(state: &SessionState, statement: CloneTable) -> Result<()> {
    let reference = expressions::table_name(state, statement.name)?;
    let Some(schema) = catalog::find_schema(state, &reference).await? else {
        return plan_err!("a clone is a Lance table, so it needs a schema that is a Lance folder");
    };
    let name = reference.table();
    if schema.is_taken(name).await? {
        return match statement.if_not_exists {
            true => Ok(()),
            false => plan_err!("table '{reference}' already exists"),
        };
    }
    let table = catalog::table(state, &expressions::table_name(state, statement.source)?).await?;
    if table.source().fragments().is_some() {
        return plan_err!("a table that shows only some fragments cannot be cloned");
    }
    let source = version_or_latest(state, &table, statement.version).await?;
    if statement.is_shallow
        && let Some(reason) = table.table().read_only_reason()
    {
        return plan_err!("a shallow clone tags its source, but {reason}; use DEEP CLONE");
    }
    let main = source.branch_location().find_main().at(source.uri())?;
    if statement.is_shallow && catalog::is_temporary(state, &main.uri) {
        return plan_err!("a shallow clone would outlast a temporary table; use DEEP CLONE");
    }
    let place = schema.place(name).await?;
    let runtime = Some(state.runtime_env().as_ref());
    let destination = Location::resolve(&place.uri, &place.storage_options, runtime).await?;
    let session = table.source().options(state);
    let cloned = match statement.is_shallow {
        true => Box::pin(clone::shallow(&source, destination, &session)).await,
        false => Box::pin(clone::deep(&source, destination, &session)).await,
    };
    let cloned = match cloned {
        Ok(()) => schema.publish(name, &place).await,
        failed => failed,
    };
    if let Err(error) = cloned {
        let may_have_lost_race = statement.if_not_exists && crate::Error::is_conflict(&error);
        if !may_have_lost_race || !schema.has_table(name).await? {
            return Err(error);
        }
    }
    Ok(())
}
