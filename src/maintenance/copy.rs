//! Copies the rows of a compaction through our own scan and writer.
//!
//! That is faster than Lance's compaction, gives the encodings of any other write, and collects
//! statistics on the way. It keeps no record of where rows went, so it serves only tables that have
//! no index and no stable row ids.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::{Result, internal_err};
use datafusion::execution::SessionState;
use lance::Dataset;
use lance::dataset::optimize::{CompactionMetrics, CompactionOptions};
use lance_table::format::Fragment;

use super::coverage::Coverage;
use crate::scan::{LanceScanExec, ScanSource};
use crate::transaction::{StagedFiles, Target};
use crate::writer::{FragmentWriter, WriteMetrics, converted};

/// Rows that are written again are assumed to grow by no more than this factor.
const MAX_GROWTH: u64 = 4;

pub(super) struct RowCopier<'a> {
    state: &'a SessionState,
    table: ScanSource,
    options: &'a CompactionOptions,
}

impl<'a> RowCopier<'a> {
    /// `None` if Lance has to copy the rows of `dataset`, which is a version of `source`.
    pub(super) fn new(
        state: &'a SessionState,
        source: &ScanSource,
        dataset: &Arc<Dataset>,
        target: &Target,
        coverage: &Coverage,
        options: &'a CompactionOptions,
    ) -> Option<Self> {
        let mut scan = source.options(state);
        scan.string_views = false;
        scan.batch_size = options.batch_size.or(scan.batch_size);
        let table = source.pinned_to(dataset).with_options(scan);
        let (read, stored) = (table.schema(), target.schema());
        // JSON and dictionaries would be rebuilt on the way.
        let is_unchanged = (stored.fields().iter().zip(read.fields()))
            .all(|(stored, read)| stored.data_type() == read.data_type());
        let has_dictionary = (dataset.schema().fields_pre_order())
            .any(|field| matches!(field.data_type(), DataType::Dictionary(..)));
        let applies = is_unchanged
            && !has_dictionary
            && target.has_own_encoder()
            && !coverage.has_indexes
            && !options.defer_index_remap
            && !dataset.manifest.uses_stable_row_ids()
            && dataset.fragments().is_sorted_by_key(|fragment| fragment.id);
        applies.then_some(Self {
            state,
            table,
            options,
        })
    }

    /// The live rows of `fragments` as new ones. `None` if Lance has to copy them.
    pub(super) async fn copy(
        &self,
        target: &Arc<Target>,
        fragments: &[Fragment],
        bucket: Option<u32>,
        (turn, writers): (usize, usize),
        staged: &StagedFiles,
    ) -> Result<Option<Vec<Fragment>>> {
        let rows: Option<usize> = fragments.iter().map(Fragment::num_rows).sum();
        let files = fragments.iter().flat_map(|fragment| &fragment.files);
        let bytes: Option<u64> = files
            .map(|file| Some(file.file_size_bytes.get()?.get()))
            .sum();
        // Our writer only estimates a file's size, and a scan has only the manifest's order.
        let max_bytes = self.options.max_bytes_per_file.unwrap_or(usize::MAX) as u64;
        let applies = bytes.is_some_and(|bytes| bytes <= max_bytes / MAX_GROWTH)
            && fragments.is_sorted_by_key(|fragment| fragment.id);
        let Some(rows) = rows.filter(|_| applies) else {
            return Ok(None);
        };
        let table = (self.table.clone()).with_fragments(fragments.iter().map(|it| it.id));
        let columns = Vec::from_iter(0..target.schema().fields().len());
        let scan = Box::pin(table.plan_scan(self.state, Some(&columns), &[], None)).await?;
        let Some(scan) = scan.downcast_ref::<LanceScanExec>() else {
            return internal_err!("a table was not planned as a scan");
        };
        let task = self.state.task_ctx();
        let input = converted(
            target,
            scan.in_storage_order().execute(0, Arc::clone(&task))?,
        )?;
        // As in Lance, what exceeds the target is spread over the files, not left as a small one.
        let files = (rows / self.options.target_rows_per_fragment).max(1);
        let file_rows = rows.div_ceil(files).max(1);
        let (recorder, metrics) = (staged.recorder().clone(), WriteMetrics::default());
        let writer = FragmentWriter::one_of(turn, writers, target, recorder, task, metrics).await?;
        let copied = writer.run_whole(input, bucket, file_rows).await?;
        if copied.iter().filter_map(Fragment::num_rows).sum::<usize>() != rows {
            return internal_err!("a compaction did not copy the {rows} rows of its fragments");
        }
        Ok(Some(copied))
    }
}

/// What OPTIMIZE reports for replacing `old` by `new`.
pub(super) fn metrics_of(old: &[Fragment], new: &[Fragment]) -> CompactionMetrics {
    let files = |it: &Fragment| it.files.len() + usize::from(it.deletion_file.is_some());
    let mut metrics = CompactionMetrics::default();
    (metrics.fragments_removed, metrics.fragments_added) = (old.len(), new.len());
    metrics.files_removed = old.iter().map(files).sum();
    metrics.files_added = new.iter().map(files).sum();
    metrics
}
