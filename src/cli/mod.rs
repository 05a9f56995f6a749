//! `lance-sql`: SQL on a folder of Lance tables, as a shell or on scripts.
//!
//! It is in the library so that the Python package can hold it too, and open sessions, show tables
//! and word errors in the same way. None of it is part of the API.

mod activity;
mod arguments;
mod command;
mod failure;
mod hint;
mod notes;
mod output;
mod runner;
mod script;
mod session;
mod shell;
mod statements;
mod work;

use std::ffi::OsString;
use std::io::IsTerminal;

pub use self::arguments::parse_size;
pub use self::failure::plain_message;
pub use self::hint::with_hint;
pub use self::output::{cell_text, escape_controls, plain_batches, plain_schema, table_text};
pub use self::session::{new_state, open_folder};
pub use self::work::Work;
use crate::cli::arguments::{Arguments, Source};
use crate::cli::failure::Failure;
use crate::cli::runner::Runner;

/// Runs the program on a command line that starts with its name, and returns the exit code.
pub fn main(command_line: impl IntoIterator<Item = OsString>) -> u8 {
    std::panic::set_hook(Box::new(|panic| {
        let cause = panic.payload_as_str().unwrap_or("no cause was given");
        failure::tell(&format!("Internal error: {cause}"));
    }));
    let (arguments, sources) = Arguments::from_command_line(command_line);
    match run(&arguments, sources) {
        Ok(()) => 0,
        Err(failure) => {
            failure.report();
            failure.exit_code()
        }
    }
}

fn run(arguments: &Arguments, mut sources: Vec<Source>) -> Result<(), Failure> {
    let is_interactive = sources.is_empty() && std::io::stdin().is_terminal();
    let mut runner = Runner::start(arguments, is_interactive)?;
    if sources.is_empty() {
        sources.push(Source::StandardInput);
    }
    let outcome = match is_interactive {
        true => shell::run(&mut runner),
        false => script::run_all(&mut runner, &sources),
    };
    runner.stop();
    outcome
}
