//! Decides in which order one partition evaluates its conditions, and which ones it leaves out.
//!
//! Each condition sees only the rows that passed those before it, so the cheapest way to remove a
//! row goes first. Costs are measured as the scan runs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrow::datatypes::Schema;
use datafusion::error::Result;
use datafusion::physical_expr::{PhysicalExpr, conjunction};

use super::conjunct::{Conjunct, Role, cannot_fail};
use super::dynamic::DynamicFilter;
use super::plan::ScanPlan;
use super::spec::columns_of;
use crate::stats::Predicate;

/// An optional condition that keeps a larger share of its rows costs more than it saves.
const USEFUL_SHARE: f64 = 0.6;
/// For this many morsels, such a condition is left out before it is tried again.
const REST: u64 = 32;

/// A condition and how it has done so far.
#[derive(Debug, Clone)]
pub(super) struct Measured {
    pub(super) step: Arc<Conjunct>,
    record: Arc<Record>,
}

#[derive(Debug, Default)]
struct Record {
    nanos: AtomicU64,
    removed: AtomicU64,
    resting: AtomicU64,
}

impl Measured {
    fn new(step: Conjunct, record: Arc<Record>) -> Self {
        Self {
            step: Arc::new(step),
            record,
        }
    }

    pub(super) fn report(&self, rows: usize, kept: usize, took: Duration) {
        // Halving the past lets the order follow data that changes.
        let blend =
            |total: &AtomicU64, now: u64| total.store(total.load(Relaxed) / 2 + now, Relaxed);
        blend(&self.record.nanos, took.as_nanos() as u64);
        blend(&self.record.removed, (rows - kept) as u64);
        if self.step.role == Role::Optional && kept as f64 > rows as f64 * USEFUL_SHARE {
            self.record.resting.store(REST, Relaxed);
        }
    }

    /// Picoseconds for each row removed; zero until it has run.
    fn cost(&self) -> u64 {
        self.record.nanos.load(Relaxed).saturating_mul(1000)
            / (self.record.removed.load(Relaxed) + 1)
    }

    fn takes_its_turn(&self) -> bool {
        self.record
            .resting
            .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))
            .is_err()
    }
}

pub(super) struct RowFilter {
    schema: Schema,
    fixed: Vec<Measured>,
    dynamic: Vec<Followed>,
}

/// The current state of a dynamic filter.
struct Followed {
    filter: DynamicFilter,
    generation: Option<u64>,
    /// The whole of it, for zones.
    predicate: Predicate,
    step: Option<Measured>,
}

impl RowFilter {
    pub(super) fn new(plan: &ScanPlan, dynamic: &[DynamicFilter]) -> Result<Self> {
        let schema = plan.spec.read_schema();
        let filters = plan
            .spec
            .filters
            .iter()
            .filter(|_| !plan.all_rows_match)
            .cloned();
        let (total, partial): (Vec<_>, Vec<_>) =
            filters.partition(|filter| cannot_fail(filter, &schema));
        let mut steps = by_columns(total, &schema)?;
        // Until costs are known, narrow columns go first.
        steps.sort_by_key(|step| {
            let widths = step
                .columns
                .iter()
                .map(|column| schema.field(*column).data_type().primitive_width());
            widths.map(|width| width.unwrap_or(64)).sum::<usize>()
        });
        for filter in &partial {
            steps.push(Conjunct::new(filter, Role::MayFail, &schema)?);
        }
        let follow = |filter: &DynamicFilter| Followed {
            filter: filter.clone(),
            generation: None,
            predicate: Predicate::Unknown,
            step: None,
        };
        Ok(Self {
            schema,
            fixed: steps
                .into_iter()
                .map(|step| Measured::new(step, Arc::default()))
                .collect(),
            dynamic: dynamic.iter().map(follow).collect(),
        })
    }

    /// Catches up with the dynamic filters.
    pub(super) fn refresh(&mut self) -> Result<()> {
        for followed in &mut self.dynamic {
            let generation = Some(followed.filter.generation());
            if std::mem::replace(&mut followed.generation, generation) == generation {
                continue;
            }
            let Some(current) = followed.filter.current(&self.schema)? else {
                continue;
            };
            followed.predicate = Predicate::of(&current.for_zones, &self.schema);
            let record = followed
                .step
                .take()
                .map(|known| known.record)
                .unwrap_or_default();
            let step = Conjunct::new(&current.for_rows, Role::Optional, &self.schema)?;
            followed.step = Some(Measured::new(step, record));
        }
        Ok(())
    }

    pub(super) fn dynamic_predicates(&self) -> impl Iterator<Item = &Predicate> {
        self.dynamic.iter().map(|followed| &followed.predicate)
    }

    pub(super) fn fixed_predicates(&self) -> impl Iterator<Item = &Predicate> {
        self.fixed.iter().map(|measured| &measured.step.predicate)
    }

    /// The conditions for one morsel, in order, without those that `is_settled` there.
    pub(super) fn steps(&self, is_settled: impl Fn(&Predicate) -> bool) -> Vec<Measured> {
        let all = self
            .fixed
            .iter()
            .chain(self.dynamic.iter().flat_map(|followed| &followed.step));
        let open = all
            .filter(|measured| !is_settled(&measured.step.predicate) && measured.takes_its_turn());
        let mut steps: Vec<_> = open.cloned().collect();
        steps.sort_by_cached_key(|measured| match measured.step.role {
            Role::MayFail => u64::MAX,
            Role::Required | Role::Optional => measured.cost().min(u64::MAX - 1),
        });
        steps
    }
}

/// One step for the conditions on each set of columns, which are then decoded once.
fn by_columns(conditions: Vec<Arc<dyn PhysicalExpr>>, schema: &Schema) -> Result<Vec<Conjunct>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for condition in conditions {
        groups
            .entry(columns_of(&condition))
            .or_default()
            .push(condition);
    }
    groups
        .into_values()
        .map(|group| Conjunct::new(&conjunction(group), Role::Required, schema))
        .collect()
}
