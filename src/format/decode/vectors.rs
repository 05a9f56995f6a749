//! Pages of wide vectors, such as embeddings. Each row is stored whole, one after the other, behind
//! a byte that marks NULL if the page has any.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, BooleanBufferBuilder, FixedSizeListArray, make_array};
use arrow::buffer::{Buffer, MutableBuffer, NullBuffer};
use arrow::datatypes::{DataType, FieldRef};
use lance_encoding::format::pb21::FullZipLayout;
use lance_encoding::format::pb21::compressive_encoding::Compression;
use lance_encoding::format::pb21::full_zip_layout::Details;

use super::file::{Damage, Fetched, damage};
use super::layout::PageSpec;
use super::rows::Picks;

#[derive(Debug)]
pub(super) struct Vectors {
    item: FieldRef,
    len: i32,
    start: u64,
    /// Zero or one.
    marker_bytes: usize,
    row_bytes: usize,
}

impl Vectors {
    /// `None` unless the page holds uncompressed vectors of `data_type` with no NULL inside one.
    pub(super) fn new(
        spec: &PageSpec,
        layout: &FullZipLayout,
        data_type: &DataType,
    ) -> Option<Self> {
        let DataType::FixedSizeList(item, len) = data_type else {
            return None;
        };
        let Compression::FixedSizeList(list) =
            layout.value_compression.as_ref()?.compression.as_ref()?
        else {
            return None;
        };
        let Compression::Flat(flat) = list.values.as_ref()?.compression.as_ref()? else {
            return None;
        };
        let value_bytes = item
            .data_type()
            .primitive_width()?
            .checked_mul(usize::try_from(*len).ok()?)?;
        let marker_bytes = usize::from(layout.bits_def > 0);
        let (values, row_bytes) = (spec.buffers.first()?, marker_bytes + value_bytes);
        let is_known = !list.has_validity
            && flat.data.is_none()
            && layout.bits_rep == 0
            && layout.bits_def <= 8
            && value_bytes > 0
            && layout.details == Some(Details::BitsPerValue(u32::try_from(value_bytes * 8).ok()?))
            && values.end - values.start == (row_bytes * spec.rows.len()) as u64;
        is_known.then(|| Self {
            item: Arc::clone(item),
            len: *len,
            start: values.start,
            marker_bytes,
            row_bytes,
        })
    }

    /// The bytes of each run of `picks`.
    pub(super) fn ranges(&self, picks: &Picks<'_>) -> Vec<Range<u64>> {
        let position = |row: usize| self.start + (row * self.row_bytes) as u64;
        let runs = picks.runs().into_iter();
        runs.map(|run| position(run.start)..position(run.end))
            .collect()
    }

    pub(super) fn decode(&self, picks: &Picks<'_>, fetched: &Fetched) -> Result<ArrayRef, Damage> {
        let runs = self
            .ranges(picks)
            .into_iter()
            .map(|range| fetched.get(&range));
        let runs = runs.collect::<Result<Vec<_>, _>>()?;
        let (values, nulls) = match &runs[..] {
            [run] if self.marker_bytes == 0 => (run.clone(), None),
            runs => self.gather(runs, picks.len()),
        };
        let items = ArrayData::builder(self.item.data_type().clone())
            .len(picks.len() * self.len as usize)
            .add_buffer(values)
            .align_buffers(true);
        let vectors = FixedSizeListArray::try_new(
            Arc::clone(&self.item),
            self.len,
            make_array(items.build()?),
            nulls,
        );
        Ok(Arc::new(
            vectors.map_err(|_| damage("its vectors have the wrong size"))?,
        ))
    }

    fn gather(&self, runs: &[Buffer], rows: usize) -> (Buffer, Option<NullBuffer>) {
        let mut values = MutableBuffer::with_capacity(rows * self.row_bytes);
        let mut valid = BooleanBufferBuilder::new(rows);
        for row in runs.iter().flat_map(|run| run.chunks_exact(self.row_bytes)) {
            let (marker, value) = row.split_at(self.marker_bytes);
            valid.append(marker.iter().all(|level| *level == 0));
            values.extend_from_slice(value);
        }
        let nulls = Some(NullBuffer::new(valid.finish()));
        (values.into(), nulls.filter(|nulls| nulls.null_count() > 0))
    }
}
