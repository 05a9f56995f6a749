//! The plan node of a search.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float32Array, RecordBatch, RecordBatchOptions, UInt64Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::{SchemaRef, UInt64Type};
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
use lance::dataset::ProjectionRequest;
use lance::dataset::scanner::RowAddrMask;
use lance_core::ROW_ID;
use lance_core::datatypes::{BlobHandling, format_field_path};

use super::Search;
use super::rank::{Candidates, Hit, rank};
use crate::dataset::to_sql_array;
use crate::error::{At, without_credentials};

/// Gives the best rows of a search, best first, in one partition.
#[derive(Clone)]
pub(crate) struct SearchExec {
    pub(crate) dataset: Arc<Dataset>,
    pub(crate) search: Search,
    /// Gives the `_rowid` and `_rowaddr` of the rows that may be found. Without it, all may.
    prefilter: Option<Arc<dyn ExecutionPlan>>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl SearchExec {
    /// `schema` names the columns of the table, and the scores, that are wanted.
    pub(crate) fn new(
        dataset: Arc<Dataset>,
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
            prefilter,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    async fn find(&self, prefilter: Option<SendableRecordBatchStream>) -> Result<Vec<Hit>> {
        let candidates = match prefilter {
            Some(rows) => Some(collect_candidates(rows).await?),
            None => None,
        };
        Box::pin(rank(&self.dataset, &self.search, candidates.as_ref())).await
    }

    async fn read(&self, hits: &[Hit]) -> Result<RecordBatch> {
        let (schema, scores) = (self.schema(), self.search.score_fields());
        let names = schema.fields().iter().map(|field| field.name().as_str());
        let stored: Vec<&str> = names
            .filter(|name| scores.iter().all(|score| score.name() != name))
            .collect();
        let row_ids: Vec<u64> = hits.iter().map(|hit| hit.row_id).collect();
        let rows = match stored.is_empty() {
            true => None,
            false => Some(Box::pin(take(&self.dataset, &row_ids, &stored)).await?),
        };

        let columns = schema.fields().iter().map(|field| -> Result<ArrayRef> {
            if let Some(at) = scores.iter().position(|score| score.name() == field.name()) {
                return Ok(Arc::new(
                    hits.iter()
                        .map(|hit| hit.scores[at])
                        .collect::<Float32Array>(),
                ));
            }
            let rows = rows
                .as_ref()
                .ok_or_else(|| internal_datafusion_err!("no column was read"))?;
            let at = rows.schema_ref().index_of(field.name())?;
            to_sql_array(
                rows.schema_ref().field(at),
                Arc::clone(rows.column(at)),
                field.data_type(),
            )
        });
        let options = RecordBatchOptions::new().with_row_count(Some(hits.len()));
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(&schema),
            columns.collect::<Result<_>>()?,
            &options,
        )?)
    }
}

async fn collect_candidates(mut rows: SendableRecordBatchStream) -> Result<Candidates> {
    let mut candidates = Candidates::default();
    while let Some(batch) = rows.try_next().await? {
        let numbers = |at: usize| batch.columns().get(at)?.as_primitive_opt::<UInt64Type>();
        let (Some(row_ids), Some(addresses)) = (numbers(0), numbers(1)) else {
            return internal_err!("a prefilter must give row ids and addresses");
        };
        candidates.row_ids.extend(row_ids.values().iter());
        let runs = addresses.values().chunk_by(|a, b| a >> 32 == b >> 32);
        candidates
            .fragments
            .extend(runs.map(|run| (run[0] >> 32) as u32));
    }
    Ok(candidates)
}

/// The `columns` of the rows with these ids, in their order.
async fn take(dataset: &Dataset, row_ids: &[u64], columns: &[&str]) -> Result<RecordBatch> {
    let (uri, schema) = (dataset.uri(), dataset.schema());
    let stored = || {
        columns
            .iter()
            .filter_map(|name| schema.fields.iter().find(|field| field.name == *name))
    };
    if stored().count() == columns.len() && !stored().any(|field| field.is_blob()) {
        let ids: Vec<i32> = stored().map(|field| field.id).collect();
        let projection = ProjectionRequest::from_schema(schema.project_by_ids(&ids, true));
        return dataset.take_rows(row_ids, projection).await.at(uri);
    }

    // Only a scan gives system columns, and the bytes of blobs.
    let mut scanner = dataset.scan();
    if stored().any(|field| field.is_blob()) {
        let blobs = stored()
            .filter(|field| field.is_blob())
            .map(|field| field.id.unsigned_abs());
        scanner.blob_handling(BlobHandling::SomeBlobsBinary(blobs.collect()));
    }
    let mut paths: Vec<String> = columns
        .iter()
        .map(|name| format_field_path(&[name]))
        .collect();
    if !columns.contains(&ROW_ID) {
        paths.push(ROW_ID.to_owned());
    }
    scanner.with_row_id_prefilter(RowAddrMask::from_allowed(row_ids.iter().collect()));
    let rows = scanner
        .project(&paths)
        .at(uri)?
        .try_into_batch()
        .await
        .at(uri)?;
    let found = rows
        .column_by_name(ROW_ID)
        .and_then(|ids| ids.as_primitive_opt::<UInt64Type>());
    let positions: HashMap<u64, u64> = found
        .iter()
        .flat_map(|ids| ids.values().iter().copied())
        .zip(0..)
        .collect();
    let order = row_ids
        .iter()
        .map(|id| positions.get(id).copied())
        .collect::<Option<Vec<_>>>();
    let order = order
        .ok_or_else(|| internal_datafusion_err!("a row that the search found could not be read"))?;
    Ok(take_record_batch(&rows, &UInt64Array::from(order))?)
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
        let (dataset, search) = (Arc::clone(&self.dataset), self.search.clone());
        Ok(Arc::new(Self::new(
            dataset,
            search,
            self.schema(),
            children.pop(),
        )))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batch_size = context.session_config().batch_size().max(1);
        let metrics = Arc::new(BaselineMetrics::new(&self.metrics, partition));
        let prefilter = self
            .prefilter
            .clone()
            .map(|plan| datafusion::physical_plan::execute_stream(plan, context));
        let (node, prefilter) = (Arc::new(self.clone()), prefilter.transpose()?);

        let batches = stream::once(async move {
            let hits = Arc::new(node.find(prefilter).await?);
            let batches = stream::iter((0..hits.len()).step_by(batch_size)).then(move |start| {
                let (node, hits, metrics) =
                    (Arc::clone(&node), Arc::clone(&hits), Arc::clone(&metrics));
                async move {
                    let end = hits.len().min(start.saturating_add(batch_size));
                    node.read(&hits[start..end]).await.record_output(&metrics)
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
