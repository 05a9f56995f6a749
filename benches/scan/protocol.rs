//! How a worker answers: a line of JSON for each line of JSON, after a first line that says "ready".

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    pub sql: String,
    pub reading: Reading,
}

/// What becomes of a query's batches.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reading {
    /// One task takes those of all partitions.
    Merged,
    /// The same, and it works out their digest.
    Digested,
    /// Each partition has a task that takes them, as an operator above the scan would.
    ByPartition,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Reply {
    pub millis: f64,
    /// How long opening the tables took.
    pub open_millis: f64,
    pub rows: usize,
    /// The same for the same rows in any order. DuckDB gives none, because its types differ.
    pub digest: Option<u64>,
    pub peak_megabytes: u64,
}

pub(crate) fn serve(cores: usize, open: impl Future<Output = SessionContext>) {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores)
        .enable_all()
        .build()
        .unwrap();
    let started = Instant::now();
    let ctx = runtime.block_on(open);
    let open_millis = started.elapsed().as_secs_f64() * 1e3;
    println!("ready");
    for line in std::io::stdin().lines() {
        let (ctx, request) = (ctx.clone(), serde_json::from_str(&line.unwrap()).unwrap());
        // On the runtime's own threads, so that a query has no more of them than there are cores.
        let reply = runtime
            .block_on(runtime.spawn(answer(ctx, request)))
            .unwrap();
        println!(
            "{}",
            serde_json::to_string(&Reply {
                open_millis,
                ..reply
            })
            .unwrap()
        );
    }
}

async fn answer(ctx: SessionContext, request: Request) -> Reply {
    let started = Instant::now();
    let frame = ctx.sql(&request.sql).await.unwrap();
    let reply = match request.reading {
        Reading::ByPartition => {
            let streams = frame.execute_stream_partitioned().await.unwrap();
            let tasks = streams
                .into_iter()
                .map(|batches| SpawnedTask::spawn(drain(batches, request.reading)));
            let replies = try_join_all(tasks).await.unwrap();
            Reply {
                rows: replies.iter().map(|reply| reply.rows).sum(),
                ..Reply::default()
            }
        }
        merged => drain(frame.execute_stream().await.unwrap(), merged).await,
    };
    Reply {
        millis: started.elapsed().as_secs_f64() * 1e3,
        peak_megabytes: peak_megabytes(),
        ..reply
    }
}

async fn drain(mut batches: SendableRecordBatchStream, reading: Reading) -> Reply {
    let mut reply = Reply {
        digest: Some(0),
        ..Reply::default()
    };
    while let Some(batch) = batches.try_next().await.unwrap() {
        reply.rows += batch.num_rows();
        if reading == Reading::Digested {
            reply.digest = reply.digest.map(|sum| sum.wrapping_add(digest(&batch)));
        }
    }
    reply
}

fn digest(batch: &RecordBatch) -> u64 {
    let columns = batch
        .columns()
        .iter()
        .map(|column| match column.data_type() {
            // Sums of floats depend on their order in the last digits.
            DataType::Float64 => cast(column, &DataType::Float32).unwrap(),
            _ => Arc::clone(column),
        });
    let columns: Vec<_> = columns.collect();
    let fields = columns
        .iter()
        .map(|column| SortField::new(column.data_type().clone()));
    let rows = RowConverter::new(fields.collect())
        .unwrap()
        .convert_columns(&columns)
        .unwrap();
    rows.iter().fold(0, |sum: u64, row| {
        let mut hasher = DefaultHasher::new();
        row.hash(&mut hasher);
        sum.wrapping_add(hasher.finish())
    })
}

/// Zero where there is no `/proc`.
fn peak_megabytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    peak.map_or(0, |kilobytes| kilobytes.parse::<u64>().unwrap() / 1024)
}
