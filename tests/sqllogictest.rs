//! Runs each `sqllogictest/*.slt`, and the examples of each SQL page of the manual, as a named test.
//!
//! A file gets its own session and scratch folder. The folder is the schema `public`, and
//! `$SCRATCH` stands for its path, in statements and in results. Statements go through
//! `lance_sql`. After `connection plain`, the next one goes through `SessionContext::sql`; after
//! any other `connection NAME`, through a session of its own on the same folder. That of
//! `connection files` reads files as the shell does.
//!
//! Values print as Arrow prints them, with `NULL`, and `(empty)` for an empty string.
//! A write returns its `count` as a row, so `query I` checks it. The letters after `query` are not
//! checked. With `SLT_COMPLETE=1`, the files are rewritten with the results that were seen.

#![allow(clippy::expect_used, clippy::unwrap_used)]

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::error::{DataFusionError, Result};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_lance::SessionContextExt;
use libtest_mimic::{Arguments, Failed, Trial};
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Record, Runner};

const SCRATCH: &str = "$SCRATCH";

fn main() -> ExitCode {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let entries = std::fs::read_dir(root.join("sqllogictest")).unwrap();
    let mut files: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "slt"));
    files.sort();

    let mut trials = Vec::new();
    for file in files {
        let name = file.file_name().unwrap().to_string_lossy().into_owned();
        trials.push(Trial::test(name, move || block_on(run_file(&file))));
    }
    let pages = std::fs::read_dir(root.join("docs/sql")).unwrap();
    let pages = pages.map(|entry| entry.unwrap().path());
    for page in pages.chain([root.join("docs/sql.md")]) {
        let name = page.strip_prefix(root).unwrap().display().to_string();
        trials.push(Trial::test(name, move || block_on(run_manual(&page))));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn block_on(test: impl Future<Output = Result<(), Failed>>) -> Result<(), Failed> {
    tokio::runtime::Runtime::new()?.block_on(test)
}

async fn run_file(file: &Path) -> Result<(), Failed> {
    let scratch = tempfile::tempdir()?;
    let first = Connection::open(scratch.path()).await?;
    let records = sqllogictest::parse_file::<DefaultColumnType>(file)?;

    // The runner opens each connection when it is first used, without saying which it wants.
    let mut names = Vec::new();
    for record in &records {
        if let Record::Statement { connection, .. } | Record::Query { connection, .. } = record
            && !names.contains(connection)
        {
            names.push(connection.clone());
        }
    }
    let mut names = names.into_iter();
    let mut runner = Runner::new(move || {
        let (name, first) = (names.next(), first.clone());
        async move {
            match name {
                Some(sqllogictest::Connection::Named(name)) if name == "plain" => Ok(Connection {
                    is_plain: true,
                    ..first
                }),
                #[cfg(feature = "files")]
                Some(sqllogictest::Connection::Named(name)) if name == "files" => {
                    let own = Connection::open(Path::new(&first.scratch)).await?;
                    datafusion_lance::FileTables::new().install(&own.context);
                    Ok(own)
                }
                Some(sqllogictest::Connection::Named(_)) => {
                    Connection::open(Path::new(&first.scratch)).await
                }
                _ => Ok(first),
            }
        }
    });

    if std::env::var_os("SLT_COMPLETE").is_some() {
        let completed = runner.update_test_file(
            file,
            " ",
            sqllogictest::default_validator,
            sqllogictest::default_normalizer,
            sqllogictest::default_column_validator,
        );
        return Ok(completed.await?);
    }
    let mut failures = Vec::new();
    for record in records {
        if let Err(failure) = runner.run_async(record).await {
            failures.push(failure.display(false).to_string());
        }
    }
    if failures.is_empty() {
        Ok(())
    } else {
        Err(failures.join("\n").into())
    }
}

/// Runs every `sql` block in order. A `text` block right after one holds its last result.
async fn run_manual(manual: &Path) -> Result<(), Failed> {
    let scratch = tempfile::tempdir()?;
    let connection = Connection::open(scratch.path()).await?;
    let manual = std::fs::read_to_string(manual)?.replace("/data/", "$SCRATCH/data/");
    let (mut statements, mut result) = (0, Vec::new());
    for block in manual.split("```").skip(1).step_by(2) {
        if let Some(script) = block.strip_prefix("sql\n") {
            for sql in script.split_terminator(";\n") {
                result = connection
                    .execute(sql)
                    .await
                    .map_err(|error| format!("{sql}\n{error}"))?;
                statements += 1;
            }
        } else if let Some(expected) = block.strip_prefix("text\n") {
            let shown =
                datafusion::arrow::util::pretty::pretty_format_batches(&result)?.to_string();
            if shown != expected.trim_end() {
                return Err(
                    format!("the manual shows\n{expected}but the result is\n{shown}").into(),
                );
            }
        }
    }
    if statements == 0 {
        Err("the manual has no examples".into())
    } else {
        Ok(())
    }
}

#[derive(Clone)]
struct Connection {
    context: SessionContext,
    scratch: String,
    is_plain: bool,
}

impl Connection {
    async fn open(scratch: &Path) -> Result<Self> {
        // A fixed number of partitions gives the same plans on every machine.
        let config = SessionConfig::new().with_target_partitions(4);
        let context = SessionContext::new_with_config(config).enable_url_table();
        let scratch = scratch.to_string_lossy().into_owned();
        context
            .register_lance_schema("public", &scratch, HashMap::new())
            .await?;
        Ok(Self {
            context,
            scratch,
            is_plain: false,
        })
    }

    async fn execute(&self, sql: &str) -> Result<Vec<RecordBatch>> {
        let sql = sql.replace(SCRATCH, &self.scratch);
        let frame = match self.is_plain {
            true => self.context.sql(&sql).await?,
            false => self.context.lance_sql(&sql).await?,
        };
        frame.collect().await
    }

    fn rows(&self, batch: &RecordBatch) -> Result<Vec<Vec<String>>> {
        let options = FormatOptions::new().with_null("NULL");
        let mut rows = vec![Vec::new(); batch.num_rows()];
        for column in batch.columns() {
            let formatter = ArrayFormatter::try_new(column, &options)?;
            for (at, row) in rows.iter_mut().enumerate() {
                let text = formatter
                    .value(at)
                    .try_to_string()?
                    .replace(&self.scratch, SCRATCH);
                row.push(if text.is_empty() {
                    "(empty)".to_owned()
                } else {
                    text
                });
            }
        }
        Ok(rows)
    }
}

#[async_trait]
impl AsyncDB for Connection {
    type Error = DataFusionError;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>> {
        let batches = self.execute(sql).await?;
        let mut rows = Vec::new();
        for batch in &batches {
            rows.extend(self.rows(batch)?);
        }
        let columns = batches.first().map_or(0, RecordBatch::num_columns);
        Ok(DBOutput::Rows {
            types: vec![DefaultColumnType::Any; columns],
            rows,
        })
    }

    async fn shutdown(&mut self) {}
}
