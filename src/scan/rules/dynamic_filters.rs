//! Gives each scan the dynamic filters that cannot lose rows, and takes away the others.
//!
//! A filter is kept if its producer is known to be sound, and so is every node on its way down.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::{JoinType, NullEquality};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::buffer::BufferExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::with_new_children_if_necessary;

use super::Plan;
use crate::scan::dynamic::{Origin, SoundFilters};
use crate::scan::exec::LanceScanExec;

#[derive(Debug)]
pub(super) struct SoundDynamicFilters;

impl PhysicalOptimizerRule for SoundDynamicFilters {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        keep_sound_filters(without_waits(plan, false)?, &SoundFilters::new())
    }

    fn name(&self) -> &str {
        "lance_dynamic_filters"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Takes the filter away from each join that could wait for it for ever.
///
/// In DataFusion 54, a `CollectLeft` join with a filter waits until all its partitions have been
/// polled. But where a partitioned join has no build rows, it does not poll that partition of its
/// probe side. `may_be_skipped` says that this can happen to a partition of `plan`.
fn without_waits(mut plan: Plan, may_be_skipped: bool) -> Result<Plan> {
    let mut is_partitioned = false;
    if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        is_partitioned = *join.partition_mode() == PartitionMode::Partitioned;
        if may_be_skipped && !is_partitioned && join.dynamic_filter_expr().is_some() {
            plan = join.builder().reset_state().build_exec()?;
        }
    }
    let polls_all = plan.is::<RepartitionExec>() || plan.is::<CoalescePartitionsExec>();
    let children = plan.children().into_iter().enumerate();
    let children = children.map(|(position, child)| {
        let may_be_skipped = may_be_skipped || (is_partitioned && position == 1);
        without_waits(Arc::clone(child), may_be_skipped && !polls_all)
    });
    let children = children.collect::<Result<_>>()?;
    with_new_children_if_necessary(plan, children)
}

/// `from_above` are the filters that are sound for the output of `plan`.
fn keep_sound_filters(plan: Plan, from_above: &SoundFilters) -> Result<Plan> {
    // Pushdown matches columns by name, so it can pick the wrong one of two with the same name.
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
        children.push(keep_sound_filters(Arc::clone(child), &filters)?);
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
        // A semi or anti join also passes a filter on its keys to the other side, by name.
        let keys_share_names = join
            .on()
            .iter()
            .all(|(left, right)| name(left).is_some() && name(left) == name(right));
        return !join.null_aware
            && match join.join_type() {
                Inner => true,
                Left | LeftMark => position == 0,
                Right | RightMark => position == 1,
                LeftSemi | LeftAnti => position == 0 || keys_share_names,
                RightSemi | RightAnti => position == 1 || keys_share_names,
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
