//! Query speed beside Parquet, Lance's own provider, DuckDB, Vortex and batches in memory.
//!
//! `cargo bench --bench scan -- --help` lists the suites; `docs/performance.md` has the method.
//! Each engine runs in a process of its own, because Lance reads its thread setting once for the
//! whole process. The engines take turns, query by query, and their answers must agree.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod compare;
mod data;
mod documents;
mod planning;
mod protocol;
mod remote;
#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/integration/s3_server.rs"]
mod s3_server;
mod suites;
#[path = "../tpch_data.rs"]
mod tpch_data;
mod visits;
mod worker;

use clap::{Parser, ValueEnum};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Suite {
    /// The 22 TPC-H queries.
    Tpch,
    /// The same on datasets that pylance wrote, with only the statistics that earlier runs have
    /// learned. Set PYTHON to one that has it.
    Pylance,
    /// Seven queries on `lineitem`.
    Lineitem,
    /// A log table of 10 million rows.
    Logs,
    /// Long text, lists and a struct. Needs `--text`.
    Documents,
    /// A fact table with nine decimal columns.
    Sales,
    /// A wide web-analytics table with skewed keys and long URLs.
    Visits,
    /// Vectors of 768 floats.
    Embeddings,
    /// TPC-H on a loopback S3 server with 20 ms added to each request. Needs `weed` on the PATH.
    S3,
    /// A full scan on one core and on two, and its peak memory.
    Cores,
    /// The first query of a new process.
    Cold,
    /// Planning on many fragments, and a table of many columns.
    Planning,
}

#[derive(Debug, Parser)]
struct Args {
    #[arg(default_value = "tpch")]
    suites: Vec<Suite>,
    /// The TPC-H scale factor.
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// A file or folder of real text, for the documents.
    #[arg(long)]
    text: Option<std::path::PathBuf>,
    /// Timed runs of each query, after one that compares the answers.
    #[arg(long, default_value_t = 5)]
    runs: usize,
    /// Only the queries with these names.
    #[arg(long, value_delimiter = ',')]
    queries: Vec<String>,
    /// Add these peers to the suites on local files: duckdb, vortex, vortex-pushdown.
    #[arg(long, value_delimiter = ',')]
    with: Vec<worker::Engine>,
    /// Leave out these engines.
    #[arg(long, value_delimiter = ',')]
    without: Vec<worker::Engine>,
    /// A folder in which to keep the results, for `benches/report.py`.
    #[arg(long)]
    save: Option<std::path::PathBuf>,
    /// Be one engine's process, as this JSON describes.
    #[arg(long, hide = true)]
    worker: Option<String>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let args = Args::parse();
    if let Some(setup) = &args.worker {
        let setup: worker::Setup = serde_json::from_str(setup).unwrap();
        return protocol::serve(setup.cores, worker::open(&setup));
    }
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for suite in &args.suites {
        println!("\n## {suite:?}\n");
        runtime.block_on(suites::run(*suite, &args));
    }
}
