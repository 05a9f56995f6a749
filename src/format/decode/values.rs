//! Gathers the picked values of successive chunks into one array.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, BooleanArray, BooleanBufferBuilder, make_array};
use arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, i256};
use arrow::util::bit_util::get_bit;

use super::file::{Damage, damage};
use super::fsst::SymbolTable;
use super::layout::integer;
use super::rows::Picks;
use super::strings::StringSink;
use super::words::WordSink;
use crate::format::decimals::StridedBlock;

/// The values of one chunk. There are at least as many as the chunk has rows.
pub(super) enum Values<'a> {
    Fixed {
        bits: u64,
        bytes: Buffer,
    },
    Packed {
        bits: u64,
        bytes: Buffer,
    },
    Runs {
        bits: u64,
        values: Buffer,
        lengths: Buffer,
        rows: usize,
    },
    Strided(StridedBlock),
    /// The offsets have not been checked.
    Variable {
        offsets: ScalarBuffer<u32>,
        bytes: Buffer,
        symbols: Option<&'a SymbolTable>,
    },
}

impl Values<'_> {
    /// Dictionary codes of any width, as 32-bit ones.
    pub(super) fn into_codes(self) -> Result<Self, Damage> {
        match self {
            Self::Fixed { bits: 32, .. }
            | Self::Packed { bits: 32, .. }
            | Self::Runs { bits: 32, .. } => Ok(self),
            Self::Fixed {
                bits: bits @ (8 | 16 | 64),
                bytes,
            } => {
                let codes = bytes
                    .chunks_exact(bits as usize / 8)
                    .map(|code| integer::<8>(code, 0));
                let codes = codes.map(|code| u32::try_from(code).unwrap_or(u32::MAX));
                Ok(Self::Fixed {
                    bits: 32,
                    bytes: codes.collect(),
                })
            }
            _ => Err(damage("dictionary codes are not integers")),
        }
    }
}

pub(super) enum ValueSink {
    Bits(BooleanBufferBuilder),
    W1(Vec<u8>),
    W2(Vec<u16>),
    W4(WordSink<u32, 4>),
    W8(WordSink<u64, 8>),
    W16(Vec<i128>),
    W32(Vec<i256>),
    Strings(StringSink),
}

impl ValueSink {
    /// Whether the page reader can make arrays of this type.
    pub(super) fn supports(data_type: &DataType) -> bool {
        Self::new(data_type, 0).is_ok()
    }

    pub(super) fn new(data_type: &DataType, rows: usize) -> Result<Self, Damage> {
        use DataType::{Boolean, Interval};
        Ok(match (data_type, data_type.primitive_width()) {
            (Boolean, _) => Self::Bits(BooleanBufferBuilder::new(rows)),
            _ if StringSink::supports(data_type) => Self::Strings(StringSink::new(rows)),
            (Interval(_), _) => return Err(damage("Lance stores no intervals")),
            (_, Some(1)) => Self::W1(Vec::with_capacity(rows)),
            (_, Some(2)) => Self::W2(Vec::with_capacity(rows)),
            (_, Some(4)) => Self::W4(WordSink::new(rows)),
            (_, Some(8)) => Self::W8(WordSink::new(rows)),
            (_, Some(16)) => Self::W16(Vec::with_capacity(rows)),
            (_, Some(32)) => Self::W32(Vec::with_capacity(rows)),
            _ => return Err(damage("a column's type is not flat")),
        })
    }

    pub(super) fn append(&mut self, values: &Values<'_>, picks: &Picks<'_>) -> Result<(), Damage> {
        use Values::{Fixed, Packed, Runs, Strided, Variable};
        match (self, values) {
            (Self::Bits(out), Fixed { bits: 1, bytes }) => match picks {
                Picks::Run(run) => out.append_packed_range(run.clone(), bytes),
                Picks::Picked { .. } => picks.iter().for_each(|at| out.append(get_bit(bytes, at))),
            },
            (Self::W1(out), Fixed { bits: 8, bytes }) => {
                picks.gather(bytes.as_chunks().0, out, u8::from_le_bytes)
            }
            (Self::W2(out), Fixed { bits: 16, bytes }) => {
                picks.gather(bytes.as_chunks().0, out, u16::from_le_bytes)
            }
            (Self::W4(out), Fixed { bits: 32, bytes }) => {
                picks.gather(bytes.as_chunks().0, &mut out.values, u32::from_le_bytes)
            }
            (Self::W8(out), Fixed { bits: 64, bytes }) => {
                picks.gather(bytes.as_chunks().0, &mut out.values, u64::from_le_bytes)
            }
            (Self::W4(out), Packed { bits: 32, bytes }) => out.append_packed(bytes, picks)?,
            (Self::W8(out), Packed { bits: 64, bytes }) => out.append_packed(bytes, picks)?,
            (
                Self::W4(out),
                Runs {
                    bits: 32,
                    values,
                    lengths,
                    rows,
                },
            ) => out.append_runs(values, lengths, *rows, picks)?,
            (
                Self::W8(out),
                Runs {
                    bits: 64,
                    values,
                    lengths,
                    rows,
                },
            ) => out.append_runs(values, lengths, *rows, picks)?,
            (Self::W16(out), Fixed { bits: 128, bytes }) => {
                picks.gather(bytes.as_chunks().0, out, i128::from_le_bytes)
            }
            (Self::W16(out), Strided(block)) => match picks {
                Picks::Run(run) => block.gather(run.clone(), out),
                Picks::Picked { rows, first_row } => {
                    block.gather(rows.iter().map(|row| (row - first_row) as usize), out)
                }
            },
            (Self::W32(out), Fixed { bits: 256, bytes }) => {
                picks.gather(bytes.as_chunks().0, out, i256::from_le_bytes)
            }
            (
                Self::Strings(out),
                Variable {
                    offsets,
                    bytes,
                    symbols,
                },
            ) => {
                out.append(offsets, bytes, *symbols, picks)?;
            }
            _ => return Err(damage("a page's values are not of the column's type")),
        }
        Ok(())
    }

    pub(super) fn finish(
        self,
        data_type: &DataType,
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef, Damage> {
        match self {
            Self::Bits(mut bits) => Ok(Arc::new(BooleanArray::new(bits.finish(), nulls))),
            Self::W1(values) => primitives(values, data_type, nulls),
            Self::W2(values) => primitives(values, data_type, nulls),
            Self::W4(sink) => primitives(sink.values, data_type, nulls),
            Self::W8(sink) => primitives(sink.values, data_type, nulls),
            Self::W16(values) => primitives(values, data_type, nulls),
            Self::W32(values) => primitives(values, data_type, nulls),
            Self::Strings(strings) => strings.finish(data_type, nulls),
        }
    }
}

fn primitives<T: ArrowNativeType>(
    values: Vec<T>,
    data_type: &DataType,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef, Damage> {
    let builder = ArrayData::builder(data_type.clone())
        .len(values.len())
        .nulls(nulls);
    Ok(make_array(
        builder.add_buffer(Buffer::from_vec(values)).build()?,
    ))
}
