//! Splits a mini-block chunk into its buffers and decompresses them.
//!
//! Values that are stored plainly, bit-packed, as runs, with FSST or as our decimals are left in place
//! so that single ones can be picked out. Lance decompresses everything else.

use arrow::buffer::{Buffer, ScalarBuffer};
use lance_encoding::buffer::LanceBuffer;
use lance_encoding::compression::{
    BlockDecompressor, DecompressionStrategy, DefaultDecompressionStrategy, MiniBlockDecompressor,
};
use lance_encoding::data::DataBlock;
use lance_encoding::format::metadata::compressive_encoding::Compression;
use lance_encoding::format::metadata::{CompressionScheme, CompressiveEncoding};
use lance_encoding::format::pb21::{self, MiniBlockLayout};
use prost::Message;

use super::file::{Damage, damage};
use super::fsst::SymbolTable;
use super::layout::integer;
use super::values::Values;
use super::words::PACKED_VALUES;
use crate::format::decimals::StridedBlock;
use crate::format::lz4;

const BUFFER_ALIGNMENT: usize = 8;
const MAX_BUFFERS: u64 = 16;
/// More than any chunk of lists has. A damaged count could exhaust memory.
const MAX_LEVELS: u64 = 1 << 24;
const STRATEGY: DefaultDecompressionStrategy = DefaultDecompressionStrategy {};

#[derive(Debug)]
pub(super) struct ChunkDecoder {
    /// For definition levels, where zero means that a value is there.
    levels: Option<Box<dyn BlockDecompressor>>,
    /// For repetition levels, which only lists have.
    repetitions: Option<Box<dyn BlockDecompressor>>,
    /// Whether LZ4 has to expand the first buffer before `codec` applies.
    is_lz4: bool,
    codec: Codec,
    buffers: usize,
    has_wide_sizes: bool,
}

#[derive(Debug)]
enum Codec {
    Flat {
        bits: u64,
    },
    Packed {
        bits: u64,
    },
    /// The values, then a byte for the length of each run.
    Runs {
        bits: u64,
    },
    /// 32-bit offsets from the start of the buffer, then the bytes.
    Variable(Option<Box<SymbolTable>>),
    Lance(Box<dyn MiniBlockDecompressor>),
}

pub(super) struct Chunk<'a> {
    decoder: &'a ChunkDecoder,
    rows: u32,
    stated_levels: u16,
    repetitions: Option<Buffer>,
    levels: Option<Buffer>,
    first_buffer: Buffer,
    more_buffers: Vec<Buffer>,
}

/// Decompressed levels of 16 bits each.
pub(super) struct Levels {
    bytes: Buffer,
    count: usize,
}

impl Levels {
    pub(super) fn as_slice(&self) -> &[[u8; 2]] {
        &self.bytes.as_chunks().0[..self.count]
    }
}

impl ChunkDecoder {
    pub(super) fn new(layout: &MiniBlockLayout) -> Result<Self, Damage> {
        let (Some(values), 1..=MAX_BUFFERS) = (&layout.value_compression, layout.num_buffers)
        else {
            return Err(damage("a page does not say how it is compressed"));
        };
        let values = current(values)?;
        let expanded = match &values.compression {
            Some(Compression::General(general))
                if general.compression.map(|it| it.scheme())
                    == Some(CompressionScheme::CompressionAlgorithmLz4) =>
            {
                general.values.as_deref()
            }
            _ => None,
        };
        let decompressor = |levels: &Option<_>| levels.as_ref().map(block_decompressor).transpose();
        Ok(Self {
            levels: decompressor(&layout.def_compression)?,
            repetitions: decompressor(&layout.rep_compression)?,
            is_lz4: expanded.is_some(),
            codec: Codec::new(expanded.unwrap_or(&values), layout.dictionary.is_some())?,
            buffers: layout.num_buffers as usize,
            has_wide_sizes: layout.has_large_chunk,
        })
    }

    pub(super) fn has_nulls(&self) -> bool {
        self.levels.is_some()
    }

    pub(super) fn memory_size(&self) -> usize {
        match self.codec {
            Codec::Variable(Some(_)) => size_of::<SymbolTable>(),
            _ => 0,
        }
    }

    /// A chunk is the number of levels, the size of each buffer, and then the buffers, padded.
    pub(super) fn open(&self, bytes: &Buffer, rows: u32) -> Result<Chunk<'_>, Damage> {
        let levels_at = if self.repetitions.is_some() { 4 } else { 2 };
        let sizes_at = levels_at + if self.has_nulls() { 2 } else { 0 };
        let size_width = if self.has_wide_sizes { 4 } else { 2 };
        let mut end = sizes_at + self.buffers * size_width;
        let mut next_buffer = |size: u64| {
            let start = end.next_multiple_of(BUFFER_ALIGNMENT);
            end = start + size as usize;
            match end <= bytes.len() {
                true => Ok(bytes.slice_with_length(start, size as usize)),
                false => Err(damage("a chunk's buffers do not fit in it")),
            }
        };
        let size = |buffer: usize| match self.has_wide_sizes {
            true => integer::<4>(bytes, sizes_at + buffer * size_width),
            false => integer::<2>(bytes, sizes_at + buffer * size_width),
        };
        Ok(Chunk {
            decoder: self,
            rows,
            stated_levels: integer::<2>(bytes, 0) as u16,
            repetitions: (self.repetitions.is_some())
                .then(|| next_buffer(integer::<2>(bytes, 2)))
                .transpose()?,
            levels: self
                .has_nulls()
                .then(|| next_buffer(integer::<2>(bytes, levels_at)))
                .transpose()?,
            first_buffer: next_buffer(size(0))?,
            more_buffers: (1..self.buffers)
                .map(|at| next_buffer(size(at)))
                .collect::<Result<_, _>>()?,
        })
    }
}

impl Codec {
    fn new(encoding: &CompressiveEncoding, are_codes: bool) -> Result<Self, Damage> {
        let is_word = |bits: &u64| *bits == 32 || (*bits == 64 && !are_codes);
        let is_variable = |encoding: &CompressiveEncoding| match &encoding.compression {
            Some(Compression::Variable(variable)) if variable.values.is_none() => {
                variable.offsets.as_deref().and_then(flat_bits) == Some(32)
            }
            _ => false,
        };
        if let Some(bits) = flat_bits(encoding) {
            return Ok(Self::Flat { bits });
        }
        Ok(match &encoding.compression {
            Some(Compression::InlineBitpacking(packed))
                if packed.values.is_none() && is_word(&packed.uncompressed_bits_per_value) =>
            {
                Self::Packed {
                    bits: packed.uncompressed_bits_per_value,
                }
            }
            Some(Compression::Rle(runs))
                if runs.run_lengths.as_deref().and_then(flat_bits) == Some(8)
                    && let Some(bits) =
                        runs.values.as_deref().and_then(flat_bits).filter(is_word) =>
            {
                Self::Runs { bits }
            }
            _ if is_variable(encoding) => Self::Variable(None),
            Some(Compression::Fsst(fsst)) if fsst.values.as_deref().is_some_and(is_variable) => {
                Self::Variable(SymbolTable::parse(&fsst.symbol_table)?)
            }
            _ => Self::Lance(STRATEGY.create_miniblock_decompressor(encoding, &STRATEGY)?),
        })
    }
}

fn flat_bits(encoding: &CompressiveEncoding) -> Option<u64> {
    match &encoding.compression {
        Some(Compression::Flat(flat)) if flat.data.is_none() => Some(flat.bits_per_value),
        _ => None,
    }
}

impl<'a> Chunk<'a> {
    pub(super) fn definition_levels(&self) -> Result<Option<Levels>, Damage> {
        let stored = self.decoder.levels.as_deref().zip(self.levels.as_ref());
        let levels = stored.map(|(decompressor, bytes)| self.expand_levels(decompressor, bytes));
        levels.transpose()
    }

    pub(super) fn repetition_levels(&self) -> Result<Levels, Damage> {
        match (&self.decoder.repetitions, &self.repetitions) {
            (Some(decompressor), Some(bytes)) => self.expand_levels(decompressor.as_ref(), bytes),
            _ => Err(damage("a chunk of lists has no repetition levels")),
        }
    }

    fn level_count(&self) -> Result<u32, Damage> {
        if self.repetitions.is_none() {
            return Ok(self.rows);
        }
        // Older writers let the stated count wrap at 16 bits. Levels that are runs show the true one.
        let streams = [
            (&self.decoder.repetitions, &self.repetitions),
            (&self.decoder.levels, &self.levels),
        ];
        for stream in streams {
            if let (Some(decompressor), Some(bytes)) = stream
                && let Some(count) = decompressor.infer_num_values(&bytes.clone().into())?
            {
                return match count <= MAX_LEVELS && count as u16 == self.stated_levels {
                    true => Ok(count as u32),
                    false => Err(damage("a chunk has the wrong number of levels")),
                };
            }
        }
        Ok(self.stated_levels.into())
    }

    fn expand_levels(
        &self,
        decompressor: &dyn BlockDecompressor,
        bytes: &Buffer,
    ) -> Result<Levels, Damage> {
        let (bytes, count) = (LanceBuffer::from(bytes.clone()), self.level_count()?);
        match Values::from_block(decompressor.decompress(Some(bytes), count.into())?, count)? {
            Values::Fixed { bits: 16, bytes } => Ok(Levels {
                bytes,
                count: count as usize,
            }),
            _ => Err(damage("levels have the wrong width")),
        }
    }

    pub(super) fn values(mut self) -> Result<Values<'a>, Damage> {
        if self.decoder.is_lz4 {
            if matches!(self.decoder.codec, Codec::Flat { bits: 128 })
                && let Some(block) = StridedBlock::parse(&self.first_buffer, self.rows as usize)
            {
                return Ok(Values::Strided(block));
            }
            self.first_buffer = lz4::decompress(&self.first_buffer)?.into();
        }
        match &self.decoder.codec {
            Codec::Flat { bits } => Values::fixed(*bits, self.first_buffer, self.rows),
            Codec::Packed { bits } if self.rows as usize <= PACKED_VALUES => Ok(Values::Packed {
                bits: *bits,
                bytes: self.first_buffer,
            }),
            Codec::Packed { .. } => Err(damage("a chunk has too few values")),
            Codec::Runs { bits } => Ok(Values::Runs {
                bits: *bits,
                values: self.first_buffer,
                lengths: self.more_buffers.pop().unwrap_or_default(),
                rows: self.rows as usize,
            }),
            Codec::Variable(symbols) => {
                let offsets = offsets_of(&self.first_buffer, self.rows)?;
                Ok(Values::Variable {
                    offsets,
                    bytes: self.first_buffer,
                    symbols: symbols.as_deref(),
                })
            }
            Codec::Lance(decompressor) => {
                let buffers = std::iter::once(self.first_buffer).chain(self.more_buffers);
                let block = decompressor
                    .decompress(buffers.map(LanceBuffer::from).collect(), self.rows.into())?;
                Values::from_block(block, self.rows)
            }
        }
    }
}

/// Decompresses a buffer that is one block of `items` values, as a dictionary is.
pub(super) fn decode_block(
    encoding: &pb21::CompressiveEncoding,
    bytes: Buffer,
    items: u32,
) -> Result<Values<'static>, Damage> {
    // A copy is aligned, and does not keep the rest of the request in memory.
    let bytes = Buffer::from_slice_ref(bytes.as_slice());
    Values::from_block(
        block_decompressor(encoding)?.decompress(Some(bytes.into()), items.into())?,
        items,
    )
}

fn block_decompressor(
    encoding: &pb21::CompressiveEncoding,
) -> Result<Box<dyn BlockDecompressor>, Damage> {
    Ok(STRATEGY.create_block_decompressor(&current(encoding)?)?)
}

/// Lance's decompressors take the newest description, whose wire format extends that of 2.1.
fn current(encoding: &pb21::CompressiveEncoding) -> Result<CompressiveEncoding, Damage> {
    Ok(CompressiveEncoding::decode(&encoding.encode_to_vec()[..])?)
}

/// The `rows + 1` offsets at the start of `bytes`.
fn offsets_of(bytes: &Buffer, rows: u32) -> Result<ScalarBuffer<u32>, Damage> {
    let count = rows as usize + 1;
    let (words, _) = bytes.as_chunks::<4>();
    let words = words
        .get(..count)
        .ok_or_else(|| damage("a chunk has too few offsets"))?;
    Ok(
        match bytes.as_ptr().cast::<u32>().is_aligned() && cfg!(target_endian = "little") {
            true => ScalarBuffer::new(bytes.clone(), 0, count),
            false => words.iter().map(|word| u32::from_le_bytes(*word)).collect(),
        },
    )
}

impl Values<'_> {
    fn fixed(bits: u64, bytes: Buffer, rows: u32) -> Result<Self, Damage> {
        match bits.saturating_mul(rows.into()).div_ceil(8) <= bytes.len() as u64 {
            true => Ok(Self::Fixed { bits, bytes }),
            false => Err(damage("a chunk has too few values")),
        }
    }

    fn from_block(block: DataBlock, rows: u32) -> Result<Self, Damage> {
        match block {
            DataBlock::FixedWidth(block) => {
                Self::fixed(block.bits_per_value, block.data.into_buffer(), rows)
            }
            DataBlock::VariableWidth(block) => {
                let offsets = match block.bits_per_offset {
                    32 => block.offsets.into_buffer(),
                    _ => {
                        let wide = block
                            .offsets
                            .chunks_exact(8)
                            .map(|word| u32::try_from(integer::<8>(word, 0)));
                        Buffer::from_vec(wide.collect::<Result<Vec<_>, _>>()?)
                    }
                };
                let offsets = offsets_of(&offsets, rows)?;
                Ok(Self::Variable {
                    offsets,
                    bytes: block.data.into_buffer(),
                    symbols: None,
                })
            }
            _ => Err(damage("a chunk does not hold flat values")),
        }
    }
}
