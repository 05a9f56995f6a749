//! Gathers strings and binary values, and makes views of them without another copy.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, StringArray, StringViewArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::file::{Damage, damage};
use super::fsst::SymbolTable;
use super::rows::Picks;

/// Short values are moved in one piece of this size, which needs no call to `memcpy`.
const WORD: usize = 16;
/// Compressed values of this size, on average, are quicker to expand one by one.
const LONG_VALUE_BYTES: usize = 64;
/// The most that is reserved on the strength of one chunk.
const MAX_ESTIMATE_BYTES: usize = 16 << 20;
/// By length, the bytes of a value that is short enough to lie inside its view.
const INLINE_MASKS: [u128; 13] = {
    let (mut masks, mut len) = ([0; 13], 0);
    while len < masks.len() {
        masks[len] = (1 << (8 * len)) - 1;
        len += 1;
    }
    masks
};

pub(super) struct StringSink {
    bytes: Vec<u8>,
    /// They wrap if `bytes` outgrows them, which `finish` refuses.
    offsets: Vec<i32>,
    expanded: Vec<u8>,
    expanded_starts: Vec<u32>,
}

impl StringSink {
    pub(super) fn supports(data_type: &DataType) -> bool {
        use DataType::{Binary, LargeBinary, LargeUtf8, Utf8, Utf8View};
        matches!(
            data_type,
            Utf8View | Utf8 | LargeUtf8 | Binary | LargeBinary
        )
    }

    pub(super) fn new(rows: usize) -> Self {
        let mut offsets = Vec::with_capacity(rows + 1);
        offsets.push(0);
        Self {
            bytes: Vec::new(),
            offsets,
            expanded: Vec::new(),
            expanded_starts: Vec::new(),
        }
    }

    pub(super) fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes + WORD);
    }

    /// Appends one value, which is compressed if there are `symbols`.
    pub(super) fn push(&mut self, value: &[u8], symbols: Option<&SymbolTable>) {
        self.bytes.extend_from_slice(match symbols {
            Some(symbols) => symbols.expand_one(value, &mut self.expanded),
            None => value,
        });
        self.offsets.push(self.bytes.len() as i32);
    }

    pub(super) fn append(
        &mut self,
        offsets: &[u32],
        bytes: &[u8],
        symbols: Option<&SymbolTable>,
        picks: &Picks<'_>,
    ) -> Result<(), Damage> {
        let is_first = self.offsets.len() == 1;
        let (first_byte, first_offset) = (self.bytes.len(), self.offsets.len());
        if symbols.is_some() && bytes.len() >= offsets.len() * LONG_VALUE_BYTES {
            for at in picks.iter() {
                let value = bytes.get(offsets[at] as usize..offsets[at + 1] as usize);
                self.push(value.ok_or_else(bad_offsets)?, symbols);
            }
        } else {
            match picks {
                Picks::Run(run) => self.append_run(&offsets[run.start..=run.end], bytes)?,
                Picks::Picked { .. } => self.append_picked(offsets, bytes, picks)?,
            }
            if let Some(symbols) = symbols {
                self.expand_from(first_byte, first_offset, symbols)?;
            }
        }
        if is_first {
            // Estimating the final size from the first chunk avoids repeated reallocation.
            let chunks_left = self.offsets.capacity() / (self.offsets.len() - 1).max(1);
            self.reserve((self.bytes.len() * chunks_left).min(MAX_ESTIMATE_BYTES));
        }
        Ok(())
    }

    fn append_run(&mut self, offsets: &[u32], bytes: &[u8]) -> Result<(), Damage> {
        let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
        let run = bytes
            .get(first as usize..last as usize)
            .ok_or_else(bad_offsets)?;
        let shift = (self.bytes.len() as u32).wrapping_sub(first);
        self.offsets.extend(
            offsets[1..]
                .iter()
                .map(|end| end.wrapping_add(shift).cast_signed()),
        );
        self.bytes.extend_from_slice(run);
        Ok(())
    }

    fn append_picked(
        &mut self,
        offsets: &[u32],
        bytes: &[u8],
        picks: &Picks<'_>,
    ) -> Result<(), Damage> {
        for at in picks.iter() {
            let (start, end) = (offsets[at] as usize, offsets[at + 1] as usize);
            let value = bytes.get(start..end).ok_or_else(bad_offsets)?;
            let len = self.bytes.len() + value.len();
            match bytes[start..].first_chunk::<WORD>() {
                Some(word) if value.len() <= WORD => {
                    self.bytes.extend_from_slice(word);
                    self.bytes.truncate(len);
                }
                _ => self.bytes.extend_from_slice(value),
            }
            self.offsets.push(len as i32);
        }
        Ok(())
    }

    /// Replaces the compressed values just appended by their text.
    fn expand_from(
        &mut self,
        first_byte: usize,
        first_offset: usize,
        symbols: &SymbolTable,
    ) -> Result<(), Damage> {
        let codes = &self.bytes[first_byte..];
        symbols.expand(codes, &mut self.expanded, &mut self.expanded_starts);
        let starts = &self.expanded_starts[..=codes.len()];
        for end in &mut self.offsets[first_offset..] {
            let position = (end.cast_unsigned() as usize).wrapping_sub(first_byte);
            *end = (first_byte + *starts.get(position).ok_or_else(bad_offsets)? as usize) as i32;
        }
        let text = &self.expanded[..starts[codes.len()] as usize];
        self.bytes.truncate(first_byte);
        self.bytes.extend_from_slice(text);
        Ok(())
    }

    pub(super) fn finish(
        mut self,
        data_type: &DataType,
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef, Damage> {
        let pairs = self.offsets.iter().zip(&self.offsets[1..]);
        let ascend = pairs.fold(true, |ascend, (start, end)| ascend & (start <= end));
        if !ascend || i32::try_from(self.bytes.len()).is_err() {
            return Err(bad_offsets());
        }
        // Lets `views_of` load a whole word at any value.
        self.bytes.extend_from_slice(&[0; WORD]);
        let (offsets, bytes) = (OffsetBuffer::new(self.offsets.into()), self.bytes.into());
        Ok(match data_type {
            DataType::Utf8View => Arc::new(views_of(StringArray::try_new(offsets, bytes, nulls)?)),
            DataType::Utf8 | DataType::LargeUtf8 => {
                cast(&StringArray::try_new(offsets, bytes, nulls)?, data_type)?
            }
            _ => cast(&BinaryArray::try_new(offsets, bytes, nulls)?, data_type)?,
        })
    }
}

fn bad_offsets() -> Damage {
    damage("a chunk's offsets are out of order")
}

/// The same strings as views into the same bytes. `strings` has a spare word after its last value.
///
/// With Arrow's safe conversion, a scan of TPC-H's `l_comment` takes 12% longer, and one of its
/// one-letter flags 30%.
fn views_of(strings: StringArray) -> StringViewArray {
    let (offsets, bytes, nulls) = strings.into_parts();
    let mut longest = 0;
    let view = |(start, end): (&i32, &i32)| {
        let (start, len) = (start.cast_unsigned(), (end - start).cast_unsigned());
        let mut word = [0; WORD];
        word.copy_from_slice(&bytes[start as usize..][..WORD]);
        let word = u128::from_le_bytes(word);
        longest = longest.max(len);
        u128::from(len)
            | match INLINE_MASKS.get(len as usize) {
                Some(mask) => (word & mask) << 32,
                None => u128::from(word as u32) << 32 | u128::from(start) << 96,
            }
    };
    let views: Vec<_> = offsets.iter().zip(&offsets[1..]).map(view).collect();
    // Arrow and DataFusion compare faster when an array has no buffer.
    let buffers = Vec::from_iter((longest as usize >= INLINE_MASKS.len()).then_some(bytes));
    // SAFETY: `strings` was a valid array, so each pair of offsets bounds valid UTF-8 in `bytes`.
    // A view of up to 12 bytes holds its length and just those bytes, padded with zeros. A longer
    // one holds its length, its first four bytes, buffer 0 and its start; `bytes` is then buffer 0.
    // There is one view for each value, and so for each bit of `nulls`.
    #[expect(unsafe_code)]
    unsafe {
        StringViewArray::new_unchecked(views.into(), buffers, nulls)
    }
}
