//! Has a partial aggregate pass each group on as it ends, when the rows are stored in key order.
//!
//! Its hash table then stays as small as a batch. The final aggregate still hashes all groups, so
//! no answer depends on that order.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::repartition::RepartitionExec;

use super::Plan;
use super::stored_order::in_stored_order;

#[derive(Debug)]
pub(super) struct SortedGroups;

impl PhysicalOptimizerRule for SortedGroups {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        if !config.optimizer.enable_sort_pushdown {
            return Ok(plan);
        }
        let streamed = plan.transform_up(|node| {
            // A repartition that keeps no order hides this one from the nodes above it.
            if let Some(repartition) = node.downcast_ref::<RepartitionExec>()
                && node.maintains_input_order() == [false]
                && let Some(aggregate) = streaming(repartition.input())?
            {
                return node
                    .with_new_children(vec![aggregate])
                    .map(Transformed::yes);
            }
            Ok(Transformed::no(node))
        })?;
        Ok(streamed.data)
    }

    fn name(&self) -> &str {
        "lance_sorted_groups"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn streaming(plan: &Plan) -> Result<Option<Plan>> {
    if let Some(aggregate) = plan.downcast_ref::<AggregateExec>()
        && *aggregate.mode() == AggregateMode::Partial
        && aggregate.limit_options().is_none()
        && aggregate.group_expr().is_single()
        && (aggregate.aggr_expr().iter()).all(|call| call.order_bys().is_empty())
        && let [(key, _)] = aggregate.group_expr().expr()
        && let Some(key) = key.downcast_ref::<Column>()
        && let Some(input) = in_stored_order(
            aggregate.input(),
            vec![(key.index(), SortOptions::default())],
        )?
    {
        return Arc::clone(plan).with_new_children(vec![input]).map(Some);
    }
    Ok(None)
}
