//! Times queries on several engines in turn, and prints how ours compares.

use std::collections::BTreeMap;

use crate::Args;
use crate::protocol::Reading;
use crate::worker::{Engine, Setup, Worker};

/// Each query's name, with the median milliseconds of each engine by its title. An engine with two
/// settings gets the better one, query by query.
pub(crate) type Times = Vec<(String, BTreeMap<&'static str, f64>)>;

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
    setups: Vec<Setup>,
    queries: &[Query],
    mut after_run: impl FnMut(Option<Engine>),
) -> Times {
    let workers = setups
        .iter()
        .map(|setup| (setup.engine, Worker::start(setup)));
    let mut workers: Vec<_> = workers.collect();
    let mut peers = Vec::from_iter(setups[1..].iter().map(|setup| setup.engine.title()));
    peers.dedup();
    let titles = peers.iter().map(|title| format!(" {title}, ms | speed |"));
    println!("| Query | Ours, ms |{}", String::from_iter(titles));
    println!("|---|---:|{}", "---:|---:|".repeat(peers.len()));

    let (mut all, mut speeds) = (Times::new(), vec![Vec::new(); peers.len()]);
    let is_chosen = |query: &&Query| args.queries.is_empty() || args.queries.contains(&query.name);
    for query in queries.iter().filter(is_chosen) {
        check_answers(&mut workers, query);
        after_run(None);

        let mut runs = vec![Vec::new(); workers.len()];
        for _ in 0..args.runs {
            for ((engine, worker), runs) in workers.iter_mut().zip(&mut runs) {
                runs.push(worker.ask(&query.sql, Reading::Merged).millis);
                after_run(Some(*engine));
            }
        }
        let mut times = BTreeMap::new();
        for ((engine, _), runs) in workers.iter().zip(runs) {
            let best = times.entry(engine.title()).or_insert(f64::INFINITY);
            *best = median(runs).min(*best);
        }
        let ours = times[Engine::Ours.title()];
        print!("| {} | {ours:.1} |", query.name);
        for (peer, speeds) in peers.iter().zip(&mut speeds) {
            print!(" {:.1} | {:.2} |", times[peer], times[peer] / ours);
            speeds.push(times[peer] / ours);
        }
        println!();
        all.push((query.name.clone(), times));
    }
    let summary = |title: &str, of: fn(&[f64]) -> f64| {
        let cells = speeds
            .iter()
            .map(|speeds| format!(" | {:.2} |", of(speeds)));
        println!("| {title} | |{}", String::from_iter(cells));
    };
    summary("geometric mean", |all| {
        (all.iter().map(|one| one.ln()).sum::<f64>() / all.len() as f64).exp()
    });
    summary("lowest", |all| {
        all.iter().copied().fold(f64::INFINITY, f64::min)
    });
    all
}

fn check_answers(workers: &mut [(Engine, Worker)], query: &Query) {
    let sql = query.check.as_ref().unwrap_or(&query.sql);
    let replies = workers
        .iter_mut()
        .map(|(engine, worker)| (*engine, worker.ask(sql, Reading::Digested)));
    let replies: Vec<_> = replies.collect();
    let ours = &replies[0].1;
    for (engine, reply) in &replies {
        assert!(
            reply.rows == ours.rows && (reply.digest.is_none() || reply.digest == ours.digest),
            "{}: {engine:?} gives {reply:?}, and ours {ours:?}",
            query.name
        );
    }
}
