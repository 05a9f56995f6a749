//! `group_by_stream` beside Lance's own, on 4 million sorted rows in memory.
//!
//! Run with `cargo bench --bench group`. A number after `--` is another row count.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use datafusion::common::{ScalarValue, exec_err};
use datafusion::datasource::MemTable;
use datafusion::error::Result;
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};
use datafusion_lance::DataFrameExt as Ours;
use futures::{Stream, TryStreamExt};
use lance_datafusion::dataframe::DataFrameExt as Theirs;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BATCH_ROWS: i64 = 8192;
const ROUNDS: usize = 15;

#[tokio::main]
async fn main() -> Result<()> {
    let rows = std::env::args().find_map(|argument| argument.parse().ok());
    let rows: i64 = rows.unwrap_or(4_000_000);
    println!("| Groups | Ours (ms) | Lance's (ms) | Speed |\n|---|---|---|---|");
    for groups in [10, 10_000, 1_000_000] {
        let frame = sorted_rows(rows, groups.min(rows))?;
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let start = Instant::now();
            let our_answer = digest(Ours::group_by_stream(frame.clone(), &["key"]).await?).await?;
            ours.push(start.elapsed());

            let start = Instant::now();
            let answer = digest(Theirs::group_by_stream(frame.clone(), &["key"]).await?).await?;
            theirs.push(start.elapsed());

            if our_answer != answer {
                return exec_err!("the answers differ at {groups} groups");
            }
        }
        let (ours, theirs) = (median_ms(ours), median_ms(theirs));
        let speed = theirs / ours;
        println!("| {groups} | {ours:.2} | {theirs:.2} | {speed:.2}x |");
    }
    Ok(())
}

fn sorted_rows(rows: i64, groups: i64) -> Result<DataFrame> {
    let batch = |start: i64| {
        let ids = start..rows.min(start + BATCH_ROWS);
        let key = Int64Array::from_iter_values(ids.clone().map(|id| id * groups / rows));
        let price = Float64Array::from_iter_values(ids.clone().map(|id| id as f64 / 8.0));
        let name = StringArray::from_iter_values(ids.clone().map(|id| format!("item {id}")));
        RecordBatch::try_from_iter([
            ("key", Arc::new(key) as ArrayRef),
            ("id", Arc::new(Int64Array::from_iter_values(ids))),
            ("price", Arc::new(price)),
            ("name", Arc::new(name)),
        ])
    };
    let starts = (0..rows).step_by(BATCH_ROWS as usize);
    let batches = starts.map(batch).collect::<Result<Vec<_>, _>>()?;
    let table = MemTable::try_new(batch(0)?.schema(), vec![batches])?;
    // Lance's grouper would read two partitions in any order, and emit a group twice.
    let config = SessionConfig::new().with_target_partitions(1);
    SessionContext::new_with_config(config).read_table(Arc::new(table))
}

/// A number that depends on every key and on the size of its group.
async fn digest(
    mut groups: impl Stream<Item = Result<(Vec<ScalarValue>, Vec<RecordBatch>)>> + Unpin,
) -> Result<i64> {
    let mut digest = 0_i64;
    while let Some((key, batches)) = groups.try_next().await? {
        let [ScalarValue::Int64(Some(key))] = key[..] else {
            return exec_err!("unexpected key {key:?}");
        };
        let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
        digest = digest.wrapping_mul(31).wrapping_add(key ^ rows as i64);
    }
    Ok(digest)
}

fn median_ms(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e3
}
