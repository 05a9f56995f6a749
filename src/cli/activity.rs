//! The statement that is running: its progress line, its notes, and whether it was cancelled.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::FileObserver;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::cli::failure::tell;
use crate::cli::work::Work;

/// A statement that is quicker than this shows no progress.
const PROGRESS_AFTER: Duration = Duration::from_millis(400);

#[derive(Debug, Default)]
pub(crate) struct Activity {
    current: Mutex<Current>,
}

#[derive(Debug, Default)]
struct Current {
    cancellation: Cancellation,
    /// Draws on standard error, and only if that is a terminal.
    progress: Option<ProgressBar>,
    work: Work,
}

/// Set when a statement is cancelled, for work that dropping its future does not stop.
#[derive(Debug, Default, Clone)]
pub(crate) struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    pub(crate) fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Activity {
    pub(crate) fn begin(&self, show_progress: bool) {
        let style = ProgressStyle::with_template("{spinner} {elapsed_precise} {wide_msg}").ok();
        let progress = style.map(|style| ProgressBar::new_spinner().with_style(style));
        *self.current.lock() = Current {
            progress: progress.filter(|progress| show_progress && !progress.is_hidden()),
            ..Current::default()
        };
    }

    pub(crate) fn cancellation(&self) -> Cancellation {
        self.current.lock().cancellation.clone()
    }

    pub(crate) fn cancel(&self) {
        self.cancellation().0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn draw_progress(&self) {
        let current = self.current.lock();
        let Some(progress) = &current.progress else {
            return;
        };
        if progress.elapsed() >= PROGRESS_AFTER {
            let mut parts = current.work.describe();
            parts.push("Ctrl-C cancels".to_owned());
            progress.set_message(parts.join(", "));
            progress.tick();
            // Return to column 0, or an echoed `^C` wraps and the progress line is not cleared.
            let _ = std::io::stderr().write_all(b"\r");
        }
    }

    /// Clears the progress line for the rest of the statement. Call it before printing results.
    pub(crate) fn end_progress(&self) {
        let mut current = self.current.lock();
        current.work.plan = None;
        if let Some(progress) = current
            .progress
            .take()
            .filter(|p| p.elapsed() >= PROGRESS_AFTER)
        {
            progress.finish_and_clear();
        }
    }
}

impl FileObserver for Activity {
    /// Prints a line to standard error, above the progress line.
    fn note(&self, message: &str) {
        let say = || tell(&format!("Note: {message}"));
        match &self.current.lock().progress {
            Some(progress) if progress.elapsed() >= PROGRESS_AFTER => progress.suspend(say),
            _ => say(),
        }
    }

    fn progress(&self, bytes: u64) {
        self.current.lock().work.file_bytes += bytes;
    }

    fn is_cancelled(&self) -> bool {
        self.cancellation().is_set()
    }
}

/// As the last rule, it sees each plan that is about to run, even one that a statement runs
/// inside the library. It changes nothing.
impl PhysicalOptimizerRule for Activity {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut current = self.current.lock();
        if current.progress.is_some() {
            current.work.plan = Some(Arc::clone(&plan));
        }
        Ok(plan)
    }

    fn name(&self) -> &str {
        "watch_progress"
    }

    fn schema_check(&self) -> bool {
        false
    }
}
