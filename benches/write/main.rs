//! Write speed on TPC-H `lineitem`, as ratios to peers in one interleaved run.
//!
//! `cargo bench --bench write [-- SCALE [ROUNDS]]`

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod grouping_speed;
mod memory;
#[path = "../tpch_data.rs"]
#[allow(dead_code)]
mod tpch_data;

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{AsArray, Int64Array, RecordBatch, RecordBatchIterator};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use datafusion::catalog::MemTable;
use datafusion::prelude::SessionContext;
use datafusion_lance::{Dataset, InsertBuilder, LanceTableProvider};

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

const WRITERS: [(&str, Writer); 6] = [
    ("Lance's Dataset::write", Writer::Lance),
    ("Parquet COPY", Writer::Parquet),
    ("INSERT", Writer::Sql { sync: false, partitioned: false }),
    ("INSERT, synced", Writer::Sql { sync: true, partitioned: false }),
    ("INSERT, 64 partitions", Writer::Sql { sync: false, partitioned: true }),
    ("InsertBuilder", Writer::Builder),
];

#[tokio::main]
async fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    if memory::run_as_child(&arguments).await {
        return;
    }
    let scale = arguments.first().map_or(1.0, |scale| scale.parse().expect("SCALE is a number"));
    let rounds = arguments.get(1).map_or(5, |rounds| rounds.parse().expect("ROUNDS is a count"));
    let batches = lineitem(scale);
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    println!("lineitem at scale {scale}: {rows} rows, median of {rounds} rounds\n");

    let mut times = WRITERS.map(|_| vec![]);
    for _ in 0..rounds {
        for ((_, writer), times) in WRITERS.iter().zip(&mut times) {
            times.push(time(*writer, &batches, rows).await);
        }
    }
    let seconds = times.map(median);
    println!("{:24} {:>8} {:>9} {:>10}", "", "seconds", "vs Lance", "vs Parquet");
    for ((name, _), time) in WRITERS.iter().zip(seconds) {
        println!("{name:24} {time:8.2} {:8.2}x {:9.2}x", seconds[0] / time, seconds[1] / time);
    }
    println!("\n64 partitions at {:.2}x the unpartitioned rate\n", seconds[2] / seconds[4]);
    grouping_speed::report(&batches, rounds);
    drop(batches);
    memory::report(scale);
}

/// Strings are plain Utf8, which every writer stores without converting.
fn lineitem(scale: f64) -> Vec<RecordBatch> {
    let with_part = |batch: RecordBatch| {
        let keys = cast(&batch["l_partkey"], &DataType::Int64).unwrap();
        let parts: Int64Array = keys.as_primitive::<Int64Type>().unary(|key| key % PARTS);
        let (mut fields, mut columns) = (vec![], vec![]);
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let plain = match field.data_type() {
                DataType::Utf8View => DataType::Utf8,
                other => other.clone(),
            };
            columns.push(cast(column, &plain).unwrap());
            fields.push(Field::clone(field).with_data_type(plain));
        }
        fields.push(Field::new(PART, DataType::Int64, false));
        columns.push(Arc::new(parts));
        RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).unwrap()
    };
    tpch_data::table("lineitem", scale).into_iter().map(with_part).collect()
}

/// The seconds that `writer` takes, after checking that it wrote every row.
async fn time(writer: Writer, batches: &[RecordBatch], rows: usize) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    let (uri, schema) = (format!("{}/out", folder.path().display()), batches[0].schema());
    let context = SessionContext::new();
    let share = batches.len().div_ceil(context.copied_config().target_partitions());
    let source = MemTable::try_new(Arc::clone(&schema), batches.chunks(share).map(<[_]>::to_vec).collect());
    context.register_table("source", Arc::new(source.unwrap())).unwrap();
    let run = async |sql: &str| context.sql(sql).await.unwrap().collect().await.unwrap();

    let started = Instant::now();
    match writer {
        Writer::Lance => {
            let reader = RecordBatchIterator::new(Vec::from_iter(batches.iter().cloned().map(Ok)), schema);
            Dataset::write(reader, &uri, None).await.unwrap();
        }
        Writer::Parquet => drop(run(&format!("COPY source TO '{uri}/' STORED AS PARQUET")).await),
        Writer::Builder => {
            let builder = InsertBuilder::new(&uri).with_option("sync_writes", "false");
            builder.execute(batches.to_vec()).await.unwrap();
        }
        Writer::Sql { sync, partitioned } => {
            let mut builder = InsertBuilder::new(&uri).with_option("sync_writes", sync.to_string());
            if partitioned {
                builder = builder.with_option("partitioned_by", PART);
            }
            let empty = builder.execute(vec![RecordBatch::new_empty(schema)]).await.unwrap();
            context.register_table("t", Arc::new(LanceTableProvider::try_new(Arc::new(empty)).unwrap())).unwrap();
            run("INSERT INTO t SELECT * FROM source").await;
        }
    }
    let seconds = started.elapsed().as_secs_f64();
    let written = match writer {
        Writer::Parquet => context.read_parquet(format!("{uri}/"), Default::default()).await.unwrap().count().await.unwrap(),
        _ => Dataset::open(&uri).await.unwrap().count_rows(None).await.unwrap(),
    };
    assert_eq!(written, rows);
    seconds
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
