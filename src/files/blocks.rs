//! Cuts text into blocks of whole lines, and works on several of them at a time.
//!
//! A line break may lie inside a row. So whoever parses a block must notice if it ends in the middle
//! of one, and then read the file in one piece instead.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use arrow::array::RecordBatch;
use datafusion::error::Result;

use super::text::{NextBatch, TextFile};

const BLOCK_BYTES: usize = 2 << 20;
/// Text without a line break for this long is not read in blocks.
const MAX_BLOCK_BYTES: usize = 16 << 20;
/// One thread reads the file, and it cannot feed more than this many.
const MAX_THREADS: usize = 16;
/// Parsers recurse into nested values.
const STACK_BYTES: usize = 8 << 20;

pub(super) struct Block {
    /// Where it starts in the file's text.
    pub(super) offset: u64,
    pub(super) bytes: Vec<u8>,
}

pub(super) struct Blocks {
    text: Box<dyn Read>,
    /// Where possible, a block holds an even number of these.
    quote: Option<u8>,
    offset: u64,
    /// What was read past the last block.
    rest: Vec<u8>,
    has_ended: bool,
}

impl Blocks {
    /// The text of `file` from byte `start`.
    pub(super) fn open(file: &TextFile, start: u64, quote: Option<u8>) -> Result<Self> {
        Ok(Self {
            text: Box::new(file.read_from(start)?),
            quote,
            offset: start,
            rest: Vec::new(),
            has_ended: false,
        })
    }

    fn read(&mut self) -> io::Result<Block> {
        let mut bytes = std::mem::take(&mut self.rest);
        let end = loop {
            bytes.reserve_exact(BLOCK_BYTES);
            let mut more = self.text.by_ref().take(BLOCK_BYTES as u64);
            if more.read_to_end(&mut bytes)? < BLOCK_BYTES {
                self.has_ended = true;
                break bytes.len();
            }
            if let Some(end) = end_of_last_row(&bytes, self.quote) {
                break end;
            }
            if bytes.len() >= MAX_BLOCK_BYTES {
                return Err(io::Error::other("a line is too long"));
            }
        };
        self.rest = bytes.split_off(end);
        let offset = self.offset;
        self.offset += end as u64;
        Ok(Block { offset, bytes })
    }

    /// The results of `work` in order. It is called for each block, and gives the job for its thread.
    pub(super) fn in_parallel<T, Job>(
        mut self,
        mut work: impl FnMut(Block) -> Job,
    ) -> impl Iterator<Item = io::Result<T>>
    where
        T: Send + 'static,
        Job: FnOnce() -> T + Send + 'static,
    {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let (mut running, mut width) = (VecDeque::<io::Result<JoinHandle<T>>>::new(), 1);
        std::iter::from_fn(move || {
            while running.len() < width && !self.has_ended {
                let started = self.read().and_then(|block| {
                    let thread = thread::Builder::new().stack_size(STACK_BYTES);
                    thread.spawn(work(block))
                });
                self.has_ended |= started.is_err();
                running.push_back(started);
            }
            // The first block runs alone: it may be all that is wanted, or shape the later jobs.
            width = cores.min(MAX_THREADS) + 1;
            let stopped = |_| io::Error::other("a thread that parsed the file stopped");
            Some((running.pop_front()?).and_then(|thread| thread.join().map_err(stopped)))
        })
    }

    /// The batches that `parse` makes of each block of `file`. It adds them to its second argument.
    pub(super) fn into_batches(
        self,
        file: TextFile,
        parse: impl Fn(Block, &mut Vec<RecordBatch>) -> Result<()> + Send + Sync + 'static,
    ) -> NextBatch {
        let parse = Arc::new(parse);
        let parsed = self.in_parallel(move |block| {
            let parse = Arc::clone(&parse);
            move || {
                let mut batches = Vec::new();
                let error = parse(block, &mut batches).err();
                (batches, error)
            }
        });
        let mut batches = parsed.flat_map(move |parsed| {
            let (batches, error) = parsed.unwrap_or_else(|why| (vec![], Some(file.error(why))));
            batches.into_iter().map(Ok).chain(error.map(Err))
        });
        Box::new(move || batches.next().transpose())
    }
}

/// After the last line break that is outside quotes, or else after the last one.
fn end_of_last_row(bytes: &[u8], quote: Option<u8>) -> Option<usize> {
    let last = bytes.iter().rposition(|byte| *byte == b'\n')?;
    let Some(quote) = quote else {
        return Some(last + 1);
    };
    let mut is_quoted = (bytes.iter()).fold(false, |is_odd, byte| is_odd ^ (*byte == quote));
    let outside = bytes.iter().rposition(|byte| {
        is_quoted ^= *byte == quote;
        *byte == b'\n' && !is_quoted
    });
    Some(outside.unwrap_or(last) + 1)
}
