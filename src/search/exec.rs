//! The plan node of a search.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float32Array, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{FieldRef, SchemaRef, UInt64Type};
use datafusion::common::stats::Precision;
use datafusion::common::{Statistics, internal_datafusion_err, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, Partitioning, PlanProperties,
};
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use roaring::{RoaringBitmap, RoaringTreemap};

use super::Search;
use super::rank::{Hit, rank};
use super::read::{RowReader, RowSource};
use crate::error::without_credentials;
use crate::scan::ScanCaches;
use crate::table::QueryGuard;

/// Gives the best rows of a search, best first, in one partition.
#[derive(Clone)]
pub(crate) struct SearchExec {
    pub(crate) dataset: Arc<Dataset>,
    pub(crate) search: Search,
    pub(crate) verify_checksums: bool,
    pub(super) query: QueryGuard,
    /// Gives the `_rowid` of each candidate row. Without it, every row is a candidate.
    prefilter: Option<Arc<dyn ExecutionPlan>>,
    caches: Arc<ScanCaches>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl SearchExec {
    /// `schema` names the columns of the table, and the scores, that are wanted.
    pub(crate) fn new(
        dataset: Arc<Dataset>,
        caches: Arc<ScanCaches>,
        search: Search,
        schema: SchemaRef,
        prefilter: Option<Arc<dyn ExecutionPlan>>,
    ) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Self {
            dataset,
            search,
            verify_checksums: false,
            query: QueryGuard::default(),
            prefilter,
            caches,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    pub(super) fn source(&self) -> RowSource {
        RowSource {
            dataset: Arc::clone(&self.dataset),
            caches: Arc::clone(&self.caches),
            verify_checksums: self.verify_checksums,
            query: self.query.clone(),
        }
    }

    async fn find(
        &self,
        reader: &RowReader,
        prefilter: Option<SendableRecordBatchStream>,
    ) -> Result<Vec<Hit>> {
        let candidates = match prefilter {
            Some(rows) => Some(collect_row_ids(rows).await?),
            None => None,
        };
        Box::pin(rank(reader, &self.search, candidates.as_ref())).await
    }

    pub(super) async fn read(&self, reader: &RowReader, hits: &[Hit]) -> Result<RecordBatch> {
        let (schema, scores) = (self.schema(), self.search.score_fields());
        let mut stored: Vec<FieldRef> = schema.fields().to_vec();
        stored.retain(|field| scores.iter().all(|score| score.name() != field.name()));
        let addresses: Vec<u64> = hits.iter().map(|hit| hit.address).collect();
        let rows = Box::pin(reader.take(&stored, &addresses)).await?;

        let mut stored = rows.columns().iter().cloned();
        let columns = schema.fields().iter().map(|field| -> Result<ArrayRef> {
            match scores.iter().position(|score| score.name() == field.name()) {
                Some(at) => {
                    let values: Float32Array = hits.iter().map(|hit| hit.scores[at]).collect();
                    Ok(Arc::new(values))
                }
                None => (stored.next())
                    .ok_or_else(|| internal_datafusion_err!("{} was not read", field.name())),
            }
        });
        let options = RecordBatchOptions::new().with_row_count(Some(hits.len()));
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(&schema),
            columns.collect::<Result<_>>()?,
            &options,
        )?)
    }
}

pub(super) async fn collect_row_ids(mut rows: SendableRecordBatchStream) -> Result<RoaringTreemap> {
    // `RoaringBitmap::extend` is far faster than `RoaringTreemap::extend`.
    let mut by_upper_half = BTreeMap::<u32, RoaringBitmap>::new();
    while let Some(batch) = rows.try_next().await? {
        let row_ids = batch.columns().first();
        let Some(row_ids) = row_ids.and_then(|ids| ids.as_primitive_opt::<UInt64Type>()) else {
            return internal_err!("a prefilter must give row ids");
        };
        for run in row_ids.values().chunk_by(|a, b| a >> 32 == b >> 32) {
            let lower_halves = by_upper_half.entry((run[0] >> 32) as u32).or_default();
            lower_halves.extend(run.iter().map(|id| *id as u32));
        }
    }
    Ok(RoaringTreemap::from_bitmaps(by_upper_half))
}

impl fmt::Debug for SearchExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Verbose, f)
    }
}

impl DisplayAs for SearchExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let schema = self.schema();
        let columns: Vec<&str> = schema
            .fields()
            .iter()
            .map(|field| field.name().as_str())
            .collect();
        let (table, version) = (
            without_credentials(self.dataset.uri()),
            self.dataset.version_id(),
        );
        let (columns, search) = (columns.join(", "), &self.search);
        match format {
            DisplayFormatType::TreeRender => write!(
                f,
                "table={table}\nversion={version}\ncolumns={columns}\n{}",
                search.to_string().replace(", ", "\n")
            ),
            _ => write!(
                f,
                "{}: table={table}, version={version}, columns=[{columns}], {search}",
                self.name()
            ),
        }
    }
}

impl ExecutionPlan for SearchExec {
    fn name(&self) -> &str {
        "LanceSearchExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.prefilter.iter().collect()
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        self.prefilter
            .iter()
            .map(|_| Distribution::SinglePartition)
            .collect()
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self {
            prefilter: children.pop(),
            metrics: ExecutionPlanMetricsSet::new(),
            ..Arc::unwrap_or_clone(self)
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.query.release();
        let batch_size = context.session_config().batch_size().max(1);
        let metrics = Arc::new(BaselineMetrics::new(&self.metrics, partition));
        let task = Arc::clone(&context);
        let prefilter = self
            .prefilter
            .clone()
            .map(|plan| datafusion::physical_plan::execute_stream(plan, context));
        let (node, prefilter) = (Arc::new(self.clone()), prefilter.transpose()?);

        let batches = stream::once(async move {
            let reader = Arc::new(node.source().open(task).await?);
            let hits = Arc::new(node.find(&reader, prefilter).await?);
            let batches = stream::iter((0..hits.len()).step_by(batch_size)).then(move |start| {
                let (node, reader) = (Arc::clone(&node), Arc::clone(&reader));
                let (hits, metrics) = (Arc::clone(&hits), Arc::clone(&metrics));
                async move {
                    let end = hits.len().min(start.saturating_add(batch_size));
                    let rows = node.read(&reader, &hits[start..end]).await;
                    rows.record_output(&metrics)
                }
            });
            Result::<_>::Ok(batches)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches.try_flatten(),
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn partition_statistics(&self, _: Option<usize>) -> Result<Arc<Statistics>> {
        let unknown = Statistics::new_unknown(&self.schema());
        Ok(Arc::new(
            unknown.with_num_rows(Precision::Inexact(self.search.k)),
        ))
    }
}
