//! The step that groups a batch's rows by partition, against doing that row by row.

#[path = "../../src/writer/partitioned/grouping/mod.rs"]
#[allow(dead_code, unused_imports)]
mod grouping;

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{cast, take_record_batch};
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;

use super::{PART, median, row_count};

/// Waking a second core takes milliseconds, so quick work is repeated for about this long.
const SHORTEST_SECONDS: f64 = 0.5;

type Way = fn(&[RecordBatch]) -> usize;

pub(super) fn report(whole: &[RecordBatch], rounds: usize) {
    let key = whole[0].num_columns() - 1;
    let projected =
        |columns: &[usize]| Vec::from_iter(whole.iter().map(|b| b.project(columns).unwrap()));
    let as_text = |batch: &RecordBatch| {
        RecordBatch::try_from_iter([(PART, cast(&batch[PART], &DataType::Utf8).unwrap())]).unwrap()
    };
    println!(
        "\n{:24} {:>10} {:>8} {:>9} {:>11} {:>11} {:>10}",
        "grouping", "row by row", "ours", "speed-up", "two threads", "baseline's", "plain copy"
    );
    for (name, batches) in [
        ("the key alone", projected(&[key])),
        ("the key and one column", projected(&[0, key])),
        ("the key as text", whole.iter().map(as_text).collect()),
        ("all 17 columns", whole.to_vec()),
    ] {
        let ways: [(Way, usize); 5] = [
            (row_by_row, 1),
            (row_by_row, 2),
            (with_kernels, 1),
            (with_kernels, 2),
            (plain_copy, 1),
        ];
        let passes = ways.map(|(way, _)| (SHORTEST_SECONDS / time(way, &batches, 1, 1)).ceil());
        let mut times = ways.map(|_| vec![]);
        for _ in 0..rounds {
            for (((way, threads), passes), times) in ways.iter().zip(passes).zip(&mut times) {
                times.push(time(*way, &batches, *threads, passes as usize));
            }
        }
        let [baseline, baseline_two, one, two, copy] = times.map(median);
        println!(
            "{name:24} {baseline:10.3} {one:8.3} {:8.1}x {:10.2}x {:10.2}x {copy:10.3}",
            baseline / one,
            one / two,
            baseline / baseline_two,
        );
    }
}

/// The seconds for one of `passes` over `batches`, of which each thread takes an equal share.
fn time(way: Way, batches: &[RecordBatch], threads: usize, passes: usize) -> f64 {
    let started = Instant::now();
    std::thread::scope(|scope| {
        for share in batches.chunks(batches.len().div_ceil(threads)) {
            scope.spawn(move || (0..passes).for_each(|_| assert_eq!(way(share), row_count(share))));
        }
    });
    started.elapsed().as_secs_f64() / passes as f64
}

/// Each way returns how many rows it has put out.
fn with_kernels(batches: &[RecordBatch]) -> usize {
    let mut grouper = grouping::Grouper::new(usize::MAX, usize::MAX);
    let rows = |grouped: grouping::Grouped| -> usize {
        let runs = black_box(grouped).runs;
        runs.iter().map(|run| run.rows.len()).sum()
    };
    let mut total = 0;
    for batch in batches {
        let (bytes, keys) = (batch.get_array_memory_size(), [Arc::clone(&batch[PART])]);
        let done = grouper.push(batch, bytes, &keys).unwrap();
        total += done.into_iter().map(rows).sum::<usize>();
    }
    total + grouper.flush().unwrap().map_or(0, rows)
}

/// A scalar key for each row, a list of rows for each key, and a `take` for each list.
fn row_by_row(batches: &[RecordBatch]) -> usize {
    let split = |batch: &RecordBatch| {
        let (keys, mut groups) = (&batch[PART], HashMap::<_, Vec<u32>>::new());
        for row in 0..batch.num_rows() {
            let key = vec![ScalarValue::try_from_array(keys, row).unwrap()];
            groups.entry(key).or_default().push(row as u32);
        }
        let groups = groups
            .into_values()
            .map(|rows| take_record_batch(batch, &UInt32Array::from(rows)).unwrap());
        let groups = black_box(Vec::from_iter(groups));
        groups.iter().map(RecordBatch::num_rows).sum::<usize>()
    };
    batches.iter().map(split).sum()
}

/// For scale: every byte is copied in order, to as much memory as the largest window has, and nothing
/// is grouped.
fn plain_copy(batches: &[RecordBatch]) -> usize {
    let mut window = Vec::with_capacity(24 << 20);
    for column in batches.iter().flat_map(RecordBatch::columns) {
        for buffer in column.to_data().buffers() {
            if window.len() + buffer.len() > window.capacity() {
                black_box(&mut window).clear();
            }
            window.extend_from_slice(buffer.as_slice());
        }
    }
    black_box(window);
    row_count(batches)
}
