//! What planning costs on many fragments, and what a query costs on many columns.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::prelude::SessionContext;
use datafusion_lance::{Dataset, InsertBuilder, LanceTableProvider, WriteMode, WriteParams};

use crate::compare::median;
use crate::protocol::Reading;
use crate::suites::cores;
use crate::worker::{Engine, Setup, Worker};
use crate::{Args, data};

const QUERY: &str = "SELECT c1 FROM t WHERE c0 = 5005";
/// Manifests list every fragment, so keeping all versions would take space quadratic in them.
const COMMITS_BETWEEN_CLEANUPS: i64 = 250;

pub(crate) async fn run(args: &Args) {
    println!(
        "| Table | first query, ms | later ones, ms | peak memory, MB | requests to plan |\n|---|---:|---:|---:|---:|"
    );
    for (commits, columns, rows) in [
        (1000, 4, 10),
        (10_000, 4, 10),
        (1, 4, 20_000),
        (1, 2000, 20_000),
    ] {
        let location = table(commits, columns, rows).await;
        let setup = Setup {
            engine: Engine::Ours,
            tables: vec![("t".into(), location.clone())],
            cores: cores(),
            s3_endpoint: None,
        };
        let (mut first, mut later, mut peak) = (Vec::new(), Vec::new(), 0);
        for _ in 0..args.runs {
            let mut worker = Worker::start(&setup);
            let (cold, warm) = (
                worker.ask(QUERY, Reading::Merged),
                worker.ask(QUERY, Reading::Merged),
            );
            assert_eq!((cold.rows, warm.rows), (1, 1));
            first.push(cold.open_millis + cold.millis);
            later.push(warm.millis);
            peak = warm.peak_megabytes;
        }
        let (first, later, requests) = (
            median(first),
            median(later),
            requests_to_plan(&location).await,
        );
        println!(
            "| {commits} fragments, {columns} columns | {first:.1} | {later:.1} | {peak} | {requests} |"
        );
    }
}

/// Each commit adds one fragment of `rows`.
async fn table(commits: i64, columns: i64, rows: i64) -> String {
    let path = data::folder("planning").join(format!("{commits}x{columns}.lance"));
    let location = path.to_str().unwrap().to_owned();
    let mut dataset = Dataset::open(&location).await.ok().map(Arc::new);
    let params = WriteParams {
        mode: WriteMode::Append,
        ..Default::default()
    };
    for commit in dataset
        .as_ref()
        .map_or(0, |dataset| dataset.count_fragments() as i64)..commits
    {
        let values: ArrayRef = Arc::new(Int64Array::from_iter_values(
            commit * rows..(commit + 1) * rows,
        ));
        let batch = RecordBatch::try_from_iter(
            (0..columns).map(|column| (format!("c{column}"), Arc::clone(&values))),
        );
        let insert = dataset
            .take()
            .map_or_else(|| InsertBuilder::new(location.as_str()), InsertBuilder::new);
        let written = insert
            .with_params(&params)
            .execute(vec![batch.unwrap()])
            .await
            .unwrap();
        if (commit + 1) % COMMITS_BETWEEN_CLEANUPS == 0 {
            written
                .cleanup_old_versions(chrono::Duration::zero(), None, None)
                .await
                .unwrap();
        }
        dataset = Some(Arc::new(written));
    }
    location
}

/// From opening the table up to its first read of data, through Lance's general store code.
async fn requests_to_plan(location: &str) -> u64 {
    let dataset = Dataset::open(&format!("file-object-store://{location}"))
        .await
        .unwrap();
    let (store, ctx) = (
        dataset.object_store(None).await.unwrap(),
        SessionContext::new(),
    );
    ctx.register_table(
        "t",
        Arc::new(LanceTableProvider::try_new(Arc::new(dataset)).unwrap()),
    )
    .unwrap();
    ctx.sql(QUERY)
        .await
        .unwrap()
        .create_physical_plan()
        .await
        .unwrap();
    store.io_stats_snapshot().read_iops
}
