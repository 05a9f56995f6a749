//! Finds the nearest vectors: with Lance's index, or by computing the distance of each candidate.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, FixedSizeListArray, Float64Array};
use arrow::datatypes::{DataType, Field, Float32Type};
use datafusion::common::{internal_err, plan_err};
use datafusion::error::Result;
use futures::TryStreamExt;
use lance::dataset::scanner::DEFAULT_XTR_OVERFETCH;
use lance_index::vector::flat::compute_distance;
use lance_linalg::distance::DistanceType;
use roaring::RoaringTreemap;

use super::rank::{Ranker, Ranking};
use super::read::addresses_of;
use super::{DISTANCE, Search, VectorQuery, is_multivector, vector_shape};
use crate::error::At;
use crate::table::VectorIndex;

/// Bounds the memory that the addresses of many candidates take.
pub(super) const MAX_ROWS_PER_READ: usize = 1 << 20;

/// The `k` rows of `query.column` that are nearest to `query.value`, nearest first.
pub(super) async fn nearest(ranker: &Ranker<'_>, query: &VectorQuery) -> Result<Ranking> {
    let (search, column) = (ranker.search, query.column.as_str());
    let (element, dimension) = vector_shape(ranker.dataset().schema(), column)?;
    let index = VectorIndex::of(ranker.dataset(), column).await?;
    let of_index = index.map(|index| index.distance);
    let distance = distance_of(search, of_index, &element)?;
    if let Some(other) = of_index.filter(|other| search.fast_search && *other != distance) {
        return plan_err!(
            "fast_search reads only the index, whose distance_type is {other}, not {distance}"
        );
    }
    let is_multivector = is_multivector(ranker.dataset().schema(), column);
    // The index knows the distances of single vectors, so it cannot skip rows by their sum.
    let must_scan = is_multivector && search.lower_bound.is_some();
    if must_scan && search.fast_search {
        return plan_err!(
            "fast_search reads only the index, which has no lower_bound for a multivector column"
        );
    }
    let nearest = Nearest {
        ranker,
        column,
        vector: arrow::compute::cast(&Float64Array::from(query.value.clone()), &element)?,
        distance,
        uses_index: search.use_index && of_index == Some(distance) && !must_scan,
        multivector_dimension: is_multivector.then_some(dimension),
        upper_bound: search.upper_bound,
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
        // Or else it was the bound that left too few.
        if search.upper_bound.is_some() {
            let unbounded = Nearest {
                upper_bound: None,
                ..nearest.clone()
            };
            if unbounded.through_lance().await?.len() >= ranker.k {
                return Ok(found);
            }
        }
    }
    nearest.among(candidates).await
}

/// The distance that `search` names, or else that of the index, or else the usual one.
pub(super) fn distance_of(
    search: &Search,
    of_index: Option<DistanceType>,
    element: &DataType,
) -> Result<DistanceType> {
    let usual = match element {
        DataType::UInt8 => DistanceType::Hamming,
        _ => DistanceType::L2,
    };
    Ok(search.distance_type()?.or(of_index).unwrap_or(usual))
}

#[derive(Clone)]
struct Nearest<'a> {
    ranker: &'a Ranker<'a>,
    column: &'a str,
    /// The numbers of the query's vectors, one after the other.
    vector: ArrayRef,
    distance: DistanceType,
    uses_index: bool,
    multivector_dimension: Option<usize>,
    upper_bound: Option<f32>,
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
        self.keep_best(&mut found);
        Ok(found)
    }

    fn keep_best(&self, found: &mut Ranking) {
        let lower_bound = self.ranker.search.lower_bound;
        found.retain(|(_, distance)| is_within(*distance, lower_bound, self.upper_bound));
        keep_nearest(found, self.ranker.k);
    }

    async fn through_scanner(&self, k: usize, refine_factor: Option<usize>) -> Result<Ranking> {
        let (mut scanner, search) = (self.ranker.scanner(), self.ranker.search);
        let mut query = Arc::clone(&self.vector);
        // How many times `k` rows Lance asks each partition for.
        let mut factor = refine_factor.unwrap_or(1);
        if let Some(dimension) = self.multivector_dimension {
            let item = Arc::new(Field::new_list_field(query.data_type().clone(), true));
            query = Arc::new(FixedSizeListArray::try_new(
                item,
                dimension as i32,
                query,
                None,
            )?);
            factor = *DEFAULT_XTR_OVERFETCH as usize;
        }
        scanner
            .nearest(self.column, &query, k)
            .at(self.ranker.dataset().uri())?
            .use_index(self.uses_index)
            .distance_metric(self.distance);
        // Lance 14.0.2's `Scanner::multivec_ann` would apply the bounds to each vector alone.
        if self.multivector_dimension.is_none() || !self.uses_index {
            scanner.distance_range(search.lower_bound, self.upper_bound);
        }
        if let Some(ef) = search.ef {
            scanner.ef(ef.max(k.saturating_mul(factor)));
        }
        if let Some(nprobes) = search.nprobes {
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
            self.keep_best(&mut found);
        }
    }

    /// Adds the exact distance of each row at `addresses` that has one to `found`.
    async fn add_distances(&self, addresses: Vec<u64>, found: &mut Ranking) -> Result<()> {
        const NAME: &str = "vector";
        let uri = self.ranker.dataset().uri();
        let mut column = self.ranker.reader.column(self.column)?;
        column.field = Arc::new(column.field.as_ref().clone().with_name(NAME));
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

/// As in Lance, a row may lie on the lower bound but not on the upper one.
pub(super) fn is_within(distance: f32, lower: Option<f32>, upper: Option<f32>) -> bool {
    lower.is_none_or(|lower| distance >= lower) && upper.is_none_or(|upper| distance < upper)
}

pub(super) fn keep_nearest(rows: &mut Ranking, k: usize) {
    let order = |a: &(u64, f32), b: &(u64, f32)| a.1.total_cmp(&b.1).then(a.0.cmp(&b.0));
    if rows.len() > k {
        rows.select_nth_unstable_by(k, order);
        rows.truncate(k);
    }
    rows.sort_unstable_by(order);
}
