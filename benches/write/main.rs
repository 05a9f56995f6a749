//! Write speed on TPC-H `lineitem`, as ratios to peers in one interleaved run.
//!
//! `cargo bench --bench write [-- SCALE [ROUNDS [speed|memory]]]`

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod memory;
#[path = "../tpch_data.rs"]
#[allow(dead_code, unreachable_pub)]
mod tpch_data;
mod tuned_lance;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, RecordBatchIterator};
use arrow::datatypes::Int64Type;
use datafusion::catalog::MemTable;
use datafusion::prelude::SessionContext;
use datafusion_lance::{Dataset, InsertBuilder, LanceTableProvider};

use tuned_lance::TunedLance;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// An added column that deals the rows out to this many interleaved partitions.
const PART: &str = "part";
const PARTS: i64 = 64;

#[derive(Clone, Copy)]
enum Writer {
    Lance,
    Parquet,
    Builder,
    Sql { sync: bool, partitioned: bool },
}

/// `None` is Lance in a process of its own.
const WRITERS: [(&str, Option<Writer>); 7] = [
    ("Dataset::write", Some(Writer::Lance)),
    ("Dataset::write, tuned", None),
    ("Parquet COPY, zstd", Some(Writer::Parquet)),
    ("INSERT", insert(false, false)),
    ("INSERT, synced", insert(true, false)),
    ("INSERT, 64 partitions", insert(false, true)),
    ("InsertBuilder", Some(Writer::Builder)),
];

const fn insert(sync: bool, partitioned: bool) -> Option<Writer> {
    Some(Writer::Sql { sync, partitioned })
}

/// Seconds, and bytes stored.
type Measured = (f64, u64);

#[tokio::main]
async fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|given| given != "--bench"));
    let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
    match arguments[..] {
        [tuned_lance::FLAG, scale] => return tuned_lance::serve(scale.parse().unwrap()).await,
        [memory::FLAG, parts, repeats] => {
            return memory::measure(parts.parse().unwrap(), repeats.parse().unwrap()).await;
        }
        _ => {}
    }
    let scale = (arguments.first()).map_or(1.0, |scale| scale.parse().expect("SCALE is a number"));
    let rounds = (arguments.get(1)).map_or(5, |rounds| rounds.parse().expect("ROUNDS is a count"));
    let wanted = |part: &str| arguments.get(2).is_none_or(|only| *only == part);
    if wanted("speed") {
        let batches = lineitem(scale);
        println!(
            "lineitem at scale {scale}: {} rows, median of {rounds} rounds",
            row_count(&batches)
        );
        report_speed(&batches, scale, rounds).await;
    }
    if wanted("memory") {
        memory::report(scale);
    }
}

async fn report_speed(batches: &[RecordBatch], scale: f64, rounds: usize) {
    let mut tuned = TunedLance::start(scale);
    let (mut times, mut sizes) = (WRITERS.map(|_| vec![]), WRITERS.map(|_| 0));
    for _ in 0..rounds {
        for (position, (_, writer)) in WRITERS.iter().enumerate() {
            let (seconds, bytes) = match writer {
                Some(writer) => measure(*writer, batches).await,
                None => tuned.measure(),
            };
            times[position].push(seconds);
            sizes[position] = bytes / 1_000_000;
        }
    }
    let seconds = times.map(median);
    let [lance, tuned, parquet, ..] = seconds;
    println!(
        "\n{:24} {:>8} {:>5} {:>16} {:>10}",
        "", "seconds", "MB", "vs faster Lance", "vs Parquet"
    );
    for (((name, _), time), size) in WRITERS.iter().zip(seconds).zip(sizes) {
        let ratios = (lance.min(tuned) / time, parquet / time);
        println!(
            "{name:24} {time:8.2} {size:5} {:15.2}x {:9.2}x",
            ratios.0, ratios.1
        );
    }
}

fn lineitem(scale: f64) -> Vec<RecordBatch> {
    let batches = tpch_data::batches("lineitem", scale);
    batches.map(|batch| dealt_out(&batch, PARTS)).collect()
}

/// `batch` with [`PART`] as its last column, which spreads its rows over `parts` values at random.
fn dealt_out(batch: &RecordBatch, parts: i64) -> RecordBatch {
    let keys = |name: &'static str| batch[name].as_primitive::<Int64Type>().values().iter();
    let keys = keys("l_partkey").zip(keys("l_orderkey"));
    let part = keys.map(|(part, order)| (part * 7 + order) % parts);
    let part: ArrayRef = Arc::new(Int64Array::from_iter_values(part));
    let names = batch
        .schema_ref()
        .fields()
        .iter()
        .map(|field| field.name().as_str());
    let columns = names.zip(batch.columns().iter().cloned());
    let columns = columns
        .filter(|(name, _)| *name != PART)
        .chain([(PART, part)]);
    RecordBatch::try_from_iter(columns).unwrap()
}

fn row_count(batches: &[RecordBatch]) -> usize {
    batches.iter().map(RecordBatch::num_rows).sum()
}

/// Times `writer`, and checks that it wrote every row.
async fn measure(writer: Writer, batches: &[RecordBatch]) -> Measured {
    let folder = tempfile::tempdir().unwrap();
    let (uri, schema) = (
        format!("{}/out", folder.path().display()),
        batches[0].schema(),
    );
    let context = SessionContext::new();
    let share = batches
        .len()
        .div_ceil(context.copied_config().target_partitions());
    let source = MemTable::try_new(
        Arc::clone(&schema),
        batches.chunks(share).map(<[_]>::to_vec).collect(),
    );
    context
        .register_table("source", Arc::new(source.unwrap()))
        .unwrap();
    let run = async |sql: &str| context.sql(sql).await.unwrap().collect().await.unwrap();

    let started = Instant::now();
    match writer {
        Writer::Lance => {
            let reader =
                RecordBatchIterator::new(Vec::from_iter(batches.iter().cloned().map(Ok)), schema);
            Dataset::write(reader, &uri, None).await.unwrap();
        }
        Writer::Parquet => {
            // DataFusion's default, spelled out because the published figures name it.
            let format = "STORED AS PARQUET OPTIONS (compression 'zstd(3)')";
            run(&format!("COPY source TO '{uri}/' {format}")).await;
        }
        Writer::Builder => {
            let builder = InsertBuilder::new(&uri).with_option("sync_writes", "false");
            builder.execute(batches.to_vec()).await.unwrap();
        }
        Writer::Sql { sync, partitioned } => {
            let mut builder = InsertBuilder::new(&uri).with_option("sync_writes", sync.to_string());
            if partitioned {
                builder = builder.with_option("partitioned_by", PART);
            }
            let empty = builder
                .execute(vec![RecordBatch::new_empty(schema)])
                .await
                .unwrap();
            context
                .register_table(
                    "t",
                    Arc::new(LanceTableProvider::try_new(Arc::new(empty)).unwrap()),
                )
                .unwrap();
            run("INSERT INTO t SELECT * FROM source").await;
        }
    }
    let seconds = started.elapsed().as_secs_f64();
    let written = match writer {
        Writer::Parquet => context
            .read_parquet(format!("{uri}/"), Default::default())
            .await
            .unwrap()
            .count()
            .await
            .unwrap(),
        _ => Dataset::open(&uri)
            .await
            .unwrap()
            .count_rows(None)
            .await
            .unwrap(),
    };
    assert_eq!(written, row_count(batches));
    (seconds, stored_bytes(folder.path()))
}

fn stored_bytes(path: &Path) -> u64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries
            .map(|entry| stored_bytes(&entry.unwrap().path()))
            .sum(),
        Err(_) => path.metadata().unwrap().len(),
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
