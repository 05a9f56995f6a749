//! A session on a folder of tables.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{ParamValues, TableReference, plan_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::prelude::{SQLOptions, SessionContext};
use datafusion_lance::{FileTables, SqlStatement, cli};
use futures::FutureExt;
use pyo3::prelude::*;

use crate::activity::{Activity, Progress, WatchPlans, wait};
use crate::errors::{ProgrammingError, from_python, to_python};
use crate::query::Query;
use crate::runtime::{ProcessLocal, call_python, delay_exit};
use crate::scalars;
use crate::source::Source;

#[pyclass(frozen)]
pub(crate) struct Session {
    context: ProcessLocal<SessionContext>,
    files: FileTables,
    is_read_only: bool,
    progress: Progress,
}

#[pymethods]
impl Session {
    #[new]
    fn open(
        py: Python<'_>,
        location: String,
        storage_options: HashMap<String, String>,
        memory_limit: Option<&str>,
        is_read_only: bool,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let memory_limit = (memory_limit.map(cli::parse_size).transpose())
            .map_err(|cause| ProgrammingError::new_err(format!("memory_limit: {cause}")))?;
        let files = FileTables::new().with_storage_options(storage_options.clone());
        let context = wait(py, async move {
            let state = cli::new_state(memory_limit)?;
            cli::open_folder(state, &location, storage_options, Arc::new(WatchPlans)).await
        })?;
        Ok(Self {
            context: ProcessLocal::new(context),
            files,
            is_read_only,
            progress: progress.map(Arc::new),
        })
    }

    /// Runs `sql` with each set of parameters. `find` gives the `Source` of a name that is no table.
    fn run(
        &self,
        py: Python<'_>,
        sql: String,
        parameter_sets: &Bound<'_, PyAny>,
        find: Py<PyAny>,
    ) -> PyResult<(Query, Option<u64>)> {
        let (context, _guard) = (self.context.get()?.clone(), delay_exit()?);
        let mut sets: Vec<ParamValues> = Vec::new();
        for set in parameter_sets.try_iter()? {
            py.check_signals()?;
            sets.push(scalars::parameters(&set?)?);
        }
        let activity = Activity::new(self.progress.clone());
        let (find, partitions) = (Arc::new(find), partitions(&context));
        let is_read_only = self.is_read_only;
        let options = SQLOptions::new()
            .with_allow_ddl(!is_read_only)
            .with_allow_dml(!is_read_only);
        let statement = SqlStatement::new(sql)
            .with_options(options)
            .with_parameter_sets(sets)
            .with_files(self.files.clone().with_observer(Arc::clone(&activity) as _))
            .with_fallback_tables(move |name| {
                let find = Arc::clone(&find);
                call_python(move || Python::attach(|py| find_table(py, &find, &name, partitions)))
                    .boxed()
            });
        let output = activity.begin().wait(py, async move {
            let output = statement.run(&context).await;
            output.map_err(|error| match is_read_only && is_refusal(&error) {
                true => plan_datafusion_err!("the connection is read-only"),
                false => cli::with_hint(error, &context),
            })
        })?;
        Ok((Query::new(output.frame, activity), output.rows_changed))
    }

    /// Replaces a table that was registered under that name before.
    fn register(&self, py: Python<'_>, name: &str, source: &Source) -> PyResult<()> {
        let context = self.context.get()?;
        let table = source.table(name, partitions(context)).map_err(to_python)?;
        self.unregister(py, name)?;
        let registered = context.register_table(TableReference::bare(name), table);
        registered.map(drop).map_err(to_python)
    }

    /// Whether there was such a table.
    fn unregister(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        let (context, _guard) = (self.context.get()?, delay_exit()?);
        match py.detach(|| context.deregister_table(TableReference::bare(name))) {
            Ok(removed) => Ok(removed.is_some()),
            Err(_) => Err(ProgrammingError::new_err(format!(
                "'{name}' is the name of a stored table"
            ))),
        }
    }
}

fn partitions(context: &SessionContext) -> usize {
    context.state_ref().read().config().target_partitions()
}

fn find_table(
    py: Python<'_>,
    find: &Py<PyAny>,
    name: &str,
    partitions: usize,
) -> Result<Option<Arc<dyn datafusion::catalog::TableProvider>>> {
    let found = find.bind(py).call1((name,)).map_err(from_python)?;
    let source = found.cast::<Source>().ok();
    (source.map(|source| source.get().table(name, partitions))).transpose()
}

/// Whether `SQLOptions` refused the statement. Only the message says so.
fn is_refusal(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::Plan(message)
        if ["DDL", "DML"].iter().any(|kind| message.starts_with(&format!("{kind} not supported"))))
}
