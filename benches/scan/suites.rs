//! What each suite runs, and on which engines.

use std::collections::BTreeMap;
use std::path::Path;

use lance::index::DatasetIndexExt;
use lance_index::IndexType;
use lance_index::scalar::ScalarIndexParams;
use serde_json::{Value, json};

use crate::compare::{Query, compare, median};
use crate::data::{self, Writer};
use crate::protocol::Reading;
use crate::tpch_data::{self, Batches, TABLES};
use crate::worker::Engine::{
    self, Duckdb, Lance, LanceAllThreads, Memory, Ours, OursPlain, Parquet, ParquetPushdown,
    Vortex, VortexPushdown,
};
use crate::worker::{Setup, Worker};
use crate::{Args, Suite, documents, planning, remote, visits};

const ON_FILES: [Engine; 6] = [
    Ours,
    OursPlain,
    Parquet,
    ParquetPushdown,
    Lance,
    LanceAllThreads,
];
const FULL_SCAN: &str = "SELECT * FROM lineitem";

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

pub(crate) async fn run(suite: Suite, args: &Args) {
    let chosen = |engines: &[Engine]| {
        let adds_peers = !matches!(suite, Suite::S3 | Suite::Cores | Suite::Embeddings);
        let added = args.with.iter().filter(|_| adds_peers);
        let all = engines.iter().chain(added).copied();
        Vec::from_iter(all.filter(|engine| !args.without.contains(engine)))
    };
    let tpch = async |engines: &[Engine], tables: &[&str], ours| {
        let folder = data::folder(&format!("tpch-{}", args.scale));
        let generate = |table: &str| tpch_data::batches(table, args.scale);
        setups(&folder, &chosen(engines), tables, ours, generate).await
    };
    let one_table = async |folder: &str, name: &str, generate: &dyn Fn() -> Batches| {
        let (folder, engines) = (data::folder(folder), chosen(&ON_FILES));
        setups(&folder, &engines, &[name], Writer::Ours, |_| generate()).await
    };
    let local = |setups: Vec<Setup>, queries: &[Query]| {
        let sizes = sizes(&setups);
        let times = compare(args, setups, queries, |_| {});
        save(suite, args, json!({"sizes": sizes, "times": times}));
    };
    match suite {
        Suite::Tpch => {
            let engines = [&ON_FILES[..], &[Memory]].concat();
            local(tpch(&engines, &TABLES, Writer::Ours).await, &tpch_queries());
        }
        Suite::Pylance => local(
            tpch(&[Ours, Parquet, ParquetPushdown], &TABLES, Writer::Pylance).await,
            &tpch_queries(),
        ),
        Suite::Lineitem => local(
            tpch(&ON_FILES, &["lineitem"], Writer::Ours).await,
            &lineitem_queries(),
        ),
        Suite::Logs => local(one_table("logs", "logs", &data::logs).await, &log_queries()),
        Suite::Documents => {
            let path = args.text.as_deref().expect("this suite needs --text");
            let text = documents::read_text(path);
            let folder = format!("documents-{}", text.len());
            let setups = one_table(&folder, "docs", &|| documents::documents(text.clone())).await;
            local(setups, &documents::document_queries());
        }
        Suite::Sales => {
            let setups = one_table("sales", "sales", &documents::sales).await;
            local(setups, &documents::sales_queries());
        }
        Suite::Visits => {
            let setups = one_table("visits", "visits", &visits::visits).await;
            local(setups, &visits::queries());
        }
        Suite::Embeddings => {
            let (folder, engines) = (data::folder("embeddings"), &[Ours, Lance, LanceAllThreads]);
            let setups = setups(&folder, engines, &["items"], Writer::Ours, |_| {
                data::embeddings()
            })
            .await;
            for (_, location) in setups.iter().flat_map(|setup| &setup.tables) {
                index_key(location).await;
            }
            local(setups, &embedding_queries());
        }
        Suite::S3 => {
            let setups = tpch(&ON_FILES, &TABLES, Writer::Ours).await;
            let results = remote::compare_on_s3(args, setups, &tpch_queries()).await;
            save(suite, args, results);
        }
        Suite::Cores => {
            scale_with_cores(args, &tpch(&[Ours], &["lineitem"], Writer::Ours).await[0])
        }
        Suite::Cold => first_queries(args, &tpch(&ON_FILES, &["lineitem"], Writer::Ours).await),
        Suite::Planning => planning::run(args).await,
    }
}

async fn setups(
    folder: &Path,
    engines: &[Engine],
    names: &[&str],
    ours: Writer,
    generate: impl Fn(&str) -> Batches,
) -> Vec<Setup> {
    let mut setups = Vec::new();
    for &engine in engines {
        let writer = match engine {
            Ours | OursPlain => ours,
            Lance | LanceAllThreads => Writer::Lance,
            Parquet | ParquetPushdown | Memory => Writer::Parquet,
            Duckdb => Writer::Duckdb,
            Vortex | VortexPushdown => Writer::Vortex,
        };
        let mut tables = Vec::new();
        for name in names {
            tables.push((
                name.to_string(),
                data::stored(folder, name, writer, || generate(name)).await,
            ));
        }
        setups.push(Setup {
            engine,
            tables,
            cores: cores(),
            s3_endpoint: None,
        });
    }
    setups
}

/// Prints and returns each engine's bytes on disk.
fn sizes(setups: &[Setup]) -> BTreeMap<&'static str, u64> {
    let mut sizes = BTreeMap::new();
    for setup in setups {
        if !matches!(setup.engine, OursPlain | Memory) {
            let tables = setup.tables.iter();
            let bytes = tables.map(|(_, path)| data::size_on_disk(Path::new(path)));
            sizes.insert(setup.engine.title(), bytes.sum());
        }
    }
    for (title, bytes) in &sizes {
        println!("{title}: {} MB on disk", bytes / 1_000_000);
    }
    println!();
    sizes
}

/// Keeps the results of a whole suite for `benches/report.py`.
fn save(suite: Suite, args: &Args, results: Value) {
    if let Some(folder) = &args.save {
        let name = format!("{suite:?}.json").to_lowercase();
        std::fs::create_dir_all(folder).unwrap();
        std::fs::write(folder.join(name), results.to_string()).unwrap();
    }
}

async fn index_key(location: &str) {
    let mut dataset = lance::Dataset::open(location).await.unwrap();
    if dataset.load_indices().await.unwrap().is_empty() {
        dataset
            .create_index(
                &["key"],
                IndexType::BTree,
                None,
                &ScalarIndexParams::default(),
                true,
            )
            .await
            .unwrap();
    }
}

/// Beside two threads it times two processes of one thread, which share nothing but the machine.
fn scale_with_cores(args: &Args, setup: &Setup) {
    let [mut one, mut other, mut two] = [1, 1, 2].map(|cores| {
        Worker::start(&Setup {
            cores,
            ..setup.clone()
        })
    });
    println!("| Batches | One thread, ms | Two threads | Two processes |\n|---|---:|---:|---:|");
    for reading in [Reading::ByPartition, Reading::Merged] {
        let scan = |worker: &mut Worker| worker.ask(FULL_SCAN, reading).millis;
        let mut times = [const { Vec::new() }; 3];
        for _ in 0..=args.runs {
            times[0].push(scan(&mut one));
            times[1].push(scan(&mut two));
            times[2].push(std::thread::scope(|scope| {
                let beside = scope.spawn(|| scan(&mut other));
                scan(&mut one).max(beside.join().unwrap()) / 2.0
            }));
        }
        let [alone, threads, processes] = times.map(|times| median(times[1..].to_vec()));
        println!(
            "| {reading:?} | {alone:.0} | {:.2}x | {:.2}x |",
            alone / threads,
            alone / processes
        );
    }
    println!(
        "\npeak memory with two threads: {} MB",
        two.ask(FULL_SCAN, Reading::Merged).peak_megabytes
    );
}

fn first_queries(args: &Args, setups: &[Setup]) {
    println!("Milliseconds to open the table and answer; the files are in the page cache.\n");
    for query in [
        &tpch_queries()[0],
        &tpch_queries()[5],
        &lineitem_queries()[0],
    ] {
        let mut times = vec![Vec::new(); setups.len()];
        for _ in 0..args.runs {
            for (setup, times) in setups.iter().zip(&mut times) {
                let reply = Worker::start(setup).ask(&query.sql, Reading::Merged);
                times.push(reply.open_millis + reply.millis);
            }
        }
        let cells = setups
            .iter()
            .zip(times)
            .map(|(setup, times)| format!("{:?} {:.1}", setup.engine, median(times)));
        println!("{}: {}", query.name, cells.collect::<Vec<_>>().join(", "));
    }
}

fn tpch_queries() -> Vec<Query> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/tpch/queries");
    let read = |name: String| {
        Query::new(
            &name,
            &std::fs::read_to_string(folder.join(format!("{name}.sql"))).unwrap(),
        )
    };
    (1..=22).map(|number| read(format!("q{number}"))).collect()
}

fn lineitem_queries() -> Vec<Query> {
    let top = "FROM lineitem ORDER BY l_extendedprice DESC LIMIT 10";
    vec![
        Query::new("point", "SELECT * FROM lineitem WHERE l_orderkey = 3000001"),
        Query::new(
            "range",
            "SELECT sum(l_extendedprice) FROM lineitem WHERE l_orderkey BETWEEN 3000000 AND 3060000",
        ),
        // Rows of equal price may come in either order.
        Query {
            check: Some(format!("SELECT l_extendedprice {top}")),
            ..Query::new("top-k", &format!("SELECT * {top}"))
        },
        Query::new("scattered", "SELECT * FROM lineitem WHERE l_partkey = 4242"),
        Query::new(
            "metadata",
            "SELECT min(l_shipdate), max(l_shipdate), count(*) FROM lineitem",
        ),
        Query::new(
            "strings",
            "SELECT l_shipmode, count(*) FROM lineitem WHERE l_shipinstruct = 'NONE' GROUP BY l_shipmode",
        ),
        Query::new("everything", FULL_SCAN),
    ]
}

fn log_queries() -> Vec<Query> {
    let day = "ts >= '2024-01-05' AND ts < '2024-01-06'";
    vec![
        Query::new(
            "like",
            "SELECT count(*) FROM logs WHERE message LIKE '%timeout%'",
        ),
        Query::new(
            "like-errors",
            "SELECT ts, service FROM logs WHERE level = 'ERROR' AND message LIKE '%timeout%'",
        ),
        Query::new("newest", "SELECT * FROM logs ORDER BY ts DESC LIMIT 20"),
        Query::new(
            "slowest",
            "SELECT * FROM logs ORDER BY latency_ns DESC NULLS LAST, ts LIMIT 20",
        ),
        Query::new(
            "hour",
            "SELECT * FROM logs WHERE ts >= '2024-01-05 10:00:00' AND ts < '2024-01-05 11:00:00'",
        ),
        Query::new(
            "day",
            &format!(
                "SELECT date_trunc('hour', ts), level, count(*) FROM logs WHERE {day} GROUP BY 1, 2"
            ),
        ),
        Query::new(
            "services",
            "SELECT service, count(user_id), max(latency_ns) FROM logs GROUP BY service",
        ),
        Query::new(
            "paths",
            "SELECT request['path'], count(*) FROM logs WHERE request['status'] = 500 GROUP BY 1",
        ),
    ]
}

fn embedding_queries() -> Vec<Query> {
    vec![
        Query::new(
            "filter",
            "SELECT key, embedding FROM items WHERE category = 7",
        ),
        Query::new(
            "lookup",
            "SELECT key, embedding FROM items WHERE key = 123456",
        ),
        Query::new("everything", "SELECT * FROM items"),
    ]
}
