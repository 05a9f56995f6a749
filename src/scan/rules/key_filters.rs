//! Gives the scans on a hash join's probe side the integer keys of its build side.
//!
//! Each key column is followed down on its own, by position. So it also reaches scans that
//! DataFusion's filter, which needs all of a join's keys in one place, does not.

use std::sync::Arc;

use datafusion::common::JoinType::{Inner, Left, LeftAnti, LeftSemi, Right, RightAnti, RightSemi};
use datafusion::common::NullEquality;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::with_new_children_if_necessary;

use super::{Plan, projected, shared_build};
use crate::scan::conjunct::cannot_fail;
use crate::scan::exec::LanceScanExec;
use crate::scan::join_keys::{JoinKeys, KeyFilter, LanceJoinKeysExec};
use crate::scan::key_set::KeySet;

const BUILD: usize = 0;
const PROBE: usize = 1;

#[derive(Debug)]
pub(super) struct KeyFilters;

impl PhysicalOptimizerRule for KeyFilters {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let is_on = config.optimizer.enable_dynamic_filter_pushdown
            && config.optimizer.enable_join_dynamic_filter_pushdown
            && shared_build::has_default_thresholds(config);
        if is_on {
            push_down(plan, Vec::new())
        } else {
            Ok(plan)
        }
    }

    fn name(&self) -> &str {
        "lance_key_filters"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// A filter on its way down.
#[derive(Clone)]
struct Descending {
    filter: KeyFilter,
    /// It has passed an expression that can fail. A scan may drop just some rows of an unwanted key,
    /// and an aggregate would then show that expression a value that no whole group has.
    stops_at_aggregate: bool,
}

/// `filters` are on the output columns of `plan`.
fn push_down(plan: Plan, mut filters: Vec<Descending>) -> Result<Plan> {
    if let Some(scan) = plan.downcast_ref::<LanceScanExec>() {
        let filters = Vec::from_iter(filters.into_iter().map(|found| found.filter));
        let filtered = scan.with_key_filters(&filters);
        return Ok(filtered.map_or(plan, |scan| Arc::new(scan) as Plan));
    }
    filters.retain(|found| !(found.stops_at_aggregate && plan.is::<AggregateExec>()));
    let own = plan.downcast_ref().map(own_filters).unwrap_or_default();
    let can_fail = !(own.is_empty() && filters.is_empty()) && can_fail(&plan);
    let mut children = Vec::new();
    for (position, child) in plan.children().into_iter().enumerate() {
        let own = own.iter().filter(|_| position == PROBE);
        let own = own.map(|filter| Descending {
            filter: filter.clone(),
            stops_at_aggregate: can_fail,
        });
        let passed = filters.iter().cloned().filter_map(|mut found| {
            found.filter.column = input_column(&plan, found.filter.column, position)?;
            found.stops_at_aggregate |= can_fail;
            Some(found)
        });
        children.push(push_down(Arc::clone(child), own.chain(passed).collect())?);
    }
    // Only keys that have reached a scan are collected.
    let keys = own.into_iter().map(|filter| filter.keys);
    let keys = Vec::from_iter(keys.filter(|keys| Arc::strong_count(keys) > 1));
    if !keys.is_empty() {
        let input = Arc::clone(&children[BUILD]);
        children[BUILD] = Arc::new(LanceJoinKeysExec { input, keys });
    }
    with_new_children_if_necessary(plan, children)
}

/// Whether `plan` computes something from its input that can fail.
fn can_fail(plan: &Plan) -> bool {
    let fails = |expr, input: &Plan| !cannot_fail(expr, &input.schema());
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        (projection.expr().iter()).any(|item| fails(&item.expr, projection.input()))
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        fails(filter.predicate(), filter.input())
    } else if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        key_columns(join).count() < join.on().len()
            || (join.filter()).is_some_and(|on| !cannot_fail(on.expression(), on.schema()))
    } else {
        let aggregate = plan.downcast_ref::<AggregateExec>();
        aggregate.is_some_and(|found| found.mode().input_mode() == AggregateInputMode::Raw)
    }
}

/// The filters that `join` has for its probe side, if it drops the rows there that match nothing.
fn own_filters(join: &HashJoinExec) -> Vec<KeyFilter> {
    let drops_unmatched = matches!(
        join.join_type(),
        Inner | Left | LeftSemi | RightSemi | LeftAnti
    ) && join.null_equality() == NullEquality::NullEqualsNothing
        && !join.null_aware;
    let replaces = join.dynamic_filter_expr().filter(|_| join.on().len() == 1);
    let replaces = replaces.and_then(|filter| filter.expression_id());
    let schema = join.right().schema();
    let filters = key_columns(join).filter_map(|[build, probe]| {
        let is_usable = drops_unmatched && KeySet::supports(schema.field(probe).data_type());
        is_usable.then(|| KeyFilter {
            column: probe,
            keys: Arc::new(JoinKeys::new(build)),
            replaces,
        })
    });
    filters.collect()
}

/// The pairs of plain columns that `join` equates.
fn key_columns(join: &HashJoinExec) -> impl Iterator<Item = [usize; 2]> {
    (join.on().iter()).filter_map(|(build, probe)| Some([index(build)?, index(probe)?]))
}

fn index(expr: &Arc<dyn PhysicalExpr>) -> Option<usize> {
    expr.downcast_ref::<Column>().map(Column::index)
}

/// The column of the child at `position` that `output` repeats, if dropping that child's rows with
/// some value drops just the rows of `plan` with that value.
fn input_column(plan: &Plan, output: usize, position: usize) -> Option<usize> {
    if plan.fetch().is_some() {
        None
    } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        index(&projection.expr().get(output)?.expr)
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        projected(filter.projection().as_deref(), output)
    } else if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        joined_column(
            join,
            projected(join.projection.as_deref(), output)?,
            position,
        )
    } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
        let groups = aggregate.group_expr();
        let is_plain = groups.is_single() && aggregate.limit_options().is_none();
        index(&groups.expr().get(output).filter(|_| is_plain)?.0)
    } else {
        let keeps_rows = plan.is::<RepartitionExec>()
            || plan.is::<CoalescePartitionsExec>()
            || plan.is::<UnionExec>();
        keeps_rows.then_some(output)
    }
}

/// [`input_column`] for a `column` of `join` before its projection.
fn joined_column(join: &HashJoinExec, column: usize, position: usize) -> Option<usize> {
    let probed = column.checked_sub(join.left().schema().fields().len());
    let (side, column) = match (join.join_type(), probed) {
        _ if join.null_aware => return None,
        (Inner | Left | LeftSemi | LeftAnti, None) => (BUILD, column),
        (Inner | Right, Some(column)) => (PROBE, column),
        (RightSemi | RightAnti, _) => (PROBE, column),
        _ => return None,
    };
    if side == position {
        return Some(column);
    }
    // A row of the other side can match only rows that have its own key.
    let pair = key_columns(join).find(|pair| pair[side] == column)?;
    matches!(join.join_type(), Inner | LeftSemi | RightSemi).then_some(pair[position])
}
