//! Types that Lance would store unreadably, panic on or refuse: each is converted without loss, or
//! refused by name before anything is written.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::DataType::*;
use arrow::datatypes::{DataType, Field, Int32Type, IntervalUnit, TimeUnit};
use datafusion_lance::{Dataset, InsertBuilder, WriteMode, WriteParams};
use lance_file::version::LanceFileVersion::{self, Legacy, V2_0, V2_1, V2_2};

use super::scratch::*;

fn item(data_type: DataType) -> Arc<Field> {
    Arc::new(Field::new("item", data_type, true))
}

fn dictionary(key: DataType, values: DataType) -> DataType {
    Dictionary(Box::new(key), Box::new(values))
}

fn text(values: &[Option<&str>]) -> ArrayRef {
    Arc::new(StringArray::from(values.to_vec()))
}

fn numbers(values: &[Option<i32>]) -> ArrayRef {
    Arc::new(Int32Array::from(values.to_vec()))
}

fn cast_to(array: ArrayRef, types: &[DataType]) -> ArrayRef {
    types
        .iter()
        .fold(array, |array, to| cast(&array, to).unwrap())
}

fn pairs(values: ArrayRef) -> ArrayRef {
    Arc::new(FixedSizeListArray::new(
        item(values.data_type().clone()),
        2,
        values,
        None,
    ))
}

fn structs(fields: &[(&str, ArrayRef)]) -> ArrayRef {
    let field = |(name, array): &(&str, ArrayRef)| {
        (
            Arc::new(Field::new(*name, array.data_type().clone(), true)),
            Arc::clone(array),
        )
    };
    Arc::new(StructArray::from(Vec::from_iter(fields.iter().map(field))))
}

fn maps() -> ArrayRef {
    let keys = ["a", "b"].into_iter();
    Arc::new(MapArray::new_from_strings(keys, &numbers(&[Some(1), None]), &[0, 2, 2]).unwrap())
}

fn shown(array: &ArrayRef) -> Vec<String> {
    let options = arrow::util::display::FormatOptions::new().with_null("NULL");
    let formatter = arrow::util::display::ArrayFormatter::try_new(array, &options).unwrap();
    (0..array.len())
        .map(|row| formatter.value(row).to_string())
        .collect()
}

async fn create(
    table: &Scratch,
    version: LanceFileVersion,
    name: &str,
    array: ArrayRef,
) -> datafusion::error::Result<Dataset> {
    let params = WriteParams::with_storage_version(version);
    InsertBuilder::new(&table.uri)
        .with_params(&params)
        .execute(vec![batch([(name, array)])])
        .await
}

#[tokio::test]
async fn converted_types_read_back_the_same_values() {
    let (words, ints) = (
        text(&[Some("a"), None, Some(""), Some("a")]),
        numbers(&[Some(1), None, Some(3), Some(3)]),
    );
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>([
        Some(vec![Some(1), None]),
        None,
        Some(vec![]),
    ]);
    let zoned = Timestamp(TimeUnit::Second, Some("+01:00".into()));
    let keyed = |values: ArrayRef| {
        Arc::new(DictionaryArray::new(
            Int8Array::from(vec![Some(2), None, Some(0)]),
            values,
        )) as ArrayRef
    };
    let runs = RunArray::<Int32Type>::try_new(&vec![2, 3, 5, 6].into(), &words).unwrap();
    let cases: Vec<(LanceFileVersion, ArrayRef)> = vec![
        (V2_2, cast_to(words.clone(), &[Utf8View])),
        (V2_2, cast_to(words.clone(), &[BinaryView])),
        (
            V2_2,
            structs(&[("view", cast_to(words.clone(), &[Utf8View]))]),
        ),
        (V2_2, keyed(cast_to(words.clone(), &[Utf8View]))),
        (V2_2, keyed(cast_to(ints.clone(), &[Decimal128(9, 2)]))),
        (V2_2, keyed(cast_to(ints.clone(), &[Int64, zoned]))),
        (V2_2, cast_to(ints.clone(), &[Decimal32(9, 2)])),
        (V2_2, cast_to(ints.clone(), &[Decimal64(12, 2)])),
        (V2_2, cast_to(Arc::new(lists), &[ListView(item(Int32))])),
        (V2_2, Arc::new(runs)),
        (V2_2, pairs(words.clone())),
        (V2_2, pairs(ints.clone())),
        (V2_2, pairs(structs(&[("n", ints.clone())]))),
        (V2_0, pairs(structs(&[("n", ints.clone())]))),
        (
            V2_1,
            Arc::new(
                FixedSizeBinaryArray::try_from_sparse_iter_with_size(
                    [Some([]), None].into_iter(),
                    0,
                )
                .unwrap(),
            ),
        ),
        (V2_2, maps()),
        (V2_2, Arc::new(NullArray::new(2))),
        (Legacy, keyed(text(&[Some("a"), Some("b"), Some("c")]))),
    ];
    for (version, array) in cases {
        let table = Scratch::new();
        let case = format!("{} in {version}", array.data_type());
        create(&table, version, "c", Arc::clone(&array))
            .await
            .expect(&case);
        table
            .write(WriteMode::Append, batch([("c", array.slice(1, 1))]))
            .await
            .expect(&case);
        let expected = [shown(&array), shown(&array.slice(1, 1))].concat();
        assert_eq!(shown(&table.rows().await["c"]), expected, "{case}");
    }
}

#[tokio::test]
async fn refused_types_are_named_and_nothing_is_written() {
    let one = numbers(&[Some(1)]);
    let union = UnionArray::try_new(
        [(0, item(Int32))].into_iter().collect(),
        vec![0].into(),
        None,
        vec![one.clone()],
    );
    let cases: Vec<(LanceFileVersion, &str, ArrayRef)> = vec![
        (
            V2_2,
            "twins",
            structs(&[("x", one.clone()), ("x", one.clone())]),
        ),
        (V2_2, "", one.clone()),
        (V2_2, "back`tick", one.clone()),
        (V2_2, "inner", structs(&[("back`tick", one.clone())])),
        (V2_2, "a.b", one.clone()),
        (V2_2, "_rowid", one.clone()),
        (V2_2, "_row_created_at_version", one.clone()),
        (
            V2_2,
            "gap",
            new_null_array(&Interval(IntervalUnit::MonthDayNano), 1),
        ),
        (V2_2, "either", Arc::new(union.unwrap())),
        (V2_1, "map", maps()),
        (
            V2_0,
            "absent",
            new_null_array(structs(&[("x", one.clone())]).data_type(), 1),
        ),
        (Legacy, "hole", numbers(&[None])),
        (Legacy, "blank", text(&[Some("")])),
    ];
    for (version, name, array) in cases {
        let table = Scratch::new();
        assert_error(
            create(&table, version, name, array).await,
            &format!("column \"{name}\""),
        );
        assert_eq!(
            std::fs::read_dir(table.folder.path()).unwrap().count(),
            0,
            "{name}"
        );
    }
}

#[tokio::test]
async fn batches_may_together_outgrow_a_narrow_dictionary() {
    let words = |b: usize| {
        let words = StringArray::from_iter_values((0..300).map(|n| format!("{b}-{}", n % 50)));
        let parts = Int32Array::from_iter_values((0..300).map(|n| n % 2));
        batch([
            ("c", cast_to(Arc::new(words), &[dictionary(Int8, Utf8)])),
            ("p", Arc::new(parts) as _),
        ])
    };
    let expected = |batches: &[RecordBatch]| {
        let mut all = Vec::from_iter(batches.iter().flat_map(|batch| shown(&batch["c"])));
        all.sort();
        all
    };
    let batches = Vec::from_iter((0..8).map(words));
    let ours = Scratch::new();
    InsertBuilder::new(&ours.uri)
        .with_option("partitioned_by", "p")
        .execute(batches.clone())
        .await
        .unwrap();
    assert_eq!(expected(&[ours.rows().await]), expected(&batches));

    // Another tool's table keeps its narrow keys, so there the files are cut instead.
    let (theirs, append) = (Scratch::new(), mode(WriteMode::Append));
    let first = RecordBatchIterator::new([Ok(batches[0].clone())], batches[0].schema());
    Dataset::write(first, &theirs.uri, None).await.unwrap();
    InsertBuilder::new(&theirs.uri)
        .with_params(&append)
        .execute(batches[1..].to_vec())
        .await
        .unwrap();
    assert_eq!(expected(&theirs.fragments().await), expected(&batches));
}

#[tokio::test]
async fn an_append_converts_what_fits_and_refuses_what_would_change() {
    let lists = |name: &str, item: DataType| {
        let lists = ListArray::from_iter_primitive::<Int32Type, _, _>([Some(vec![Some(1), None])]);
        cast_to(
            Arc::new(lists),
            &[List(Arc::new(Field::new(name, item, true)))],
        )
    };
    let (one, word) = (numbers(&[Some(1)]), text(&[Some("a")]));
    let point = structs(&[("x", cast_to(one.clone(), &[Int64])), ("y", word.clone())]);
    let stored = batch([
        ("n", cast_to(one.clone(), &[Int64])),
        ("s", word.clone()),
        ("l", lists("item", Int64)),
        ("p", point),
    ]);
    let table = Scratch::new();
    table
        .write(WriteMode::Create, stored.clone())
        .await
        .unwrap();
    let point = structs(&[("y", word.clone()), ("x", one.clone())]);
    let given = batch([
        ("p", point),
        ("l", lists("element", Int32)),
        ("s", cast_to(word.clone(), &[LargeUtf8])),
        ("n", one.clone()),
    ]);
    table.write(WriteMode::Append, given).await.unwrap();
    assert_eq!(
        table.rows().await,
        concat_batches(&stored.schema(), [&stored, &stored]).unwrap()
    );

    let before = table.files();
    for (name, array) in [
        ("n", Arc::new(Float64Array::from(vec![1.5])) as ArrayRef),
        ("n", Arc::new(UInt64Array::from(vec![u64::MAX]))),
        ("n", text(&[Some("1")])),
        ("s", one.clone()),
        ("p", structs(&[("z", one.clone())])),
        ("unknown", one.clone()),
    ] {
        assert_error(
            table.write(WriteMode::Append, batch([(name, array)])).await,
            &format!("column \"{name}\""),
        );
    }
    assert_eq!(table.files(), before);
}

#[tokio::test]
async fn json_and_blob_columns_take_text_and_bytes() {
    let marked = |name: &str, data_type, key: &str, value: &str| {
        Field::new(name, data_type, true).with_metadata([(key.to_owned(), value.to_owned())].into())
    };
    let schema = arrow::datatypes::Schema::new(vec![
        marked("j", Utf8, "ARROW:extension:name", "arrow.json"),
        marked("b", LargeBinary, "lance-encoding:blob", "true"),
    ]);
    let columns = vec![
        text(&[Some("{\"a\":1}"), None]),
        cast_to(text(&[Some("x"), None]), &[LargeBinary]),
    ];
    let table = Scratch::new();
    table
        .write(
            WriteMode::Create,
            RecordBatch::try_new(Arc::new(schema), columns).unwrap(),
        )
        .await
        .unwrap();
    let context = table.session().await;
    count(&context, "INSERT INTO t VALUES ('[2]', X'79')").await;
    assert_error(
        run(&context, "INSERT INTO t VALUES ('{', NULL)").await,
        "column \"j\"",
    );
    let found = run(&context, "SELECT j, b FROM t LIMIT 9").await.unwrap();
    let found = concat_batches(&found[0].schema(), &found).unwrap();
    assert_eq!(shown(&found["j"]), ["{\"a\":1}", "NULL", "[2]"]);
    assert_eq!(shown(&found["b"]), ["78", "NULL", "79"]);
}
