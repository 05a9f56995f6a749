//! Cuts a partition's share into morsels, the rows that are filtered together.
//!
//! A morsel is made only when the stream asks for it, so the latest dynamic filters can still skip
//! its zones, and a fragment with no zone left is never opened.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::error::Result;
use roaring::RoaringBitmap;
use tokio::sync::OnceCell;

use super::access::{AccessPlan, FragmentRanges};
use super::filter::{MeasuredConjunct, RowFilter};
use super::metrics::{ScanMetrics, WHOLE_FRAGMENT};
use super::plan::ScanPlan;
use crate::format::decode::{FragmentReader, ReadContext, Rows};
use crate::stats::{Predicate, Zone, zone_rows};

pub(super) struct OpenFragment {
    pub(super) position: usize,
    pub(super) reader: FragmentReader,
    pub(super) deleted: OnceCell<RoaringBitmap>,
}

pub(super) struct Morsel {
    pub(super) fragment: Arc<OpenFragment>,
    pub(super) rows: Rows,
    pub(super) conjuncts: Vec<MeasuredConjunct>,
}

/// The rows to read. One fragment may come in several parts.
pub(super) type Fragments = Box<dyn Iterator<Item = FragmentRanges> + Send>;

pub(super) struct Morsels {
    plan: Arc<ScanPlan>,
    context: Arc<ReadContext>,
    metrics: ScanMetrics,
    filter: RowFilter,
    zones_per_morsel: usize,
    best_first: Option<(usize, SortOptions)>,
    fragments: Fragments,
    current: Option<FragmentCursor>,
}

struct FragmentCursor {
    ranges: FragmentRanges,
    open: Option<Arc<OpenFragment>>,
    /// The zones of each morsel to come.
    windows: VecDeque<Vec<u32>>,
}

impl Morsels {
    /// With `best_first`, the rows that a top-k on that column wants come early, which soon makes
    /// its filter tight. Otherwise morsels are in storage order.
    pub(super) fn new(
        plan: Arc<ScanPlan>,
        context: Arc<ReadContext>,
        metrics: ScanMetrics,
        filter: RowFilter,
        fragments: Fragments,
        zones_per_morsel: usize,
        best_first: Option<(usize, SortOptions)>,
    ) -> Self {
        Self {
            plan,
            context,
            metrics,
            filter,
            zones_per_morsel,
            best_first,
            fragments,
            current: None,
        }
    }

    fn begin(&self, ranges: FragmentRanges) -> FragmentCursor {
        let (plan, position) = (&self.plan, ranges.position);
        // Zones that match whole are kept apart from the others, so they need no filtering.
        let matches_whole = |zone: u32| {
            let mut predicates = self.filter.fixed_predicates();
            predicates.all(|predicate| {
                plan.outcomes(predicate, position, Some(zone))
                    .is_always_true()
            })
        };
        let zones: Vec<_> = ranges
            .zones()
            .into_iter()
            .map(|zone| (zone, matches_whole(zone)))
            .collect();
        let windows = zones
            .chunk_by(|a, b| a.1 == b.1)
            .flat_map(|alike| alike.chunks(self.zones_per_morsel));
        let mut windows: Vec<Vec<_>> = windows
            .map(|window| window.iter().map(|(zone, _)| *zone).collect())
            .collect();
        if let Some((column, options)) = self.best_first {
            sort_best_first(&mut windows, options, |window| {
                let stats = plan.stats(column, position)?;
                Zone::union(window.iter().map(|zone| stats.zone(*zone)))
            });
        }
        let open = self.current.as_ref().and_then(|last| last.open.clone());
        FragmentCursor {
            ranges,
            open: open.filter(|open| open.position == position),
            windows: windows.into(),
        }
    }

    fn try_next(&mut self) -> Result<Option<Morsel>> {
        loop {
            let window = self
                .current
                .as_mut()
                .and_then(|current| current.windows.pop_front());
            match window {
                Some(zones) => {
                    self.filter.refresh()?;
                    if let Some(morsel) = self.morsel(zones) {
                        return Ok(Some(morsel));
                    }
                }
                None => match self.fragments.next() {
                    Some(ranges) => self.current = Some(self.begin(ranges)),
                    None => return Ok(None),
                },
            }
        }
    }

    fn morsel(&mut self, mut zones: Vec<u32>) -> Option<Morsel> {
        let (plan, metrics, current) = (&self.plan, &self.metrics, self.current.as_ref()?);
        let (ranges, position) = (&current.ranges, current.ranges.position);
        let ranges_in = |zone: &u32| ranges.within(zone_rows(*zone, u32::MAX));
        let outcomes =
            |predicate: &Predicate, zone: &u32| plan.outcomes(predicate, position, Some(*zone));
        zones.retain(|zone| {
            let may_match = self
                .filter
                .dynamic_predicates()
                .all(|predicate| outcomes(predicate, zone).may_be_true);
            if !may_match {
                let count = metrics.count_once(position, &[*zone]);
                metrics.zones_skipped_at_runtime.add(count);
                metrics.add_skipped(
                    plan,
                    position,
                    count,
                    ranges_in(zone).map(|range| range.len() as u64).sum(),
                );
            }
            may_match
        });
        if zones.is_empty() {
            return None;
        }
        let rows = Rows::from_ranges(&zones.iter().flat_map(ranges_in).collect::<Vec<_>>());
        let is_always_true = |predicate: &Predicate| {
            zones
                .iter()
                .all(|zone| outcomes(predicate, zone).is_always_true())
        };
        let count = metrics.count_once(position, &zones);
        if !plan.spec.filters.is_empty() && self.filter.fixed_predicates().all(is_always_true) {
            metrics.zones_matched_whole.add(count);
        }
        metrics.zones_read.add(count);
        metrics.rows_read.add(rows.len());
        let conjuncts = self.filter.conjuncts(is_always_true);
        Some(Morsel {
            fragment: self.open_current()?,
            rows,
            conjuncts,
        })
    }

    /// Opens the first fragment, and gives the rows of its first morsel before any dynamic filter,
    /// if they are consecutive. No morsel has been made yet.
    pub(super) fn open_first_run(&mut self) -> Option<(Arc<OpenFragment>, Range<u32>)> {
        let ranges = self.fragments.next()?;
        let cursor = self.begin(ranges);
        let cursor = self.current.insert(cursor);
        let zones = cursor.windows.front()?;
        let span =
            zone_rows(*zones.first()?, u32::MAX).start..zone_rows(*zones.last()?, u32::MAX).end;
        let [run] = <[_; 1]>::try_from(Vec::from_iter(cursor.ranges.within(span))).ok()?;
        Some((self.open_current()?, run))
    }

    fn open_current(&mut self) -> Option<Arc<OpenFragment>> {
        let (metrics, current) = (&self.metrics, self.current.as_mut()?);
        let position = current.ranges.position;
        let fragment = current.open.get_or_insert_with(|| {
            metrics
                .fragments_read
                .add(metrics.count_once(position, &[WHOLE_FRAGMENT]));
            let reader = FragmentReader::new(
                Arc::clone(&self.context),
                position,
                self.plan.sizes[position].rows,
            );
            Arc::new(OpenFragment {
                position,
                reader,
                deleted: OnceCell::new(),
            })
        });
        Some(Arc::clone(fragment))
    }
}

impl Iterator for Morsels {
    type Item = Result<Morsel>;

    fn next(&mut self) -> Option<Self::Item> {
        self.try_next().transpose()
    }
}

/// The fragments of `share`, in the order that [`Morsels::new`] describes.
pub(super) fn in_reading_order(
    plan: &ScanPlan,
    share: &AccessPlan,
    best_first: Option<(usize, SortOptions)>,
) -> Fragments {
    let mut fragments = share.0.clone();
    if let Some((column, options)) = best_first {
        sort_best_first(&mut fragments, options, |fragment| {
            plan.stats(column, fragment.position)?.whole().cloned()
        });
    }
    Box::new(fragments.into_iter())
}

/// Parts without statistics go last.
fn sort_best_first<T>(parts: &mut [T], options: SortOptions, summary: impl Fn(&T) -> Option<Zone>) {
    parts.sort_by_cached_key(|part| {
        let summary = summary(part);
        let has_early_nulls =
            options.nulls_first && summary.as_ref().is_some_and(|zone| zone.nulls > 0);
        let min_max = summary.and_then(|zone| zone.min_max);
        let is_unknown = min_max.is_none();
        let (min, max) = min_max.map(|found| (found.min, Reverse(found.max))).unzip();
        (
            !has_early_nulls,
            is_unknown,
            min.filter(|_| !options.descending),
            max,
        )
    });
}
