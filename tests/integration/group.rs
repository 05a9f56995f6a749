//! `DataFrameExt::group_by_stream`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::Int64Type;
use datafusion::datasource::MemTable;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};
use datafusion_lance::{DataFrameExt, LanceTableProvider, WriteParams};
use futures::{StreamExt, TryStreamExt};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// Batches with the given keys as `k`, and the row number as `v`.
fn batches(keys: &[&[Option<i64>]]) -> Vec<RecordBatch> {
    let mut next = 0;
    let batch = |keys: &&[Option<i64>]| {
        let values = Int64Array::from_iter_values(next..next + keys.len() as i64);
        next += keys.len() as i64;
        let keys: ArrayRef = Arc::new(Int64Array::from(keys.to_vec()));
        RecordBatch::try_from_iter_with_nullable([("k", keys, true), ("v", Arc::new(values), true)])
            .unwrap()
    };
    keys.iter().map(batch).collect()
}

fn frame(ctx: &SessionContext, partitions: Vec<Vec<RecordBatch>>) -> DataFrame {
    let table = MemTable::try_new(partitions[0][0].schema(), partitions).unwrap();
    ctx.read_table(Arc::new(table)).unwrap()
}

/// Each group as `key: values of v`.
async fn groups(frame: DataFrame, keys: &[&str]) -> Result<Vec<String>> {
    let grouper = frame.group_by_stream(keys).await?;
    let describe = grouper.map_ok(|(key, batches)| {
        let key: Vec<_> = key.iter().map(ToString::to_string).collect();
        let values = batches.iter().flat_map(|batch| {
            let values = batch["v"].as_primitive::<Int64Type>();
            values.values().to_vec()
        });
        format!("{}: {:?}", key.join("/"), values.collect::<Vec<_>>())
    });
    describe.try_collect().await
}

#[tokio::test]
async fn groups_span_batches_and_partitions() {
    let mut first = batches(&[
        &[],
        &[None, Some(1)],
        &[],
        &[Some(1)],
        &[Some(1), Some(2)],
        &[Some(3)],
    ]);
    let second = first.split_off(4);
    let frame = frame(&SessionContext::new(), vec![first, second]);
    let found = groups(frame, &["k"]).await.unwrap();
    assert_eq!(found, ["NULL: [0]", "1: [1, 2, 3]", "2: [4]", "3: [5]"]);
}

#[tokio::test]
async fn a_lance_table_stored_in_key_order_needs_no_order_by() {
    let folder = tempfile::tempdir().unwrap();
    let ctx = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(4));
    let rows = "SELECT value / 3000 AS k, value AS v FROM range(30000) ORDER BY v DESC";
    let params = WriteParams {
        max_rows_per_file: 7000,
        ..WriteParams::default()
    };
    let rows = ctx.sql(rows).await.unwrap();
    let dataset = rows.write_lance(folder.path().to_str().unwrap(), Some(params));
    let table = LanceTableProvider::try_new(Arc::new(dataset.await.unwrap())).unwrap();
    ctx.register_table("t", Arc::new(table)).unwrap();

    let expected = (0..10)
        .rev()
        .map(|k| format!("{k}: [{}, {}]", k * 3000 + 1500, k * 3000));
    let expected: Vec<_> = expected.collect();
    for key in ["k", "CAST(k AS TEXT)"] {
        let sql = format!("SELECT {key} AS k, v FROM t WHERE v % 1500 = 0 AND random() < 2");
        let found = groups(ctx.sql(&sql).await.unwrap(), &["k"]).await.unwrap();
        assert_eq!(found, expected);
    }
}

#[tokio::test]
async fn an_empty_frame_has_no_groups() {
    let frame = frame(&SessionContext::new(), vec![batches(&[&[]])]);
    assert!(groups(frame, &["k"]).await.unwrap().is_empty());
}

#[tokio::test]
async fn every_key_type_groups_in_every_order() {
    let ctx = SessionContext::new_with_config(SessionConfig::new().with_batch_size(2));
    let keys = [
        "k",
        "k = 1",
        "CAST(k AS DOUBLE)",
        "CAST(k AS DECIMAL(9, 2))",
        "arrow_cast('a long prefix for views ' || k, 'Utf8View')",
        "arrow_cast(CAST(k AS TEXT), 'Dictionary(Int8, Utf8)')",
        "[k, 1]",
        "named_struct('a', k)",
    ];
    for key in keys {
        for (order, expected) in [
            ("ASC NULLS FIRST", ["[2, 5]", "[1, 3]", "[0, 4]"]),
            ("ASC NULLS LAST", ["[1, 3]", "[0, 4]", "[2, 5]"]),
            ("DESC NULLS FIRST", ["[2, 5]", "[0, 4]", "[1, 3]"]),
            ("DESC NULLS LAST", ["[0, 4]", "[1, 3]", "[2, 5]"]),
        ] {
            let rows = "(VALUES (1, 0), (0, 1), (NULL, 2), (0, 3), (1, 4), (NULL, 5)) t(k, v)";
            let sql = format!("SELECT {key} AS x, v FROM {rows} ORDER BY x {order}, v");
            let found = groups(ctx.sql(&sql).await.unwrap(), &["x"]).await.unwrap();
            let found = found.iter().map(|g| g.rsplit(": ").next().unwrap());
            assert_eq!(found.collect::<Vec<_>>(), expected, "{sql}");
        }
    }
}

#[tokio::test]
async fn each_key_column_has_its_own_direction() {
    let sql = "SELECT value % 2 AS a, value % 3 AS b, value AS v FROM range(8) \
               ORDER BY a DESC, b, v";
    let frame = SessionContext::new().sql(sql).await.unwrap();
    let found = groups(frame, &["a", "b"]).await.unwrap();
    let expected = "1/0: [3]; 1/1: [1, 7]; 1/2: [5]; 0/0: [0, 6]; 0/1: [4]; 0/2: [2]";
    assert_eq!(found.join("; "), expected);
}

#[tokio::test]
async fn a_frame_of_only_keys_keeps_its_row_counts() {
    let rows = batches(&[&[Some(1), Some(1)], &[Some(1), Some(2)]]);
    let frame = frame(&SessionContext::new(), vec![rows]);
    let keys = frame.select_columns(&["k"]).unwrap();
    let grouper = keys.group_by_stream(&["k"]).await.unwrap();
    assert!(grouper.schema().fields().is_empty());
    let sizes = grouper.map_ok(|(_, batches)| batches.iter().map(|b| b.num_rows()).sum::<usize>());
    assert_eq!(sizes.try_collect::<Vec<_>>().await.unwrap(), [3, 1]);
}

#[tokio::test]
async fn groups_are_slices_of_the_input() {
    let rows = batches(&[&[Some(1), Some(1), Some(2)]]);
    let address = |batch: &RecordBatch, row| {
        std::ptr::from_ref(&batch["v"].as_primitive::<Int64Type>().values()[row])
    };
    let frame = frame(&SessionContext::new(), vec![rows.clone()]);
    let grouper = frame.group_by_stream(&["k"]).await.unwrap();
    let found: Vec<_> = grouper.try_collect().await.unwrap();
    assert_eq!(address(&found[1].1[0], 0), address(&rows[0], 2));
}

#[tokio::test]
async fn unsorted_input_is_an_error_that_names_the_key() {
    let rows = batches(&[&[Some(1), Some(2)], &[Some(1), Some(3)]]);
    let frame = frame(&SessionContext::new(), vec![rows]);
    let items: Vec<_> = frame.group_by_stream(&["k"]).await.unwrap().collect().await;
    let [Ok(_), Err(error)] = &items[..] else {
        panic!("{items:?}");
    };
    let message = error.to_string();
    assert!(message.contains("(k = 1) came after (k = 2)"), "{message}");
}

#[tokio::test]
async fn a_batch_is_one_group_only_if_every_key_is_the_same() {
    let ctx = SessionContext::new();
    let keys = [Some(5), Some(7), Some(7), Some(8), Some(7), Some(0), None];
    let all = batches(&[&keys]).remove(0);
    let of = |start, rows| groups(frame(&ctx, vec![vec![all.slice(start, rows)]]), &["k"]);
    assert_eq!(of(1, 2).await.unwrap(), ["7: [1, 2]"]);
    assert_eq!(of(1, 3).await.unwrap(), ["7: [1, 2]", "8: [3]"]);
    assert!(of(1, 4).await.is_err());
    // A NULL is stored as zero.
    assert_eq!(of(5, 2).await.unwrap(), ["0: [5]", "NULL: [6]"]);
}

#[tokio::test]
async fn no_key_is_ever_emitted_twice() {
    let ctx = SessionContext::new();
    let mut random = StdRng::seed_from_u64(7);
    for _ in 0..200 {
        let key = |_| Some(random.random_range(0..4)).filter(|key| *key > 0);
        let keys: Vec<_> = (0..6).map(key).collect();
        let chunks: Vec<_> = keys.chunks(random.random_range(1..5)).collect();
        let frame = frame(&ctx, vec![batches(&chunks)]);
        let items: Vec<_> = frame.group_by_stream(&["k"]).await.unwrap().collect().await;

        let sorted_with_null_as = |null| {
            let keys = || keys.iter().map(|key| key.unwrap_or(null));
            keys().is_sorted() || keys().rev().is_sorted()
        };
        let is_sorted = sorted_with_null_as(0) || sorted_with_null_as(9);
        assert_eq!(items.iter().all(Result::is_ok), is_sorted, "{keys:?}");
        let emitted: Vec<_> = items.into_iter().flatten().map(|(key, _)| key).collect();
        let distinct: std::collections::HashSet<_> = emitted.iter().collect();
        assert_eq!(distinct.len(), emitted.len(), "{keys:?}");
    }
}

#[tokio::test]
async fn missing_and_unknown_columns_are_errors() {
    let frame = frame(&SessionContext::new(), vec![batches(&[&[Some(1)]])]);
    let none = groups(frame.clone(), &[]).await.unwrap_err().to_string();
    assert!(none.contains("at least one partition column"), "{none}");
    let unknown = groups(frame, &["k", "nope"]).await.unwrap_err().to_string();
    assert!(unknown.contains("nope"), "{unknown}");
}

#[tokio::test]
async fn only_the_current_group_counts_in_the_pool() {
    // Room for five batches of 1,000 values.
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(40_000, 1.0);
    let runtime = runtime.build_arc().unwrap();
    let ctx = SessionContext::new_with_config_rt(SessionConfig::new(), Arc::clone(&runtime));
    let groups_of = |size: i64| {
        let keys: Vec<_> = (0..20_000).map(|row| Some(row / size)).collect();
        frame(&ctx, vec![batches(&keys.chunks(1000).collect::<Vec<_>>())])
    };

    let mut grouper = groups_of(2500).group_by_stream(&["k"]).await.unwrap();
    for _ in 0..7 {
        grouper.try_next().await.unwrap().unwrap();
        assert_eq!(runtime.memory_pool.reserved(), 8000);
    }
    drop(grouper);

    let error = groups(groups_of(10_000), &["k"]).await.unwrap_err();
    assert!(matches!(error, DataFusionError::ResourcesExhausted(_)));
    assert_eq!(runtime.memory_pool.reserved(), 0);
}
