//! `lance-sql`: SQL on a folder of Lance tables, as a shell or on scripts.

mod activity;
mod arguments;
mod command;
mod failure;
mod output;
mod runner;
mod script;
mod session;
mod shell;
mod statements;

use std::io::IsTerminal;
use std::process::ExitCode;

use crate::arguments::{Arguments, Source};
use crate::failure::Failure;
use crate::runner::Runner;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    std::panic::set_hook(Box::new(|panic| {
        let cause = panic.payload_as_str().unwrap_or("no cause was given");
        failure::tell(&format!("Internal error: {cause}"));
    }));
    let (arguments, sources) = Arguments::from_command_line();
    match run(&arguments, sources) {
        Ok(()) => ExitCode::SUCCESS,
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
