//! Keeps storage order when columns are computed under a LIMIT or OFFSET.
//!
//! `EnforceDistribution` puts a round-robin repartition below such a projection, even if the scan
//! is one partition in order to keep its rows in sequence. This rule removes that repartition.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;

use super::Plan;
use crate::scan::exec::LanceScanExec;

#[derive(Debug)]
pub(super) struct LimitOrder;

impl PhysicalOptimizerRule for LimitOrder {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        remove_round_robins(plan)
    }

    fn name(&self) -> &str {
        "lance_limit_order"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn remove_round_robins(plan: Plan) -> Result<Plan> {
    let rewritten = plan.transform_up(|node| {
        let input = node.downcast_ref::<ProjectionExec>().map(|it| it.input());
        match input.and_then(|input| input.downcast_ref::<RepartitionExec>()) {
            Some(repartition)
                if matches!(repartition.partitioning(), Partitioning::RoundRobinBatch(_))
                    && is_in_storage_order(repartition.input()) =>
            {
                let input = vec![Arc::clone(repartition.input())];
                node.with_new_children(input).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(node)),
        }
    })?;
    Ok(rewritten.data)
}

fn is_in_storage_order(plan: &Plan) -> bool {
    let keeps_order =
        plan.is::<ProjectionExec>() || plan.is::<GlobalLimitExec>() || plan.is::<LocalLimitExec>();
    match plan.downcast_ref::<LanceScanExec>() {
        Some(scan) => scan.keeps_storage_order(),
        None => keeps_order && plan.children().into_iter().all(is_in_storage_order),
    }
}
