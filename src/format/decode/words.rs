//! Gathers 32-bit and 64-bit values, which Lance mostly stores bit-packed or as runs.
//!
//! Lance's own decompressors allocate for each chunk and cannot pick out single values.

use std::ops::{BitAnd, BitOr, Shl, Shr};

use arrow::datatypes::ArrowNativeType;

use super::file::{Damage, damage};
use super::rows::Picks;

/// A bit-packed chunk always has room for this many values.
pub(super) const PACKED_VALUES: usize = 1024;
/// Up to this many values are quicker to pick out one by one than by unpacking their chunk.
const FEW_PICKS: usize = 80;
/// Every run writes this many copies, so that short runs have no branch to mispredict.
const RUN_STRIDE: usize = 8;

/// An unsigned integer of `N` bytes.
pub(super) trait Word<const N: usize>:
    ArrowNativeType
    + Shl<usize, Output = Self>
    + Shr<usize, Output = Self>
    + BitOr<Output = Self>
    + BitAnd<Output = Self>
{
    const ONES: Self;
    fn read(bytes: [u8; N]) -> Self;
}

impl Word<4> for u32 {
    const ONES: Self = Self::MAX;
    fn read(bytes: [u8; 4]) -> Self {
        Self::from_le_bytes(bytes)
    }
}

impl Word<8> for u64 {
    const ONES: Self = Self::MAX;
    fn read(bytes: [u8; 8]) -> Self {
        Self::from_le_bytes(bytes)
    }
}

pub(super) struct WordSink<T, const N: usize> {
    pub(super) values: Vec<T>,
    /// The whole of the current chunk.
    expanded: Vec<T>,
}

impl<T: Word<N>, const N: usize> WordSink<T, N> {
    const BITS: usize = N * 8;
    const LANES: usize = PACKED_VALUES / Self::BITS;

    pub(super) fn new(rows: usize) -> Self {
        Self {
            values: Vec::with_capacity(rows),
            expanded: Vec::new(),
        }
    }

    /// `bytes` are a word that gives the width, then the values in the FastLanes layout: the chunk
    /// is cut into rows of `LANES` values, and each lane packs its values into its own words.
    pub(super) fn append_packed(&mut self, bytes: &[u8], picks: &Picks<'_>) -> Result<(), Damage> {
        let invalid = || damage("a bit-packed chunk has the wrong size");
        let (width, words) = bytes.as_chunks().0.split_first().ok_or_else(invalid)?;
        let width = T::read(*width).as_usize();
        if width > Self::BITS || words.len() != width * Self::LANES {
            return Err(invalid());
        }
        if width == 0 {
            self.values
                .resize(self.values.len() + picks.len(), T::default());
            return Ok(());
        }
        let mask = T::ONES >> (Self::BITS - width);
        // Two shifts, since one by `BITS` would overflow.
        let join = |low, high, shift: usize| {
            (T::read(low) >> shift | T::read(high) << 1 << (Self::BITS - 1 - shift)) & mask
        };
        // For the row that starts at value `first`: its words, those after them, and its shift.
        let locate = |first: usize| {
            let row = usize::from((first as u8 >> 4 & 7).reverse_bits() >> 5) * 8 + first / 128;
            let (word, shift) = (row * width / Self::BITS, row * width % Self::BITS);
            let next = (word + 1).min(width - 1);
            (word * Self::LANES, next * Self::LANES, shift)
        };
        if picks.len() <= FEW_PICKS {
            self.values.extend(picks.iter().map(|at| {
                let lane = at % Self::LANES;
                let (low, high, shift) = locate(at - lane);
                join(words[low + lane], words[high + lane], shift)
            }));
            return Ok(());
        }
        self.expanded.resize(PACKED_VALUES, T::default());
        for (row, out) in self.expanded.chunks_exact_mut(Self::LANES).enumerate() {
            let (low, high, shift) = locate(row * Self::LANES);
            let pairs = words[low..][..Self::LANES]
                .iter()
                .zip(&words[high..][..Self::LANES]);
            for (out, (low, high)) in out.iter_mut().zip(pairs) {
                *out = join(*low, *high, shift);
            }
        }
        picks.gather(&self.expanded, &mut self.values, |value| value);
        Ok(())
    }

    pub(super) fn append_runs(
        &mut self,
        values: &[u8],
        lengths: &[u8],
        rows: usize,
        picks: &Picks<'_>,
    ) -> Result<(), Damage> {
        // The last run may reach past the chunk.
        let room = rows + usize::from(u8::MAX) + RUN_STRIDE;
        if self.expanded.len() < room {
            self.expanded.resize(room, T::default());
        }
        let (out, mut written) = (&mut self.expanded[..], 0);
        for (value, length) in values.as_chunks().0.iter().zip(lengths) {
            if written >= rows {
                break;
            }
            let (value, length) = (T::read(*value), usize::from(*length));
            out[written..written + RUN_STRIDE].fill(value);
            if length > RUN_STRIDE {
                out[written..written + length].fill(value);
            }
            written += length;
        }
        if written < rows {
            return Err(damage("a chunk's runs are too short"));
        }
        picks.gather(out, &mut self.values, |value| value);
        Ok(())
    }
}
