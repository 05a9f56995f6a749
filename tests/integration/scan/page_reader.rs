//! Our page reader returns what Lance's reader returns.

use std::collections::HashMap;

use arrow::array::{AsArray, BooleanArray, FixedSizeListArray, Float32Array, RecordBatch};
use arrow::compute::{cast, concat_batches, filter};
use arrow::datatypes::{Field, Int64Type, Schema};
use lance_file::version::LanceFileVersion;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;

/// Field settings that make Lance choose other encodings.
const ENCODINGS: [&[(&str, &str)]; 7] = [
    &[],
    &[],
    &[],
    &[("lance-encoding:compression", "zstd")],
    &[
        ("lance-encoding:compression", "lz4"),
        ("lance-encoding:bss", "on"),
    ],
    &[("lance-encoding:compression", "none")],
    &[
        ("lance-encoding:dict-divisor", "1000000"),
        ("lance-encoding:rle-threshold", "0"),
    ],
];

async fn check(seed: u64, version: LanceFileVersion, rows: usize) {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut fields = vec![Field::new("id", arrow::datatypes::DataType::Int64, false)];
    let mut arrays = vec![longs(0..rows as i64)];
    for (index, data_type) in random::flat_types().into_iter().enumerate() {
        let settings = ENCODINGS.choose(random).unwrap().iter();
        let settings: HashMap<_, _> = settings
            .map(|(key, value)| (key.to_string(), value.to_string()))
            .collect();
        arrays.push(random::column(random, &data_type, rows, 80));
        fields.push(Field::new(format!("c{index}"), data_type, true).with_metadata(settings));
    }
    let written = RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays).unwrap();
    let params = WriteParams {
        data_storage_version: Some(version),
        ..Default::default()
    };
    let stored = Stored::with(written, params).await;
    let expected = stored.dataset.scan().try_into_batch().await.unwrap();

    for every in [1, 3, 1500] {
        let mut options = LanceOptions::default();
        options.string_views = random.random_bool(0.7);
        options.batch_size = Some(*[700, 8192, 100_000].choose(random).unwrap());
        let ctx = session_with(stored.provider().await.with_options(options));
        let frame = ctx
            .sql(&format!("SELECT * FROM t WHERE id % {every} = 0"))
            .await
            .unwrap();
        let plan = frame.create_physical_plan().await.unwrap();
        let partitions =
            datafusion::physical_plan::collect_partitioned(Arc::clone(&plan), ctx.task_ctx());
        let ours =
            concat_batches(&plan.schema(), partitions.await.unwrap().iter().flatten()).unwrap();

        let ids = expected.column(0).as_primitive::<Int64Type>();
        let wanted = BooleanArray::from_unary(ids, |id| id % every == 0);
        for (index, (ours, lance)) in ours.columns().iter().zip(expected.columns()).enumerate() {
            let lance = cast(&filter(lance, &wanted).unwrap(), ours.data_type()).unwrap();
            assert!(
                ours == &lance,
                "seed {seed}, column {index} of type {}, every {every}",
                ours.data_type()
            );
        }
        let from_page_reader = Run {
            rows: Vec::new(),
            plan,
        }
        .metric("values_from_page_reader");
        assert_eq!(
            from_page_reader,
            ours.num_rows() * ours.num_columns(),
            "seed {seed}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn flat_columns_decode_as_in_lance() {
    for (seed, rows) in (0..).zip([1, 2, 1025, 5000, 9000, 20_000]) {
        check(seed, LanceFileVersion::V2_1, rows).await;
        check(seed + 100, LanceFileVersion::V2_2, rows).await;
    }
}

#[tokio::test]
async fn a_batch_may_span_pages() {
    // Lance starts a new page after 8 MiB of values.
    let text = |id: i64| format!("{id:0200}");
    let part = |ids: std::ops::Range<i64>| {
        let strings = arrow::array::StringArray::from_iter_values(ids.clone().map(text));
        Ok(batch([("id", longs(ids)), ("s", Arc::new(strings))]))
    };
    let folder = TempDir::new().unwrap();
    let uri = folder.path().to_str().unwrap();
    let parts = RecordBatchIterator::new(
        [part(0..45_000), part(45_000..50_000)],
        part(0..0).unwrap().schema(),
    );
    Dataset::write(parts, uri, None).await.unwrap();
    let ctx = session_with(LanceTableProvider::open(uri).await.unwrap());
    let found = run(&ctx, "SELECT s FROM t WHERE id BETWEEN 44998 AND 45001").await;
    assert_eq!(found.rows, (44_998..45_002).map(text).collect::<Vec<_>>());
    assert_eq!(found.metric("values_from_page_reader"), 4);
}

#[tokio::test]
async fn wide_vectors_decode_as_in_lance() {
    let item = Arc::new(Field::new(
        "item",
        arrow::datatypes::DataType::Float32,
        true,
    ));
    for (null_vectors, null_items) in [(false, false), (true, false), (true, true)] {
        let floats = (0..30_000).map(|at| (!null_items || at % 77 > 0).then_some(at as f32));
        let nulls = null_vectors.then(|| (0..300).map(|row| row % 3 > 0).collect());
        let floats = Arc::new(floats.collect::<Float32Array>());
        let vectors = FixedSizeListArray::new(Arc::clone(&item), 100, floats, nulls);
        let stored = Stored::new(batch([("id", longs(0..300)), ("c", Arc::new(vectors))])).await;
        let expected = stored.dataset.scan().try_into_batch().await.unwrap();
        let ctx = with_one_partition(stored.plain().await).await;
        for run_rows in [50, 2] {
            let sql = format!("SELECT c FROM t WHERE id % 50 < {run_rows}");
            let ours = ctx.sql(&sql).await.unwrap().collect().await.unwrap();
            let ours = concat_batches(ours[0].schema_ref(), &ours).unwrap();
            let wanted: BooleanArray = (0..300).map(|id| Some(id % 50 < run_rows)).collect();
            assert!(
                ours.column(0) == &filter(&expected["c"], &wanted).unwrap(),
                "{sql}"
            );
            let from_page_reader = run(&ctx, &sql).await.metric("values_from_page_reader");
            assert_eq!(
                from_page_reader,
                if null_items { 0 } else { ours.num_rows() }
            );
        }
    }
}
