//! JSON Lines, whose blocks are parsed side by side.

use arrow::datatypes::Schema;
use arrow::json::ReaderBuilder;
use datafusion::error::Result;
use serde::de::DeserializeSeed;

use super::blocks::{Block, Blocks};
use super::json_type::JsonType;
use super::text::{NextBatch, TextFile};

/// All rows of a block are in memory at once, each with a value or NULL for every field.
const MAX_BLOCK_VALUES: usize = 4 << 20;

/// What a file or a block holds.
#[derive(Default)]
pub(super) struct Lines {
    pub(super) row_type: JsonType,
    /// The most rows in one block.
    pub(super) block_rows: usize,
}

/// `None` for other JSON, and for a file with an error.
pub(super) fn infer(file: &TextFile) -> Option<Lines> {
    let (blocks, mut all) = (Blocks::open(file, 0, None).ok()?, Lines::default());
    for lines in blocks.in_parallel(|block| move || infer_block(&block)) {
        let lines = lines.ok()??;
        all.row_type.merge(lines.row_type);
        all.block_rows = all.block_rows.max(lines.block_rows);
    }
    Some(all)
}

/// `None` unless each line of `block` is one object, or blank.
fn infer_block(block: &Block) -> Option<Lines> {
    let mut lines = Lines::default();
    for line in std::str::from_utf8(&block.bytes).ok()?.split('\n') {
        let line = line.trim_start_matches([' ', '\t', '\r']);
        if !line.is_empty() {
            line.starts_with('{').then_some(())?;
            let mut parser = serde_json::Deserializer::from_str(line);
            DeserializeSeed::deserialize(&mut lines.row_type, &mut parser).ok()?;
            parser.end().ok()?;
            lines.block_rows += 1;
        }
    }
    Some(lines)
}

/// Whether blocks of `block_rows` stay small as batches of `schema`.
pub(super) fn fit_in_memory(block_rows: usize, schema: &Schema) -> bool {
    block_rows.saturating_mul(schema.flattened_fields().len()) <= MAX_BLOCK_VALUES
}

/// The rows of a file that [`infer`] has accepted.
pub(super) fn batches(
    file: &TextFile,
    reader: impl Fn() -> ReaderBuilder + Send + Sync + 'static,
) -> Result<NextBatch> {
    let (own, blocks) = (file.clone(), Blocks::open(file, 0, None)?);
    Ok(blocks.into_batches(file.clone(), move |block, batches| {
        for batch in reader().build(&block.bytes[..])? {
            batches.push(batch.map_err(|error| own.error(error))?);
        }
        Ok(())
    }))
}
