//! What a query asks of an object store.

use lance::dataset::builder::DatasetBuilder;

use super::*;

/// The dataset behind Lance's general object store code, which counts every request.
async fn through_store(
    stored: &Stored,
) -> (SessionContext, Arc<lance_io::object_store::ObjectStore>) {
    let uri = format!("file-object-store://{}", stored.uri());
    let dataset = DatasetBuilder::from_uri(uri).load().await.unwrap();
    let store = dataset.object_store(None).await.unwrap();
    (
        session_with(LanceTableProvider::try_new(Arc::new(dataset)).unwrap()),
        store,
    )
}

#[tokio::test]
async fn planning_takes_few_requests_however_many_commits_there_were() {
    let stored = Stored::new(counting(1)).await.analyzed().await;
    let writer = stored.plain().await;
    for k in 1..60 {
        run(&writer, &format!("INSERT INTO t VALUES ({k}, 0)")).await;
    }
    let (ctx, store) = through_store(&stored).await;
    let plan = ctx
        .sql("SELECT v FROM t WHERE k = 30")
        .await
        .unwrap()
        .create_physical_plan()
        .await
        .unwrap();
    assert!(
        Run {
            rows: Vec::new(),
            plan
        }
        .explained()
        .contains("fragments=1/60")
    );
    let requests = store.io_stats_snapshot().read_iops;
    assert!((1..=10).contains(&requests), "{requests}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_pages_of_neighbouring_columns_are_one_request() {
    let column = |factor: i64| longs((0..600_000).map(|row| row * factor % 1_000_003));
    let columns = [
        ("a", 1),
        ("b", 7919),
        ("c", 104_729),
        ("d", 15_485_863),
        ("e", 31),
    ];
    let folder = TempDir::new().unwrap();
    let writer = datafusion_lance::InsertBuilder::new(folder.path().to_str().unwrap());
    let rows = batch(columns.map(|(name, factor)| (name, column(factor))));
    let dataset = writer.execute(vec![rows]).await.unwrap();
    let stored = Stored { dataset, folder };
    let (ctx, store) = through_store(&stored).await;
    let ctx = with_one_partition(ctx).await;
    // The first run also reads where the pages' chunks lie.
    let mut requests = Vec::new();
    for sql in [
        "SELECT sum(b + c) FROM t",
        "SELECT count(*) FROM t",
        "SELECT sum(b + c) FROM t",
    ] {
        run(&ctx, sql).await;
        requests.push(store.io_stats_incremental());
    }
    assert_eq!(requests[2].read_iops - requests[1].read_iops, 1);
    assert!(requests[2].read_bytes < 2 * 600_000 * 21 / 8);
}

#[tokio::test]
async fn a_wide_table_costs_only_the_columns_named() {
    let columns = (0..2000).map(|column| (format!("c{column}"), longs([column, column + 1])));
    let stored = Stored::new(RecordBatch::try_from_iter(columns).unwrap()).await;
    let ctx = with_one_partition(stored.plain().await).await;
    let found = run(&ctx, "SELECT c7 FROM t WHERE c1000 > 1000").await;
    assert_eq!(found.rows, ["8"]);
    let size = std::fs::metadata(stored.data_file(0)).unwrap().len() as usize;
    assert!(
        found.metric("bytes_read") < size / 20,
        "{} of {size}",
        found.metric("bytes_read")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn reading_ahead_keeps_order_and_ends_with_the_query() {
    use futures::TryStreamExt;
    let stored = Stored::in_fragments(counting(2000), 10).await;
    let (ctx, store) = through_store(&stored).await;
    let ctx = with_one_partition(ctx).await;
    let expected: Vec<_> = (0..2000).step_by(7).map(|k| k.to_string()).collect();
    assert_eq!(
        rows(&ctx, "SELECT k FROM t WHERE k % 7 = 0").await,
        expected
    );

    store.io_stats_incremental();
    let mut stream = ctx
        .sql("SELECT v FROM t")
        .await
        .unwrap()
        .execute_stream()
        .await
        .unwrap();
    stream.try_next().await.unwrap();
    drop(stream);
    while ctx.runtime_env().memory_pool.reserved() > 0 {
        tokio::task::yield_now().await;
    }
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    let requests = store.io_stats_incremental().read_iops;
    assert!((1..50).contains(&requests), "{requests}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_probe_side_of_a_join_is_fetched_once_and_before_it_is_polled() {
    let stored = Stored::new(counting(50_000)).await.analyzed().await;
    let (ctx, _) = through_store(&stored).await;
    ctx.install_lance().unwrap();
    let ctx = with_one_partition(ctx).await;
    let join = |keys: &[i64]| {
        let values = Vec::from_iter(keys.iter().map(|key| format!("({key})"))).join(",");
        format!("SELECT k FROM (VALUES {values}) AS wanted(id) JOIN t ON id = k")
    };
    // The first keys leave most zones. The second leave one, which is fetched alone.
    let spread = [3, 9000, 17_000, 25_000, 49_000];
    for keys in [&spread[..], &[20_000, 20_001]] {
        let expected = Vec::from_iter(keys.iter().map(i64::to_string));
        assert_eq!(rows(&ctx, &join(keys)).await, expected);
    }

    let frame = ctx.sql(&join(&spread)).await.unwrap();
    let plan = frame.create_physical_plan().await.unwrap();
    let stream = plan.execute(0, ctx.task_ctx()).unwrap();
    let (rows, pool) = (Vec::new(), &ctx.runtime_env().memory_pool);
    let run = Run { rows, plan };
    let fetched = async {
        while pool.reserved() == 0 {
            tokio::task::yield_now().await;
        }
    };
    let patience = std::time::Duration::from_secs(60);
    tokio::time::timeout(patience, fetched).await.unwrap();
    let bytes = run.metric("bytes_read");
    assert!(bytes > 0 && run.metric("rows_read") == 0);
    let batches = datafusion::physical_plan::common::collect(stream).await;
    let found: usize = batches.unwrap().iter().map(RecordBatch::num_rows).sum();
    assert_eq!((found, run.metric("bytes_read")), (5, bytes));
}
