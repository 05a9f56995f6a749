//! Compresses a page of text with FSST, in which each byte stands for a symbol of up to eight.
//!
//! Lance chooses the symbols anew for each page, which takes longer than compressing a small one.
//! Here it chooses them from a sample, and they are reused for the column's next pages, in any file.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, GenericBinaryArray, OffsetSizeTrait};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::DataType;
use lance::{Error, Result};
use lance_encoding::data::DataBlock;
use lance_encoding::encodings::logical::primitive::miniblock::{
    MiniBlockCompressed, MiniBlockCompressionContext, MiniBlockCompressor,
};
use lance_encoding::encodings::physical::binary::BinaryMiniBlockEncoder;
use lance_encoding::encodings::physical::fsst::FsstMiniBlockEncoder;
use lance_encoding::format::EncodingUtils;
use lance_encoding::format::metadata::CompressiveEncoding;
use lance_encoding::format::metadata::compressive_encoding::Compression;
use parking_lot::Mutex;

use crate::format::decode::{ESCAPE, SymbolTable};

/// Lance chooses no symbols for less text than this.
const SAMPLE_BYTES: usize = 32 << 10;
/// Symbols are chosen again after this much text.
const MAX_REUSE_BYTES: usize = 8 << 20;
/// They are chosen again sooner if the codes per byte of text grow by this factor.
const MAX_RATIO_GROWTH: f64 = 1.1;
const SLOT_BITS: u32 = 14;

/// The symbols that one column of a write used last.
#[derive(Default)]
pub(crate) struct RecentSymbols(Mutex<Option<Recent>>);

#[derive(Clone)]
struct Recent {
    symbols: Arc<Symbols>,
    codes_per_byte: f64,
    bytes_left: usize,
}

impl RecentSymbols {
    /// `None` if `arrays` are not text, or too little of it.
    pub(super) fn compress(
        &self,
        arrays: &[ArrayRef],
        context: MiniBlockCompressionContext,
    ) -> Result<Option<(MiniBlockCompressed, CompressiveEncoding)>> {
        let coded = match arrays.first().map(Array::data_type) {
            Some(DataType::Utf8) => self.code::<i32>(arrays, context)?,
            Some(DataType::LargeUtf8) => self.code::<i64>(arrays, context)?,
            _ => None,
        };
        let Some((codes, symbols)) = coded else {
            return Ok(None);
        };
        let (chunks, encoding) = BinaryMiniBlockEncoder::new(None).compress(context, codes)?;
        let encoding = EncodingUtils::fsst(encoding, symbols.stored.clone());
        Ok(Some((chunks, encoding)))
    }

    fn code<O: OffsetSizeTrait>(
        &self,
        arrays: &[ArrayRef],
        context: MiniBlockCompressionContext,
    ) -> Result<Option<(DataBlock, Arc<Symbols>)>> {
        let binary = |array: &ArrayRef| GenericBinaryArray::from(array.as_string::<O>().clone());
        let text = Vec::from_iter(arrays.iter().map(binary));
        let bytes: usize = text.iter().map(|array| span(array).len()).sum();
        let rows: usize = text.iter().map(Array::len).sum();
        // Values of a few bytes gain next to nothing.
        let is_tiny = |array: &GenericBinaryArray<O>| array.offsets().lengths().all(|len| len < 5);
        if bytes < SAMPLE_BYTES || text.iter().all(is_tiny) {
            return Ok(None);
        }
        let ratio = |codes: &GenericBinaryArray<O>| codes.values().len() as f64 / bytes as f64;
        if let Some(recent) = self.reuse_for(bytes) {
            let codes = recent.symbols.encode(&text, rows, bytes)?;
            if ratio(&codes) <= recent.codes_per_byte * MAX_RATIO_GROWTH {
                return Ok(Some((DataBlock::from_array(codes), recent.symbols)));
            }
        }
        let Some(symbols) = Symbols::choose(sample(&text, bytes), context)? else {
            return Ok(None);
        };
        let codes = symbols.encode(&text, rows, bytes)?;
        *self.0.lock() = Some(Recent {
            symbols: Arc::clone(&symbols),
            codes_per_byte: ratio(&codes),
            bytes_left: MAX_REUSE_BYTES.saturating_sub(bytes),
        });
        Ok(Some((DataBlock::from_array(codes), symbols)))
    }

    fn reuse_for(&self, bytes: usize) -> Option<Recent> {
        let mut recent = self.0.lock();
        let recent = recent.as_mut()?;
        recent.bytes_left = recent.bytes_left.checked_sub(bytes)?;
        Some(recent.clone())
    }
}

fn span<O: OffsetSizeTrait>(array: &GenericBinaryArray<O>) -> std::ops::Range<usize> {
    let offsets = array.value_offsets();
    offsets[0].as_usize()..offsets[array.len()].as_usize()
}

/// Values from all over `text`, of at least [`SAMPLE_BYTES`] in all.
fn sample<O: OffsetSizeTrait>(text: &[GenericBinaryArray<O>], bytes: usize) -> DataBlock {
    let values = text
        .iter()
        .flat_map(|array| (0..array.len()).map(move |row| array.value(row)));
    let (mut seen, mut taken) = (0_u64, 0_u64);
    let is_due = |value: &&[u8]| {
        seen += value.len() as u64;
        let is_due = taken * (bytes as u64) < seen * SAMPLE_BYTES as u64;
        taken += if is_due { value.len() as u64 } else { 0 };
        is_due
    };
    let sample = Vec::from_iter(values.filter(is_due));
    DataBlock::from_array(GenericBinaryArray::<O>::from_iter_values(sample))
}

/// A symbol table, arranged to find the longest symbol that some text starts with.
struct Symbols {
    /// As Lance stores it.
    stored: Vec<u8>,
    /// The code of the symbol of three bytes or more that starts so, by [`slot`].
    long_codes: Box<[u8; 1 << SLOT_BITS]>,
    /// By code. The entry of [`ESCAPE`] is too long to match any text.
    long: [Symbol; 256],
    /// The code and length of the best shorter symbol, by two bytes of text and by a last byte.
    pairs: Vec<[u8; 2]>,
    singles: [[u8; 2]; 256],
}

#[derive(Clone, Copy)]
struct Symbol {
    word: u64,
    mask: u64,
    length: usize,
}

impl Symbols {
    fn choose(
        sample: DataBlock,
        context: MiniBlockCompressionContext,
    ) -> Result<Option<Arc<Self>>> {
        let (_, encoding) = FsstMiniBlockEncoder::new(None).compress(context, sample)?;
        let Some(Compression::Fsst(fsst)) = encoding.compression else {
            return Ok(None);
        };
        let Ok(Some(table)) = SymbolTable::parse(&fsst.symbol_table) else {
            return Ok(None);
        };
        let mut singles = [[ESCAPE, 1]; 256];
        for (code, symbol) in table.symbols() {
            if let [byte] = symbol {
                singles[usize::from(*byte)] = [code, 1];
            }
        }
        let unused = Symbol {
            word: 0,
            mask: 0,
            length: usize::MAX,
        };
        let mut symbols = Self {
            stored: fsst.symbol_table.to_vec(),
            long_codes: Box::new([ESCAPE; _]),
            long: [unused; _],
            pairs: singles.repeat(256),
            singles,
        };
        for (code, symbol) in table.symbols() {
            let (word, length) = (word_at(symbol, 0), symbol.len());
            match length {
                0 | 1 => {}
                2 => symbols.pairs[word as usize] = [code, 2],
                _ => {
                    let mask = u64::MAX >> (64 - 8 * length);
                    symbols.long[usize::from(code)] = Symbol { word, mask, length };
                    symbols.long_codes[slot(word)] = code;
                }
            }
        }
        Ok(Some(Arc::new(symbols)))
    }

    fn encode<O: OffsetSizeTrait>(
        &self,
        text: &[GenericBinaryArray<O>],
        rows: usize,
        bytes: usize,
    ) -> Result<GenericBinaryArray<O>> {
        let (mut codes, mut written) = (vec![0; bytes / 2], 0);
        let mut ends = Vec::with_capacity(rows + 1);
        ends.push(O::usize_as(0));
        for array in text {
            let values = array.value_data();
            for ends_of_value in array.value_offsets().windows(2) {
                let (mut at, end) = (ends_of_value[0].as_usize(), ends_of_value[1].as_usize());
                // An escaped byte takes two.
                if codes.len() < written + 2 * (end - at) {
                    codes.resize(written + 2 * (end - at) + bytes / 4, 0);
                }
                while at < end {
                    let word = word_at(values, at);
                    let (code, length) = self.longest(word, end - at);
                    codes[written..written + 2].copy_from_slice(&[code, word as u8]);
                    written += 1 + usize::from(code == ESCAPE);
                    at += length;
                }
                ends.push(O::usize_as(written));
            }
        }
        O::from_usize(written).ok_or_else(|| Error::internal("a page has too much text"))?;
        codes.truncate(written);
        let ends = OffsetBuffer::new(ends.into());
        Ok(GenericBinaryArray::try_new(ends, codes.into(), None)?)
    }

    /// The code and length of a symbol that `word` starts with, of at most `left` bytes.
    fn longest(&self, word: u64, left: usize) -> (u8, usize) {
        use std::hint::select_unpredictable as select;
        let code = self.long_codes[slot(word)];
        let long = self.long[usize::from(code)];
        let pair = self.pairs[usize::from(word as u16)];
        let [short, length] = select(left > 1, pair, self.singles[usize::from(word as u8)]);
        let fits = (word & long.mask == long.word) & (long.length <= left);
        (
            select(fits, code, short),
            select(fits, long.length, usize::from(length)),
        )
    }
}

/// A hash of the first three bytes.
fn slot(word: u64) -> usize {
    (((word as u32) << 8).wrapping_mul(0x9E37_79B1) >> (32 - SLOT_BITS)) as usize
}

/// The eight bytes from `at`. Those past the end count as zero.
fn word_at(bytes: &[u8], at: usize) -> u64 {
    match bytes[at..].first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => crate::format::decode::integer::<8>(bytes, at),
    }
}
