//! Search against brute force, on fragment subsets, and on the types that need converting.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, FixedSizeListArray, Float32Array, Int32Array, LargeBinaryArray, RecordBatch,
    RecordBatchIterator, StringArray,
};
use arrow::datatypes::{DataType, Field, Float32Type, Int64Type, Schema};
use datafusion::prelude::{SessionContext, col, lit};
use datafusion_lance::{LanceTableProvider, Search, SessionContextExt};
use lance::Dataset;
use lance::index::DatasetIndexExt;
use lance_index::optimize::OptimizeOptions;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::Database;

type Vector = [f64; 3];
/// A condition in SQL, and the same on a row's id.
type Filter = (&'static str, fn(usize) -> bool);

fn distance(kind: &str, a: &Vector, b: &Vector) -> f64 {
    let dot = |a: &Vector, b: &Vector| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    match kind {
        "l2" => a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum(),
        "dot" => 1.0 - dot(a, b),
        _ => 1.0 - dot(a, b) / (dot(a, a) * dot(b, b)).sqrt(),
    }
}

#[tokio::test]
async fn a_query_vector_may_be_a_literal_of_any_width() {
    for width in [768, 4096] {
        let db = Database::new().await;
        db.rows(&format!("CREATE TABLE t (v FLOAT[{width}])")).await;
        db.rows(&format!("INSERT INTO t SELECT array_repeat(1.0, {width})"))
            .await;
        for (number, squared_distance) in [("-0.5", 2.25), ("3", 4.0)] {
            let query = vec![number; width].join(", ");
            let sql = format!("SELECT _distance FROM lance_vector_search('t', 'v', [{query}])");
            let expected = squared_distance * width as f64;
            assert_eq!(db.rows(&sql).await, [format!("{expected:.1}")]);
        }
    }
}

#[tokio::test]
async fn exact_search_equals_brute_force() {
    let mut random = StdRng::seed_from_u64(5);
    for (element, stable_row_ids) in [("FLOAT", false), ("FLOAT", true), ("DOUBLE", false)] {
        let db = Database::new().await;
        let mut vector = || [(); 3].map(|()| f64::from(random.random_range(-4.0f32..4.0)));
        let stored: Vec<Vector> = (0..150).map(|_| vector()).collect();
        let values = stored.iter().enumerate().map(|(id, v)| match id % 11 {
            0 => format!("({id}, NULL)"),
            _ => format!("({id}, {v:?})"),
        });
        let values = values.collect::<Vec<_>>();
        db.rows(&format!("CREATE TABLE t (id BIGINT, v {element}[3]) WITH (max_rows_per_file = 40, enable_stable_row_ids = {stable_row_ids})")).await;
        db.rows(&format!(
            "INSERT INTO t VALUES {}",
            values[..100].join(", ")
        ))
        .await;
        // With all its partitions probed, this index is exact too.
        db.rows("CREATE INDEX ON t (v) USING IVF_FLAT WITH (num_partitions = 2)")
            .await;
        db.rows(&format!(
            "INSERT INTO t VALUES {}",
            values[100..].join(", ")
        ))
        .await;
        Dataset::open(&db.uri("t"))
            .await
            .unwrap()
            .delete("id % 7 = 0")
            .await
            .unwrap();

        let filters: [Filter; 3] = [
            ("true", |_| true),
            ("id % 3 = 1", |id| id % 3 == 1),
            ("id >= 85 AND id < 105", |id| (85..105).contains(&id)),
        ];
        for (kind, use_index) in [
            ("l2", true),
            ("l2", false),
            ("cosine", true),
            ("dot", false),
        ] {
            for (k, (filter, passes)) in [200, 1, 9].into_iter().zip(filters) {
                let query = vector();
                let rows = stored
                    .iter()
                    .enumerate()
                    .filter(|(id, _)| id % 7 != 0 && id % 11 != 0 && passes(*id));
                let mut expected: Vec<_> = rows
                    .map(|(id, v)| (distance(kind, v, &query), id))
                    .collect();
                expected.sort_by(|a, b| a.0.total_cmp(&b.0));
                expected.truncate(k);

                let sql = format!(
                    "SELECT id, _distance FROM lance_vector_search('t', 'v', {query:?}, k => {k}, nprobes => 2, \
                     distance_type => '{kind}', use_index => {use_index}) WHERE {filter}"
                );
                let found = db.rows(&sql).await;
                assert_eq!(found.len(), expected.len(), "{sql}");
                for (row, (distance, id)) in found.iter().zip(expected) {
                    let (found_id, found_distance) = row.split_once(' ').unwrap();
                    assert_eq!(found_id, id.to_string(), "{sql}");
                    assert!(
                        (found_distance.parse::<f64>().unwrap() - distance).abs() < 1e-3,
                        "{sql}"
                    );
                }
            }
        }
    }
}

#[tokio::test]
async fn an_indexed_search_finds_what_lances_scanner_finds() {
    let mut random = StdRng::seed_from_u64(6);
    for (kind, stable_row_ids) in [("l2", true), ("cosine", false), ("dot", true)] {
        let db = Database::new().await;
        let mut vector = || [(); 3].map(|()| random.random_range(-4.0f32..4.0));
        let values = Vec::from_iter((0..600).map(|id| format!("({id}, {:?})", vector())));
        let (first, later) = (values[..400].join(", "), values[400..].join(", "));
        for sql in [
            format!(
                "CREATE TABLE t (id BIGINT, v FLOAT[3]) WITH (max_rows_per_file = 150, enable_stable_row_ids = {stable_row_ids})"
            ),
            format!("INSERT INTO t VALUES {first}"),
            format!(
                "CREATE INDEX ON t (v) USING IVF_SQ WITH (num_partitions = 6, distance_type = '{kind}')"
            ),
            format!("INSERT INTO t VALUES {later}"),
            "UPDATE t SET v = [1, 2, id / 100.0] WHERE id % 50 = 1".to_owned(),
            "DELETE FROM t WHERE id % 7 = 0".to_owned(),
        ] {
            db.rows(&sql).await;
        }
        // A second segment, after which the index has every row.
        let mut dataset = Dataset::open(&db.uri("t")).await.unwrap();
        let appending = OptimizeOptions::append();
        dataset.optimize_indices(&appending).await.unwrap();
        assert_eq!(dataset.load_indices().await.unwrap().len(), 2);

        for (k, nprobes, filter) in [
            (1, Some(1), "true"),
            (25, Some(2), "true"),
            (600, Some(6), "true"),
            (10, None, "true"),
            (10, Some(3), "id % 2 = 1"),
        ] {
            let (query, mut scanner) = (vector(), dataset.scan());
            let wanted = Float32Array::from(query.to_vec());
            scanner.prefilter(true).nearest("v", &wanted, k).unwrap();
            scanner.filter(filter).unwrap();
            let mut sql = format!("SELECT id FROM lance_vector_search(t, v, {query:?}, {k}");
            if let Some(nprobes) = nprobes {
                scanner.nprobes(nprobes);
                sql += &format!(", nprobes => {nprobes}");
            }
            let sql = format!("{sql}) WHERE {filter}");
            let mut found = ids(db.context.lance_sql(&sql).await.unwrap()).await;
            let expected = scanner.try_into_batch().await.unwrap();
            let mut expected = expected["id"].as_primitive::<Int64Type>().values().to_vec();
            // Equal distances come in another order.
            found.sort_unstable();
            expected.sort_unstable();
            assert_eq!(found, expected, "{kind}: {sql}");
        }
    }
}

async fn ids(frame: datafusion::prelude::DataFrame) -> Vec<i64> {
    let batches = frame.collect().await.unwrap();
    batches
        .iter()
        .flat_map(|batch| {
            batch
                .column(0)
                .as_primitive::<Int64Type>()
                .values()
                .to_vec()
        })
        .collect()
}

#[tokio::test]
async fn a_subset_of_fragments_is_searched_alone() {
    let db = Database::new().await;
    db.rows(
        "CREATE TABLE t WITH (max_rows_per_file = 10, enable_stable_row_ids = true) AS \
         SELECT value AS id, CAST([value, 0] AS FLOAT[2]) AS v, 'w' || (value % 10) AS s FROM range(30) ORDER BY id",
    )
    .await;
    for index in [
        "SELECT 1",
        "CREATE INDEX ON t (v) USING IVF_FLAT",
        "CREATE INDEX ON t (s) USING FTS",
    ] {
        db.rows(index).await;
        let table = LanceTableProvider::open(&db.uri("t")).await.unwrap();
        let frame = |search| {
            db.context
                .read_table(table.clone().with_fragments([1]).search(search).unwrap())
                .unwrap()
        };
        let nearest = Search::vector("v", [0.0, 0.0]).with_k(2);
        assert_eq!(ids(frame(nearest.clone())).await, [10, 11]);
        assert_eq!(
            ids(frame(nearest.clone().with_prefilter(false))).await,
            [10, 11]
        );
        assert_eq!(ids(frame(Search::text("s", "w3"))).await, [13]);
        assert_eq!(
            ids(frame(Search::hybrid("v", [0.0, 0.0], "s", "w1").with_k(2))).await,
            [11, 10]
        );
        let filtered = frame(nearest).filter(col("id").gt(lit(15))).unwrap();
        assert_eq!(
            ids(filtered.filter(col("id").not_eq(lit(17))).unwrap()).await,
            [16, 18]
        );
    }
}

#[tokio::test]
async fn without_the_plugin_a_search_runs_but_cannot_be_filtered() {
    let db = Database::new().await;
    db.rows(
        "CREATE TABLE t AS SELECT value AS id, CAST([value, 0] AS FLOAT[2]) AS v FROM range(5)",
    )
    .await;
    let table = LanceTableProvider::open(&db.uri("t")).await.unwrap();
    let frame = SessionContext::new()
        .read_table(table.search(Search::vector("v", [9, 0]).with_k(1)).unwrap())
        .unwrap();
    assert_eq!(ids(frame.clone()).await, [4]);
    let error = frame
        .filter(col("id").lt(lit(3)))
        .unwrap()
        .collect()
        .await
        .unwrap_err();
    assert!(error.to_string().contains("install_lance"), "{error}");
}

#[tokio::test]
async fn found_rows_have_the_types_of_a_scan() {
    let db = Database::new().await;
    let vectors = [3.0, 1.0, 2.0].map(|x| Some([Some(x)]));
    let vectors = FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(vectors, 1);
    let tagged = |field: Field, key: &str, value: &str| {
        field.with_metadata(HashMap::from([(key.to_owned(), value.to_owned())]))
    };
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Int32Array::from(vec![3, 1, 2])),
        Arc::new(vectors),
        Arc::new(StringArray::from(vec![
            Some(r#"{"a":3}"#),
            Some("[1]"),
            None,
        ])),
        Arc::new(LargeBinaryArray::from_vec(vec![b"\x03", b"\x01", b"\x02"])),
    ];
    let schema = Arc::new(Schema::new(vec![
        Field::new("My id", DataType::Int32, false),
        Field::new("v", columns[1].data_type().clone(), true),
        tagged(
            Field::new("doc", DataType::Utf8, true),
            "ARROW:extension:name",
            "arrow.json",
        ),
        tagged(
            Field::new("blob", DataType::LargeBinary, true),
            "lance-encoding:blob",
            "true",
        ),
    ]));
    let batch = RecordBatch::try_new(Arc::clone(&schema), columns);
    let params = lance::dataset::WriteParams::with_storage_version(
        lance_file::version::LanceFileVersion::V2_1,
    );
    Dataset::write(
        RecordBatchIterator::new([batch], schema),
        &db.uri("t"),
        Some(params),
    )
    .await
    .unwrap();
    let table = LanceTableProvider::open(&db.uri("t")).await.unwrap();
    db.context
        .register_table(
            "with_ids",
            Arc::new(table.with_system_columns(&["_rowid"]).unwrap()),
        )
        .unwrap();

    for (table, columns) in [
        ("t", r#"doc, "My id""#),
        ("t", r#"blob, doc, "My id""#),
        ("with_ids", "_rowid, v"),
    ] {
        let scanned = db
            .rows(&format!(
                r#"SELECT {columns} FROM {table} WHERE "My id" > 0 ORDER BY "My id""#
            ))
            .await;
        let found = db.rows(&format!(r#"SELECT {columns} FROM lance_vector_search('{table}', 'v', [0]) WHERE "My id" > 0"#)).await;
        assert_eq!(found, scanned);
    }
}

#[tokio::test]
async fn half_floats_and_bytes_are_searched() {
    let db = Database::new().await;
    db.rows(
        "CREATE TABLE t AS SELECT value AS id, arrow_cast([value, 0], 'FixedSizeList(2, Float16)') AS h, \
         arrow_cast([value, 0], 'FixedSizeList(2, UInt8)') AS b, arrow_cast([value, 0], 'FixedSizeList(2, Int8)') AS i FROM range(4)",
    )
    .await;
    for (column, query, expected) in [
        ("h", "[2.5, 0]", "0.25"),
        ("b", "[7, 1]", "2.0"),
        ("i", "[-2, 0]", "4.0"),
    ] {
        let sql =
            format!("SELECT _distance FROM lance_vector_search('t', '{column}', {query}, k => 1)");
        assert_eq!(db.rows(&sql).await, [expected]);
    }
    let error = super::error(
        &db.context,
        "SELECT * FROM lance_vector_search('t', 'b', [256, 0])",
    )
    .await;
    assert!(error.contains("256"), "{error}");
}
