//! The sort key of ZORDER BY.
//!
//! Each key is replaced by its rank in a sample, so that all keys count alike whatever their types
//! and distributions. The ranks are then mapped to a Hilbert curve. Unlike the Z curve it never
//! jumps, so no zone of rows spans two distant regions.

use arrow::array::{ArrayRef, UInt64Array};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::common::Result;

pub(super) const MAX_KEYS: usize = 8;
/// About this many rows are sampled.
pub(super) const SAMPLE_ROWS: u64 = 1 << 14;
const RANK_BITS: usize = 16;
/// Values that differ only after this many bytes have one rank.
const MAX_VALUE_BYTES: usize = 256;

/// The sampled values of one key, in Arrow's row format.
pub(super) struct Sample {
    converter: RowConverter,
    values: Vec<Vec<u8>>,
}

impl Sample {
    pub(super) fn new(data_type: DataType) -> Result<Self> {
        Ok(Self {
            converter: RowConverter::new(vec![SortField::new(data_type)])?,
            values: Vec::new(),
        })
    }

    pub(super) fn add(&mut self, values: ArrayRef) -> Result<()> {
        let rows = self.converter.convert_columns(&[values])?;
        (self.values).extend(rows.iter().map(|row| shortened(row.data()).to_vec()));
        Ok(())
    }

    fn into_ranks(mut self) -> Ranks {
        self.values.sort_unstable();
        let (mut steps, mut before) = (Vec::new(), 0);
        for equal in self.values.chunk_by(|a, b| a == b) {
            // The middle of a run, so that a key with two values has one in each half.
            let rank = ((before + equal.len() / 2) << RANK_BITS) / self.values.len();
            steps.push((equal[0].clone(), rank as u16));
            before += equal.len();
        }
        Ranks {
            converter: self.converter,
            steps,
        }
    }
}

fn shortened(value: &[u8]) -> &[u8] {
    &value[..value.len().min(MAX_VALUE_BYTES)]
}

struct Ranks {
    converter: RowConverter,
    /// Ascending values, each with the rank of all values above the one before and up to it.
    steps: Vec<(Vec<u8>, u16)>,
}

impl Ranks {
    fn of(&self, values: &ArrayRef) -> Result<Vec<u16>> {
        let rows = (self.converter).convert_columns(std::slice::from_ref(values))?;
        let ranks = rows.iter().map(|row| {
            let value = shortened(row.data());
            let at = (self.steps).partition_point(|(step, _)| step.as_slice() < value);
            self.steps.get(at).map_or(u16::MAX, |(_, rank)| *rank)
        });
        Ok(ranks.collect())
    }
}

pub(super) struct Curve(Vec<Ranks>);

impl Curve {
    /// `samples` has one for each key, and so at most [`MAX_KEYS`].
    pub(super) fn new(samples: Vec<Sample>) -> Self {
        Self(samples.into_iter().map(Sample::into_ranks).collect())
    }

    /// How far along the curve each row of `keys` lies.
    pub(super) fn positions(&self, keys: &[ArrayRef]) -> Result<UInt64Array> {
        let ranks = self.0.iter().zip(keys).map(|(ranks, key)| ranks.of(key));
        let ranks: Vec<Vec<u16>> = ranks.collect::<Result<_>>()?;
        let bits = RANK_BITS.min(64 / ranks.len().max(1));
        let mut point = Vec::with_capacity(ranks.len());
        let positions = (0..ranks.first().map_or(0, Vec::len)).map(|row| {
            point.clear();
            point.extend(ranks.iter().map(|key| key[row] >> (RANK_BITS - bits)));
            hilbert_index(&mut point, bits)
        });
        Ok(UInt64Array::from_iter_values(positions))
    }
}

/// By Skilling's method. Each coordinate of `point` has `bits` bits, and is overwritten.
fn hilbert_index(point: &mut [u16], bits: usize) -> u64 {
    // Undo the reflection and the rotation of each level, from the coarsest.
    for level in (1..bits).rev() {
        let finer = (1_u16 << level) - 1;
        for axis in 0..point.len() {
            if (point[axis] >> level) & 1 == 1 {
                point[0] ^= finer;
            } else {
                let differing = (point[0] ^ point[axis]) & finer;
                point[0] ^= differing;
                point[axis] ^= differing;
            }
        }
    }
    // The interleaved bits are now the Gray code of the index.
    let mut index = 0_u64;
    for level in (0..bits).rev() {
        for coordinate in point.iter() {
            index = (index << 1) | ((index ^ u64::from(coordinate >> level)) & 1);
        }
    }
    index
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_curve_visits_each_cell_from_a_neighbour() {
        for (axes, bits) in [(2, 4), (3, 3), (5, 2)] {
            let cells = (0..1_u16 << (axes * bits)).map(|cell| {
                Vec::from_iter((0..axes).map(|axis| (cell >> (axis * bits)) & ((1 << bits) - 1)))
            });
            let mut cells =
                Vec::from_iter(cells.map(|at| (hilbert_index(&mut at.clone(), bits), at)));
            cells.sort();
            for pair in cells.windows(2) {
                let steps = pair[0]
                    .1
                    .iter()
                    .zip(&pair[1].1)
                    .map(|(a, b)| a.abs_diff(*b));
                assert_eq!((pair[1].0 - pair[0].0, steps.sum::<u16>()), (1, 1));
            }
        }
    }
}
