//! What the `.slt` files cannot show of the SQL surface: the Rust API, files, stores and races.

#[cfg(all(feature = "cli", target_os = "linux"))]
mod capped;
mod catalog;
mod checksums;
mod corrections;
mod limits;
mod maintenance;
mod nearest;
mod rest;
mod sample;
mod schemas;
mod search;
mod secrets;
mod types;

use std::collections::HashMap;

use arrow::util::display::array_value_to_string;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_lance::SessionContextExt;
use tempfile::TempDir;

/// A session whose default schema is a scratch folder.
struct Database {
    folder: TempDir,
    context: SessionContext,
}

impl Database {
    async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let context = session(folder.path().to_str().unwrap()).await;
        Self { folder, context }
    }

    fn uri(&self, table: &str) -> String {
        format!("{}/{table}.lance", self.folder.path().display())
    }

    async fn rows(&self, sql: &str) -> Vec<String> {
        rows(&self.context, sql).await
    }
}

async fn session(location: &str) -> SessionContext {
    let context = SessionContext::new();
    context
        .register_lance_schema("public", location, HashMap::new())
        .await
        .unwrap();
    context
}

/// Each row of the result, its values separated by spaces.
async fn try_rows(context: &SessionContext, sql: &str) -> Result<Vec<String>> {
    let mut rows = Vec::new();
    for batch in context.lance_sql(sql).await?.collect().await? {
        for row in 0..batch.num_rows() {
            let values = batch
                .columns()
                .iter()
                .map(|column| array_value_to_string(column, row));
            rows.push(values.collect::<Result<Vec<_>, _>>()?.join(" "));
        }
    }
    Ok(rows)
}

async fn rows(context: &SessionContext, sql: &str) -> Vec<String> {
    try_rows(context, sql)
        .await
        .unwrap_or_else(|error| panic!("{sql:.200}: {error}"))
}

async fn error(context: &SessionContext, sql: &str) -> String {
    try_rows(context, sql)
        .await
        .expect_err(&format!("{sql:.200}"))
        .to_string()
}
