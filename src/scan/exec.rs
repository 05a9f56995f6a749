//! The scan as a DataFusion plan node.

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::compute::SortOptions;
use datafusion::common::stats::Precision;
use datafusion::common::{Statistics, internal_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::filter_pushdown::{
    ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation,
};
use datafusion::physical_plan::metrics::{BaselineMetrics, MetricsSet};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
    SortOrderPushdownResult,
};
use futures::{StreamExt, stream};
use lance::Dataset;

use super::access::AccessPlan;
use super::dynamic::{DynamicFilter, Origin, SoundFilters};
use super::metrics::{AllMetrics, ScanMetrics};
use super::null_aware_join::NullAwareJoinGuard;
use super::plan::ScanPlan;
use super::stream::ScanPartition;
use super::{explain, ordering, projection, statistics};

#[derive(Clone)]
pub(crate) struct LanceScanExec {
    plan: Arc<ScanPlan>,
    /// One for each partition: consecutive runs of storage order.
    shares: Vec<Arc<AccessPlan>>,
    /// It must stay one partition, because a LIMIT or OFFSET relies on storage order.
    keeps_storage_order: bool,
    /// The first key of a sort directly above, as a column of the plan.
    sorted_by: Option<(usize, SortOptions)>,
    /// Where the orders that it reports put NULLs, if either is true.
    nulls_first: Option<bool>,
    dynamic: Vec<DynamicFilter>,
    is_never_cast: bool,
    properties: Arc<PlanProperties>,
    statistics: OnceLock<Arc<Statistics>>,
    null_aware_guard: Arc<NullAwareJoinGuard>,
    metrics: AllMetrics,
}

impl LanceScanExec {
    pub(crate) fn new(plan: ScanPlan, config: &ConfigOptions) -> Self {
        // Only one partition can return the first rows in storage order.
        let keeps_storage_order = plan.spec.limit.is_some() && plan.all_rows_match;
        let is_small = plan.access.rows() <= config.execution.batch_size as u64;
        let partitions = if keeps_storage_order || is_small {
            1
        } else {
            config.execution.target_partitions
        };
        let shares = plan.access.split(partitions.max(1));
        // A merge join wants NULLs first.
        let nulls_first = (!config.optimizer.prefer_hash_join).then_some(true);
        Self {
            keeps_storage_order,
            ..Self::from_parts(plan, shares, nulls_first)
        }
    }

    #[cfg(feature = "ballista")]
    pub(crate) fn with_shares(plan: ScanPlan, shares: Vec<AccessPlan>) -> Self {
        Self::from_parts(plan, shares, None)
    }

    fn from_parts(plan: ScanPlan, shares: Vec<AccessPlan>, nulls_first: Option<bool>) -> Self {
        Self {
            properties: properties(&plan, shares.len(), ordering::orderings(&plan, nulls_first)),
            nulls_first,
            null_aware_guard: Arc::new(NullAwareJoinGuard::new(shares.len())),
            plan: Arc::new(plan),
            shares: shares.into_iter().map(Arc::new).collect(),
            keeps_storage_order: false,
            sorted_by: None,
            dynamic: Vec::new(),
            is_never_cast: false,
            statistics: OnceLock::new(),
            metrics: AllMetrics::default(),
        }
    }

    pub(crate) fn dataset(&self) -> &Arc<Dataset> {
        &self.plan.dataset
    }

    pub(crate) fn plan(&self) -> &ScanPlan {
        &self.plan
    }

    /// The rows that each partition reads.
    pub(crate) fn shares(&self) -> &[Arc<AccessPlan>] {
        &self.shares
    }

    /// The same rows as one partition, in storage order.
    pub(crate) fn in_storage_order(&self) -> Arc<dyn ExecutionPlan> {
        Arc::new(
            Self {
                keeps_storage_order: true,
                sorted_by: None,
                ..self.clone()
            }
            .split(1),
        )
    }

    pub(super) fn keeps_storage_order(&self) -> bool {
        self.keeps_storage_order
    }

    /// No node above casts a column and keeps its statistics.
    pub(super) fn never_cast(&self) -> Self {
        Self {
            is_never_cast: true,
            statistics: OnceLock::new(),
            ..self.clone()
        }
    }

    /// Uses these dynamic filters and no others.
    pub(super) fn with_sound_filters(&self, sound: &SoundFilters) -> Self {
        let mut scan = self.clone();
        scan.dynamic.retain_mut(|filter| {
            let origin = filter.expr.expression_id().and_then(|id| sound.get(&id));
            origin.map(|origin| filter.origin = *origin).is_some()
        });
        scan
    }

    fn split(mut self, partitions: usize) -> Self {
        self.shares = self
            .plan
            .access
            .split(partitions)
            .into_iter()
            .map(Arc::new)
            .collect();
        self.null_aware_guard = Arc::new(NullAwareJoinGuard::new(partitions));
        self.with_new_properties()
    }

    fn with_new_properties(mut self) -> Self {
        // Under a sort, a top-k may have the rows read in another order.
        let orderings = match self.sorted_by {
            None => ordering::orderings(&self.plan, self.nulls_first),
            Some(_) => Vec::new(),
        };
        self.properties = properties(&self.plan, self.shares.len(), orderings);
        self
    }
}

fn properties(
    plan: &ScanPlan,
    partitions: usize,
    orderings: Vec<Vec<PhysicalSortExpr>>,
) -> Arc<PlanProperties> {
    let properties = PlanProperties::new(
        EquivalenceProperties::new_with_orderings(Arc::clone(&plan.spec.schema), orderings),
        Partitioning::UnknownPartitioning(partitions),
        EmissionType::Incremental,
        Boundedness::Bounded,
    );
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}

/// A `Dataset` prints its store's options, which may hold credentials.
impl fmt::Debug for LanceScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Verbose, f)
    }
}

impl DisplayAs for LanceScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        explain::write(&self.plan, &self.dynamic, &self.properties, format, f)
    }
}

impl ExecutionPlan for LanceScanExec {
    fn name(&self) -> &str {
        "LanceScanExec"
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

    /// The operators above make new dynamic filters, and the old ones describe the last run.
    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        let metrics = AllMetrics::default();
        Ok(Arc::new(Self {
            dynamic: Vec::new(),
            metrics,
            ..Arc::unwrap_or_clone(self)
        }))
    }

    fn repartitioned(
        &self,
        partitions: usize,
        _: &ConfigOptions,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let changes =
            !self.keeps_storage_order && partitions > 0 && partitions != self.shares.len();
        Ok(changes.then(|| Arc::new(self.clone().split(partitions)) as _))
    }

    fn try_swapping_with_projection(
        &self,
        node: &ProjectionExec,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        projection::push_down(&self.plan.spec, node, |spec| {
            let plan = Arc::new(self.plan.with_columns_of(spec)?);
            Ok(Arc::new(
                Self {
                    plan,
                    statistics: OnceLock::new(),
                    ..self.clone()
                }
                .with_new_properties(),
            ))
        })
    }

    /// If the sort stays, its key is recorded to recognise its top-k filter later.
    fn try_pushdown_sort(
        &self,
        order: &[PhysicalSortExpr],
    ) -> Result<SortOrderPushdownResult<Arc<dyn ExecutionPlan>>> {
        let first = order
            .first()
            .filter(|_| self.plan.spec.limit.is_none() && !self.keeps_storage_order);
        let column = first.and_then(|key| {
            self.plan
                .spec
                .output
                .get(key.expr.downcast_ref::<Column>()?.index())
        });
        let Some((key, column)) = first.zip(column) else {
            return Ok(SortOrderPushdownResult::Unsupported);
        };
        let in_order = Self {
            nulls_first: Some(key.options.nulls_first),
            ..self.clone()
        }
        .with_new_properties();
        if in_order
            .properties
            .equivalence_properties()
            .ordering_satisfy(order.to_vec())?
        {
            return Ok(SortOrderPushdownResult::Exact {
                inner: Arc::new(in_order),
            });
        }
        let inner = Self {
            sorted_by: Some((*column, key.options)),
            ..self.clone()
        }
        .with_new_properties();
        Ok(SortOrderPushdownResult::Inexact {
            inner: Arc::new(inner),
        })
    }

    fn handle_child_pushdown_result(
        &self,
        phase: FilterPushdownPhase,
        result: ChildPushdownResult,
        _: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Arc<dyn ExecutionPlan>>> {
        let (spec, sorted_by) = (&self.plan.spec, self.sorted_by.map(|(column, _)| column));
        let offered = result
            .parent_filters
            .iter()
            .filter(|_| phase == FilterPushdownPhase::Post && spec.limit.is_none());
        let dynamic: Vec<_> = offered
            .filter_map(|offer| DynamicFilter::new(&offer.filter, &spec.output, sorted_by))
            .collect();
        // Every filter is optional here, so the operator that made it still applies it.
        let answer = FilterPushdownPropagation::all_unsupported(result);
        if dynamic.is_empty() {
            return Ok(answer);
        }
        Ok(answer.with_updated_node(Arc::new(Self {
            dynamic,
            ..self.clone()
        }) as _))
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        let all = self
            .statistics
            .get_or_init(|| Arc::new(statistics::of(&self.plan, self.is_never_cast)));
        let share = partition
            .filter(|_| self.shares.len() > 1)
            .and_then(|partition| self.shares.get(partition));
        if share.is_none() && self.dynamic.is_empty() {
            return Ok(Arc::clone(all));
        }
        let part = share.map_or(1.0, |share| {
            share.rows() as f64 / self.plan.access.rows().max(1) as f64
        });
        let scale = |figure: Precision<usize>| figure.with_estimated_selectivity(part);
        let mut statistics = Statistics::clone(all).to_inexact();
        (statistics.num_rows, statistics.total_byte_size) =
            (scale(all.num_rows), scale(all.total_byte_size));
        Ok(Arc::new(statistics))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.set.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let Some(share) = self.shares.get(partition) else {
            return internal_err!("the scan has no partition {partition}");
        };
        let has = |origin: Origin| self.dynamic.iter().any(|filter| filter.origin == origin);
        let scan = ScanPartition {
            plan: Arc::clone(&self.plan),
            share: Arc::clone(share),
            partitions: self.shares.len(),
            dynamic: self.dynamic.clone(),
            best_first: self.sorted_by.filter(|_| has(Origin::TopK)),
            limit: self.plan.spec.limit,
            metrics: ScanMetrics::new(&self.metrics, partition),
        };
        if partition == 0 {
            scan.metrics.add_skipped_by_planning(&self.plan);
        }
        let mut batches = match has(Origin::Parent) {
            true => Arc::clone(&self.null_aware_guard).run(partition, scan, task),
            false => scan.run(task),
        };
        let baseline = BaselineMetrics::new(&self.metrics.set, partition);
        let measured = stream::poll_fn(move |context| {
            let _timer = baseline.elapsed_compute().timer();
            baseline.record_poll(batches.poll_next_unpin(context))
        });
        Ok(make_cooperative(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            measured,
        ))))
    }
}
