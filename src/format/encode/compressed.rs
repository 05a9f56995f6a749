//! The two uses of LZ4 in a page: 128-bit decimals, and long text that repeats itself.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType;
use lance::Result;
use lance_encoding::data::DataBlock;
use lance_encoding::encodings::logical::primitive::miniblock::{
    MiniBlockChunk, MiniBlockCompressed, MiniBlockCompressionContext, MiniBlockCompressor,
};
use lance_encoding::encodings::physical::binary::BinaryMiniBlockEncoder;
use lance_encoding::encodings::physical::general::GeneralMiniBlockCompressor;
use lance_encoding::format::EncodingUtils;
use lance_encoding::format::metadata::CompressiveEncoding;

use crate::format::{decimals, lz4, words};

/// Lance bit-packs the NULLs of a chunk in blocks of this many.
const DECIMAL_CHUNK_ROWS: usize = 1024;
/// Larger chunks compress better, but reading one row expands its whole chunk.
const TEXT_CHUNK_BYTES: usize = 32 << 10;
const SAMPLE_CHUNKS: usize = 4;
/// Shorter values, on average, are too many to expand for the sake of one.
const LONG_TEXT_BYTES: usize = 256;
/// FSST expands single rows, so LZ4 has to come out this much smaller.
const MAX_SHARE_OF_FSST: f64 = 0.85;

/// `None` unless `arrays` are `Decimal128` values that differ only in their low bytes.
pub(super) fn decimal_chunks(
    arrays: &[ArrayRef],
    rows: usize,
) -> Result<Option<(MiniBlockCompressed, CompressiveEncoding)>> {
    if !matches!(
        arrays.first().map(Array::data_type),
        Some(DataType::Decimal128(..))
    ) {
        return Ok(None);
    }
    let mut values = Vec::with_capacity(rows);
    for array in arrays {
        values.extend_from_slice(&words::<i128>(array));
    }
    let (mut bytes, mut chunks) = (Vec::<u8>::new(), Vec::new());
    for values in values.chunks(DECIMAL_CHUNK_ROWS) {
        let start = bytes.len();
        if decimals::compress(values, &mut bytes).is_none() {
            return Ok(None);
        }
        chunks.push(MiniBlockChunk {
            buffer_sizes: vec![(bytes.len() - start) as u32],
            log_num_values: DECIMAL_CHUNK_ROWS.ilog2() as u8,
        });
    }
    if let Some(last) = chunks.last_mut() {
        last.log_num_values = 0;
    }
    let compressed = MiniBlockCompressed {
        data: vec![bytes.into()],
        chunks,
        num_values: rows as u64,
    };
    let encoding = EncodingUtils::wrapped(lz4::config(), EncodingUtils::flat(128, None))?;
    Ok(Some((compressed, encoding)))
}

/// `None` unless `arrays` are long text, of which a sample compresses better than it did in `fsst`.
pub(super) fn text_chunks(
    arrays: &[ArrayRef],
    rows: usize,
    fsst: &MiniBlockCompressed,
    context: MiniBlockCompressionContext,
) -> Result<Option<(MiniBlockCompressed, CompressiveEncoding)>> {
    let texts = Vec::from_iter(arrays.iter().filter_map(text_of));
    let bytes: usize = texts.iter().map(|text| text.len()).sum();
    if bytes < rows * LONG_TEXT_BYTES {
        return Ok(None);
    }
    let pieces = Vec::from_iter(texts.iter().flat_map(|text| text.chunks(TEXT_CHUNK_BYTES)));
    let (mut sampled, mut compressed) = (0, 0);
    for piece in pieces.iter().step_by(pieces.len().div_ceil(SAMPLE_CHUNKS)) {
        sampled += piece.len();
        compressed += lz4::compress(piece)?.len();
    }
    let fsst_bytes: usize = fsst.data.iter().map(|buffer| buffer.len()).sum();
    if compressed as f64 / sampled as f64 > MAX_SHARE_OF_FSST * fsst_bytes as f64 / bytes as f64 {
        return Ok(None);
    }
    let plain = BinaryMiniBlockEncoder::new(Some(TEXT_CHUNK_BYTES as i64));
    let values = DataBlock::from_arrays(arrays, rows as u64).remove_outer_validity();
    let compressor = GeneralMiniBlockCompressor::new(Box::new(plain), lz4::config());
    compressor.compress(context, values).map(Some)
}

fn text_of(array: &ArrayRef) -> Option<&[u8]> {
    if let Some(text) = array.as_string_opt::<i32>() {
        let offsets = text.value_offsets();
        return (text.value_data()).get(*offsets.first()? as usize..*offsets.last()? as usize);
    }
    let text = array.as_string_opt::<i64>()?;
    let offsets = text.value_offsets();
    (text.value_data()).get(*offsets.first()? as usize..*offsets.last()? as usize)
}
