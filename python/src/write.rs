//! Writes outside SQL: in one step, or staged and then committed.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion_lance::{CommitBuilder, InsertBuilder, WriteMode, WriteParams};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::activity::{Activity, wait};
use crate::errors::{ProgrammingError, to_python};
use crate::source::Source;

type Options = HashMap<String, String>;

#[derive(Clone)]
struct Destination {
    uri: String,
    params: WriteParams,
    options: Options,
}

impl Destination {
    fn builder(&self) -> InsertBuilder<'_> {
        let builder = InsertBuilder::new(&self.uri).with_params(&self.params);
        (self.options.iter()).fold(builder, |builder, (k, v)| builder.with_option(k, v))
    }
}

#[pyclass(frozen)]
pub(crate) struct Writer {
    destination: Destination,
    activity: Arc<Activity>,
}

#[pymethods]
impl Writer {
    #[new]
    fn new(
        uri: String,
        mode: &str,
        options: Options,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let mode = match mode {
            "create" => WriteMode::Create,
            "append" => WriteMode::Append,
            "overwrite" => WriteMode::Overwrite,
            _ => {
                return Err(ProgrammingError::new_err(format!(
                    "mode is 'create', 'append' or 'overwrite', not '{mode}'"
                )));
            }
        };
        let params = WriteParams {
            mode,
            ..WriteParams::default()
        };
        Ok(Self {
            destination: Destination {
                uri,
                params,
                options,
            },
            activity: Activity::new(progress.map(Arc::new)),
        })
    }

    /// Returns the version that has the rows.
    fn write(&self, py: Python<'_>, source: &Source) -> PyResult<u64> {
        let (destination, input) = (self.destination.clone(), source.0.get()?.clone());
        self.activity.begin().wait(py, async move {
            let (builder, rows) = (destination.builder(), input.rows().await?);
            Ok(builder.execute_stream(rows).await?.version_id())
        })
    }

    fn stage(&self, py: Python<'_>, source: &Source) -> PyResult<Transaction> {
        let (destination, input) = (self.destination.clone(), source.0.get()?.clone());
        self.activity.begin().wait(py, async move {
            let (builder, rows) = (destination.builder(), input.rows().await?);
            Ok(Transaction(builder.execute_uncommitted_stream(rows).await?))
        })
    }
}

#[pyclass(frozen)]
pub(crate) struct Transaction(datafusion_lance::Transaction);

#[pymethods]
impl Transaction {
    #[new]
    fn from_bytes(bytes: &[u8]) -> PyResult<Self> {
        let read: Result<_> = datafusion_lance::Transaction::from_bytes(bytes);
        read.map(Self).map_err(to_python)
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.0.to_bytes().map_err(to_python)?))
    }

    fn id(&self) -> &str {
        self.0.id()
    }

    fn num_rows(&self) -> u64 {
        self.0.num_rows()
    }

    fn read_version(&self) -> u64 {
        self.0.read_version()
    }
}

fn committer(uri: &str, options: Options) -> CommitBuilder<'_> {
    let builder = CommitBuilder::new(uri);
    (options.into_iter()).fold(builder, |builder, (k, v)| builder.with_option(k, v))
}

/// Returns the version that has the rows.
#[pyfunction]
pub(crate) fn commit(
    py: Python<'_>,
    uri: String,
    transactions: Vec<PyRef<'_, Transaction>>,
    options: Options,
) -> PyResult<u64> {
    let transactions = transactions.iter().map(|staged| staged.0.clone()).collect();
    wait(py, async move {
        let dataset = committer(&uri, options).execute_batch(transactions).await?;
        Ok(dataset.version_id())
    })
}

#[pyfunction]
pub(crate) fn abort(
    py: Python<'_>,
    uri: String,
    transaction: &Transaction,
    options: Options,
) -> PyResult<()> {
    let transaction = transaction.0.clone();
    wait(py, async move {
        committer(&uri, options).abort(transaction).await
    })
}
