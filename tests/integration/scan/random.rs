//! Seeded random columns of every stored type, in shapes that lead to each of Lance's encodings.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, sort, take};
use arrow::datatypes::{DataType, Field, Int64Type, TimeUnit, i256};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

pub(super) fn flat_types() -> Vec<DataType> {
    use DataType::*;
    vec![
        Boolean,
        Int8,
        Int16,
        Int32,
        Int64,
        UInt8,
        UInt16,
        UInt32,
        UInt64,
        Float16,
        Float32,
        Float64,
        Decimal128(20, 3),
        Decimal256(50, 2),
        Date32,
        Date64,
        Time32(TimeUnit::Second),
        Time64(TimeUnit::Nanosecond),
        Timestamp(TimeUnit::Microsecond, None),
        Timestamp(TimeUnit::Millisecond, Some("+02:00".into())),
        Duration(TimeUnit::Millisecond),
        Utf8,
        LargeUtf8,
        Binary,
        LargeBinary,
    ]
}

pub(super) fn other_types() -> Vec<DataType> {
    use DataType::*;
    vec![
        FixedSizeBinary(8),
        Dictionary(Box::new(Int32), Box::new(Utf8)),
        DataType::new_list(Int64, true),
        DataType::new_fixed_size_list(Float32, 4, true),
        Struct(vec![Field::new("a", Int64, true), Field::new("b", Utf8, true)].into()),
    ]
}

/// `longest` limits strings.
pub(super) fn column(
    random: &mut StdRng,
    data_type: &DataType,
    rows: usize,
    longest: usize,
) -> ArrayRef {
    match data_type {
        DataType::Struct(fields) => {
            let children = fields
                .iter()
                .map(|field| column(random, field.data_type(), rows, longest))
                .collect();
            return Arc::new(StructArray::new(
                fields.clone(),
                children,
                nulls(random, rows),
            ));
        }
        DataType::Dictionary(_, values) => {
            return cast(&column(random, values, rows, longest), data_type).unwrap();
        }
        _ => {}
    }
    let size = *[1, 3, 40, 40, 3000, 3000].choose(random).unwrap();
    let pool = pool(random, data_type, size, longest);
    let pool = sort(&pool, None).unwrap_or(pool);
    let (size, shape) = (pool.len(), random.random_range(0..5));
    let picks = (0..rows).map(|row| match shape {
        0 => row * size / rows,
        1 => size - 1 - row * size / rows,
        2 => (row * size / rows + random.random_range(0..1 + size / 8)) % size,
        _ => random.random_range(0..size),
    } as u32);
    let picks = UInt32Array::new(picks.collect(), nulls(random, rows));
    take(&pool, &picks, None).unwrap()
}

/// Some may be NULL or empty, and some may be longer than a chunk.
pub(super) fn lists(random: &mut StdRng, item: &DataType, rows: usize) -> ArrayRef {
    let (least, has_long) = (random.random_range(0..2), random.random_bool(0.3));
    let length = |row| match has_long && row % 700 == 1 {
        true => random.random_range(1000..5000),
        false => random.random_range(least..6),
    };
    let offsets = OffsetBuffer::<i32>::from_lengths(Vec::from_iter((0..rows).map(length)));
    let items = column(random, item, offsets[rows] as usize, 80);
    let field = Arc::new(Field::new_list_field(item.clone(), true));
    Arc::new(ListArray::new(field, offsets, items, nulls(random, rows)))
}

/// Values of up to about 1 kB, with some characters that are too rare to get a symbol.
pub(super) fn long_text(random: &mut StdRng, rows: usize) -> ArrayRef {
    let null_share = *[0.0, 0.2].choose(random).unwrap();
    let value = |row| {
        let parts = if row == 0 {
            100
        } else {
            random.random_range(0..100)
        };
        let part = |_| match random.random_bool(0.1) {
            true => random.random::<char>().to_string(),
            false => text(random, false, 0),
        };
        let value: String = (0..parts).map(part).collect();
        (row == 0 || !random.random_bool(null_share)).then_some(value)
    };
    Arc::new(StringArray::from_iter(Vec::from_iter((0..rows).map(value))))
}

fn nulls(random: &mut StdRng, rows: usize) -> Option<NullBuffer> {
    match random.random_range(0..12) {
        0 => Some(NullBuffer::new_null(rows)),
        1 | 2 => Some((0..rows).map(|_| random.random_bool(0.8)).collect()),
        3 => Some((0..rows).map(|row| row > rows / 3).collect()),
        4 => Some((0..rows).map(|row| row < rows / 2).collect()),
        5 => Some((0..rows).map(|row| row % 5000 != 17).collect()),
        _ => None,
    }
}

fn pool(random: &mut StdRng, data_type: &DataType, size: usize, longest: usize) -> ArrayRef {
    let has_extremes = random.random_bool(0.5);
    let mut numbers = |low: i128, high: i128| -> Vec<i128> {
        let mut number = || match random.random_range(0..10) {
            0 if has_extremes => *[low, high].choose(random).unwrap(),
            1 if has_extremes => random.random_range(low..=high),
            _ => random.random_range(0..=high.min(5000)),
        };
        (0..size).map(|_| number()).collect()
    };
    let typed = |values: Vec<i128>| {
        let width = data_type.primitive_width().unwrap();
        let bytes = values.iter().flat_map(|value| {
            i256::from_i128(*value)
                .to_le_bytes()
                .into_iter()
                .take(width)
        });
        let buffer = arrow::buffer::Buffer::from_slice_ref(bytes.collect::<Vec<_>>());
        make_array(
            ArrayData::builder(data_type.clone())
                .len(values.len())
                .add_buffer(buffer)
                .build()
                .unwrap(),
        )
    };
    let bits = data_type.primitive_width().unwrap_or(0) * 8;
    match data_type {
        DataType::Boolean => Arc::new(
            numbers(0, 1)
                .iter()
                .map(|value| Some(*value == 1))
                .collect::<BooleanArray>(),
        ),
        _ if data_type.is_signed_integer() => {
            typed(numbers(-1 << (bits - 1), (1 << (bits - 1)) - 1))
        }
        _ if data_type.is_unsigned_integer() => typed(numbers(0, (1 << bits) - 1)),
        DataType::Decimal128(..) | DataType::Decimal256(..) => {
            typed(numbers(1 - 10_i128.pow(20), 10_i128.pow(20) - 1))
        }
        DataType::Date32 => typed(numbers(-50_000, 50_000)),
        DataType::Date64 => typed(
            numbers(-50_000, 50_000)
                .iter()
                .map(|days| days * 86_400_000)
                .collect(),
        ),
        DataType::Time32(_) | DataType::Time64(_) => typed(numbers(0, 86_399)),
        DataType::Timestamp(..) | DataType::Duration(_) => typed(numbers(-1 << 42, 1 << 42)),
        _ if data_type.is_floating() => {
            let special = [
                f64::NAN,
                -f64::NAN,
                0.0,
                -0.0,
                f64::INFINITY,
                f64::NEG_INFINITY,
                f64::MAX,
                5e-324,
            ];
            let values = (0..size).map(|_| match random.random_range(0..8) {
                0 | 1 if has_extremes => *special.choose(random).unwrap(),
                _ => f64::from(random.random_range(-2000..2000)) / 8.0,
            });
            cast(&Float64Array::from_iter_values(values), data_type).unwrap()
        }
        DataType::Utf8 | DataType::LargeUtf8 => {
            let values = (0..size).map(|_| text(random, has_extremes, longest));
            cast(
                &StringArray::from_iter_values(values.collect::<Vec<_>>()),
                data_type,
            )
            .unwrap()
        }
        DataType::Binary | DataType::LargeBinary => {
            let values = (0..size).map(|_| {
                let len = *[0, 1, 5, 30, 70].choose(random).unwrap();
                let high = if random.random_bool(0.2) { 255 } else { 0 };
                (0..len)
                    .map(|_| random.random::<u8>() | high)
                    .collect::<Vec<_>>()
            });
            cast(
                &BinaryArray::from_iter_values(values.collect::<Vec<_>>()),
                data_type,
            )
            .unwrap()
        }
        DataType::FixedSizeBinary(_) => {
            let values = numbers(i64::MIN.into(), i64::MAX.into())
                .into_iter()
                .map(|value| (value as i64).to_be_bytes());
            Arc::new(FixedSizeBinaryArray::try_from_iter(values).unwrap())
        }
        DataType::List(_) => {
            let lists = numbers(0, 5000)
                .into_iter()
                .map(|n| Some((0..n % 4).map(move |at| Some(((n + at) % 50) as i64))));
            Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists))
        }
        DataType::FixedSizeList(item, len) => {
            let values =
                Float32Array::from_iter_values((0..size * *len as usize).map(|_| random.random()));
            Arc::new(FixedSizeListArray::new(
                Arc::clone(item),
                *len,
                Arc::new(values),
                None,
            ))
        }
        other => panic!("no values of {other}"),
    }
}

fn text(random: &mut StdRng, has_extremes: bool, longest: usize) -> String {
    let words = [
        "a",
        "ab",
        "abc",
        "Apple ",
        "banana ",
        "é",
        "日本語",
        "%",
        "_",
        "\\",
        "zebra-",
        "\u{10FFFF}",
        "\0",
        "7",
    ];
    let count = *[0, 1, 2, 4, 9].choose(random).unwrap();
    let shared = if has_extremes && random.random_bool(0.1) {
        "z".repeat(random.random_range(0..longest))
    } else {
        String::new()
    };
    (0..count).fold(shared, |text, _| text + words.choose(random).unwrap())
}
