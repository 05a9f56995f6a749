//! The benchmark's tables in each format. They are generated once, into Cargo's target folder.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::{DataType, Field};
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterProperties;
use datafusion_lance::{Dataset, write_dataset};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::tpch_data::Batches;
use crate::worker::{python, vortex};

const BATCH_ROWS: i64 = 8000;
pub(crate) const LOG_ROWS: i64 = 10_000_000;
pub(crate) const EMBEDDING_ROWS: i64 = 200_000;

/// Who writes a table, each with their default settings. Parquet is compressed with Snappy, which
/// DataFusion reads faster than its own default.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Writer {
    Parquet,
    Ours,
    Lance,
    Pylance,
    Duckdb,
    Vortex,
}

pub(crate) fn folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join("bench-data")
        .join(name);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// The location of `table` as `writer` writes it.
pub(crate) async fn stored(
    folder: &Path,
    table: &str,
    writer: Writer,
    generate: impl FnOnce() -> Batches,
) -> String {
    let parquet = folder.join(format!("{table}.parquet"));
    if !parquet.exists() {
        let mut batches = generate().peekable();
        let settings = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .build();
        let schema = batches.peek().unwrap().schema();
        let mut file = ArrowWriter::try_new(
            File::create(folder.join("part")).unwrap(),
            schema,
            Some(settings),
        )
        .unwrap();
        batches.for_each(|batch| file.write(&batch).unwrap());
        file.close().unwrap();
        std::fs::rename(folder.join("part"), &parquet).unwrap();
    }
    let path = match writer {
        Writer::Parquet => parquet.clone(),
        Writer::Duckdb => parquet.with_extension("duckdb"),
        Writer::Vortex => parquet.with_extension("vortex"),
        _ => folder.join(format!("{table}-{writer:?}.lance")),
    };
    if !path.exists() {
        let scratch = tempfile::tempdir_in(folder).unwrap();
        let scratch = scratch.path().join(path.file_name().unwrap());
        let source =
            ParquetRecordBatchReaderBuilder::try_new(File::open(&parquet).unwrap()).unwrap();
        let (source, uri) = (
            source.with_batch_size(8192).build().unwrap(),
            scratch.to_str().unwrap(),
        );
        let convert = |program: &mut Command| {
            assert!(program.arg(&parquet).arg(uri).status().unwrap().success());
        };
        match writer {
            Writer::Ours => drop(write_dataset(source, uri, None).await.unwrap()),
            Writer::Lance | Writer::Parquet => {
                drop(Dataset::write(source, uri, None).await.unwrap())
            }
            Writer::Pylance => convert(&mut python("write_with_pylance.py")),
            Writer::Duckdb => convert(python("duckdb_worker.py").arg("--convert")),
            Writer::Vortex => convert(vortex().arg("--convert")),
        }
        std::fs::rename(&scratch, &path).unwrap();
    }
    path.to_str().unwrap().to_owned()
}

pub(crate) fn generated(
    rows: i64,
    mut batch: impl FnMut(&mut StdRng, std::ops::Range<i64>) -> RecordBatch + Send + 'static,
) -> Batches {
    let mut random = StdRng::seed_from_u64(0);
    Box::new(
        (0..rows / BATCH_ROWS)
            .map(move |at| batch(&mut random, at * BATCH_ROWS..(at + 1) * BATCH_ROWS)),
    )
}

/// A number below `count`. The low ones are far more common.
pub(crate) fn skewed(random: &mut StdRng, count: u32) -> u32 {
    (f64::from(count).powf(random.random()) as u32 - 1).min(count - 1)
}

/// Ten events a second from 2024-01-01, arriving a little out of order.
pub(crate) fn logs() -> Batches {
    generated(LOG_ROWS, |random, ids| {
        let levels = [
            "INFO", "INFO", "INFO", "INFO", "INFO", "INFO", "DEBUG", "DEBUG", "WARN", "ERROR",
        ];
        let mut texts = |text: &dyn Fn(&mut StdRng) -> Option<String>| -> ArrayRef {
            Arc::new(ids.clone().map(|_| text(random)).collect::<StringArray>())
        };
        let level = texts(&|random| levels.choose(random).map(|level| level.to_string()));
        let service = texts(&|random| Some(format!("service-{}", random.random_range(0..40))));
        let user = texts(&|random| {
            random
                .random_bool(0.7)
                .then(|| format!("user-{}", random.random_range(0..200_000)))
        });
        let path = texts(&|random| Some(format!("/api/v2/items/{}", random.random_range(0..5000))));
        let message = texts(&|random| Some(message(random)));
        let times = ids
            .clone()
            .map(|id| 1_704_067_200_000_000 + id * 100_000 + random.random_range(0..2_000_000));
        let ts = TimestampMicrosecondArray::from_iter_values(times.collect::<Vec<_>>());
        let latency: Int64Array = ids
            .clone()
            .map(|_| {
                random
                    .random_bool(0.9)
                    .then(|| random.random_range(0..1 << 40) >> 10)
            })
            .collect();
        let status: Int32Array = ids
            .map(|_| {
                [200, 200, 200, 200, 200, 204, 301, 404, 500]
                    .choose(random)
                    .copied()
            })
            .collect();
        let request =
            RecordBatch::try_from_iter([("path", path), ("status", Arc::new(status) as _)])
                .unwrap();
        let columns = [
            ("ts", Arc::new(ts) as ArrayRef),
            ("level", level),
            ("service", service),
            ("user_id", user),
            ("latency_ns", Arc::new(latency)),
            ("request", Arc::new(StructArray::from(request))),
            ("message", message),
        ];
        RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true)))
            .unwrap()
    })
}

/// About 130 bytes.
fn message(random: &mut StdRng) -> String {
    let words = [
        "request",
        "completed",
        "while",
        "reading",
        "upstream",
        "cache",
        "miss",
        "for",
        "tenant",
        "retrying",
        "after",
        "backoff",
        "connection",
        "pool",
        "checked",
        "out",
        "query",
        "planned",
        "in",
        "shard",
    ];
    let mut message = format!("trace={:016x}", random.random::<u64>());
    for _ in 0..random.random_range(8..24) {
        message.push(' ');
        message.push_str(if random.random_bool(0.001) {
            "timeout"
        } else {
            words.choose(random).unwrap()
        });
    }
    message
}

/// `key` is unique and scattered, so that only an index finds it quickly.
pub(crate) fn embeddings() -> Batches {
    generated(EMBEDDING_ROWS, |random, ids| {
        let floats = Float32Array::from_iter_values((0..BATCH_ROWS * 768).map(|_| random.random()));
        let item = Arc::new(Field::new("item", DataType::Float32, true));
        let columns: [(_, ArrayRef); 3] = [
            (
                "key",
                Arc::new(Int64Array::from_iter_values(
                    ids.clone().map(|id| id * 7919 % EMBEDDING_ROWS),
                )),
            ),
            (
                "category",
                Arc::new(Int32Array::from_iter_values(
                    ids.map(|_| random.random_range(0..100)),
                )),
            ),
            (
                "embedding",
                Arc::new(FixedSizeListArray::new(item, 768, Arc::new(floats), None)),
            ),
        ];
        RecordBatch::try_from_iter(columns).unwrap()
    })
}

/// The bytes of the file or folder at `path`.
pub(crate) fn size_on_disk(path: &Path) -> u64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.map(|it| size_on_disk(&it.unwrap().path())).sum(),
        Err(_) => std::fs::metadata(path).unwrap().len(),
    }
}
