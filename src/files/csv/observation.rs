//! Shows every value of a file to the type candidates of its column.
//!
//! What a value does to the candidates depends on the values before it, but they soon settle. So
//! blocks are read side by side, each starting from a copy of the candidates, and a block is read
//! again only if the blocks before it have changed them since.

use std::sync::Arc;

use datafusion::error::Result;
use parking_lot::Mutex;

use super::candidates::{Position, TypeCandidates};
use super::layout::Layout;
use super::records::Records;
use crate::files::blocks::Block;
use crate::files::skipped::Skipped;

/// What reading a file has shown about its rows.
#[derive(Default)]
pub(super) struct Reading {
    /// The rows that `ignore_errors` left out.
    pub(super) skipped: Skipped,
    /// Whether each block ends where a row does.
    pub(super) has_whole_blocks: bool,
}

/// One of several files, by its number, with the words that mean NULL if the options give them.
pub(super) struct FileValues {
    pub(super) layout: Layout,
    pub(super) file: usize,
    pub(super) nulls: Option<Vec<String>>,
}

impl FileValues {
    /// `columns` has one for each of the file's.
    pub(super) fn observe(self, columns: &mut Vec<TypeCandidates>) -> Result<Reading> {
        let values = Arc::new(self);
        if !values.layout.ignore_errors
            && let Some(observed) = values.observe_blocks(columns.clone())
        {
            *columns = observed;
            return Ok(Reading {
                has_whole_blocks: true,
                ..Reading::default()
            });
        }
        let mut records = Records::open(&values.layout)?;
        values.observe_rows(&mut records, columns)?;
        Ok(Reading {
            skipped: records.skipped,
            has_whole_blocks: false,
        })
    }

    /// `None` on any error, which may be no more than a cut inside a row.
    fn observe_blocks(
        self: &Arc<Self>,
        columns: Vec<TypeCandidates>,
    ) -> Option<Vec<TypeCandidates>> {
        let columns = Mutex::new(columns);
        let blocks = self.layout.blocks().ok()?.in_parallel(|block| {
            let (values, before) = (Arc::clone(self), columns.lock().clone());
            move || {
                let mut after = before.clone();
                values.observe_block(&block, &mut after)?;
                Some((block, before, after))
            }
        });
        for observed in blocks {
            let ((block, before, after), mut columns) = (observed.ok()??, columns.lock());
            if (columns.iter().zip(&before)).all(|(now, before)| now.behaves_as(before)) {
                for ((now, before), mut after) in columns.iter_mut().zip(before).zip(after) {
                    after.typed_values += now.typed_values - before.typed_values;
                    *now = after;
                }
            } else {
                self.observe_block(&block, &mut columns)?;
            }
        }
        Some(columns.into_inner())
    }

    fn observe_block(&self, block: &Block, columns: &mut [TypeCandidates]) -> Option<()> {
        let mut records = Records::of_block(&self.layout, block).ok()?;
        self.observe_rows(&mut records, columns).ok()
    }

    fn observe_rows(
        &self,
        records: &mut Records<'_>,
        columns: &mut [TypeCandidates],
    ) -> Result<()> {
        while records.advance()? {
            let (file, offset) = (self.file, records.offset());
            for (column, cell) in columns.iter_mut().zip(records.cells()) {
                column.observe(cell, Position { file, offset }, self.nulls.as_deref());
            }
        }
        Ok(())
    }
}
