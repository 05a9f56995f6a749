//! Decides whether a finished plan goes to the cluster.
//!
//! Ballista runs each partition of a stage in a task of its own, on its own copy of the plan. A
//! node whose partitions share state would give wrong rows there without any error. So only nodes
//! that are known to be safe are sent, and a plan with any other runs on the client.

use std::sync::Arc;

use ballista_core::config::BallistaConfig;
use datafusion::common::JoinType;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::TaskContext;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion_physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, PartitionMode};
use datafusion_physical_plan::repartition::RepartitionExec;
use datafusion_physical_plan::sorts::sort::SortExec;
use datafusion_physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};

use super::exec::ClusterExec;
use crate::codec::LancePhysicalCodec;
use crate::physical_plan;
use crate::scan::LanceScanExec;
use crate::search::SearchExec;

const COMMIT_NODE: &str = "LanceCommitExec";
/// A plan with none of these is not worth sending.
const LANCE_NODES: [&str; 3] = ["LanceScanExec", "LanceSearchExec", "LanceWriteExec"];
const ALWAYS_SAFE: [&str; 21] = [
    "AggregateExec",
    "BoundedWindowAggExec",
    "BufferExec",
    "CoalescePartitionsExec",
    "CooperativeExec",
    "CrossJoinExec",
    "EmptyExec",
    "FilterExec",
    "GlobalLimitExec",
    "InterleaveExec",
    "LazyMemoryExec",
    "LocalLimitExec",
    "PlaceholderRowExec",
    "ProjectionExec",
    "SortExec",
    "SortExec(TopK)",
    "SortMergeJoinExec",
    "SortPreservingMergeExec",
    "UnionExec",
    "UnnestExec",
    "WindowAggExec",
];

#[derive(Debug)]
pub(super) struct SendToCluster {
    scheduler: String,
    /// Knows the functions that an executor knows, and not this session's own.
    executor: Arc<TaskContext>,
}

impl SendToCluster {
    pub(super) fn new(scheduler: &str) -> Self {
        let executor = SessionStateBuilder::new_with_default_features().build();
        Self {
            scheduler: scheduler.to_owned(),
            executor: executor.task_ctx(),
        }
    }

    fn place(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if !plan.exists(|node| Ok(LANCE_NODES.contains(&node.name())))?
            || plan
                .exists(|node| Ok(!is_safe(node.as_ref()) || needs_own_options(node.as_ref())))?
        {
            return Ok(plan);
        }
        let remote = Arc::clone(&plan).transform_up(sort_after_shuffle).data()?;
        match self.size_on_the_wire(&remote) {
            Ok(bytes) if bytes <= room_in_a_message(config) => {
                return Ok(Arc::new(ClusterExec::new(&self.scheduler, remote, bytes)));
            }
            Ok(bytes) => log::warn!("a plan runs on the client: {bytes} bytes are too many"),
            Err(error) => log::info!("a plan runs on the client: {error}"),
        }
        Ok(plan)
    }

    /// An error if the plan cannot be written, or an executor could not read it back.
    fn size_on_the_wire(&self, plan: &Arc<dyn ExecutionPlan>) -> Result<usize> {
        let codec = LancePhysicalCodec::default();
        let bytes = physical_plan_to_bytes_with_extension_codec(Arc::clone(plan), &codec)?;
        physical_plan_from_bytes_with_extension_codec(&bytes, &self.executor, &codec)?;
        Ok(bytes.len())
    }
}

/// The message also holds the session's settings.
fn room_in_a_message(config: &ConfigOptions) -> usize {
    let ballista = config.extensions.get::<BallistaConfig>().cloned();
    ballista.unwrap_or_default().grpc_client_max_message_size() / 10 * 9
}

impl PhysicalOptimizerRule for SendToCluster {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        // A dynamic filter would wait for news from a node in another process.
        if config.optimizer.enable_dynamic_filter_pushdown {
            return Ok(plan);
        }
        if plan.name() != COMMIT_NODE {
            return self.place(plan, config);
        }
        let writers = |input| self.place(input, config).map(Transformed::yes);
        plan.map_children(writers).data()
    }

    fn name(&self) -> &str {
        "send_to_cluster"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn is_safe(node: &dyn ExecutionPlan) -> bool {
    // With any other type, the last partition to finish returns the left rows that none matched.
    let follows_right = |join: &JoinType| {
        use JoinType::{Inner, Right, RightAnti, RightMark, RightSemi};
        matches!(join, Inner | Right | RightSemi | RightAnti | RightMark)
    };
    if let Some(join) = node.downcast_ref::<HashJoinExec>() {
        let is_partitioned = *join.partition_mode() == PartitionMode::Partitioned;
        // Ballista reads a shared build side in any order, and drops a limit on it.
        let has_limit = join.left().fetch().is_some();
        !join.null_aware && (is_partitioned || (follows_right(join.join_type()) && !has_limit))
    } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
        follows_right(join.join_type()) || join.right().output_partitioning().partition_count() == 1
    } else if let Some(repartition) = node.downcast_ref::<RepartitionExec>() {
        matches!(repartition.partitioning(), Partitioning::Hash(..))
    } else if let Some(source) = node.downcast_ref::<DataSourceExec>() {
        // The client's files may not exist on an executor.
        source.data_source().is::<MemorySourceConfig>()
    } else {
        ALWAYS_SAFE.contains(&node.name()) || LANCE_NODES.contains(&node.name())
    }
}

/// Storage options are never sent. Without them an executor would look in another place, or as
/// another user.
fn needs_own_options(node: &dyn ExecutionPlan) -> bool {
    let scanned = node
        .downcast_ref::<LanceScanExec>()
        .map(LanceScanExec::dataset);
    let searched = node
        .downcast_ref::<SearchExec>()
        .map(|search| &search.dataset);
    let params = scanned
        .or(searched)
        .and_then(|dataset| dataset.store_params());
    params.is_some_and(|params| params.storage_options_accessor.is_some())
        || physical_plan::needs_own_options(node)
}

/// A repartition may promise to keep an order, but the shuffle that replaces it does not.
fn sort_after_shuffle(node: Arc<dyn ExecutionPlan>) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    let (Some(repartition), Some(order)) = (
        node.downcast_ref::<RepartitionExec>(),
        node.output_ordering(),
    ) else {
        return Ok(Transformed::no(node));
    };
    let input = Arc::clone(repartition.input());
    let shuffle = RepartitionExec::try_new(input, repartition.partitioning().clone())?;
    let sort = SortExec::new(order.clone(), Arc::new(shuffle)).with_preserve_partitioning(true);
    Ok(Transformed::yes(Arc::new(sort)))
}
