//! Vector search through SQL beside Lance's own scanner: recall against brute force, and time.
//! It measures single searches, the kNN join, and `ORDER BY` a distance.
//!
//! Run with `cargo bench --bench search`. A number after `--` is another row count. Lance leaves two
//! cores out of its thread pool, so also run it with `LANCE_CPU_THREADS` set to the core count.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, AsArray, FixedSizeListArray, Float32Array, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Int64Type};
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;
use datafusion_lance::{LanceTableProvider, Search, SessionContextExt};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::scanner::Scanner;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const DIMENSION: usize = 128;
const CLUSTERS: usize = 200;
/// The queries of a join. A table of under 200,000 rows gets fewer.
const MAX_QUERIES: usize = 1_000;
/// How many of them are timed one by one.
const SINGLE_QUERIES: usize = 100;
/// How many of them are timed where each takes a pass over the table.
const SAMPLE: usize = 40;
const JOIN_RUNS: usize = 2;
const K: usize = 10;
const NPROBES: usize = 10;
const REFINE_FACTOR: u32 = 3;

#[tokio::main]
async fn main() -> Result<()> {
    let rows = std::env::args().find_map(|argument| argument.parse().ok());
    let rows: usize = rows.unwrap_or(200_000);
    let count = (rows / 200).clamp(2, MAX_QUERIES);
    let mut vectors = clustered_vectors(rows + count);
    let queries = vectors.split_off(rows * DIMENSION);

    let folder = tempfile::tempdir()?;
    let location = folder.path().to_string_lossy();
    let context = SessionContext::new();
    context
        .register_lance_schema("db", &location, HashMap::new())
        .await?;
    context.register_batch("generated", table(&vectors)?)?;
    context.register_batch("queries", table(&queries)?)?;
    context
        .lance_sql("CREATE TABLE db.items AS SELECT * FROM generated")
        .await?;
    let partitions = rows.div_ceil(2_000);
    let index =
        format!("CREATE INDEX ON db.items (v) USING IVF_SQ WITH (num_partitions = {partitions})");
    context.lance_sql(&index).await?;
    let uri = format!("{location}/items.lance");

    // Found before any timing, because brute force empties the processor's caches.
    let queries = Vec::from_iter(queries.chunks(DIMENSION));
    let truths = [(false, count), (true, SINGLE_QUERIES)].map(|(is_filtered, count)| {
        let queries = queries.iter().take(count);
        Vec::from_iter(queries.map(|query| brute_force(&vectors, query, is_filtered)))
    });
    let bench = Bench {
        context,
        dataset: Dataset::open(&uri).await?,
        provider: LanceTableProvider::open(&uri).await?,
        queries,
        truths,
    };
    println!(
        "{rows} vectors of {DIMENSION} floats in {CLUSTERS} clusters, IVF_SQ with {partitions} partitions, k = {K}, nprobes = {NPROBES}, refine_factor = {REFINE_FACTOR}"
    );
    single_searches(&bench).await?;
    joins(&bench).await?;
    order_by(&bench).await
}

struct Bench<'a> {
    context: SessionContext,
    dataset: Dataset,
    provider: LanceTableProvider,
    queries: Vec<&'a [f32]>,
    /// The nearest rows of each query: of all rows, and of those that pass the filter.
    truths: [Vec<HashSet<i64>>; 2],
}

async fn single_searches(bench: &Bench<'_>) -> Result<()> {
    let Bench {
        context,
        dataset,
        provider,
        queries,
        truths,
    } = bench;
    let count = queries.len().min(SINGLE_QUERIES);
    println!("\nSingle searches, medians of {count} queries\n");
    println!("| Search | Through | Recall | Time (ms) | Of Lance's time |\n|---|---|---|---|---|");
    for (name, use_index, refines, filter) in [
        ("indexed", true, false, None),
        ("indexed, refined", true, true, None),
        ("indexed, refined, 10% filter", true, true, Some("kind = 3")),
        ("exact", false, false, None),
    ] {
        let mut runs: [Run; 3] = Default::default();
        let truths = &truths[usize::from(filter.is_some())];
        for (turn, (query, truth)) in queries[..count].iter().zip(truths).enumerate() {
            let case = Case {
                use_index,
                nprobes: Some(NPROBES),
                refines,
                filter,
            };
            // Whoever goes first warms the caches for the others, so they take turns.
            for at in (turn..turn + 3).map(|at| at % 3) {
                let search = match at {
                    0 => case.through_lance(dataset, query).boxed_local(),
                    1 => case.through_sql(context, query).boxed_local(),
                    _ => case.through_rust(context, provider, query).boxed_local(),
                };
                runs[at].add(truth, search).await?;
            }
        }
        let baseline = runs[0].median_ms();
        for (through, run) in ["Lance's scanner", "SQL", "`search`"].iter().zip(&mut runs) {
            let (recall, time) = (run.recall(), run.median_ms());
            println!(
                "| {name} | {through} | {recall:.3} | {time:.2} | {:.2}x |",
                time / baseline
            );
        }
    }
    Ok(())
}

async fn joins(bench: &Bench<'_>) -> Result<()> {
    let cores = bench.context.copied_config().target_partitions();
    let (count, sample) = (bench.queries.len(), bench.queries.len().min(SAMPLE));
    println!(
        "\nA kNN join of {count} queries, best of {JOIN_RUNS} runs. Without the index, the loops time {sample} queries, scaled to {count}\n"
    );
    println!(
        "| Search | Through | Recall | Time (ms) | Of the join's time |\n|---|---|---|---|---|"
    );
    for (name, use_index, nprobes, refines) in [
        ("exact", false, None, false),
        ("indexed", true, Some(NPROBES), false),
        ("indexed, refined", true, Some(NPROBES), true),
        ("indexed, Lance's choice of nprobes", true, None, false),
    ] {
        let case = Case {
            use_index,
            nprobes,
            refines,
            filter: None,
        };
        let looped = if use_index { count } else { sample };
        let mut best = [(f64::INFINITY, 0.0); 3];
        for _ in 0..JOIN_RUNS {
            let runs = [
                case.time_join(bench).await?,
                case.time_loop(bench, looped, 1).await?,
                case.time_loop(bench, looped, cores).await?,
            ];
            for (best, (time, recall)) in best.iter_mut().zip(runs) {
                *best = (best.0.min(time), recall);
            }
        }
        let at_once = format!("Lance's scanner, {cores} at a time");
        let throughs = ["the join", "a loop over Lance's scanner", &at_once];
        for (through, (time, recall)) in throughs.iter().zip(best) {
            let ratio = time / best[0].0;
            println!("| {name} | {through} | {recall:.3} | {time:.0} | {ratio:.2}x |");
        }
    }
    Ok(())
}

async fn order_by(bench: &Bench<'_>) -> Result<()> {
    let state = bench.context.state();
    let mut rules = state.physical_optimizers().to_vec();
    let count = rules.len();
    rules.retain(|rule| rule.name() != "lance_order_by_distance");
    if rules.len() == count {
        return Err("the session has no rule lance_order_by_distance".into());
    }
    let state = SessionStateBuilder::new_from_existing(state).with_physical_optimizer_rules(rules);
    let without_rule = SessionContext::new_with_state(state.build());

    let count = bench.queries.len().min(SAMPLE);
    println!("\nORDER BY array_distance(v, q) LIMIT {K}, medians of {count} queries\n");
    println!("| Plan | Recall | Time (ms) | Of the search's time |\n|---|---|---|---|");
    let mut runs: [Run; 2] = Default::default();
    for (query, truth) in bench.queries[..count].iter().zip(&bench.truths[0]) {
        let sql =
            format!("SELECT id FROM db.items ORDER BY array_distance(v, {query:?}) LIMIT {K}");
        for (run, context) in runs.iter_mut().zip([&bench.context, &without_rule]) {
            run.add(truth, collect(context, &sql)).await?;
        }
    }
    let search = runs[0].median_ms();
    for (plan, run) in ["exact search", "DataFusion's"].iter().zip(&mut runs) {
        let (recall, time) = (run.recall(), run.median_ms());
        println!(
            "| {plan} | {recall:.3} | {time:.1} | {:.2}x |",
            time / search
        );
    }
    Ok(())
}

async fn collect(context: &SessionContext, sql: &str) -> Result<Vec<RecordBatch>> {
    Ok(context.lance_sql(sql).await?.collect().await?)
}

fn ids(batch: &RecordBatch, column: usize) -> &[i64] {
    batch.column(column).as_primitive::<Int64Type>().values()
}

#[derive(Clone, Copy)]
struct Case {
    use_index: bool,
    nprobes: Option<usize>,
    refines: bool,
    filter: Option<&'static str>,
}

impl Case {
    /// The milliseconds and the recall of a join of all queries.
    async fn time_join(&self, bench: &Bench<'_>) -> Result<(f64, f64)> {
        let call = self.call("q.v");
        let sql = format!("SELECT q.id AS query, n.id, _distance FROM queries q, LATERAL {call} n");
        let start = Instant::now();
        let batches = collect(&bench.context, &sql).await?;
        let time = start.elapsed().as_secs_f64() * 1e3;
        let pairs = (batches.iter()).flat_map(|rows| ids(rows, 0).iter().zip(ids(rows, 1)));
        let found = pairs.filter(|(query, id)| bench.truths[0][**query as usize].contains(id));
        Ok((
            time,
            found.count() as f64 / (bench.queries.len() * K) as f64,
        ))
    }

    /// The same for the first `count` queries through Lance, with the time scaled to all queries.
    async fn time_loop(
        &self,
        bench: &Bench<'_>,
        count: usize,
        at_once: usize,
    ) -> Result<(f64, f64)> {
        let start = Instant::now();
        let mut results = Vec::new();
        if at_once == 1 {
            for query in &bench.queries[..count] {
                results.extend(self.through_lance(&bench.dataset, query).await?);
            }
        } else {
            let tasks = stream::iter(&bench.queries[..count]).map(|query| {
                let scanner = self.scanner(&bench.dataset, query);
                SpawnedTask::spawn(async move { scanner?.try_into_batch().await })
            });
            let finished: Vec<_> = tasks.buffered(at_once).try_collect().await?;
            results = finished.into_iter().collect::<lance::Result<_>>()?;
        }
        let time = start.elapsed().as_secs_f64() * 1e3 * bench.queries.len() as f64 / count as f64;
        let found = (results.iter().zip(&bench.truths[0]))
            .flat_map(|(rows, truth)| ids(rows, 0).iter().filter(|id| truth.contains(id)));
        Ok((time, found.count() as f64 / (count * K) as f64))
    }

    fn scanner(&self, dataset: &Dataset, query: &[f32]) -> lance::Result<Scanner> {
        let mut scanner = dataset.scan();
        scanner.prefilter(true).project(&["id", "_distance"])?;
        scanner.nearest("v", &Float32Array::from(query.to_vec()), K)?;
        scanner.use_index(self.use_index);
        if let Some(nprobes) = self.nprobes {
            scanner.nprobes(nprobes);
        }
        if self.refines {
            scanner.refine(REFINE_FACTOR);
        }
        if let Some(filter) = self.filter {
            scanner.filter(filter)?;
        }
        Ok(scanner)
    }

    async fn through_lance(&self, dataset: &Dataset, query: &[f32]) -> Result<Vec<RecordBatch>> {
        Ok(vec![self.scanner(dataset, query)?.try_into_batch().await?])
    }

    fn call(&self, query: &str) -> String {
        let mut options = format!("k => {K}, use_index => {}", self.use_index);
        if let Some(nprobes) = self.nprobes {
            options += &format!(", nprobes => {nprobes}");
        }
        if self.refines {
            options += &format!(", refine_factor => {REFINE_FACTOR}");
        }
        format!("lance_vector_search('db.items', 'v', {query}, {options})")
    }

    async fn through_sql(
        &self,
        context: &SessionContext,
        query: &[f32],
    ) -> Result<Vec<RecordBatch>> {
        let mut sql = format!(
            "SELECT id, _distance FROM {}",
            self.call(&format!("{query:?}"))
        );
        if let Some(filter) = self.filter {
            sql += &format!(" WHERE {filter}");
        }
        collect(context, &sql).await
    }

    async fn through_rust(
        &self,
        context: &SessionContext,
        table: &LanceTableProvider,
        query: &[f32],
    ) -> Result<Vec<RecordBatch>> {
        let mut search = Search::vector("v", query.iter().copied())
            .with_k(K)
            .with_use_index(self.use_index);
        if let Some(nprobes) = self.nprobes {
            search = search.with_nprobes(nprobes);
        }
        if self.refines {
            search = search.with_refine_factor(REFINE_FACTOR as usize);
        }
        let mut frame = context.read_table(table.search(search)?)?;
        if let Some(filter) = self.filter {
            let filter = frame.parse_sql_expr(filter)?;
            frame = frame.filter(filter)?;
        }
        Ok(frame
            .select_columns(&["id", "_distance"])?
            .collect()
            .await?)
    }
}

#[derive(Default)]
struct Run {
    times: Vec<Duration>,
    found: usize,
}

impl Run {
    async fn add(
        &mut self,
        truth: &HashSet<i64>,
        search: impl Future<Output = Result<Vec<RecordBatch>>>,
    ) -> Result<()> {
        let start = Instant::now();
        let batches = search.await?;
        self.times.push(start.elapsed());
        let found = batches.iter().flat_map(|batch| ids(batch, 0));
        self.found += found.filter(|id| truth.contains(id)).count();
        Ok(())
    }

    fn recall(&self) -> f64 {
        self.found as f64 / (self.times.len() * K) as f64
    }

    fn median_ms(&mut self) -> f64 {
        self.times.sort();
        self.times[self.times.len() / 2].as_secs_f64() * 1e3
    }
}

fn clustered_vectors(count: usize) -> Vec<f32> {
    let mut random = StdRng::seed_from_u64(1);
    let centres: Vec<f32> = (0..CLUSTERS * DIMENSION).map(|_| random.random()).collect();
    let mut vectors = Vec::with_capacity(count * DIMENSION);
    for _ in 0..count {
        let centre = &centres[random.random_range(0..CLUSTERS) * DIMENSION..][..DIMENSION];
        vectors.extend(
            centre
                .iter()
                .map(|value| value + random.random_range(-0.3..0.3)),
        );
    }
    vectors
}

fn table(vectors: &[f32]) -> Result<RecordBatch> {
    let ids = 0..(vectors.len() / DIMENSION) as i64;
    let item = Arc::new(Field::new_list_field(DataType::Float32, true));
    let values = Arc::new(Float32Array::from(vectors.to_vec()));
    Ok(RecordBatch::try_from_iter([
        (
            "id",
            Arc::new(Int64Array::from_iter_values(ids.clone())) as ArrayRef,
        ),
        (
            "kind",
            Arc::new(Int64Array::from_iter_values(ids.map(|id| id % 10))),
        ),
        (
            "v",
            Arc::new(FixedSizeListArray::try_new(
                item,
                DIMENSION as i32,
                values,
                None,
            )?),
        ),
    ])?)
}

fn brute_force(vectors: &[f32], query: &[f32], is_filtered: bool) -> HashSet<i64> {
    let distance = |vector: &[f32]| lance_linalg::distance::l2(vector, query);
    let rows = vectors
        .chunks(DIMENSION)
        .zip(0..)
        .filter(|(_, id)| !is_filtered || id % 10 == 3);
    let mut rows: Vec<(f32, i64)> = rows.map(|(vector, id)| (distance(vector), id)).collect();
    if rows.len() > K {
        rows.select_nth_unstable_by(K, |a, b| a.0.total_cmp(&b.0));
    }
    rows.iter().take(K).map(|(_, id)| *id).collect()
}
