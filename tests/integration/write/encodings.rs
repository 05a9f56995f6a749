//! The pages that our encoder makes, read back by Lance's reader and by ours.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Decimal128Array, Float64Array, Int32Array, Int64Array, ListArray, RecordBatch,
    StringArray, StructArray, UInt64Array,
};
use arrow::compute::{cast, concat_batches, nullif, take_record_batch};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Field, Int32Type, TimeUnit};
use datafusion_lance::{Dataset, InsertBuilder};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::scratch::*;

type Shape<T> = fn(&mut StdRng, i64) -> T;

/// A number for each row. Between them they lead to every compression.
const VALUES: [Shape<i64>; 7] = [
    |_, row| row,
    |_, row| row / 300 * 1_000_003,
    |_, row| i64::from(row == 1500),
    |random, _| random.random_range(-3..3),
    |random, _| random.random_range(0..100),
    |random, _| random.random::<i32>().into(),
    // Too many values for a dictionary, though the start of a page does not show it.
    |random, row| random.random_range(0..=(row - 1100).max(3) * 1000),
];

const NULLS: [Shape<bool>; 4] = [
    |_, _| false,
    |random, _| random.random_bool(0.3),
    |_, row| (100..2200).contains(&row),
    |_, row| row != 2500,
];

fn column(numbers: &Int64Array, data_type: &DataType) -> ArrayRef {
    let text = |number: i64| match number % 5 {
        0 => String::new(),
        1 => format!("{number}"),
        _ => format!("número {number} of the series"),
    };
    let plain: ArrayRef = match data_type {
        Utf8 | LargeUtf8 | Binary | LargeBinary => Arc::new(StringArray::from_iter_values(
            numbers.values().iter().copied().map(text),
        )),
        Float64 => Arc::new(
            numbers.unary::<_, arrow::datatypes::Float64Type>(|n| match n {
                -1 => -0.0,
                -2 => f64::NAN,
                n => n as f64 / 3.0,
            }),
        ),
        Int8 | Date32 => cast(numbers, &Int32).unwrap(),
        _ => Arc::new(numbers.clone()),
    };
    cast(&plain, data_type).unwrap()
}

/// Writes `rows` in uneven batches, and checks what each reader finds.
async fn round_trip(rows: &RecordBatch, page_bytes: usize) -> (Scratch, Dataset) {
    let (table, mut random) = (Scratch::new(), StdRng::seed_from_u64(1));
    let (mut batches, mut start) = (vec![], 0);
    while start < rows.num_rows() {
        let count = random
            .random_range(1..9000_usize)
            .min(rows.num_rows() - start);
        batches.push(rows.slice(start, count));
        start += count;
    }
    let buffer = page_bytes * rows.num_columns();
    let builder =
        InsertBuilder::new(&table.uri).with_option("write_buffer_size", buffer.to_string());
    let dataset = builder.execute(batches).await.unwrap();

    let positions = Vec::from_iter((0..rows.num_rows() as u64).step_by(rows.num_rows() / 7));
    let taken = dataset.take(&positions, dataset.schema().clone()).await;
    let sample = take_record_batch(rows, &UInt64Array::from(positions)).unwrap();
    let all = format!("SELECT * FROM t LIMIT {}", rows.num_rows());
    let ours = run(&table.session().await, &all).await.unwrap();
    let ours = concat_batches(ours[0].schema_ref(), &ours).unwrap();
    for (reader, found, expected) in [
        ("Lance's scan", table.rows().await, rows),
        ("Lance's take", taken.unwrap(), &sample),
        ("our scan", ours, rows),
    ] {
        for (field, expected) in expected
            .schema_ref()
            .fields()
            .iter()
            .zip(expected.columns())
        {
            let found = cast(&found[field.name().as_str()], field.data_type()).unwrap();
            assert!(&found == expected, "{reader} of {}", field.name());
        }
    }
    (table, dataset)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_flat_type_with_every_spread_of_values_and_nulls() {
    let types = [
        Int8,
        Date32,
        Int64,
        Float32,
        Float64,
        Timestamp(TimeUnit::Microsecond, None),
        Decimal128(20, 2),
        Decimal256(40, 2),
        Utf8,
        LargeUtf8,
        Binary,
        LargeBinary,
    ];
    let mut random = StdRng::seed_from_u64(4);
    for (round, rows) in [128, 1025, 4096, 5001].into_iter().enumerate() {
        let mut columns = vec![];
        for (spread, value) in VALUES.iter().enumerate() {
            let numbers =
                Int64Array::from_iter_values((0..rows).map(|row| value(&mut random, row)));
            for (position, data_type) in types.iter().enumerate() {
                // Over the rounds, each type and spread meets each pattern of NULLs.
                let pattern = (round + spread + position) % NULLS.len();
                let is_null = (0..rows).map(|row| Some(NULLS[pattern](&mut random, row)));
                let values = nullif(&column(&numbers, data_type), &is_null.collect()).unwrap();
                let name = format!("{data_type}, values {spread}, nulls {pattern}, {rows} rows");
                columns.push((name, values, true));
            }
        }
        let rows = RecordBatch::try_from_iter_with_nullable(columns).unwrap();
        round_trip(&rows, 8 << 20).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_column_mixes_our_pages_with_those_of_lance() {
    let rows = 0..40_000_i32;
    let stretches = rows.clone().map(|row| match row / 10_000 {
        0 => Some("constant".to_owned()),
        1 => Some((row % 9).to_string()),
        2 => None,
        _ => Some("wide".repeat(match row {
            33_333 => 100,
            36_666 => 300_000,
            _ => row as usize % 3,
        })),
    });
    let lists = rows
        .clone()
        .map(|row| Some(vec![Some(row); row as usize % 3]));
    let numbers: ArrayRef = Arc::new(Int32Array::from_iter_values(rows.clone()));
    let field = |name| (Arc::new(Field::new(name, Int32, true)), numbers.clone());
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(lists);
    let halves = Float64Array::from_iter_values(rows.map(|row| f64::from(row % 10) / 2.0));
    let rows = batch([
        (
            "pair",
            Arc::new(StructArray::from(vec![field("a"), field("b")])) as _,
        ),
        ("text", Arc::new(StringArray::from_iter(stretches)) as _),
        ("list", Arc::new(lists) as _),
        ("half", Arc::new(halves) as _),
    ]);
    round_trip(&rows, 10_000).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn pages_that_share_symbols_hold_any_text() {
    let mut random = StdRng::seed_from_u64(2);
    let words = ["alpha ", "beta\0", "\0\0\0", "ÿ", "gamma delta", "é", "x"];
    let text = (0..60_000).map(|row| {
        let length = random.random_range(0..12);
        let mut pick = |_| match row / 10_000 {
            // Text of other kinds, which the symbols so far fit badly.
            2 => random.random::<char>().to_string(),
            4 => format!("{:x}", random.random::<u16>()),
            _ => words[random.random_range(0..words.len())].to_owned(),
        };
        let text: String = (0..length).map(&mut pick).collect();
        (row % 11 != 0).then(|| text + ["", "\0", "¿"][row % 3])
    });
    let text: ArrayRef = Arc::new(StringArray::from_iter(text));
    let large = cast(&text, &LargeUtf8).unwrap();
    let rows = batch([("text", text), ("large", large)]);
    for page_bytes in [50_000, 8 << 20] {
        round_trip(&rows, page_bytes).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn small_pages_of_text_are_compressed() {
    let line = |row| format!("carefully final deposits {row} sleep above the regular accounts");
    let text = StringArray::from_iter_values((0..50_000).map(line));
    let plain = text.values().len() as u64;
    let (_table, dataset) = round_trip(&batch([("text", Arc::new(text) as _)]), 100_000).await;
    let size = dataset.fragments()[0].files[0].file_size_bytes.get();
    assert!(size.unwrap().get() < plain / 2, "{size:?} of {plain}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_column_of_few_values_takes_few_bits_for_each() {
    const ROWS: usize = 270_000;
    let flags = StringArray::from_iter_values((0..ROWS).map(|row| ["A", "N", "R"][row % 3]));
    let (_table, dataset) = round_trip(&batch([("flag", Arc::new(flags) as _)]), 8 << 20).await;
    let size = dataset.fragments()[0].files[0].file_size_bytes.get();
    assert!(size.unwrap().get() < ROWS as u64 * 3 / 8, "{size:?}");
}

fn file_size(dataset: &Dataset) -> usize {
    let size = dataset.fragments()[0].files[0].file_size_bytes.get();
    size.unwrap().get() as usize
}

#[tokio::test(flavor = "multi_thread")]
async fn amounts_that_all_differ_take_six_or_seven_bytes_each() {
    const ROWS: usize = 50_000;
    let mut random = StdRng::seed_from_u64(3);
    for (least, tenths_of_bytes) in [(0, 63), (-9_999_999, 73)] {
        let amount = |_| {
            random
                .random_bool(0.96)
                .then(|| random.random_range(least..=9_999_999))
        };
        let amounts: Decimal128Array = (0..ROWS).map(amount).collect();
        let amounts = Arc::new(amounts.with_precision_and_scale(7, 2).unwrap());
        let (_table, dataset) = round_trip(&batch([("amount", amounts as _)]), 8 << 20).await;
        let size = file_size(&dataset);
        assert!(size < ROWS * tenths_of_bytes / 10, "{size}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn long_text_is_compressed_whether_or_not_it_repeats_itself() {
    let mut random = StdRng::seed_from_u64(5);
    let letters = |random: &mut StdRng, count| -> String {
        (0..count)
            .map(|_| ['e', 't', ' ', 'a', 'ö', 'n'][random.random_range(0..6)])
            .collect()
    };
    // Symbols cannot shorten a paragraph that comes again and again by as much as LZ4 does.
    for (repeated, most_percent) in [(0, 55), (900, 20)] {
        let paragraph = letters(&mut random, repeated);
        let value = |row| {
            let count = if row == 700 {
                40_000
            } else {
                random.random_range(0..1000 - repeated)
            };
            (row % 9 > 0).then(|| letters(&mut random, count) + &paragraph)
        };
        let text = StringArray::from_iter(Vec::from_iter((0..1500).map(value)));
        let (plain, large) = (text.values().len(), cast(&text, &LargeUtf8).unwrap());
        let rows = batch([("text", Arc::new(text) as _), ("large", large)]);
        let (_table, dataset) = round_trip(&rows, 8 << 20).await;
        let size = file_size(&dataset);
        assert!(
            size < 2 * plain * most_percent / 100,
            "{size} of 2 x {plain}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn lance_can_copy_a_column_of_small_and_large_pages() {
    use lance::dataset::optimize::{CompactionMode, CompactionOptions, compact_files};
    const PAGE_ROWS: usize = 1 << 18;
    let mut random = StdRng::seed_from_u64(6);
    let value = |row| {
        if row < PAGE_ROWS {
            (row % 3) as f64
        } else {
            random.random()
        }
    };
    let values = Float64Array::from_iter_values((0..2 * PAGE_ROWS).map(value));
    let (table, rows) = (Scratch::new(), batch([("x", Arc::new(values) as _)]));
    let twice = InsertBuilder::new(&table.uri)
        .with_option("max_rows_per_file", rows.num_rows().to_string());
    let mut dataset = twice.execute(vec![rows.clone(); 2]).await.unwrap();
    let options = CompactionOptions {
        compaction_mode: Some(CompactionMode::ForceBinaryCopy),
        ..CompactionOptions::default()
    };
    compact_files(&mut dataset, options, None).await.unwrap();
    assert_eq!(dataset.fragments().len(), 1);
    let found = table.rows().await;
    assert!(
        found.column(0)
            == concat_batches(rows.schema_ref(), [&rows, &rows])
                .unwrap()
                .column(0)
    );
}
