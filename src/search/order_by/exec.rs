//! The plan node below an `ORDER BY` distance.

use std::fmt;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, RecordBatchOptions};
use datafusion::common::stats::Precision;
use datafusion::common::{Statistics, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput, Time,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties, execute_stream,
};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::Plan;
use super::candidates::Candidates;
use super::key::DistanceKey;
use super::rows::TableRows;
use crate::error::without_credentials;
use crate::scan::ScanColumn;
use crate::search::Search;
use crate::search::exec::collect_row_ids;
use crate::search::rank::rank;
use crate::search::read::{RowReader, RowSource, addresses_of};

/// Gives the rows that can be among the first `k`, in no order.
#[derive(Clone)]
pub(super) struct NearestExec {
    source: RowSource,
    columns: Vec<ScanColumn>,
    key: DistanceKey,
    k: usize,
    /// The index to search. Without one the search is exact.
    index: Option<String>,
    /// For an exact search, each row's vector and address. With an index, the ids of the rows that
    /// pass the `WHERE`, if there is one.
    input: Option<Plan>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl NearestExec {
    pub(super) fn new(
        rows: &TableRows<'_>,
        key: DistanceKey,
        k: usize,
        index: Option<String>,
        input: Option<Plan>,
    ) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::clone(&rows.schema)),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        let node = Self {
            source: RowSource::of_scan(rows.scan),
            columns: rows.columns.clone(),
            key,
            k,
            index,
            input: None,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        };
        node.with_input(input)
    }

    fn with_input(self, input: Option<Plan>) -> Self {
        let partitions = match (&input, &self.index) {
            (Some(input), None) => input.output_partitioning().partition_count(),
            _ => 1,
        };
        let properties = PlanProperties::clone(&self.properties)
            .with_partitioning(Partitioning::UnknownPartitioning(partitions));
        Self {
            input,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
            ..self
        }
    }

    /// The addresses of the rows of one partition to pass on, a group at a time.
    async fn find(
        &self,
        reader: &RowReader,
        partition: usize,
        time: Time,
    ) -> Result<BoxStream<'static, Result<Vec<u64>>>> {
        if self.index.is_some() {
            let found = self.search_index(reader).boxed().await;
            return Ok(stream::iter([found]).boxed());
        }
        let Some(input) = &self.input else {
            return internal_err!("an exact search has no input");
        };
        let input = input.execute(partition, Arc::clone(&reader.task))?;
        // If the query fails, DataFusion raises that error when it sees the first row.
        let query = self.key.query().ok().flatten().unwrap_or_default();
        let candidates = Candidates::new(self.key.distance, self.key.options, &query, self.k);
        let groups = stream::try_unfold(Some((input, candidates)), move |state| {
            next_candidates(state, time.clone())
        });
        Ok(groups.boxed())
    }

    async fn search_index(&self, reader: &RowReader) -> Result<Vec<u64>> {
        let Some(query) = self.key.query()? else {
            return Ok(Vec::new());
        };
        let search = Search::vector(&self.key.column_name(), query)
            .with_k(self.k)
            .with_distance_type(&self.key.distance.to_string());
        search.check(reader.dataset.schema())?;
        let candidates = match self.input.clone() {
            Some(rows) => {
                let rows = execute_stream(rows, Arc::clone(&reader.task))?;
                Some(collect_row_ids(rows).await?)
            }
            None => None,
        };
        let hits = rank(reader, &search, candidates.as_ref()).await?;
        Ok(hits.into_iter().map(|hit| hit.address).collect())
    }

    /// `rows` without the address that follows the columns.
    fn output(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let columns = rows.columns().iter().take(self.columns.len()).cloned();
        let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
        let rows = RecordBatch::try_new_with_options(self.schema(), columns.collect(), &options);
        Ok(rows?)
    }
}

/// `None` once the input has ended.
type Progress = Option<(SendableRecordBatchStream, Candidates)>;

async fn next_candidates(state: Progress, time: Time) -> Result<Option<(Vec<u64>, Progress)>> {
    let Some((mut input, mut candidates)) = state else {
        return Ok(None);
    };
    while let Some(rows) = input.try_next().await? {
        let _timer = time.timer();
        let Some(vectors) = rows.column(0).as_fixed_size_list_opt() else {
            return internal_err!("an exact search was given no vectors");
        };
        candidates.add(vectors, addresses_of(&rows))?;
        if candidates.is_full() {
            return Ok(Some((candidates.take(), Some((input, candidates)))));
        }
    }
    Ok(Some((candidates.take(), None)))
}

impl fmt::Debug for NearestExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Verbose, f)
    }
}

impl DisplayAs for NearestExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let columns = Vec::from_iter(self.columns.iter().map(|it| it.field.name().as_str()));
        let mut parts = vec![
            format!("table={}", without_credentials(self.source.dataset.uri())),
            format!("version={}", self.source.dataset.version_id()),
            format!("columns=[{}]", columns.join(", ")),
            format!("nearest={}", self.key.column_name()),
            format!("distance_type={}", self.key.distance),
            format!("k={}", self.k),
        ];
        match &self.index {
            Some(index) => parts.extend(["search=approximate".into(), format!("index={index}")]),
            None => parts.push("search=exact".into()),
        }
        match format {
            DisplayFormatType::TreeRender => f.write_str(&parts.join("\n")),
            _ => write!(f, "{}: {}", self.name(), parts.join(", ")),
        }
    }
}

impl ExecutionPlan for NearestExec {
    fn name(&self) -> &str {
        "LanceNearestExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.input.iter().collect()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        self.input.iter().map(|_| false).collect()
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(
            Arc::unwrap_or_clone(self).with_input(children.pop()),
        ))
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.source.query.release();
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let time = metrics.elapsed_compute().clone();
        let node = Arc::new(self.clone());
        let finder = Arc::clone(&node);
        let groups = stream::once(async move {
            let reader = Arc::new(finder.source.open(task).await?);
            let found = finder.find(&reader, partition, time).await?;
            let found = found.try_filter(|addresses| std::future::ready(!addresses.is_empty()));
            Result::<_>::Ok(found.and_then(move |addresses| {
                let (reader, columns) = (Arc::clone(&reader), finder.columns.clone());
                async move { reader.scan(columns, addresses).await }.boxed()
            }))
        });
        let batches = groups
            .try_flatten()
            .try_flatten()
            .map(move |rows| node.output(&rows?).record_output(&metrics));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn partition_statistics(&self, _: Option<usize>) -> Result<Arc<Statistics>> {
        let unknown = Statistics::new_unknown(&self.schema());
        Ok(Arc::new(unknown.with_num_rows(Precision::Inexact(self.k))))
    }
}
