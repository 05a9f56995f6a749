//! Vortex as an engine of the scan benchmark, which runs this program.
//!
//! ```text
//! vortex-worker --convert PARQUET VORTEX
//! vortex-worker --worker SETUP
//! ```

#[path = "../scan/protocol.rs"]
mod protocol;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::datasource::file_format::{FileFormatFactory, format_as_file_type};
use datafusion::datasource::listing::ListingOptions;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use serde::Deserialize;
use vortex_datafusion::{VortexFormatFactory, VortexTableOptions};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Deserialize)]
struct Setup {
    engine: String,
    tables: Vec<(String, String)>,
    cores: usize,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [flag, from, to] if flag == "--convert" => {
            tokio::runtime::Runtime::new()?.block_on(convert(from, to))?;
        }
        [flag, setup] if flag == "--worker" => {
            let setup: Setup = serde_json::from_str(setup)?;
            protocol::serve(setup.cores, async { open(&setup).await.unwrap() });
        }
        _ => return Err("give this program to the scan benchmark in VORTEX_WORKER".into()),
    }
    Ok(())
}

async fn convert(parquet: &str, vortex: &str) -> Result<()> {
    // One partition keeps the rows in the order that the other engines have.
    let ctx = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
    let rows = ctx.read_parquet(parquet, ParquetReadOptions::default());
    let copy = LogicalPlanBuilder::copy_to(
        rows.await?.into_unoptimized_plan(),
        vortex.to_owned(),
        format_as_file_type(Arc::new(VortexFormatFactory::new())),
        HashMap::new(),
        Vec::new(),
    );
    let copy = ctx.execute_logical_plan(copy?.build()?).await?;
    copy.collect().await.map(drop)
}

async fn open(setup: &Setup) -> Result<SessionContext> {
    let config = SessionConfig::new().with_target_partitions(setup.cores);
    let ctx = SessionContext::new_with_config(config.clone());
    let mut options = VortexTableOptions::default();
    options.projection_pushdown = setup.engine == "VortexPushdown";
    let factory = VortexFormatFactory::new().with_options(options);
    for (name, location) in &setup.tables {
        let format = factory.create(&ctx.state(), &HashMap::new())?;
        let listing = ListingOptions::new(format).with_session_config_options(&config);
        (ctx.register_listing_table(name, location, listing, None, None)).await?;
    }
    Ok(ctx)
}
