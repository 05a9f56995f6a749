//! LZ4 as Lance stores it: the expanded size, then one block.

use lance::{Error, Result};
use lance_encoding::encodings::physical::block::{
    CompressionConfig, CompressionScheme, GeneralBufferCompressor,
};

use super::decode::integer;

/// One byte of a block stands for this many at most.
const MAX_RATIO: u64 = 255;

pub(super) fn config() -> CompressionConfig {
    CompressionConfig::new(CompressionScheme::Lz4, None)
}

pub(super) fn compress(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut block = Vec::new();
    GeneralBufferCompressor::get_compressor(config())?.compress(bytes, &mut block)?;
    Ok(block)
}

pub(super) fn decompress(block: &[u8]) -> Result<Vec<u8>> {
    // The stated size is allocated before the block is read.
    if integer::<4>(block, 0) > block.len() as u64 * MAX_RATIO {
        return Err(Error::invalid_input("an LZ4 block has the wrong size"));
    }
    let mut bytes = Vec::new();
    GeneralBufferCompressor::get_compressor(config())?.decompress(block, &mut bytes)?;
    Ok(bytes)
}
