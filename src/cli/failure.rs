//! Why a statement did not complete, and the message and exit code for it.

use std::io::{self, Write};

use datafusion::arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use datafusion::sql::sqlparser::parser::ParserError;

use crate::cli::output::escape_controls;

#[derive(Debug)]
pub(crate) enum Failure {
    Error {
        place: String,
        message: String,
    },
    Cancelled,
    /// Standard output is a pipe whose reader has exited.
    OutputClosed,
}

impl Failure {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        let (place, message) = (String::new(), message.into());
        Self::Error { place, message }
    }

    /// Adds the script and line of the statement, unless an included script has added its own.
    pub(crate) fn in_script(self, script: &str, line: usize) -> Self {
        match self {
            Self::Error { place, message } if place.is_empty() => Self::Error {
                place: format!(" in {script}, line {line}"),
                message: with_script_lines(&message, line),
            },
            other => other,
        }
    }

    pub(crate) fn report(&self) {
        match self {
            Self::Error { place, message } => tell(&format!("Error{place}: {message}")),
            Self::Cancelled => tell("Cancelled."),
            Self::OutputClosed => {}
        }
    }

    /// The last two are what a shell reports for SIGINT and SIGPIPE.
    pub(crate) fn exit_code(&self) -> u8 {
        match self {
            Self::Error { .. } => 1,
            Self::Cancelled => 130,
            Self::OutputClosed => 141,
        }
    }
}

/// Writes to standard error. Messages quote data, so their control characters are escaped.
pub(crate) fn tell(message: &str) {
    let mut stderr = io::stderr().lock();
    for line in message.lines() {
        // A failure to write to standard error cannot be reported.
        let _ = writeln!(stderr, "{}", escape_controls(line));
    }
}

/// Converts the parser's line number, which counts from the statement's start, to the script's.
fn with_script_lines(message: &str, first_line: usize) -> String {
    let shifted = message.rsplit_once(" at Line: ").and_then(|(cause, rest)| {
        let (line, rest) = rest.split_once(',')?;
        let line = line.parse::<usize>().ok()?.checked_add(first_line - 1)?;
        Some(format!("{cause} at Line: {line},{rest}"))
    });
    shifted.unwrap_or_else(|| message.to_owned())
}

/// The message without the prefixes that only name one of DataFusion's layers.
pub fn plain_message(error: &DataFusionError) -> String {
    match error {
        DataFusionError::Plan(message) | DataFusionError::Execution(message) => message.clone(),
        DataFusionError::Diagnostic(_, cause) => plain_message(cause),
        DataFusionError::Shared(cause) => plain_message(cause),
        DataFusionError::Context(context, cause) if names_a_rule(context) => plain_message(cause),
        DataFusionError::Context(context, cause) => format!("{context}: {}", plain_message(cause)),
        DataFusionError::External(cause) => match cause.downcast_ref() {
            Some(cause) => plain_message(cause),
            None => cause.to_string(),
        },
        DataFusionError::ArrowError(cause, _) => cause.to_string(),
        DataFusionError::SQL(cause, _) => match cause.as_ref() {
            ParserError::ParserError(message) | ParserError::TokenizerError(message) => {
                format!("syntax error: {message}")
            }
            ParserError::RecursionLimitExceeded => "the statement is nested too deeply".to_owned(),
        },
        other => other.strip_backtrace(),
    }
}

fn names_a_rule(context: &str) -> bool {
    context.starts_with("Optimizer rule ") || context == "type_coercion"
}

impl From<DataFusionError> for Failure {
    fn from(error: DataFusionError) -> Self {
        Self::new(plain_message(&error))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::OutputClosed,
            _ => Self::new(error.to_string()),
        }
    }
}

impl From<ArrowError> for Failure {
    fn from(error: ArrowError) -> Self {
        Self::new(error.to_string())
    }
}
