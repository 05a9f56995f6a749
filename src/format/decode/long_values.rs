//! Pages of long strings and binary values, as Lance writes them. Each row is stored whole: a byte
//! that marks NULL if the page has any, then its length and its bytes unless it is NULL.

use std::ops::Range;

use arrow::array::{ArrayRef, BooleanBufferBuilder};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::DataType;
use lance_encoding::format::pb21::FullZipLayout;
use lance_encoding::format::pb21::compressive_encoding::Compression;
use lance_encoding::format::pb21::full_zip_layout::Details;

use super::file::{Damage, Fetched, damage};
use super::fsst::SymbolTable;
use super::layout::{PageSpec, integer};
use super::rows::Picks;
use super::strings::StringSink;

/// FSST makes a page eight times as large at most, which then still fits 32-bit offsets.
const MAX_PAGE_BYTES: u64 = 1 << 27;

#[derive(Debug)]
pub(super) struct LongValues {
    start: u64,
    /// Where each row starts after `start`, and where the last one ends.
    offsets: Vec<u32>,
    /// Zero or one.
    marker_bytes: usize,
    length_bytes: usize,
    symbols: Option<Box<SymbolTable>>,
}

impl LongValues {
    pub(super) fn supports(spec: &PageSpec, layout: &FullZipLayout, data_type: &DataType) -> bool {
        let compression = layout.value_compression.as_ref();
        let is_known = match compression.and_then(|it| it.compression.as_ref()) {
            Some(Compression::Variable(variable)) => variable.values.is_none(),
            Some(Compression::Fsst(_)) => true,
            _ => false,
        };
        is_known
            && StringSink::supports(data_type)
            && layout.bits_rep == 0
            && layout.bits_def <= 8
            && matches!(layout.details, Some(Details::BitsPerOffset(32 | 64)))
            && matches!(&spec.buffers[..], [rows, _] if rows.end - rows.start <= MAX_PAGE_BYTES)
    }

    /// `index` has the offsets of the rows, in as few bytes each as they need.
    pub(super) fn new(
        spec: &PageSpec,
        layout: &FullZipLayout,
        index: &Buffer,
    ) -> Result<Self, Damage> {
        let count = spec.rows.len() + 1;
        let (Some(rows), Some(Details::BitsPerOffset(bits)), width @ (1 | 2 | 4 | 8)) =
            (spec.buffers.first(), layout.details, index.len() / count)
        else {
            return Err(bad_offsets());
        };
        let offsets = index.chunks_exact(width);
        let offsets = offsets.map(|offset| u32::try_from(integer::<8>(offset, 0)));
        let offsets = offsets.collect::<Result<Vec<_>, _>>()?;
        if offsets.len() != count
            || !offsets.is_sorted()
            || u64::from(offsets[count - 1]) > rows.end - rows.start
        {
            return Err(bad_offsets());
        }
        let compression = layout.value_compression.as_ref();
        Ok(Self {
            start: rows.start,
            offsets,
            marker_bytes: usize::from(layout.bits_def > 0),
            length_bytes: bits as usize / 8,
            symbols: match compression.and_then(|it| it.compression.as_ref()) {
                Some(Compression::Fsst(fsst)) => SymbolTable::parse(&fsst.symbol_table)?,
                _ => None,
            },
        })
    }

    pub(super) fn memory_size(&self) -> usize {
        size_of_val(&self.offsets[..]) + self.symbols.as_deref().map_or(0, size_of_val)
    }

    fn range(&self, rows: &Range<usize>) -> Range<u64> {
        let position = |row: usize| self.start + u64::from(self.offsets[row]);
        position(rows.start)..position(rows.end)
    }

    /// The bytes of each run of `picks`.
    pub(super) fn ranges(&self, picks: &Picks<'_>) -> Vec<Range<u64>> {
        picks.runs().iter().map(|run| self.range(run)).collect()
    }

    pub(super) fn decode(
        &self,
        picks: &Picks<'_>,
        fetched: &Fetched,
        data_type: &DataType,
    ) -> Result<ArrayRef, Damage> {
        let (mut sink, runs) = (StringSink::new(picks.len()), picks.runs());
        let stored = |run: &Range<usize>| self.offsets[run.end] - self.offsets[run.start];
        let stored = runs.iter().map(stored).sum::<u32>() as usize;
        sink.reserve(stored * if self.symbols.is_some() { 2 } else { 1 });
        let mut valid = BooleanBufferBuilder::new(picks.len());
        for run in runs {
            let (bytes, first) = (fetched.get(&self.range(&run))?, self.offsets[run.start]);
            for ends in self.offsets[run.start..=run.end].windows(2) {
                let row = &bytes[(ends[0] - first) as usize..(ends[1] - first) as usize];
                let value = self.value(row)?;
                valid.append(value.is_some());
                sink.push(value.unwrap_or_default(), self.symbols.as_deref());
            }
        }
        let nulls = Some(NullBuffer::new(valid.finish()));
        sink.finish(data_type, nulls.filter(|nulls| nulls.null_count() > 0))
    }

    fn value<'a>(&self, row: &'a [u8]) -> Result<Option<&'a [u8]>, Damage> {
        let (marker, rest) = (row.split_at_checked(self.marker_bytes)).ok_or_else(bad_offsets)?;
        if marker.iter().any(|level| *level != 0) {
            return rest.is_empty().then_some(None).ok_or_else(bad_offsets);
        }
        match rest.split_at_checked(self.length_bytes) {
            Some((length, value)) if integer::<8>(length, 0) == value.len() as u64 => {
                Ok(Some(value))
            }
            _ => Err(bad_offsets()),
        }
    }
}

fn bad_offsets() -> Damage {
    damage("a page's rows do not match its index")
}
