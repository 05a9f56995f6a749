//! Partitioned, bucketed and sorted tables, fragment by fragment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch, StringArray};
use datafusion::catalog::MemTable;
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionContext, col, lit};
use datafusion_lance::{DataFrameExt, Dataset, InsertBuilder, LanceTableProvider, WriteMode};

use super::scratch::*;

/// `id` counts up, and `p` is `part(id)`.
fn rows(ids: std::ops::Range<i64>, part: impl Fn(i64) -> i64) -> RecordBatch {
    let (parts, ids) = (
        Int64Array::from_iter_values(ids.clone().map(part)),
        Int64Array::from_iter_values(ids),
    );
    batch([("id", Arc::new(ids) as _), ("p", Arc::new(parts) as _)])
}

/// Registers `source`, with the ids 0 to 23,999 in four partitions of six batches.
fn register_source(context: &SessionContext, part: impl Fn(i64) -> i64 + Copy) {
    let partition = |p: i64| {
        (p * 6..(p + 1) * 6)
            .map(|b| rows(b * 1000..(b + 1) * 1000, part))
            .collect()
    };
    let source =
        MemTable::try_new(rows(0..0, part).schema(), (0..4).map(partition).collect()).unwrap();
    context.register_table("source", Arc::new(source)).unwrap();
}

/// The ids of each partition in storage order, after checking that no fragment mixes partitions.
async fn by_partition(table: &Scratch) -> BTreeMap<i64, Vec<i64>> {
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    for fragment in table.fragments().await {
        let parts = BTreeSet::from_iter(integers(&fragment, "p"));
        assert_eq!(parts.len(), 1);
        partitions
            .entry(*parts.first().unwrap())
            .or_default()
            .extend(integers(&fragment, "id"));
    }
    partitions
}

#[tokio::test(flavor = "multi_thread")]
async fn each_partition_keeps_its_input_order_in_as_few_fragments_as_it_needs() {
    type Part = fn(i64) -> i64;
    let shapes: [(Part, _, _); 5] = [
        (|id| id % 7, "", 7),
        (|id| id / 5000, "", 5),
        (|id| id % 97, "OPTIONS (write_buffer_size '100000')", 97),
        (|id| id % 5, "OPTIONS (write_buffer_size '1')", 5),
        // The large partition fills files while the input is still being read.
        (
            |id| i64::from(id % 100 == 0),
            "OPTIONS (max_rows_per_file '2500', write_buffer_size '70000')",
            13,
        ),
    ];
    for (part, options, fragments) in shapes {
        let context = session();
        let table = Scratch::create(
            &context,
            "id BIGINT, p BIGINT",
            &format!("PARTITIONED BY (p) {options}"),
        )
        .await;
        register_source(&context, part);
        assert_eq!(
            count(&context, "INSERT INTO t SELECT * FROM source").await,
            24_000
        );
        let mut expected = BTreeMap::<_, Vec<_>>::new();
        (0..24_000).for_each(|id| expected.entry(part(id)).or_default().push(id));
        assert!(by_partition(&table).await == expected, "{options}");
        assert_eq!(
            table.dataset().await.count_fragments(),
            fragments,
            "{options}"
        );
    }
}

/// Two inputs of 150,000 rows, of which a buffer holds about 45,000.
async fn write_past_the_buffer(
    options: &str,
    part: fn(i64) -> i64,
    id: &str,
) -> (Scratch, Result<Vec<RecordBatch>>) {
    let context = session();
    run(&context, "SET datafusion.execution.target_partitions = 2")
        .await
        .unwrap();
    let clauses = format!("PARTITIONED BY (p) OPTIONS (write_buffer_size '750000'{options})");
    let table = Scratch::create(&context, "id BIGINT, p BIGINT", &clauses).await;
    let input = |first: i64| {
        let starts = (first..first + 150_000).step_by(5000);
        Vec::from_iter(starts.map(|start| rows(start..start + 5000, part)))
    };
    let source = MemTable::try_new(rows(0..0, part).schema(), vec![input(0), input(150_000)]);
    context
        .register_table("source", Arc::new(source.unwrap()))
        .unwrap();
    let result = run(
        &context,
        &format!("INSERT INTO t SELECT {id}, p FROM source"),
    )
    .await;
    (table, result)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_partition_is_written_while_its_rows_arrive() {
    type Part = fn(i64) -> i64;
    let shapes: [(Part, _, _); 4] = [
        // One fragment from each input.
        (|id| id % 3, "", 6),
        (|id| id % 3, ", max_rows_per_file '20000'", 18),
        // Small partitions beside a large one are spilled, and get one fragment each.
        (|id| if id % 4 == 0 { id % 40 } else { 1 }, "", 12),
        // A partition that is spilled at first, and large later.
        (|id| if id % 150_000 < 60_000 { id % 10 } else { 0 }, "", 11),
    ];
    for (part, options, fragments) in shapes {
        let (table, result) = write_past_the_buffer(options, part, "id").await;
        result.unwrap();
        let mut expected = BTreeMap::<_, Vec<_>>::new();
        (0..300_000).for_each(|id| expected.entry(part(id)).or_default().push(id));
        assert!(by_partition(&table).await == expected, "{fragments}");
        assert_eq!(table.dataset().await.count_fragments(), fragments);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_removes_the_files_that_were_open() {
    let id = "id + 0 * (1 / (id - 299999))";
    let (table, result) = write_past_the_buffer("", |id| id % 3, id).await;
    assert_error(result, "Divide by zero");
    assert_eq!(table.version().await, 1);
    let data = table.folder.path().join("t.lance/data");
    assert_eq!(files_under(&data), BTreeSet::new());
}

#[tokio::test(flavor = "multi_thread")]
async fn text_stays_with_its_row_however_the_rows_are_grouped() {
    let text = |id: i64| (id % 5 > 0).then(|| format!("é{id}").repeat(id as usize % 9));
    let in_sql = "CASE WHEN id % 5 > 0 THEN repeat('é' || id, id % 9) END";
    let parts: [fn(i64) -> i64; 3] = [|id| id % 7, |id| id / 700, |id| (id % 2000).min(900) % 7];
    for part in parts {
        let (context, columns) = (session(), "id BIGINT, p BIGINT, s TEXT");
        let clauses = "PARTITIONED BY (p) OPTIONS (write_buffer_size '600000')";
        let table = Scratch::create(&context, columns, clauses).await;
        register_source(&context, part);
        let insert = format!("INSERT INTO t SELECT id, p, {in_sql} FROM source");
        assert_eq!(count(&context, &insert).await, 24_000);
        let stored = table.rows().await;
        let expected = StringArray::from_iter(integers(&stored, "id").into_iter().map(text));
        assert!(stored["s"].as_string::<i32>() == &expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tight_memory_limit_spills() {
    let runtime = RuntimeEnvBuilder::new()
        .with_memory_limit(200_000, 1.0)
        .build_arc()
        .unwrap();
    let context = session_on(Arc::clone(&runtime));
    let table = Scratch::create(&context, "id BIGINT, p BIGINT", "PARTITIONED BY (p)").await;
    register_source(&context, |id| id % 20);
    count(&context, "INSERT INTO t SELECT * FROM source").await;
    assert_eq!(
        by_partition(&table).await[&19],
        Vec::from_iter((19..24_000).step_by(20))
    );
    assert_eq!(
        (
            runtime.memory_pool.reserved(),
            runtime.disk_manager.used_disk_space()
        ),
        (0, 0)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn with_order_sorts_within_each_partition() {
    let context = session();
    let clauses = "PARTITIONED BY (p) WITH ORDER (id DESC) OPTIONS (max_rows_per_file '5000')";
    let table = Scratch::create(&context, "id BIGINT, p BIGINT", clauses).await;
    register_source(&context, |id| id % 3);
    count(
        &context,
        "INSERT INTO t SELECT * FROM source ORDER BY id % 11",
    )
    .await;
    for (part, ids) in by_partition(&table).await {
        assert!(ids == Vec::from_iter((0..24_000).rev().filter(|id| id % 3 == part)));
    }
    // A writer that knows nothing of the layout finds it in the table, even when it overwrites.
    table
        .write(WriteMode::Overwrite, rows(0..4, |id| id % 2))
        .await
        .unwrap();
    assert_eq!(
        by_partition(&table).await,
        BTreeMap::from([(0, vec![2, 0]), (1, vec![3, 1])])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_data_frame_is_sorted_though_its_write_is_not_optimized() {
    let context = session();
    let table = Scratch::create(&context, "id BIGINT, p BIGINT", "WITH ORDER (p, id DESC)").await;
    register_source(&context, |id| id % 3);
    // The columns are matched by name.
    let frame = context.sql("SELECT p, id FROM source").await.unwrap();
    let written = frame.write_lance(&table.uri, Some(mode(WriteMode::Append)));
    written.await.unwrap();
    let mut expected = Vec::from_iter(0..24_000_i64);
    expected.sort_by_key(|id| (id % 3, -id));
    assert!(table.column("id").await == expected);
}

#[tokio::test]
async fn partitions_and_buckets_prune_and_foreign_fragments_are_still_read() {
    let table = Scratch::new();
    let builder = InsertBuilder::new(&table.uri).with_option("partitioned_by", "p, bucket(4, id)");
    builder
        .execute(vec![rows(0..400, |id| id % 3)])
        .await
        .unwrap();
    assert_eq!(table.dataset().await.count_fragments(), 12);
    let context = table.session().await;
    let provider = LanceTableProvider::open(&table.uri).await.unwrap();
    for (filter, kept) in [
        (col("p").eq(lit(1_i64)), 4),
        (col("id").eq(lit(200_i64)), 3),
        (col("id").eq(lit(200_i64)).and(col("p").eq(lit(2_i64))), 1),
    ] {
        let tasks = provider
            .scan_tasks(&context.state(), None, &[filter], None)
            .await
            .unwrap();
        assert_eq!(tasks.tasks().len(), kept);
    }

    let foreign = rows(200..202, |id| id - 199);
    let foreign = arrow::array::RecordBatchIterator::new([Ok(foreign.clone())], foreign.schema());
    Dataset::write(foreign, &table.uri, Some(mode(WriteMode::Append)))
        .await
        .unwrap();
    let found = run(&context, "SELECT p FROM t WHERE id = 200")
        .await
        .unwrap();
    assert_eq!(
        sorted(
            found
                .iter()
                .flat_map(|batch| integers(batch, "p"))
                .collect()
        ),
        [1, 2]
    );
}

#[tokio::test]
async fn null_and_empty_keys_are_partitions_of_their_own() {
    let table = Scratch::new();
    let keys = StringArray::from(vec![Some(""), None, Some("a/../b"), None, Some("")]);
    let rows = batch([
        ("Key", Arc::new(keys) as _),
        ("id", Arc::new(Int64Array::from_iter_values(0..5)) as _),
    ]);
    InsertBuilder::new(&table.uri)
        .with_option("partitioned_by", "\"Key\"")
        .execute(vec![rows])
        .await
        .unwrap();
    let fragments = table.fragments().await;
    let ids: Vec<_> = fragments
        .iter()
        .map(|fragment| integers(fragment, "id"))
        .collect();
    assert_eq!(ids, [vec![0, 4], vec![1, 3], vec![2]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn too_many_partitions_are_refused_with_the_option_to_raise() {
    let context = session();
    let table = Scratch::create(&context, "id BIGINT, p BIGINT", "PARTITIONED BY (p)").await;
    register_source(&context, |id| id / 3000);
    let before = table.files();
    run(&context, "SET lance.max_partitions = 7").await.unwrap();
    assert_error(
        run(&context, "INSERT INTO t SELECT * FROM source").await,
        "raise the option max_partitions",
    );
    assert_eq!(table.files(), before);
    run(&context, "SET lance.max_partitions = 8").await.unwrap();
    assert_eq!(
        count(&context, "INSERT INTO t SELECT * FROM source").await,
        24_000
    );
}
