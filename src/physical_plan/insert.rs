//! Plans a write: checks it against the table, and puts the writer and commit nodes on its input.

use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema};
use datafusion::catalog::Session;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, plan_err};
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::projection::{ProjectionExec, ProjectionExpr};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use lance::Dataset;
use lance::dataset::WriteMode;

use super::commit_exec::LanceCommitExec;
use super::input_order::InputOrder;
use super::write_exec::LanceWriteExec;
use super::write_state::WriteState;
use crate::options::{LanceOptions, TableOptions};
use crate::scan::LanceScanExec;
use crate::table::stores::Location;
use crate::table::{Table, TableDefinition};
use crate::transaction::{Mode, Request, Target};
use crate::writer::Converter;

type Plan = Arc<dyn ExecutionPlan>;

/// INSERT INTO and INSERT OVERWRITE.
pub(crate) async fn plan_insert(
    session: &dyn Session,
    table: &Table,
    options: &LanceOptions,
    new_columns: &[FieldRef],
    input: Plan,
    overwrite: bool,
) -> Result<Plan> {
    let (dataset, was_read) = table.version_to_change(session).await?;
    let location = Location::of(&dataset).await?;
    let scanned = scanned_version(&input, &location).await?;
    let definition = TableDefinition::new(input.schema());
    let target = Target::plan(Request {
        read: scanned.or_else(|| was_read.then(|| Arc::clone(&dataset))),
        location,
        dataset: Some(dataset),
        mode: if overwrite {
            Mode::Overwrite
        } else {
            Mode::Append
        },
        definition: &definition,
        session: options,
        params: None,
    });
    let target = target.await?.with_new_columns(new_columns).await?;
    let pool = session.runtime_env().memory_pool.as_ref();
    Ok(Arc::new(plan_nodes(target, input, pool)?))
}

/// CREATE TABLE and COPY. The columns of `input` are those of the definition, by position.
pub(crate) async fn plan_write(
    session: &dyn Session,
    uri: &str,
    definition: TableDefinition,
    mode: WriteMode,
    input: Plan,
) -> Result<Plan> {
    let input = renamed(input, &definition.schema)?;
    let storage = TableOptions::parse(&definition.options)?.storage;
    let location = Location::resolve(uri, &storage, Some(session.runtime_env())).await?;
    let dataset = location.open().await?;
    let options = LanceOptions::of(session.config_options());
    let target = Target::plan(Request {
        read: scanned_version(&input, &location).await?,
        dataset,
        location,
        mode: mode.into(),
        definition: &definition,
        session: &options,
        params: None,
    });
    let pool = session.runtime_env().memory_pool.as_ref();
    Ok(Arc::new(plan_nodes(target.await?, input, pool)?))
}

pub(crate) fn check_bounded(input: &Plan) -> Result<()> {
    if input.boundedness().is_unbounded() {
        return plan_err!(
            "a write to a Lance table commits when its input ends, and this one never does"
        );
    }
    Ok(())
}

pub(crate) fn plan_nodes(
    target: Arc<Target>,
    input: Plan,
    pool: &dyn MemoryPool,
) -> Result<LanceCommitExec> {
    check_bounded(&input)?;
    Converter::for_target(&target, &input.schema())?;
    let (input, order) = InputOrder::expose(input)?;
    let state = WriteState::Planned(target);
    let writers = LanceWriteExec::try_new(state.clone(), order, input)?;
    let writers = Arc::new(writers.with_sorted_input(pool)?);
    Ok(LanceCommitExec::new(
        state,
        Arc::new(CoalescePartitionsExec::new(writers)),
    ))
}

/// The oldest version in which `input` reads the present state of the table at `location`.
pub(crate) async fn scanned_version(
    input: &Plan,
    location: &Location,
) -> Result<Option<Arc<Dataset>>> {
    let mut scanned = vec![];
    input.apply(|node| {
        let scan = node
            .downcast_ref::<LanceScanExec>()
            .filter(|scan| !scan.plan().is_pinned);
        scanned.extend(scan.map(|scan| Arc::clone(scan.dataset())));
        Ok(TreeNodeRecursion::Continue)
    })?;
    scanned.sort_by_key(|dataset| dataset.version_id());
    for dataset in scanned {
        let found = Location::of(&dataset).await?;
        if found.root == location.root && found.store.store_prefix == location.store.store_prefix {
            return Ok(Some(dataset));
        }
    }
    Ok(None)
}

fn renamed(input: Plan, names: &Schema) -> Result<Plan> {
    let schema = input.schema();
    let (given, wanted) = (schema.fields(), names.fields());
    if given.len() != wanted.len() {
        return plan_err!(
            "the table has {} columns, and its query {}",
            wanted.len(),
            given.len()
        );
    }
    let pairs = given.iter().zip(wanted);
    if pairs
        .clone()
        .all(|(given, wanted)| given.name() == wanted.name())
    {
        return Ok(input);
    }
    let columns = pairs.enumerate().map(|(index, (given, wanted))| {
        ProjectionExpr::new(Arc::new(Column::new(given.name(), index)), wanted.name())
    });
    Ok(Arc::new(ProjectionExec::try_new(columns, input)?))
}

impl From<WriteMode> for Mode {
    fn from(mode: WriteMode) -> Self {
        match mode {
            WriteMode::Create => Self::Create,
            WriteMode::Append => Self::Append,
            WriteMode::Overwrite => Self::Redefine,
        }
    }
}
