//! Our page reader returns what Lance's reader returns.

use std::collections::HashMap;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, FixedSizeListArray, Float32Array, RecordBatch, StructArray,
};
use arrow::compute::{cast, concat_batches, filter};
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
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
    let mut fields = vec![Field::new("id", DataType::Int64, false)];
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
    let columns = written.num_columns();
    assert_eq!(
        compare(seed, written, version).await,
        columns,
        "seed {seed}"
    );
}

/// Has Lance write `written`, whose first column counts its rows, and reads it back with both readers.
/// Returns how many columns our page reader took.
async fn compare(seed: u64, written: RecordBatch, version: LanceFileVersion) -> usize {
    let (random, mut taken) = (&mut StdRng::seed_from_u64(seed), Vec::new());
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
        assert_eq!(from_page_reader % ours.num_rows(), 0, "seed {seed}");
        taken.push(from_page_reader / ours.num_rows());
    }
    assert_eq!(taken, [taken[0]; 3], "seed {seed}");
    taken[0]
}

#[tokio::test(flavor = "multi_thread")]
async fn flat_columns_decode_as_in_lance() {
    for (seed, rows) in (0..).zip([1, 2, 1025, 5000, 9000, 20_000]) {
        check(seed, LanceFileVersion::V2_1, rows).await;
        check(seed + 100, LanceFileVersion::V2_2, rows).await;
    }
}

fn numbered(columns: Vec<ArrayRef>) -> RecordBatch {
    let ids = longs(0..columns[0].len() as i64);
    let columns = [ids].into_iter().chain(columns).enumerate();
    let name = |at: usize| {
        if at == 0 {
            "id".to_owned()
        } else {
            format!("c{at}")
        }
    };
    RecordBatch::try_from_iter_with_nullable(columns.map(|(at, array)| (name(at), array, true)))
        .unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn lists_decode_as_in_lance() {
    for (seed, rows) in (0..).zip([1, 2, 300, 1600, 1600, 3100]) {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut columns = Vec::new();
        for item in random::flat_types() {
            let lists = random::lists(random, &item, rows);
            let large = DataType::new_large_list(item, true);
            columns.push(if random.random_bool(0.3) {
                cast(&lists, &large).unwrap()
            } else {
                lists
            });
        }
        let version = [LanceFileVersion::V2_1, LanceFileVersion::V2_2][seed as usize % 2];
        let (count, taken) = (
            columns.len(),
            compare(seed, numbered(columns), version).await,
        );
        // Pages of one value, or of none, are left to Lance.
        assert!(rows < 300 || taken > count / 2, "seed {seed}: {taken}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn structs_decode_as_in_lance() {
    let (random, rows) = (&mut StdRng::seed_from_u64(7), 3000);
    let group = |columns, has_nulls: bool| -> ArrayRef {
        let (fields, columns, _) = StructArray::from(numbered(columns)).into_parts();
        let nulls = has_nulls.then(|| (0..rows).map(|row| row % 7 > 0).collect());
        Arc::new(StructArray::new(fields, columns, nulls))
    };
    let flat = random::flat_types().into_iter();
    let flat = Vec::from_iter(flat.map(|it| random::column(random, &it, rows, 80)));
    let lists = (0..rows).map(|row| (row % 5 > 0).then(|| vec![Some(row as i64); row % 3]));
    let lists: ArrayRef = Arc::new(arrow::array::ListArray::from_iter_primitive::<
        Int64Type,
        _,
        _,
    >(lists));
    let nested = |has_nulls| vec![group(vec![Arc::clone(&lists)], has_nulls)];
    let valid = vec![group(flat.clone(), false), group(nested(false), false)];
    assert_eq!(compare(0, numbered(valid), LanceFileVersion::V2_2).await, 3);
    let with_nulls = vec![
        group(flat, true),
        group(nested(true), false),
        group(nested(false), true),
    ];
    assert_eq!(
        compare(0, numbered(with_nulls), LanceFileVersion::V2_2).await,
        1
    );

    let stored = Stored::new(numbered(nested(true))).await;
    let sql = "SELECT count(c1['c1']), sum(cardinality(c1['c1'])) FROM t";
    let present = Vec::from_iter((0..rows).filter(|row| row % 5 > 0 && row % 7 > 0));
    let items: usize = present.iter().map(|row| row % 3).sum();
    let found = run(&stored.plain().await, sql).await;
    assert_eq!(found.rows, [format!("{} {items}", present.len())]);
}

#[tokio::test(flavor = "multi_thread")]
async fn long_values_decode_as_in_lance() {
    for (seed, rows) in (0..).zip([2, 40, 1600, 1600]) {
        let random = &mut StdRng::seed_from_u64(seed);
        let types = [
            DataType::Utf8,
            DataType::LargeUtf8,
            DataType::Binary,
            DataType::LargeBinary,
        ];
        let columns = types.map(|it| cast(&random::long_text(random, rows), &it).unwrap());
        let version = [LanceFileVersion::V2_1, LanceFileVersion::V2_2][seed as usize % 2];
        assert_eq!(
            compare(seed, numbered(columns.into()), version).await,
            5,
            "seed {seed}"
        );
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
    let item = Arc::new(Field::new("item", DataType::Float32, true));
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
