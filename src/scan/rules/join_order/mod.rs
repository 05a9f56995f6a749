//! Reorders inner joins of Lance tables, so that the selective ones come first.
//!
//! DataFusion 54 joins tables in the order of the query. This rule takes a group of inner joins
//! whose inputs are scans and whose only conditions are equal integer keys. It finds the cheapest
//! tree for them, and uses it if the estimates say that it is much cheaper.

mod estimate;
mod graph;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::joins::PartitionMode;

use self::estimate::Estimates;
use self::graph::JoinGraph;
use super::{Plan, shared_build};

/// Estimates are rough, so the query's own order stays unless another costs under this share of it.
const MAX_RELATIVE_COST: f64 = 0.7;

/// A set of a graph's scans, a bit for each.
type ScanSet = usize;

#[derive(Debug, Clone)]
enum JoinTree {
    Scan(usize),
    /// The build side and the probe side.
    Join(Box<Self>, Box<Self>),
}

impl JoinTree {
    fn scans(&self) -> ScanSet {
        match self {
            Self::Scan(scan) => 1 << scan,
            Self::Join(build, probe) => build.scans() | probe.scans(),
        }
    }
}

#[derive(Debug)]
pub(super) struct JoinOrder;

impl PhysicalOptimizerRule for JoinOrder {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        if !config.optimizer.join_reordering || !shared_build::has_default_thresholds(config) {
            return Ok(plan);
        }
        let reordered = plan.transform_down(|node| {
            Ok(reorder(&node, config)?.map_or(Transformed::no(node), Transformed::yes))
        })?;
        Ok(reordered.data)
    }

    fn name(&self) -> &str {
        "lance_join_order"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn reorder(plan: &Plan, config: &ConfigOptions) -> Result<Option<Plan>> {
    let Some((graph, written)) = JoinGraph::of(plan) else {
        return Ok(None);
    };
    let Some(estimates) = Estimates::of(&graph) else {
        return Ok(None);
    };
    let best = estimates.cheapest_tree();
    if estimates.cost(&best) >= MAX_RELATIVE_COST * estimates.cost(&written) {
        return Ok(None);
    }
    let mode = |build, probe| {
        let (build, probe) = (estimates.size(build), estimates.size(probe));
        match shared_build::is_better(build.rows, build.bytes(), probe.rows, config) {
            true => PartitionMode::CollectLeft,
            false => PartitionMode::Partitioned,
        }
    };
    let reordered = graph.plan(&best, &mode)?;
    // A join merges the metadata of its inputs' schemas, which can depend on their order.
    Ok((reordered.schema() == plan.schema()).then_some(reordered))
}
