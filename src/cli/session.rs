//! The DataFusion session that statements run in.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use crate::{FileTables, SessionContextExt};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::{FairSpillPool, TrackConsumersPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::prelude::{SessionConfig, SessionContext};

use crate::cli::activity::Activity;
use crate::cli::arguments::Arguments;

#[derive(Clone)]
pub(crate) struct Session {
    pub(crate) ctx: SessionContext,
    pub(crate) activity: Arc<Activity>,
}

impl Session {
    pub(crate) async fn open(arguments: &Arguments) -> Result<Self> {
        let state = new_state(arguments.memory_limit)?;
        #[cfg(feature = "ballista")]
        let state = match &arguments.cluster {
            Some(scheduler) => on_cluster(state, scheduler).await?,
            None => state,
        };
        let activity = Arc::new(Activity::default());
        let watcher = Arc::clone(&activity);
        let ctx = open_folder(state, &arguments.dir, HashMap::new(), watcher).await?;
        FileTables::new()
            .with_observer(Arc::clone(&activity) as _)
            .install(&ctx);
        Ok(Self { ctx, activity })
    }
}

/// A session whose sorts and aggregates spill beyond `memory_limit`.
pub fn new_state(memory_limit: Option<usize>) -> Result<SessionStateBuilder> {
    let mut config = SessionConfig::from_env()?.with_information_schema(true);
    let mut runtime = RuntimeEnvBuilder::new();
    if let Some(limit) = memory_limit {
        let named_in_errors = NonZeroUsize::MIN.saturating_add(2);
        let pool = TrackConsumersPool::new(FairSpillPool::new(limit), named_in_errors);
        runtime = runtime.with_memory_pool(Arc::new(pool));
        // Each partition of a sort reserves this much, which could use up a small limit.
        let share = limit / config.target_partitions().max(1) / 4;
        let reserved = &mut config.options_mut().execution.sort_spill_reservation_bytes;
        *reserved = share.min(*reserved);
    }
    Ok(SessionStateBuilder::new()
        .with_config(config)
        .with_runtime_env(runtime.build_arc()?)
        .with_default_features())
}

/// Makes `dir` the default schema. `watcher` sees each plan that is about to run.
pub async fn open_folder(
    state: SessionStateBuilder,
    dir: &str,
    storage_options: HashMap<String, String>,
    watcher: Arc<dyn PhysicalOptimizerRule + Send + Sync>,
) -> Result<SessionContext> {
    check_folder(dir)?;
    let ctx = SessionContext::new_with_state(state.build());
    ctx.install_lance()?;
    // After the library's rules, which replace the nodes that they change.
    let state = SessionStateBuilder::new_from_existing(ctx.state());
    let ctx = SessionContext::new_with_state(state.with_physical_optimizer_rule(watcher).build());
    (ctx.register_lance_schema("public", dir, storage_options)).await?;
    Ok(ctx)
}

/// Refuses a file or a dataset as `DIR`: a common mistake, since other shells take a database file.
fn check_folder(dir: &str) -> Result<()> {
    let path = Path::new(dir);
    if path.is_file() {
        return plan_err!(
            "{dir} is a file, not a folder of tables; run a script with -f, \
             or query a data file with SELECT * FROM '{dir}'"
        );
    }
    if path.join("_versions").is_dir() {
        return plan_err!("{dir} is one table; name the folder that holds it");
    }
    Ok(())
}

#[cfg(feature = "ballista")]
async fn on_cluster(
    mut state: SessionStateBuilder,
    scheduler: &str,
) -> Result<SessionStateBuilder> {
    /// The client's own core count says nothing about the cluster's.
    const PARTITIONS: usize = 16;
    const CONNECT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

    if std::env::var_os("DATAFUSION_EXECUTION_TARGET_PARTITIONS").is_none() {
        let config = state.config().get_or_insert_default();
        config.options_mut().execution.target_partitions = PARTITIONS;
    }
    let state = crate::with_cluster(state, scheduler)?;
    // Report an unreachable scheduler before any statement has run.
    let connection =
        tokio::time::timeout(CONNECT_TIMEOUT, tokio::net::TcpStream::connect(scheduler));
    match connection
        .await
        .unwrap_or_else(|timeout| Err(timeout.into()))
    {
        Ok(_) => Ok(state),
        Err(error) => datafusion::common::exec_err!("no scheduler answers at {scheduler}: {error}"),
    }
}
