//! Several workers stage rows, and one commit publishes them all as one version.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::error::Result;
use datafusion_lance::{CommitBuilder, InsertBuilder, Transaction};
use futures::future::try_join_all;

/// This could run on another machine: all that comes back is a few bytes.
async fn worker(uri: &str, number: i64) -> Result<Vec<u8>> {
    let ids = Int64Array::from_iter_values(number * 1000..(number + 1) * 1000);
    let batch = RecordBatch::try_from_iter([("id", Arc::new(ids) as ArrayRef)])?;
    let staged = InsertBuilder::new(uri)
        .execute_uncommitted(vec![batch])
        .await?;
    staged.to_bytes()
}

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let uri = format!("{}/ids.lance", folder.path().display());

    let replies = try_join_all((0..4).map(|number| worker(&uri, number))).await?;
    let staged = replies.iter().map(|bytes| Transaction::from_bytes(bytes));
    let staged = staged.collect::<Result<_>>()?;
    let dataset = CommitBuilder::new(uri.as_str())
        .execute_batch(staged)
        .await?;

    let (version, fragments) = (dataset.version_id(), dataset.count_fragments());
    println!("version {version} has {fragments} fragments");
    Ok(())
}
