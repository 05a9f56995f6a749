//! Ranks the rows of a table for a batch of queries.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, FixedSizeListArray, Float32Array, Float64Array, RecordBatch,
};
use arrow::datatypes::DataType;
use datafusion::common::internal_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use lance_linalg::distance::DistanceType;
use roaring::RoaringTreemap;

use super::probe::OpenIndex;
use super::{exact, indexed};
use crate::scan::ScanColumn;
use crate::search::Search;
use crate::search::nearest::distance_of;
use crate::search::rank::{Hit, Ranking, rank};
use crate::search::read::RowReader;
use crate::table::VectorIndex;

/// What all queries of one join share.
pub(super) struct BatchRanker {
    pub(super) reader: RowReader,
    /// The options of every query.
    pub(super) search: Search,
    /// The ids of the rows that the prefilter lets through.
    pub(super) candidates: Option<RoaringTreemap>,
}

/// Query vectors for a column that has one vector in each row.
pub(super) struct VectorQueries {
    pub(super) column: ScanColumn,
    pub(super) distance: DistanceType,
    /// Each has the type of the column's items.
    pub(super) vectors: Vec<ArrayRef>,
}

impl VectorQueries {
    /// The queries with these numbers.
    pub(super) fn select(&self, numbers: &[usize]) -> Self {
        let vectors = numbers.iter().map(|at| Arc::clone(&self.vectors[*at]));
        Self {
            column: self.column.clone(),
            distance: self.distance,
            vectors: vectors.collect(),
        }
    }

    /// The vectors of `rows`, which were read for `self.column`.
    pub(super) fn vectors_in<'a>(&self, rows: &'a RecordBatch) -> Result<&'a FixedSizeListArray> {
        let vectors = rows.columns().first();
        let vectors = vectors.and_then(|vectors| vectors.as_fixed_size_list_opt());
        let name = self.column.field.name();
        vectors.ok_or_else(|| internal_datafusion_err!("column {name} holds no vectors"))
    }

    /// The distance from one query to each of `rows`, as a single search computes it.
    pub(super) fn distances(
        &self,
        query: usize,
        rows: &FixedSizeListArray,
    ) -> Result<Arc<Float32Array>> {
        Ok(self.distance.arrow_batch_func()(
            self.vectors[query].as_ref(),
            rows,
        )?)
    }
}

impl BatchRanker {
    /// How many tasks share the work.
    pub(super) fn tasks(&self) -> usize {
        self.reader.task.session_config().target_partitions().max(1)
    }

    /// The best rows for each of `searches`, best first.
    pub(super) async fn rank(self: Arc<Self>, searches: Vec<Search>) -> Result<Vec<Vec<Hit>>> {
        if searches.is_empty() {
            return Ok(Vec::new());
        }
        if let Some(rankings) = self.rank_together(&searches).await? {
            let hit = |(address, distance)| Hit {
                address,
                scores: [Some(distance), None, None],
            };
            let hits = |ranking: Ranking| ranking.into_iter().map(hit).collect();
            return Ok(rankings.into_iter().map(hits).collect());
        }
        let mut work = Vec::new();
        for search in searches {
            let this = Arc::clone(&self);
            work.push(
                async move { rank(&this.reader, &search, this.candidates.as_ref()).await }.boxed(),
            );
        }
        // A search waits for Lance's threads much of the time.
        in_parallel(work, 2 * self.tasks()).try_collect().await
    }

    /// `None` if the searches can share no work.
    async fn rank_together(&self, searches: &[Search]) -> Result<Option<Vec<Ranking>>> {
        let (search, dataset) = (&self.search, &self.reader.dataset);
        let (Some(template), None) = (&search.vector, &search.text) else {
            return Ok(None);
        };
        let column = self.reader.column(&template.column)?;
        let DataType::FixedSizeList(item, _) = column.field.data_type().clone() else {
            return Ok(None);
        };
        let index = VectorIndex::of(dataset, &template.column).await?;
        let of_index = index.as_ref().map(|index| index.distance);
        let distance = distance_of(search, of_index, item.data_type())?;
        let takes_all = !search.fast_search
            && (self.candidates.as_ref()).is_some_and(|ids| ids.len() <= search.k as u64);
        let index = index.filter(|it| search.use_index && it.distance == distance && !takes_all);
        let index = match index {
            // If too few rows are found, a single search tries again to learn which is the cause.
            Some(_) if self.candidates.is_some() && search.upper_bound.is_some() => {
                return Ok(None);
            }
            Some(index) => match OpenIndex::open(self, &template.column, &index.name).await? {
                None => return Ok(None),
                opened => opened,
            },
            None if search.fast_search => return Ok(None),
            None => None,
        };

        let mut vectors = Vec::new();
        for query in searches.iter().filter_map(|search| search.vector.as_ref()) {
            let numbers = Float64Array::from(query.value.clone());
            vectors.push(arrow::compute::cast(&numbers, item.data_type())?);
        }
        let queries = Arc::new(VectorQueries {
            column,
            distance,
            vectors,
        });
        let rankings = match index {
            Some(index) => indexed::nearest(self, &index, &queries).boxed().await?,
            None => exact::nearest(self, &queries, None).boxed().await?,
        };
        Ok(Some(rankings))
    }
}

/// Runs each of `work` as a task, at most `limit` at a time. The results keep their order.
pub(super) fn in_parallel<T: Send + 'static>(
    work: Vec<BoxFuture<'static, Result<T>>>,
    limit: usize,
) -> BoxStream<'static, Result<T>> {
    let tasks = stream::iter(work).map(|work| async move {
        let joined = SpawnedTask::spawn(work).await;
        joined.map_err(|error| DataFusionError::ExecutionJoin(error.into()))?
    });
    tasks.buffered(limit).boxed()
}
