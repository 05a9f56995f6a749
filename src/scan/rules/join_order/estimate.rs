//! The size of each join of a graph's scans, and the cheapest tree for it.
//!
//! Statistics have no distinct counts, but a key that numbers a table's rows has about as many values
//! as that table has rows, and its range shows that. Other keys could have any count, and a wrong
//! guess can multiply the rows, so a graph with one of those gets no estimates.

use std::collections::BTreeSet;

use datafusion::physical_plan::ExecutionPlan;

use super::graph::{JoinGraph, ScanColumn};
use super::{JoinTree, ScanSet};
use crate::scan::access::AccessPlan;
use crate::stats::Bound;

/// A key counts as numbering rows if its range is at most so many times its largest table.
const MAX_RANGE_PER_ROW: f64 = 8.0;
/// What hashing a row costs, in bytes copied.
const ROW_COST: f64 = 32.0;
/// How much more it costs to put a row in a hash table than to pass it on.
const BUILD_COST: f64 = 2.0;

#[derive(Debug, Clone, Copy)]
pub(super) struct Size {
    pub(super) rows: f64,
    width: f64,
}

impl Size {
    pub(super) fn bytes(&self) -> f64 {
        self.rows * self.width
    }

    fn cost(&self) -> f64 {
        self.rows * (ROW_COST + self.width)
    }
}

/// The cheapest way to join a set of scans.
#[derive(Debug, Clone, Copy)]
struct Choice {
    size: Size,
    /// Of all that lies below the top join, and of its hash table.
    cost: f64,
    /// Empty for a single scan.
    build: ScanSet,
}

pub(super) struct Estimates {
    /// By set of scans. `None` if its keys do not connect them.
    choices: Vec<Option<Choice>>,
}

impl Estimates {
    pub(super) fn of(graph: &JoinGraph) -> Option<Self> {
        let counts = graph.keys.iter().map(|key| distinct_values(graph, key));
        let counts: Vec<f64> = counts.collect::<Option<_>>()?;
        let mut choices = vec![None; 1 << graph.scans.len()];
        for (position, scan) in graph.scans.iter().enumerate() {
            let statistics = scan.partition_statistics(None).ok()?;
            let rows = (*statistics.num_rows.get_value()?).max(1) as f64;
            let width = *statistics.total_byte_size.get_value()? as f64 / rows;
            choices[1 << position] = Some(Choice {
                size: Size { rows, width },
                cost: 0.0,
                build: 0,
            });
        }
        let mut estimates = Self { choices };
        for scans in (1..estimates.choices.len()).filter(|scans| !scans.is_power_of_two()) {
            estimates.choices[scans] = estimates.choose(scans, graph, &counts);
        }
        Some(estimates)
    }

    /// Tries each split of `scans` into a build side and a probe side.
    fn choose(&self, scans: ScanSet, graph: &JoinGraph, counts: &[f64]) -> Option<Choice> {
        let mut best: Option<Choice> = None;
        let subsets = std::iter::successors(Some(scans), |set| Some(set.checked_sub(1)? & scans));
        for build in subsets {
            let probe = scans ^ build;
            let (Some(left), Some(right)) = (self.choices[build], self.choices[probe]) else {
                continue;
            };
            let keys = Vec::from_iter(graph.keys_between(build, probe));
            if keys.is_empty() {
                continue;
            }
            let rows = left.size.rows * right.size.rows / distinct_tuples(graph, &keys, counts);
            let size = Size {
                // Splits can disagree, and too few rows is the worse mistake.
                rows: rows.max(best.map_or(1.0, |best| best.size.rows)),
                width: left.size.width + right.size.width,
            };
            let cost = left.cost + right.cost + self.join_cost(build, probe);
            best = Some(match best {
                Some(best) if best.cost <= cost => Choice { size, ..best },
                _ => Choice { size, cost, build },
            });
        }
        best
    }

    pub(super) fn size(&self, scans: ScanSet) -> Size {
        let unknown = Size {
            rows: f64::INFINITY,
            width: 1.0,
        };
        self.choices[scans].map_or(unknown, |choice| choice.size)
    }

    /// Every tree has to run each scan, so only the rows of joins count as passed on.
    fn join_cost(&self, build: ScanSet, probe: ScanSet) -> f64 {
        let joined = [build, probe].into_iter().filter(|s| !s.is_power_of_two());
        BUILD_COST * self.size(build).cost() + joined.map(|s| self.size(s).cost()).sum::<f64>()
    }

    pub(super) fn cost(&self, tree: &JoinTree) -> f64 {
        match tree {
            JoinTree::Scan(_) => 0.0,
            JoinTree::Join(build, probe) => {
                self.cost(build) + self.cost(probe) + self.join_cost(build.scans(), probe.scans())
            }
        }
    }

    pub(super) fn cheapest_tree(&self) -> JoinTree {
        self.tree(self.choices.len() - 1)
    }

    fn tree(&self, scans: ScanSet) -> JoinTree {
        match self.choices[scans].map_or(0, |choice| choice.build) {
            0 => JoinTree::Scan(scans.trailing_zeros() as usize),
            build => JoinTree::Join(
                Box::new(self.tree(build)),
                Box::new(self.tree(scans ^ build)),
            ),
        }
    }
}

/// The values that a key takes before any filter: its range, as densely filled as the sparsest of
/// its columns can fill their own.
fn distinct_values(graph: &JoinGraph, key: &BTreeSet<ScanColumn>) -> Option<f64> {
    let (mut low, mut high, mut density, mut most_rows) = (f64::MAX, f64::MIN, 1.0_f64, 0.0_f64);
    for column in key {
        let plan = graph.scans[column.scan].plan();
        let table = AccessPlan::whole(&plan.sizes, |_| true);
        let summary = plan.summary(*plan.spec.output.get(column.index)?, &table.0)?;
        let min_max = summary.min_max.as_ref()?;
        let (&Bound::Int(min), &Bound::Int(max)) = (&min_max.min, &min_max.max) else {
            return None;
        };
        let (min, max, rows) = (min as f64, max as f64, summary.rows as f64);
        (low, high) = (low.min(min), high.max(max));
        density = density.min(rows / (max - min + 1.0));
        most_rows = most_rows.max(rows);
    }
    let range = high - low + 1.0;
    (range <= MAX_RANGE_PER_ROW * most_rows).then(|| (range * density).max(1.0))
}

/// Several keys together have no more values than a table that holds them all has rows.
fn distinct_tuples(graph: &JoinGraph, keys: &[usize], counts: &[f64]) -> f64 {
    let counts = keys.iter().map(|key| counts[*key]);
    let mut tuples: f64 = counts.clone().product();
    for (position, scan) in graph.scans.iter().enumerate().filter(|_| keys.len() > 1) {
        let holds = |key: &usize| graph.keys[*key].iter().any(|own| own.scan == position);
        if keys.iter().all(holds) {
            let rows = scan.plan().sizes.iter().map(|size| f64::from(size.rows));
            tuples = tuples.min(rows.sum());
        }
    }
    counts.fold(tuples, f64::max)
}
