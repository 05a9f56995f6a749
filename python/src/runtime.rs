//! The engine's threads, and what becomes of them at `fork` and when the interpreter exits.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{LazyLock, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use datafusion::common::{exec_err, internal_datafusion_err};
use datafusion::error::Result;
use parking_lot::{RwLock, RwLockReadGuard};
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};

use crate::errors::{InterfaceError, OperationalError};

/// Planning recurses as deep as a statement is nested. Untouched stack costs no memory.
const STACK_BYTES: usize = 64 << 20;
const EXIT_WAIT: Duration = Duration::from_secs(1);

/// The process that started the threads, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// The thread that is ending the interpreter.
static EXITING: OnceLock<ThreadId> = OnceLock::new();
/// Held for reading by each thread that may ask for the GIL with our code on its stack.
static IN_PYTHON: RwLock<()> = RwLock::new(());

fn is_forked() -> bool {
    ![0, std::process::id()].contains(&OWNER.load(SeqCst))
}

/// A forked child has none of the threads, and any lock may have been copied while it was held.
pub(crate) fn runtime() -> PyResult<&'static Runtime> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
        Builder::new_multi_thread()
            .thread_name("datafusion-lance")
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()
    });
    let _ = OWNER.compare_exchange(0, std::process::id(), SeqCst, SeqCst);
    if is_forked() {
        return Err(InterfaceError::new_err(
            "datafusion_lance cannot run in a process that was forked after its first use. \
             Start workers with the 'spawn' or 'forkserver' method, as in \
             DataLoader(.., multiprocessing_context='spawn'), and connect in each worker",
        ));
    }
    (RUNTIME.as_ref())
        .map_err(|error| OperationalError::new_err(format!("cannot start a thread: {error}")))
}

/// A value that may belong to the runtime. A forked child can neither use nor drop it.
pub(crate) struct ProcessLocal<T>(Option<T>);

impl<T> ProcessLocal<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        runtime()?;
        let dropped = || InterfaceError::new_err("the object has been dropped");
        self.0.as_ref().ok_or_else(dropped)
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if is_forked() {
            std::mem::forget(self.0.take());
        } else if OWNER.load(SeqCst) != 0 {
            // A query that is dropped may start tasks to clean up.
            let _entered = runtime().map(Runtime::enter);
            self.0 = None;
        }
    }
}

/// Runs `call`, which may enter Python, on a thread that is allowed to block.
pub(crate) async fn call_python<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let called = tokio::task::spawn_blocking(|| {
        let _guard = IN_PYTHON.read();
        match EXITING.get().is_some() {
            true => exec_err!("Python is exiting"),
            false => call(),
        }
    });
    (called.await).map_err(|error| internal_datafusion_err!("{error}"))?
}

/// Ends a daemon thread quietly once the interpreter has begun to exit.
pub(crate) fn check_exit() -> PyResult<()> {
    match EXITING.get() {
        Some(exiting) if *exiting != thread::current().id() => Err(PySystemExit::new_err(())),
        _ => Ok(()),
    }
}

/// Hold the result wherever the GIL may be released, so that the interpreter's exit waits.
pub(crate) fn delay_exit() -> PyResult<RwLockReadGuard<'static, ()>> {
    runtime()?;
    check_exit()?;
    Ok(IN_PYTHON.read_recursive())
}

/// Call this before the interpreter exits. Python ends a thread that asks for the GIL after that,
/// which aborts the process if our code is on that thread's stack.
#[pyfunction]
pub(crate) fn stop_calling_python(py: Python<'_>) {
    EXITING.get_or_init(|| thread::current().id());
    if !is_forked() {
        py.detach(|| drop(IN_PYTHON.try_write_for(EXIT_WAIT)));
    }
}
