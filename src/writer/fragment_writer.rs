//! Phase one: from streams of rows to staged fragments, arranged as the table's layout asks.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::runtime::JoinSet;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::future::BoxFuture;
use futures::{Stream, StreamExt, TryStreamExt};
use lance::dataset::write::TargetBaseInfo;
use lance_table::format::Fragment;
use parking_lot::Mutex;

use super::convert::Converter;
use super::data_file::OpenFile;
use super::input_order::sorted;
use super::partitioned::stage_partitioned;
use super::rolling::{Label, RollingFileWriter};
use crate::transaction::{Recorder, StagedFiles, Target};

/// Whether the rows to stage have a last, extra column with the stable row ids that they keep.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowIds {
    New,
    Kept,
    /// The column is NULL for new rows.
    Mixed,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct WriteMetrics {
    pub(crate) rows: Count,
    pub(crate) files: Count,
}

impl WriteMetrics {
    pub(crate) fn new(metrics: &ExecutionPlanMetricsSet, partition: usize) -> Self {
        Self {
            rows: MetricBuilder::new(metrics).counter("rows_written", partition),
            files: MetricBuilder::new(metrics).counter("files_written", partition),
        }
    }
}

/// What the tasks that stage one write's files share.
pub(crate) struct FragmentWriter {
    pub(crate) target: Arc<Target>,
    pub(crate) context: Arc<TaskContext>,
    pub(crate) metrics: WriteMetrics,
    recorder: Recorder,
    bases: Vec<TargetBaseInfo>,
    files_started: AtomicUsize,
    /// How many such stages run side by side and share the write's memory.
    siblings: usize,
}

impl FragmentWriter {
    pub(crate) async fn new(
        target: &Arc<Target>,
        ledger: &StagedFiles,
        context: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> Result<Arc<Self>> {
        Self::one_of(0, 1, target, ledger.recorder().clone(), context, metrics).await
    }

    /// The stage at `position` among `siblings`.
    pub(crate) async fn one_of(
        position: usize,
        siblings: usize,
        target: &Arc<Target>,
        recorder: Recorder,
        context: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            target: Arc::clone(target),
            context,
            metrics,
            recorder,
            bases: target.bases_in_turn().await?,
            files_started: AtomicUsize::new(position),
            siblings,
        }))
    }

    /// Stages `inputs`, which are [`converted`] or made [`for_staging`], and returns their fragments in
    /// input order.
    pub(crate) async fn run(
        self: Arc<Self>,
        mut inputs: Vec<SendableRecordBatchStream>,
        row_ids: RowIds,
    ) -> Result<Vec<Fragment>> {
        let layout = &self.target.layout;
        if let Some(first) = inputs.first().filter(|_| !layout.order.is_empty()) {
            let schema = first.schema();
            let partitions = inputs
                .into_iter()
                .map(|input| Once::new(input) as _)
                .collect();
            let source = StreamingTableExec::try_new(schema, partitions, None, [], false, None)?;
            inputs = vec![
                sorted(Arc::new(source), &layout.order).execute(0, Arc::clone(&self.context))?,
            ];
        }
        if layout.is_partitioned() || row_ids == RowIds::Mixed {
            return stage_partitioned(&self, inputs, row_ids).await;
        }
        let cutters = inputs.len() * self.siblings;
        let written = run_all(inputs.into_iter().map(|mut input| {
            let mut cutter = RollingFileWriter::new(&self, cutters);
            async move {
                while let Some(batch) = input.try_next().await? {
                    cutter.push(Label::default(), batch).await?;
                }
                cutter.finish().await
            }
        }));
        Ok(written
            .await?
            .into_iter()
            .flatten()
            .map(|(_, fragment)| fragment)
            .collect())
    }

    pub(crate) fn writes_locally(&self) -> bool {
        (self.bases.iter()).all(|base| base.object_store.has_direct_local_paths())
    }

    pub(super) fn start_file(&self, bucket: Option<u32>, cache: usize) -> OpenFile {
        let turn = self.files_started.fetch_add(1, Ordering::Relaxed);
        let base = self.bases[turn % self.bases.len()].clone();
        OpenFile::start(&self.target, base, self.recorder.clone(), bucket, cache)
    }
}

/// `input` in the table's stored types.
pub(crate) fn converted(
    target: &Target,
    input: SendableRecordBatchStream,
) -> Result<SendableRecordBatchStream> {
    Ok(through(
        Converter::for_target(target, &input.schema())?,
        input,
    ))
}

/// `input` as [`FragmentWriter::run`] takes it. Partitioning turns string views into stored strings as it
/// gathers them, which spares a copy.
pub(crate) fn for_staging(
    target: &Target,
    input: SendableRecordBatchStream,
) -> Result<SendableRecordBatchStream> {
    let (schema, layout) = (input.schema(), &target.layout);
    let may_wait = |column| {
        layout.is_partitioned()
            && layout.order.is_empty()
            && !layout.partitions.contains(&column)
            && layout.bucket.is_none_or(|(key, _)| key != column)
    };
    let converter = Converter::for_target(target, &schema)?.keeping_views(&schema, may_wait);
    Ok(through(converter, input))
}

fn through(converter: Converter, input: SendableRecordBatchStream) -> SendableRecordBatchStream {
    let schema = Arc::clone(converter.schema());
    let batches = input.map(move |batch| {
        let batches = converter.convert(&batch?)?;
        Ok::<_, DataFusionError>(futures::stream::iter(batches.into_iter().map(Ok)))
    });
    cooperative(schema, batches.try_flatten())
}

/// Lets other tasks run between batches, so that a write from memory can be cancelled.
pub(crate) fn cooperative(
    schema: SchemaRef,
    batches: impl Stream<Item = Result<RecordBatch>> + Send + 'static,
) -> SendableRecordBatchStream {
    let batches = Box::pin(RecordBatchStreamAdapter::new(schema, batches));
    make_cooperative(batches)
}

/// Runs each future on a task of its own, and gives their results in order. The first error, or
/// being dropped, stops the rest.
pub(crate) fn run_all<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    futures: impl Iterator<Item = F>,
) -> BoxFuture<'static, Result<Vec<T>>> {
    let mut tasks = JoinSet::new();
    for (position, future) in futures.enumerate() {
        tasks.spawn(async move { future.await.map(|result| (position, result)) });
    }
    Box::pin(async move {
        let mut results = Vec::with_capacity(tasks.len());
        while let Some(result) = tasks.join_next().await {
            results.push(result.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))??);
        }
        results.sort_by_key(|(position, _)| *position);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    })
}

/// A running stream as the partition of a plan.
struct Once {
    schema: SchemaRef,
    stream: Mutex<Option<SendableRecordBatchStream>>,
}

impl Once {
    fn new(stream: SendableRecordBatchStream) -> Arc<Self> {
        Arc::new(Self {
            schema: stream.schema(),
            stream: Mutex::new(Some(stream)),
        })
    }
}

impl fmt::Debug for Once {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Once")
    }
}

impl PartitionStream for Once {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        self.stream.lock().take().unwrap_or_else(|| {
            let error = Err(internal_datafusion_err!(
                "the rows of a write were read twice"
            ));
            cooperative(Arc::clone(&self.schema), futures::stream::iter([error]))
        })
    }
}
