//! Python's tables, as tables of a session or as the rows of a write.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::ffi_stream::ArrowArrayStreamReader;
use arrow_pyarrow::FromPyArrow;
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::TableReference;
use datafusion::datasource::{MemTable, ViewTable, provider_as_source};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::physical_plan::memory::MemoryStream;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};
use datafusion_lance::LanceTableProvider;
use pyo3::prelude::*;

use crate::errors::{from_python, to_python};
use crate::query::Query;
use crate::runtime::ProcessLocal;
use crate::stream_source::{ReadHistory, StreamSource};
use crate::table::Table;

/// DataFusion's batch size. It keeps a table of up to this many rows on one thread.
const BATCH_ROWS: usize = 8192;

#[derive(Clone)]
pub(crate) enum Input {
    Memory(SchemaRef, Vec<RecordBatch>),
    Stream(StreamSource),
    Lance(LanceTableProvider),
    Query(Box<DataFrame>),
}

#[pyclass(frozen)]
pub(crate) struct Source(pub(crate) ProcessLocal<Input>);

#[pymethods]
impl Source {
    /// The rows of an object that is in memory already. They are not copied.
    #[staticmethod]
    fn memory(table: &Bound<'_, PyAny>) -> PyResult<Self> {
        let reader = ArrowArrayStreamReader::from_pyarrow_bound(table)?;
        let (schema, mut batches) = (reader.schema(), Vec::new());
        for batch in reader {
            let batch = batch.map_err(to_python)?;
            let starts = (0..batch.num_rows()).step_by(BATCH_ROWS);
            batches.extend(starts.map(|at| batch.slice(at, BATCH_ROWS.min(batch.num_rows() - at))));
        }
        Ok(Self(ProcessLocal::new(Input::Memory(schema, batches))))
    }

    #[staticmethod]
    fn stream(object: &Bound<'_, PyAny>, history: &ReadHistory) -> PyResult<Self> {
        let stream = StreamSource::new(object, history)?;
        Ok(Self(ProcessLocal::new(Input::Stream(stream))))
    }

    #[staticmethod]
    fn lance(table: &Table) -> PyResult<Self> {
        let table = table.0.get()?.clone();
        Ok(Self(ProcessLocal::new(Input::Lance(table))))
    }

    #[staticmethod]
    fn query(query: &Query) -> PyResult<Self> {
        let frame = Box::new(query.begin()?.0);
        Ok(Self(ProcessLocal::new(Input::Query(frame))))
    }
}

impl Source {
    /// Only a Lance table can be written through. The others are views.
    pub(crate) fn table(&self, name: &str, partitions: usize) -> Result<Arc<dyn TableProvider>> {
        static TABLES: AtomicU64 = AtomicU64::new(0);
        let table: Arc<dyn TableProvider> = match self.0.get().map_err(from_python)?.clone() {
            Input::Lance(table) => return Ok(Arc::new(table)),
            Input::Query(frame) => return Ok(frame.into_view()),
            Input::Memory(schema, batches) => {
                Arc::new(MemTable::try_new(schema, split(batches, partitions))?)
            }
            Input::Stream(stream) => Arc::new(StreamingTable::try_new(
                Arc::clone(stream.schema()),
                vec![Arc::new(stream)],
            )?),
        };
        // DataFusion takes scans of one name for the same rows, and a variable can be given new ones.
        let unique = format!("{name}#{}", TABLES.fetch_add(1, Ordering::Relaxed));
        let source = provider_as_source(table);
        let scan = LogicalPlanBuilder::scan(TableReference::bare(unique), source, None)?;
        Ok(Arc::new(ViewTable::new(scan.build()?, None)))
    }
}

/// Consecutive shares, one for each partition. With fewer, DataFusion would deal the batches out in
/// turn, and a plain `SELECT` would change the order of the rows.
fn split(batches: Vec<RecordBatch>, partitions: usize) -> Vec<Vec<RecordBatch>> {
    if batches.iter().map(RecordBatch::num_rows).sum::<usize>() <= BATCH_ROWS {
        return vec![batches];
    }
    let (mut shares, count) = (vec![Vec::new(); partitions.max(1)], batches.len());
    for (at, batch) in batches.into_iter().enumerate() {
        let share = at * shares.len() / count;
        shares[share].push(batch);
    }
    shares
}

impl Input {
    /// The rows in their order, if they have one.
    pub(crate) async fn rows(self) -> Result<SendableRecordBatchStream> {
        match self {
            Self::Memory(schema, batches) => {
                Ok(Box::pin(MemoryStream::try_new(batches, schema, None)?))
            }
            Self::Stream(stream) => Ok(stream.execute(Arc::default())),
            Self::Query(frame) => frame.execute_stream().await,
            Self::Lance(table) => {
                let config = SessionConfig::new().with_target_partitions(1);
                let frame = SessionContext::new_with_config(config).read_table(Arc::new(table))?;
                frame.execute_stream().await
            }
        }
    }
}
