//! Reading: right answers on any dataset, and proof of each kind of skipping.

mod damage;
mod differential;
mod dynamic_filters;
mod joins;
mod known_faults;
mod page_reader;
mod provider;
mod random;
mod requests;
mod skipping;
mod sorts;
mod statistics;
mod stealing;
mod storage_order;

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, RecordBatchIterator};
use arrow::util::display::array_value_to_string;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{ExecutionPlan, collect, displayable};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_lance::{LanceOptions, LanceTableProvider, SessionContextExt};
use lance::Dataset;
use lance::dataset::{WriteMode, WriteParams};
use lance::index::DatasetIndexExt;
use lance_index::IndexType;
use lance_index::scalar::{BuiltinIndexType, ScalarIndexParams};
use tempfile::TempDir;

const ZONE: i64 = 8192;

/// A dataset in a scratch folder, written by Lance itself.
struct Stored {
    dataset: Dataset,
    folder: TempDir,
}

impl Stored {
    async fn new(batch: RecordBatch) -> Self {
        Self::with(batch, WriteParams::default()).await
    }

    async fn in_fragments(batch: RecordBatch, rows: i64) -> Self {
        Self::with(
            batch,
            WriteParams {
                max_rows_per_file: rows as usize,
                ..Default::default()
            },
        )
        .await
    }

    async fn with(batch: RecordBatch, params: WriteParams) -> Self {
        let folder = TempDir::new().unwrap();
        let reader = RecordBatchIterator::new([Ok(batch.clone())], batch.schema());
        let dataset = Dataset::write(reader, folder.path().to_str().unwrap(), Some(params))
            .await
            .unwrap();
        Self { dataset, folder }
    }

    fn uri(&self) -> &str {
        self.folder.path().to_str().unwrap()
    }

    async fn append(&mut self, batch: RecordBatch) {
        let params = WriteParams {
            mode: WriteMode::Append,
            ..Default::default()
        };
        let reader = RecordBatchIterator::new([Ok(batch.clone())], batch.schema());
        self.dataset.checkout_latest().await.unwrap();
        self.dataset.append(reader, Some(params)).await.unwrap();
    }

    async fn index(&mut self, column: &str, kind: BuiltinIndexType) -> lance::Result<()> {
        let params = ScalarIndexParams::for_builtin(kind);
        self.dataset
            .create_index(&[column], IndexType::Scalar, None, &params, true)
            .await
            .map(drop)
    }

    async fn analyzed(self) -> Self {
        self.provider().await.analyze().await.unwrap();
        self
    }

    async fn analyzed_session(&self) -> SessionContext {
        self.provider().await.analyze().await.unwrap();
        self.plain().await
    }

    async fn provider(&self) -> LanceTableProvider {
        LanceTableProvider::open(self.uri()).await.unwrap()
    }

    /// A session without the plugin, in which this is `t`.
    async fn plain(&self) -> SessionContext {
        session_with(self.provider().await)
    }

    /// A session with the plugin, in which this is `t`.
    async fn installed(&self) -> SessionContext {
        let ctx = self.plain().await;
        ctx.install_lance().unwrap();
        ctx
    }

    fn files_in(&self, folder: &str) -> Vec<std::path::PathBuf> {
        let entries = std::fs::read_dir(self.folder.path().join(folder))
            .into_iter()
            .flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    fn data_file(&self, fragment: usize) -> std::path::PathBuf {
        self.folder
            .path()
            .join("data")
            .join(&self.dataset.fragments()[fragment].files[0].path)
    }
}

fn session() -> SessionContext {
    let config = SessionConfig::new().with_target_partitions(2);
    SessionContext::new_with_config(config.with_option_extension(LanceOptions::default()))
}

async fn with_one_partition(ctx: SessionContext) -> SessionContext {
    run(&ctx, "SET datafusion.execution.target_partitions = 1").await;
    ctx
}

fn session_with(provider: LanceTableProvider) -> SessionContext {
    let ctx = session();
    ctx.register_table("t", Arc::new(provider)).unwrap();
    ctx
}

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true)))
        .unwrap()
}

fn longs(values: impl IntoIterator<Item = i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values))
}

/// `k` counts up from 0, and `v` is scattered.
fn counting(rows: i64) -> RecordBatch {
    batch([
        ("k", longs(0..rows)),
        ("v", longs((0..rows).map(|k| k * 7919 % 10_007))),
    ])
}

/// A finished query.
struct Run {
    /// Cells are joined by spaces.
    rows: Vec<String>,
    plan: Arc<dyn ExecutionPlan>,
}

impl Run {
    fn explained(&self) -> String {
        displayable(self.plan.as_ref()).indent(true).to_string()
    }

    /// The sum over all scans.
    fn metric(&self, name: &str) -> usize {
        fn scans(plan: &Arc<dyn ExecutionPlan>) -> Vec<MetricsSet> {
            let own = plan.metrics().filter(|_| plan.name() == "LanceScanExec");
            own.into_iter()
                .chain(plan.children().into_iter().flat_map(scans))
                .collect()
        }
        let scans = scans(&self.plan);
        assert!(!scans.is_empty(), "no scan in {}", self.explained());
        scans
            .iter()
            .map(|metrics| metrics.sum_by_name(name).unwrap().as_usize())
            .sum()
    }
}

async fn try_run(ctx: &SessionContext, sql: &str) -> datafusion::error::Result<Run> {
    let plan = ctx.sql(sql).await?.create_physical_plan().await?;
    let mut rows = Vec::new();
    for batch in collect(Arc::clone(&plan), ctx.task_ctx()).await? {
        rows.extend((0..batch.num_rows()).map(|row| {
            let cell = |column: &ArrayRef| match column
                .logical_nulls()
                .is_some_and(|nulls| nulls.is_null(row))
            {
                true => "NULL".to_owned(),
                false => array_value_to_string(column, row).unwrap(),
            };
            batch
                .columns()
                .iter()
                .map(cell)
                .collect::<Vec<_>>()
                .join(" ")
        }));
    }
    Ok(Run { rows, plan })
}

async fn run(ctx: &SessionContext, sql: &str) -> Run {
    try_run(ctx, sql)
        .await
        .unwrap_or_else(|error| panic!("{sql}: {error}"))
}

async fn rows(ctx: &SessionContext, sql: &str) -> Vec<String> {
    run(ctx, sql).await.rows
}

async fn error(ctx: &SessionContext, sql: &str) -> String {
    try_run(ctx, sql)
        .await
        .err()
        .unwrap_or_else(|| panic!("{sql} succeeded"))
        .to_string()
}
