//! Physical optimizer rules that give each scan facts about the plan above it.
//!
//! A scan is right without them, but has to assume the worst of that plan.

mod build_side;
mod column_bounds;
mod dynamic_filters;
mod limit_order;
mod offset_order;
mod stored_order;

use std::sync::Arc;

use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;

use self::build_side::BuildSide;
use self::column_bounds::ColumnBounds;
use self::dynamic_filters::SoundDynamicFilters;
use self::limit_order::LimitOrder;
use self::offset_order::OffsetOrder;
use self::stored_order::StoredOrder;

type Plan = Arc<dyn ExecutionPlan>;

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
            rules.insert(at + 1, Arc::new(BuildSide));
        }
        // Once no later rule draws conclusions from an order.
        if let Some(at) = rules.iter().position(|rule| rule.name() == "PushdownSort") {
            rules.insert(at, Arc::new(StoredOrder));
        }
        // After repartitions are placed and dynamic filters are pushed down.
        rules.push(Arc::new(LimitOrder));
        rules.push(Arc::new(SoundDynamicFilters));
    }
    SessionStateBuilder::new_from_existing(state).with_physical_optimizer_rules(rules)
}
