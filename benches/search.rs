//! Vector search through SQL beside Lance's own scanner: recall against brute force, and time.
//!
//! Run with `cargo bench --bench search`. A number after `--` is another row count.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, AsArray, FixedSizeListArray, Float32Array, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Int64Type};
use datafusion::prelude::SessionContext;
use datafusion_lance::{LanceTableProvider, Search, SessionContextExt};
use futures::FutureExt;
use lance::Dataset;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const DIMENSION: usize = 128;
const CLUSTERS: usize = 200;
const QUERIES: usize = 150;
const K: usize = 10;
const NPROBES: usize = 20;
const REFINE_FACTOR: u32 = 10;

#[tokio::main]
async fn main() -> Result<()> {
    let rows = std::env::args().find_map(|argument| argument.parse().ok());
    let rows: usize = rows.unwrap_or(200_000);
    let mut vectors = clustered_vectors(rows + QUERIES);
    let queries = vectors.split_off(rows * DIMENSION);

    let folder = tempfile::tempdir()?;
    let location = folder.path().to_string_lossy();
    let context = SessionContext::new();
    context
        .register_lance_schema("db", &location, HashMap::new())
        .await?;
    context.register_batch("generated", table(&vectors)?)?;
    context
        .lance_sql("CREATE TABLE db.items AS SELECT * FROM generated")
        .await?;
    let partitions = rows.div_ceil(2_000);
    let index = format!(
        "CREATE INDEX ON db.items (v) USING IVF_PQ WITH (num_partitions = {partitions}, num_sub_vectors = 16)"
    );
    context.lance_sql(&index).await?;
    let uri = format!("{location}/items.lance");
    let (dataset, provider) = (
        Dataset::open(&uri).await?,
        LanceTableProvider::open(&uri).await?,
    );

    println!(
        "{rows} vectors of {DIMENSION} floats, IVF_PQ, k = {K}, {NPROBES} of {partitions} partitions, medians of {QUERIES} queries\n"
    );
    println!("| Search | Through | Recall | Time (ms) | Of Lance's time |\n|---|---|---|---|---|");
    // Found before any timing, because brute force empties the processor's caches.
    let truths = [false, true].map(|is_filtered| {
        let queries = queries.chunks(DIMENSION);
        Vec::from_iter(queries.map(|query| brute_force(&vectors, query, is_filtered)))
    });
    for (name, use_index, refines, filter) in [
        ("indexed", true, false, None),
        ("indexed, refined", true, true, None),
        ("indexed, refined, 10% filter", true, true, Some("kind = 3")),
        ("exact", false, false, None),
    ] {
        let mut runs: [Run; 3] = Default::default();
        let truths = &truths[usize::from(filter.is_some())];
        for (turn, (query, truth)) in queries.chunks(DIMENSION).zip(truths).enumerate() {
            let case = Case {
                query,
                use_index,
                refines,
                filter,
            };
            // Whoever goes first warms the caches for the others, so they take turns.
            for at in (turn..turn + 3).map(|at| at % 3) {
                let search = match at {
                    0 => case.through_lance(&dataset).boxed_local(),
                    1 => case.through_sql(&context).boxed_local(),
                    _ => case.through_rust(&context, &provider).boxed_local(),
                };
                runs[at].add(truth, search).await?;
            }
        }
        let baseline = runs[0].median_ms();
        for (through, run) in ["Lance's scanner", "SQL", "`search`"].iter().zip(&mut runs) {
            let (recall, time) = (run.found as f64 / (QUERIES * K) as f64, run.median_ms());
            println!(
                "| {name} | {through} | {recall:.3} | {time:.2} | {:.2}x |",
                time / baseline
            );
        }
    }
    Ok(())
}

struct Case<'a> {
    query: &'a [f32],
    use_index: bool,
    refines: bool,
    filter: Option<&'a str>,
}

impl Case<'_> {
    async fn through_lance(&self, dataset: &Dataset) -> Result<Vec<RecordBatch>> {
        let mut scanner = dataset.scan();
        scanner.prefilter(true).project(&["id", "_distance"])?;
        scanner.nearest("v", &Float32Array::from(self.query.to_vec()), K)?;
        scanner.use_index(self.use_index).nprobes(NPROBES);
        if self.refines {
            scanner.refine(REFINE_FACTOR);
        }
        if let Some(filter) = self.filter {
            scanner.filter(filter)?;
        }
        Ok(vec![scanner.try_into_batch().await?])
    }

    async fn through_sql(&self, context: &SessionContext) -> Result<Vec<RecordBatch>> {
        let Self {
            query,
            use_index,
            refines,
            filter,
        } = self;
        let refine = match *refines {
            true => format!(", refine_factor => {REFINE_FACTOR}"),
            false => String::new(),
        };
        let filter = filter
            .map(|filter| format!("WHERE {filter}"))
            .unwrap_or_default();
        let sql = format!(
            "SELECT id, _distance FROM lance_vector_search('db.items', 'v', {query:?}, k => {K}, \
             use_index => {use_index}, nprobes => {NPROBES}{refine}) {filter}"
        );
        Ok(context.lance_sql(&sql).await?.collect().await?)
    }

    async fn through_rust(
        &self,
        context: &SessionContext,
        table: &LanceTableProvider,
    ) -> Result<Vec<RecordBatch>> {
        let mut search = Search::vector("v", self.query.iter().copied())
            .with_k(K)
            .with_use_index(self.use_index)
            .with_nprobes(NPROBES);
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
        let ids = batches
            .iter()
            .flat_map(|batch| batch.column(0).as_primitive::<Int64Type>().values());
        self.found += ids.filter(|id| truth.contains(id)).count();
        Ok(())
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
    let distance = |vector: &[f32]| {
        vector
            .iter()
            .zip(query)
            .map(|(a, b)| (a - b).powi(2))
            .sum::<f32>()
    };
    let rows = vectors
        .chunks(DIMENSION)
        .zip(0..)
        .filter(|(_, id)| !is_filtered || id % 10 == 3);
    let mut rows: Vec<(f32, i64)> = rows.map(|(vector, id)| (distance(vector), id)).collect();
    rows.sort_by(|a, b| a.0.total_cmp(&b.0));
    rows.iter().take(K).map(|(_, id)| *id).collect()
}
