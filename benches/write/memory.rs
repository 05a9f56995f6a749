//! What a streaming write adds to peak memory, at one and at ten times the rows, each in a process
//! of its own.

use std::process::Command;
use std::time::Instant;

use arrow::array::RecordBatchIterator;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_lance::InsertBuilder;
use lance_arrow::deepcopy::deep_copy_batch;

use super::{PART, PARTS, dealt_out, lineitem};

pub(super) const FLAG: &str = "--peak-memory";
/// The input repeats this much of `lineitem`, so that it takes little memory itself.
const SAMPLE_SCALE: f64 = 0.02;
/// So many partitions are written under [`MEMORY_LIMIT`].
const MANY_PARTS: i64 = 10_000;
const MEMORY_LIMIT: usize = 512_000_000;

pub(super) fn report(scale: f64) {
    println!(
        "\none stream of rows\n{:>10} {:>6} {:>8} {:>8} {:>9}",
        "partitions", "rows", "added MB", "seconds", "fragments"
    );
    let repeats = (scale / SAMPLE_SCALE).ceil() as usize;
    for (parts, times) in [(1, 1), (1, 10), (PARTS, 1), (PARTS, 10), (MANY_PARTS, 1)] {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args([FLAG, &parts.to_string(), &(times * repeats).to_string()]);
        let output = child.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        print!(
            "{parts:10} {times:5}x {}",
            String::from_utf8_lossy(&output.stdout)
        );
    }
}

pub(super) async fn measure(parts: i64, repeats: usize) {
    let (sample, folder) = (lineitem(SAMPLE_SCALE), tempfile::tempdir().unwrap());
    let (schema, count) = (sample[0].schema(), sample.len() * repeats);
    // Copied, or a writer that held on to its input would seem to hold nothing.
    let batches = sample.into_iter().cycle().take(count);
    let batches = batches.map(move |batch| deep_copy_batch(&dealt_out(&batch, parts)));
    let uri = folder.path().to_str().unwrap();
    let mut builder = InsertBuilder::new(uri).with_option("sync_writes", "false");
    if parts > 1 {
        builder = builder.with_option("partitioned_by", PART);
    }
    if parts == MANY_PARTS {
        let runtime = RuntimeEnvBuilder::new().with_memory_limit(MEMORY_LIMIT, 1.0);
        let context =
            SessionContext::new_with_config_rt(SessionConfig::new(), runtime.build_arc().unwrap());
        builder = builder.with_context(context.task_ctx());
    }
    // The generator keeps 300 MB of text.
    let (before, started) = (kilobytes("VmRSS:"), Instant::now());
    let written = builder
        .execute_stream(RecordBatchIterator::new(batches, schema))
        .await;
    let (seconds, fragments) = (
        started.elapsed().as_secs_f64(),
        written.unwrap().count_fragments(),
    );
    let peak = kilobytes("VmHWM:")
        .zip(before)
        .map(|(peak, before)| (peak - before) * 1024 / 1_000_000);
    let peak = peak.map_or("unknown".to_owned(), |peak| peak.to_string());
    println!("{peak:>8} {seconds:8.1} {fragments:9}");
}

/// Known only on Linux.
fn kilobytes(label: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let peak = status.lines().find_map(|line| line.strip_prefix(label))?;
    peak.split_whitespace().next()?.parse().ok()
}
