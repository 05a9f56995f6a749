//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::cli::output::Format;

/// SQL on a folder of Lance tables.
///
/// With no -c or -f, it is a shell on a terminal, and otherwise runs the script on standard input.
/// Results go to standard output and all else to standard error. The first error stops a script,
/// with exit code 1.
#[derive(Debug, Parser)]
#[command(name = "lance-sql", version)]
pub(crate) struct Arguments {
    /// The folder or bucket prefix in which each NAME.lance is the table NAME
    #[arg(default_value = ".")]
    pub(crate) dir: String,

    /// Run these statements, separated by `;`. May be repeated, and mixed with -f
    #[arg(short, long, value_name = "SQL", allow_hyphen_values = true)]
    command: Vec<String>,

    /// Run the statements in this file, or on standard input for `-`
    #[arg(short, long)]
    file: Vec<PathBuf>,

    /// How to print results
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    pub(crate) format: Format,

    /// Print no row counts, timing or progress
    #[arg(short, long)]
    pub(crate) quiet: bool,

    /// Print each statement to standard error before it runs
    #[arg(long)]
    pub(crate) echo: bool,

    /// The most rows that the table format shows, or `inf` [default: 40 in the shell, else inf]
    #[arg(long, value_name = "ROWS", value_parser = parse_rows)]
    pub(crate) maxrows: Option<usize>,

    /// The memory that queries may hold, such as 512M or 4G. Sorts and aggregates spill beyond it
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size)]
    pub(crate) memory_limit: Option<usize>,

    /// In CSV and TSV, put `'` before text that a spreadsheet would run as a formula
    #[arg(long)]
    pub(crate) escape_formulas: bool,

    /// Run queries and inserts on the Ballista cluster with this scheduler
    #[cfg(feature = "ballista")]
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) cluster: Option<String>,
}

/// Where statements come from.
pub(crate) enum Source {
    Text(String),
    File(PathBuf),
    StandardInput,
}

impl Arguments {
    /// The arguments, and the -c and -f among them in the order given.
    pub(crate) fn from_command_line(
        words: impl IntoIterator<Item = OsString>,
    ) -> (Self, Vec<Source>) {
        let matches = Self::command().get_matches_from(words);
        let arguments = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        let positions = |name| matches.indices_of(name).into_iter().flatten();
        let texts = arguments.command.iter().cloned().map(Source::Text);
        let files = arguments.file.iter().map(|path| match path.to_str() {
            Some("-") => Source::StandardInput,
            _ => Source::File(path.clone()),
        });
        let mut sources: Vec<_> = positions("command").zip(texts).collect();
        sources.extend(positions("file").zip(files));
        sources.sort_by_key(|(position, _)| *position);
        let sources = sources.into_iter().map(|(_, source)| source).collect();
        (arguments, sources)
    }
}

pub(crate) fn parse_rows(text: &str) -> Result<usize, String> {
    match text {
        "inf" => Ok(usize::MAX),
        _ => (text.parse()).map_err(|_| "expected a number of rows, or inf".to_owned()),
    }
}

/// A number of bytes, from text such as `512M`.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        "t" | "tb" | "tib" => Some(40),
        _ => None,
    };
    match (number.trim().parse::<f64>(), shift) {
        (Ok(number), Some(shift)) if number > 0.0 => Ok((number * 2_f64.powi(shift)) as usize),
        _ => Err("expected a size such as 512M or 4G".to_owned()),
    }
}
