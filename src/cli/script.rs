//! Runs statements from `-c`, a file or a pipe, until the first error.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::cli::arguments::Source;
use crate::cli::command;
use crate::cli::failure::Failure;
use crate::cli::runner::Runner;
use crate::cli::statements::{Splitter, Statement};

/// Far above the library's limit on a statement. It stops a file that is not SQL at all from
/// filling memory.
const MAX_STATEMENT_BYTES: u64 = 256 << 20;
const MAX_INCLUDE_DEPTH: usize = 16;

/// Whether to go on after a statement.
#[derive(PartialEq, Eq)]
pub(crate) enum Flow {
    Continue,
    Quit,
}

pub(crate) fn run_all(runner: &mut Runner, sources: &[Source]) -> Result<(), Failure> {
    let mut script = Script::new(runner);
    for source in sources {
        let flow = match source {
            Source::Text(text) => script.run_text(text)?,
            Source::File(path) => script.run_file(path)?,
            Source::StandardInput => script.run(io::stdin(), Some("standard input"))?,
        };
        if flow == Flow::Quit {
            break;
        }
    }
    Ok(())
}

pub(crate) struct Script<'a> {
    pub(crate) runner: &'a mut Runner,
    depth: usize,
    /// A closed pipe is a failure only if a later statement then does not run.
    output_closed: bool,
}

impl<'a> Script<'a> {
    pub(crate) fn new(runner: &'a mut Runner) -> Self {
        Self {
            runner,
            depth: 0,
            output_closed: false,
        }
    }

    pub(crate) fn run_text(&mut self, text: &str) -> Result<Flow, Failure> {
        self.run(text.as_bytes(), None)
    }

    pub(crate) fn run_file(&mut self, path: &Path) -> Result<Flow, Failure> {
        let name = path.display().to_string();
        if self.depth == MAX_INCLUDE_DEPTH {
            let cause = format!(
                "{name}: scripts include each other more than {} deep",
                self.depth
            );
            return Err(Failure::new(cause));
        }
        let file = File::open(path).map_err(|error| Failure::new(format!("{name}: {error}")))?;
        self.depth += 1;
        let flow = self.run(file, Some(&name));
        self.depth -= 1;
        flow
    }

    fn run(&mut self, input: impl Read, name: Option<&str>) -> Result<Flow, Failure> {
        let located = |failure: Failure, line| match name {
            Some(name) => failure.in_script(name, line),
            None => failure,
        };
        // Editors on Windows add a byte-order mark, or save as UTF-16.
        let mut decoder = DecodeReaderBytesBuilder::new();
        let input = decoder.utf8_passthru(true).strip_bom(true).build(input);
        let mut input = BufReader::new(input).take(MAX_STATEMENT_BYTES);
        let mut splitter = Splitter::default();
        for number in 1.. {
            let mut line = String::new();
            let length = input.read_line(&mut line);
            let length = length.map_err(|error| located(error.into(), number))?;
            if input.limit() == 0 {
                let cause = format!("no statement ends within {} MiB", MAX_STATEMENT_BYTES >> 20);
                return Err(located(Failure::new(cause), number));
            }
            let statements = match length {
                0 => Vec::from_iter(std::mem::take(&mut splitter).finish()),
                _ => splitter.push_line(&line),
            };
            for statement in statements {
                input.set_limit(MAX_STATEMENT_BYTES);
                let flow = self.run_statement(&statement);
                if flow.map_err(|failure| located(failure, statement.line))? == Flow::Quit {
                    return Ok(Flow::Quit);
                }
            }
            if length == 0 {
                break;
            }
        }
        Ok(Flow::Continue)
    }

    fn run_statement(&mut self, statement: &Statement) -> Result<Flow, Failure> {
        if self.output_closed {
            return Err(Failure::OutputClosed);
        }
        let outcome = match statement.text.strip_prefix('\\') {
            Some(command) => command::run(self, command),
            None => (self.runner.execute(&statement.text)).map(|()| Flow::Continue),
        };
        if let Err(Failure::OutputClosed) = outcome {
            self.output_closed = true;
            return Ok(Flow::Continue);
        }
        outcome
    }
}
