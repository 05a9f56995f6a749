//! `datafusion_lance._native`: the engine, as the Python package calls it.
//!
//! The package's API and documentation are in Python. Each call here moves its work to a runtime of
//! our own, and waits for it without the GIL.

mod activity;
mod batches;
mod connection;
mod errors;
mod host;
mod objects;
mod query;
mod runtime;
mod scalars;
mod source;
mod stream;
mod stream_source;
mod table;
mod write;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use datafusion_lance::cli;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        batches::Batches,
        connection::Session,
        query::Query,
        runtime::stop_calling_python,
        source::Source,
        stream::{Groups, Stream},
        stream_source::ReadHistory,
        table::Table,
        write::{Transaction, Writer, abort, commit},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs `lance-sql`, and returns its exit code.
    #[pyfunction]
    fn shell(py: Python<'_>, command_line: Vec<OsString>) -> u8 {
        py.detach(|| cli::main(command_line))
    }
}
