//! Backslash commands.

use std::io::Write;
use std::path::Path;

use clap::ValueEnum;

use crate::cli::arguments::parse_rows;
use crate::cli::failure::{Failure, tell};
use crate::cli::output::Format;
use crate::cli::script::{Flow, Script};

const HELP: &str = "\
A statement may span lines and ends with `;`. Tab completes tables, columns and keywords.
Ctrl-C cancels a statement, Ctrl-R searches the history, and Ctrl-D quits.

\\d                 list the tables and views
\\d NAME            describe a table, or a file: \\d 'sales.csv'
\\i FILE            run the statements in a file
\\format FORMAT     print results as table, csv, tsv, json, ndjson or arrow
\\x [on|off]        print tables with one column a line
\\maxrows ROWS      show at most this many rows in a table, or inf
\\timing [on|off]   print row counts and times
\\?                 show this help
\\q                 quit

CREATE TABLE t AS SELECT * FROM 'file.csv';   load a CSV, JSON or Parquet file
EXPLAIN ANALYZE SELECT ..;                    see what a query read and skipped
";

const LIST_TABLES: &str = "\
SELECT table_schema AS schema, table_name AS name, lower(replace(table_type, 'BASE ', '')) AS type \
FROM information_schema.tables WHERE table_schema <> 'information_schema' ORDER BY 1, 2";

/// Runs `command`, which is given without its backslash.
pub(crate) fn run(script: &mut Script, command: &str) -> Result<Flow, Failure> {
    let command = command.trim_end_matches([';', ' ']);
    let (name, argument) = command
        .split_once(char::is_whitespace)
        .unwrap_or((command, ""));
    let runner = &mut *script.runner;
    match (name, argument.trim()) {
        ("q" | "quit", "") => return Ok(Flow::Quit),
        ("?" | "h" | "help", "") => std::io::stdout().write_all(HELP.as_bytes())?,
        ("d" | "dt", "") => runner.execute(LIST_TABLES)?,
        // The argument is SQL that the user typed, with its own quotes.
        ("d", table) => runner.execute(&format!("DESCRIBE {table}"))?,
        ("i", path) if !path.is_empty() => {
            return script.run_file(Path::new(path.trim_matches(['\'', '"'])));
        }
        ("format", format) => runner.style.format = parse_format(format)?,
        // datafusion-cli's spelling.
        ("pset", setting) if setting.starts_with("format ") => {
            runner.style.format = parse_format(setting.trim_start_matches("format").trim())?;
        }
        ("maxrows", rows) => runner.style.max_rows = parse_rows(rows).map_err(Failure::new)?,
        ("timing", setting @ ("" | "on" | "off")) => switch(&mut runner.timing, setting, "Timing"),
        ("x", setting @ ("" | "on" | "off")) => {
            switch(&mut runner.style.is_expanded, setting, "Expanded display");
        }
        _ => {
            return Err(Failure::new(format!(
                "\\{command} is not a command; \\? lists them"
            )));
        }
    }
    Ok(Flow::Continue)
}

/// Sets `flag`, or toggles it if `setting` is empty.
fn switch(flag: &mut bool, setting: &str, name: &str) {
    *flag = setting == "on" || (setting.is_empty() && !*flag);
    tell(&format!("{name} is {}.", if *flag { "on" } else { "off" }));
}

fn parse_format(name: &str) -> Result<Format, Failure> {
    Format::from_str(name, true)
        .map_err(|_| Failure::new("the formats are table, csv, tsv, json, ndjson and arrow"))?
        .checked()
}
