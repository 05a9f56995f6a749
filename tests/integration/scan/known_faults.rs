//! Queries that Lance's own provider, or another connector, has answered wrongly.

use std::collections::HashMap;

use arrow::array::*;
use arrow::datatypes::{DataType, Field, Int32Type, Schema};
use lance::blob::{BlobArrayBuilder, blob_field};
use lance_file::version::LanceFileVersion;

use super::BuiltinIndexType::{BTree, Bitmap, ZoneMap};
use super::*;

/// `values` over and over, since indexes are consulted only for more than a zone of rows.
fn repeated(name: &str, values: impl Array + 'static) -> RecordBatch {
    let picks =
        UInt32Array::from_iter_values((0..values.len() as u32).cycle().take(values.len() * 9000));
    batch([(name, arrow::compute::take(&values, &picks, None).unwrap())])
}

async fn indexed(rows: RecordBatch, kind: BuiltinIndexType) -> Stored {
    let column = rows.schema().field(0).name().clone();
    let mut stored = Stored::new(rows).await;
    stored.index(&column, kind).await.unwrap();
    stored
}

async fn single(name: &str, values: impl Array + 'static) -> (Stored, SessionContext) {
    let stored = Stored::new(batch([(name, Arc::new(values))]))
        .await
        .analyzed()
        .await;
    let ctx = stored.plain().await;
    (stored, ctx)
}

#[tokio::test]
async fn indexes_lose_no_rows() {
    for kind in [BTree, Bitmap] {
        let stored = indexed(
            repeated("b", BooleanArray::from(vec![Some(true), Some(false), None])),
            kind,
        )
        .await;
        let sql = "SELECT DISTINCT b FROM t WHERE NOT (b IS TRUE) ORDER BY b";
        assert_eq!(rows(&stored.plain().await, sql).await, ["false", "NULL"]);
    }
    let words: DictionaryArray<Int32Type> = ["ab", "b"].into_iter().collect();
    let stored = indexed(repeated("c", words), ZoneMap).await;
    assert_eq!(
        rows(
            &stored.plain().await,
            "SELECT DISTINCT c FROM t WHERE c LIKE 'a%'"
        )
        .await,
        ["ab"]
    );

    let stored = indexed(
        repeated("f", Float64Array::from(vec![-f64::NAN, 1.0])),
        ZoneMap,
    )
    .await;
    assert_eq!(
        rows(&stored.plain().await, "SELECT count(*) FROM t WHERE f < 0").await,
        ["9000"]
    );

    let stored = indexed(
        repeated("v", Int64Array::from(vec![Some(4), None, Some(6)])),
        BTree,
    )
    .await;
    assert_eq!(
        rows(
            &stored.plain().await,
            "SELECT DISTINCT v FROM t WHERE v <> 5 ORDER BY v"
        )
        .await,
        ["4", "6"]
    );
}

#[tokio::test]
async fn an_index_says_nothing_of_later_fragments() {
    let mut stored = indexed(repeated("k", Int64Array::from(vec![1, 2])), ZoneMap).await;
    stored.append(batch([("k", longs([3]))])).await;
    let found = run(
        &stored.plain().await,
        "SELECT DISTINCT k FROM t WHERE k >= 2 ORDER BY k",
    )
    .await;
    assert_eq!(found.rows, ["2", "3"]);
    assert!(found.explained().contains("indexes=[k_idx]"));
}

#[tokio::test]
async fn numbers_compare_as_in_datafusion() {
    let (_stored, ctx) = single("f", Float64Array::from(vec![0.0, -0.0])).await;
    assert_eq!(rows(&ctx, "SELECT f FROM t WHERE f = 0").await, ["0.0"]);
    let (_stored, ctx) = single("f", Float64Array::from(vec![-f64::NAN, 1.0])).await;
    assert_eq!(rows(&ctx, "SELECT f FROM t WHERE f < 0").await, ["NaN"]);
    let amounts = Decimal128Array::from(vec![4250, 4251])
        .with_precision_and_scale(8, 3)
        .unwrap();
    let (_stored, ctx) = single("amt", amounts).await;
    assert_eq!(
        rows(&ctx, "SELECT amt FROM t WHERE amt > 4.25").await,
        ["4.251"]
    );
}

#[tokio::test]
async fn a_map_can_be_filtered_by_key() {
    let mut maps = MapBuilder::new(None, StringBuilder::new(), Int64Builder::new());
    for (key, value) in [("a", 1), ("a", 2), ("b", 1)] {
        maps.keys().append_value(key);
        maps.values().append_value(value);
        maps.append(true).unwrap();
    }
    let (_stored, ctx) = single("m", maps.finish()).await;
    assert_eq!(
        rows(&ctx, "SELECT m FROM t WHERE m['a'] = 1").await,
        ["{a: 1}"]
    );
}

#[tokio::test]
async fn limits_count_live_rows_that_passed_every_filter() {
    let (_stored, ctx) = single("n", Int64Array::from(vec![1, 2])).await;
    assert_eq!(
        rows(&ctx, "SELECT n FROM t LIMIT 9223372036854775807 OFFSET 1").await,
        ["2"]
    );
    let (_stored, ctx) = single("s", StringArray::from(vec!["p", "q", "a-b-c"])).await;
    assert_eq!(
        rows(&ctx, "SELECT s FROM t WHERE s LIKE 'a%b%' LIMIT 1").await,
        ["a-b-c"]
    );
    let (mut stored, ctx) = single("n", Int64Array::from_iter_values(1..=10)).await;
    stored.dataset.delete("n IN (2, 3, 6)").await.unwrap();
    assert_eq!(
        rows(&ctx, "SELECT n FROM t LIMIT 3 OFFSET 2").await,
        ["5", "7", "8"]
    );
}

#[tokio::test]
async fn rows_are_counted_without_columns() {
    let (_stored, ctx) = single("n", Int64Array::from_iter_values(0..4)).await;
    assert_eq!(rows(&ctx, "SELECT 1 FROM t").await, ["1"; 4]);
    assert_eq!(
        rows(&ctx, "SELECT count(*) FROM t WHERE n > 9").await,
        ["0"]
    );
}

#[tokio::test]
async fn names_stay_names() {
    let stored = Stored::new(batch([
        ("*", longs([1, 2])),
        ("UserId", longs([1, 2])),
        ("userid", longs([2, 1])),
    ]))
    .await;
    let ctx = stored.analyzed_session().await;
    assert_eq!(rows(&ctx, r#"SELECT sum("*") FROM t"#).await, ["3"]);
    assert_eq!(
        rows(&ctx, r#"SELECT "UserId", userid FROM t WHERE "UserId" = 1"#).await,
        ["1 2"]
    );
    assert_eq!(
        rows(&ctx, r#"SELECT "UserId", userid FROM t WHERE userid = 1"#).await,
        ["2 1"]
    );
}

#[tokio::test]
async fn views_are_stored_as_plain_strings() {
    let (mut stored, ctx) = single("s", StringArray::from(vec!["a"])).await;
    run(&ctx, "INSERT INTO t VALUES (arrow_cast('b', 'Utf8View'))").await;
    assert_eq!(
        rows(
            &ctx,
            "SELECT s FROM t WHERE s = arrow_cast('b', 'Utf8View')"
        )
        .await,
        ["b"]
    );
    stored.dataset.checkout_latest().await.unwrap();
    assert_eq!(
        stored.dataset.schema().fields[0].data_type(),
        DataType::Utf8
    );
}

fn with_field(field: Field, values: ArrayRef) -> RecordBatch {
    let schema = Schema::new(vec![Field::new("id", DataType::Int64, false), field]);
    RecordBatch::try_new(
        Arc::new(schema),
        vec![longs(0..values.len() as i64), values],
    )
    .unwrap()
}

#[tokio::test]
async fn json_reads_as_text() {
    let extension = HashMap::from([("ARROW:extension:name".to_owned(), "arrow.json".to_owned())]);
    let documents = Arc::new(StringArray::from(vec![
        Some(r#"{"a":1}"#),
        None,
        Some("[2]"),
    ]));
    let stored = Stored::new(with_field(
        Field::new("c", DataType::Utf8, true).with_metadata(extension),
        documents,
    ))
    .await;
    let ctx = stored.analyzed_session().await;
    assert_eq!(
        rows(&ctx, "SELECT c FROM t").await,
        [r#"{"a":1}"#, "NULL", "[2]"]
    );
    assert_eq!(rows(&ctx, "SELECT id FROM t WHERE c = '[2]'").await, ["2"]);
}

#[tokio::test]
async fn blobs_read_as_their_bytes() {
    let mut described = BlobArrayBuilder::new(3);
    described.push_bytes(b"\x01\x02").unwrap();
    described.push_null().unwrap();
    described.push_bytes(vec![7; 100_000]).unwrap();
    let plain = LargeBinaryArray::from(vec![Some(&b"\x01\x02"[..]), None, Some(&[7; 100_000])]);
    let marked = HashMap::from([("lance-encoding:blob".to_owned(), "true".to_owned())]);
    let marked = Field::new("c", DataType::LargeBinary, true).with_metadata(marked);
    for (version, written) in [
        (
            LanceFileVersion::V2_2,
            with_field(blob_field("c", true), described.finish().unwrap()),
        ),
        (
            LanceFileVersion::V2_1,
            with_field(marked.clone(), Arc::new(plain.clone())),
        ),
        (LanceFileVersion::V2_0, with_field(marked, Arc::new(plain))),
    ] {
        let params = WriteParams {
            data_storage_version: Some(version),
            ..Default::default()
        };
        let mut stored = Stored::with(written, params).await;
        let ctx = stored.analyzed_session().await;
        assert_eq!(
            rows(&ctx, "SELECT count(c) FROM t").await,
            ["2"],
            "{version}"
        );
        assert_eq!(rows(&ctx, "SELECT id FROM t WHERE c IS NULL").await, ["1"]);
        assert_eq!(
            rows(&ctx, "SELECT c FROM t WHERE id < 2").await,
            ["0102", "NULL"]
        );
        stored.dataset.delete("id = 0").await.unwrap();
        assert_eq!(
            rows(&ctx, "SELECT c FROM t WHERE c > X'00'").await,
            ["07".repeat(100_000)]
        );
    }
}

#[tokio::test]
async fn the_row_counts_of_early_writers_are_not_believed() {
    let params = WriteParams {
        data_storage_version: Some(LanceFileVersion::Legacy),
        ..Default::default()
    };
    let mut stored = Stored::with(counting(100), params).await;
    stored.dataset.delete("k < 10").await.unwrap();
    for claimed in [None, Some(70)] {
        let mut manifest = stored.dataset.manifest().clone();
        manifest.writer_version = None;
        let fragment = &mut Arc::make_mut(&mut manifest.fragments)[0];
        fragment.physical_rows = claimed;
        fragment.deletion_file.as_mut().unwrap().num_deleted_rows = claimed;
        let store = stored.dataset.object_store(None).await.unwrap();
        let path = &stored.dataset.manifest_location().path;
        lance_table::io::commit::write_manifest_file_to_path(
            &store,
            &mut manifest,
            None,
            path,
            None,
        )
        .await
        .unwrap();
        let ctx = stored.plain().await;
        assert_eq!(rows(&ctx, "SELECT count(*) FROM t").await, ["90"]);
        assert_eq!(rows(&ctx, "SELECT sum(k) FROM t").await, ["4905"]);
    }
}

#[tokio::test]
async fn a_guarded_division_does_not_raise() {
    let mut stored = Stored::new(batch([
        ("a", longs([6, 6, 6, 1])),
        ("b", longs([0, 2, 3, 3])),
    ]))
    .await;
    let ctx = stored.plain().await;
    assert_eq!(
        rows(
            &ctx,
            "SELECT b FROM t WHERE b <> 0 AND a / b > 1 ORDER BY b"
        )
        .await,
        ["2", "3"]
    );
    stored.dataset.delete("b = 0").await.unwrap();
    assert_eq!(
        rows(&ctx, "SELECT b FROM t WHERE a / b > 1 ORDER BY b").await,
        ["2", "3"]
    );
}

#[tokio::test]
async fn a_field_of_a_null_struct_is_null() {
    let field = Arc::new(Field::new("x", DataType::Int64, false));
    let structs = StructArray::new(
        vec![field].into(),
        vec![longs([1, 2])],
        Some(vec![true, false].into()),
    );
    let (_stored, ctx) = single("s", structs).await;
    assert_eq!(
        rows(&ctx, "SELECT s.x, s.x + 1 FROM t").await,
        ["1 2", "NULL NULL"]
    );
    assert_eq!(
        rows(&ctx, "SELECT count(*) FROM t WHERE s.x = 2").await,
        ["0"]
    );
}

#[tokio::test]
async fn bounds_are_not_cast() {
    let (stored, plain) = single("n", Int64Array::from(vec![2, 9, 10])).await;
    for ctx in [plain, stored.installed().await] {
        let sql = "SELECT min(CAST(n AS VARCHAR)), max(CAST(n AS VARCHAR)) FROM t";
        assert_eq!(rows(&ctx, sql).await, ["10 9"]);
    }
}

#[tokio::test]
async fn extreme_keys_can_be_joined() {
    let (_stored, ctx) = single("n", Int64Array::from(vec![i64::MIN, i64::MAX, i64::MAX])).await;
    assert_eq!(
        rows(&ctx, "SELECT count(*) FROM t a JOIN t b USING (n)").await,
        ["5"]
    );
    let (_stored, ctx) = single("n", UInt64Array::from(vec![0, u64::MAX, u64::MAX])).await;
    assert_eq!(
        rows(&ctx, "SELECT count(*) FROM t a JOIN t b USING (n)").await,
        ["5"]
    );
}
