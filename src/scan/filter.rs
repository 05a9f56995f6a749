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
use super::join_keys::KeyFilter;
use super::plan::ScanPlan;
use super::spec::columns_of;
use crate::stats::Predicate;

/// An optional condition that keeps a larger share of its rows costs more than it saves.
const MAX_USEFUL_SELECTIVITY: f64 = 0.6;
/// For this many morsels, such a condition is left out before it is tried again.
const PAUSED_MORSELS: u64 = 32;

/// A condition with its measured cost and selectivity.
#[derive(Debug, Clone)]
pub(super) struct MeasuredConjunct {
    pub(super) conjunct: Arc<Conjunct>,
    measurements: Arc<Measurements>,
}

#[derive(Debug, Default)]
struct Measurements {
    nanos: AtomicU64,
    removed: AtomicU64,
    paused_for: AtomicU64,
}

impl MeasuredConjunct {
    fn new(conjunct: Conjunct, measurements: Arc<Measurements>) -> Self {
        Self {
            conjunct: Arc::new(conjunct),
            measurements,
        }
    }

    pub(super) fn report(&self, rows: usize, kept: usize, took: Duration) {
        // Older measurements decay, so that the order adapts when the data changes.
        let blend =
            |total: &AtomicU64, now: u64| total.store(total.load(Relaxed) / 2 + now, Relaxed);
        blend(&self.measurements.nanos, took.as_nanos() as u64);
        blend(&self.measurements.removed, (rows - kept) as u64);
        if self.conjunct.role == Role::Optional
            && kept as f64 > rows as f64 * MAX_USEFUL_SELECTIVITY
        {
            self.measurements.paused_for.store(PAUSED_MORSELS, Relaxed);
        }
    }

    /// Picoseconds for each row removed; zero until it has run.
    fn cost(&self) -> u64 {
        self.measurements.nanos.load(Relaxed).saturating_mul(1000)
            / (self.measurements.removed.load(Relaxed) + 1)
    }

    /// False while the condition is paused. Each call counts one morsel of the pause.
    fn is_due(&self) -> bool {
        self.measurements
            .paused_for
            .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))
            .is_err()
    }
}

pub(super) struct RowFilter {
    schema: Schema,
    fixed: Vec<MeasuredConjunct>,
    /// Each has a condition while its keys are complete.
    keys: Vec<(KeyFilter, Option<MeasuredConjunct>)>,
    dynamic: Vec<TrackedFilter>,
}

/// The current state of a dynamic filter.
struct TrackedFilter {
    filter: DynamicFilter,
    generation: Option<u64>,
    /// Prunes zones.
    predicate: Predicate,
    conjunct: Option<MeasuredConjunct>,
}

impl RowFilter {
    pub(super) fn new(
        plan: &ScanPlan,
        dynamic: &[DynamicFilter],
        keys: &[KeyFilter],
    ) -> Result<Self> {
        let schema = plan.spec.read_schema();
        let filters = plan
            .spec
            .filters
            .iter()
            .filter(|_| !plan.all_rows_match)
            .cloned();
        let (infallible, fallible): (Vec<_>, Vec<_>) =
            filters.partition(|filter| cannot_fail(filter, &schema));
        let mut conjuncts = by_columns(infallible, &schema)?;
        // Until costs are known, narrow columns go first.
        conjuncts.sort_by_key(|conjunct| {
            let widths = conjunct
                .columns
                .iter()
                .map(|column| schema.field(*column).data_type().primitive_width());
            widths.map(|width| width.unwrap_or(64)).sum::<usize>()
        });
        for filter in &fallible {
            conjuncts.push(Conjunct::new(filter, Role::MayFail, &schema)?);
        }
        let track = |filter: &DynamicFilter| TrackedFilter {
            filter: filter.clone(),
            generation: None,
            predicate: Predicate::Unknown,
            conjunct: None,
        };
        Ok(Self {
            schema,
            fixed: conjuncts
                .into_iter()
                .map(|conjunct| MeasuredConjunct::new(conjunct, Arc::default()))
                .collect(),
            keys: keys.iter().map(|filter| (filter.clone(), None)).collect(),
            dynamic: dynamic.iter().map(track).collect(),
        })
    }

    /// Rebuilds the conditions of the dynamic filters that have changed.
    pub(super) fn refresh(&mut self) -> Result<()> {
        for (filter, conjunct) in &mut self.keys {
            *conjunct = filter.keys.get().map(|keys| {
                conjunct.take().unwrap_or_else(|| {
                    MeasuredConjunct::new(Conjunct::among(filter.column, keys), Arc::default())
                })
            });
        }
        for tracked in &mut self.dynamic {
            let generation = Some(tracked.filter.generation());
            if std::mem::replace(&mut tracked.generation, generation) == generation {
                continue;
            }
            let Some(current) = tracked.filter.current(&self.schema)? else {
                continue;
            };
            tracked.predicate = Predicate::of(&current.for_zones, &self.schema);
            let measurements = tracked
                .conjunct
                .take()
                .map(|known| known.measurements)
                .unwrap_or_default();
            let conjunct = Conjunct::new(&current.for_rows, Role::Optional, &self.schema)?;
            tracked.conjunct = Some(MeasuredConjunct::new(conjunct, measurements));
        }
        Ok(())
    }

    pub(super) fn dynamic_predicates(&self) -> impl Iterator<Item = &Predicate> {
        self.dynamic.iter().map(|tracked| &tracked.predicate)
    }

    pub(super) fn fixed_predicates(&self) -> impl Iterator<Item = &Predicate> {
        self.fixed
            .iter()
            .map(|measured| &measured.conjunct.predicate)
    }

    fn is_replaced(&self, filter: &DynamicFilter) -> bool {
        let complete = self.keys.iter().filter(|(_, conjunct)| conjunct.is_some());
        let mut replaced = complete.filter_map(|(keys, _)| keys.replaces);
        replaced.any(|id| Some(id) == filter.expr.expression_id())
    }

    /// The conditions for one morsel, in order, without those that statistics show to be true.
    pub(super) fn conjuncts(
        &self,
        is_always_true: impl Fn(&Predicate) -> bool,
    ) -> Vec<MeasuredConjunct> {
        let keys = self.keys.iter().flat_map(|(_, conjunct)| conjunct);
        let dynamic = self
            .dynamic
            .iter()
            .filter(|tracked| !self.is_replaced(&tracked.filter));
        let dynamic = dynamic.flat_map(|tracked| &tracked.conjunct);
        let all = self.fixed.iter().chain(keys).chain(dynamic);
        let open = all
            .filter(|measured| !is_always_true(&measured.conjunct.predicate) && measured.is_due());
        let mut conjuncts: Vec<_> = open.cloned().collect();
        conjuncts.sort_by_cached_key(|measured| match measured.conjunct.role {
            Role::MayFail => u64::MAX,
            Role::Required | Role::Optional => measured.cost().min(u64::MAX - 1),
        });
        conjuncts
    }
}

/// One conjunct for the conditions on each set of columns, which are then decoded once.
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
