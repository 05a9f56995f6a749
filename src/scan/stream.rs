//! Runs one partition: filter each morsel, fetch the other columns for its surviving rows, decode.
//!
//! From a local disk these stages alternate on the consuming thread, so that bytes are still in the
//! core's cache when they are decoded. From an object store, the first two run ahead as tasks.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{BooleanBufferBuilder, RecordBatch, RecordBatchOptions};
use arrow::buffer::BooleanBuffer;
use arrow::compute::SortOptions;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use lance::dataset::fragment::FileFragment;
use roaring::RoaringBitmap;
use tokio::runtime::Handle;

use super::access::AccessPlan;
use super::conjunct::{Conjunct, Role};
use super::dynamic::{DynamicFilter, Origin};
use super::filter::RowFilter;
use super::join_keys::KeyFilter;
use super::metrics::ScanMetrics;
use super::morsels::{Fragments, Morsel, Morsels, OpenFragment, in_reading_order};
use super::plan::ScanPlan;
use super::prefetch::Prefetch;
use super::spec::columns_of;
use super::stealing::Worker;
use crate::error::At;
use crate::format::decode::{FetchedBuffers, ReadContext, Rows};
use crate::stats::{ZONE_ROWS, zone_rows, zones_of};

const LOCAL_MORSEL_ZONES: usize = 4;
/// A whole fragment of the default size, so that each of its columns is one request.
const REMOTE_MORSEL_ZONES: usize = 128;
const LOCAL_FETCH_BYTES: usize = 8 << 20;
const REMOTE_FETCH_BYTES: usize = 16 << 20;
/// From an object store, reading this many unneeded bytes is faster than a second request.
const SMALL_FETCH_BYTES: usize = 2 << 20;
const FETCHES_AHEAD: usize = 4;

/// The rows that one partition reads, and how it filters them.
#[derive(Clone)]
pub(super) struct ScanPartition {
    pub(super) plan: Arc<ScanPlan>,
    pub(super) share: Arc<AccessPlan>,
    /// If set, it hands out the rows of `share`, and perhaps of other shares.
    pub(super) worker: Option<Arc<Worker>>,
    pub(super) partitions: usize,
    pub(super) dynamic: Vec<DynamicFilter>,
    pub(super) key_filters: Vec<KeyFilter>,
    pub(super) best_first: Option<(usize, SortOptions)>,
    pub(super) limit: Option<usize>,
    pub(super) metrics: ScanMetrics,
}

struct Reader {
    plan: Arc<ScanPlan>,
    metrics: ScanMetrics,
    batch_rows: usize,
    fetch_bytes: usize,
    /// Whether to collect the statistics that columns lack while reading them.
    collects_stats: bool,
}

/// Rows of the output columns that are fetched at once.
struct Slice {
    fragment: Arc<OpenFragment>,
    fetched_rows: Rows,
    rows: Rows,
    fetched: FetchedBuffers,
}

impl ScanPartition {
    pub(super) fn run(self, task: Arc<TaskContext>) -> BoxStream<'static, Result<RecordBatch>> {
        let is_probed = !self.key_filters.is_empty()
            || (self.dynamic.iter()).any(|filter| filter.origin == Origin::Join);
        if is_probed && !self.plan.is_local && Handle::try_current().is_ok() {
            return stream::iter([self.start(task, true)]).try_flatten().boxed();
        }
        let started = async move { self.start(task, false) };
        stream::once(started).try_flatten().boxed()
    }

    fn start(
        self,
        task: Arc<TaskContext>,
        prefetches: bool,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let Self {
            plan,
            metrics,
            limit,
            ..
        } = self;
        let (dataset, options, is_local) = (&plan.dataset, &plan.spec.options, plan.is_local);
        let buffer_bytes = options.io_buffer_size.div_ceil(self.partitions);
        // A filtered limit may be met at any moment, and what was read ahead would be wasted.
        let stops_early = limit.is_some() && !plan.all_rows_match;
        let ahead = if is_local || stops_early {
            1
        } else {
            FETCHES_AHEAD
        };
        // Filter columns and output columns each run ahead.
        let fetch_bytes = match is_local {
            true => buffer_bytes.min(LOCAL_FETCH_BYTES),
            false => (buffer_bytes / (2 * FETCHES_AHEAD)).min(REMOTE_FETCH_BYTES),
        };
        let context = Arc::new(ReadContext::new(
            Arc::clone(dataset),
            Arc::clone(&plan.columns),
            Arc::clone(&plan.caches.metadata),
            metrics.bytes_read.clone(),
            MemoryConsumer::new("LanceScanExec").register(task.memory_pool()),
            buffer_bytes,
            plan.verifier.clone(),
        ));
        let filter = RowFilter::new(&plan, &self.dynamic, &self.key_filters)?;
        let zones = if is_local {
            LOCAL_MORSEL_ZONES
        } else {
            REMOTE_MORSEL_ZONES
        };
        let fragments: Fragments = match self.worker {
            Some(worker) => {
                // Each side keeps at least as much as it reads at once.
                let min_rows = 2 * (ahead * zones) as u64 * u64::from(ZONE_ROWS);
                Box::new(std::iter::from_fn(move || worker.next(zones, min_rows)))
            }
            None => in_reading_order(&plan, &self.share, self.best_first),
        };
        let mut morsels = Morsels::new(
            Arc::clone(&plan),
            context,
            metrics.clone(),
            filter,
            fragments,
            zones,
            self.best_first,
        );
        let first_run = prefetches.then(|| morsels.open_first_run()).flatten();
        let mut prefetch = first_run.map(|(fragment, rows)| {
            let mut columns = Vec::from_iter(plan.spec.filters.iter().flat_map(columns_of));
            columns.extend(&plan.spec.output);
            columns.sort_unstable();
            columns.dedup();
            Prefetch::start(fragment, rows, columns, fetch_bytes)
        });
        let reader = Arc::new(Reader {
            batch_rows: options
                .batch_size
                .unwrap_or(task.session_config().batch_size()),
            fetch_bytes,
            collects_stats: limit.is_none(),
            plan,
            metrics,
        });
        let (filtering, fetching) = (Arc::clone(&reader), Arc::clone(&reader));
        let slices = run_ahead(stream::iter(morsels), ahead, move |morsel| {
            let prefetch = prefetch.take().filter(|prefetch| prefetch.serves(&morsel));
            Arc::clone(&filtering).filter(morsel, prefetch)
        });
        let slices = slices
            .map_ok(|slices| stream::iter(slices).map(Ok))
            .try_flatten();
        let slices = with_limit(slices, limit);
        let slices = run_ahead(slices, ahead, move |slice| {
            Arc::clone(&fetching).fetch(slice)
        });
        Ok(slices
            .map_ok(move |slice| stream::iter(Arc::clone(&reader).batches(slice)))
            .try_flatten()
            .boxed())
    }
}

/// Maps `items` in order, with up to `ahead` in progress. Dropping the stream ends them.
fn run_ahead<T, U, F>(
    items: impl Stream<Item = Result<T>> + Send + 'static,
    ahead: usize,
    mut map: impl FnMut(T) -> F + Send + 'static,
) -> BoxStream<'static, Result<U>>
where
    T: Send + 'static,
    U: Send + 'static,
    F: Future<Output = Result<U>> + Send + 'static,
{
    if ahead == 1 {
        return items.and_then(map).boxed();
    }
    let tasks = items.map_ok(move |item| {
        let task = SpawnedTask::spawn(map(item));
        async move {
            task.await
                .map_err(|error| DataFusionError::ExecutionJoin(error.into()))?
        }
    });
    tasks.try_buffered(ahead).boxed()
}

/// Ends as soon as `limit` rows have passed, without asking `slices` for more.
fn with_limit(
    slices: impl Stream<Item = Result<Slice>> + Send + 'static,
    limit: Option<usize>,
) -> BoxStream<'static, Result<Slice>> {
    let Some(limit) = limit else {
        return slices.boxed();
    };
    let limited = stream::try_unfold((slices.boxed(), limit), |(mut slices, wanted)| async move {
        let next = if wanted == 0 {
            None
        } else {
            slices.try_next().await?
        };
        Ok(next.map(|mut slice| {
            slice.rows = slice.rows.slice(0, wanted);
            slice.fetched_rows = slice.fetched_rows.within(&(0..slice.rows.span().end));
            let wanted = wanted - slice.rows.len();
            (slice, (slices, wanted))
        }))
    });
    limited.boxed()
}

impl Reader {
    async fn filter(
        self: Arc<Self>,
        Morsel {
            fragment,
            rows: all,
            conjuncts,
        }: Morsel,
        prefetch: Option<Prefetch>,
    ) -> Result<Vec<Slice>> {
        // Yield here too: a filter that passes no row would otherwise never let the task yield.
        tokio::task::consume_budget().await;
        let mut fetched = match prefetch {
            Some(prefetch) => prefetch.buffers().await,
            None => FetchedBuffers::default(),
        };
        let mut columns: Vec<_> = conjuncts
            .iter()
            .flat_map(|measured| measured.conjunct.columns.clone())
            .collect();
        if !self.plan.is_local && !columns.is_empty() {
            let both = [&columns[..], &self.plan.spec.output].concat();
            if fragment.reader.width(&both).await? * all.len()
                <= SMALL_FETCH_BYTES.min(self.fetch_bytes)
            {
                columns = both;
            }
        }
        columns.sort_unstable();
        columns.dedup();
        self.fetch_early(&fragment, columns, &all, &mut fetched)
            .await?;

        let live = self.without_deleted(&fragment, all).await?;
        let mut rows = live.clone();
        for measured in conjuncts {
            if rows.is_empty() {
                break;
            }
            let started = Instant::now();
            let kept = rows.filter(
                &self
                    .evaluate(&measured.conjunct, &fragment, &rows, &mut fetched)
                    .await?,
            );
            measured.report(rows.len(), kept.len(), started.elapsed());
            if measured.conjunct.role == Role::Optional {
                self.metrics
                    .rows_removed_by_dynamic_filters
                    .add(rows.len() - kept.len());
            }
            rows = kept;
        }

        let is_late = self.plan.spec.options.late_materialization;
        let wanted = if is_late { rows.clone() } else { live };
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let mut slice_rows =
            self.fetch_bytes / fragment.reader.width(&self.plan.spec.output).await?.max(1);
        if self.plan.is_local {
            slice_rows = slice_rows.min(self.batch_rows.max(ZONE_ROWS as usize));
        }
        if slice_rows > self.batch_rows {
            slice_rows -= slice_rows % self.batch_rows;
        }
        // Cutting a run at page starts saves a copy. Scattered rows are copied in any case.
        let cuts = match &wanted {
            Rows::Run(run) => fragment
                .reader
                .vector_page_starts(&self.plan.spec.output, run.clone()),
            Rows::Picked(_) => Vec::new(),
        };
        let parts = wanted.cut_at(cuts);
        let slices = parts
            .flat_map(|part| part.pieces(slice_rows))
            .map(|fetched_rows| Slice {
                fragment: Arc::clone(&fragment),
                rows: rows.within(&fetched_rows.span()),
                fetched_rows,
                fetched: fetched.clone(),
            });
        Ok(slices.collect())
    }

    /// Fetches filter columns for all of a morsel's rows in two cases: from an object store, to
    /// save round trips; and where a column has no statistics, to collect them.
    async fn fetch_early(
        &self,
        fragment: &OpenFragment,
        mut columns: Vec<usize>,
        rows: &Rows,
        fetched: &mut FetchedBuffers,
    ) -> Result<()> {
        let incomplete_stats = |column: usize| self.incomplete_stats(fragment, column, rows);
        columns.retain(|column| !self.plan.is_local || incomplete_stats(*column).is_some());
        if columns.is_empty()
            || fragment.reader.width(&columns).await? * rows.len() > self.fetch_bytes
        {
            return Ok(());
        }
        fragment.reader.fetch(&columns, rows, fetched).await?;
        for column in columns {
            if let Some(stats) = incomplete_stats(column) {
                for zone in zones_of(&rows.span()) {
                    let rows = rows.within(&zone_rows(zone, u32::MAX));
                    let values = fragment.reader.decode(column, &rows, fetched)?;
                    stats.learn(rows.span().start, &values);
                }
            }
        }
        Ok(())
    }

    /// The column's statistics, if reading `rows` could add to them.
    fn incomplete_stats(
        &self,
        fragment: &OpenFragment,
        column: usize,
        rows: &Rows,
    ) -> Option<&crate::stats::ColumnStats> {
        let (Rows::Run(run), true) = (rows, self.collects_stats) else {
            return None;
        };
        let stats = self.plan.stats(column, fragment.position)?;
        zones_of(run)
            .any(|zone| stats.zone(zone).is_none())
            .then_some(stats)
    }

    async fn without_deleted(&self, fragment: &OpenFragment, rows: Rows) -> Result<Rows> {
        let (dataset, stored) = (&self.plan.dataset, self.plan.fragment(fragment.position));
        if stored.deletion_file.is_none() {
            return Ok(rows);
        }
        let load = || async {
            let deletions = FileFragment::new(Arc::clone(dataset), stored.clone())
                .get_deletion_vector()
                .await;
            let deletions = deletions.at(format!("{}, fragment {}", dataset.uri(), stored.id))?;
            Ok::<_, DataFusionError>(
                deletions.map_or_else(RoaringBitmap::new, |found| found.as_ref().into()),
            )
        };
        let deleted = fragment.deleted.get_or_try_init(load).await?;
        Ok(rows.without(deleted))
    }

    async fn evaluate(
        &self,
        conjunct: &Conjunct,
        fragment: &OpenFragment,
        rows: &Rows,
        fetched: &mut FetchedBuffers,
    ) -> Result<BooleanBuffer> {
        let reader = &fragment.reader;
        let fetch_rows = self.fetch_bytes / reader.width(&conjunct.columns).await?.max(1);
        let mut passes = BooleanBufferBuilder::new(rows.len());
        for part in rows.clone().pieces(fetch_rows) {
            // Columns too wide to fetch at once are not kept either.
            let mut temporary = (part.len() < rows.len()).then(|| fetched.clone());
            let fetched = temporary.as_mut().unwrap_or(fetched);
            reader.fetch(&conjunct.columns, &part, fetched).await?;
            for batch in part.pieces(ZONE_ROWS as usize) {
                conjunct.evaluate(reader, &batch, fetched, |mask| passes.append_buffer(mask))?;
            }
        }
        Ok(passes.finish())
    }

    async fn fetch(self: Arc<Self>, mut slice: Slice) -> Result<Slice> {
        if !slice.fetched_rows.is_empty() {
            slice
                .fragment
                .reader
                .fetch(
                    &self.plan.spec.output,
                    &slice.fetched_rows,
                    &mut slice.fetched,
                )
                .await?;
        }
        Ok(slice)
    }

    fn batches(self: Arc<Self>, slice: Slice) -> impl Iterator<Item = Result<RecordBatch>> {
        let Slice {
            fragment,
            rows,
            fetched,
            ..
        } = slice;
        rows.pieces(self.batch_rows).map(move |rows| {
            let spec = &self.plan.spec;
            let arrays = spec.output.iter().map(|column| {
                let array = fragment.reader.decode(*column, &rows, &fetched)?;
                if fragment.reader.reads_pages(*column) {
                    self.metrics.values_from_page_reader.add(rows.len());
                }
                if let Some(stats) = self.incomplete_stats(&fragment, *column, &rows) {
                    stats.learn(rows.span().start, &array);
                }
                Ok(array)
            });
            let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
            Ok(RecordBatch::try_new_with_options(
                Arc::clone(&spec.schema),
                arrays.collect::<Result<_>>()?,
                &options,
            )?)
        })
    }
}
