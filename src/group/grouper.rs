//! Cuts a sorted stream of batches into groups.
//!
//! Finding the boundaries, dropping the key columns and counting memory are done once for each
//! batch. A group then costs one comparison, its key and one slice.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use arrow::array::{ArrayData, ArrayRef, RecordBatch};
use arrow::compute::partition;
use arrow::datatypes::SchemaRef;
use datafusion::common::{ScalarValue, exec_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::{Stream, StreamExt};

use super::order::{KeyChange, KeyComparator, KeyOrder};

type Group = (Vec<ScalarValue>, Vec<RecordBatch>);

/// The stream that [`group_by_stream`](crate::DataFrameExt::group_by_stream) returns.
///
/// Each item is a key and its rows, in input order and without the key columns. The batches are
/// slices of the input's. Only the group being gathered is kept, and it counts in the session's
/// memory pool. The stream ends after its first error.
pub struct BatchStreamGrouper {
    schema: SchemaRef,
    /// Dropped at the end or at an error, which stops the query and frees its memory.
    running: Option<Running>,
}

impl BatchStreamGrouper {
    pub(super) fn try_new(
        input: SendableRecordBatchStream,
        key_columns: Vec<usize>,
        reservation: MemoryReservation,
    ) -> Result<Self> {
        let all_columns = 0..input.schema().fields().len();
        let value_columns: Vec<_> = all_columns.filter(|i| !key_columns.contains(i)).collect();
        let schema = Arc::new(input.schema().project(&value_columns)?);
        let running = Some(Running {
            input,
            order: KeyOrder::new(key_columns.len()),
            key_columns,
            value_columns,
            batch: None,
            group: None,
            memory: GroupMemory {
                reservation,
                addresses: HashSet::new(),
            },
        });
        Ok(Self { schema, running })
    }

    /// The schema of the groups' batches: the input's, without the key columns.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }
}

impl Stream for BatchStreamGrouper {
    type Item = Result<(Vec<ScalarValue>, Vec<RecordBatch>)>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(running) = &mut self.running else {
            return Poll::Ready(None);
        };
        let item = match ready!(running.poll_group(cx)) {
            Ok(Some(group)) => return Poll::Ready(Some(Ok(group))),
            Ok(None) => running.group.take().map(Ok),
            Err(error) => Some(Err(error)),
        };
        self.running = None;
        Poll::Ready(item)
    }
}

impl fmt::Debug for BatchStreamGrouper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchStreamGrouper")
            .field("schema", &self.schema)
            .finish_non_exhaustive()
    }
}

struct Running {
    input: SendableRecordBatchStream,
    key_columns: Vec<usize>,
    value_columns: Vec<usize>,
    order: KeyOrder,
    batch: Option<SplitBatch>,
    /// The group being gathered. It is complete once another key or the end has been seen.
    group: Option<Group>,
    memory: GroupMemory,
}

/// A batch with at least one row, and the runs of equal keys that have not been taken from it.
struct SplitBatch {
    keys: Vec<ArrayRef>,
    values: RecordBatch,
    comparator: KeyComparator,
    runs: std::vec::IntoIter<Range<usize>>,
}

impl Running {
    /// The next complete group. `None` is the end of the input; the last group is then in `group`.
    fn poll_group(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Group>>> {
        loop {
            let complete = if let Some(batch) = &mut self.batch
                && let Some(run) = batch.runs.next()
            {
                let change = self
                    .order
                    .advance(&batch.comparator, run.start - 1, run.start);
                self.take_run(run, change)?
            } else {
                match ready!(self.input.poll_next_unpin(cx)).transpose()? {
                    Some(batch) if batch.num_rows() == 0 => None,
                    Some(batch) => self.start_batch(&batch)?,
                    None => return Poll::Ready(Ok(None)),
                }
            };
            if complete.is_some() {
                return Poll::Ready(Ok(complete));
            }
        }
    }

    /// Makes `batch` the current one and takes its first run.
    fn start_batch(&mut self, batch: &RecordBatch) -> Result<Option<Group>> {
        let keys = batch.project(&self.key_columns)?.columns().to_vec();
        let change = match &self.batch {
            Some(previous) => {
                let across = KeyComparator::try_new(&previous.keys, &keys)?;
                self.order
                    .advance(&across, previous.values.num_rows() - 1, 0)
            }
            None => KeyChange::Next,
        };
        let mut runs = match keys.iter().all(is_constant) {
            true => Vec::new().into_iter(),
            false => partition(&keys)?.ranges().into_iter(),
        };
        let first_run = runs.next().unwrap_or(0..batch.num_rows());
        let values = batch.project(&self.value_columns)?;
        if change == KeyChange::Next {
            self.memory.clear();
        }
        self.memory.add(&values)?;
        self.batch = Some(SplitBatch {
            comparator: KeyComparator::try_new(&keys, &keys)?,
            keys,
            values,
            runs,
        });
        self.take_run(first_run, change)
    }

    /// Adds a run of the current batch to its group, and returns the group that this completes.
    fn take_run(&mut self, run: Range<usize>, change: KeyChange) -> Result<Option<Group>> {
        let Some(batch) = &self.batch else {
            return Ok(None);
        };
        let rows = batch.values.slice(run.start, run.len());
        if let (KeyChange::Same, Some((_, batches))) = (&change, &mut self.group) {
            batches.push(rows);
            return Ok(None);
        }
        let mut key = Vec::with_capacity(batch.keys.len());
        for column in &batch.keys {
            key.push(ScalarValue::try_from_array(column, run.start)?);
        }
        if change == KeyChange::OutOfOrder {
            return Err(self.out_of_order(&key));
        }
        let complete = self.group.replace((key, vec![rows]));
        if run.start > 0 && complete.as_ref().is_some_and(|(_, rows)| rows.len() > 1) {
            // Only the completed group used the earlier batches, so they no longer count.
            self.memory.clear();
            self.memory.add(&batch.values)?;
        }
        Ok(complete)
    }

    #[cold]
    fn out_of_order(&self, key: &[ScalarValue]) -> DataFusionError {
        let schema = self.input.schema();
        let describe = |key: &[ScalarValue]| {
            let columns = self.key_columns.iter().zip(key);
            let parts = columns.map(|(i, value)| format!("{} = {value}", schema.field(*i).name()));
            parts.collect::<Vec<_>>().join(", ")
        };
        let previous = self.group.as_ref().map_or(&[][..], |(key, _)| key);
        exec_datafusion_err!(
            "group_by_stream needs input that is sorted by its key, but ({}) came after ({}); \
             sort the DataFrame by these columns first",
            describe(key),
            describe(previous)
        )
    }
}

/// Whether `column` is known to have one value, as in most batches of a large group. Comparing its
/// bytes is far cheaper than finding where values change.
fn is_constant(column: &ArrayRef) -> bool {
    let Some(width) = column.data_type().primitive_width() else {
        return false;
    };
    let data = column.to_data();
    let bytes = &data.buffers()[0][data.offset() * width..][..data.len() * width];
    let shifted = bytes.len() - width;
    data.null_count() == 0
        && bytes[..width] == bytes[shifted..]
        && bytes[width..] == bytes[..shifted]
}

/// Counts the buffers that the current group keeps alive, each once however many slices share it.
struct GroupMemory {
    reservation: MemoryReservation,
    addresses: HashSet<usize>,
}

impl GroupMemory {
    fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let columns = batch.columns().iter();
        let bytes = columns.map(|c| self.new_bytes(&c.to_data())).sum();
        self.reservation.try_grow(bytes)
    }

    fn new_bytes(&mut self, array: &ArrayData) -> usize {
        let nulls = array.nulls().map(|nulls| nulls.buffer());
        let own: usize = (array.buffers().iter().chain(nulls))
            .filter(|buffer| self.addresses.insert(buffer.data_ptr().addr().get()))
            .map(|buffer| buffer.capacity().max(buffer.len()))
            .sum();
        let children = array.child_data().iter();
        own + children.map(|child| self.new_bytes(child)).sum::<usize>()
    }

    fn clear(&mut self) {
        self.addresses.clear();
        self.reservation.free();
    }
}
