//! Peak memory of a streaming write at one and at ten times the rows, each in a process of its own.

use std::process::Command;

use arrow::array::RecordBatchIterator;
use datafusion_lance::InsertBuilder;
use lance_arrow::deepcopy::deep_copy_batch;

use super::{PART, lineitem};

const CHILD: &str = "--peak-memory";
/// The input repeats this much of `lineitem`, so that it takes little memory itself.
const SAMPLE_SCALE: f64 = 0.02;

pub(super) fn report(scale: f64) {
    println!("\n{:24} {:>8} {:>8}", "peak memory, MB", "1x rows", "10x rows");
    let repeats = (scale / SAMPLE_SCALE).ceil() as usize;
    for layout in ["unpartitioned", "partitioned"] {
        let [once, tenfold] = [repeats, 10 * repeats].map(|repeats| {
            let mut child = Command::new(std::env::current_exe().unwrap());
            let output = child.args([CHILD, layout, &repeats.to_string()]).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8(output.stdout).unwrap()
        });
        println!("{layout:24} {once:>8} {tenfold:>8}");
    }
}

/// False unless this process was started by [`report`].
pub(super) async fn run_as_child(arguments: &[String]) -> bool {
    let [flag, layout, repeats] = arguments else {
        return false;
    };
    assert_eq!(flag, CHILD, "the arguments are [SCALE [ROUNDS]]");
    let (sample, folder) = (lineitem(SAMPLE_SCALE), tempfile::tempdir().unwrap());
    let (schema, count) = (sample[0].schema(), sample.len() * repeats.parse::<usize>().unwrap());
    // Copied, or a writer that held on to its input would seem to hold nothing.
    let batches = sample.into_iter().cycle().take(count).map(|batch| deep_copy_batch(&batch));
    let mut builder = InsertBuilder::new(folder.path().to_str().unwrap()).with_option("sync_writes", "false");
    if layout == "partitioned" {
        builder = builder.with_option("partitioned_by", PART);
    }
    builder.execute_stream(RecordBatchIterator::new(batches, schema)).await.unwrap();
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok());
    print!("{}", peak.map_or("(Linux only)".to_owned(), |kilobytes| (kilobytes / 1024).to_string()));
    true
}
