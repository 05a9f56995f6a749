//! A query that runs anew each time its rows are asked for.

use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::physical_plan::execute_stream_partitioned;
use datafusion::prelude::DataFrame;
use datafusion_lance::DataFrameExt;
use futures::future::try_join_all;
use pyo3::prelude::*;

use crate::activity::{Activity, Run};
use crate::batches::{Batches, Converter};
use crate::runtime::ProcessLocal;
use crate::stream::{Groups, Stream};

#[pyclass(frozen)]
pub(crate) struct Query(ProcessLocal<(DataFrame, Arc<Activity>)>);

impl Query {
    pub(crate) fn new(frame: DataFrame, activity: Arc<Activity>) -> Self {
        Self(ProcessLocal::new((frame, activity)))
    }

    /// A frame that sees the tables' latest versions, and has its own `now()`.
    pub(crate) fn begin(&self) -> PyResult<(DataFrame, Run)> {
        let (frame, activity) = self.0.get()?;
        let (mut state, plan) = frame.clone().into_parts();
        state.mark_start_execution();
        Ok((DataFrame::new(state, plan), activity.begin()))
    }
}

#[pymethods]
impl Query {
    /// The columns, and no rows. It does not run the query.
    fn columns(&self) -> PyResult<Batches> {
        let schema = self.0.get()?.0.schema().as_arrow();
        Ok(Converter::new(schema, false).batches(Vec::new()))
    }

    fn collect(
        &self,
        py: Python<'_>,
        keeps_views: bool,
        limit: Option<usize>,
    ) -> PyResult<Batches> {
        let (frame, run) = self.begin()?;
        run.wait(py, collect(frame, keeps_views, limit))
    }

    fn stream(&self, py: Python<'_>) -> PyResult<Stream> {
        let (frame, run) = self.begin()?;
        let rows = run.wait(py, frame.execute_stream())?;
        Ok(Stream::new(rows, run))
    }

    fn groups(&self, py: Python<'_>, columns: Vec<String>) -> PyResult<Groups> {
        let (frame, run) = self.begin()?;
        let columns: Vec<_> = columns.iter().map(String::as_str).collect();
        let groups = run.wait(py, frame.group_by_stream(&columns))?;
        Ok(Groups::new(groups, run))
    }
}

/// Converts each partition on a task of its own, and keeps the partitions in order.
async fn collect(frame: DataFrame, keeps_views: bool, limit: Option<usize>) -> Result<Batches> {
    let frame = match limit {
        Some(_) => frame.limit(0, limit)?,
        None => frame,
    };
    let context = Arc::new(frame.task_ctx());
    let plan = frame.create_physical_plan().await?;
    let converter = Converter::new(&plan.schema(), keeps_views);
    let partitions = execute_stream_partitioned(plan, context)?;
    let tasks = partitions.into_iter().map(|rows| {
        let task = SpawnedTask::spawn(converter.clone().collect(rows));
        async { (task.await).map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))? }
    });
    Ok(converter.batches(try_join_all(tasks).await?.concat()))
}
