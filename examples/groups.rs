//! Writes a table in key order, then walks it one key at a time without sorting it.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_lance::{DataFrameExt, LanceTableProvider};
use futures::TryStreamExt;

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let uri = format!("{}/events.lance", folder.path().display());
    let ctx = SessionContext::new();
    let events = "SELECT value % 3 AS device, value AS event FROM range(30000) ORDER BY device";
    let dataset = ctx
        .sql(events)
        .await?
        .write_lance(uri.as_str(), None)
        .await?;

    let table = ctx.read_table(Arc::new(LanceTableProvider::try_new(Arc::new(dataset))?))?;
    let mut groups = table.group_by_stream(&["device"]).await?;
    while let Some((key, batches)) = groups.try_next().await? {
        let events: usize = batches.iter().map(|batch| batch.num_rows()).sum();
        println!("device {}: {events} events", key[0]);
    }
    Ok(())
}
