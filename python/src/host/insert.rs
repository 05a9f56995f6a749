//! An `INSERT` whose rows the host computes.
//!
//! The host's nodes can be polled only on its threads, and our writers run on ours. So the host
//! sees one node, which reads its input and sends the batches to the real plan.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::common::{exec_err, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties, collect,
};
use datafusion::physical_planner::DefaultPhysicalPlanner;
use datafusion_lance::LanceTableProvider;
use futures::future::try_join;
use futures::{TryFutureExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::on_runtime;

type Plan = Arc<dyn ExecutionPlan>;

pub(super) async fn plan(
    table: LanceTableProvider,
    state: SessionState,
    input: Plan,
    operation: InsertOp,
) -> Result<Plan> {
    let feed = Arc::new(Feed {
        schema: input.schema(),
        receiver: Mutex::default(),
    });
    let partitions = vec![Arc::clone(&feed) as _];
    let rows = StreamingTableExec::try_new(input.schema(), partitions, None, [], false, None)?;
    let write = table.insert_into(&state, Arc::new(rows), operation).await?;
    let planner = DefaultPhysicalPlanner::default();
    Ok(Arc::new(HostInsertExec {
        write: planner.optimize_physical_plan(write, &state, |_, _| {})?,
        context: state.task_ctx(),
        input,
        feed,
    }))
}

/// The input of the real plan. `None` marks the end, so that a host that stops early commits nothing.
#[derive(Debug)]
struct Feed {
    schema: SchemaRef,
    receiver: Mutex<Option<mpsc::Receiver<Option<RecordBatch>>>>,
}

impl PartitionStream for Feed {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = stream::try_unfold(self.receiver.lock().take(), |receiver| async {
            let Some(mut receiver) = receiver else {
                return internal_err!("the rows of an INSERT were read twice");
            };
            match receiver.recv().await {
                Some(batch) => Ok(batch.map(|batch| (batch, Some(receiver)))),
                None => exec_err!("the INSERT was cancelled"),
            }
        });
        let batches = futures::StreamExt::fuse(batches);
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

#[derive(Debug, Clone)]
struct HostInsertExec {
    input: Plan,
    feed: Arc<Feed>,
    write: Plan,
    context: Arc<TaskContext>,
}

impl DisplayAs for HostInsertExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for HostInsertExec {
    fn name(&self) -> &str {
        "LanceInsertExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.write.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let Ok([input]) = <[Plan; 1]>::try_from(children) else {
            return internal_err!("an INSERT has one input");
        };
        let node = Arc::unwrap_or_clone(self);
        Ok(Arc::new(Self { input, ..node }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        // A requirement for one partition would not reach the host, so this reads them all.
        let partitions = 0..self.input.output_partitioning().partition_count();
        let partitions = partitions.map(|at| self.input.execute(at, Arc::clone(&context)));
        let mut batches = stream::select_all(partitions.collect::<Result<Vec<_>>>()?);
        let (sender, receiver) = mpsc::channel(2);
        *self.feed.receiver.lock() = Some(receiver);
        let send = async move {
            loop {
                let batch = batches.try_next().await?;
                let is_last = batch.is_none();
                // If the write has stopped, it reports why.
                if sender.send(batch).await.is_err() || is_last {
                    return Ok(());
                }
            }
        };
        let write = on_runtime(collect(Arc::clone(&self.write), Arc::clone(&self.context)));
        let counts = try_join(send, write)
            .map_ok(|((), counts)| stream::iter(counts.into_iter().map(Ok)))
            .try_flatten_stream();
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            counts,
        )))
    }
}
