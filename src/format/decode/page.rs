//! One page of a flat column: which bytes hold a row, and how they become an array.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanBufferBuilder, UInt32Array, new_null_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::compute::{cast, max, take};
use arrow::datatypes::{DataType, UInt32Type};
use lance_encoding::format::pb21::page_layout::Layout;
use lance_encoding::format::pb21::{ConstantLayout, MiniBlockLayout};

use super::chunk::{ChunkDecoder, decode_block};
use super::file::{Damage, Fetched, damage};
use super::layout::{PageSpec, integer};
use super::rows::{Picks, Rows};
use super::values::ValueSink;
use super::vectors::Vectors;

/// Chunk sizes are stored in units of this many bytes.
const CHUNK_ALIGNMENT: u64 = 8;
/// Lance's chunks hold 2^15 values at most. Any more, and a damaged count could exhaust memory.
const MAX_CHUNK_VALUES: u32 = 1 << 16;

/// Values from one page.
#[derive(Debug)]
pub(crate) enum Decoded {
    Plain(ArrayRef),
    /// Each valid code is a position in `dictionary`, which is the same `Arc` for the whole page.
    Coded {
        codes: UInt32Array,
        dictionary: ArrayRef,
    },
}

impl Decoded {
    pub(crate) fn into_array(self) -> datafusion::error::Result<ArrayRef> {
        match self {
            Self::Plain(array) => Ok(array),
            Self::Coded { codes, dictionary } => Ok(take(&dictionary, &codes, None)?),
        }
    }
}

#[derive(Debug)]
pub(super) struct Page {
    first_row: u32,
    data_type: DataType,
    content: Content,
}

#[derive(Debug)]
enum Content {
    AllNull,
    Constant {
        value: ArrayRef,
        valid: Option<BooleanBuffer>,
    },
    Chunks(Chunks),
    Vectors(Vectors),
}

#[derive(Debug)]
struct Chunks {
    /// Where each chunk starts in the page's rows and in the file, and where the last one ends.
    rows: Vec<u32>,
    bytes: Vec<u64>,
    decoder: ChunkDecoder,
    dictionary: Option<ArrayRef>,
}

impl Page {
    pub(super) fn supports(spec: &PageSpec, data_type: &DataType) -> bool {
        match &spec.layout {
            Layout::FullZipLayout(layout) => Vectors::new(spec, layout, data_type).is_some(),
            _ => ValueSink::supports(data_type),
        }
    }

    /// The parts of the file that [`Self::new`] needs.
    pub(super) fn index_ranges(spec: &PageSpec) -> Vec<Range<u64>> {
        if matches!(spec.layout, Layout::FullZipLayout(_)) {
            return Vec::new();
        }
        let mut ranges = spec.buffers.clone();
        if matches!(spec.layout, Layout::MiniBlockLayout(_)) && ranges.len() > 1 {
            // The values.
            ranges.remove(1);
        }
        ranges
    }

    pub(super) fn new(
        spec: &PageSpec,
        index: &Fetched,
        data_type: &DataType,
    ) -> Result<Self, Damage> {
        let buffer = |at: usize| {
            index.get(
                spec.buffers
                    .get(at)
                    .ok_or_else(|| damage("a page lacks a buffer"))?,
            )
        };
        let content = match &spec.layout {
            Layout::MiniBlockLayout(layout) => {
                Content::Chunks(Chunks::new(spec, layout, buffer, data_type)?)
            }
            Layout::ConstantLayout(layout) => constant(spec, layout, buffer, data_type)?,
            Layout::FullZipLayout(layout)
                if let Some(vectors) = Vectors::new(spec, layout, data_type) =>
            {
                Content::Vectors(vectors)
            }
            _ => return Err(damage("a page has an unknown layout")),
        };
        Ok(Self {
            first_row: spec.rows.start,
            data_type: data_type.clone(),
            content,
        })
    }

    pub(super) fn memory_size(&self) -> usize {
        512 + match &self.content {
            Content::AllNull | Content::Vectors(_) => 0,
            Content::Constant { value, valid } => {
                value.get_array_memory_size() + valid.as_ref().map_or(0, |valid| valid.len() / 8)
            }
            Content::Chunks(chunks) => {
                let dictionary = chunks
                    .dictionary
                    .as_ref()
                    .map_or(0, Array::get_array_memory_size);
                dictionary + chunks.rows.len() * 12 + chunks.decoder.memory_size()
            }
        }
    }

    /// Adds the parts of the file that hold `rows`, which are all in this page.
    pub(super) fn add_ranges(&self, rows: &Rows, ranges: &mut Vec<Range<u64>>) {
        let picks = Picks::of(rows, self.first_row);
        match &self.content {
            Content::Chunks(chunks) => ranges.extend(
                chunks
                    .touched(picks)
                    .map(|(chunk, _)| chunks.byte_range(chunk)),
            ),
            Content::Vectors(vectors) => ranges.extend(vectors.ranges(&picks)),
            Content::AllNull | Content::Constant { .. } => {}
        }
    }

    /// `rows` are all in this page.
    pub(super) fn decode(&self, rows: &Rows, fetched: &Fetched) -> Result<Decoded, Damage> {
        let picks = Picks::of(rows, self.first_row);
        match &self.content {
            Content::AllNull => Ok(Decoded::Plain(new_null_array(&self.data_type, rows.len()))),
            Content::Constant { value, valid } => {
                let nulls = valid
                    .as_ref()
                    .map(|valid| picks.iter().map(|at| valid.value(at)).collect());
                let codes = UInt32Array::new(vec![0; rows.len()].into(), nulls);
                Ok(Decoded::Coded {
                    codes,
                    dictionary: Arc::clone(value),
                })
            }
            Content::Chunks(chunks) => chunks.decode(picks, fetched, &self.data_type),
            Content::Vectors(vectors) => vectors.decode(&picks, fetched).map(Decoded::Plain),
        }
    }
}

/// Its buffers are the value unless that is inline, then repetition and definition levels if any.
fn constant(
    spec: &PageSpec,
    layout: &ConstantLayout,
    buffer: impl Fn(usize) -> Result<Buffer, Damage>,
    data_type: &DataType,
) -> Result<Content, Damage> {
    use lance_arrow::scalar::{decode_scalar_from_inline_value, decode_scalar_from_value_buffer};
    // A value of variable width is two buffers. The length of the first tells how wide offsets are.
    let stored_type = |bytes: &[u8]| match (data_type, integer::<4>(bytes, 4)) {
        (DataType::Utf8View, 16) => &DataType::LargeUtf8,
        (DataType::Utf8View, _) => &DataType::Utf8,
        _ => data_type,
    };
    let value = match (&layout.inline_value, spec.buffers.len()) {
        (None, 0 | 2) => return Ok(Content::AllNull),
        (Some(inline), 0 | 2) => decode_scalar_from_inline_value(data_type, inline)?,
        (None, 1 | 3) => {
            let bytes = buffer(0)?;
            cast(
                &decode_scalar_from_value_buffer(stored_type(&bytes), &bytes)?,
                data_type,
            )?
        }
        _ => return Err(damage("a constant page has stray buffers")),
    };
    let levels = match spec.buffers.len() {
        0 | 1 => None,
        count => Some(buffer(count - 1)?).filter(|levels| !levels.is_empty()),
    };
    if value.len() != 1
        || levels
            .as_ref()
            .is_some_and(|levels| levels.len() != spec.rows.len() * 2)
    {
        return Err(damage("a constant page has the wrong size"));
    }
    let valid = levels.map(|levels| levels.chunks(2).map(|level| level == [0, 0]).collect());
    Ok(Content::Constant { value, valid })
}

impl Chunks {
    /// The buffers are a word for each chunk, the chunks, and the dictionary if any.
    fn new(
        spec: &PageSpec,
        layout: &MiniBlockLayout,
        buffer: impl Fn(usize) -> Result<Buffer, Damage>,
        data_type: &DataType,
    ) -> Result<Self, Damage> {
        let values = spec
            .buffers
            .get(1)
            .ok_or_else(|| damage("a page lacks its values"))?;
        let page_rows = spec.rows.len() as u32;
        let words = buffer(0)?;
        let words = words.chunks_exact(if layout.has_large_chunk { 4 } else { 2 });
        let (mut row, mut byte) = (0_u32, values.start);
        let (mut rows, mut bytes) = (vec![row], vec![byte]);
        let count = words.len();
        for (chunk, word) in words.enumerate() {
            // The low four bits are log2 of the number of values, and the rest is the size.
            let word = integer::<4>(word, 0);
            let is_last = chunk + 1 == count;
            let chunk_rows = if is_last {
                page_rows - row
            } else {
                1 << (word & 0xF)
            };
            row = row.saturating_add(chunk_rows);
            byte = byte.saturating_add(((word >> 4) + 1) * CHUNK_ALIGNMENT);
            if row > page_rows || byte > values.end || chunk_rows > MAX_CHUNK_VALUES {
                return Err(damage("a page's chunks do not fit in it"));
            }
            rows.push(row);
            bytes.push(byte);
        }
        if row != page_rows {
            return Err(damage("a page has no chunks"));
        }
        let dictionary = layout.dictionary.as_ref().map(|encoding| {
            let items = u32::try_from(layout.num_dictionary_items)?;
            if items > page_rows {
                return Err(damage("a dictionary is larger than its page"));
            }
            let mut sink = ValueSink::new(data_type, items as usize)?;
            sink.append(
                &decode_block(encoding, buffer(2)?, items)?,
                &Picks::Run(0..items as usize),
            )?;
            sink.finish(data_type, None)
        });
        Ok(Self {
            rows,
            bytes,
            decoder: ChunkDecoder::new(layout)?,
            dictionary: dictionary.transpose()?,
        })
    }

    fn byte_range(&self, chunk: usize) -> Range<u64> {
        self.bytes[chunk]..self.bytes[chunk + 1]
    }

    /// The chunks that `picks` touch, each with the picks that fall in it.
    fn touched<'a>(&'a self, mut picks: Picks<'a>) -> impl Iterator<Item = (usize, Picks<'a>)> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let first = picks.first()?;
            let ends = self.rows.get(next + 1..)?;
            let chunk = match *ends.first()? as usize > first {
                true => next,
                false => next + ends.partition_point(|end| *end as usize <= first),
            };
            next = chunk + 1;
            Some((
                chunk,
                picks.take_front(self.rows[chunk]..*self.rows.get(next)?),
            ))
        })
    }

    fn decode(
        &self,
        picks: Picks<'_>,
        fetched: &Fetched,
        data_type: &DataType,
    ) -> Result<Decoded, Damage> {
        let stored_type = if self.dictionary.is_some() {
            &DataType::UInt32
        } else {
            data_type
        };
        let mut sink = ValueSink::new(stored_type, picks.len())?;
        let mut valid = self
            .decoder
            .has_nulls()
            .then(|| BooleanBufferBuilder::new(picks.len()));
        for (chunk, picks) in self.touched(picks) {
            let rows = self.rows[chunk + 1] - self.rows[chunk];
            let chunk = self
                .decoder
                .open(&fetched.get(&self.byte_range(chunk))?, rows)?;
            if let Some(valid) = &mut valid {
                chunk.append_validity(&picks, valid)?;
            }
            let values = chunk.values()?;
            let values = if self.dictionary.is_some() {
                values.into_codes()?
            } else {
                values
            };
            sink.append(&values, &picks)?;
        }
        let nulls = valid.map(|mut valid| NullBuffer::new(valid.finish()));
        let array = sink.finish(stored_type, nulls.filter(|nulls| nulls.null_count() > 0))?;
        let Some(dictionary) = &self.dictionary else {
            return Ok(Decoded::Plain(array));
        };
        let codes = array.as_primitive::<UInt32Type>().clone();
        if max(&codes).is_some_and(|code| code as usize >= dictionary.len()) {
            return Err(damage("a code is outside its dictionary"));
        }
        Ok(Decoded::Coded {
            codes,
            dictionary: Arc::clone(dictionary),
        })
    }
}
