//! Running queries, which Python takes a batch or a group at a time.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchIterator};
use arrow::error::ArrowError;
use datafusion::common::{ScalarValue, exec_err};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion_lance::BatchStreamGrouper;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use tokio::sync::Mutex;

use crate::activity::Run;
use crate::batches::{Batches, Converter, stream_capsule};
use crate::objects::object;
use crate::runtime::ProcessLocal;

/// A stream that any Python thread can wait for.
struct Running<T> {
    /// `None` while an item is awaited, so it stays `None` after an error or a cancellation.
    items: Arc<Mutex<Option<BoxStream<'static, Result<T>>>>>,
    run: Run,
}

impl<T: Send + 'static> Running<T> {
    fn new(items: BoxStream<'static, Result<T>>, run: Run) -> ProcessLocal<Self> {
        let items = Arc::new(Mutex::new(Some(items)));
        ProcessLocal::new(Self { items, run })
    }

    fn next(&self, py: Python<'_>) -> PyResult<Option<T>> {
        // An item that is ready at once would never let a loop outside Python see Ctrl-C.
        py.check_signals()?;
        let slot = Arc::clone(&self.items);
        self.run.wait(py, async move {
            let mut slot = slot.lock().await;
            let Some(mut items) = slot.take() else {
                return exec_err!("the query has failed or was cancelled; run it again");
            };
            let item = items.try_next().await?;
            *slot = Some(match item {
                Some(_) => items,
                None => futures::stream::empty().boxed(),
            });
            Ok(item)
        })
    }
}

#[pyclass(frozen)]
pub(crate) struct Stream {
    batches: ProcessLocal<Running<RecordBatch>>,
    converter: Converter,
}

impl Stream {
    pub(crate) fn new(rows: SendableRecordBatchStream, run: Run) -> Self {
        let converter = Converter::new(&rows.schema(), false);
        let converting = converter.clone();
        let converted = rows.map(move |batch| {
            let batches = converting.convert(&batch?)?;
            Result::<_>::Ok(futures::stream::iter(batches.into_iter().map(Ok)))
        });
        let batches = Running::new(converted.try_flatten().boxed(), run);
        Self { batches, converter }
    }

    /// The next batch, for another library. It may ask on any thread, with or without the GIL.
    fn next_for_arrow(&self) -> Option<Result<RecordBatch, ArrowError>> {
        let next = Python::try_attach(|py| {
            let next = self.batches.get().and_then(|batches| batches.next(py));
            // That library gets only the text, and Arrow panics on a NUL in it.
            next.map_err(|error| error.to_string().replace('\0', "\\0"))
        });
        let next = next.unwrap_or_else(|| Err("Python is exiting".to_owned()));
        (next.map_err(|message| ArrowError::ExternalError(message.into()))).transpose()
    }
}

#[pymethods]
impl Stream {
    /// The columns, and no rows.
    fn columns(&self) -> Batches {
        self.converter.batches(Vec::new())
    }

    fn next(&self, py: Python<'_>) -> PyResult<Option<Batches>> {
        let batch = self.batches.get()?.next(py)?;
        Ok(batch.map(|batch| self.converter.batches(vec![batch])))
    }

    fn capsule(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyCapsule>> {
        let (py, schema) = (this.py(), this.get().converter.schema());
        let stream = this.unbind();
        let batches = std::iter::from_fn(move || stream.get().next_for_arrow());
        stream_capsule(py, RecordBatchIterator::new(batches, schema))
    }
}

#[pyclass(frozen)]
pub(crate) struct Groups(ProcessLocal<Running<(Vec<ScalarValue>, Batches)>>);

impl Groups {
    pub(crate) fn new(groups: BatchStreamGrouper, run: Run) -> Self {
        let converter = Converter::new(groups.schema(), false);
        let converted = groups.map(move |group| {
            let (key, batches) = group?;
            let batches = batches.iter().map(|batch| converter.convert(batch));
            let batches = batches.collect::<Result<Vec<_>>>()?.concat();
            Ok((key, converter.batches(batches)))
        });
        Self(Running::new(converted.boxed(), run))
    }
}

#[pymethods]
impl Groups {
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<(Bound<'py, PyTuple>, Batches)>> {
        let Some((key, rows)) = self.0.get()?.next(py)? else {
            return Ok(None);
        };
        let key = key.iter().map(|value| object(py, value));
        let key = PyTuple::new(py, key.collect::<PyResult<Vec<_>>>()?)?;
        Ok(Some((key, rows)))
    }
}
