//! The types `JSON` and `BLOB`, and the scalar functions that the plugin adds to a session.

mod casts;
mod decimal_arithmetic;
mod hash;
mod json;
mod json_operators;
mod octet_length;

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::ScalarUDF;

pub(crate) use casts::rewrite_casts;
pub(crate) use decimal_arithmetic::DecimalArithmetic;
pub(crate) use octet_length::OctetLength;

/// Leaves the session's own types and functions as they are.
pub(crate) fn install(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    let own = builder.type_planner().take();
    let rules = &mut builder.analyzer().get_or_insert_default().rules;
    rules.insert(0, Arc::new(casts::RewriteCasts));
    let rules = &mut builder.optimizer().get_or_insert_default().rules;
    rules.insert(0, Arc::new(casts::RewriteCasts));
    let planners = builder.expr_planners().get_or_insert_default();
    planners.push(Arc::new(json_operators::JsonOperators));

    let functions = builder.scalar_functions().get_or_insert_default();
    functions.retain(|function| *function != datafusion::functions::string::octet_length());
    let ours = [hash::Hash::new().into(), OctetLength::new().into()];
    let mut ours: Vec<Arc<ScalarUDF>> = json::all().chain(ours).map(Arc::new).collect();
    ours.retain(|new| functions.iter().all(|own| own.name() != new.name()));
    // Of two with one name or alias, the later is kept.
    functions.splice(0..0, ours);
    builder.with_type_planner(Arc::new(casts::Types { own }))
}
