//! Groups the rows of each batch by key, copying as little as it can.
//!
//! A batch that is one group passes through untouched, a group whose rows are contiguous is a
//! slice of the batch, and only the remaining rows are gathered, all in one pass per column.
//! Within a group rows keep their order. String views become `Utf8`, in the same copy if there is one.

mod gather;
mod keys;
mod order;
mod text;
mod window;

use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{
    ArrowNativeType, DataType, Field, FieldRef, Schema, SchemaRef, ToByteSlice,
};
use datafusion::common::{Result, ScalarValue, exec_err};

use keys::GroupKeys;
pub(crate) use keys::too_many_partitions;
use order::{CountingSort, Span};
use window::Window;

const MAX_WINDOW_BYTES: usize = 24 << 20;

/// Groups a stream of batches. A key has the same group in all of them.
pub(crate) struct Grouper {
    keys: GroupKeys,
    sort: CountingSort,
    window: Window,
    window_bytes: usize,
}

/// The groups of one batch, or of several whose groups are all interleaved.
pub(crate) struct Grouped {
    pub(crate) batches: Vec<RecordBatch>,
    pub(crate) runs: Vec<Run>,
}

/// All the rows that a [`Grouped`] has of one group.
pub(crate) struct Run {
    pub(crate) group: usize,
    /// A position in [`Grouped::batches`].
    pub(crate) batch: usize,
    pub(crate) rows: Range<usize>,
}

impl Grouper {
    /// It gathers batches of up to `window_bytes` in all together.
    pub(crate) fn new(max_groups: usize, window_bytes: usize) -> Self {
        Self {
            keys: GroupKeys::new(max_groups),
            sort: CountingSort::default(),
            window: Window::default(),
            window_bytes: window_bytes.min(MAX_WINDOW_BYTES),
        }
    }

    /// The key of each group so far.
    pub(crate) fn keys(&self) -> &[Vec<ScalarValue>] {
        &self.keys.values
    }

    /// The size of the batches that wait to be gathered.
    pub(crate) fn buffered_bytes(&self) -> usize {
        self.window.bytes
    }

    /// Groups `batch`, of `bytes`, by `keys`, which have a value for each of its rows. If all its
    /// groups are interleaved, it may wait for later batches or for [`Self::flush`].
    pub(crate) fn push(
        &mut self,
        batch: &RecordBatch,
        bytes: usize,
        keys: &[ArrayRef],
    ) -> Result<Vec<Grouped>> {
        let rows = batch.num_rows();
        if u32::try_from(rows).is_err() {
            return exec_err!("a batch of {rows} rows is too large to partition");
        }
        let present = self.keys.find_groups(keys, &mut self.sort)?;
        let mut done = vec![];
        if present.iter().any(|(_, span)| span.is_contiguous()) {
            done.extend(self.flush()?);
            done.push(self.split(&cast_views(batch)?, &present)?);
        } else if rows > 0 {
            let views = (batch.columns().iter()).filter_map(|it| it.as_string_view_opt());
            let viewed: usize = views.map(|views| views.total_buffer_bytes_used()).sum();
            let bytes = bytes + viewed + rows * size_of::<u32>();
            if self.window.bytes + bytes > self.window_bytes {
                done.extend(self.flush()?);
            }
            self.add_to_window(batch, bytes, &present, &[]);
            if self.window.has_long_runs() || self.window.bytes >= self.window_bytes {
                done.extend(self.flush()?);
            }
        }
        Ok(done)
    }

    /// The groups of the batches that wait.
    pub(crate) fn flush(&mut self) -> Result<Option<Grouped>> {
        self.window.take()
    }

    /// Leaves the contiguous groups where they are in `batch`, and gathers the others. The window
    /// is empty.
    fn split(&mut self, batch: &RecordBatch, present: &[(usize, Span)]) -> Result<Grouped> {
        let (sliced, interleaved): (Vec<_>, Vec<_>) =
            present.iter().partition(|(_, span)| span.is_contiguous());
        let mut batches = vec![batch.clone()];
        if !interleaved.is_empty() {
            self.add_to_window(batch, 0, &interleaved, &sliced);
            batches.extend(self.flush()?.into_iter().flat_map(|it| it.batches));
        }
        let mut gathered = 0;
        let run = |&(group, span): &(usize, Span)| {
            let (batch, first) = match span.is_contiguous() {
                true => (0, span.first),
                false => {
                    gathered += span.rows;
                    (1, gathered - span.rows)
                }
            };
            let rows = first as usize..(first + span.rows) as usize;
            Run { group, batch, rows }
        };
        let runs = present.iter().map(run).collect();
        Ok(Grouped { batches, runs })
    }

    /// `wanted` and `others` are together the groups of `batch`.
    fn add_to_window(
        &mut self,
        batch: &RecordBatch,
        bytes: usize,
        wanted: &[(usize, Span)],
        others: &[(usize, Span)],
    ) {
        let spans = wanted.iter().chain(others).map(|(_, span)| span);
        let mut rows = self.sort.sorted(spans);
        rows.truncate(wanted.iter().map(|(_, span)| span.rows as usize).sum());
        let counts = wanted.iter().map(|(group, span)| (*group, span.rows));
        self.window.add(batch, bytes, rows, counts);
    }
}

/// Reads `values` in order, which is far faster than meeting each of their cache lines out of order.
fn prefetch<T: ArrowNativeType>(values: &[T]) {
    const CACHE_LINE: usize = 64;
    const STAYS_IN_CACHE: usize = 2 << 20;
    if size_of_val(values) <= STAYS_IN_CACHE {
        let lines = values.to_byte_slice().iter().step_by(CACHE_LINE);
        black_box(lines.fold(0, |all, byte| all ^ byte));
    }
}

fn without_views(schema: &Schema) -> SchemaRef {
    let stored = |field: &FieldRef| match field.data_type() {
        DataType::Utf8View => Arc::new(Field::clone(field).with_data_type(DataType::Utf8)),
        _ => Arc::clone(field),
    };
    let fields = Vec::from_iter(schema.fields().iter().map(stored));
    Arc::new(Schema::new_with_metadata(fields, schema.metadata.clone()))
}

fn cast_views(batch: &RecordBatch) -> Result<RecordBatch> {
    let stored = |column: &ArrayRef| match column.data_type() {
        DataType::Utf8View => cast(column, &DataType::Utf8),
        _ => Ok(Arc::clone(column)),
    };
    let columns = batch
        .columns()
        .iter()
        .map(stored)
        .collect::<Result<_, _>>()?;
    Ok(RecordBatch::try_new(
        without_views(batch.schema_ref()),
        columns,
    )?)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use arrow::array::{BinaryArray, Int32Array, MapArray, StringArray, UInt32Array};
    use arrow::compute::kernels::cmp;
    use arrow::compute::{concat_batches, filter_record_batch, take_record_batch};
    use arrow::datatypes::Int32Type;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// A batch whose large values start with their row number, and its groups by `keys`.
    fn split(keys: ArrayRef) -> (RecordBatch, Grouped) {
        let blobs =
            BinaryArray::from_iter_values((0..keys.len()).map(|row| vec![row as u8; 100_000]));
        let batch = RecordBatch::try_from_iter([("blob", Arc::new(blobs) as ArrayRef)]).unwrap();
        let mut grouped = Grouper::new(10, 0).push(&batch, 0, &[keys]).unwrap();
        (batch, grouped.remove(0))
    }

    /// For each group its row numbers, and whether its values are still where `batch` has them.
    fn groups((batch, grouped): (RecordBatch, Grouped)) -> Vec<(Vec<u8>, bool)> {
        let original = batch.column(0).as_binary::<i32>();
        let describe = |run: &Run| {
            let blobs = grouped.batches[run.batch].column(0).as_binary::<i32>();
            let blobs = || run.rows.clone().map(|row| blobs.value(row));
            let in_place = |blob: &[u8]| blob.as_ptr() == original.value(blob[0].into()).as_ptr();
            (blobs().map(|blob| blob[0]).collect(), blobs().all(in_place))
        };
        grouped.runs.iter().map(describe).collect()
    }

    fn numbers(keys: &[i32]) -> ArrayRef {
        Arc::new(Int32Array::from(keys.to_vec()))
    }

    #[test]
    fn only_interleaved_groups_are_copied() {
        let (batch, whole) = split(numbers(&[7, 7, 7]));
        assert!(Arc::ptr_eq(batch.column(0), whole.batches[0].column(0)));
        assert_eq!((whole.batches.len(), whole.runs[0].rows.clone()), (1, 0..3));

        assert_eq!(
            groups(split(numbers(&[2, 2, 1]))),
            [(vec![0, 1], true), (vec![2], true)]
        );

        let (batch, mixed) = split(numbers(&[1, 2, 3, 3, 2, 1, 1]));
        assert_eq!(mixed.batches[1].num_rows(), 5);
        let expected = [
            (vec![0, 5, 6], false),
            (vec![1, 4], false),
            (vec![2, 3], true),
        ];
        assert_eq!(groups((batch, mixed)), expected);
    }

    #[test]
    fn a_window_keeps_every_value_and_the_order_of_each_group() {
        use DataType::*;
        let mut random = StdRng::seed_from_u64(3);
        let mut number =
            |row| (row > 900 || random.random_bool(0.8)).then(|| random.random_range(0..100));
        let numbers: ArrayRef = Arc::new(Int32Array::from_iter((0..1500).map(&mut number)));
        let text = |longest: i32| {
            let text = |n: i32| format!("é{n}").repeat((n % longest) as usize);
            let rows = numbers.as_primitive::<Int32Type>().iter();
            Arc::new(StringArray::from_iter(rows.map(|n| n.map(text)))) as ArrayRef
        };
        let types = [
            Int8,
            Int16,
            Date32,
            Float64,
            Decimal128(9, 2),
            Boolean,
            LargeUtf8,
        ];
        let columns = types.iter().map(|to| cast(&numbers, to).unwrap());
        let views = [2, 8, 40].map(|longest| cast(&text(longest), &Utf8View).unwrap());
        let columns = columns.chain([2, 8, 40].map(text)).chain(views).enumerate();
        let all = RecordBatch::try_from_iter(columns.map(|(at, it)| (at.to_string(), it))).unwrap();
        // One batch in the middle has contiguous groups.
        let key = |row: i32| {
            if (600..750).contains(&row) {
                row / 50 % 5
            } else {
                row * row % 7
            }
        };
        let keys = Int32Array::from_iter_values((0..1500).map(key));

        let mut grouper = Grouper::new(10, 300_000);
        let (mut found, mut outputs) = (HashMap::<_, Vec<_>>::new(), 0);
        let mut keep = |grouped: Grouped| {
            outputs += 1;
            for Run { group, batch, rows } in grouped.runs {
                let rows = UInt32Array::from_iter_values(rows.map(|row| row as u32));
                let rows = take_record_batch(&grouped.batches[batch], &rows).unwrap();
                found.entry(group).or_default().push(rows);
            }
        };
        for start in (0..1500).step_by(100) {
            let keys: ArrayRef = Arc::new(keys.slice(start, 100));
            let done = grouper.push(&all.slice(start, 100), 80_000, &[keys]);
            done.unwrap().into_iter().for_each(&mut keep);
        }
        grouper.flush().unwrap().into_iter().for_each(&mut keep);
        assert_eq!(outputs, 6);
        let all = cast_views(&all).unwrap();
        for (group, key) in grouper.keys().iter().enumerate() {
            let found = concat_batches(all.schema_ref(), &found[&group]).unwrap();
            let has_key = cmp::eq(&keys, &key[0].to_scalar().unwrap()).unwrap();
            assert_eq!(found, filter_record_batch(&all, &has_key).unwrap());
        }
    }

    #[test]
    fn long_batches_keep_every_value_and_the_order_of_each_group() {
        let rows = 2 * window::BLOCK_ROWS as i32 + 1;
        let values = (0..2 * rows).map(|row| (row % 11 > 0).then_some(row));
        let values: ArrayRef = Arc::new(Int32Array::from_iter(values));
        let types = [
            DataType::Int64,
            DataType::Utf8,
            DataType::Utf8View,
            DataType::LargeUtf8,
        ];
        let columns = types.map(|to| (to.to_string(), cast(&values, &to).unwrap()));
        let all = RecordBatch::try_from_iter(columns).unwrap();
        // Some groups have no rows in some blocks.
        let keys = Int32Array::from_iter_values((0..2 * rows).map(|row| row % 5 + row / 7000));

        let mut grouper = Grouper::new(20, usize::MAX);
        for start in [0, rows as usize] {
            let keys: ArrayRef = Arc::new(keys.slice(start, rows as usize));
            let done = grouper.push(&all.slice(start, rows as usize), 0, &[keys]);
            assert!(done.unwrap().is_empty());
        }
        let Grouped { batches, runs } = grouper.flush().unwrap().unwrap();
        assert_eq!(batches[0].num_rows(), all.num_rows());
        let all = cast_views(&all).unwrap();
        for Run { group, batch, rows } in runs {
            let has_key = cmp::eq(&keys, &grouper.keys()[group][0].to_scalar().unwrap()).unwrap();
            let found = batches[batch].slice(rows.start, rows.len());
            assert_eq!(found, filter_record_batch(&all, &has_key).unwrap());
        }
    }

    struct Recorder(parking_lot::Mutex<Vec<String>>);

    impl log::Log for Recorder {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }

        fn log(&self, record: &log::Record) {
            self.0.lock().push(record.args().to_string());
        }

        fn flush(&self) {}
    }

    #[test]
    fn keys_that_the_kernels_lack_give_the_same_groups_and_say_so() {
        static LOG: Recorder = Recorder(parking_lot::Mutex::new(Vec::new()));
        log::set_logger(&LOG).unwrap();
        log::set_max_level(log::LevelFilter::Info);
        let keys = [1, 2, 3, 3, 2, 1];
        let offsets = Vec::from_iter(0..=6);
        let maps = MapArray::new_from_strings(["k"; 6].into_iter(), &numbers(&keys), &offsets);
        let maps: ArrayRef = Arc::new(maps.unwrap());
        assert_eq!(groups(split(maps)), groups(split(numbers(&keys))));
        let mut lines = LOG.0.lock().clone();
        lines.retain(|line| line.starts_with("partitioning row by row"));
        assert!(
            matches!(&lines[..], [line] if line.contains("Map")),
            "{lines:?}"
        );
    }
}
