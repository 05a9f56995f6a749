//! Times queries on several engines in turn, and prints how ours compares.

use crate::Args;
use crate::worker::{Engine, Reading, Setup, Worker};

/// A peer's figure is that of the better of its settings, query by query.
const PEERS: [(&str, &[Engine]); 4] = [
    ("Parquet", &[Engine::Parquet, Engine::ParquetPushdown]),
    ("Lance", &[Engine::Lance, Engine::LanceAllThreads]),
    ("memory", &[Engine::Memory]),
    ("ours, plain", &[Engine::OursPlain]),
];

pub(crate) struct Query {
    pub name: String,
    pub sql: String,
    /// What is compared, if `sql` has more than one right answer.
    pub check: Option<String>,
}

impl Query {
    pub(crate) fn new(name: &str, sql: &str) -> Self {
        Self {
            name: name.to_owned(),
            sql: sql.to_owned(),
            check: None,
        }
    }
}

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The first of `setups` is ours. `after_run` is told of each timed run.
pub(crate) fn compare(
    args: &Args,
    mut setups: Vec<Setup>,
    queries: &[Query],
    mut after_run: impl FnMut(Option<Engine>),
) {
    setups.retain(|setup| !args.without.contains(&setup.engine));
    let mut workers: Vec<_> = setups
        .iter()
        .map(|setup| (setup.engine, Worker::start(setup)))
        .collect();
    let peers = PEERS
        .iter()
        .filter(|(_, engines)| workers.iter().any(|(engine, _)| engines.contains(engine)));
    let peers: Vec<_> = peers.collect();
    let titles: Vec<_> = peers
        .iter()
        .map(|(title, _)| format!(" {title}, ms | speed-up |"))
        .collect();
    println!(
        "| Query | ours, ms |{}\n|---|---:|{}",
        titles.concat(),
        "---:|---:|".repeat(peers.len())
    );

    let mut speed_ups = vec![Vec::new(); peers.len()];
    for query in queries
        .iter()
        .filter(|query| args.queries.is_empty() || args.queries.contains(&query.name))
    {
        let answers = workers.iter_mut().map(|(engine, worker)| {
            let reply = worker.ask(
                query.check.as_ref().unwrap_or(&query.sql),
                Reading::Digested,
            );
            (*engine, (reply.rows, reply.digest))
        });
        let answers: Vec<_> = answers.collect();
        assert!(
            answers.iter().all(|answer| answer.1 == answers[0].1),
            "{}: {answers:?}",
            query.name
        );
        after_run(None);

        let mut times = vec![Vec::new(); workers.len()];
        for _ in 0..args.runs {
            for ((engine, worker), times) in workers.iter_mut().zip(&mut times) {
                times.push(worker.ask(&query.sql, Reading::Merged).millis);
                after_run(Some(*engine));
            }
        }
        let medians: Vec<_> = workers
            .iter()
            .map(|(engine, _)| *engine)
            .zip(times.into_iter().map(median))
            .collect();
        let ours = medians[0].1;
        print!("| {} | {ours:.1} |", query.name);
        for ((_, engines), speed_ups) in peers.iter().zip(&mut speed_ups) {
            let times = medians
                .iter()
                .filter(|(engine, _)| engines.contains(engine));
            let best = times.map(|(_, time)| *time).fold(f64::INFINITY, f64::min);
            print!(" {best:.1} | {:.2} |", best / ours);
            speed_ups.push(best / ours);
        }
        println!();
    }
    let summary = |title: &str, of: fn(&[f64]) -> f64| {
        let cells: Vec<_> = speed_ups
            .iter()
            .map(|speed_ups| format!(" | {:.2} |", of(speed_ups)))
            .collect();
        println!("| {title} | |{}", cells.concat());
    };
    summary("geometric mean", |all| {
        (all.iter().map(|one| one.ln()).sum::<f64>() / all.len() as f64).exp()
    });
    summary("lowest", |all| {
        all.iter().copied().fold(f64::INFINITY, f64::min)
    });
}
