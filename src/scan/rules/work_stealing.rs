//! Lets a scan's partitions take each other's rows where an aggregate above hides who read which.

use std::sync::Arc;

use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::{InputOrderMode, with_new_children_if_necessary};

use super::Plan;
use crate::scan::exec::LanceScanExec;

#[derive(Debug)]
pub(super) struct WorkStealing;

impl PhysicalOptimizerRule for WorkStealing {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        allow_stealing(plan, false)
    }

    fn name(&self) -> &str {
        "lance_work_stealing"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// `is_unordered` says that all rows of `plan` are read, and that no answer depends on their order
/// or on the partition that they come in.
fn allow_stealing(plan: Plan, is_unordered: bool) -> Result<Plan> {
    if let Some(scan) = plan.downcast_ref::<LanceScanExec>() {
        let stealing = is_unordered.then(|| scan.with_work_stealing()).flatten();
        return Ok(stealing.map_or(plan, |scan| Arc::new(scan) as Plan));
    }
    let is_unordered = match plan.downcast_ref::<AggregateExec>() {
        Some(aggregate) => ignores_order(aggregate),
        None => is_unordered && plan.fetch().is_none() && works_row_by_row(&plan),
    };
    let children = plan.children().into_iter();
    let children = children.map(|child| allow_stealing(Arc::clone(child), is_unordered));
    let children = children.collect::<Result<_>>()?;
    with_new_children_if_necessary(plan, children)
}

/// Floats are left out, because their sums, and which of two zeros is least, depend on the order.
fn ignores_order(aggregate: &AggregateExec) -> bool {
    *aggregate.input_order_mode() == InputOrderMode::Linear
        && aggregate.limit_options().is_none()
        && aggregate.aggr_expr().iter().all(|call| {
            matches!(call.fun().name(), "count" | "min" | "max" | "sum" | "avg")
                && !call.field().data_type().is_floating()
        })
}

fn works_row_by_row(plan: &Plan) -> bool {
    plan.is::<ProjectionExec>()
        || plan.is::<FilterExec>()
        || plan.is::<UnnestExec>()
        || plan.is::<HashJoinExec>()
        || plan.is::<UnionExec>()
        || plan.is::<RepartitionExec>()
        || plan.is::<CoalescePartitionsExec>()
}
