//! `lance-ballista`: Ballista's scheduler and executor, with the codecs for Lance tables.

mod lost_tasks;

use std::error::Error;
use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::process::ExitCode;
use std::sync::Arc;

use ballista_core::extension::SessionConfigExt;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::{SchedulerConfig, TaskDistributionPolicy};
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service};
use clap::{Args, Parser, Subcommand};
use datafusion::prelude::SessionConfig;
use datafusion_lance::{LanceLogicalCodec, LanceOptions, LancePhysicalCodec};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const HEARTBEAT_SECONDS: u64 = 2;
/// Decoding a plan recurses as deep as the plan is. Untouched stack costs no memory.
const STACK_BYTES: usize = 64 << 20;

/// A Ballista cluster for Lance tables.
///
/// Ballista has no authentication: whoever can reach these ports can read and write whatever the
/// executors can. So they listen on loopback unless told otherwise.
#[derive(Parser)]
#[command(name = "lance-ballista", version)]
struct Arguments {
    #[command(subcommand)]
    role: Role,

    /// What to print to standard error: off, error, warn, info or debug
    #[arg(long, global = true, default_value = "info", value_name = "LEVEL", value_parser = level)]
    log: log::LevelFilter,
}

#[derive(Subcommand)]
enum Role {
    /// Start the scheduler, to which clients and executors connect
    Scheduler(Scheduler),
    /// Start an executor, which reads and writes the tables
    Executor(Executor),
}

#[derive(Args)]
struct Scheduler {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1:50050", value_name = "HOST:PORT", value_parser = address)]
    bind: SocketAddr,

    /// The name by which executors reach this machine [default: the address of --bind]
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,

    /// Give an executor's tasks to others after it has been silent for this long
    #[arg(long, default_value_t = 30, value_name = "SECONDS",
          value_parser = clap::value_parser!(u64).range(2 * HEARTBEAT_SECONDS..))]
    executor_timeout: u64,
}

#[derive(Args)]
struct Executor {
    /// The scheduler's address. The executor waits until it is up
    #[arg(long, default_value = "127.0.0.1:50050", value_name = "HOST:PORT", value_parser = address)]
    scheduler: SocketAddr,

    /// The address to listen on, at two free ports
    #[arg(long, default_value = "127.0.0.1", value_name = "IP")]
    bind: IpAddr,

    /// The name by which others reach this machine [default: the address of --bind]
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,

    /// How many tasks to run at once [default: the number of cores]
    #[arg(long)]
    tasks: Option<usize>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(arguments.log);
    }
    match run(arguments.role) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "Error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(role: Role) -> Result<(), Box<dyn Error>> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()?;
    match role {
        Role::Scheduler(scheduler) => runtime.block_on(scheduler.serve()),
        Role::Executor(executor) => runtime.block_on(executor.serve()),
    }
}

impl Scheduler {
    async fn serve(self) -> Result<(), Box<dyn Error>> {
        let config = SchedulerConfig {
            external_host: advertised(self.advertise, self.bind.ip())?,
            bind_host: host(self.bind.ip()),
            bind_port: self.bind.port(),
            task_distribution: TaskDistributionPolicy::RoundRobin,
            executor_timeout_seconds: self.executor_timeout,
            expire_dead_executor_interval_seconds: HEARTBEAT_SECONDS,
            override_config_producer: Some(Arc::new(session_config)),
            override_logical_codec: Some(Arc::new(LanceLogicalCodec::default())),
            override_physical_codec: Some(Arc::new(LancePhysicalCodec::default())),
            ..SchedulerConfig::default()
        };
        let cluster = BallistaCluster::new_from_config(&config).await?;
        let server = create_scheduler(cluster, Arc::new(config)).await?;
        log::info!(target: "ballista", "The scheduler's address is {}", self.bind);
        let served = tokio::select! {
            served = start_grpc_service(self.bind, server.clone()) => served,
            never = lost_tasks::keep_offering(server, self.bind) => match never {},
        };
        Ok(served.map_err(|error| format!("{}: {error}", self.bind))?)
    }
}

impl Executor {
    async fn serve(self) -> Result<(), Box<dyn Error>> {
        // Ballista must be told its ports, so ask the system for two and let them go again.
        let listen = || TcpListener::bind((self.bind, 0));
        let (data, control) = (listen()?, listen()?);
        let (port, grpc_port) = (data.local_addr()?.port(), control.local_addr()?.port());
        let work_dir = tempfile::Builder::new()
            .prefix("lance-ballista")
            .tempdir()?;
        let config = ExecutorProcessConfig {
            external_host: Some(advertised(self.advertise, self.bind)?),
            bind_host: host(self.bind),
            port,
            grpc_port,
            scheduler_host: host(self.scheduler.ip()),
            scheduler_port: self.scheduler.port(),
            scheduler_connect_timeout_seconds: u16::MAX,
            concurrent_tasks: self.tasks.unwrap_or(0),
            work_dir: Some(work_dir.path().to_string_lossy().into_owned()),
            executor_heartbeat_interval_seconds: HEARTBEAT_SECONDS,
            override_config_producer: Some(Arc::new(session_config)),
            override_logical_codec: Some(Arc::new(LanceLogicalCodec::default())),
            override_physical_codec: Some(Arc::new(LancePhysicalCodec::default())),
            ..ExecutorProcessConfig::default()
        };
        drop((data, control));
        Ok(start_executor_process(Arc::new(config)).await?)
    }
}

/// Has a place for the `lance.*` settings that a client sends.
fn session_config() -> SessionConfig {
    SessionConfig::new_with_ballista().with_option_extension(LanceOptions::default())
}

fn advertised(name: Option<String>, bound: IpAddr) -> Result<String, String> {
    match name {
        Some(name) => Ok(name),
        None if bound.is_unspecified() => {
            Err(format!("with --bind {bound}, also give --advertise"))
        }
        None => Ok(host(bound)),
    }
}

/// An address as it stands before `:PORT`.
fn host(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => format!("[{address}]"),
    }
}

/// Prefers IPv4, so that `localhost` means the same for both roles.
fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().map_err(|error| error.to_string())?;
    let found = found.filter(|address| address.port() != 0);
    (found.min_by_key(SocketAddr::is_ipv6)).ok_or_else(|| "expected HOST:PORT".to_owned())
}

fn level(text: &str) -> Result<log::LevelFilter, String> {
    text.parse().map_err(|_| "no such level".to_owned())
}

/// Prints Ballista's messages, and only the warnings of the libraries beneath it.
struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.level() <= log::Level::Warn || metadata.target().starts_with("ballista")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            let now = chrono::Utc::now().format("%FT%T%.3fZ");
            let _ = writeln!(
                std::io::stderr(),
                "{now} {} {}",
                record.level(),
                record.args()
            );
        }
    }

    fn flush(&self) {}
}
