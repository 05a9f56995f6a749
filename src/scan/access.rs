//! The access plan: the physical rows to read. Each stage of planning narrows it.

use std::ops::Range;

use roaring::RoaringBitmap;

use crate::stats::{ZONE_ROWS, zone_rows, zones_of};
use crate::table::FragmentSize;

/// Rows of one fragment, deleted ones included.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct FragmentRanges {
    /// The fragment's position in the manifest.
    pub(crate) position: usize,
    /// Sorted, disjoint and not empty.
    pub(crate) ranges: Vec<Range<u32>>,
}

impl FragmentRanges {
    pub(crate) fn rows(&self) -> u64 {
        self.ranges.iter().map(|range| range.len() as u64).sum()
    }

    /// The zones that have some of these rows, in order.
    pub(super) fn zones(&self) -> Vec<u32> {
        let mut zones: Vec<_> = self.ranges.iter().flat_map(zones_of).collect();
        zones.dedup();
        zones
    }

    pub(super) fn within(&self, window: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let first = self
            .ranges
            .partition_point(|range| range.end <= window.start);
        let touched = self.ranges[first..]
            .iter()
            .take_while(move |range| range.start < window.end);
        touched.map(move |range| range.start.max(window.start)..range.end.min(window.end))
    }

    pub(super) fn retain_zones(&mut self, mut keep: impl FnMut(u32) -> bool) {
        let kept = self.zones().into_iter().filter(|zone| keep(*zone));
        self.ranges = joined(kept.flat_map(|zone| self.within(zone_rows(zone, u32::MAX))));
    }

    pub(super) fn retain_rows(&mut self, keep: &RoaringBitmap) {
        let kept = self
            .ranges
            .iter()
            .flat_map(|range| keep.range(range.clone()));
        self.ranges = joined(kept.map(|row| row..row + 1));
    }

    /// Cuts off the rows of the first `count` zones that have any.
    pub(super) fn take_zones(&mut self, count: usize) -> Self {
        let mut last = None;
        let zones = self.ranges.iter().flat_map(zones_of);
        let mut zones = zones.filter(|zone| last.replace(*zone) != Some(*zone));
        let end = zones.nth(count).map_or(u32::MAX, |zone| zone * ZONE_ROWS);
        let rows = self.within(0..end).map(|rows| rows.len() as u64).sum();
        self.take_front(rows)
    }

    /// Cuts off the first `rows` rows, or all if there are fewer.
    fn take_front(&mut self, mut rows: u64) -> Self {
        let whole = self.ranges.iter().take_while(|range| {
            let fits = range.len() as u64 <= rows;
            rows -= if fits { range.len() as u64 } else { 0 };
            fits
        });
        let whole = whole.count();
        let mut front: Vec<_> = self.ranges.drain(..whole).collect();
        if let Some(next) = self.ranges.first_mut().filter(|_| rows > 0) {
            front.push(next.start..next.start + rows as u32);
            next.start += rows as u32;
        }
        Self {
            position: self.position,
            ranges: front,
        }
    }
}

fn joined(ranges: impl Iterator<Item = Range<u32>>) -> Vec<Range<u32>> {
    let mut joined: Vec<Range<u32>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => joined.push(range),
        }
    }
    joined
}

/// Fragments in storage order, each with at least one row.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct AccessPlan(pub(crate) Vec<FragmentRanges>);

impl AccessPlan {
    /// Every row of the fragments that `wanted` picks by position.
    pub(super) fn whole(sizes: &[FragmentSize], wanted: impl Fn(usize) -> bool) -> Self {
        let live = sizes
            .iter()
            .enumerate()
            .filter(|(at, size)| size.deleted < size.rows && wanted(*at));
        let fragments = live.map(|(position, size)| FragmentRanges {
            position,
            ranges: std::iter::once(0..size.rows).collect(),
        });
        Self(fragments.collect())
    }

    pub(crate) fn rows(&self) -> u64 {
        self.0.iter().map(FragmentRanges::rows).sum()
    }

    pub(super) fn narrow(&mut self, mut narrow: impl FnMut(&mut FragmentRanges)) {
        self.0.retain_mut(|fragment| {
            narrow(fragment);
            !fragment.ranges.is_empty()
        });
    }

    /// Keeps the shortest prefix that is sure to hold `limit` rows that are not deleted.
    pub(super) fn keep_first(&mut self, limit: usize, sizes: &[FragmentSize]) {
        let mut wanted = limit as u64;
        self.narrow(|fragment| {
            let deleted = u64::from(sizes[fragment.position].deleted);
            *fragment = fragment.take_front(if wanted == 0 {
                0
            } else {
                wanted.saturating_add(deleted)
            });
            wanted = wanted.saturating_sub(fragment.rows().saturating_sub(deleted));
        });
    }

    /// Consecutive shares of about equal size. Some are empty if there are few rows.
    pub(super) fn split(&self, shares: usize) -> Vec<Self> {
        let mut left = self.rows();
        let mut fragments: Vec<_> = self.0.iter().rev().cloned().collect();
        let mut take_share = |shares_left: usize| {
            let mut wanted = left.div_ceil(shares_left as u64);
            let cuts_at_zones = wanted >= 2 * u64::from(ZONE_ROWS);
            let mut share = Vec::new();
            while let Some(mut fragment) = fragments.pop_if(|_| wanted > 0) {
                // A zone that one partition reads whole can be skipped, counted or learned whole.
                let rows = if cuts_at_zones {
                    wanted.next_multiple_of(ZONE_ROWS.into())
                } else {
                    wanted
                };
                let front = fragment.take_front(rows);
                wanted = wanted.saturating_sub(front.rows());
                left -= front.rows();
                share.push(front);
                fragments.extend((!fragment.ranges.is_empty()).then_some(fragment));
            }
            Self(share)
        };
        (1..=shares).rev().map(&mut take_share).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(sizes: &[(u32, u32)]) -> Vec<FragmentSize> {
        sizes
            .iter()
            .map(|&(rows, deleted)| FragmentSize { rows, deleted })
            .collect()
    }

    fn rows(plan: &AccessPlan) -> Vec<(usize, u32)> {
        let rows = plan.0.iter().flat_map(|f| {
            f.ranges
                .iter()
                .flat_map(Range::clone)
                .map(|row| (f.position, row))
        });
        rows.collect()
    }

    #[test]
    fn shares_hold_every_row_once_in_order() {
        let mut plan =
            AccessPlan::whole(&sizes(&[(50_000, 0), (3, 3), (1, 0), (20_000, 5)]), |_| {
                true
            });
        plan.narrow(|fragment| fragment.retain_zones(|zone| zone != 1));
        for count in [1, 2, 3, 7, 64] {
            let shares = plan.split(count);
            assert_eq!(shares.len(), count);
            assert!(shares.iter().all(|share| share.rows() > 0));
            assert_eq!(
                shares.iter().flat_map(rows).collect::<Vec<_>>(),
                rows(&plan)
            );
        }
    }

    #[test]
    fn a_limit_allows_for_deleted_rows() {
        let sizes = sizes(&[(4, 2), (10, 1), (10, 0)]);
        let mut plan = AccessPlan::whole(&sizes, |_| true);
        plan.keep_first(3, &sizes);
        assert_eq!(
            rows(&plan),
            [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (1, 1)]
        );
    }
}
