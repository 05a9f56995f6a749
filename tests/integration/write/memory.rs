//! What a write buffers is counted in the memory pool, and gives way when the pool is full.

use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, ListArray, RecordBatch};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, Int64Type};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryConsumer, MemoryPool, UnboundedMemoryPool,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::SessionContext;
use datafusion_lance::InsertBuilder;
use parking_lot::Mutex;

use super::scratch::*;

const BATCHES: i64 = 24;
const BATCH_ROWS: i64 = 8192;
/// Three columns of 64-bit values. The offsets of the list are left out.
const BATCH_BYTES: usize = 3 * 8 * BATCH_ROWS as usize;
const INPUT_BYTES: usize = BATCHES as usize * BATCH_BYTES;
const MIB: usize = 1 << 20;

/// Options that send rows through the page encoder, Lance's writer, the grouping window and the
/// partition buffer.
const WRITES: [(&str, &str); 4] = [
    ("data_storage_version", "2.2"),
    ("data_storage_version", "2.1"),
    ("partitioned_by", "p"),
    ("partitioned_by", "run"),
];

/// `p` interleaves 64 partitions, `run` is the same throughout, and Lance encodes `items`.
fn rows(number: i64) -> RecordBatch {
    let ids = number * BATCH_ROWS..(number + 1) * BATCH_ROWS;
    let column =
        |value: fn(i64) -> i64| Arc::new(Int64Array::from(Vec::from_iter(ids.clone().map(value))));
    let items = ListArray::new(
        Arc::new(Field::new_list_field(DataType::Int64, true)),
        OffsetBuffer::from_lengths(vec![1; BATCH_ROWS as usize]),
        column(|id| id),
        None,
    );
    batch([
        ("p", column(|id| id % 64) as _),
        ("run", column(|_| 7) as _),
        ("items", Arc::new(items) as _),
    ])
}

fn value_buffers(batch: &RecordBatch) -> [Buffer; 3] {
    let items = batch["items"].as_list::<i32>().values();
    [&batch["p"], &batch["run"], items]
        .map(|column| column.as_primitive::<Int64Type>().values().inner().clone())
}

fn session_with(pool: &Arc<dyn MemoryPool>) -> SessionContext {
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(Arc::clone(pool));
    session_on(runtime.build_arc().unwrap())
}

/// The state of a write at a moment when it asks for a batch.
#[derive(Debug, Clone, Copy)]
struct Sample {
    /// What the write has added to the pool.
    reserved: usize,
    /// The bytes of earlier batches that it still keeps alive.
    retained: usize,
}

async fn sampled_write(
    uri: &str,
    (option, value): (&str, &str),
    pool: &Arc<dyn MemoryPool>,
) -> Vec<Sample> {
    let (samples, before) = (Arc::new(Mutex::new(vec![])), pool.reserved());
    let (recorded, observed) = (Arc::clone(&samples), Arc::clone(pool));
    let mut given = Vec::<Buffer>::new();
    let batches = (0..BATCHES).map(move |number| {
        // In this order, a page that is written between the two reads cannot look uncounted.
        let reserved = observed.reserved() - before;
        let alive = given.iter().filter(|buffer| buffer.strong_count() > 1);
        let retained = alive.map(Buffer::len).sum();
        recorded.lock().push(Sample { reserved, retained });
        let batch = rows(number);
        given.extend(value_buffers(&batch));
        Ok(batch)
    });
    let input: SendableRecordBatchStream = Box::pin(RecordBatchStreamAdapter::new(
        rows(0).schema(),
        futures::stream::iter(batches),
    ));
    let builder = InsertBuilder::new(uri)
        .with_option(option, value)
        .with_option("sync_writes", "false")
        .with_context(session_with(pool).task_ctx());
    let written = builder.execute_stream(input).await.unwrap();
    let count = written.count_rows(None).await.unwrap();
    assert_eq!(count as i64, BATCHES * BATCH_ROWS);
    assert_eq!(pool.reserved(), before);
    std::mem::take(&mut *samples.lock())
}

fn peak(samples: &[Sample], of: fn(&Sample) -> usize) -> usize {
    samples.iter().map(of).max().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_pool_counts_the_rows_that_a_write_keeps() {
    for options in WRITES {
        let pool: Arc<dyn MemoryPool> = Arc::new(UnboundedMemoryPool::default());
        let table = Scratch::new();
        let samples = sampled_write(&table.uri, options, &pool).await;
        let uncounted = peak(&samples, |it| it.retained.saturating_sub(it.reserved));
        assert!(uncounted <= BATCH_BYTES, "{options:?}: {samples:?}");
        // The input fits in every buffer, so the peak is about its size.
        let about_the_input = INPUT_BYTES * 3 / 4..INPUT_BYTES * 2;
        let reserved = peak(&samples, |it| it.reserved);
        assert!(
            about_the_input.contains(&reserved),
            "{options:?}: {reserved}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_pool_counts_an_upload_buffer() {
    let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(48 * MIB));
    // A buffer this small keeps the pages from explaining the reservation.
    let options = ("write_buffer_size", "100000");
    let samples = sampled_write("memory://upload/t.lance", options, &pool).await;
    assert!(peak(&samples, |it| it.reserved) >= 5 * MIB, "{samples:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_buffers_next_to_nothing_in_a_full_pool() {
    const LIMIT: usize = 1024 * MIB;
    for options in WRITES {
        let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(LIMIT));
        let other = MemoryConsumer::new("another query").register(&pool);
        other.grow(LIMIT);
        let table = Scratch::new();
        let samples = sampled_write(&table.uri, options, &pool).await;
        assert_eq!(peak(&samples, |it| it.reserved), 0, "{options:?}");
        // Lance's writer keeps its smallest cache.
        let cache = if options.1 == "2.1" { MIB } else { 0 };
        let retained = peak(&samples, |it| it.retained);
        assert!(
            retained <= cache + 2 * BATCH_BYTES,
            "{options:?}: {retained}"
        );

        let stored = table.rows().await;
        let items = stored["items"].as_list::<i32>().values();
        let ids = items.as_primitive::<Int64Type>().values().to_vec();
        assert!(sorted(ids) == Vec::from_iter(0..BATCHES * BATCH_ROWS));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sorted_insert_that_exceeds_the_limit_shares_the_pool_with_its_sort() {
    const ROWS: i64 = 600_000;
    let pools: [Arc<dyn MemoryPool>; 2] = [
        Arc::new(GreedyMemoryPool::new(4 * MIB)),
        Arc::new(FairSpillPool::new(4 * MIB)),
    ];
    for pool in pools {
        let context = session_with(&pool);
        for setting in [
            "target_partitions = 1",
            "sort_spill_reservation_bytes = 1000000",
        ] {
            let sql = format!("SET datafusion.execution.{setting}");
            run(&context, &sql).await.unwrap();
        }
        let table = Scratch::create(&context, "id BIGINT", "WITH ORDER (id)").await;
        let sql = format!("INSERT INTO t SELECT value * 7 % {ROWS} FROM range({ROWS})");
        assert_eq!(count(&context, &sql).await, ROWS as u64);
        assert!(table.column("id").await == Vec::from_iter(0..ROWS));
        assert_eq!(pool.reserved(), 0);
    }
}

#[tokio::test]
async fn under_a_limit_a_sort_gets_plain_strings_in_place_of_views() {
    let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(64 * MIB));
    let context = session_with(&pool);
    let table = Scratch::create(&context, "name VARCHAR", "WITH ORDER (name)").await;
    let insert = "INSERT INTO t VALUES ('b'), ('c'), ('a')";
    let frame = context.sql(insert).await.unwrap();
    let mut node = frame.create_physical_plan().await.unwrap();
    while node.name() != "SortExec" {
        node = Arc::clone(node.children()[0]);
    }
    assert_eq!(node.schema().field(0).data_type(), &DataType::Utf8);
    assert_eq!(count(&context, insert).await, 3);
    let stored = table.rows().await;
    let names = Vec::from_iter(stored["name"].as_string::<i32>().iter().flatten());
    assert_eq!(names, ["a", "b", "c"]);
}
