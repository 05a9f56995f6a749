//! What the writer node and the commit node share, in one process or across several.
//!
//! In the process that planned it, a write has an open table, and its commit node answers for
//! every staged file. A node decoded from bytes has only the spec. It may be a retry, and may be
//! retried, so it commits under the spec's id and never removes files that it has passed on.

use std::sync::{Arc, LazyLock};

use arrow::array::{AsArray, BinaryArray, RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::common::{Result, internal_err};
use datafusion::execution::TaskContext;
use datafusion::execution::config::SessionConfig;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::{ExecutionPlan, Partitioning, PlanProperties};
use lance_table::format::Fragment;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::WeakUnboundedSender;

use super::commit_exec::LanceCommitExec;
use super::input_order::InputOrder;
use super::write_exec::LanceWriteExec;
use crate::transaction::{Recorder, StagedFile, StagedFiles, Target, WriteSpec, cancelled, spec};

#[derive(Debug, Clone)]
pub(crate) enum WriteState {
    Planned(Arc<Target>),
    Decoded(Arc<WriteSpec>),
}

impl WriteState {
    pub(crate) fn spec(&self) -> &WriteSpec {
        match self {
            Self::Planned(target) => &target.spec,
            Self::Decoded(spec) => spec,
        }
    }

    pub(crate) async fn target(&self, context: &TaskContext) -> Result<Arc<Target>> {
        match self {
            Self::Planned(target) => Ok(Arc::clone(target)),
            Self::Decoded(spec) => {
                Target::reopen(WriteSpec::clone(spec), &context.runtime_env()).await
            }
        }
    }
}

/// How writers report their files to the commit node above them. It is weak because plans hold on to
/// their context, and an abort waits for every recorder to go.
struct SharedRecorder(WeakUnboundedSender<StagedFile>);

pub(crate) fn share_staged_files(context: &TaskContext, staged: &StagedFiles) -> Arc<TaskContext> {
    let shared = Arc::new(SharedRecorder(staged.recorder().downgrade()));
    with_config(
        context,
        context.session_config().clone().with_extension(shared),
    )
}

pub(crate) fn with_config(context: &TaskContext, config: SessionConfig) -> Arc<TaskContext> {
    Arc::new(TaskContext::new(
        context.task_id(),
        context.session_id(),
        config,
        context.scalar_functions().clone(),
        context.higher_order_functions().clone(),
        context.aggregate_functions().clone(),
        context.window_functions().clone(),
        context.runtime_env(),
    ))
}

/// `None` if there is no commit node above, in this process.
pub(crate) fn shared_recorder(context: &TaskContext) -> Result<Option<Recorder>> {
    let shared = context.session_config().get_extension::<SharedRecorder>();
    shared
        .map(|shared| shared.0.upgrade().ok_or_else(cancelled))
        .transpose()
}

/// One row for each staged fragment. `position` orders them as their rows were ordered.
pub(crate) static FRAGMENTS: LazyLock<SchemaRef> = LazyLock::new(|| {
    Arc::new(Schema::new(vec![
        Field::new("position", DataType::UInt64, false),
        Field::new("fragment", DataType::Binary, false),
    ]))
});

pub(crate) fn fragments_to_rows(writer: usize, fragments: &[Fragment]) -> Result<RecordBatch> {
    let positions = (0..fragments.len() as u64).map(|position| (writer as u64) << 32 | position);
    let bytes = fragments
        .iter()
        .map(spec::to_bytes)
        .collect::<Result<Vec<_>>>()?;
    let (positions, bytes) = (
        UInt64Array::from_iter_values(positions),
        BinaryArray::from_iter_values(bytes),
    );
    Ok(RecordBatch::try_new(
        Arc::clone(&FRAGMENTS),
        vec![Arc::new(positions), Arc::new(bytes)],
    )?)
}

pub(crate) fn fragments_from_rows(batches: &[RecordBatch]) -> Result<Vec<Fragment>> {
    let mut rows = vec![];
    for batch in batches {
        if batch.schema_ref().fields() != FRAGMENTS.fields() {
            return internal_err!("a commit was given rows that do not describe fragments");
        }
        let positions = batch.column(0).as_primitive::<UInt64Type>().values();
        rows.extend(
            positions
                .iter()
                .zip(batch.column(1).as_binary::<i32>().iter().flatten()),
        );
    }
    rows.sort_unstable();
    if rows.windows(2).any(|pair| pair[0].0 == pair[1].0) {
        return internal_err!("a commit was given the fragments of one writer twice");
    }
    rows.into_iter()
        .map(|(_, bytes)| spec::from_bytes(bytes, "fragment"))
        .collect()
}

pub(crate) static COUNT: LazyLock<SchemaRef> = LazyLock::new(|| {
    Arc::new(Schema::new(vec![Field::new(
        "count",
        DataType::UInt64,
        false,
    )]))
});

pub(crate) fn count_row(count: u64) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new(
        Arc::clone(&COUNT),
        vec![Arc::new(UInt64Array::from(vec![count]))],
    )?)
}

/// The properties of a node that answers once its input has ended.
pub(crate) fn final_properties(schema: &SchemaRef, partitions: usize) -> Arc<PlanProperties> {
    Arc::new(PlanProperties::new(
        EquivalenceProperties::new(Arc::clone(schema)),
        Partitioning::UnknownPartitioning(partitions),
        EmissionType::Final,
        Boundedness::Bounded,
    ))
}

#[derive(Serialize, Deserialize)]
enum Node {
    Write(WriteSpec, InputOrder),
    Commit(WriteSpec),
}

/// Serialises the writer node or the commit node, without its input. `None` for any other node.
pub(crate) fn encode_node(plan: &dyn ExecutionPlan) -> Option<Result<Vec<u8>>> {
    let node = match (
        plan.downcast_ref::<LanceWriteExec>(),
        plan.downcast_ref::<LanceCommitExec>(),
    ) {
        (Some(write), _) => Node::Write(write.state.spec().clone(), write.order.clone()),
        (_, commit) => Node::Commit(commit?.state.spec().clone()),
    };
    Some(spec::to_bytes(&node))
}

/// Whether `plan` writes to a table that was given storage options, which another process lacks.
pub(crate) fn needs_own_options(plan: &dyn ExecutionPlan) -> bool {
    match plan
        .downcast_ref::<LanceWriteExec>()
        .map(|write| &write.state)
    {
        Some(WriteState::Planned(target)) => {
            target.location.params.storage_options_accessor.is_some()
        }
        _ => false,
    }
}

pub(crate) fn decode_node(
    bytes: &[u8],
    inputs: &[Arc<dyn ExecutionPlan>],
) -> Result<Arc<dyn ExecutionPlan>> {
    let input = only_child(inputs.to_vec())?;
    Ok(match spec::from_bytes(bytes, "write plan")? {
        Node::Write(spec, order) => Arc::new(LanceWriteExec::try_new(
            WriteState::Decoded(Arc::new(spec)),
            order,
            input,
        )?),
        Node::Commit(spec) => Arc::new(LanceCommitExec::new(
            WriteState::Decoded(Arc::new(spec)),
            input,
        )),
    })
}

pub(crate) fn only_child(
    mut children: Vec<Arc<dyn ExecutionPlan>>,
) -> Result<Arc<dyn ExecutionPlan>> {
    match children.pop() {
        Some(child) if children.is_empty() => Ok(child),
        _ => internal_err!("a node that writes to a Lance table takes one input"),
    }
}
