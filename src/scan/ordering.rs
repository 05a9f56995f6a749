//! The sort orders that a scan's rows are in.
//!
//! Within a file, its statistics say so. From one file to the next, only their bounds can.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;

use super::plan::ScanPlan;
use crate::stats::Zone;
use crate::table::ColumnLocation;

/// Each order slows the optimizer down, and in a tiny table every column has one.
const MAX_ORDERS: usize = 16;

/// Positions in the scan's output, with their directions.
type Order = Vec<(usize, SortOptions)>;

/// A column without NULLs is sorted wherever they would go, but DataFusion heeds only one order
/// for each column. `nulls_first` picks it; the default is SQL's, where NULL is the greatest.
pub(super) fn orderings(plan: &ScanPlan, nulls_first: Option<bool>) -> Vec<Vec<PhysicalSortExpr>> {
    let outputs = 0..plan.spec.output.len();
    let declared = outputs
        .clone()
        .filter_map(|output| declared_order(plan, output));
    let found = outputs.filter_map(|output| {
        let mut directions = [false, true].into_iter().flat_map(|descending| {
            let preferred = nulls_first.unwrap_or(descending);
            [preferred, !preferred].map(|nulls_first| SortOptions::new(descending, nulls_first))
        });
        let options = directions.find(|options| is_sorted(plan, output, *options))?;
        Some(vec![(output, options)])
    });
    let sort_expr = |(output, options): (usize, SortOptions)| {
        PhysicalSortExpr::new(
            Arc::new(Column::new(plan.spec.schema.field(output).name(), output)),
            options,
        )
    };
    let orders = declared.chain(found).take(MAX_ORDERS);
    orders
        .map(|order| order.into_iter().map(sort_expr).collect())
        .collect()
}

/// A column with one value is left out: sorting by it is no work.
fn is_sorted(plan: &ScanPlan, output: usize, options: SortOptions) -> bool {
    let column = plan.spec.output[output];
    let mut files = plan
        .access
        .0
        .iter()
        .map(|fragment| plan.stats(column, fragment.position));
    files.all(|stats| stats.is_some_and(|stats| stats.sortedness.satisfies(options)))
        && files_follow(plan, column, options, false)
            .and_then(|all| all.min_max)
            .is_some_and(|found| found.min != found.max)
}

/// The order of several columns, led by `output`, that every file was written in.
fn declared_order(plan: &ScanPlan, output: usize) -> Option<Order> {
    let mut orders = plan
        .access
        .0
        .iter()
        .map(|fragment| file_order(plan, output, fragment.position));
    let mut order = orders.next()??;
    for other in orders {
        order.truncate(
            order
                .iter()
                .zip(&other?)
                .take_while(|(a, b)| a == b)
                .count(),
        );
    }
    let [(_, options), _, ..] = order[..] else {
        return None;
    };
    files_follow(plan, plan.spec.output[output], options, true).map(|_| order)
}

fn file_order(plan: &ScanPlan, leader: usize, position: usize) -> Option<Order> {
    let keys = &plan.stats(plan.spec.output[leader], position)?.leads;
    let place = |output: usize| match plan.columns[plan.spec.output[output]]
        .stored()?
        .locate(plan.fragment(position))
    {
        ColumnLocation::File { file, slot } => Some((&file.path, slot)),
        ColumnLocation::Absent | ColumnLocation::Composite => None,
    };
    let (file, _) = keys.first().and_then(|_| place(leader))?;
    let order = keys.iter().map_while(|key| {
        let output =
            (0..plan.spec.output.len()).find(|output| place(*output) == Some((file, key.slot)))?;
        Some((output, key.options))
    });
    Some(order.collect())
}

/// The column over all files, if none has a value that sorts before one in an earlier file. If
/// `strictly`, none has an equal one either.
fn files_follow(
    plan: &ScanPlan,
    column: usize,
    options: SortOptions,
    strictly: bool,
) -> Option<Zone> {
    let mut before = Zone::default();
    for fragment in &plan.access.0 {
        let next = plan.stats(column, fragment.position)?.whole()?;
        let (early, late) = if options.nulls_first {
            (&before, next)
        } else {
            (next, &before)
        };
        let misplaced_null =
            late.nulls > 0 && (early.has_values() || (strictly && early.nulls > 0));
        if misplaced_null {
            return None;
        }
        if before.has_values() && next.has_values() {
            let (low, high) = if options.descending {
                (next, &before)
            } else {
                (&before, next)
            };
            let (low, high) = (&low.min_max.as_ref()?.max, &high.min_max.as_ref()?.min);
            if low > high || (strictly && low == high) {
                return None;
            }
        }
        before.include(next);
    }
    Some(before)
}
