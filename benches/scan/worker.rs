//! One engine in a process of its own, which answers a line of JSON with another.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use clap::ValueEnum;
use datafusion::catalog::TableProvider;
use datafusion::common::runtime::SpawnedTask;
use datafusion::datasource::MemTable;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use datafusion_lance::{LanceTableProvider, SessionContextExt};
use futures::TryStreamExt;
use futures::future::try_join_all;
use lance::dataset::builder::DatasetBuilder;
use serde::{Deserialize, Serialize};

use crate::{remote, s3_server};

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum Engine {
    Ours,
    /// Ours, on a session without `install_lance`.
    OursPlain,
    Parquet,
    /// With `pushdown_filters` and `reorder_filters`.
    ParquetPushdown,
    Lance,
    /// With `LANCE_CPU_THREADS` set to the number of cores.
    LanceAllThreads,
    Memory,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub engine: Engine,
    /// Names and locations.
    pub tables: Vec<(String, String)>,
    pub cores: usize,
    pub s3_endpoint: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Request {
    sql: String,
    reading: Reading,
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
    /// The same for the same rows in any order.
    pub digest: u64,
    pub peak_megabytes: u64,
}

pub(crate) struct Worker {
    process: Child,
    replies: BufReader<ChildStdout>,
}

impl Worker {
    pub(crate) fn start(setup: &Setup) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .arg("--worker")
            .arg(serde_json::to_string(setup).unwrap());
        command
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env_remove("LANCE_CPU_THREADS");
        if setup.engine == Engine::LanceAllThreads {
            command.env("LANCE_CPU_THREADS", setup.cores.to_string());
        }
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut worker = Self {
            replies: BufReader::new(process.stdout.take().unwrap()),
            process,
        };
        // It says when its tables are open, so that it does not compete with another's query.
        worker.replies.read_line(&mut String::new()).unwrap();
        worker
    }

    pub(crate) fn ask(&mut self, sql: &str, reading: Reading) -> Reply {
        let request = serde_json::to_string(&Request {
            sql: sql.to_owned(),
            reading,
        })
        .unwrap();
        writeln!(self.process.stdin.as_mut().unwrap(), "{request}").unwrap();
        let mut reply = String::new();
        self.replies.read_line(&mut reply).unwrap();
        serde_json::from_str(&reply).unwrap_or_else(|_| panic!("an engine failed on {sql}"))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        self.process.wait().unwrap();
    }
}

pub(crate) fn serve(setup: &Setup) {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(setup.cores)
        .enable_all()
        .build()
        .unwrap();
    let started = Instant::now();
    let ctx = runtime.block_on(open(setup));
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

async fn open(setup: &Setup) -> SessionContext {
    let mut config = SessionConfig::new().with_target_partitions(setup.cores);
    let parquet = &mut config.options_mut().execution.parquet;
    parquet.pushdown_filters = setup.engine == Engine::ParquetPushdown;
    parquet.reorder_filters = parquet.pushdown_filters;
    let ctx = SessionContext::new_with_config(config);
    if setup.engine == Engine::Ours {
        ctx.install_lance().unwrap();
    }
    let options = setup
        .s3_endpoint
        .as_deref()
        .map(s3_server::storage_options)
        .unwrap_or_default();
    if let Some(endpoint) = &setup.s3_endpoint {
        remote::register_for_parquet(&ctx, endpoint);
    }
    for (name, location) in &setup.tables {
        let dataset = async || {
            let builder = DatasetBuilder::from_uri(location).with_storage_options(options.clone());
            Arc::new(builder.load().await.unwrap())
        };
        let parquet = async || {
            ctx.read_parquet(location, ParquetReadOptions::default())
                .await
                .unwrap()
        };
        let table: Arc<dyn TableProvider> = match setup.engine {
            Engine::Ours | Engine::OursPlain => {
                Arc::new(LanceTableProvider::try_new(dataset().await).unwrap())
            }
            Engine::Lance | Engine::LanceAllThreads => Arc::new(
                lance::datafusion::LanceTableProvider::new(dataset().await, false, false),
            ),
            Engine::Parquet | Engine::ParquetPushdown => {
                ctx.register_parquet(name, location, ParquetReadOptions::default())
                    .await
                    .unwrap();
                continue;
            }
            Engine::Memory => {
                let partitions = parquet().await.collect_partitioned().await.unwrap();
                let schema = partitions.iter().flatten().next().unwrap().schema();
                Arc::new(MemTable::try_new(schema, partitions).unwrap())
            }
        };
        ctx.register_table(name, table).unwrap();
    }
    ctx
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
    let mut reply = Reply::default();
    while let Some(batch) = batches.try_next().await.unwrap() {
        reply.rows += batch.num_rows();
        if reading == Reading::Digested {
            reply.digest = reply.digest.wrapping_add(digest(&batch));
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
