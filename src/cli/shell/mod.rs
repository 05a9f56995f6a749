//! The interactive shell: line editing, history, and statements over several lines.

mod completion;

use std::path::PathBuf;

use crate::has_credentials;
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{CompletionType, Config, Editor, Helper};

use self::completion::SqlHelper;
use crate::cli::failure::{Failure, tell};
use crate::cli::runner::Runner;
use crate::cli::script::{Flow, Script};
use crate::cli::statements::Splitter;

const HISTORY_LENGTH: usize = 5000;

pub(crate) fn run(runner: &mut Runner) -> Result<(), Failure> {
    let config = Config::builder()
        .max_history_size(HISTORY_LENGTH)?
        .history_ignore_space(true)
        .completion_type(CompletionType::List)
        // With results sent to a file, the prompt still belongs on the terminal.
        .behavior(rustyline::Behavior::PreferTerm);
    let mut editor = Editor::with_config(config.build())?;
    let runtime = runner.runtime().handle().clone();
    editor.set_helper(Some(SqlHelper::new(runner.session().ctx.clone(), runtime)));

    let mut history = history_file();
    if let Some(path) = history.as_ref().filter(|path| path.exists())
        && let Err(error) = editor.load_history(path)
    {
        tell(&format!("Note: cannot read {}: {error}", path.display()));
    }
    if runner.timing {
        let version = env!("CARGO_PKG_VERSION");
        tell(&format!(
            "lance-sql {version}. Type \\? for help, \\q to quit."
        ));
    }

    loop {
        let input = match editor.readline("lance> ") {
            Ok(input) => input,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        if !holds_secret(&input) && editor.add_history_entry(input.trim_end())? {
            let saved = history.as_ref().map(|path| editor.append_history(path));
            if let Some(Err(error)) = saved {
                tell(&format!("Note: the history cannot be saved: {error}"));
                history = None;
            }
        }
        match Script::new(runner).run_text(command_meant_by(&input).unwrap_or(&input)) {
            Ok(Flow::Continue) => {}
            Ok(Flow::Quit) => return Ok(()),
            Err(failure) => failure.report(),
        }
    }
}

fn history_file() -> Option<PathBuf> {
    match std::env::var_os("LANCE_SQL_HISTORY") {
        Some(path) => Some(path)
            .filter(|path| !path.is_empty())
            .map(PathBuf::from),
        None => std::env::home_dir().map(|home| home.join(".lance_sql_history")),
    }
}

/// Input with credentials stays out of the history. The arguments of a command need no quotes.
fn holds_secret(input: &str) -> bool {
    let commands = input
        .lines()
        .filter(|line| line.trim_start().starts_with('\\'));
    let mut arguments = commands.flat_map(str::split_whitespace);
    has_credentials(input) || arguments.any(|argument| has_credentials(&format!("'{argument}'")))
}

/// Maps other shells' commands, such as `exit` and `.tables`, to ours.
fn command_meant_by(input: &str) -> Option<&'static str> {
    let word = input.trim().trim_end_matches(';').to_lowercase();
    match word.strip_prefix('.').unwrap_or(&word) {
        "quit" | "exit" => Some("\\q"),
        "help" => Some("\\?"),
        "tables" => Some("\\d"),
        _ => None,
    }
}

impl Validator for SqlHelper {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let mut splitter = Splitter::default();
        for line in context.input().split_inclusive('\n') {
            splitter.push_line(line);
        }
        let is_command = command_meant_by(context.input()).is_some();
        Ok(match splitter.is_complete() || is_command {
            true => ValidationResult::Valid(None),
            false => ValidationResult::Incomplete,
        })
    }
}

impl Hinter for SqlHelper {
    type Hint = String;
}

impl Highlighter for SqlHelper {}

impl Helper for SqlHelper {}

impl From<ReadlineError> for Failure {
    fn from(error: ReadlineError) -> Self {
        Self::new(format!("cannot use the terminal: {error}"))
    }
}
