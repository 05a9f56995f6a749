//! Writes streams of rows as staged fragments, sorted and partitioned as the table's layout asks.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use futures::TryStreamExt;
use lance_table::format::Fragment;

use super::addressed::AddressedRows;
use super::column_files::{UpdatedFragment, write_column_files};
use super::context::{RowIds, WriteContext, WriteMetrics};
use super::partitioned::write_partitioned;
use super::rolling::{PartitionId, RollingFileWriter};
use super::sort::sort_streams;
use super::streams::run_all;
use crate::transaction::{ColumnFile, Recorder, StagedFiles, Target};

pub(crate) struct FragmentWriter {
    context: Arc<WriteContext>,
}

impl FragmentWriter {
    pub(crate) async fn new(
        target: &Arc<Target>,
        staged: &StagedFiles,
        context: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> Result<Arc<Self>> {
        Self::one_of(0, 1, target, staged.recorder().clone(), context, metrics).await
    }

    /// The writer at `position` among `siblings` that run side by side.
    pub(crate) async fn one_of(
        position: usize,
        siblings: usize,
        target: &Arc<Target>,
        recorder: Recorder,
        context: Arc<TaskContext>,
        metrics: WriteMetrics,
    ) -> Result<Arc<Self>> {
        let context = WriteContext::new(position, siblings, target, recorder, context, metrics);
        let context = Arc::new(context.await?);
        Ok(Arc::new(Self { context }))
    }

    /// Writes `inputs`, which come from [`converted`](super::converted) or
    /// [`for_staging`](super::for_staging), and returns their fragments in input order.
    pub(crate) async fn run(
        self: Arc<Self>,
        inputs: Vec<SendableRecordBatchStream>,
        row_ids: RowIds,
    ) -> Result<Vec<Fragment>> {
        let context = &self.context;
        let inputs = sort_streams(inputs, &context.target.layout.order, &context.task)?;
        self.run_sorted(inputs, row_ids).await
    }

    /// Writes one file of the target's columns for each of the stored `fragments`, from their `new`
    /// values and the `old` ones of their other rows.
    pub(crate) async fn run_columns(
        &self,
        fragments: Vec<UpdatedFragment>,
        new: &AddressedRows,
        old: SendableRecordBatchStream,
    ) -> Result<Vec<ColumnFile>> {
        write_column_files(&self.context, fragments, new, old).await
    }

    /// Writes `input` in its order as files of `file_rows`, without regard to partitions. Its rows are
    /// all in `bucket`.
    pub(crate) async fn run_whole(
        &self,
        input: SendableRecordBatchStream,
        bucket: Option<u32>,
        file_rows: usize,
    ) -> Result<Vec<Fragment>> {
        let writer = RollingFileWriter::new(&self.context, self.context.siblings);
        let partition = PartitionId { group: 0, bucket };
        write_streams(vec![(input, writer.with_files_of(file_rows))], partition).await
    }

    /// Like [`Self::run`], for rows that are already in the table's order.
    pub(crate) async fn run_sorted(
        &self,
        inputs: Vec<SendableRecordBatchStream>,
        row_ids: RowIds,
    ) -> Result<Vec<Fragment>> {
        let context = &self.context;
        if context.target.layout.is_partitioned() || row_ids == RowIds::Mixed {
            return write_partitioned(context, inputs, row_ids).await;
        }
        let writers = inputs.len() * context.siblings;
        let with_writer = |input| (input, RollingFileWriter::new(context, writers));
        write_streams(
            inputs.into_iter().map(with_writer).collect(),
            PartitionId::default(),
        )
        .await
    }
}

/// Each stream goes to its writer on a task of its own.
async fn write_streams(
    streams: Vec<(SendableRecordBatchStream, RollingFileWriter)>,
    partition: PartitionId,
) -> Result<Vec<Fragment>> {
    let written = run_all(
        streams
            .into_iter()
            .map(|(mut input, mut writer)| async move {
                while let Some(batch) = input.try_next().await? {
                    writer.push(partition, batch).await?;
                }
                writer.finish().await
            }),
    );
    let written = written.await?.into_iter().flatten();
    Ok(written.map(|(_, fragment)| fragment).collect())
}
