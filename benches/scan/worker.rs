//! One engine in a process of its own.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;

use clap::ValueEnum;
use datafusion::catalog::TableProvider;
use datafusion::datasource::MemTable;
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use datafusion_lance::{LanceTableProvider, SessionContextExt};
use lance::dataset::builder::DatasetBuilder;
use serde::{Deserialize, Serialize};

use crate::protocol::{Reading, Reply, Request};
use crate::{remote, s3_server};

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum Engine {
    Ours,
    /// Ours, on a session without `install_lance`.
    OursPlain,
    Parquet,
    /// With `pushdown_filters` and `reorder_filters`.
    ParquetPushdown,
    Lance,
    /// With `LANCE_CPU_THREADS` set to the number of cores.
    LanceAllThreads,
    Memory,
    /// On its own storage. PYTHON must have `duckdb` and `pyarrow`.
    Duckdb,
    /// Needs the program of `benches/vortex` on the PATH, or in VORTEX_WORKER.
    Vortex,
    /// With `projection_pushdown`.
    VortexPushdown,
}

impl Engine {
    /// Its name in reports. Engines of one name differ only in their settings.
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Ours => "Ours",
            Self::OursPlain => "Ours, plain session",
            Self::Parquet | Self::ParquetPushdown => "Parquet",
            Self::Lance | Self::LanceAllThreads => "Lance's provider",
            Self::Memory => "Memory",
            Self::Duckdb => "DuckDB",
            Self::Vortex | Self::VortexPushdown => "Vortex",
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub engine: Engine,
    /// Names and locations.
    pub tables: Vec<(String, String)>,
    pub cores: usize,
    pub s3_endpoint: Option<String>,
}

/// Runs `script`, of this folder, with the Python that PYTHON names.
pub(crate) fn python(script: &str) -> Command {
    let mut python = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/scan");
    python.arg(folder.join(script));
    python
}

pub(crate) fn vortex() -> Command {
    Command::new(std::env::var_os("VORTEX_WORKER").unwrap_or("vortex-worker".into()))
}

pub(crate) struct Worker {
    process: Child,
    replies: BufReader<ChildStdout>,
}

impl Worker {
    pub(crate) fn start(setup: &Setup) -> Self {
        let mut command = match setup.engine {
            Engine::Duckdb => python("duckdb_worker.py"),
            Engine::Vortex | Engine::VortexPushdown => vortex(),
            _ => Command::new(std::env::current_exe().unwrap()),
        };
        command
            .arg("--worker")
            .arg(serde_json::to_string(setup).unwrap());
        command
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env_remove("LANCE_CPU_THREADS");
        if setup.engine == Engine::LanceAllThreads {
            command.env("LANCE_CPU_THREADS", setup.cores.to_string());
        }
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut worker = Self {
            replies: BufReader::new(process.stdout.take().unwrap()),
            process,
        };
        // It says when its tables are open, so that it does not compete with another's query.
        worker.replies.read_line(&mut String::new()).unwrap();
        worker
    }

    pub(crate) fn ask(&mut self, sql: &str, reading: Reading) -> Reply {
        let request = serde_json::to_string(&Request {
            sql: sql.to_owned(),
            reading,
        })
        .unwrap();
        writeln!(self.process.stdin.as_mut().unwrap(), "{request}").unwrap();
        let mut reply = String::new();
        self.replies.read_line(&mut reply).unwrap();
        serde_json::from_str(&reply).unwrap_or_else(|_| panic!("an engine failed on {sql}"))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        self.process.wait().unwrap();
    }
}

pub(crate) async fn open(setup: &Setup) -> SessionContext {
    let mut config = SessionConfig::new().with_target_partitions(setup.cores);
    // `install_lance` sets this for ours.
    config.options_mut().execution.planning_concurrency = setup.cores.max(16);
    let parquet = &mut config.options_mut().execution.parquet;
    parquet.pushdown_filters = setup.engine == Engine::ParquetPushdown;
    parquet.reorder_filters = parquet.pushdown_filters;
    let ctx = SessionContext::new_with_config(config);
    if setup.engine == Engine::Ours {
        ctx.install_lance().unwrap();
    }
    let options = setup
        .s3_endpoint
        .as_deref()
        .map(s3_server::storage_options)
        .unwrap_or_default();
    if let Some(endpoint) = &setup.s3_endpoint {
        remote::register_for_parquet(&ctx, endpoint);
    }
    for (name, location) in &setup.tables {
        let dataset = async || {
            let builder = DatasetBuilder::from_uri(location).with_storage_options(options.clone());
            Arc::new(builder.load().await.unwrap())
        };
        let parquet = async || {
            ctx.read_parquet(location, ParquetReadOptions::default())
                .await
                .unwrap()
        };
        let table: Arc<dyn TableProvider> = match setup.engine {
            Engine::Ours | Engine::OursPlain => {
                Arc::new(LanceTableProvider::try_new(dataset().await).unwrap())
            }
            Engine::Lance | Engine::LanceAllThreads => Arc::new(
                lance::datafusion::LanceTableProvider::new(dataset().await, false, false),
            ),
            Engine::Parquet | Engine::ParquetPushdown => {
                ctx.register_parquet(name, location, ParquetReadOptions::default())
                    .await
                    .unwrap();
                continue;
            }
            Engine::Memory => {
                let partitions = parquet().await.collect_partitioned().await.unwrap();
                let schema = partitions.iter().flatten().next().unwrap().schema();
                Arc::new(MemTable::try_new(schema, partitions).unwrap())
            }
            Engine::Duckdb | Engine::Vortex | Engine::VortexPushdown => {
                panic!("{:?} has a program of its own", setup.engine)
            }
        };
        ctx.register_table(name, table).unwrap();
    }
    ctx
}
