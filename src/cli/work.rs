//! How much a running statement has done, in words.

use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;
use indicatif::{HumanBytes, HumanCount};

#[derive(Debug)]
pub struct Work {
    /// The statement's latest plan. It holds memory, so set it only while progress is shown.
    pub plan: Option<Arc<dyn ExecutionPlan>>,
    /// What the statement has read of text files.
    pub file_bytes: u64,
    /// What Lance had read when the statement began.
    bytes_before: u64,
}

/// A statement that begins now.
impl Default for Work {
    fn default() -> Self {
        Self {
            plan: None,
            file_bytes: 0,
            bytes_before: lance_io::bytes_read_counter(),
        }
    }
}

impl Work {
    /// Phrases such as `1,000 rows read`.
    pub fn describe(&self) -> Vec<String> {
        let (mut read, mut written) = (0, 0);
        let mut pending = Vec::from_iter(&self.plan);
        while let Some(node) = pending.pop() {
            pending.extend(node.children());
            let metrics = node.metrics().unwrap_or_default();
            if node.children().is_empty() {
                read += metrics.output_rows().unwrap_or(0);
            }
            written += (metrics.sum_by_name("rows_written")).map_or(0, |rows| rows.as_usize());
        }
        let mut parts = Vec::new();
        for (rows, verb) in [(read, "read"), (written, "written")] {
            if rows > 0 {
                parts.push(format!("{} rows {verb}", HumanCount(rows as u64)));
            }
        }
        // ANALYZE, OPTIMIZE, index builds and schema inference have no plan to count their rows.
        let bytes = lance_io::bytes_read_counter().saturating_sub(self.bytes_before);
        let bytes = bytes + self.file_bytes;
        if parts.is_empty() && bytes > 0 {
            parts.push(format!("{} read", HumanBytes(bytes)));
        }
        parts
    }
}
