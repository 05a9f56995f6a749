//! Groups the rows of each batch by key, copying as little as it can.
//!
//! A batch that is one group passes through untouched, a group whose rows are contiguous is a
//! slice of the batch, and only the remaining rows are gathered, all in one pass per column.
//! Within a group rows keep their order.
//!
//! This file depends on nothing else in the crate, so that the benchmark can include it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::{Field, Schema};
use arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, exec_err};
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;

/// Numbers the distinct keys of a stream of batches, in order of first appearance.
pub(crate) struct Grouper {
    max_groups: usize,
    index: Option<KeyIndex>,
    keys: Vec<Vec<ScalarValue>>,
    /// The group of each row of the current batch.
    groups: Vec<usize>,
    /// The rows of each group in the current batch. All are zero between batches.
    counts: Vec<u32>,
}

enum KeyIndex {
    Kernels(Box<dyn GroupValues>),
    Scalars(HashMap<Vec<ScalarValue>, usize>),
}

/// The groups of one batch.
pub(crate) struct Grouped {
    pub(crate) batches: Vec<RecordBatch>,
    pub(crate) runs: Vec<Run>,
}

/// All the rows that one batch has of one group.
pub(crate) struct Run {
    pub(crate) group: usize,
    /// A position in [`Grouped::batches`].
    pub(crate) batch: usize,
    pub(crate) rows: Range<usize>,
}

impl Grouper {
    pub(crate) fn new(max_groups: usize) -> Self {
        Self {
            max_groups,
            index: None,
            keys: vec![],
            groups: vec![],
            counts: vec![],
        }
    }

    /// The key of each group so far.
    pub(crate) fn keys(&self) -> &[Vec<ScalarValue>] {
        &self.keys
    }

    /// Groups `batch` by `keys`, which have a value for each of its rows.
    pub(crate) fn split(&mut self, batch: &RecordBatch, keys: &[ArrayRef]) -> Result<Grouped> {
        if u32::try_from(batch.num_rows()).is_err() {
            return exec_err!(
                "a batch of {} rows is too large to partition",
                batch.num_rows()
            );
        }
        let present = self.count_rows(keys)?;
        let order = self.rows_by_group(&present);
        // A group's rows ascend, so they are contiguous if they span no more than their number.
        let is_contiguous =
            |rows: &[u32]| (rows[rows.len() - 1] - rows[0]) as usize + 1 == rows.len();
        let (mut runs, mut gathered, mut start) = (Vec::with_capacity(present.len()), vec![], 0);
        for group in present {
            let end = std::mem::take(&mut self.counts[group]) as usize;
            let rows = &order[std::mem::replace(&mut start, end)..end];
            if self.keys[group].is_empty() {
                self.keys[group] = key_at(keys, rows[0] as usize)?;
            }
            let (batch, first) = if is_contiguous(rows) {
                (0, rows[0] as usize)
            } else {
                gathered.extend_from_slice(rows);
                (1, gathered.len() - rows.len())
            };
            let rows = first..first + rows.len();
            runs.push(Run { group, batch, rows });
        }
        let mut batches = vec![];
        if gathered.len() < order.len() {
            batches.push(batch.clone());
        } else {
            runs.iter_mut().for_each(|run| run.batch = 0);
        }
        if !gathered.is_empty() {
            batches.push(take_record_batch(batch, &UInt32Array::from(gathered))?);
        }
        Ok(Grouped { batches, runs })
    }

    /// Fills `groups` and `counts`, and returns the groups that have rows.
    fn count_rows(&mut self, keys: &[ArrayRef]) -> Result<Vec<usize>> {
        let index = match &mut self.index {
            Some(index) => index,
            none => none.insert(KeyIndex::for_keys(keys)?),
        };
        self.groups.clear();
        let count = index.intern(keys, &mut self.groups)?;
        if count > self.max_groups {
            return Err(too_many_partitions(self.max_groups));
        }
        self.counts.resize(count, 0);
        self.keys.resize(count, vec![]);
        let (counts, mut present) = (self.counts.as_mut_slice(), vec![]);
        for &group in &self.groups {
            if counts[group] == 0 {
                present.push(group);
            }
            counts[group] += 1;
        }
        Ok(present)
    }

    /// A counting sort of the batch's rows, after which `counts` says where each group's rows end.
    fn rows_by_group(&mut self, present: &[usize]) -> Vec<u32> {
        if let [_] = present {
            return Vec::from_iter(0..self.groups.len() as u32);
        }
        let (next, mut start) = (self.counts.as_mut_slice(), 0_u32);
        for &group in present {
            let rows = std::mem::replace(&mut next[group], start);
            start += rows;
        }
        let mut order = vec![0; self.groups.len()];
        for (row, &group) in self.groups.iter().enumerate() {
            order[next[group] as usize] = row as u32;
            next[group] += 1;
        }
        order
    }
}

pub(crate) fn too_many_partitions(limit: usize) -> datafusion::common::DataFusionError {
    exec_datafusion_err!(
        "this write has more than {limit} partitions; partition by columns with fewer values, \
         or raise the option max_partitions (SET lance.max_partitions)"
    )
}

impl KeyIndex {
    fn for_keys(keys: &[ArrayRef]) -> Result<Self> {
        let types = || keys.iter().map(|key| key.data_type().clone());
        if let Some(slow) =
            types().find(|key| !RowConverter::supports_fields(&[SortField::new(key.clone())]))
        {
            log::info!("partitioning row by row: Arrow's kernels cannot group keys of type {slow}");
            return Ok(Self::Scalars(HashMap::new()));
        }
        let fields: Vec<_> = types().map(|key| Field::new("key", key, true)).collect();
        Ok(Self::Kernels(new_group_values(
            Arc::new(Schema::new(fields)),
            &GroupOrdering::None,
        )?))
    }

    /// Gives each row's group, and returns the number of groups so far.
    fn intern(&mut self, keys: &[ArrayRef], groups: &mut Vec<usize>) -> Result<usize> {
        match self {
            Self::Kernels(values) => values.intern(keys, groups).map(|()| values.len()),
            Self::Scalars(known) => {
                for row in 0..keys.first().map_or(0, |key| key.len()) {
                    let next = known.len();
                    groups.push(*known.entry(key_at(keys, row)?).or_insert(next));
                }
                Ok(known.len())
            }
        }
    }
}

fn key_at(keys: &[ArrayRef], row: usize) -> Result<Vec<ScalarValue>> {
    // Compacted, a nested value no longer holds on to its batch.
    let value = |key: &ArrayRef| ScalarValue::try_from_array(key, row).map(ScalarValue::compacted);
    keys.iter().map(value).collect()
}

#[cfg(test)]
mod tests {
    use arrow::array::{Array, AsArray, BinaryArray, Int32Array, MapArray};

    use super::*;

    /// A batch whose large values start with their row number, and its groups by `keys`.
    fn split(keys: ArrayRef) -> (RecordBatch, Grouped) {
        let blobs =
            BinaryArray::from_iter_values((0..keys.len()).map(|row| vec![row as u8; 100_000]));
        let batch = RecordBatch::try_from_iter([("blob", Arc::new(blobs) as ArrayRef)]).unwrap();
        let grouped = Grouper::new(10).split(&batch, &[keys]).unwrap();
        (batch, grouped)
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
