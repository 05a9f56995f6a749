//! Gives deep statements the stack that they need.
//!
//! DataFusion recurses through an expression or a plan in many places without a guard, and in a
//! debug build a few hundred levels fill a thread's stack. So a statement that may be deep is
//! planned on a larger stack, and a plan that is deep is run by threads of our own.

use std::fmt;
use std::future::{Future, poll_fn};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::{Column, exec_datafusion_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::prelude::{DataFrame, SQLOptions};
use futures::TryStreamExt;
use tokio::runtime::{Builder, Handle, Runtime};

use super::limits;

/// Statements up to this depth in tokens are planned on the caller's stack.
const SHALLOW_TOKENS: usize = 64;
/// Plans up to this [depth](limits::check_plan) fit the 2 MiB that a thread has by default.
const SHALLOW_PLAN: usize = 160;
/// Address space only: pages that are not reached are never touched.
const STACK_BYTES: usize = 256 << 20;

/// Whether a session has a deep view or prepared statement. If so, a short statement can be deep.
#[derive(Debug, Default)]
pub(crate) struct DeepDefinitions(AtomicBool);

impl DeepDefinitions {
    pub(super) fn of(state: &SessionState) -> Arc<Self> {
        state.config().get_extension().unwrap_or_default()
    }

    /// Records the depth of a plan that the session stores, and says whether it is deep.
    pub(super) fn note(state: &SessionState, depth: usize) -> bool {
        let is_deep = depth > SHALLOW_PLAN;
        Self::of(state).0.fetch_or(is_deep, Ordering::Relaxed);
        is_deep
    }

    /// Like [`on_stack`]. It looks at each poll, since a statement may come upon a deep persistent view.
    pub(super) async fn on_stack<T>(&self, depth: usize, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| {
            let is_deep = self.0.load(Ordering::Relaxed);
            let depth = if is_deep { usize::MAX } else { depth };
            with_stack(depth, || work.as_mut().poll(context))
        })
        .await
    }
}

/// Calls `work` on a stack that fits a statement whose tokens are `depth` deep.
pub(super) fn with_stack<T>(depth: usize, work: impl FnOnce() -> T) -> T {
    if depth <= SHALLOW_TOKENS {
        return work();
    }
    stacker::maybe_grow(STACK_BYTES / 2, STACK_BYTES, work)
}

/// Polls `work` on a stack that fits a statement whose tokens are `depth` deep.
pub(super) async fn on_stack<T>(depth: usize, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|context| with_stack(depth, || work.as_mut().poll(context))).await
}

/// Checks `plan` against the limits, and returns a frame that a default stack can collect.
pub(super) fn frame(mut state: SessionState, plan: LogicalPlan) -> Result<DataFrame> {
    // Wrapping the plan would hide its parameters from `DataFrame::with_param_values`.
    if limits::check_plan(&plan)? <= SHALLOW_PLAN || !plan.get_parameter_names()?.is_empty() {
        return Ok(DataFrame::new(state, plan));
    }
    if !only_reads(&plan) {
        state.config_mut().set_extension(Arc::new(WrapsChange));
    }
    let analyzer = state.analyzer();
    let analyzed = analyzer.execute_and_check(plan.clone(), state.config_options(), |_, _| {})?;
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    // The wrapper's columns are numbered, because those of different tables may share a name.
    for (at, (table, field)) in analyzed.schema().iter().enumerate() {
        let numbered = Field::clone(field).with_name(at.to_string());
        let column = Expr::Column(Column::from_name(numbered.name()));
        columns.push(column.alias_qualified(table.cloned(), field.name()));
        fields.push(numbered.with_nullable(true));
    }
    let schema = Arc::new(Schema::new(fields));
    let query: Arc<dyn PartitionStream> = Arc::new(DeepQuery {
        schema: Arc::clone(&schema),
        frame: Arc::new(DeepFrame(Some(DataFrame::new(state.clone(), plan)))),
        threads: threads()?,
    });
    let table = provider_as_source(Arc::new(StreamingTable::try_new(schema, vec![query])?));
    let rows = LogicalPlanBuilder::scan("deep_query", table, None)?.project(columns)?;
    Ok(DataFrame::new(state, rows.build()?))
}

/// Marks the state of a frame that looks like a query, because its plan is wrapped.
struct WrapsChange;

fn only_reads(plan: &LogicalPlan) -> bool {
    let queries = SQLOptions::new()
        .with_allow_ddl(false)
        .with_allow_dml(false)
        .with_allow_statements(false);
    queries.verify_plan(plan).is_ok()
}

/// Whether collecting a frame that [`frame`] made would change something.
pub(super) fn has_effects(frame: &DataFrame) -> bool {
    let context = frame.task_ctx();
    let mark = context.session_config().get_extension::<WrapsChange>();
    mark.is_some() || !only_reads(frame.logical_plan())
}

/// A runtime with large stacks. The tasks that a plan spawns run on it too.
fn threads() -> Result<Handle> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
        Builder::new_multi_thread()
            .thread_name("lance-deep-query")
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()
    });
    match &*RUNTIME {
        Ok(runtime) => Ok(runtime.handle().clone()),
        Err(error) => Err(exec_datafusion_err!("cannot start a thread: {error}")),
    }
}

/// Drops its frame on a large stack, because dropping a plan recurses too.
struct DeepFrame(Option<DataFrame>);

impl Drop for DeepFrame {
    fn drop(&mut self) {
        with_stack(usize::MAX, || self.0 = None);
    }
}

struct DeepQuery {
    schema: SchemaRef,
    frame: Arc<DeepFrame>,
    threads: Handle,
}

impl fmt::Debug for DeepQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeepQuery").finish_non_exhaustive()
    }
}

impl PartitionStream for DeepQuery {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut stream = RecordBatchReceiverStreamBuilder::new(Arc::clone(&self.schema), 1);
        let (frame, schema) = (Arc::clone(&self.frame), Arc::clone(&self.schema));
        let sender = stream.tx();
        let run = async move {
            let Some(frame) = frame.0.clone() else {
                return Ok(());
            };
            let mut batches = Box::pin(frame.execute_stream()).await?;
            while let Some(batch) = batches.try_next().await? {
                if sender.send(with_schema(&batch, &schema)).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        stream.spawn_on(run, &self.threads);
        stream.build()
    }
}

fn with_schema(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(schema.fields());
    let columns = columns.map(|(column, field)| cast(column, field.data_type()));
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns.collect::<Result<_, _>>()?,
        &RecordBatchOptions::new().with_row_count(Some(batch.num_rows())),
    )?)
}
