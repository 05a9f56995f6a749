//! The step that groups a batch's rows by partition, against doing that row by row.

#[path = "../../src/write/grouping/mod.rs"]
#[allow(dead_code, unused_imports)]
mod grouping;

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use datafusion::common::ScalarValue;

use super::{PART, median};

pub(super) fn report(whole: &[RecordBatch], rounds: usize) {
    let key = whole[0].num_columns() - 1;
    let projected =
        |columns: &[usize]| Vec::from_iter(whole.iter().map(|b| b.project(columns).unwrap()));
    let (alone, narrow) = (projected(&[key]), projected(&[0, key]));
    println!(
        "\n{:24} {:>10} {:>8} {:>9} {:>11}",
        "grouping", "row by row", "ours", "speed-up", "two threads"
    );
    for (name, batches) in [
        ("the key alone", &alone[..]),
        ("the key and one column", &narrow[..]),
        ("all 17 columns", whole),
    ] {
        let (first, second) = batches.split_at(batches.len() / 2);
        let on_two_threads = || {
            std::thread::scope(|scope| {
                let other = scope.spawn(|| with_kernels(first));
                with_kernels(second) + other.join().unwrap()
            })
        };
        let ways: [&dyn Fn() -> usize; 3] = [
            &|| row_by_row(batches),
            &|| with_kernels(batches),
            &on_two_threads,
        ];
        let (mut times, mut rows) = ([const { vec![] }; 3], vec![]);
        for _ in 0..rounds {
            for (way, times) in ways.iter().zip(&mut times) {
                let started = Instant::now();
                rows.push(way());
                times.push(started.elapsed().as_secs_f64());
            }
        }
        assert!(rows.iter().all(|count| *count == rows[0]));
        let [baseline, one, two] = times.map(median);
        println!(
            "{name:24} {baseline:10.3} {one:8.3} {:8.1}x {:10.2}x",
            baseline / one,
            one / two
        );
    }
}

/// Both ways return how many rows their groups have in all.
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
