//! One partition's access plan as a list of small numbers.
//!
//! For each fragment: its distance from the one before, its number of ranges, then each range's
//! distance from the one before and its length. A whole fragment takes about six bytes.

use std::ops::Range;

use datafusion::error::Result;
use prost::Message;

use super::damaged;
use crate::scan::{AccessPlan, FragmentRanges};

/// Keeps a fragment under 100 bytes, however scattered the rows that an index found in it.
const RANGES_PER_FRAGMENT: usize = 9;

#[derive(Message)]
pub(super) struct ShareMessage {
    #[prost(uint32, repeated, tag = "1")]
    numbers: Vec<u32>,
}

impl ShareMessage {
    /// Whether [`Self::new`] adds rows to `share`, which the scan's filters then have to remove.
    pub(super) fn widens(share: &AccessPlan) -> bool {
        (share.0.iter()).any(|fragment| fragment.ranges.len() > RANGES_PER_FRAGMENT)
    }

    pub(super) fn new(share: &AccessPlan) -> Self {
        let (mut numbers, mut position) = (Vec::new(), 0);
        for fragment in &share.0 {
            let ranges = with_widest_gaps(&fragment.ranges);
            numbers.extend([(fragment.position - position) as u32, ranges.len() as u32]);
            position = fragment.position;
            let mut end = 0;
            for range in ranges {
                numbers.extend([range.start - end, range.end - range.start]);
                end = range.end;
            }
        }
        Self { numbers }
    }

    pub(super) fn read(&self) -> Result<AccessPlan> {
        let fragments = read_fragments(&self.numbers).map(AccessPlan);
        fragments.ok_or_else(|| damaged("its row ranges make no sense"))
    }
}

/// Closes all but the widest gaps. It never reaches outside the first and last row, so it takes no
/// row from another partition.
fn with_widest_gaps(ranges: &[Range<u32>]) -> Vec<Range<u32>> {
    let mut firsts: Vec<_> = (1..ranges.len()).collect();
    firsts.sort_by_key(|at| std::cmp::Reverse(ranges[*at].start - ranges[at - 1].end));
    firsts.truncate(RANGES_PER_FRAGMENT - 1);
    firsts.extend([0, ranges.len()]);
    firsts.sort_unstable();
    firsts.dedup();
    let joined = |pair: &[usize]| ranges[pair[0]].start..ranges[pair[1] - 1].end;
    firsts.windows(2).map(joined).collect()
}

fn read_fragments(numbers: &[u32]) -> Option<Vec<FragmentRanges>> {
    let mut numbers = numbers.iter().copied();
    let (mut fragments, mut position) = (Vec::new(), 0_usize);
    while let Some(distance) = numbers.next() {
        position = position.checked_add(distance as usize)?;
        let (mut ranges, mut end) = (Vec::new(), 0_u32);
        for _ in 0..numbers.next().filter(|count| *count > 0)? {
            let start = end.checked_add(numbers.next()?)?;
            end = start.checked_add(numbers.next().filter(|length| *length > 0)?)?;
            ranges.push(start..end);
        }
        fragments.push(FragmentRanges { position, ranges });
    }
    Some(fragments)
}
