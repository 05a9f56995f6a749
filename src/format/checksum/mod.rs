//! Checksums of files, which the Lance format lacks.
//!
//! A file has a CRC-32 for each block, so a reader verifies only the blocks that it reads. This
//! module computes and verifies them; `stats` stores them.

mod store;
mod verifier;
mod written;

use std::ops::Range;

use futures::{StreamExt, TryStreamExt, stream};
use lance_io::object_store::ObjectStore;
use lance_object_store::path::Path;
use prost::Message;

pub(crate) use verifier::Verifier;
pub(crate) use written::WrittenChecksums;

/// A verified read is widened to whole blocks. At this size, checksums take 1/4096 of the data.
const BLOCK_BYTES: u32 = 16 << 10;
/// The size of the requests that read a whole file.
const READ_BYTES: usize = 4 << 20;

/// The checksums of one file. Its last block may be shorter than the others.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct BlockChecksums {
    #[prost(uint64, tag = "1")]
    pub(crate) size: u64,
    #[prost(uint32, tag = "2")]
    block_bytes: u32,
    #[prost(fixed32, repeated, tag = "3")]
    crc32: Vec<u32>,
}

impl BlockChecksums {
    /// Reads the whole file. The blocks are those of `like`, so that the two can be compared.
    pub(crate) async fn compute(
        store: &ObjectStore,
        path: &Path,
        like: Option<&Self>,
    ) -> lance::Result<Self> {
        let reader = store.open(path).await?;
        let size = reader.size().await?;
        let mut parts = stream::iter((0..size).step_by(READ_BYTES))
            .map(move |start| reader.get_range(start..size.min(start + READ_BYTES)))
            .buffered(2)
            .boxed();
        let mut hasher = BlockHasher::new(like.map_or(BLOCK_BYTES, |like| like.block_bytes));
        while let Some(bytes) = parts.try_next().await? {
            hasher.update(&bytes);
        }
        Ok(hasher.finish())
    }

    /// Whether a decoded message has one checksum for each block. The other methods rely on it.
    pub(crate) fn is_valid(&self) -> bool {
        self.block_bytes > 0 && self.crc32.len() as u64 == self.size.div_ceil(self.block())
    }

    /// Says how the file, whose checksums are now `found`, differs from what was recorded.
    pub(crate) fn compare(&self, found: &Self) -> Result<(), String> {
        self.check_size(found.size)?;
        let mut pairs = self.crc32.iter().zip(&found.crc32);
        match pairs.position(|(recorded, found)| recorded != found) {
            Some(block) => Err(self.mismatch(block as u64)),
            None => Ok(()),
        }
    }

    pub(super) fn check_size(&self, size: u64) -> Result<(), String> {
        match size == self.size {
            true => Ok(()),
            false => Err(format!("it has {size} bytes instead of {}", self.size)),
        }
    }

    /// `range`, which lies in the file, widened to whole blocks.
    pub(super) fn covering(&self, range: &Range<u64>) -> Range<u64> {
        let end = range
            .end
            .div_ceil(self.block())
            .saturating_mul(self.block());
        range.start - range.start % self.block()..end.min(self.size)
    }

    /// Verifies the `bytes` that were read for a range from [`Self::covering`].
    pub(super) fn verify(&self, blocks: &Range<u64>, bytes: &[u8]) -> Result<(), String> {
        if bytes.len() as u64 != blocks.end - blocks.start {
            return Err("it is truncated".to_owned());
        }
        let first = blocks.start / self.block();
        for (block, bytes) in (first..).zip(bytes.chunks(self.block_bytes as usize)) {
            if self.crc32.get(block as usize) != Some(&crc32fast::hash(bytes)) {
                return Err(self.mismatch(block));
            }
        }
        Ok(())
    }

    pub(super) fn block(&self) -> u64 {
        self.block_bytes.into()
    }

    fn mismatch(&self, block: u64) -> String {
        let start = block * self.block();
        let last = (start + self.block()).min(self.size).saturating_sub(1);
        format!("bytes {start} to {last} do not match their checksum")
    }
}

/// Computes the checksums of bytes that arrive in order, in pieces of any size.
#[derive(Debug)]
struct BlockHasher {
    sums: BlockChecksums,
    open_block: crc32fast::Hasher,
}

impl BlockHasher {
    fn new(block_bytes: u32) -> Self {
        Self {
            sums: BlockChecksums {
                size: 0,
                block_bytes,
                crc32: Vec::new(),
            },
            open_block: crc32fast::Hasher::new(),
        }
    }

    fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let room = (self.sums.block() - self.sums.size % self.sums.block()) as usize;
            let (part, rest) = bytes.split_at(room.min(bytes.len()));
            self.open_block.update(part);
            self.sums.size += part.len() as u64;
            if part.len() == room {
                let block = std::mem::take(&mut self.open_block);
                self.sums.crc32.push(block.finalize());
            }
            bytes = rest;
        }
    }

    fn finish(mut self) -> BlockChecksums {
        if !self.sums.size.is_multiple_of(self.sums.block()) {
            self.sums.crc32.push(self.open_block.finalize());
        }
        self.sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checksums(bytes: &[u8], piece: usize) -> BlockChecksums {
        let mut hasher = BlockHasher::new(4);
        bytes.chunks(piece).for_each(|piece| hasher.update(piece));
        hasher.finish()
    }

    #[test]
    fn the_size_of_the_pieces_does_not_matter() {
        for len in 0..14 {
            let bytes: Vec<u8> = (0..len).collect();
            let expected: Vec<_> = bytes.chunks(4).map(crc32fast::hash).collect();
            for piece in 1..10 {
                let sums = checksums(&bytes, piece);
                assert!(sums.is_valid());
                assert_eq!(sums.crc32, expected);
            }
        }
    }

    #[test]
    fn a_read_fails_if_and_only_if_its_blocks_are_damaged() {
        let mut bytes: Vec<u8> = (0..10).collect();
        let sums = checksums(&bytes, 3);
        bytes[5] ^= 1;
        for start in 0..10 {
            for end in start + 1..=10 {
                let blocks = sums.covering(&(start..end));
                let read = &bytes[blocks.start as usize..blocks.end as usize];
                assert_eq!(sums.verify(&blocks, read).is_err(), start < 8 && end > 4);
            }
        }
    }
}
