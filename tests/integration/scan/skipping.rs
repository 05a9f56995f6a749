//! Each kind of skipping happens, and each setting turns its kind off.

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int64Type};
use datafusion::common::ScalarValue;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::prelude::{col, lit};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

#[tokio::test]
async fn a_pruned_fragments_files_are_never_opened() {
    let names = StringArray::from_iter((0..30).map(|k| (k != 15).then(|| format!("n{k:02}"))));
    let stored =
        Stored::in_fragments(batch([("k", longs(0..30)), ("s", Arc::new(names))]), 10).await;
    let ctx = stored.analyzed_session().await;
    std::fs::remove_file(stored.data_file(0)).unwrap();
    std::fs::remove_file(stored.data_file(2)).unwrap();
    let long_list: Vec<_> = (100..400).chain([12]).map(|k| k.to_string()).collect();
    for (filter, sum) in [
        ("k = 12", "12"),
        ("k > 17 AND k <= 19", "37"),
        ("k IN (10, 11, 99, -4)", "21"),
        (&format!("k IN ({})", long_list.join(", ")), "12"),
        ("s IS NULL", "15"),
        ("s LIKE 'n1%'", "130"),
        ("s LIKE 'n1_'", "130"),
        ("k = 11 OR s = 'n13'", "24"),
        ("NOT (k < 12 OR k > 12)", "12"),
        ("k > 18.5 AND k < 19.5", "19"),
    ] {
        let found = run(&ctx, &format!("SELECT sum(k) FROM t WHERE {filter}")).await;
        assert_eq!(found.rows, [sum], "{filter}");
        assert!(found.explained().contains("fragments=1/3"), "{filter}");
    }
}

#[tokio::test]
async fn every_ordered_type_prunes() {
    let types = random::flat_types()
        .into_iter()
        .chain(random::other_types());
    for data_type in types.filter(|data_type| !data_type.is_nested()) {
        let values: ArrayRef = match &data_type {
            DataType::FixedSizeBinary(_) => {
                Arc::new(FixedSizeBinaryArray::try_from_iter([[0; 8], [1; 8]].iter()).unwrap())
            }
            DataType::Time32(_) | DataType::Date32 => {
                cast(&Int32Array::from(vec![0, 1]), &data_type).unwrap()
            }
            _ => cast(&longs([0, 1]), &data_type).unwrap(),
        };
        let stored = Stored::in_fragments(batch([("c", Arc::clone(&values))]), 1).await;
        let ctx = stored.analyzed_session().await;
        std::fs::remove_file(stored.data_file(0)).unwrap();
        let value = |at| lit(ScalarValue::try_from_array(&values, at).unwrap());
        for filter in [col("c").eq(value(1)), col("c").gt(value(0))] {
            let found = ctx
                .table("t")
                .await
                .unwrap()
                .filter(filter)
                .unwrap()
                .collect()
                .await;
            assert_eq!(
                found.unwrap_or_else(|error| panic!("{data_type}: {error}"))[0].num_rows(),
                1
            );
        }
    }
}

#[tokio::test]
async fn explain_shows_what_is_read_and_skipped() {
    let stored = Stored::in_fragments(counting(8 * ZONE), 4 * ZONE).await;
    let ctx = stored.analyzed_session().await;
    let found = run(&ctx, "SELECT v FROM t WHERE k = 9000 LIMIT 5").await;
    assert!(
        found
            .explained()
            .contains("version=1, columns=[v], filter=k@0 = 9000, limit=5, fragments=1/2")
    );
    let counts =
        ["zones_read", "zones_skipped", "rows_read", "rows_skipped"].map(|name| found.metric(name));
    assert_eq!(counts, [1, 7, 8192, 7 * 8192]);
    assert!((1..found.metric("bytes_skipped")).contains(&found.metric("bytes_read")));
    let analyzed = rows(&ctx, "EXPLAIN ANALYZE SELECT v FROM t WHERE k = 9000")
        .await
        .concat();
    assert!(
        analyzed.contains("zones_skipped=7") && analyzed.contains("bytes_read="),
        "{analyzed}"
    );

    run(&ctx, "SET lance.use_statistics = false").await;
    assert_eq!(
        run(&ctx, "SELECT v FROM t WHERE k = 9000")
            .await
            .metric("zones_skipped"),
        0
    );
}

#[tokio::test]
async fn one_fragment_is_split_among_all_partitions() {
    let stored = Stored::new(counting(3 * ZONE)).await;
    let ctx = stored.plain().await;
    run(&ctx, "SET datafusion.execution.target_partitions = 5").await;
    let plan = ctx
        .sql("SELECT k FROM t")
        .await
        .unwrap()
        .create_physical_plan()
        .await
        .unwrap();
    assert_eq!(
        (plan.name(), plan.output_partitioning().partition_count()),
        ("LanceScanExec", 5)
    );
    let partitions = datafusion::physical_plan::collect_partitioned(plan, ctx.task_ctx())
        .await
        .unwrap();
    assert!(partitions.iter().all(|batches| !batches.is_empty()));
}

#[tokio::test]
async fn wide_columns_are_read_only_for_surviving_rows() {
    let mut random = StdRng::seed_from_u64(0);
    let floats = Float32Array::from_iter_values((0..2000 * 768).map(|_| random.random()));
    let item = Arc::new(Field::new("item", DataType::Float32, true));
    let embeddings: ArrayRef = Arc::new(FixedSizeListArray::new(item, 768, Arc::new(floats), None));
    let mut noise = vec![0; 100_000];
    random.fill(&mut noise[..]);
    let documents: ArrayRef = Arc::new(BinaryArray::from_iter_values(
        (0..200_u8).map(|n| [&[n], &noise[..]].concat()),
    ));
    for wide in [embeddings, documents] {
        let stored = Stored::new(batch([("k", longs(0..wide.len() as i64)), ("wide", wide)])).await;
        let size = std::fs::metadata(stored.data_file(0)).unwrap().len() as usize;
        let ctx = stored.plain().await;
        let sql = "SELECT count(DISTINCT wide IS NULL) FROM t WHERE k % 100 = 7";
        let late = run(&ctx, sql).await.metric("bytes_read");
        assert!((size / 101..size / 50).contains(&late), "{late} of {size}");
        run(&ctx, "SET lance.late_materialization = false").await;
        assert!(run(&ctx, sql).await.metric("bytes_read") > size * 9 / 10);
    }
}

#[tokio::test]
async fn aggregates_come_from_metadata_when_it_is_exact() {
    let sparse = Int64Array::from_iter((0..3 * ZONE).map(|k| (k % 2 == 0).then_some(k)));
    let mut stored = Stored::new(batch([("k", longs(0..3 * ZONE)), ("v", Arc::new(sparse))]))
        .await
        .analyzed()
        .await;
    let ctx = stored.installed().await;
    let all = "SELECT count(*), count(v), min(v), max(k) FROM t";
    for (sql, expected) in [
        (all, "24576 12288 0 24575"),
        ("SELECT count(*) FROM t WHERE k >= 8192", "16384"),
    ] {
        let found = run(&ctx, sql).await;
        assert_eq!(found.rows, [expected]);
        assert!(!found.explained().contains("LanceScanExec"), "{sql}");
    }

    let one_zone = "SELECT count(*) FROM t WHERE k >= 100 AND k < 8192";
    // The first read also fetches the file's metadata.
    run(&ctx, one_zone).await;
    let partly = run(&ctx, "SELECT count(*) FROM t WHERE k >= 100").await;
    assert_eq!(
        (
            partly.rows[0].as_str(),
            partly.metric("zones_matched_whole")
        ),
        ("24476", 2)
    );
    let one_zone = run(&ctx, one_zone).await;
    assert!(partly.metric("bytes_read") <= one_zone.metric("bytes_read"));

    stored.dataset.delete("k = 0 OR k = 24575").await.unwrap();
    assert_eq!(rows(&ctx, all).await, ["24574 12287 2 24574"]);
    assert!(
        !run(&ctx, "SELECT count(*) FROM t")
            .await
            .explained()
            .contains("LanceScanExec")
    );
}

#[tokio::test]
async fn a_limit_opens_only_the_fragments_it_needs() {
    let stored = Stored::in_fragments(counting(300), 1).await;
    let ctx = stored.plain().await;
    let found = run(&ctx, "SELECT k FROM t LIMIT 3").await;
    assert_eq!(found.rows, ["0", "1", "2"]);
    assert!(found.explained().contains("fragments=3/300"));
    let ctx = with_one_partition(ctx).await;
    let found = run(&ctx, "SELECT k FROM t WHERE k % 5 = 4 LIMIT 2").await;
    assert_eq!((found.rows.len(), found.metric("fragments_read")), (2, 10));
}

#[tokio::test]
async fn a_structs_field_is_read_and_pruned_alone() {
    let mut random = StdRng::seed_from_u64(0);
    let noise = BinaryArray::from_iter_values((0..4 * ZONE).map(|_| random.random::<[u8; 32]>()));
    let inner = StructArray::from(batch([("x", longs(0..4 * ZONE))]));
    let outer = StructArray::from(batch([
        ("inner", Arc::new(inner)),
        ("noise", Arc::new(noise)),
    ]));
    let stored = Stored::new(batch([("s", Arc::new(outer))])).await;
    let ctx = stored.analyzed_session().await;
    let found = run(&ctx, "SELECT sum(s['inner']['x']) FROM t").await;
    assert_eq!(found.rows, ["536854528"]);
    assert!(
        found.metric("bytes_read") < 4 * ZONE as usize * 8,
        "{}",
        found.explained()
    );
    let found = run(
        &ctx,
        "SELECT s['inner'] FROM t WHERE s['inner']['x'] = 9000",
    )
    .await;
    assert_eq!(
        (found.rows[0].as_str(), found.metric("zones_read")),
        ("{x: 9000}", 1)
    );
}

#[tokio::test]
async fn each_kind_of_index_narrows_the_scan() {
    use BuiltinIndexType::{BTree, Bitmap, BloomFilter, LabelList, NGram, ZoneMap};
    let count = 3 * ZONE;
    let words = StringArray::from_iter_values((0..count).map(|k| {
        if k == 9000 {
            "a needle here"
        } else {
            "just hay"
        }
    }));
    let labels = ListArray::from_iter_primitive::<Int64Type, _, _>(
        (0..count).map(|k| Some([Some(i64::from(k == 9000))])),
    );
    let written = batch([
        ("k", longs(0..count)),
        ("s", Arc::new(words)),
        ("labels", Arc::new(labels)),
    ]);
    let cases = [
        (
            BTree,
            "k",
            "k BETWEEN 9000 AND 9000.5 AND k IN (9000, -1, -2, -3)",
        ),
        (BTree, "k", "k > 8999 AND k < 9001"),
        (Bitmap, "s", "s = 'a needle here'"),
        (ZoneMap, "k", "k = 9000"),
        (BloomFilter, "k", "k = 9000"),
        (NGram, "s", "contains(s, 'needle')"),
        (LabelList, "labels", "array_has_any(labels, [1, 2])"),
    ];
    for (number, (kind, column, filter)) in cases.into_iter().enumerate() {
        let params = WriteParams {
            enable_stable_row_ids: number % 2 == 1,
            ..Default::default()
        };
        let mut stored = Stored::with(written.clone(), params).await;
        stored.index(column, kind).await.unwrap();
        let (ctx, sql) = (
            stored.plain().await,
            format!("SELECT k FROM t WHERE {filter}"),
        );
        run(&ctx, "SET lance.use_statistics = false").await;
        let found = run(&ctx, &sql).await;
        assert_eq!(found.rows, ["9000"], "{filter}");
        assert!(
            found.metric("rows_read") <= ZONE as usize,
            "{}",
            found.explained()
        );
        run(&ctx, "SET lance.use_scalar_indexes = false").await;
        assert_eq!(run(&ctx, &sql).await.metric("rows_read"), count as usize);
    }
}

#[tokio::test]
async fn an_index_is_left_alone_when_scanning_is_cheaper() {
    let mut stored = Stored::new(counting(3 * ZONE)).await.analyzed().await;
    stored.index("v", BuiltinIndexType::BTree).await.unwrap();
    let ctx = stored.plain().await;
    assert!(
        run(&ctx, "SELECT k FROM t WHERE v < 10")
            .await
            .explained()
            .contains("indexes=[v_idx]")
    );
    assert!(
        !run(&ctx, "SELECT k FROM t WHERE v < 5000")
            .await
            .explained()
            .contains("indexes=")
    );
}

#[tokio::test]
async fn the_second_query_prunes_and_neither_writes() {
    let stored = Stored::in_fragments(counting(4 * ZONE), 2 * ZONE).await;
    for first in ["SELECT v FROM t WHERE k = 5", "SELECT sum(k) FROM t"] {
        let ctx = stored.plain().await;
        assert_eq!(run(&ctx, first).await.metric("zones_read"), 4);
        assert_eq!(
            run(&ctx, "SELECT v FROM t WHERE k = 9000")
                .await
                .metric("zones_read"),
            1
        );
    }
    assert!(stored.files_in("_stats").is_empty());
}

#[tokio::test]
async fn a_table_stored_in_order_needs_no_sort() {
    let mut stored = Stored::in_fragments(counting(4 * ZONE), ZONE)
        .await
        .analyzed()
        .await;
    let ctx = stored.plain().await;
    run(&ctx, "SET datafusion.optimizer.prefer_hash_join = false").await;
    run(&ctx, "SET datafusion.optimizer.prefer_existing_sort = true").await;
    let sorts = async |sql| run(&ctx, sql).await.explained().contains("SortExec");
    assert!(!sorts("SELECT k FROM t ORDER BY k").await);
    assert!(!sorts("SELECT count(*) FROM t a JOIN t b USING (k)").await);
    assert!(!sorts("SELECT k FROM t ORDER BY k NULLS FIRST").await);
    assert!(sorts("SELECT k FROM t ORDER BY v").await);
    assert_eq!(
        rows(&ctx, "SELECT k FROM t ORDER BY k LIMIT 2 OFFSET 20000").await,
        ["20000", "20001"]
    );
    stored.append(counting(2)).await;
    let _stored = stored.analyzed().await;
    assert!(sorts("SELECT k FROM t ORDER BY k").await);
}

#[tokio::test]
async fn batch_and_buffer_sizes_take_effect() {
    use datafusion::execution::memory_pool::MemoryPool;
    use futures::TryStreamExt;
    let stored = Stored::new(counting(2 * ZONE)).await;
    let first_batch = async |ctx: SessionContext| {
        let mut stream = ctx
            .sql("SELECT * FROM t LIMIT 16000")
            .await
            .unwrap()
            .execute_stream()
            .await
            .unwrap();
        let rows = stream.try_next().await.unwrap().unwrap().num_rows();
        let pool: Arc<dyn MemoryPool> = Arc::clone(&ctx.runtime_env().memory_pool);
        let reserved = pool.reserved();
        drop(stream);
        assert_eq!(pool.reserved(), 0);
        (rows, reserved)
    };
    let with = async |setting: &str| {
        let ctx = stored.plain().await;
        run(&ctx, &format!("SET lance.{setting}")).await;
        ctx
    };
    let (rows, usual) = first_batch(with("batch_size = 100").await).await;
    assert_eq!(rows, 100);
    let (_, small) = first_batch(with("io_buffer_size = 1000").await).await;
    assert!(0 < small && small < usual / 2, "{small} and {usual}");
    assert!(
        error(&with("batch_size = 0").await, "SELECT * FROM t")
            .await
            .contains("lance.batch_size")
    );

    let mut options = LanceOptions::default();
    options.batch_size = Some(7);
    assert_eq!(
        first_batch(session_with(stored.provider().await.with_options(options)))
            .await
            .0,
        7
    );
}

#[tokio::test]
async fn a_providers_own_options_turn_skipping_off() {
    let mut stored = Stored::new(counting(3 * ZONE)).await.analyzed().await;
    stored.index("v", BuiltinIndexType::BTree).await.unwrap();
    let read = async |change: fn(&mut LanceOptions), filter: &str, metric: &str| {
        let mut options = LanceOptions::default();
        change(&mut options);
        let ctx = session_with(stored.provider().await.with_options(options));
        run(&ctx, &format!("SELECT * FROM t WHERE {filter}"))
            .await
            .metric(metric)
    };
    let changes: [fn(&mut LanceOptions); 3] = [
        |options| options.use_statistics = false,
        |options| options.use_scalar_indexes = false,
        |options| options.late_materialization = false,
    ];
    let effects = [
        ("k = 5", "rows_read"),
        ("v = 5", "rows_read"),
        ("k % 99999 = 5", "bytes_read"),
    ];
    for (change, (filter, metric)) in changes.into_iter().zip(effects) {
        let (on, off) = (
            read(|_| {}, filter, metric).await,
            read(change, filter, metric).await,
        );
        assert!(off > on + 2 * ZONE as usize - 1, "{filter}: {on} and {off}");
    }
}
