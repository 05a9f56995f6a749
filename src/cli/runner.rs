//! Runs one statement at a time, prints its result, and lets Ctrl-C stop it.

use std::time::{Duration, Instant};

use crate::{SessionContextExt, has_credentials};
use datafusion::common::runtime::SpawnedTask;
use futures::TryStreamExt;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::ctrl_c;
use tokio::sync::oneshot;

use crate::cli::arguments::Arguments;
use crate::cli::failure::{Failure, tell};
use crate::cli::hint::with_hint;
use crate::cli::notes;
use crate::cli::output::{Printer, Style};
use crate::cli::session::Session;

/// Planning recurses as deep as a statement is nested. Untouched stack costs no memory.
const STACK_BYTES: usize = 64 << 20;
const SHELL_MAX_ROWS: usize = 40;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const CLEANUP_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Runner {
    runtime: Runtime,
    session: Session,
    pub(crate) style: Style,
    pub(crate) timing: bool,
    quiet: bool,
    echo: bool,
    /// After a statement that did not complete: the number of tasks that were alive before it.
    tasks_before_failure: Option<usize>,
    /// Exits on Ctrl-C between a script's statements. Tokio never restores the signal's default
    /// action once it has installed a handler.
    idle_interrupt: Option<SpawnedTask<()>>,
    is_interactive: bool,
}

impl Runner {
    pub(crate) fn start(arguments: &Arguments, is_interactive: bool) -> Result<Self, Failure> {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()?;
        let session = runtime.block_on(Session::open(arguments))?;
        let max_rows = is_interactive.then_some(SHELL_MAX_ROWS);
        Ok(Self {
            runtime,
            session,
            style: Style {
                format: arguments.format.checked()?,
                max_rows: arguments.maxrows.or(max_rows).unwrap_or(usize::MAX),
                escape_formulas: arguments.escape_formulas,
                is_expanded: false,
            },
            timing: !arguments.quiet,
            quiet: arguments.quiet,
            echo: arguments.echo,
            tasks_before_failure: None,
            idle_interrupt: None,
            is_interactive,
        })
    }

    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    pub(crate) fn execute(&mut self, sql: &str) -> Result<(), Failure> {
        if self.echo && has_credentials(sql) {
            tell("\n-- A statement with credentials is not shown.");
        } else if self.echo {
            tell(&format!("\n{};", sql.trim()));
        }
        let start = Instant::now();
        let tasks = self.runtime.metrics().num_alive_tasks();
        let was_watching = self.idle_interrupt.take().is_some();
        let tasks = tasks.saturating_sub(usize::from(was_watching));
        self.session.activity.begin(!self.quiet);
        let outcome = self.runtime.block_on(self.supervise(sql.to_owned()));
        self.session.activity.end_progress();
        self.tasks_before_failure = outcome.is_err().then_some(tasks);

        let rows = outcome?;
        if !self.is_interactive {
            let _runtime = self.runtime.enter();
            self.idle_interrupt = Some(SpawnedTask::spawn(async {
                if ctrl_c().await.is_ok() {
                    std::process::exit(130);
                }
            }));
        }
        if !self.quiet
            && rows.is_none()
            && let Some(note) = notes::after(sql)
        {
            tell(&format!("Note: {note}"));
        }
        self.summarize(rows, start.elapsed());
        Ok(())
    }

    fn summarize(&self, rows: Option<usize>, elapsed: Duration) {
        let shown = rows.map(|rows| self.style.rows_shown(rows));
        let mut summary = match rows {
            Some(1) => "1 row".to_owned(),
            Some(rows) => format!("{rows} rows"),
            None => "Done".to_owned(),
        };
        if self.timing {
            summary += &format!(" in {:.3} s", elapsed.as_secs_f64());
        }
        match shown {
            Some(shown) if Some(shown) < rows => tell(&format!(
                "{summary}; the first {shown} are shown (\\maxrows or --maxrows sets how many)"
            )),
            _ if self.timing => tell(&summary),
            _ => {}
        }
    }

    /// The statement has a task of its own, so that this one stays free for Ctrl-C and progress.
    async fn supervise(&self, sql: String) -> Result<Option<usize>, Failure> {
        let activity = &self.session.activity;
        let (stop, stopped) = oneshot::channel();
        let mut stop = Some(stop);
        let statement = run_and_print(self.session.clone(), sql, self.style);
        let mut task = SpawnedTask::spawn(async move {
            tokio::select! {
                biased;
                outcome = statement => outcome,
                _ = stopped => Err(Failure::Cancelled),
            }
        });
        let mut interrupt = Box::pin(ctrl_c());
        loop {
            tokio::select! {
                outcome = &mut task => return match outcome {
                    Ok(Ok(rows)) => Ok(rows),
                    _ if stop.is_none() => Err(Failure::Cancelled),
                    Ok(Err(failure)) => Err(failure),
                    Err(_) => Err(Failure::new("the statement ended with an internal error")),
                },
                Ok(()) = &mut interrupt => {
                    activity.cancel();
                    match stop.take() {
                        Some(stop) => drop(stop.send(())),
                        // The statement is stuck where it cannot be dropped.
                        None => std::process::exit(130),
                    }
                    interrupt = Box::pin(ctrl_c());
                }
                () = tokio::time::sleep(PROGRESS_INTERVAL) => activity.draw_progress(),
            }
        }
    }

    /// A write that was dropped removes its staged files in the background: let it finish.
    pub(crate) fn stop(self) {
        let deadline = Instant::now() + CLEANUP_WAIT;
        while let Some(tasks) = self.tasks_before_failure
            && self.runtime.metrics().num_alive_tasks() > tasks
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(10));
        }
        drop(self.session);
        self.runtime.shutdown_timeout(CLEANUP_WAIT);
    }
}

/// The number of rows, or `None` for a statement that has no result.
async fn run_and_print(
    session: Session,
    sql: String,
    style: Style,
) -> Result<Option<usize>, Failure> {
    let frame = session.ctx.lance_sql(&sql).await;
    let frame = frame.map_err(|error| with_hint(error, &session.ctx))?;
    let mut batches = frame.execute_stream().await?;
    let schema = batches.schema();
    if schema.fields().is_empty() {
        while batches.try_next().await?.is_some() {}
        return Ok(None);
    }
    let cancellation = session.activity.cancellation();
    let mut printer = Printer::new(&schema, style, session.activity)?;
    let mut rows = 0;
    while let Some(batch) = batches.try_next().await? {
        rows += batch.num_rows();
        printer.print(&batch)?;
        // A stream that is always ready would keep this loop from ever seeing Ctrl-C. The first
        // row may be the count of a write that has committed, so that one is always reported.
        if rows > 1 && cancellation.is_set() {
            return Err(Failure::Cancelled);
        }
    }
    printer.finish()?;
    Ok(Some(rows))
}
