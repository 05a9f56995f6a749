//! Encodes one page of a flat column in Lance's mini-block layout, with Lance's compressors.
//!
//! The page's buffers are a word for each chunk, the chunks, and the dictionary if there is one.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt16Array};
use lance::{Error, Result};
use lance_core::datatypes::Field;
use lance_encoding::buffer::LanceBuffer;
use lance_encoding::compression::{
    BlockCompressor, try_bitpacking_block, try_bitpacking_miniblock, try_fixed_u8_rle_block,
    try_fixed_u8_rle_miniblock, try_general_block, try_raw_block, try_raw_fixed_width_miniblock,
    try_variable_width_miniblock,
};
use lance_encoding::compression_config::CompressionFieldParams;
use lance_encoding::data::DataBlock;
use lance_encoding::decoder::PageEncoding;
use lance_encoding::encodings::logical::primitive::miniblock::{
    MiniBlockCompressed, MiniBlockCompressionContext,
};
use lance_encoding::format::EncodingUtils;
use lance_encoding::format::metadata::CompressiveEncoding;
use lance_encoding::repdef::DefinitionInterpretation::{AllValidItem, NullableItem};

use super::compressed::{decimal_chunks, text_chunks};
use super::dictionary::Dictionary;
use super::text::RecentSymbols;

const ALIGNMENT: usize = 8;

/// `arrays` hold at least one value that is not NULL.
pub(super) fn encode(
    field: &Field,
    arrays: &[ArrayRef],
    symbols: &RecentSymbols,
) -> Result<(Vec<LanceBuffer>, PageEncoding)> {
    let rows: usize = arrays.iter().map(|array| array.len()).sum();
    let (dictionary, mut levels) = (Dictionary::of(arrays, rows), Levels::of(arrays, rows)?);
    let context = MiniBlockCompressionContext::new(levels.is_some().into(), true, true);
    let (values, value_encoding) = if let Some(dictionary) = &dictionary {
        compress(field, Arc::clone(&dictionary.codes).into(), context)?
    } else if let Some(fsst) = symbols.compress(arrays, context)? {
        text_chunks(arrays, rows, &fsst.0, context)?.unwrap_or(fsst)
    } else if let Some(decimals) = decimal_chunks(arrays, rows)? {
        decimals
    } else {
        let values = DataBlock::from_arrays(arrays, rows as u64).remove_outer_validity();
        compress(field, values, context)?
    };
    let mut buffers = chunks(&values, rows, levels.as_mut())?;

    let mut dictionary_encoding = None;
    if let Some(Dictionary { values, .. }) = dictionary {
        let (count, values) = (values.len() as u64, DataBlock::from(values));
        let params = CompressionFieldParams {
            compression: Some("lz4".to_owned()),
            ..CompressionFieldParams::default()
        };
        let compressor = try_general_block(&values, &params)?.ok_or_else(no_compressor)?;
        let (buffer, encoding) = compressor.compress(values)?;
        buffers.push(buffer.ok_or_else(no_compressor)?);
        dictionary_encoding = Some((encoding, count));
    }
    let layer = match levels {
        Some(_) => NullableItem,
        None => AllValidItem,
    };
    let layout = EncodingUtils::miniblock_layout(
        None,
        levels.and_then(|levels| levels.encoding),
        value_encoding,
        0,
        values.data.len() as u64,
        dictionary_encoding,
        &[layer],
        rows as u64,
        true,
    );
    Ok((buffers, PageEncoding::Structural(layout)))
}

fn compress(
    field: &Field,
    values: DataBlock,
    context: MiniBlockCompressionContext,
) -> Result<(MiniBlockCompressed, CompressiveEncoding)> {
    let params = CompressionFieldParams::default();
    let compressor = try_variable_width_miniblock(field, &values, &params)?
        .or_else(|| try_fixed_u8_rle_miniblock(&values, &params))
        .or_else(|| try_bitpacking_miniblock(&values))
        .or_else(|| try_raw_fixed_width_miniblock(&values))
        .ok_or_else(no_compressor)?;
    compressor.compress(context, values)
}

/// A chunk is the number of levels, the size of each buffer, and then the buffers, each padded. Its
/// word holds its size in units of the alignment, less one, and the logarithm of its row count.
fn chunks(
    values: &MiniBlockCompressed,
    rows: usize,
    mut levels: Option<&mut Levels>,
) -> Result<Vec<LanceBuffer>> {
    let mut unread = Vec::from_iter(values.data.iter().map(|buffer| &buffer[..]));
    let size: usize = unread.iter().map(|buffer| buffer.len()).sum();
    let mut bytes = Vec::<u8>::with_capacity(size + values.chunks.len() * 4 * ALIGNMENT);
    let (mut words, mut first_row) = (Vec::<u8>::new(), 0);
    let pad = |bytes: &mut Vec<u8>| bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    let overflow = || Error::internal("a chunk does not fit in its page");
    for chunk in &values.chunks {
        let start = bytes.len();
        let count = chunk.num_values(first_row as u64, rows as u64) as usize;
        let count = count.min(rows - first_row);
        let nulls = match &mut levels {
            Some(levels) => Some(levels.compress(first_row, count)?),
            None => None,
        };
        first_row += count;
        match &nulls {
            Some(nulls) => {
                for size in [count, nulls.len()] {
                    bytes.extend(u16::try_from(size).map_err(|_| overflow())?.to_le_bytes());
                }
            }
            None => bytes.extend([0_u8; 2]),
        }
        bytes.extend(chunk.buffer_sizes.iter().flat_map(|s| s.to_le_bytes()));
        pad(&mut bytes);
        if let Some(nulls) = &nulls {
            bytes.extend_from_slice(nulls);
            pad(&mut bytes);
        }
        for (size, unread) in chunk.buffer_sizes.iter().zip(&mut unread) {
            let (buffer, rest) = (*unread)
                .split_at_checked(*size as usize)
                .ok_or_else(overflow)?;
            *unread = rest;
            bytes.extend_from_slice(buffer);
            pad(&mut bytes);
        }
        let word = ((bytes.len() - start) / ALIGNMENT - 1) << 4 | usize::from(chunk.log_num_values);
        words.extend(u32::try_from(word).map_err(|_| overflow())?.to_le_bytes());
    }
    if first_row != rows {
        return Err(overflow());
    }
    Ok(vec![words.into(), bytes.into()])
}

/// Lance's definition levels: 1 for each NULL and 0 for each value.
struct Levels {
    all: UInt16Array,
    compressor: Box<dyn BlockCompressor>,
    /// Known once a chunk has been compressed.
    encoding: Option<CompressiveEncoding>,
}

impl Levels {
    /// `None` if there are no NULLs.
    fn of(arrays: &[ArrayRef], rows: usize) -> Result<Option<Self>> {
        if arrays.iter().all(|array| array.null_count() == 0) {
            return Ok(None);
        }
        let mut all = Vec::<u16>::with_capacity(rows);
        for array in arrays {
            match array.nulls() {
                Some(nulls) => all.extend(nulls.iter().map(|is_valid| u16::from(!is_valid))),
                None => all.resize(all.len() + array.len(), 0),
            }
        }
        let all = UInt16Array::from(all);
        let block = DataBlock::from_array(all.clone());
        let compressor = try_fixed_u8_rle_block(&block, &CompressionFieldParams::default())?
            .or_else(|| try_bitpacking_block(&block))
            .or_else(|| try_raw_block(&block))
            .ok_or_else(no_compressor)?;
        Ok(Some(Self {
            all,
            compressor,
            encoding: None,
        }))
    }

    fn compress(&mut self, first_row: usize, rows: usize) -> Result<LanceBuffer> {
        let block = DataBlock::from_array(self.all.slice(first_row, rows));
        let (buffer, encoding) = self.compressor.compress(block)?;
        self.encoding = Some(encoding);
        buffer.ok_or_else(no_compressor)
    }
}

fn no_compressor() -> Error {
    Error::internal("Lance has no compressor for a page")
}
