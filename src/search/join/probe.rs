//! Probes the partitions of a vector index for a batch of queries.
//!
//! The probes are grouped by partition, so each is loaded once and searched while it is in the
//! processor's cache. Lance 14.0.2's own `ANNIvfBatchExec` takes no row mask and no HNSW index,
//! leaves two cores idle, and lets a segment return rows of fragments that it no longer covers.

use std::sync::Arc;

use arrow::array::ArrayRef;
use async_trait::async_trait;
use datafusion::error::Result;
use futures::{FutureExt, TryStreamExt};
use lance::dataset::scanner::RowAddrMask;
use lance::index::prefilter::DatasetPreFilter;
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt, FilterLoader, PreFilter};
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::vector::quantizer::QuantizationType;
use lance_index::vector::{DEFAULT_QUERY_PARALLELISM, Query, VectorIndex};
use lance_linalg::distance::DistanceType;
use lance_linalg::kernels::normalize_arrow;
use roaring::RoaringBitmap;

use super::batch::{BatchRanker, VectorQueries, in_parallel};
use super::top_k::TopK;
use crate::error::At;
use crate::search::rank::{Ranking, add_scored_ids};
use crate::search::{DISTANCE, Search};

/// How many queries one task takes at a time.
const GROUP: usize = 64;

/// An index that is ready to be probed.
pub(super) struct OpenIndex {
    segments: Vec<Segment>,
    nprobes: usize,
    /// The ids of the fragments that no segment covers.
    pub(super) unindexed: RoaringBitmap,
}

#[derive(Clone)]
struct Segment {
    index: Arc<dyn VectorIndex>,
    /// Lets through the candidates that are live and in the segment's fragments.
    filter: Arc<dyn PreFilter>,
    table: Arc<str>,
}

/// One partition for one query.
#[derive(Clone, Copy)]
struct Probe {
    partition: u32,
    query: usize,
    centroid_distance: f32,
}

struct Candidates(RowAddrMask);

#[async_trait]
impl FilterLoader for Candidates {
    async fn load(self: Box<Self>) -> lance::Result<RowAddrMask> {
        Ok(self.0)
    }
}

impl OpenIndex {
    /// `None` where only Lance's scanner can search: it alone chooses how many partitions to probe,
    /// knows which entries an overlay made stale, and reads the indexes of early writers. In an
    /// RQ index, it also estimates distances by what it found in the partitions before.
    pub(super) async fn open(
        ranker: &BatchRanker,
        column: &str,
        name: &str,
    ) -> Result<Option<Self>> {
        let (dataset, uri) = (&ranker.reader.dataset, ranker.reader.dataset.uri());
        let has_overlays = dataset.fragments().iter().any(|it| !it.overlays.is_empty());
        let Some(nprobes) = ranker.search.nprobes.filter(|_| !has_overlays) else {
            return Ok(None);
        };
        let live = RoaringBitmap::from_iter(dataset.fragments().iter().map(|it| it.id as u32));
        let (mut segments, mut unindexed) = (Vec::new(), live.clone());
        for stored in dataset.load_indices_by_name(name).await.at(uri)? {
            let Some(covered) = &stored.fragment_bitmap else {
                return Ok(None);
            };
            if covered.is_disjoint(&live) {
                continue;
            }
            unindexed -= covered;
            let index = dataset.open_vector_index(column, &stored.uuid, &NoOpMetricsCollector);
            let index = index.await.at(uri)?;
            if !index.supports_prepared_partition_search()
                || index.sub_index_type().1 == QuantizationType::Rabit
            {
                return Ok(None);
            }
            let candidates = ranker.candidates.clone().map(|ids| {
                Box::new(Candidates(RowAddrMask::from_allowed(ids.into()))) as Box<dyn FilterLoader>
            });
            let filter = DatasetPreFilter::new(Arc::clone(dataset), &[stored], candidates);
            segments.push(Segment {
                index,
                filter: Arc::new(filter),
                table: uri.into(),
            });
        }
        Ok(Some(Self {
            segments,
            nprobes,
            unindexed,
        }))
    }

    /// The ids of the `k` nearest rows of each query, by the index's distances.
    pub(super) async fn search(
        &self,
        ranker: &BatchRanker,
        queries: &VectorQueries,
        k: usize,
    ) -> Result<Vec<Ranking>> {
        let mut searches = Vec::new();
        for vector in &queries.vectors {
            searches.push(self.query(&ranker.search, queries, vector, k)?);
        }
        let searches: Arc<[Query]> = searches.into();
        let mut nearest = vec![TopK::new(k, &ranker.search); searches.len()];
        // Some of the tasks may be waiting for a partition to be read.
        let tasks = 2 * ranker.tasks();
        for segment in &self.segments {
            let mut work = Vec::new();
            for first in (0..searches.len()).step_by(GROUP) {
                work.push(segment.clone().pick(Arc::clone(&searches), first).boxed());
            }
            let mut probes: Vec<Probe> = in_parallel(work, tasks).try_concat().await?;
            probes.sort_by_key(|probe| probe.partition);

            let mut work = Vec::new();
            for group in probes.chunks(GROUP) {
                let searches = Arc::clone(&searches);
                work.push(segment.clone().probe(searches, group.to_vec()).boxed());
            }
            let mut groups = in_parallel(work, tasks);
            while let Some(group) = groups.try_next().await? {
                for (query, rows) in group {
                    for (row_id, distance) in rows {
                        nearest[query].add(row_id, distance);
                    }
                }
            }
        }
        Ok(nearest.into_iter().map(TopK::finish).collect())
    }

    /// What Lance's scanner would give the index.
    fn query(
        &self,
        search: &Search,
        queries: &VectorQueries,
        vector: &ArrayRef,
        k: usize,
    ) -> Result<Query> {
        let key = match queries.distance {
            DistanceType::Cosine => normalize_arrow(vector.as_ref())?.0,
            _ => Arc::clone(vector),
        };
        Ok(Query {
            column: queries.column.field.name().clone(),
            key,
            k,
            lower_bound: search.lower_bound,
            upper_bound: search.upper_bound,
            minimum_nprobes: self.nprobes,
            maximum_nprobes: Some(self.nprobes),
            search_effort: 0.5,
            ef: search.ef.map(|ef| ef.max(k)),
            refine_factor: None,
            metric_type: Some(queries.distance),
            use_index: true,
            query_parallelism: DEFAULT_QUERY_PARALLELISM,
            dist_q_c: 0.0,
            approx_mode: Default::default(),
        })
    }
}

impl Segment {
    /// The nearest partitions of the group of queries that starts at `first`.
    async fn pick(self, queries: Arc<[Query]>, first: usize) -> Result<Vec<Probe>> {
        let mut probes = Vec::new();
        for (at, query) in queries.iter().enumerate().skip(first).take(GROUP) {
            let (partitions, distances) = self.index.find_partitions(query).at(&*self.table)?;
            let nearest = partitions.values().iter().zip(distances.values());
            probes.extend(nearest.map(|(partition, distance)| Probe {
                partition: *partition,
                query: at,
                centroid_distance: *distance,
            }));
        }
        Ok(probes)
    }

    /// The query of each probe, with the ids of its nearest rows in that partition.
    async fn probe(
        self,
        queries: Arc<[Query]>,
        probes: Vec<Probe>,
    ) -> Result<Vec<(usize, Ranking)>> {
        let (index, metrics, mut found) = (&self.index, &NoOpMetricsCollector, Vec::new());
        for probe in probes {
            let query = Query {
                dist_q_c: probe.centroid_distance,
                ..queries[probe.query].clone()
            };
            let (partition, filter) = (probe.partition as usize, Arc::clone(&self.filter));
            let loaded = index.prepare_partition_search(partition, &query, filter, metrics);
            let loaded = loaded.await.at(&*self.table)?;
            let rows = index.search_prepared_partition(loaded, metrics);
            let mut nearest = Ranking::new();
            add_scored_ids(&rows.at(&*self.table)?, DISTANCE, &mut nearest)?;
            found.push((probe.query, nearest));
            tokio::task::consume_budget().await;
        }
        Ok(found)
    }
}
