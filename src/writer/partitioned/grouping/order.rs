//! Sorts the rows of one batch by counting their labels.

/// A stable sort by label: a small number that stands for the key of a row.
#[derive(Default)]
pub(super) struct CountingSort {
    /// One for each row.
    pub(super) labels: Vec<usize>,
    /// One for each label. All are zero between calls.
    tallies: Vec<Tally>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    rows: u32,
    last: u32,
}

/// The rows that have one label.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) label: usize,
    pub(super) first: u32,
    last: u32,
    pub(super) rows: u32,
}

impl Span {
    pub(super) fn is_contiguous(&self) -> bool {
        self.last - self.first + 1 == self.rows
    }
}

impl CountingSort {
    /// In order of first appearance. Every label is below `count`.
    pub(super) fn spans(&mut self, count: usize) -> Vec<Span> {
        self.tallies
            .resize(self.tallies.len().max(count), Tally::default());
        let (tallies, mut firsts) = (self.tallies.as_mut_slice(), vec![]);
        for (row, &label) in self.labels.iter().enumerate() {
            let (tally, row) = (&mut tallies[label], row as u32);
            if tally.rows == 0 {
                firsts.push((label, row));
            }
            (tally.rows, tally.last) = (tally.rows + 1, row);
        }
        let span = |(label, first): (usize, u32)| {
            let Tally { rows, last } = std::mem::take(&mut tallies[label]);
            Span {
                label,
                first,
                last,
                rows,
            }
        };
        firsts.into_iter().map(span).collect()
    }

    /// All the rows, span after span. `spans` are those of [`Self::spans`], in any order.
    pub(super) fn sorted<'s>(&mut self, spans: impl Iterator<Item = &'s Span> + Clone) -> Vec<u32> {
        let (tallies, mut earlier) = (self.tallies.as_mut_slice(), 0);
        for span in spans.clone() {
            tallies[span.label].rows = earlier;
            earlier += span.rows;
        }
        let mut sorted = vec![0; self.labels.len()];
        for (row, &label) in self.labels.iter().enumerate() {
            let earlier = &mut tallies[label].rows;
            let place = std::mem::replace(earlier, *earlier + 1);
            sorted[place as usize] = row as u32;
        }
        spans.for_each(|span| tallies[span.label].rows = 0);
        sorted
    }
}
