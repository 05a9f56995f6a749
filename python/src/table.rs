//! One Lance table, outside any session.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::prelude::SessionContext;
use datafusion_lance::{LanceTableProvider, ScanTasks, SessionContextExt, TableVersion, cli};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::activity::wait;
use crate::host;
use crate::objects::object;
use crate::runtime::ProcessLocal;

#[derive(FromPyObject)]
enum Version {
    Number(u64),
    Tag(String),
}

#[pyclass(frozen)]
pub(crate) struct Table(pub(crate) ProcessLocal<LanceTableProvider>);

#[pymethods]
impl Table {
    #[new]
    fn open(
        py: Python<'_>,
        uri: String,
        storage_options: HashMap<String, String>,
        version: Option<Version>,
        fragments: Option<Vec<u64>>,
    ) -> PyResult<Self> {
        let table = wait(py, async move {
            let table = LanceTableProvider::open_with_storage_options(&uri, &storage_options);
            match (table.await?, version) {
                (table, Some(Version::Number(n))) => {
                    table.at_version(TableVersion::Number(n)).await
                }
                (table, Some(Version::Tag(tag))) => table.at_version(TableVersion::Tag(tag)).await,
                (table, None) => Ok(table),
            }
        })?;
        Ok(Self(ProcessLocal::new(match fragments {
            Some(ids) => table.with_fragments(ids),
            None => table,
        })))
    }

    /// The fields of each `ScanTask`.
    fn scan_tasks<'py>(
        &self,
        py: Python<'py>,
        condition: Option<String>,
        columns: Option<Vec<String>>,
        limit: Option<usize>,
    ) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let table = self.0.get()?.clone();
        let Some(scan) = wait(py, scan_tasks(table, condition, columns, limit))? else {
            return Ok(Vec::new());
        };
        let mut tasks = Vec::new();
        for task in scan.tasks() {
            let (fields, bounds) = (PyDict::new(py), PyDict::new(py));
            for (name, min, max) in task.bounds() {
                bounds.set_item(name, (object(py, min)?, object(py, max)?))?;
            }
            let ranges = task.row_ranges().iter().map(|rows| (rows.start, rows.end));
            fields.set_item("version", scan.version())?;
            fields.set_item("fragment_id", task.fragment_id())?;
            fields.set_item("row_ranges", ranges.collect::<Vec<_>>())?;
            fields.set_item("num_rows", task.num_rows())?;
            fields.set_item("num_bytes", task.num_bytes())?;
            fields.set_item("bounds", bounds)?;
            tasks.push(fields);
        }
        Ok(tasks)
    }

    /// The table for datafusion-python, whose major version the caller has checked.
    fn export<'py>(&self, codec: &Bound<'py, PyCapsule>) -> PyResult<Bound<'py, PyCapsule>> {
        host::export(self.0.get()?.clone(), codec)
    }
}

/// Plans the query, so that the scan gets what DataFusion would push down. `None` if the condition
/// can never hold.
async fn scan_tasks(
    table: LanceTableProvider,
    condition: Option<String>,
    columns: Option<Vec<String>>,
    limit: Option<usize>,
) -> Result<Option<ScanTasks>> {
    let context = SessionContext::new();
    context.install_lance()?;
    let hint = |error| cli::with_hint(error, &context);
    let mut frame = context.read_table(Arc::new(table.clone()))?;
    if let Some(condition) = condition {
        let condition = frame.parse_sql_expr(&condition).map_err(hint)?;
        frame = frame.filter(condition)?;
    }
    if let Some(columns) = columns {
        let columns = columns.into_iter().map(Column::from_name);
        frame = frame.select(columns.map(Expr::Column))?;
    }
    let mut found = None;
    frame
        .limit(0, limit)?
        .into_optimized_plan()?
        .apply(|node| {
            if let LogicalPlan::TableScan(scan) = node {
                found = Some((scan.projection.clone(), scan.filters.clone(), scan.fetch));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    let Some((projection, filters, limit)) = found else {
        return Ok(None);
    };
    let state = context.state();
    let tasks = table.scan_tasks(&state, projection.as_ref(), &filters, limit);
    tasks.await.map(Some)
}
