//! A page in the mini-block layout: chunks of values that are compressed one by one.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanBufferBuilder};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::compute::max;
use arrow::datatypes::{DataType, UInt32Type};
use lance_encoding::format::pb21::MiniBlockLayout;

use super::chunk::{Chunk, ChunkDecoder, decode_block};
use super::file::{Damage, Fetched, damage};
use super::layout::{PageSpec, integer};
use super::page::Decoded;
use super::rows::Picks;
use super::values::ValueSink;

/// Chunk sizes are stored in units of this many bytes.
const CHUNK_ALIGNMENT: u64 = 8;
/// Lance's chunks hold 2^15 values at most. Any more, and a damaged count could exhaust memory.
const MAX_CHUNK_VALUES: u32 = 1 << 16;

#[derive(Debug)]
pub(super) struct MiniBlocks {
    /// Where each chunk starts in the page's values and in the file, and where the last one ends.
    values: Vec<u32>,
    bytes: Vec<u64>,
    decoder: ChunkDecoder,
    dictionary: Option<ArrayRef>,
    data_type: DataType,
}

impl MiniBlocks {
    /// The buffers are a word for each chunk, the chunks, and the dictionary if any.
    pub(super) fn new(
        spec: &PageSpec,
        layout: &MiniBlockLayout,
        buffer: impl Fn(usize) -> Result<Buffer, Damage>,
        data_type: &DataType,
    ) -> Result<Self, Damage> {
        let stored = spec
            .buffers
            .get(1)
            .ok_or_else(|| damage("a page lacks its values"))?;
        let page_values = u32::try_from(layout.num_items)?;
        let words = buffer(0)?;
        let words = words.chunks_exact(if layout.has_large_chunk { 4 } else { 2 });
        let (mut value, mut byte) = (0_u32, stored.start);
        let (mut values, mut bytes) = (vec![value], vec![byte]);
        let count = words.len();
        for (chunk, word) in words.enumerate() {
            // The low four bits are log2 of the number of values, and the rest is the size.
            let word = integer::<4>(word, 0);
            let is_last = chunk + 1 == count;
            let chunk_values = if is_last {
                page_values - value
            } else {
                1 << (word & 0xF)
            };
            value = value.saturating_add(chunk_values);
            byte = byte.saturating_add(((word >> 4) + 1) * CHUNK_ALIGNMENT);
            if value > page_values || byte > stored.end || chunk_values > MAX_CHUNK_VALUES {
                return Err(damage("a page's chunks do not fit in it"));
            }
            values.push(value);
            bytes.push(byte);
        }
        if value != page_values {
            return Err(damage("a page has no chunks"));
        }
        let dictionary = layout.dictionary.as_ref().map(|encoding| {
            let items = u32::try_from(layout.num_dictionary_items)?;
            if items > page_values {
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
            values,
            bytes,
            decoder: ChunkDecoder::new(layout)?,
            dictionary: dictionary.transpose()?,
            data_type: data_type.clone(),
        })
    }

    pub(super) fn memory_size(&self) -> usize {
        let dictionary = self.dictionary.as_ref();
        dictionary.map_or(0, Array::get_array_memory_size)
            + self.values.len() * 12
            + self.decoder.memory_size()
    }

    pub(super) fn chunk_count(&self) -> usize {
        self.values.len() - 1
    }

    pub(super) fn byte_range(&self, chunk: usize) -> Range<u64> {
        self.bytes[chunk]..self.bytes[chunk + 1]
    }

    pub(super) fn value_count(&self, chunk: usize) -> u32 {
        self.values[chunk + 1] - self.values[chunk]
    }

    pub(super) fn open(&self, chunk: usize, fetched: &Fetched) -> Result<Chunk<'_>, Damage> {
        let bytes = fetched.get(&self.byte_range(chunk))?;
        self.decoder.open(&bytes, self.value_count(chunk))
    }

    /// The chunks that `picks` touch, each with the picks that fall in it.
    pub(super) fn touched<'a>(
        &'a self,
        mut picks: Picks<'a>,
    ) -> impl Iterator<Item = (usize, Picks<'a>)> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let first = picks.first()?;
            let ends = self.values.get(next + 1..)?;
            let chunk = match *ends.first()? as usize > first {
                true => next,
                false => next + ends.partition_point(|end| *end as usize <= first),
            };
            next = chunk + 1;
            Some((
                chunk,
                picks.take_front(self.values[chunk]..*self.values.get(next)?),
            ))
        })
    }

    /// For a page that has one value for each row.
    pub(super) fn decode(&self, picks: Picks<'_>, fetched: &Fetched) -> Result<Decoded, Damage> {
        let mut sink = self.sink(picks.len())?;
        let mut valid = self
            .decoder
            .has_nulls()
            .then(|| BooleanBufferBuilder::new(picks.len()));
        for (chunk, picks) in self.touched(picks) {
            let chunk = self.open(chunk, fetched)?;
            if let Some(valid) = &mut valid
                && let Some(levels) = chunk.definition_levels()?
            {
                picks.append_validity(levels.as_slice(), valid);
            }
            self.append(chunk, &picks, &mut sink)?;
        }
        self.finish(sink, valid)
    }

    fn stored_type(&self) -> &DataType {
        match self.dictionary {
            Some(_) => &DataType::UInt32,
            None => &self.data_type,
        }
    }

    /// Takes about `count` values through [`Self::append`], and then goes to [`Self::finish`].
    pub(super) fn sink(&self, count: usize) -> Result<ValueSink, Damage> {
        ValueSink::new(self.stored_type(), count)
    }

    pub(super) fn append(
        &self,
        chunk: Chunk<'_>,
        picks: &Picks<'_>,
        sink: &mut ValueSink,
    ) -> Result<(), Damage> {
        let values = chunk.values()?;
        match self.dictionary {
            Some(_) => sink.append(&values.into_codes()?, picks),
            None => sink.append(&values, picks),
        }
    }

    pub(super) fn finish(
        &self,
        sink: ValueSink,
        valid: Option<BooleanBufferBuilder>,
    ) -> Result<Decoded, Damage> {
        let nulls = valid.map(|mut valid| NullBuffer::new(valid.finish()));
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        let array = sink.finish(self.stored_type(), nulls)?;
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
