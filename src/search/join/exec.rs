//! The plan node of a kNN join.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::compute::{concat_batches, take};
use arrow::datatypes::SchemaRef;
use datafusion::common::stats::Precision;
use datafusion::common::{ScalarValue, Statistics, internal_err};
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
    Partitioning, PlanProperties, execute_stream,
};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::batch::BatchRanker;
use crate::search::deferred::DeferredQuery;
use crate::search::exec::{SearchExec, collect_row_ids};
use crate::search::rank::Hit;

type Plan = Arc<dyn ExecutionPlan>;

/// Most queries in a batch. With that many, reading the vectors is a small part of comparing them.
const MAX_QUERIES: usize = 1024;
/// Most rows that the queries of a batch find together, unless one alone finds more.
const MAX_HITS: usize = 1 << 18;

/// Where a column of the join comes from.
#[derive(Clone, Copy, Debug)]
pub(super) enum JoinOutput {
    Left(usize),
    Found(usize),
}

/// For each input row in turn, gives the best rows of its search, best first.
#[derive(Clone)]
pub(in crate::search) struct SearchJoinExec {
    /// The table, the options and the columns to read. It is never executed.
    search: Arc<SearchExec>,
    query: DeferredQuery,
    /// The left columns of the output, then the queries.
    input: Plan,
    prefilter: Option<Plan>,
    columns: Vec<JoinOutput>,
    /// Whether an input row that finds nothing is kept, with NULLs.
    is_outer: bool,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl SearchJoinExec {
    /// A join that gives only the columns of `search`, for an `input` of only queries.
    pub(in crate::search) fn new(
        search: SearchExec,
        query: DeferredQuery,
        input: Plan,
        prefilter: Option<Plan>,
    ) -> Self {
        let schema = search.schema();
        Self {
            columns: (0..schema.fields().len()).map(JoinOutput::Found).collect(),
            is_outer: false,
            properties: properties(schema, &input),
            search: Arc::new(search),
            query,
            input,
            prefilter,
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    pub(super) fn with_output(
        self,
        schema: SchemaRef,
        columns: Vec<JoinOutput>,
        is_outer: bool,
    ) -> Self {
        Self {
            properties: properties(schema, &self.input),
            columns,
            is_outer,
            ..self
        }
    }

    fn left_columns(&self) -> usize {
        let columns = self.columns.iter();
        columns
            .filter(|it| matches!(it, JoinOutput::Left(_)))
            .count()
    }

    async fn start(self: Arc<Self>, task: Arc<TaskContext>) -> Result<JoinStream> {
        let reader = self.search.source().open(Arc::clone(&task)).await?;
        let candidates = match self.prefilter.clone() {
            Some(rows) => Some(collect_row_ids(execute_stream(rows, Arc::clone(&task))?).await?),
            None => None,
        };
        Ok(JoinStream {
            ranker: Arc::new(BatchRanker {
                reader,
                search: self.search.search.clone(),
                candidates,
            }),
            input: execute_stream(Arc::clone(&self.input), Arc::clone(&task))?.fuse(),
            rest: None,
            left: RecordBatch::new_empty(self.input.schema()),
            pairs: Vec::new().into_iter(),
            memory: MemoryConsumer::new(self.name()).register(task.memory_pool()),
            node: self,
        })
    }
}

fn properties(schema: SchemaRef, input: &Plan) -> Arc<PlanProperties> {
    let emission = match input.pipeline_behavior() {
        EmissionType::Final => EmissionType::Final,
        _ => EmissionType::Incremental,
    };
    Arc::new(PlanProperties::new(
        EquivalenceProperties::new(schema),
        Partitioning::UnknownPartitioning(1),
        emission,
        input.boundedness(),
    ))
}

/// A row of the current batch, with a row that it found.
type Pair = (u32, Option<Hit>);

struct JoinStream {
    node: Arc<SearchJoinExec>,
    ranker: Arc<BatchRanker>,
    input: stream::Fuse<SendableRecordBatchStream>,
    /// Input rows that did not fit in the current batch.
    rest: Option<RecordBatch>,
    /// The current batch, and its output that is still to be read.
    left: RecordBatch,
    pairs: std::vec::IntoIter<Pair>,
    memory: MemoryReservation,
}

impl JoinStream {
    async fn next(mut self) -> Result<Option<(RecordBatch, Self)>> {
        while self.pairs.len() == 0 {
            self.left = self.next_queries().await?;
            if self.left.num_rows() == 0 {
                return Ok(None);
            }
            self.search().await?;
        }
        let batch_size = self.ranker.reader.task.session_config().batch_size();
        let pairs = self.pairs.by_ref().take(batch_size.max(1)).collect();
        let rows = read(&self.node, &self.ranker, &self.left, pairs).await?;
        Ok(Some((rows, self)))
    }

    async fn next_queries(&mut self) -> Result<RecordBatch> {
        let search = &self.ranker.search;
        let hits = search.k.saturating_mul(search.refine_factor.unwrap_or(1));
        let mut room = (MAX_HITS / hits.max(1)).clamp(1, MAX_QUERIES);
        let mut batches = Vec::new();
        while room > 0 {
            let rows = match self.rest.take() {
                Some(rows) => Some(rows),
                None => self.input.try_next().await?,
            };
            let Some(rows) = rows else { break };
            let taken = room.min(rows.num_rows());
            let rest = rows.num_rows() - taken;
            self.rest = (rest > 0).then(|| rows.slice(taken, rest));
            batches.push(rows.slice(0, taken));
            room -= taken;
        }
        Ok(concat_batches(&self.node.input.schema(), &batches)?)
    }

    /// Finds the rows for the current batch.
    async fn search(&mut self) -> Result<()> {
        let queries = &self.left.columns()[self.node.left_columns()..];
        let (mut searches, mut is_searched) = (Vec::new(), Vec::new());
        for row in 0..self.left.num_rows() {
            let values = queries
                .iter()
                .map(|it| ScalarValue::try_from_array(it, row));
            let values = values.collect::<Result<Vec<_>>>()?;
            let search = self.node.query.bind(&self.ranker.search, &values)?;
            if let Some(search) = &search {
                search.check(self.ranker.reader.dataset.schema())?;
            }
            is_searched.push(search.is_some());
            searches.extend(search);
        }

        let found = Arc::clone(&self.ranker).rank(searches).boxed();
        let (mut found, mut pairs) = (found.await?.into_iter(), Vec::<Pair>::new());
        for (row, is_searched) in (0..).zip(is_searched) {
            let hits = is_searched.then(|| found.next()).flatten();
            match hits.filter(|hits| !hits.is_empty()) {
                Some(hits) => pairs.extend(hits.into_iter().map(|hit| (row, Some(hit)))),
                None => pairs.extend(self.node.is_outer.then_some((row, None))),
            }
        }
        self.memory.try_resize(size_of_val(pairs.as_slice()))?;
        self.pairs = pairs.into_iter();
        Ok(())
    }
}

async fn read(
    node: &SearchJoinExec,
    ranker: &BatchRanker,
    left: &RecordBatch,
    pairs: Vec<Pair>,
) -> Result<RecordBatch> {
    let left_rows = UInt32Array::from_iter_values(pairs.iter().map(|(row, _)| *row));
    let (mut hits, mut found_rows) = (Vec::new(), Vec::new());
    for (_, hit) in pairs {
        found_rows.push(hit.is_some().then_some(hits.len() as u32));
        hits.extend(hit);
    }
    let found_rows = UInt32Array::from(found_rows);
    let found = node.search.read(&ranker.reader, &hits).await?;

    let columns = node.columns.iter().map(|column| -> Result<ArrayRef> {
        Ok(match *column {
            JoinOutput::Left(at) => take(left.column(at), &left_rows, None)?,
            JoinOutput::Found(at) if hits.len() == left_rows.len() => Arc::clone(found.column(at)),
            JoinOutput::Found(at) if hits.is_empty() => {
                arrow::array::new_null_array(found.column(at).data_type(), left_rows.len())
            }
            JoinOutput::Found(at) => take(found.column(at), &found_rows, None)?,
        })
    });
    let options = RecordBatchOptions::new().with_row_count(Some(left_rows.len()));
    let columns = columns.collect::<Result<_>>()?;
    Ok(RecordBatch::try_new_with_options(
        node.schema(),
        columns,
        &options,
    )?)
}

impl fmt::Debug for SearchJoinExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Verbose, f)
    }
}

impl DisplayAs for SearchJoinExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let join_type = if self.is_outer { "Left" } else { "Inner" };
        let search = fmt::from_fn(|f| self.search.fmt_as(format, f)).to_string();
        match search.strip_prefix(self.search.name()) {
            Some(details) => write!(f, "{}{details}, join_type={join_type}", self.name()),
            None => write!(f, "{search}\njoin_type={join_type}"),
        }
    }
}

impl ExecutionPlan for SearchJoinExec {
    fn name(&self) -> &str {
        "LanceSearchJoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        std::iter::once(&self.input)
            .chain(&self.prefilter)
            .collect()
    }

    /// One partition fills the batches best. Tasks share the work on each.
    fn required_input_distribution(&self) -> Vec<Distribution> {
        vec![Distribution::SinglePartition; self.children().len()]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let mut children = children.into_iter();
        let Some(input) = children.next() else {
            return internal_err!("a kNN join needs its queries");
        };
        Ok(Arc::new(Self {
            properties: properties(self.schema(), &input),
            input,
            prefilter: children.next(),
            metrics: ExecutionPlanMetricsSet::new(),
            ..Arc::unwrap_or_clone(self)
        }))
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.search.query.release();
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let batches = stream::once(Arc::new(self.clone()).start(task).boxed())
            .map_ok(|join| stream::try_unfold(join, |join| join.next().boxed()))
            .try_flatten()
            .map(move |rows| rows.record_output(&metrics));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn partition_statistics(&self, _: Option<usize>) -> Result<Arc<Statistics>> {
        let queries = self.input.partition_statistics(None)?.num_rows;
        let rows = queries.multiply(&Precision::Inexact(self.search.search.k));
        let unknown = Statistics::new_unknown(&self.schema());
        Ok(Arc::new(unknown.with_num_rows(rows)))
    }
}
