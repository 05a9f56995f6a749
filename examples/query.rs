//! Registers a Lance table on a plain session, inserts into it, and queries it.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_lance::{DataFrameExt, LanceTableProvider};

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let uri = format!("{}/pets.lance", folder.path().display());
    let ctx = SessionContext::new();
    let pets = "SELECT * FROM (VALUES (1, 'Ada'), (2, 'Bo')) AS pets(id, name)";
    ctx.sql(pets).await?.write_lance(uri.as_str(), None).await?;

    let table = LanceTableProvider::open(&uri).await?;
    ctx.register_table("pets", Arc::new(table))?;
    let insert = ctx
        .sql("INSERT INTO pets VALUES (3, 'Cy'), (4, 'Di')")
        .await?;
    insert.show().await?;

    // The first write's fragment cannot match, so it is never opened.
    let query = ctx.sql("SELECT name FROM pets WHERE id > 2").await?;
    query.clone().show().await?;
    query.explain(false, false)?.show().await
}
