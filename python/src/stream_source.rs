//! Any object with `__arrow_c_stream__`, read in bounded memory.
//!
//! The protocol does not say whether an object can be read again, and one that cannot gives no
//! error: it gives the rest of its rows, or none. So the reads of each object are recorded.

use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::ffi_stream::ArrowArrayStreamReader;
use arrow_pyarrow::FromPyArrow;
use datafusion::common::{exec_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::from_python;
use crate::runtime::call_python;

/// What the reads of one object have shown.
#[pyclass(frozen)]
pub(crate) struct ReadHistory(Arc<Mutex<History>>);

#[derive(Default)]
struct History {
    /// Each read starts at the first row.
    restarts: bool,
    is_partly_read: bool,
    had_rows: bool,
}

#[pymethods]
impl ReadHistory {
    #[new]
    fn new(restarts: bool) -> Self {
        Self(Arc::new(Mutex::new(History {
            restarts,
            ..History::default()
        })))
    }
}

fn read_twice<T>() -> Result<T> {
    plan_err!(
        "a stream that can be read only once was read again; store its rows in a table first, or make a new stream"
    )
}

#[derive(Clone)]
pub(crate) struct StreamSource {
    schema: SchemaRef,
    object: Arc<Py<PyAny>>,
    /// The stream that was opened for the schema, until a read takes it.
    opened: Arc<Mutex<Option<ArrowArrayStreamReader>>>,
    history: Arc<Mutex<History>>,
}

impl StreamSource {
    pub(crate) fn new(object: &Bound<'_, PyAny>, history: &ReadHistory) -> PyResult<Self> {
        let reader = ArrowArrayStreamReader::from_pyarrow_bound(object)?;
        let restarts = history.0.lock().restarts;
        Ok(Self {
            schema: reader.schema(),
            object: Arc::new(object.clone().unbind()),
            // An open stream of another engine can go stale, so it is kept only if it may be the last.
            opened: Arc::new(Mutex::new((!restarts).then_some(reader))),
            history: Arc::clone(&history.0),
        })
    }

    fn open(&self) -> Result<Read> {
        let expects_rows = {
            let mut history = self.history.lock();
            if std::mem::replace(&mut history.is_partly_read, true) && !history.restarts {
                return read_twice();
            }
            history.had_rows
        };
        let opened = self.opened.lock().take();
        let reopen =
            |py: Python<'_>| ArrowArrayStreamReader::from_pyarrow_bound(self.object.bind(py));
        let reader = opened.map_or_else(|| Python::attach(reopen).map_err(from_python), Ok)?;
        if reader.schema().fields() != self.schema.fields() {
            return exec_err!("the columns of a stream have changed since the query was planned");
        }
        Ok(Read {
            reader,
            expects_rows,
            history: Arc::clone(&self.history),
        })
    }
}

struct Read {
    reader: ArrowArrayStreamReader,
    /// An earlier read had rows, and this one has had none yet.
    expects_rows: bool,
    history: Arc<Mutex<History>>,
}

impl Read {
    fn next(mut self) -> Result<Option<(RecordBatch, Option<Self>)>> {
        let Some(batch) = self.reader.next().transpose()? else {
            self.history.lock().is_partly_read = false;
            return if self.expects_rows {
                read_twice()
            } else {
                Ok(None)
            };
        };
        if batch.num_rows() > 0 {
            self.expects_rows = false;
            self.history.lock().had_rows = true;
        }
        Ok(Some((batch, Some(self))))
    }
}

impl PartitionStream for StreamSource {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let source = self.clone();
        let batches = futures::stream::try_unfold(None, move |read: Option<Read>| {
            let source = source.clone();
            call_python(move || read.map_or_else(|| source.open(), Ok)?.next())
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

impl fmt::Debug for StreamSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamSource").finish_non_exhaustive()
    }
}
