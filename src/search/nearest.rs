//! Finds the nearest vectors: with Lance's index, or by computing the distance of each candidate.

use arrow::array::{ArrayRef, AsArray, Float64Array};
use arrow::datatypes::{DataType, Field, Float32Type};
use datafusion::common::{internal_err, plan_err};
use datafusion::error::Result;
use futures::TryStreamExt;
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::pb::VectorIndexDetails;
use lance_index::vector::flat::compute_distance;
use lance_linalg::distance::DistanceType;
use roaring::RoaringTreemap;

use super::rank::{Ranker, Ranking};
use super::read::addresses_of;
use super::{DISTANCE, Query, vector_shape};
use crate::error::At;
use crate::scan::ScanColumn;

/// Bounds the memory that the addresses of many candidates take.
const MAX_ROWS_PER_READ: usize = 1 << 20;

/// The `k` rows of `query.column` that are nearest to `query.value`, nearest first.
pub(super) async fn nearest(ranker: &Ranker<'_>, query: &Query<Vec<f64>>) -> Result<Ranking> {
    let (search, column) = (ranker.search, query.column.as_str());
    let (element, _) = vector_shape(ranker.dataset().schema(), column)?;
    let of_index = index_distance(ranker, column).await?;
    let distance = search.distance_type()?.or(of_index);
    let distance = distance.unwrap_or(match element {
        DataType::UInt8 => DistanceType::Hamming,
        _ => DistanceType::L2,
    });
    if let Some(other) = of_index.filter(|other| search.fast_search && *other != distance) {
        return plan_err!(
            "fast_search reads only the index, whose distance_type is {other}, not {distance}"
        );
    }
    let nearest = Nearest {
        ranker,
        column,
        vector: arrow::compute::cast(&Float64Array::from(query.value.clone()), &element)?,
        distance,
        uses_index: search.use_index && of_index == Some(distance),
    };

    let Some(candidates) = ranker.candidates.filter(|_| !search.fast_search) else {
        return nearest.through_lance().await;
    };
    // Without an index, Lance would read the vectors of the other rows too.
    if nearest.uses_index && candidates.len() > ranker.k as u64 {
        let found = nearest.through_lance().await?;
        // The partitions that were probed may hold too few of the candidates.
        if found.len() >= ranker.k {
            return Ok(found);
        }
    }
    nearest.among(candidates).await
}

/// The distance of the vector index on `column`, if there is one.
async fn index_distance(ranker: &Ranker<'_>, column: &str) -> Result<Option<DistanceType>> {
    let dataset = ranker.dataset();
    let field = dataset.schema().field(column).map(|field| &field.id);
    let indexes = dataset.load_indices().await.at(dataset.uri())?;
    for index in indexes.iter() {
        let details = index.index_details.as_ref();
        if index.fields.first() != field
            || details.is_some_and(|details| !details.type_url.ends_with("VectorIndexDetails"))
        {
            continue;
        }
        // Early writers recorded no details.
        let details = details.filter(|details| !details.value.is_empty());
        if let Some(Ok(details)) = details.map(|details| details.to_msg::<VectorIndexDetails>()) {
            return Ok(Some(details.metric_type().into()));
        }
        let opened = dataset.open_vector_index(column, &index.uuid, &NoOpMetricsCollector);
        return Ok(Some(opened.await.at(dataset.uri())?.metric_type()));
    }
    Ok(None)
}

struct Nearest<'a> {
    ranker: &'a Ranker<'a>,
    column: &'a str,
    vector: ArrayRef,
    distance: DistanceType,
    uses_index: bool,
}

impl Nearest<'_> {
    async fn through_lance(&self) -> Result<Ranking> {
        let (ranker, search) = (self.ranker, self.ranker.search);
        // Lance allocates for this many times `k` rows.
        let factor = search.refine_factor.filter(|_| self.uses_index);
        let factor = factor.map(|factor| factor.min(ranker.rows.div_ceil(ranker.k)));
        // Refine with our scan, which reads scattered vectors faster. That needs a larger `k`, and
        // without `nprobes` Lance would then probe more partitions.
        let own_factor = factor.filter(|_| search.nprobes.is_some());

        let k = ranker.k.saturating_mul(own_factor.unwrap_or(1));
        let factor = factor.filter(|_| own_factor.is_none());
        let mut found = self.through_scanner(k, factor).await?;

        // When it runs short of candidates, Lance 14.0.2's `ANNIvfSubIndexExec` returns the rest of
        // the prefilter's rows at an infinite distance.
        if own_factor.is_some() || found.iter().any(|(_, distance)| distance.is_infinite()) {
            let addresses = found.drain(..).map(|(address, _)| address).collect();
            self.add_distances(addresses, &mut found).await?;
        }
        keep_nearest(&mut found, ranker.k);
        Ok(found)
    }

    async fn through_scanner(&self, k: usize, refine_factor: Option<usize>) -> Result<Ranking> {
        let mut scanner = self.ranker.scanner();
        scanner
            .nearest(self.column, &self.vector, k)
            .at(self.ranker.dataset().uri())?
            .use_index(self.uses_index)
            .distance_metric(self.distance);
        if let Some(nprobes) = self.ranker.search.nprobes {
            scanner.nprobes(nprobes);
        }
        if let Some(factor) = refine_factor {
            scanner.refine(factor as u32);
        }
        self.ranker.run(scanner, DISTANCE).await
    }

    async fn among(&self, row_ids: &RoaringTreemap) -> Result<Ranking> {
        let (mut row_ids, mut found) = (row_ids.iter(), Vec::new());
        loop {
            let some: Vec<u64> = row_ids.by_ref().take(MAX_ROWS_PER_READ).collect();
            if some.is_empty() {
                return Ok(found);
            }
            let addresses = self.ranker.reader.addresses(some).await?;
            self.add_distances(addresses, &mut found).await?;
            keep_nearest(&mut found, self.ranker.k);
        }
    }

    /// Adds the exact distance of each row at `addresses` that has one to `found`.
    async fn add_distances(&self, addresses: Vec<u64>, found: &mut Ranking) -> Result<()> {
        const NAME: &str = "vector";
        let (schema, uri) = (self.ranker.dataset().schema(), self.ranker.dataset().uri());
        let field = schema.field(self.column);
        let path = field.and_then(|field| schema.field_ancestry_by_id(field.id));
        let (Some(field), Some(path)) = (field, path) else {
            return internal_err!("column {} has gone", self.column);
        };
        let column = ScanColumn {
            path: path.iter().map(|field| field.name.clone()).collect(),
            field: Field::new(NAME, field.data_type(), true).into(),
        };
        let mut batches = self.ranker.reader.scan(vec![column], addresses).await?;
        while let Some(rows) = batches.try_next().await? {
            let measured = compute_distance(self.vector.clone(), self.distance, NAME, rows.clone());
            let measured = measured.await.at(uri)?;
            let distances = measured.column_by_name(DISTANCE);
            let Some(distances) = distances.and_then(|all| all.as_primitive_opt::<Float32Type>())
            else {
                return internal_err!("Lance computed no distances");
            };
            let rows = addresses_of(&rows).iter().zip(distances);
            let rows = rows.filter_map(|(address, distance)| Some((*address, distance?)));
            found.extend(rows.filter(|(_, distance)| !distance.is_nan()));
        }
        Ok(())
    }
}

fn keep_nearest(rows: &mut Ranking, k: usize) {
    let order = |a: &(u64, f32), b: &(u64, f32)| a.1.total_cmp(&b.1).then(a.0.cmp(&b.0));
    if rows.len() > k {
        rows.select_nth_unstable_by(k, order);
        rows.truncate(k);
    }
    rows.sort_unstable_by(order);
}
