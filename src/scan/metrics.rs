//! What a scan read and what it skipped. Each kind of skipping shows in `EXPLAIN ANALYZE`.

use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder};

use super::plan::ScanPlan;
use crate::stats::ZONE_ROWS;

#[derive(Debug, Clone)]
pub(super) struct ScanMetrics {
    pub(super) fragments_read: Count,
    pub(super) zones_read: Count,
    /// Rows of the zones read, deleted ones included, before filtering.
    pub(super) rows_read: Count,
    pub(super) bytes_read: Count,
    /// Zones in which statistics spared evaluating the filter.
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
    pub(super) fn new(metrics: &ExecutionPlanMetricsSet, partition: usize) -> Self {
        let counter = |name: &'static str| MetricBuilder::new(metrics).counter(name, partition);
        Self {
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
