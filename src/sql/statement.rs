//! [`SqlStatement`]: one statement, run as a database driver would run it.

use std::fmt;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use datafusion::common::{ParamValues, plan_err};
use datafusion::datasource::{MemTable, TableProvider};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::prelude::{DataFrame, SQLOptions, SessionContext};
use futures::future::BoxFuture;

use super::fallback::{self, FindTable};
use super::parameters::{Parameters, Placeholders};
use super::parse::Tokens;
use super::{secrets, stack_guard};

/// The first words of the statements that may be queries.
const QUERIES: [&str; 7] = ["SELECT", "WITH", "VALUES", "FROM", "TABLE", "EXECUTE", "("];

/// A statement with parameters, or with tables of its own.
///
/// It takes the SQL of [`lance_sql`](crate::SessionContextExt::lance_sql). Unlike there, only a
/// query is lazy: any other statement has taken effect, once, when [`run`](Self::run) returns.
///
/// ```
/// use datafusion::{prelude::SessionContext, scalar::ScalarValue};
/// use datafusion_lance::{SessionContextExt, SqlStatement};
///
/// # #[tokio::main]
/// # async fn main() -> datafusion::error::Result<()> {
/// # let folder = tempfile::tempdir()?;
/// # let folder = &*folder.path().to_string_lossy();
/// let ctx = SessionContext::new();
/// ctx.register_lance_schema("public", folder, Default::default()).await?;
/// ctx.lance_sql("CREATE TABLE items (name VARCHAR)").await?;
/// let insert = SqlStatement::new("INSERT INTO items VALUES (?)");
/// let output = insert.with_parameters(vec![ScalarValue::from("o'clock")]).run(&ctx).await?;
/// assert_eq!(output.rows_changed, Some(1));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct SqlStatement {
    sql: String,
    options: SQLOptions,
    parameter_sets: Vec<ParamValues>,
    fallback: Option<FindTable>,
    #[cfg(feature = "files")]
    files: Option<Arc<crate::FileTables>>,
}

/// What [`SqlStatement::run`] returns.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SqlOutput {
    /// A query, or the rows that another statement answered with. Collecting it changes nothing.
    pub frame: DataFrame,
    /// The number of rows that were written, updated or deleted, if the statement reports one.
    pub rows_changed: Option<u64>,
}

impl SqlStatement {
    /// One statement, without parameters.
    pub fn new(sql: impl Into<String>) -> Self {
        Self {
            sql: sql.into(),
            options: SQLOptions::new(),
            parameter_sets: vec![ParamValues::List(Vec::new())],
            fallback: None,
            #[cfg(feature = "files")]
            files: None,
        }
    }

    /// Refuses the statement if `options` forbid it.
    #[must_use]
    pub fn with_options(mut self, options: SQLOptions) -> Self {
        self.options = options;
        self
    }

    /// Binds a list of values to `$1`, `$2` or to each `?`, or a map to `$name`.
    #[must_use]
    pub fn with_parameters(self, values: impl Into<ParamValues>) -> Self {
        self.with_parameter_sets(vec![values.into()])
    }

    /// Runs the statement with each of `sets`. An `INSERT` commits the rows of all of them as one
    /// version. Any other statement commits for each set, and the first error ends it.
    #[must_use]
    pub fn with_parameter_sets(mut self, sets: Vec<ParamValues>) -> Self {
        self.parameter_sets = sets;
        self
    }

    /// Asks `find`, once, for each name that the default schema lacks.
    #[must_use]
    pub fn with_fallback_tables<F>(mut self, find: F) -> Self
    where
        F: Fn(String) -> BoxFuture<'static, Result<Option<Arc<dyn TableProvider>>>>,
        F: Send + Sync + 'static,
    {
        self.fallback = Some(Arc::new(find));
        self
    }

    /// Reads files through `files`, in place of those that the session has installed.
    #[cfg(feature = "files")]
    #[must_use]
    pub fn with_files(mut self, files: crate::FileTables) -> Self {
        self.files = Some(Arc::new(files));
        self
    }

    /// Runs the statement. The session needs
    /// [`install_lance`](crate::SessionContextExt::install_lance).
    pub fn run<'a>(&'a self, context: &'a SessionContext) -> BoxFuture<'a, Result<SqlOutput>> {
        Box::pin(async move {
            let output = self.run_sets(context).await;
            output.map_err(|error| secrets::hide_in_error(error, &self.sql))
        })
    }

    async fn run_sets(&self, context: &SessionContext) -> Result<SqlOutput> {
        let state = context.state();
        if state
            .config()
            .get_extension::<super::DeepDefinitions>()
            .is_none()
        {
            return plan_err!("SqlStatement needs `install_lance()` on the session");
        }
        let mut tokens = Tokens::new(&self.sql, &state.config_options().sql_parser)?;
        // The placeholders of PREPARE are for EXECUTE to fill.
        let placeholders = match (tokens.starts_with("PREPARE"), &self.parameter_sets[..]) {
            (true, [ParamValues::List(values)]) if values.is_empty() => None,
            (true, _) => return plan_err!("PREPARE takes no parameters; give them to EXECUTE"),
            (false, _) => Some(Placeholders::number(tokens.iter_mut())?),
        };
        let sets_per_run = match tokens.starts_with("INSERT") {
            true => usize::MAX,
            false => 1,
        };
        if self.parameter_sets.len() != 1 && tokens.starts_with("SELECT") {
            return plan_err!("a query takes one set of parameters");
        }

        let mut total: Option<SqlOutput> = None;
        for sets in self.parameter_sets.chunks(sets_per_run) {
            let mut state = self.state(context);
            if let Some(placeholders) = &placeholders {
                Parameters::install(&mut state, placeholders, sets)?;
            }
            let frame = super::run_tokens(context, state, tokens.clone(), self.options).await?;
            let is_query = QUERIES.iter().any(|word| tokens.starts_with(word))
                && self.parameter_sets.len() == 1
                && !stack_guard::has_effects(&frame);
            let mut output = match is_query {
                true => SqlOutput {
                    frame,
                    rows_changed: None,
                },
                false => complete(context, frame).await?,
            };
            if let Some(earlier) = total.and_then(|earlier| earlier.rows_changed) {
                output.rows_changed = Some(earlier + output.rows_changed.unwrap_or(0));
            }
            total = Some(output);
        }
        match total {
            Some(total) => Ok(total),
            None => Ok(SqlOutput {
                frame: super::empty_frame(context)?,
                rows_changed: Some(0),
            }),
        }
    }

    fn state(&self, context: &SessionContext) -> SessionState {
        let mut state = context.state();
        #[cfg(feature = "files")]
        if let Some(files) = &self.files {
            state.config_mut().set_extension(Arc::clone(files));
        }
        if let Some(find) = &self.fallback {
            fallback::enable(&mut state, Arc::clone(find));
        }
        state
    }
}

/// Runs `frame` to its end, and keeps its answer.
async fn complete(context: &SessionContext, frame: DataFrame) -> Result<SqlOutput> {
    let planned = Arc::clone(frame.schema().inner());
    let batches = Box::pin(frame.collect()).await?;
    let schema = batches.first().map_or(planned, RecordBatch::schema);
    let rows_changed = batches.first().and_then(|batch| {
        let counts = batch.column_by_name("count")?;
        counts.as_primitive_opt::<UInt64Type>()?.iter().next()?
    });
    let frame = context.read_table(Arc::new(MemTable::try_new(schema, vec![batches])?))?;
    Ok(SqlOutput {
        frame,
        rows_changed,
    })
}

// The text and the parameters may hold credentials.
impl fmt::Debug for SqlStatement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlStatement").finish_non_exhaustive()
    }
}
