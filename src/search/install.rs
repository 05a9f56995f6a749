//! Adds the rules of search to a session.

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;

use super::join::RewriteSearchJoins;
use super::limit::LimitRaisesK;
use super::order_by::{OrderByDistance, RefuseVectorEquality};
use super::prefilter::BindPrefilters;

/// Each rule must see the plan before DataFusion's own have changed it.
pub(crate) fn install(builder: &mut SessionStateBuilder) {
    let rules = &mut builder.analyzer().get_or_insert_default().rules;
    rules.insert(0, Arc::new(RefuseVectorEquality));
    let rules = &mut builder.optimizer().get_or_insert_default().rules;
    rules.insert(0, Arc::new(LimitRaisesK));
    rules.insert(1, Arc::new(BindPrefilters));
    rules.insert(2, Arc::new(RewriteSearchJoins));
    let rules = &mut builder.physical_optimizers().get_or_insert_default().rules;
    rules.insert(0, Arc::new(OrderByDistance));
}
