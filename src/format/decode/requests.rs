//! Joins the wanted ranges of a file into requests.

use std::ops::Range;

/// A larger request to an object store takes longer than two side by side.
const MAX_REQUEST_BYTES: u64 = 8 << 20;
/// Reading this many unneeded bytes costs an object store about as much as one more request.
const MAX_GAP_BYTES: u64 = 1 << 20;

/// `ranges` in order, joined where they are at most `gap` bytes apart.
pub(super) fn for_disk(ranges: Vec<Range<u64>>, gap: u64) -> Vec<Range<u64>> {
    join(ranges, u64::MAX, |between| between <= gap)
}

/// Also joins across wider gaps, the narrowest first, while that adds little to what is read.
pub(super) fn for_object_store(ranges: Vec<Range<u64>>, gap: u64) -> Vec<Range<u64>> {
    let ranges = join(ranges, MAX_REQUEST_BYTES, |between| between <= gap);
    let bytes: u64 = ranges
        .iter()
        .map(|it| it.end.saturating_sub(it.start))
        .sum();
    let mut allowance = (bytes / 2).max(MAX_GAP_BYTES);
    let gaps = ranges.windows(2);
    let mut gaps = Vec::from_iter(gaps.map(|pair| pair[1].start.saturating_sub(pair[0].end)));
    gaps.sort_unstable();
    let mut total = 0_u64;
    let affordable = gaps.into_iter().take_while(|gap| {
        total = total.saturating_add(*gap);
        *gap <= MAX_GAP_BYTES && total <= allowance
    });
    let widest = affordable.last().unwrap_or(0);
    join(ranges, MAX_REQUEST_BYTES, |between| {
        // More gaps than can be afforded may be just as wide.
        let joins = between <= widest.min(allowance);
        allowance -= if joins { between } else { 0 };
        joins
    })
}

/// Ranges that overlap are always joined, so that each of them lies in one request.
fn join(
    mut ranges: Vec<Range<u64>>,
    max_bytes: u64,
    mut bridges: impl FnMut(u64) -> bool,
) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, request| {
        let joins = next.start < request.end
            || next.end.saturating_sub(request.start) <= max_bytes
                && bridges(next.start - request.end);
        if joins {
            request.end = request.end.max(next.end);
        }
        joins
    });
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    fn bytes(ranges: &[Range<u64>]) -> u64 {
        ranges.iter().map(|range| range.end - range.start).sum()
    }

    #[test]
    fn columns_that_lie_close_share_a_request() {
        let ranges = vec![2 * MB + 900..3 * MB, 0..MB, 3 * MB + MB / 2..4 * MB];
        assert_eq!(for_disk(ranges.clone(), 100).len(), 3);
        assert_eq!(for_object_store(ranges, 100), [0..MB, 2 * MB + 900..4 * MB]);
    }

    #[test]
    fn scattered_rows_do_not_read_the_whole_file() {
        let ranges = Vec::from_iter((0..1000).map(|row| row * MB / 2..row * MB / 2 + 100));
        assert!(bytes(&for_object_store(ranges, 100)) <= MB + 100_000);
    }

    #[test]
    fn a_long_stretch_is_several_requests() {
        let ranges = Vec::from_iter((0..20).map(|at| at * MB..(at + 1) * MB));
        let requests = for_object_store(ranges, 100);
        assert_eq!(requests, [0..8 * MB, 8 * MB..16 * MB, 16 * MB..20 * MB]);
    }
}
