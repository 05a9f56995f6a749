//! Decides whether a scan's rows are stored in the order that a sort asks for.
//!
//! Within a file, its statistics say so. From one file to the next, only their bounds can.
//!
//! A scan never volunteers an order, because DataFusion 54 draws wrong conclusions from one:
//! `EquivalenceProperties` takes casts and many functions to be monotonic when they are not,
//! `get_best_fitting_window` reverses windows whose results depend on direction, and
//! `AggregateExec` streams grouping sets as if they were sorted. Instead the whole plan is optimized
//! for unordered rows, and the scan then stands in for a sort on plain columns. It reports that
//! sort's order and no other, so the operators above see what they saw before.

use arrow::compute::SortOptions;

use super::plan::ScanPlan;
use crate::stats::Zone;
use crate::table::ColumnLocation;

/// A position in the scan's output, and its direction.
pub(super) type Key = (usize, SortOptions);
type Order = Vec<Key>;

/// Whether the rows are sorted by `keys`. Each key must be sorted among the rows that tie on the
/// keys before it.
pub(super) fn is_stored_in(plan: &ScanPlan, keys: &[Key]) -> bool {
    keys.iter().enumerate().all(|(position, key)| {
        is_sorted(plan, *key) || continues_declared_order(plan, &keys[..position], *key)
    })
}

/// Whether some column has several values, in the order that a merge join asks for by default.
pub(super) fn suits_merge_join(plan: &ScanPlan) -> bool {
    plan.spec.output.iter().enumerate().any(|(output, column)| {
        is_sorted(plan, (output, SortOptions::default()))
            && plan
                .summary(*column, &plan.access.0)
                .and_then(|all| all.min_max)
                .is_some_and(|found| found.min != found.max)
    })
}

fn is_sorted(plan: &ScanPlan, (output, options): Key) -> bool {
    let Some(&column) = plan.spec.output.get(output) else {
        return false;
    };
    let mut files = plan
        .access
        .0
        .iter()
        .map(|fragment| plan.stats(column, fragment.position));
    files.all(|stats| stats.is_some_and(|stats| stats.sortedness.satisfies(options)))
        && files_follow(plan, column, options, false).is_some()
}

/// Whether a declared order has `key` after columns that are all among `earlier`.
fn continues_declared_order(plan: &ScanPlan, earlier: &[Key], (output, options): Key) -> bool {
    let is_earlier = |key: &Key| earlier.iter().any(|known| known.0 == key.0);
    let has_no_nulls = || {
        plan.summary(plan.spec.output[output], &plan.access.0)
            .is_some_and(|all| all.nulls == 0)
    };
    let mut orders = earlier.iter().filter_map(|key| declared_order(plan, key.0));
    orders.any(|order| {
        order
            .into_iter()
            .find(|key| !is_earlier(key))
            .is_some_and(|(next, stored)| {
                next == output
                    && stored.descending == options.descending
                    && (stored.nulls_first == options.nulls_first || has_no_nulls())
            })
    })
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
