//! Expands strings that are compressed with FSST: each byte stands for a symbol of up to eight.

use super::file::{Damage, damage};

/// The next byte stands for itself.
pub(crate) const ESCAPE: u8 = 255;
const SYMBOL_BYTES: usize = 8;
/// This many codes are expanded in one step, if none of them is an escape.
const GROUP: usize = 8;
const MAGIC: &[u8] = b"TSSF";

#[derive(Debug)]
pub(crate) struct SymbolTable {
    symbols: [[u8; SYMBOL_BYTES]; 256],
    lengths: [u8; 256],
}

impl SymbolTable {
    /// A header, the symbols, then their lengths. `None` if the writer left the strings as they are.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Option<Box<Self>>, Damage> {
        let invalid = || damage("an FSST symbol table is invalid");
        let (header @ [count, _, _, flags, ..], body) =
            bytes.split_first_chunk::<8>().ok_or_else(invalid)?;
        if !header.ends_with(MAGIC) {
            return Err(invalid());
        }
        if flags & 1 == 0 {
            return Ok(None);
        }
        let count = usize::from(*count);
        let (symbols, lengths) = body
            .split_at_checked(count * SYMBOL_BYTES)
            .ok_or_else(invalid)?;
        let lengths = lengths.get(..count).ok_or_else(invalid)?;
        if lengths
            .iter()
            .any(|length| usize::from(*length) > SYMBOL_BYTES)
        {
            return Err(invalid());
        }
        let mut table = Box::new(Self {
            symbols: [[0; SYMBOL_BYTES]; 256],
            lengths: [0; 256],
        });
        table.symbols[..count].copy_from_slice(symbols.as_chunks().0);
        table.lengths[..count].copy_from_slice(lengths);
        Ok(Some(table))
    }

    /// Each code with its symbol, which is empty if the code is unused.
    pub(crate) fn symbols(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let entries = (0..ESCAPE).zip(self.symbols.iter().zip(self.lengths));
        entries.map(|(code, (symbol, length))| (code, &symbol[..usize::from(length)]))
    }

    /// The text of one long value, in `scratch`.
    pub(super) fn expand_one<'a>(&self, mut codes: &[u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        const GROUP_BYTES: usize = GROUP * SYMBOL_BYTES;
        const WINDOW: usize = GROUP_BYTES + SYMBOL_BYTES;
        if scratch.len() < codes.len() * SYMBOL_BYTES + WINDOW {
            scratch.resize(codes.len() * SYMBOL_BYTES + WINDOW, 0);
        }
        let (out, mut written) = (scratch.as_mut_slice(), 0);
        while let Some(window) = out[written..].first_chunk_mut::<WINDOW>() {
            let mut at = 0;
            let put = |code: &u8| {
                // The remainder changes nothing, but it spares a bounds check.
                window[at % GROUP_BYTES..][..SYMBOL_BYTES]
                    .copy_from_slice(&self.symbols[usize::from(*code)]);
                at += usize::from(self.lengths[usize::from(*code)]);
            };
            match codes.split_first_chunk::<GROUP>() {
                Some((group, rest)) if !has_escape(*group) => {
                    group.iter().for_each(put);
                    codes = rest;
                }
                _ => {
                    let count = codes.iter().take_while(|code| **code != ESCAPE).count();
                    codes[..count].iter().for_each(put);
                    let [_, byte, rest @ ..] = &codes[count..] else {
                        written += at;
                        break;
                    };
                    window[at] = *byte;
                    (at, codes) = (at + 1, rest);
                }
            }
            written += at;
        }
        &out[..written]
    }

    /// Expands `codes` to the start of `out`. Afterwards `starts[i]` is where the text of `codes[i]`
    /// begins, and `starts[codes.len()]` is the length. One loop over many strings has no branch
    /// to mispredict at the end of each.
    pub(super) fn expand(&self, codes: &[u8], out: &mut Vec<u8>, starts: &mut Vec<u32>) {
        if out.len() < (codes.len() + 1) * SYMBOL_BYTES {
            out.resize((codes.len() + 1) * SYMBOL_BYTES, 0);
        }
        if starts.len() <= codes.len() {
            starts.resize(codes.len() + 1, 0);
        }
        let (out, starts) = (out.as_mut_slice(), &mut starts[..=codes.len()]);
        let (mut read, mut written) = (0, 0);
        while let Some(&code) = codes.get(read) {
            starts[read] = written as u32;
            read += 1;
            if code != ESCAPE {
                out[written..written + SYMBOL_BYTES]
                    .copy_from_slice(&self.symbols[usize::from(code)]);
                written += usize::from(self.lengths[usize::from(code)]);
            } else if let Some(&byte) = codes.get(read) {
                starts[read] = written as u32;
                out[written] = byte;
                read += 1;
                written += 1;
            }
        }
        starts[codes.len()] = written as u32;
    }
}

fn has_escape(codes: [u8; GROUP]) -> bool {
    const ONES: u64 = u64::MAX / 0xFF;
    // An escape is a zero byte of the complement, and only a zero byte starts a borrow.
    let complement = !u64::from_le_bytes(codes);
    complement.wrapping_sub(ONES) & !complement & ONES << 7 != 0
}
