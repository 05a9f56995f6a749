//! Gives the standard's answer where DataFusion 54 gives another.
//!
//! Each file corrects one fault and names the upstream code that has it. For each, a test in
//! `tests/integration/sql/corrections.rs` fails once DataFusion no longer needs it.
//!
//! PREPARE runs only the optimizer, on a plan whose types are not coerced yet, and EXECUTE analyzes
//! and optimizes the result. So a rule must take either kind of plan, and its own output.

mod mark_joins;
mod null_equal_joins;
mod set_operations;
mod similar_to;
mod simplifier;
mod subqueries;
mod time_units;
mod tree;
mod values;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::optimizer::{AnalyzerRule, OptimizerConfig, OptimizerContext, OptimizerRule};

pub(crate) use simplifier::simplify;
pub(crate) use values::cast_values;

type Rewritten = Result<Transformed<LogicalPlan>>;

/// A correction, as a rule of the analyzer or the optimizer.
#[derive(Clone, Copy, Debug)]
struct Rule {
    name: &'static str,
    /// Whether a node may need it. A plan with no such node is left without being rebuilt.
    applies: fn(&LogicalPlan) -> bool,
    /// Each rewrites one node, and is run on the whole plan, bottom up, before the next.
    steps: &'static [fn(LogicalPlan, &dyn OptimizerConfig) -> Rewritten],
}

/// The rules that must see a plan before its types are coerced.
const BEFORE_COERCION: [Rule; 4] = [
    set_operations::COUNT_DUPLICATES,
    subqueries::NULLABILITY,
    time_units::RULE,
    similar_to::RULE,
];

/// Optimizer rules, each with the rule of DataFusion's that it must run just before.
const BEFORE: [(&str, Rule); 5] = [
    ("rewrite_set_comparison", subqueries::QUANTIFIER_NAMES),
    ("decorrelate_predicate_subquery", subqueries::DECORRELATION),
    ("extract_equijoin_predicate", null_equal_joins::NEW_KEYS),
    ("eliminate_cross_join", null_equal_joins::REORDERING),
    ("push_down_filter", subqueries::NULL_AWARE_JOINS),
];

pub(crate) fn install(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    let planners = builder.expr_planners().get_or_insert_default();
    planners.insert(0, Arc::new(time_units::ComparisonPlanner));

    let rules = &mut builder.analyzer().get_or_insert_default().rules;
    for (at, rule) in BEFORE_COERCION.into_iter().enumerate() {
        rules.insert(at, Arc::new(rule));
    }

    let rules = &mut builder.optimizer().get_or_insert_default().rules;
    for rule in rules.iter_mut() {
        if rule.name() == simplifier::NAME {
            *rule = Arc::new(simplifier::GuardedSimplifier(Arc::clone(rule)));
        }
    }
    for (next, rule) in BEFORE {
        if let Some(at) = rules.iter().position(|rule| rule.name() == next) {
            rules.insert(at, Arc::new(rule));
        }
    }
    rules.insert(0, Arc::new(set_operations::COUNT_DUPLICATES));
    rules.insert(1, Arc::new(subqueries::NULLABILITY));
    // Again, since folding constants can make a subquery's column NOT NULL.
    rules.push(Arc::new(subqueries::NULLABILITY));
    rules.push(Arc::new(set_operations::MARK_OTHER_JOINS));

    let rules = &mut builder.physical_optimizers().get_or_insert_default().rules;
    if let Some(at) = rules
        .iter()
        .position(|it| it.name() == "ProjectionPushdown")
    {
        rules.insert(at, Arc::new(mark_joins::ProjectMarkJoins));
    }
    builder
}

/// Corrects the query of a CREATE VIEW, whose types `SessionContext::create_view` coerces without
/// the session's analyzer. Any other plan is returned as it is.
pub(crate) fn correct_view(plan: LogicalPlan) -> Result<LogicalPlan> {
    match plan {
        LogicalPlan::Ddl(DdlStatement::CreateView(mut view)) => {
            let query = Arc::unwrap_or_clone(view.input);
            let query = time_units::RULE.rewrite(query, &OptimizerContext::new())?;
            view.input = Arc::new(query.data);
            Ok(LogicalPlan::Ddl(DdlStatement::CreateView(view)))
        }
        other => Ok(other),
    }
}

impl Rule {
    fn is_needed(&self, plan: &LogicalPlan) -> Result<bool> {
        let search = plan.apply_with_subqueries(|node| Ok(tree::stop_if((self.applies)(node))))?;
        Ok(search == TreeNodeRecursion::Stop)
    }

    fn run(&self, mut plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
        let mut transformed = false;
        for step in self.steps {
            // A step may make a column nullable, which the nodes above it must learn.
            let mut is_stale = false;
            let rewritten = plan.transform_up_with_subqueries(|node| {
                let node = match is_stale {
                    true => node.recompute_schema()?,
                    false => node,
                };
                let rewritten = step(node, config)?;
                is_stale |= rewritten.transformed;
                Ok(rewritten)
            })?;
            transformed |= rewritten.transformed;
            plan = rewritten.data;
        }
        Ok(Transformed::new_transformed(plan, transformed))
    }
}

impl OptimizerRule for Rule {
    fn name(&self) -> &str {
        self.name
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
        match self.is_needed(&plan)? {
            true => self.run(plan, config),
            false => Ok(Transformed::no(plan)),
        }
    }
}

impl AnalyzerRule for Rule {
    fn name(&self) -> &str {
        self.name
    }

    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
        if !self.is_needed(&plan)? {
            return Ok(plan);
        }
        let config = OptimizerContext::new_with_config_options(Arc::new(options.clone()));
        Ok(self.run(plan, &config)?.data)
    }
}
