//! Rows in memory, and the forms in which Python takes them.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use arrow::ffi_stream::FFI_ArrowArrayStream;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion_lance::cli;
use futures::TryStreamExt;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::errors::{DataError, to_python};
use crate::objects::objects;

/// Gives a result's batches a schema that pyarrow, pandas and Polars can work with.
#[derive(Clone)]
pub(crate) struct Converter(SchemaRef);

impl Converter {
    /// Polars computes on string views. pyarrow and pandas mostly cannot.
    pub(crate) fn new(schema: &Schema, keeps_views: bool) -> Self {
        let fields = match keeps_views {
            true => schema.fields().clone(),
            false => cli::plain_schema(schema).fields().clone(),
        };
        // A join can give two columns one name. The later ones become `id_1`, `id_2` and so on.
        let given: HashSet<_> = fields.iter().map(|field| field.name()).collect();
        let mut taken = HashSet::new();
        let named = fields.iter().map(|field| {
            let mut name = field.name().clone();
            let mut number = 0;
            while (number > 0 && given.contains(&name)) || !taken.insert(name.clone()) {
                number += 1;
                name = format!("{}_{number}", field.name());
            }
            Field::clone(field).with_name(name).with_nullable(true)
        });
        Self(Arc::new(Schema::new(named.collect::<Fields>())))
    }

    pub(crate) fn schema(&self) -> SchemaRef {
        Arc::clone(&self.0)
    }

    pub(crate) fn convert(&self, batch: &RecordBatch) -> Result<Vec<RecordBatch>> {
        Ok(cli::plain_batches(batch, &self.0)?)
    }

    pub(crate) async fn collect(
        self,
        mut rows: SendableRecordBatchStream,
    ) -> Result<Vec<RecordBatch>> {
        let mut batches = Vec::new();
        while let Some(batch) = rows.try_next().await? {
            batches.extend(self.convert(&batch)?);
        }
        Ok(batches)
    }

    /// Wraps batches that have been converted.
    pub(crate) fn batches(&self, batches: Vec<RecordBatch>) -> Batches {
        let schema = self.schema();
        Batches { schema, batches }
    }
}

#[pyclass(frozen)]
pub(crate) struct Batches {
    schema: SchemaRef,
    pub(crate) batches: Vec<RecordBatch>,
}

/// The capsule that `__arrow_c_stream__` returns.
pub(crate) fn stream_capsule(
    py: Python<'_>,
    reader: impl RecordBatchReader + Send + 'static,
) -> PyResult<Bound<'_, PyCapsule>> {
    // Arrow panics on such a name, in a callback that cannot unwind.
    if (reader.schema().flattened_fields().iter()).any(|field| field.name().contains('\0')) {
        return Err(DataError::new_err(
            "a column's name has a NUL character; rename it with AS",
        ));
    }
    let stream = FFI_ArrowArrayStream::new(Box::new(reader));
    PyCapsule::new(py, stream, Some(c"arrow_array_stream".to_owned()))
}

#[pymethods]
impl Batches {
    fn __len__(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    /// The name and the type of each column.
    fn columns(&self) -> Vec<(String, String)> {
        let describe = |field: &Arc<Field>| (field.name().clone(), field.data_type().to_string());
        self.schema.fields().iter().map(describe).collect()
    }

    fn capsule<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        let batches = self.batches.clone().into_iter().map(Ok);
        stream_capsule(py, RecordBatchIterator::new(batches, self.schema.clone()))
    }

    fn tuples<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        let mut rows = Vec::with_capacity(self.__len__());
        for batch in &self.batches {
            py.check_signals()?;
            let columns = batch.columns().iter().map(|column| objects(py, column));
            let columns = columns.collect::<PyResult<Vec<_>>>()?;
            for row in 0..batch.num_rows() {
                rows.push(PyTuple::new(py, columns.iter().map(|column| &column[row]))?);
            }
        }
        Ok(rows)
    }

    /// The values as the shell's tables show them.
    fn cells(&self, max_rows: usize) -> PyResult<Vec<Vec<String>>> {
        let rows = (self.batches.iter())
            .flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row)));
        let cells = |(batch, row): (&RecordBatch, usize)| {
            let cell =
                |column| Ok(cli::escape_controls(&cli::cell_text(column, row)?).into_owned());
            let columns = batch.columns().iter().map(AsRef::as_ref);
            columns.map(cell).collect::<Result<_>>().map_err(to_python)
        };
        rows.take(max_rows).map(cells).collect()
    }

    fn table_text(&self, max_rows: usize, max_width: Option<usize>) -> PyResult<String> {
        cli::table_text(&self.schema, &self.batches, max_rows, max_width)
            .map_err(DataError::new_err)
    }
}
