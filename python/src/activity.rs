//! Waits for the engine without the GIL, and meanwhile shows progress and lets Ctrl-C cancel.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_lance::{FileObserver, cli};
use futures::FutureExt;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::{InternalError, Warning, to_python};
use crate::runtime::{check_exit, delay_exit, runtime};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Work that is quicker than this shows no progress.
const PROGRESS_AFTER: Duration = Duration::from_secs(1);
/// How long a cancelled write gets to remove its files, before the exception may end the process.
const CLEANUP_WAIT: Duration = Duration::from_millis(400);

/// Called with a line of text while work goes on, and with `None` after it.
pub(crate) type Progress = Option<Arc<Py<PyAny>>>;

tokio::task_local! {
    static CURRENT: Arc<Activity>;
}

/// What one statement is doing.
#[derive(Debug, Default)]
pub(crate) struct Activity {
    progress: Progress,
    work: Mutex<cli::Work>,
    notes: Mutex<Vec<String>>,
    is_cancelled: AtomicBool,
}

impl Activity {
    pub(crate) fn new(progress: Progress) -> Arc<Self> {
        Arc::new(Self {
            progress,
            ..Self::default()
        })
    }

    pub(crate) fn begin(self: &Arc<Self>) -> Run {
        *self.work.lock() = cli::Work::default();
        self.is_cancelled.store(false, Ordering::Relaxed);
        Run(Arc::clone(self))
    }
}

impl FileObserver for Activity {
    fn note(&self, message: &str) {
        self.notes.lock().push(message.to_owned());
    }

    fn progress(&self, bytes: u64) {
        self.work.lock().file_bytes += bytes;
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}

/// One run of a statement.
pub(crate) struct Run(Arc<Activity>);

impl Drop for Run {
    fn drop(&mut self) {
        self.0.work.lock().plan = None;
    }
}

/// [`Run::wait`], for work that is not part of a statement.
pub(crate) fn wait<T: Send + 'static>(
    py: Python<'_>,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> PyResult<T> {
    Activity::new(None).begin().wait(py, work)
}

impl Run {
    /// Runs `work` on the runtime. An exception from a signal handler cancels it.
    pub(crate) fn wait<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> PyResult<T> {
        let (runtime, _guard) = (runtime()?, delay_exit()?);
        let tasks_before = runtime.metrics().num_alive_tasks();
        let (sender, receiver) = mpsc::sync_channel(1);
        let work = AssertUnwindSafe(work.boxed()).catch_unwind();
        let work = work.map(move |outcome| drop(sender.send(outcome)));
        let task = runtime.spawn(CURRENT.scope(Arc::clone(&self.0), work));

        let started = Instant::now();
        let outcome = self.receive(py, receiver, started);
        if outcome.is_err() {
            self.0.is_cancelled.store(true, Ordering::Relaxed);
            task.abort();
            let deadline = Instant::now() + CLEANUP_WAIT;
            py.detach(|| {
                while runtime.metrics().num_alive_tasks() > tasks_before
                    && Instant::now() < deadline
                {
                    std::thread::sleep(Duration::from_millis(5));
                }
            });
        }
        self.draw(py, started, || None)?;
        let outcome = outcome?.map_err(|panic| {
            let cause = (panic.downcast_ref::<String>().map(String::as_str))
                .or_else(|| panic.downcast_ref::<&str>().copied());
            InternalError::new_err(cause.unwrap_or("no cause was given").to_owned())
        })?;
        self.warn(py)?;
        outcome.map_err(to_python)
    }

    fn receive<T: Send>(
        &self,
        py: Python<'_>,
        mut receiver: Receiver<T>,
        started: Instant,
    ) -> PyResult<T> {
        loop {
            // A receiver can be sent to the closure, but not shared with it.
            let receiver = &mut receiver;
            match py.detach(move || receiver.recv_timeout(POLL_INTERVAL)) {
                Ok(outcome) => return Ok(outcome),
                Err(RecvTimeoutError::Timeout) => py.check_signals().and_then(|()| check_exit())?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(InternalError::new_err("the work ended without a result"));
                }
            }
            self.draw(py, started, || {
                let mut parts = vec![format!("{} s", started.elapsed().as_secs())];
                parts.extend(self.0.work.lock().describe());
                Some(parts.join(", "))
            })?;
        }
    }

    fn draw(
        &self,
        py: Python<'_>,
        started: Instant,
        line: impl FnOnce() -> Option<String>,
    ) -> PyResult<()> {
        match &self.0.progress {
            Some(draw) if started.elapsed() >= PROGRESS_AFTER => {
                draw.call1(py, (line(),)).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn warn(&self, py: Python<'_>) -> PyResult<()> {
        let notes = std::mem::take(&mut *self.0.notes.lock());
        for note in notes {
            // The level is that of the code which called `Connection.sql`.
            let warning = (note, py.get_type::<Warning>(), 3);
            py.import("warnings")?.call_method1("warn", warning)?;
        }
        Ok(())
    }
}

/// As a session's last rule, it gives each plan to the statement that is about to run it.
#[derive(Debug)]
pub(crate) struct WatchPlans;

impl PhysicalOptimizerRule for WatchPlans {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let _ = CURRENT.try_with(|activity| {
            if activity.progress.is_some() {
                activity.work.lock().plan = Some(Arc::clone(&plan));
            }
        });
        Ok(plan)
    }

    fn name(&self) -> &str {
        "watch_progress"
    }

    fn schema_check(&self) -> bool {
        false
    }
}
