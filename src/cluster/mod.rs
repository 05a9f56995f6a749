//! Runs a session's queries and inserts on a Ballista cluster.
//!
//! Plans are made and pruned here on the client, and sent as physical plans. `placement` decides
//! what is sent, and `exec` stands in for it. The commit of a write always stays here, so it runs
//! once, after every writer has succeeded, however often Ballista retries them.

mod exec;
mod placement;

use std::sync::Arc;

use ballista_core::extension::SessionConfigExt;
use datafusion::common::config_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use url::Url;

use crate::LanceOptions;

/// Makes a session run on the Ballista scheduler at `scheduler`, which is `HOST:PORT`.
///
/// The scheduler and its executors need [`LancePhysicalCodec`](crate::LancePhysicalCodec). Queries
/// on Lance tables run there, and so do the writers of `INSERT`, `CREATE TABLE AS` and `COPY`.
/// Any other statement runs in this process. Call this after `with_config`: it applies Ballista's
/// settings, under which strings are `Utf8` and not `Utf8View`.
pub fn with_cluster(
    mut builder: SessionStateBuilder,
    scheduler: &str,
) -> Result<SessionStateBuilder> {
    let url = Url::parse(&format!("df://{scheduler}")).ok();
    url.filter(|url| url.port().is_some() && url.path().is_empty() && url.username().is_empty())
        .ok_or_else(|| config_datafusion_err!("a scheduler's address is HOST:PORT"))?;

    let config = builder.config().take().unwrap_or_default();
    let mut config = config
        .upgrade_for_ballista()
        // The scheduler would change a join's order and partitioning under the nodes above it.
        .set_bool(
            "ballista.optimizer.broadcast_sort_merge_join_enabled",
            false,
        )
        .set_usize("ballista.optimizer.broadcast_join_threshold_bytes", 0);
    let extensions = &mut config.options_mut().extensions;
    let mut options = extensions
        .get::<LanceOptions>()
        .cloned()
        .unwrap_or_default();
    // Each slice of a view array takes all the array's text with it over the network.
    options.string_views = false;
    extensions.insert(options);

    let rule = placement::SendToCluster::new(scheduler);
    Ok(builder
        .with_config(config)
        .with_physical_optimizer_rule(Arc::new(rule)))
}
