//! Stores 128-bit values as LZ4 blocks in which each value takes the same few bytes.
//!
//! Lance cannot bit-pack 128-bit values, but it does read LZ4. Here each value is one LZ4 sequence:
//! its low bytes as literals, and a match for the rest. Any LZ4 decoder expands such a block, and
//! our page reader picks values out of it in place.
//!
//! ```text
//! size, token, length, first value | low bytes, distance, next token | ... | length, last value
//! ```
//!
//! The match copies the high bytes of the value before, or repeats the last literal, a sign byte.

use arrow::buffer::Buffer;

const VALUE_BYTES: usize = 16;
const MAX_LOW_BYTES: usize = 8;
/// A token counts a match from this length.
const MIN_MATCH_BYTES: usize = 4;
/// The token of 15 literals or more. The byte after it has the excess.
const LONG_LITERALS: u8 = 0xF0;
/// The block's size, a token, a length and the first value.
const HEAD_BYTES: usize = 6 + VALUE_BYTES;
/// A length and the last value. LZ4 requires that a block ends in literals.
const TAIL_BYTES: usize = 1 + VALUE_BYTES;

/// How all values of a block but the first and the last are stored.
#[derive(Debug, Clone, Copy)]
struct Pattern {
    low_bytes: usize,
    /// How far back the match starts: one value, or one byte.
    distance: u8,
}

impl Pattern {
    fn of(values: &[i128]) -> Option<Self> {
        let first = *values.first()?;
        let (varying, magnitude) = values.iter().fold((0, 0), |(varying, magnitude), value| {
            (
                varying | (value ^ first),
                magnitude | (value ^ value >> 127),
            )
        });
        let bytes = |bits: i128| (i128::BITS - bits.leading_zeros()).div_ceil(8) as usize;
        let (low_bytes, distance) =
            (bytes(varying).max(1), VALUE_BYTES as u8).min((bytes(magnitude) + 1, 1));
        (low_bytes <= MAX_LOW_BYTES).then_some(Self {
            low_bytes,
            distance,
        })
    }

    fn match_length(self) -> u8 {
        (VALUE_BYTES - self.low_bytes - MIN_MATCH_BYTES) as u8
    }

    fn token(self) -> u8 {
        (self.low_bytes as u8) << 4 | self.match_length()
    }

    fn stride(self) -> usize {
        self.low_bytes + 3
    }
}

/// Appends the block of `values` to `out`. `None` if there are none, or they differ too widely.
pub(super) fn compress(values: &[i128], out: &mut Vec<u8>) -> Option<()> {
    let pattern = Pattern::of(values)?;
    out.extend(u32::try_from(size_of_val(values)).ok()?.to_le_bytes());
    let [first, inner @ .., last] = values else {
        out.extend([LONG_LITERALS, 1]);
        out.extend(values.first()?.to_le_bytes());
        return Some(());
    };
    if inner.is_empty() {
        out.extend([LONG_LITERALS, 1 + VALUE_BYTES as u8]);
        out.extend([first, last].iter().flat_map(|value| value.to_le_bytes()));
        return Some(());
    }
    let (low_bytes, token) = (pattern.low_bytes, pattern.token());
    out.extend([LONG_LITERALS | pattern.match_length(), 1 + low_bytes as u8]);
    out.extend(first.to_le_bytes());
    let mask = (1_i128 << (8 * low_bytes)) - 1;
    let after = (i128::from(pattern.distance) | i128::from(token) << 16) << (8 * low_bytes);
    for value in inner {
        // A copy of a fixed size needs no call to `memcpy`.
        let end = out.len() + pattern.stride();
        out.extend_from_slice(&(value & mask | after).to_le_bytes());
        out.truncate(end);
    }
    *out.last_mut()? = LONG_LITERALS;
    out.push(1);
    out.extend(last.to_le_bytes());
    Some(())
}

/// An LZ4 block that is known to be laid out as [`compress`] does it.
pub(super) struct StridedBlock {
    bytes: Buffer,
    pattern: Pattern,
    /// The number of values between the first and the last.
    inner: usize,
    first: i128,
    last: i128,
}

impl StridedBlock {
    /// `None` for any other block of `rows` values, which an LZ4 decoder has to expand.
    pub(super) fn parse(bytes: &Buffer, rows: usize) -> Option<Self> {
        let (head, rest) = bytes.split_first_chunk::<HEAD_BYTES>()?;
        let (body, [tail_length, last @ ..]) = rest.split_last_chunk::<TAIL_BYTES>()?;
        let (size, after_size) = head.split_first_chunk::<4>()?;
        let ([token, length], first) = after_size.split_first_chunk::<2>()?;
        let low_bytes = usize::from(length.checked_sub(1)?);
        let pattern = Pattern {
            low_bytes,
            distance: *body.get(low_bytes)?,
        };
        let inner = rows.checked_sub(2)?;
        let is_framed = (1..=MAX_LOW_BYTES).contains(&low_bytes)
            && matches!(usize::from(pattern.distance), 1 | VALUE_BYTES)
            && u32::from_le_bytes(*size) as usize == rows * VALUE_BYTES
            && *token == LONG_LITERALS | pattern.match_length()
            && body.len() == inner * pattern.stride()
            && body.ends_with(&[pattern.distance, 0, LONG_LITERALS])
            && *tail_length == 1;
        if !is_framed {
            return None;
        }
        let expected = [pattern.distance, 0, pattern.token()];
        let mut between = body[low_bytes..].chunks_exact(pattern.stride());
        between
            .all(|bytes| bytes.first_chunk() == Some(&expected))
            .then_some(())?;
        Some(Self {
            bytes: bytes.clone(),
            pattern,
            inner,
            first: i128::from_le_bytes(first.try_into().ok()?),
            last: i128::from_le_bytes(*last),
        })
    }

    /// Appends the values at `positions`, which are all in the block.
    pub(super) fn gather(&self, positions: impl Iterator<Item = usize>, out: &mut Vec<i128>) {
        if self.pattern.distance > 1 {
            return self.gather_with(positions, out, |_| self.first);
        }
        let shift = 8 * (self.pattern.low_bytes - 1);
        self.gather_with(positions, out, |low| {
            let repeated = u64::from((low >> shift) as u8) * (u64::MAX / 0xFF);
            i128::from(repeated) << 64 | i128::from(repeated)
        });
    }

    /// `high` makes a value with the right high bytes from a word that starts with the low ones.
    fn gather_with(
        &self,
        positions: impl Iterator<Item = usize>,
        out: &mut Vec<i128>,
        high: impl Fn(u64) -> i128,
    ) {
        let (body, stride) = (&self.bytes[HEAD_BYTES..], self.pattern.stride());
        let mask = u64::MAX >> (64 - 8 * self.pattern.low_bytes);
        out.extend(positions.map(|at| match at.wrapping_sub(1) {
            inner if inner < self.inner => {
                let mut word = [0; MAX_LOW_BYTES];
                word.copy_from_slice(&body[inner * stride..][..MAX_LOW_BYTES]);
                let low = u64::from_le_bytes(word);
                high(low) & !i128::from(mask) | i128::from(low & mask)
            }
            _ if at == 0 => self.first,
            _ => self.last,
        }));
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::format::lz4;

    fn expanded(block: &[u8]) -> Option<Vec<i128>> {
        let bytes = lz4::decompress(block).ok()?;
        let values = bytes.as_chunks().0.iter();
        Some(values.map(|value| i128::from_le_bytes(*value)).collect())
    }

    fn picked(block: &[u8], rows: usize) -> Option<Vec<i128>> {
        let mut values = Vec::new();
        StridedBlock::parse(&Buffer::from(block), rows)?.gather(0..rows, &mut values);
        Some(values)
    }

    #[test]
    fn lz4_and_the_page_reader_find_the_values_written() {
        let mut random = StdRng::seed_from_u64(0);
        for bits in 0..=56 {
            let span = 1_i128 << bits;
            for start in [0, -span, -span / 2, 7 << 100, i128::MIN] {
                for rows in [1, 2, 3, 4, 100] {
                    let values = (0..rows).map(|_| start + random.random_range(0..span));
                    let (values, mut block) = (Vec::from_iter(values), Vec::new());
                    assert!(compress(&values, &mut block).is_some(), "{values:?}");
                    assert_eq!(expanded(&block).as_ref(), Some(&values));
                    assert_eq!(picked(&block, rows), (rows > 2).then_some(values));
                }
            }
        }
    }

    #[test]
    fn values_that_differ_in_their_high_bytes_are_refused() {
        assert!(compress(&[0, 1 << 64, 1], &mut Vec::new()).is_none());
    }

    #[test]
    fn a_changed_block_is_read_as_lz4_reads_it_or_left_to_lz4() {
        for values in [[5, 700, 3, 9, 1 << 20], [5, -700, 3, -9, 1 << 20]] {
            let mut block = Vec::new();
            assert!(compress(&values, &mut block).is_some());
            for at in 0..block.len() {
                for byte in [0, 1, 16, 0x39, 0x48, 0xF0, 0xFF] {
                    let mut changed = block.clone();
                    changed[at] = byte;
                    if let Some(found) = picked(&changed, values.len()) {
                        assert_eq!(Some(found), expanded(&changed), "{byte} at {at}");
                    }
                }
            }
        }
    }
}
