//! Reads chosen rows of chosen columns of a fragment into Arrow arrays.
//!
//! Reading has two steps: `fetch` does the I/O, and `decode` then runs on the consuming thread, for
//! the fetched rows or any subset. Our page reader takes flat values, lists of them, vectors and structs
//! in 2.1 and 2.2 files. It touches only the chunks that hold the rows, and keeps dictionaries packed.
//! Lance's reader takes everything else. Deleted rows are read like any other; the scan leaves them out.

mod assembly;
mod blob_sizes;
mod chunk;
mod column;
mod context;
mod fallback;
mod file;
mod fragment;
mod fsst;
mod layout;
mod lists;
mod long_values;
mod mini_blocks;
mod page;
mod requests;
mod rows;
mod strings;
mod values;
mod vectors;
mod words;

pub(crate) use context::{MetadataCache, ReadColumn, ReadContext};
pub(crate) use file::damaged_file;
pub(crate) use fragment::{FetchedBuffers, FragmentReader};
pub(crate) use fsst::{ESCAPE, SymbolTable};
pub(crate) use layout::{Any, integer};
pub(crate) use page::Decoded;
pub(crate) use rows::Rows;
