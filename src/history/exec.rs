//! The plan node of `lance_changes`. It has no codec, so on a cluster it runs on the client.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use roaring::RoaringTreemap;

use super::changes::Changes;
use super::reader::{Read, merge};
use crate::error::without_credentials;
use crate::table::QueryGuard;

#[derive(Clone)]
pub(super) struct LanceChangesExec {
    changes: Arc<Changes>,
    /// The columns to read, and the places in the output at which the kind of change goes.
    columns: Vec<usize>,
    kind_at: Vec<usize>,
    guard: QueryGuard,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl LanceChangesExec {
    /// The last column of `schema` is the kind of change.
    pub(super) fn try_new(
        changes: Changes,
        schema: &SchemaRef,
        projection: Option<&Vec<usize>>,
        guard: QueryGuard,
    ) -> Result<Self> {
        let count = schema.fields().len();
        let output = projection.cloned().unwrap_or_else(|| (0..count).collect());
        let is_kind = |column: usize| column + 1 == count;
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(schema.project(&output)?)),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Ok(Self {
            changes: Arc::new(changes),
            columns: output.iter().copied().filter(|at| !is_kind(*at)).collect(),
            kind_at: (0..output.len())
                .filter(|at| is_kind(output[*at]))
                .collect(),
            guard,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    async fn run(self, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let compared = MetricBuilder::new(&self.metrics).counter("rows_compared", 0);
        let found = self.changes.find(&context, &compared).await?;
        let kinds = [
            ("delete", false, found.unmatched.old),
            ("update_preimage", false, found.changed.old),
            ("update_postimage", true, found.changed.new),
            ("insert", true, found.unmatched.new),
        ];
        let (schema, mut parts) = (self.schema(), Vec::new());
        for (kind, is_new, rows) in kinds {
            let part = self.clone().read(kind, is_new, rows, Arc::clone(&context));
            parts.push(part.boxed());
        }
        let rows = stream::iter(parts).buffered(1).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, rows)))
    }

    async fn read(
        self,
        kind: &'static str,
        is_new: bool,
        rows: RoaringTreemap,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (changes, schema, kind_at) = (&self.changes, self.schema(), self.kind_at.clone());
        let add_kind = move |mut columns: Vec<ArrayRef>, rows: usize| -> Result<Vec<ArrayRef>> {
            for at in &kind_at {
                columns.insert(*at, Arc::new(StringArray::from(vec![kind; rows])));
            }
            Ok(columns)
        };
        let read = Read {
            rows: &rows,
            columns: &self.columns,
            filters: &changes.filters,
            convert: Arc::new(add_kind),
            schema: &schema,
        };
        let reader = if is_new { &changes.new } else { &changes.old };
        let streams = reader.read(&changes.state, &context, read).await?;
        Ok(merge(&schema, streams))
    }
}

impl fmt::Debug for LanceChangesExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for LanceChangesExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let table = without_credentials(self.changes.new.source.table().uri());
        let ((from, to), fragments) = (self.changes.versions, self.changes.diff.fragments);
        match format {
            DisplayFormatType::TreeRender => {
                write!(
                    f,
                    "table={table}\nfrom={from}\nto={to}\nfragments={fragments}"
                )
            }
            DisplayFormatType::Default | DisplayFormatType::Verbose => write!(
                f,
                "LanceChangesExec: table={table}, from={from}, to={to}, fragments={fragments}"
            ),
        }
    }
}

impl ExecutionPlan for LanceChangesExec {
    fn name(&self) -> &str {
        "LanceChangesExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.guard.release();
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let rows = stream::once(self.clone().run(context).boxed()).try_flatten();
        let rows = rows.inspect_ok(move |batch| baseline.record_output(batch.num_rows()));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
