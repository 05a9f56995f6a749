//! Physical optimizer rules for the plan above a scan.
//!
//! Most give each scan facts about that plan, of which it otherwise assumes the worst.
//! `join_order`, `shared_build`, `key_filters`, `sorted_groups` and `narrow_decimals` make the plan
//! itself cheaper.
//! `reversed_aggregates` and `serial_sort` mend what DataFusion gets wrong on any input of several
//! partitions, which a scan of more than one batch is.

mod build_side;
mod column_bounds;
mod dynamic_filters;
mod join_order;
mod key_filters;
mod limit_order;
mod narrow_decimals;
mod offset_order;
mod reversed_aggregates;
mod serial_sort;
mod shared_build;
mod sorted_groups;
mod stored_order;
mod work_stealing;

use std::sync::Arc;

use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;

use self::build_side::BuildSide;
use self::column_bounds::ColumnBounds;
use self::dynamic_filters::SoundDynamicFilters;
use self::join_order::JoinOrder;
use self::key_filters::KeyFilters;
use self::limit_order::LimitOrder;
use self::narrow_decimals::NarrowDecimals;
use self::offset_order::OffsetOrder;
use self::reversed_aggregates::ReversedAggregates;
use self::serial_sort::SerialSort;
use self::shared_build::SharedBuild;
use self::sorted_groups::SortedGroups;
use self::stored_order::StoredOrder;
use self::work_stealing::WorkStealing;

type Plan = Arc<dyn ExecutionPlan>;

/// The column that becomes `output` through a node's own `projection`, if it has one.
fn projected(projection: Option<&[usize]>, output: usize) -> Option<usize> {
    projection.map_or(Some(output), |columns| columns.get(output).copied())
}

/// Adds the rules to those of `state`, unless it has them.
pub(crate) fn install(state: SessionState) -> SessionStateBuilder {
    let mut rules = state.physical_optimizers().to_vec();
    if !rules.iter().any(|rule| rule.name() == ColumnBounds.name()) {
        // Before statistics answer aggregates and scans are split.
        rules.insert(0, Arc::new(ColumnBounds));
        rules.insert(1, Arc::new(OffsetOrder));
        if let Some(at) = rules
            .iter()
            .position(|rule| rule.name() == "join_selection")
        {
            rules.insert(at + 1, Arc::new(SharedBuild));
            rules.insert(at + 2, Arc::new(JoinOrder));
            rules.insert(at + 3, Arc::new(BuildSide));
        }
        // Once no later rule draws conclusions from an order.
        if let Some(at) = rules.iter().position(|rule| rule.name() == "PushdownSort") {
            rules.insert(at, Arc::new(StoredOrder));
        }
        if let Some(at) = rules
            .iter()
            .position(|rule| rule.name() == "SanityCheckPlan")
        {
            rules.insert(at, Arc::new(SerialSort));
        }
        rules.push(Arc::new(ReversedAggregates));
        // After repartitions are placed and dynamic filters are pushed down.
        rules.push(Arc::new(LimitOrder));
        rules.push(Arc::new(SoundDynamicFilters));
        rules.push(Arc::new(SortedGroups));
        rules.push(Arc::new(WorkStealing));
        rules.push(Arc::new(NarrowDecimals));
        // Last, so that no other rule has to know its node.
        rules.push(Arc::new(KeyFilters));
    }
    SessionStateBuilder::new_from_existing(state).with_physical_optimizer_rules(rules)
}
