//! A scratch table, and the ways that these tests look at it. What is stored is read back with
//! Lance's own reader, so that our scan cannot hide a fault of our writer.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{Int64Type, UInt64Type};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_lance::{
    Dataset, Error, InsertBuilder, LanceOptions, LanceTableFactory, LanceTableProvider,
    SessionContextExt, WriteMode, WriteParams,
};
use futures::TryStreamExt;
use lance::dataset::scanner::Scanner;
use tempfile::TempDir;

pub(super) struct Scratch {
    pub(super) folder: TempDir,
    pub(super) uri: String,
}

impl Scratch {
    pub(super) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let uri = folder.path().join("t.lance").to_str().unwrap().to_owned();
        Self { folder, uri }
    }

    /// A table with the one column `id`.
    pub(super) async fn with_ids(values: impl IntoIterator<Item = i64>) -> Self {
        let scratch = Self::new();
        scratch.write(WriteMode::Create, ids(values)).await.unwrap();
        scratch
    }

    /// Creates the table as `t` in `context`.
    pub(super) async fn create(context: &SessionContext, columns: &str, clauses: &str) -> Self {
        let scratch = Self::new();
        let uri = &scratch.uri;
        let sql = format!(
            "CREATE EXTERNAL TABLE t ({columns}) STORED AS LANCE LOCATION '{uri}' {clauses}"
        );
        run(context, &sql).await.unwrap();
        scratch
    }

    pub(super) async fn write(&self, how: WriteMode, batch: RecordBatch) -> Result<Dataset> {
        InsertBuilder::new(&self.uri)
            .with_params(&mode(how))
            .execute(vec![batch])
            .await
    }

    /// A new session that has the table as `t`.
    pub(super) async fn session(&self) -> SessionContext {
        let context = session();
        let provider = LanceTableProvider::open(&self.uri).await.unwrap();
        context.register_table("t", Arc::new(provider)).unwrap();
        context
    }

    pub(super) async fn dataset(&self) -> Dataset {
        Dataset::open(&self.uri).await.unwrap()
    }

    pub(super) async fn version(&self) -> u64 {
        self.dataset().await.version_id()
    }

    pub(super) async fn rows(&self) -> RecordBatch {
        read(&self.dataset().await.scan()).await
    }

    /// A column of integers, in storage order.
    pub(super) async fn column(&self, name: &str) -> Vec<i64> {
        integers(&self.rows().await, name)
    }

    pub(super) async fn fragments(&self) -> Vec<RecordBatch> {
        let mut batches = vec![];
        for fragment in self.dataset().await.get_fragments() {
            batches.push(read(&fragment.scan()).await);
        }
        batches
    }

    /// Every file under the scratch folder.
    pub(super) fn files(&self) -> BTreeSet<String> {
        files_under(self.folder.path())
    }
}

pub(super) fn files_under(folder: &Path) -> BTreeSet<String> {
    let mut files = BTreeSet::new();
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.path().is_dir() {
            files.extend(files_under(&entry.path()));
        } else {
            files.insert(entry.path().to_str().unwrap().to_owned());
        }
    }
    files
}

pub(super) async fn read(scanner: &Scanner) -> RecordBatch {
    let batches: Vec<_> = scanner
        .try_into_stream()
        .await
        .unwrap()
        .try_collect()
        .await
        .unwrap();
    concat_batches(&scanner.schema().await.unwrap(), &batches).unwrap()
}

pub(super) fn integers(batch: &RecordBatch, name: &str) -> Vec<i64> {
    let column = batch
        .column_by_name(name)
        .unwrap()
        .as_primitive::<Int64Type>();
    column.iter().map(Option::unwrap).collect()
}

pub(super) fn session() -> SessionContext {
    session_on(Arc::default())
}

pub(super) fn session_on(runtime: Arc<RuntimeEnv>) -> SessionContext {
    let config = SessionConfig::new()
        .with_target_partitions(4)
        .with_option_extension(LanceOptions::default());
    let state = SessionStateBuilder::new()
        .with_config(config)
        .with_runtime_env(runtime)
        .with_default_features();
    let mut state = state.build();
    state
        .table_factories_mut()
        .insert("LANCE".to_owned(), Arc::new(LanceTableFactory::new()));
    SessionContext::new_with_state(state)
}

pub(super) async fn run(context: &SessionContext, sql: &str) -> Result<Vec<RecordBatch>> {
    context.sql(sql).await?.collect().await
}

/// Runs a write, and returns its `count`.
pub(super) async fn count(context: &SessionContext, sql: &str) -> u64 {
    let batches = run(context, sql).await.unwrap();
    assert_eq!((batches.len(), batches[0].num_rows()), (1, 1));
    batches[0]
        .column_by_name("count")
        .unwrap()
        .as_primitive::<UInt64Type>()
        .value(0)
}

pub(super) fn ids(values: impl IntoIterator<Item = i64>) -> RecordBatch {
    batch([(
        "id",
        Arc::new(Int64Array::from_iter_values(values)) as ArrayRef,
    )])
}

/// Every column is nullable.
pub(super) fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true)))
        .unwrap()
}

pub(super) fn mode(mode: WriteMode) -> WriteParams {
    WriteParams {
        mode,
        ..WriteParams::default()
    }
}

pub(super) fn is_conflict(error: &DataFusionError) -> bool {
    matches!(Error::find(error), Some(Error::Conflict { .. }))
}

#[track_caller]
pub(super) fn assert_conflict<T>(result: Result<T>) {
    let error = result.err().expect("no error");
    assert!(is_conflict(&error), "{error}");
}

#[track_caller]
pub(super) fn assert_error<T>(result: Result<T>, expected: &str) {
    let error = result
        .err()
        .unwrap_or_else(|| panic!("no error with {expected:?}"))
        .to_string();
    assert!(error.contains(expected), "{error:?} lacks {expected:?}");
}

pub(super) fn sorted(mut values: Vec<i64>) -> Vec<i64> {
    values.sort_unstable();
    values
}

/// A session whose schema `public` is the scratch folder, so that the table is `t`.
pub(super) async fn catalog(table: &Scratch) -> SessionContext {
    let context = session();
    context.install_lance().unwrap();
    let folder = table.folder.path().to_str().unwrap();
    context
        .register_lance_schema("public", folder, Default::default())
        .await
        .unwrap();
    context
}

pub(super) async fn sql(context: &SessionContext, sql: &str) -> Result<Vec<RecordBatch>> {
    context.lance_sql(sql).await?.collect().await
}

/// Runs statements that must succeed.
pub(super) async fn run_all(context: &SessionContext, statements: &[&str]) {
    for statement in statements {
        let result = sql(context, statement).await;
        result.unwrap_or_else(|error| panic!("{statement}: {error}"));
    }
}

/// The first column of a query's result, sorted.
pub(super) async fn numbers(context: &SessionContext, query: &str) -> Vec<i64> {
    let batches = sql(context, query).await.unwrap();
    let columns = batches
        .iter()
        .map(|batch| integers(batch, batch.schema_ref().field(0).name()));
    sorted(columns.flatten().collect())
}
