//! The state that the tasks of one fragment writer share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder};
use lance::dataset::write::TargetBaseInfo;

use super::data_file::OpenFile;
use super::memory::WriteMemory;
use crate::transaction::{Recorder, Target};

/// Whether the rows keep their stable row ids, which then come as an extra last column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowIds {
    New,
    /// The fragments then hold the ids inline.
    Kept,
    /// The column is NULL for new rows.
    Mixed,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct WriteMetrics {
    pub(crate) rows: Count,
    pub(crate) files: Count,
}

impl WriteMetrics {
    pub(crate) fn new(metrics: &ExecutionPlanMetricsSet, partition: usize) -> Self {
        Self {
            rows: MetricBuilder::new(metrics).counter("rows_written", partition),
            files: MetricBuilder::new(metrics).counter("files_written", partition),
        }
    }
}

pub(super) struct WriteContext {
    pub(super) target: Arc<Target>,
    pub(super) task: Arc<TaskContext>,
    pub(super) metrics: WriteMetrics,
    /// How many fragment writers run side by side and share the write's memory.
    pub(super) siblings: usize,
    pub(super) memory: WriteMemory,
    recorder: Recorder,
    /// New files go to these in turn.
    bases: Vec<TargetBaseInfo>,
    next_base: AtomicUsize,
}

impl WriteContext {
    /// For the fragment writer at `position` among `siblings`.
    pub(super) async fn new(
        position: usize,
        siblings: usize,
        target: &Arc<Target>,
        recorder: Recorder,
        task: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> Result<Self> {
        let bases = target.bases_in_turn().await?;
        Ok(Self {
            target: Arc::clone(target),
            memory: WriteMemory::new(&task, siblings),
            task,
            metrics,
            siblings,
            recorder,
            bases,
            next_base: AtomicUsize::new(position),
        })
    }

    pub(super) fn writes_locally(&self) -> bool {
        (self.bases.iter()).all(|base| base.object_store.has_direct_local_paths())
    }

    pub(super) fn start_file(&self, bucket: Option<u32>, cache: usize) -> OpenFile {
        let turn = self.next_base.fetch_add(1, Ordering::Relaxed);
        let base = self.bases[turn % self.bases.len()].clone();
        OpenFile::start(
            &self.target,
            base,
            self.recorder.clone(),
            bucket,
            cache,
            &self.memory,
        )
    }
}
