//! What a scan read and what it skipped. Each kind of skipping shows in `EXPLAIN ANALYZE`.

use std::sync::Arc;

use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder};
use parking_lot::Mutex;
use roaring::RoaringTreemap;

use super::plan::ScanPlan;
use crate::stats::ZONE_ROWS;

/// Stands for a fragment as a whole among the zones that have been counted.
pub(super) const WHOLE_FRAGMENT: u32 = u32::MAX;

/// The metrics of all of a scan's partitions.
#[derive(Debug, Clone, Default)]
pub(super) struct AllMetrics {
    pub(super) set: ExecutionPlanMetricsSet,
    counted: Arc<Mutex<RoaringTreemap>>,
}

#[derive(Debug, Clone)]
pub(super) struct ScanMetrics {
    counted: Arc<Mutex<RoaringTreemap>>,
    pub(super) fragments_read: Count,
    pub(super) zones_read: Count,
    /// Rows of the zones read, deleted ones included, before filtering.
    pub(super) rows_read: Count,
    pub(super) bytes_read: Count,
    /// Zones in which statistics show that every row passes the filter.
    pub(super) zones_matched_whole: Count,
    /// Those of `zones_skipped` that a dynamic filter ruled out.
    pub(super) zones_skipped_at_runtime: Count,
    pub(super) rows_removed_by_dynamic_filters: Count,
    /// Values that our page reader, rather than Lance's, returned.
    pub(super) values_from_page_reader: Count,
    zones_skipped: Count,
    rows_skipped: Count,
    /// The skipped rows' share of their data files.
    bytes_skipped: Count,
}

impl ScanMetrics {
    pub(super) fn new(all: &AllMetrics, partition: usize) -> Self {
        let counter = |name: &'static str| MetricBuilder::new(&all.set).counter(name, partition);
        Self {
            counted: Arc::clone(&all.counted),
            fragments_read: counter("fragments_read"),
            zones_read: counter("zones_read"),
            rows_read: counter("rows_read"),
            bytes_read: counter("bytes_read"),
            zones_matched_whole: counter("zones_matched_whole"),
            zones_skipped_at_runtime: counter("zones_skipped_at_runtime"),
            rows_removed_by_dynamic_filters: counter("rows_removed_by_dynamic_filters"),
            values_from_page_reader: counter("values_from_page_reader"),
            zones_skipped: counter("zones_skipped"),
            rows_skipped: counter("rows_skipped"),
            bytes_skipped: counter("bytes_skipped"),
        }
    }

    /// How many of `zones` no partition has counted yet. Two may share a fragment, or a zone.
    pub(super) fn count_once(&self, position: usize, zones: &[u32]) -> usize {
        let mut counted = self.counted.lock();
        let keys = zones
            .iter()
            .map(|zone| (position as u64) << 32 | u64::from(*zone));
        keys.filter(|key| counted.insert(*key)).count()
    }

    pub(super) fn add_skipped(&self, plan: &ScanPlan, position: usize, zones: usize, rows: u64) {
        self.zones_skipped.add(zones);
        self.rows_skipped.add(rows as usize);
        self.bytes_skipped
            .add(plan.bytes_of(position, rows) as usize);
    }

    /// Counts all that is not in the access plan.
    pub(super) fn add_skipped_by_planning(&self, plan: &ScanPlan) {
        let mut kept = plan.access.0.iter().peekable();
        for (position, size) in plan.sizes.iter().enumerate() {
            let kept = kept.next_if(|fragment| fragment.position == position);
            let (zones, rows) = kept.map_or((0, 0), |kept| (kept.zones().len(), kept.rows()));
            let all_zones = size.rows.div_ceil(ZONE_ROWS) as usize;
            self.add_skipped(
                plan,
                position,
                all_zones - zones,
                u64::from(size.rows) - rows,
            );
        }
    }
}
