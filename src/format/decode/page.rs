//! One page of a column: which bytes hold a row, and how they become an array.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt32Array, new_null_array};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::compute::{cast, take};
use arrow::datatypes::DataType;
use lance_encoding::format::pb21::ConstantLayout;
use lance_encoding::format::pb21::page_layout::Layout;

use super::file::{Damage, Fetched, damage};
use super::layout::{PageSpec, integer};
use super::lists::Lists;
use super::long_values::LongValues;
use super::mini_blocks::MiniBlocks;
use super::rows::{Picks, Rows};
use super::values::ValueSink;
use super::vectors::Vectors;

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
    MiniBlocks(MiniBlocks),
    Lists(Lists),
    LongValues(LongValues),
    Vectors(Vectors),
}

impl Page {
    pub(super) fn supports(spec: &PageSpec, data_type: &DataType) -> bool {
        match &spec.layout {
            Layout::MiniBlockLayout(layout) if !spec.is_flat() => {
                Lists::supports(layout, data_type)
            }
            _ if !spec.is_flat() => false,
            Layout::FullZipLayout(layout) => {
                LongValues::supports(spec, layout, data_type)
                    || Vectors::new(spec, layout, data_type).is_some()
            }
            _ => ValueSink::supports(data_type),
        }
    }

    /// The parts of the file that [`Self::new`] needs: all but the values.
    pub(super) fn index_ranges(spec: &PageSpec) -> Vec<Range<u64>> {
        let values = match spec.layout {
            Layout::FullZipLayout(_) => Some(0),
            Layout::MiniBlockLayout(_) => Some(1),
            _ => None,
        };
        let others = (spec.buffers.iter().enumerate()).filter(|(at, _)| Some(*at) != values);
        others.map(|(_, range)| range.clone()).collect()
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
            Layout::MiniBlockLayout(layout) if spec.is_flat() => {
                Content::MiniBlocks(MiniBlocks::new(spec, layout, buffer, data_type)?)
            }
            Layout::MiniBlockLayout(layout) => {
                Content::Lists(Lists::new(spec, layout, buffer, data_type)?)
            }
            Layout::ConstantLayout(layout) => constant(spec, layout, buffer, data_type)?,
            Layout::FullZipLayout(layout)
                if let Some(vectors) = Vectors::new(spec, layout, data_type) =>
            {
                Content::Vectors(vectors)
            }
            Layout::FullZipLayout(layout) => {
                Content::LongValues(LongValues::new(spec, layout, &buffer(1)?)?)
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
            Content::MiniBlocks(blocks) => blocks.memory_size(),
            Content::Lists(lists) => lists.memory_size(),
            Content::LongValues(values) => values.memory_size(),
        }
    }

    /// Adds the parts of the file that hold `rows`, which are all in this page.
    pub(super) fn add_ranges(&self, rows: &Rows, ranges: &mut Vec<Range<u64>>) {
        let picks = Picks::of(rows, self.first_row);
        match &self.content {
            Content::MiniBlocks(blocks) => {
                let chunks = blocks.touched(picks);
                ranges.extend(chunks.map(|(chunk, _)| blocks.byte_range(chunk)));
            }
            Content::Lists(lists) => ranges.extend(lists.ranges(&picks)),
            Content::LongValues(values) => ranges.extend(values.ranges(&picks)),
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
            Content::MiniBlocks(blocks) => blocks.decode(picks, fetched),
            Content::Lists(lists) => lists.decode(&picks, fetched).map(Decoded::Plain),
            Content::LongValues(values) => {
                (values.decode(&picks, fetched, &self.data_type)).map(Decoded::Plain)
            }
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
