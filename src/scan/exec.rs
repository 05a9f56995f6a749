//! The scan as a DataFusion plan node.

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::compute::SortOptions;
use datafusion::catalog::Session;
use datafusion::common::stats::Precision;
use datafusion::common::{Statistics, internal_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryLimit;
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
use super::join_keys::KeyFilter;
use super::metrics::{AllMetrics, ScanMetrics};
use super::null_aware_join::NullAwareJoinGuard;
use super::ordering::Key;
use super::plan::ScanPlan;
use super::stealing::WorkPool;
use super::stream::ScanPartition;
use super::{explain, ordering, projection, statistics};

#[derive(Clone)]
pub(crate) struct LanceScanExec {
    plan: Arc<ScanPlan>,
    /// One for each partition: consecutive runs of storage order.
    shares: Vec<Arc<AccessPlan>>,
    /// Set if the partitions may read each other's shares.
    work_pool: Option<Arc<WorkPool>>,
    /// It must stay one partition, because a LIMIT or OFFSET relies on storage order.
    keeps_storage_order: bool,
    /// It stays one partition, so that a repartition for a merge join keeps its order.
    feeds_merge_join: bool,
    /// The first key of a sort above that still runs, as a column of the plan.
    sorted_by: Option<(usize, SortOptions)>,
    /// The keys of the sort that the scan stands in for. It reports no other order.
    order: Vec<Key>,
    /// The size of the session's memory pool, if it has one.
    memory_limit: Option<usize>,
    dynamic: Vec<DynamicFilter>,
    /// On columns of the plan.
    key_filters: Vec<KeyFilter>,
    reports_bounds: bool,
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
        // `RepartitionExec::try_pushdown_sort` reaches only an input of one partition.
        let feeds_merge_join = config.optimizer.prefer_existing_sort
            && !config.optimizer.prefer_hash_join
            && ordering::suits_merge_join(&plan);
        let partitions = if keeps_storage_order || is_small || feeds_merge_join {
            1
        } else {
            config.execution.target_partitions
        };
        let shares = plan.access.split(partitions.max(1));
        Self {
            keeps_storage_order,
            feeds_merge_join,
            ..Self::from_parts(plan, shares)
        }
    }

    pub(super) fn for_session(plan: ScanPlan, session: &dyn Session) -> Self {
        let memory_limit = match session.runtime_env().memory_pool.memory_limit() {
            MemoryLimit::Finite(bytes) => Some(bytes),
            MemoryLimit::Infinite | MemoryLimit::Unknown => None,
        };
        Self {
            memory_limit,
            ..Self::new(plan, session.config_options())
        }
    }

    #[cfg(feature = "ballista")]
    pub(crate) fn with_shares(plan: ScanPlan, shares: Vec<AccessPlan>) -> Self {
        Self::from_parts(plan, shares)
    }

    fn from_parts(plan: ScanPlan, shares: Vec<AccessPlan>) -> Self {
        Self {
            properties: properties(&plan, shares.len(), &[]),
            null_aware_guard: Arc::new(NullAwareJoinGuard::new(shares.len())),
            plan: Arc::new(plan),
            shares: shares.into_iter().map(Arc::new).collect(),
            work_pool: None,
            keeps_storage_order: false,
            feeds_merge_join: false,
            sorted_by: None,
            order: Vec::new(),
            memory_limit: None,
            dynamic: Vec::new(),
            key_filters: Vec::new(),
            reports_bounds: false,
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

    pub(super) fn memory_limit(&self) -> Option<usize> {
        self.memory_limit
    }

    /// The scan in place of a sort by `keys`, if its rows are stored in that order.
    pub(super) fn in_order_of(&self, keys: &[Key]) -> Option<Self> {
        let is_free = self.order.is_empty() && self.plan.spec.limit.is_none();
        (is_free && ordering::is_stored_in(&self.plan, keys)).then(|| {
            Self {
                order: keys.to_vec(),
                sorted_by: None,
                ..self.clone()
            }
            .with_new_properties()
        })
    }

    /// The scan with its columns' bounds in its statistics. No node above may misuse them.
    pub(super) fn with_bounds(&self) -> Self {
        Self {
            reports_bounds: true,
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

    /// The scan with `filters` on its output columns, unless they would change what a limit keeps.
    pub(super) fn with_key_filters(&self, filters: &[KeyFilter]) -> Option<Self> {
        let spec = &self.plan.spec;
        let on_own_column = |filter: &KeyFilter| KeyFilter {
            column: spec.output[filter.column],
            ..filter.clone()
        };
        (!filters.is_empty() && spec.limit.is_none()).then(|| Self {
            key_filters: filters.iter().map(on_own_column).collect(),
            ..self.clone()
        })
    }

    /// The scan with partitions that take each other's rows, unless it has to keep an order.
    pub(super) fn with_work_stealing(&self) -> Option<Self> {
        let is_free =
            self.order.is_empty() && self.sorted_by.is_none() && self.plan.spec.limit.is_none();
        (is_free && self.shares.len() > 1).then(|| Self {
            work_pool: Some(Arc::default()),
            ..self.clone()
        })
    }

    fn split(mut self, partitions: usize) -> Self {
        self.work_pool = None;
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
        self.properties = properties(&self.plan, self.shares.len(), &self.order);
        self
    }
}

fn properties(plan: &ScanPlan, partitions: usize, order: &[Key]) -> Arc<PlanProperties> {
    let schema = &plan.spec.schema;
    let order = order.iter().map(|&(output, options)| {
        let column = Column::new(schema.field(output).name(), output);
        PhysicalSortExpr::new(Arc::new(column), options)
    });
    let mut equivalences = EquivalenceProperties::new(Arc::clone(schema));
    if order.len() > 0 {
        equivalences.add_ordering(order);
    }
    let properties = PlanProperties::new(
        equivalences,
        Partitioning::UnknownPartitioning(partitions),
        EmissionType::Incremental,
        Boundedness::Bounded,
    );
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}

/// The keys of `order`, if all are plain columns.
pub(super) fn sort_keys(order: &[PhysicalSortExpr]) -> Option<Vec<Key>> {
    let keys = order.iter();
    keys.map(|key| Some((key.expr.downcast_ref::<Column>()?.index(), key.options)))
        .collect()
}

/// Whether a sort key came down through a projection, which would derive more orders from the
/// scan's than the sort had reported, and some of them wrong.
///
/// The hook does not say. But a sort shares its keys with its own properties, while
/// `ProjectionExec::try_pushdown_sort` (DataFusion 54) makes new ones.
fn is_projected(key: &PhysicalSortExpr) -> bool {
    Arc::strong_count(&key.expr) == 1
}

/// A `Dataset` prints its store's options, which may hold credentials.
impl fmt::Debug for LanceScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Verbose, f)
    }
}

impl DisplayAs for LanceScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (dynamic, keys) = (&self.dynamic, &self.key_filters);
        explain::write(&self.plan, dynamic, keys, &self.properties, format, f)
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
            key_filters: Vec::new(),
            work_pool: self.work_pool.as_ref().map(|_| Arc::default()),
            metrics,
            ..Arc::unwrap_or_clone(self)
        }))
    }

    fn repartitioned(
        &self,
        partitions: usize,
        _: &ConfigOptions,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let changes = !self.keeps_storage_order
            && !self.feeds_merge_join
            && partitions > 0
            && partitions != self.shares.len();
        Ok(changes.then(|| Arc::new(self.clone().split(partitions)) as _))
    }

    fn try_swapping_with_projection(
        &self,
        node: &ProjectionExec,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        if !self.order.is_empty() {
            return Ok(None);
        }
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

    fn try_pushdown_sort(
        &self,
        order: &[PhysicalSortExpr],
    ) -> Result<SortOrderPushdownResult<Arc<dyn ExecutionPlan>>> {
        use SortOrderPushdownResult::{Exact, Inexact, Unsupported};
        let is_free =
            self.order.is_empty() && self.plan.spec.limit.is_none() && !self.keeps_storage_order;
        let Some(first) = order.first().filter(|_| is_free) else {
            return Ok(Unsupported);
        };
        let keys = sort_keys(order).filter(|_| !is_projected(first));
        if let Some(scan) = keys.and_then(|keys| self.in_order_of(&keys)) {
            let inner: Arc<dyn ExecutionPlan> = Arc::new(scan);
            // In place of a parallel sort `PushdownSort` puts a `BufferExec`, which cannot spill.
            // A sort that stays passes on rows that are already in its order.
            let buffer_may_fail = self.memory_limit.is_some() && self.shares.len() > 1;
            return Ok(match buffer_may_fail {
                true => Inexact { inner },
                false => Exact { inner },
            });
        }
        // The sort runs. Its first key identifies its top-k filter, and the zones to read first.
        let output = first.expr.downcast_ref::<Column>().map(Column::index);
        let Some(column) = output.and_then(|output| self.plan.spec.output.get(output)) else {
            return Ok(Unsupported);
        };
        let inner: Arc<dyn ExecutionPlan> = Arc::new(Self {
            sorted_by: Some((*column, first.options)),
            ..self.clone()
        });
        Ok(Inexact { inner })
    }

    /// Takes the limit of the top-k that it stands in for. Otherwise `PushdownSort` would add a
    /// `GlobalLimitExec`, even above several partitions.
    fn with_fetch(&self, limit: Option<usize>) -> Option<Arc<dyn ExecutionPlan>> {
        if self.order.is_empty() {
            return None;
        }
        let mut plan = ScanPlan::clone(&self.plan);
        plan.spec.limit = Some(limit?.min(plan.spec.limit.unwrap_or(usize::MAX)));
        Some(Arc::new(Self {
            plan: Arc::new(plan),
            ..self.clone()
        }))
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
            .filter_map(|offer| DynamicFilter::new(&offer.filter, spec, sorted_by))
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
            .get_or_init(|| Arc::new(statistics::of(&self.plan, self.reports_bounds)));
        let share = partition
            .filter(|_| self.shares.len() > 1)
            .and_then(|partition| self.shares.get(partition));
        let limits_each_share = !self.order.is_empty() && self.plan.spec.limit.is_some();
        if share.is_none() && self.dynamic.is_empty() && !limits_each_share {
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
        self.plan.query.release();
        let Some(share) = self.shares.get(partition) else {
            return internal_err!("the scan has no partition {partition}");
        };
        let has = |origin: Origin| self.dynamic.iter().any(|filter| filter.origin == origin);
        let pool = self.work_pool.as_ref().filter(|_| self.order.is_empty());
        let worker = pool.and_then(|pool| pool.join(partition, share, &task));
        let scan = ScanPartition {
            plan: Arc::clone(&self.plan),
            share: Arc::clone(share),
            worker: worker.map(Arc::new),
            partitions: self.shares.len(),
            dynamic: self.dynamic.clone(),
            key_filters: self.key_filters.clone(),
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
