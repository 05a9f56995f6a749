//! `ORDER BY` a distance against DataFusion, and what SQL alone cannot show of the kNN join.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, FixedSizeListArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use datafusion::catalog::MemorySchemaProvider;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion_lance::SessionContextExt;
use futures::TryStreamExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::{Database, try_rows};

const DIMENSION: usize = 9;

/// Mostly vectors so close to `centre` that `f32` cannot order their distances, and odd ones.
fn hard_vector(random: &mut StdRng, centre: &[f64]) -> Option<Vec<Option<f64>>> {
    let near = |number: &f64| Some(number * (1.0 + random.random_range(-2e-7..2e-7)));
    let mut vector: Vec<_> = centre.iter().map(near).collect();
    match random.random_range(0..150) {
        0 => return None,
        1 => vector[3] = None,
        2 => vector.fill(Some(0.0)),
        3 => vector[0] = Some(f64::NAN),
        4 => vector[8] = Some(f64::NEG_INFINITY),
        5 => vector[1] = Some(3e38),
        6 => vector.fill(Some(1e-30)),
        7..20 => vector.fill_with(|| Some(random.random_range(-9.0..9.0))),
        _ => {}
    }
    Some(vector)
}

#[tokio::test]
async fn order_by_distance_equals_datafusion() {
    let mut random = StdRng::seed_from_u64(16);
    for (item, scale) in [
        (DataType::Float32, 1.0),
        (DataType::Float32, 1e-22),
        (DataType::Float64, 1e3),
        (DataType::Float16, 1.0),
    ] {
        let mut point = || [(); DIMENSION].map(|()| scale * random.random_range(-5.0..5.0));
        let (centre, far) = (point(), point());
        let vectors = (0..600).map(|_| hard_vector(&mut random, &centre));
        let vectors =
            FixedSizeListArray::from_iter_primitive::<Float64Type, _, _>(vectors, DIMENSION as i32);
        let to = DataType::new_fixed_size_list(item.clone(), DIMENSION as i32, true);
        let rows = RecordBatch::try_from_iter([
            (
                "id",
                Arc::new(Int64Array::from_iter_values(0..600)) as ArrayRef,
            ),
            ("v", arrow::compute::cast(&vectors, &to).unwrap()),
        ]);
        let db = Database::new().await;
        let catalog = db.context.catalog("datafusion").unwrap();
        let schema = Arc::new(MemorySchemaProvider::new());
        catalog.register_schema("memory", schema).unwrap();
        db.context
            .register_batch("memory.t", rows.unwrap())
            .unwrap();
        db.rows("CREATE TABLE t WITH (max_rows_per_file = 250) AS SELECT * FROM memory.t")
            .await;
        db.rows("SET datafusion.execution.batch_size = 100").await;

        let queries = [
            &centre[..],
            &far,
            &far,
            &[0.0; DIMENSION],
            &[1e39; DIMENSION],
            &[1.0],
        ];
        for turn in 0..24 {
            let function = ["array_distance", "cosine_distance", "inner_product"][turn % 3];
            let query = queries.choose(&mut random).unwrap();
            let mut pick = |choices: &[&'static str]| *choices.choose(&mut random).unwrap();
            let filter = pick(&[
                "true",
                "id % 3 = 1",
                "v IS NOT NULL AND id + random() < 400",
                "id IN (SELECT id * 2 FROM memory.t)",
            ]);
            let order = pick(&["", "NULLS FIRST", "DESC", "DESC NULLS LAST"]);
            let limit = pick(&["1", "25", "25 OFFSET 20", "590"]);
            let sql = |table| {
                format!(
                    "SELECT id, {function}(v, {query:?}) AS d FROM {table} WHERE {filter} \
                     ORDER BY d {order}, id DESC LIMIT {limit}"
                )
            };
            let run = async |table| {
                let rows = try_rows(&db.context, &sql(table)).await;
                rows.map_err(|error| error.find_root().to_string())
            };
            assert_eq!(
                run("t").await,
                run("memory.t").await,
                "{item}: {}",
                sql("t")
            );
            let plan = db.rows(&format!("EXPLAIN {}", sql("t"))).await.concat();
            assert!(plan.contains("search=exact"), "{plan}");
        }
    }
}

#[tokio::test]
async fn more_ties_than_a_search_holds_are_all_sorted() {
    let db = Database::new().await;
    db.rows("SET datafusion.execution.target_partitions = 1")
        .await;
    db.rows("CREATE TABLE t AS SELECT value AS id, CAST([1] AS FLOAT[1]) AS v FROM range(80000)")
        .await;
    for (order, first) in [("ASC", "0"), ("DESC", "79999")] {
        let sql = format!("SELECT id FROM t ORDER BY array_distance(v, [0]), id {order} LIMIT 1");
        assert_eq!(db.rows(&sql).await, [first]);
    }
}

async fn line() -> Database {
    let db = Database::new().await;
    db.rows("CREATE TABLE t AS SELECT value AS id, CAST([value] AS FLOAT[1]) AS v FROM range(10)")
        .await;
    db
}

#[tokio::test]
async fn a_function_that_only_has_the_name_of_a_distance_is_called() {
    let db = line().await;
    let list = DataType::new_list(DataType::Float64, true);
    let negated = |arguments: &[ColumnarValue]| {
        let lists = ColumnarValue::values_to_arrays(arguments)?;
        let items = lists[0].as_list::<i32>().values();
        Ok(arrow::compute::kernels::numeric::neg(items)?.into())
    };
    db.context.register_udf(create_udf(
        "array_distance",
        vec![list.clone(), list],
        DataType::Float64,
        Volatility::Immutable,
        Arc::new(negated),
    ));
    let sql = "SELECT id FROM t ORDER BY array_distance(v, [0.0]) LIMIT 1";
    assert_eq!(db.rows(sql).await, ["9"]);
}

#[tokio::test]
async fn a_frame_takes_its_query_as_a_parameter() {
    let db = line().await;
    for sql in [
        "SELECT id FROM t ORDER BY array_distance(v, $query) LIMIT 2",
        "SELECT id FROM lance_vector_search('t', 'v', $query, k => 2)",
        "SELECT id FROM (SELECT $query AS q), LATERAL lance_vector_search('t', 'v', q, k => 2)",
    ] {
        let query = ScalarValue::new_list_nullable(&[6.9f32.into()], &DataType::Float32);
        let frame = db.context.lance_sql(sql).await.unwrap();
        let frame = frame.with_param_values(vec![("query", ScalarValue::List(query))]);
        let rows = frame.unwrap().collect().await.unwrap();
        let ids = rows[0].column(0).as_primitive::<Int64Type>();
        assert_eq!(ids.values(), &[7, 6], "{sql}");
    }
}

#[tokio::test]
async fn a_join_streams_its_queries_and_reads_one_version() {
    let db = line().await;
    db.rows("SET datafusion.execution.target_partitions = 1")
        .await;
    let sql = "SELECT n.id FROM range(1000000000000), \
               LATERAL lance_vector_search('t', 'v', [value % 2], k => 1) n";
    let frame = db.context.lance_sql(sql).await.unwrap();
    let mut batches = frame.execute_stream().await.unwrap();
    for _ in 0..3 {
        let rows = batches.try_next().await.unwrap().unwrap();
        let ids = rows.column(0).as_primitive::<Int64Type>();
        assert_eq!((ids.len(), &ids.values()[..2]), (1024, &[0, 1][..]));
        db.rows("DELETE FROM t WHERE id < 5").await;
    }
}
