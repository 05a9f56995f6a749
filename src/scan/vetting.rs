//! Optimizer rules that tell each scan what it cannot see from where it stands.
//!
//! A scan is right without them. They let it use every dynamic filter that is sound, report exact
//! bounds, and keep storage order under every LIMIT and OFFSET.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::common::NullEquality;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::buffer::BufferExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning, with_new_children_if_necessary};

use super::dynamic::Origin;
use super::exec::LanceScanExec;

type Plan = Arc<dyn ExecutionPlan>;
/// Dynamic filters, by their expression id.
pub(super) type SoundFilters = HashMap<u64, Origin>;

/// `state` with the rules around its own.
pub(crate) fn install(state: SessionState) -> SessionStateBuilder {
    let mut rules = state.physical_optimizers().to_vec();
    if !rules
        .iter()
        .any(|rule| rule.name() == Vetting::Before.name())
    {
        rules.insert(0, Arc::new(Vetting::Before));
        rules.push(Arc::new(Vetting::After));
    }
    SessionStateBuilder::new_from_existing(state).with_physical_optimizer_rules(rules)
}

#[derive(Debug)]
enum Vetting {
    /// Before statistics answer aggregates and scans are split.
    Before,
    /// After dynamic filters have been pushed down.
    After,
}

impl PhysicalOptimizerRule for Vetting {
    fn optimize(&self, plan: Plan, _config: &ConfigOptions) -> Result<Plan> {
        match self {
            Self::Before => keep_offsets_in_order(mark_uncast_scans(plan)?, false),
            Self::After => vet_filters(keep_whole_scans_in_order(plan)?, &SoundFilters::new()),
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::Before => "lance_scan_context",
            Self::After => "lance_dynamic_filters",
        }
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn mark_uncast_scans(plan: Plan) -> Result<Plan> {
    if let Some(scan) = plan.downcast_ref::<LanceScanExec>() {
        return Ok(Arc::new(scan.never_cast()));
    }
    let projection = plan.downcast_ref::<ProjectionExec>();
    if projection.is_some_and(|node| node.expr().iter().any(|item| item.expr.is::<CastExpr>())) {
        return Ok(plan);
    }
    let children = plan
        .children()
        .into_iter()
        .map(|child| mark_uncast_scans(Arc::clone(child)));
    let children = children.collect::<Result<_>>()?;
    with_new_children_if_necessary(plan, children)
}

/// DataFusion tells a scan of a LIMIT, but not of an OFFSET alone.
fn keep_offsets_in_order(plan: Plan, is_under_offset: bool) -> Result<Plan> {
    if let (Some(scan), true) = (plan.downcast_ref::<LanceScanExec>(), is_under_offset) {
        return Ok(scan.in_storage_order());
    }
    let limit = plan.downcast_ref::<GlobalLimitExec>();
    let is_under_offset = limit.is_some_and(|limit| limit.fetch().is_none())
        || (is_under_offset && plan.is::<ProjectionExec>());
    let keep = |child| keep_offsets_in_order(child, is_under_offset).map(Transformed::yes);
    Ok(plan.map_children(keep)?.data)
}

/// DataFusion deals batches out among threads to compute columns, even those of a scan that is
/// one partition for the sake of its order.
fn keep_whole_scans_in_order(plan: Plan) -> Result<Plan> {
    let rewritten = plan.transform_up(|node| {
        let input = node.downcast_ref::<ProjectionExec>().map(|it| it.input());
        match input.and_then(|input| input.downcast_ref::<RepartitionExec>()) {
            Some(dealer)
                if matches!(dealer.partitioning(), Partitioning::RoundRobinBatch(_))
                    && is_in_storage_order(dealer.input()) =>
            {
                let input = vec![Arc::clone(dealer.input())];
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
        Some(scan) => scan.stays_whole(),
        None => keeps_order && plan.children().into_iter().all(is_in_storage_order),
    }
}

/// `from_above` are the filters that are sound for the output of `plan`.
fn vet_filters(plan: Plan, from_above: &SoundFilters) -> Result<Plan> {
    // Filters follow names, so they go astray where two columns share one.
    let schema = plan.schema();
    let names: HashSet<_> = schema.fields().iter().map(|field| field.name()).collect();
    let is_ambiguous = names.len() < schema.fields().len();
    if let Some(scan) = plan.downcast_ref::<LanceScanExec>() {
        let none = SoundFilters::new();
        return Ok(Arc::new(scan.with_sound_filters(if is_ambiguous {
            &none
        } else {
            from_above
        })));
    }
    let mut children = Vec::new();
    for (position, child) in plan.children().into_iter().enumerate() {
        let passes = !is_ambiguous && plan.fetch().is_none() && passes_filters(&plan, position);
        let mut filters = if passes {
            from_above.clone()
        } else {
            SoundFilters::new()
        };
        filters.extend(own_filter(&plan, position));
        children.push(vet_filters(Arc::clone(child), &filters)?);
    }
    with_new_children_if_necessary(plan, children)
}

/// The filter that `plan` makes for its child at `position`, if it is sound.
fn own_filter(plan: &Plan, position: usize) -> Option<(u64, Origin)> {
    if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        let ignores_nulls =
            !join.null_aware && join.null_equality() == NullEquality::NullEqualsNothing;
        let id = join.dynamic_filter_expr()?.expression_id()?;
        return (position == 1 && ignores_nulls).then_some((id, Origin::Join));
    }
    if let Some(sort) = plan.downcast_ref::<SortExec>() {
        return Some((sort.dynamic_filter_expr()?.expression_id()?, Origin::TopK));
    }
    let aggregate = plan.downcast_ref::<AggregateExec>()?;
    let filter = aggregate.dynamic_filter_expr()?;
    let covers_all = filter.children().len() == aggregate.aggr_expr().len();
    covers_all.then_some((filter.expression_id()?, Origin::Aggregate))
}

/// Whether dropping rows that fail a filter from this child drops only such rows from `plan`.
fn passes_filters(plan: &Plan, position: usize) -> bool {
    let name = |expr: &Arc<dyn PhysicalExpr>| {
        expr.downcast_ref::<Column>()
            .map(|column| column.name().to_owned())
    };
    if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        use JoinType::{
            Full, Inner, Left, LeftAnti, LeftMark, LeftSemi, Right, RightAnti, RightMark, RightSemi,
        };
        // A semi or anti join also hands a filter on its keys to their namesakes on the other side.
        let keys_are_namesakes = join
            .on()
            .iter()
            .all(|(left, right)| name(left).is_some() && name(left) == name(right));
        return !join.null_aware
            && match join.join_type() {
                Inner => true,
                Left | LeftMark => position == 0,
                Right | RightMark => position == 1,
                LeftSemi | LeftAnti => position == 0 || keys_are_namesakes,
                RightSemi | RightAnti => position == 1 || keys_are_namesakes,
                Full => false,
            };
    }
    if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
        let groups = aggregate.group_expr();
        let keeps_names = groups
            .expr()
            .iter()
            .all(|(expr, alias)| name(expr).as_ref() == Some(alias));
        return !groups.expr().is_empty()
            && groups.is_single()
            && keeps_names
            && aggregate.limit_options().is_none();
    }
    if plan.is::<UnionExec>() {
        let names = |plan: &Plan| {
            plan.schema()
                .fields()
                .iter()
                .map(|field| field.name().clone())
                .collect::<Vec<_>>()
        };
        return names(plan.children()[position]) == names(plan);
    }
    plan.is::<ProjectionExec>()
        || plan.is::<FilterExec>()
        || plan.is::<RepartitionExec>()
        || plan.is::<CoalescePartitionsExec>()
        || plan.is::<CooperativeExec>()
        || plan.is::<BufferExec>()
        || plan.is::<SortExec>()
}
