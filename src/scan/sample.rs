//! `TABLESAMPLE`: a scan of rows that are chosen at random before any of them is read.
//!
//! The live rows of the version are numbered in storage order, and the sample is a set of those
//! numbers. It depends only on the seed and on how many rows there are, so a filter applies after
//! it: the access plan keeps the rows that are in the sample and that pruning has left.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use lance::dataset::fragment::FileFragment;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use roaring::{RoaringBitmap, RoaringTreemap};

use super::access::AccessPlan;
use super::exec::LanceScanExec;
use super::plan::ScanPlan;
use super::source::ScanSource;
use crate::error::At;
use crate::forward::forward_async;

#[derive(Debug, Clone, Copy)]
pub(crate) enum SampleSize {
    /// From 0 to 100.
    Percent(f64),
    Rows(u64),
}

impl SampleSize {
    /// A share is rounded up or down at random, which gives each row exactly that probability.
    fn of(self, rows: u64, random: &mut StdRng) -> u64 {
        let wanted = match self {
            Self::Rows(count) => count,
            Self::Percent(percent) => {
                let exact = rows as f64 * percent / 100.0;
                exact as u64 + u64::from(random.random::<f64>() < exact.fract())
            }
        };
        wanted.min(rows)
    }
}

impl fmt::Display for SampleSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Percent(percent) => write!(f, "{percent} PERCENT"),
            Self::Rows(count) => write!(f, "{count} ROWS"),
        }
    }
}

/// A random part of a table's rows. It cannot be written to.
#[derive(Debug)]
pub(crate) struct SampledTable {
    source: ScanSource,
    size: SampleSize,
    seed: u64,
    is_repeatable: bool,
}

impl SampledTable {
    /// Without a seed, each query that reads the table gets another sample.
    pub(crate) fn new(source: ScanSource, size: SampleSize, seed: Option<u64>) -> Self {
        Self {
            source,
            size,
            seed: seed.unwrap_or_else(rand::random),
            is_repeatable: seed.is_some(),
        }
    }

    /// Tells this sample from the other samples of its table.
    pub(crate) fn label(&self) -> String {
        format!("{}, seed {}", self.size, self.seed)
    }

    /// A view or a prepared statement is planned many times, and a CTE once for each use. The start
    /// of the query differs between queries, and not within one.
    fn random(&self, session: &dyn Session) -> StdRng {
        let start = session.execution_props().query_execution_start_time;
        let start = start.filter(|_| !self.is_repeatable);
        let nanos = start.and_then(|start| start.timestamp_nanos_opt());
        StdRng::seed_from_u64(self.seed ^ nanos.unwrap_or(0) as u64)
    }

    async fn plan_scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        // The scan would apply a limit before the sample. DataFusion applies it again afterwards.
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut plan = self.source.plan(session, projection, filters, None).await?;
        plan.access = Arc::new(self.narrow(&plan, self.random(session)).await?);
        plan.sample = Some(self.size);
        Ok(Arc::new(LanceScanExec::for_session(plan, session)))
    }

    /// The rows of the plan's access that are in the sample.
    async fn narrow(&self, plan: &ScanPlan, mut random: StdRng) -> Result<AccessPlan> {
        // The number of each fragment's first live row, and then the number of all rows.
        let (mut starts, mut rows) = (Vec::with_capacity(plan.sizes.len() + 1), 0);
        for (position, size) in plan.sizes.iter().enumerate() {
            starts.push(rows);
            let id = plan.fragment(position).id as u32;
            if self.source.fragments().is_none_or(|ids| ids.contains(id)) {
                rows += u64::from(size.rows - size.deleted);
            }
        }
        starts.push(rows);

        let count = self.size.of(rows, &mut random);
        let chosen = choose(count, rows, &mut random);
        let mut chosen = chosen.iter().peekable();
        let mut kept = Vec::new();
        for fragment in &plan.access.0 {
            let (start, end) = (starts[fragment.position], starts[fragment.position + 1]);
            let mut numbers = Vec::new();
            while let Some(number) = chosen.next_if(|number| *number < end) {
                numbers.extend(number.checked_sub(start).map(|number| number as u32));
            }
            if numbers.is_empty() {
                continue;
            }
            let deleted = deleted_rows(plan, fragment.position).await?;
            let mut fragment = fragment.clone();
            fragment.retain_rows(&physical_rows(&numbers, &deleted));
            kept.extend((!fragment.ranges.is_empty()).then_some(fragment));
        }
        Ok(AccessPlan(kept))
    }
}

/// `count` of the numbers below `total`, each such set equally likely, by Floyd's algorithm.
/// `rand::seq::index::sample` can take four bytes for each of `total`, and this takes a bit.
fn choose(count: u64, total: u64, random: &mut StdRng) -> RoaringTreemap {
    let mut chosen = RoaringTreemap::new();
    if count > total - count {
        chosen.insert_range(0..total);
        return chosen - choose(total - count, total, random);
    }
    for last in total - count..total {
        if !chosen.insert(random.random_range(0..=last)) {
            chosen.insert(last);
        }
    }
    chosen
}

async fn deleted_rows(plan: &ScanPlan, position: usize) -> Result<RoaringBitmap> {
    let (dataset, stored) = (&plan.dataset, plan.fragment(position));
    let fragment = FileFragment::new(Arc::clone(dataset), stored.clone());
    let deleted = fragment.get_deletion_vector().await.at(dataset.uri())?;
    Ok(deleted.map_or_else(RoaringBitmap::new, |found| found.as_ref().into()))
}

/// Where a fragment stores the live rows with these ascending `numbers`.
fn physical_rows(numbers: &[u32], deleted: &RoaringBitmap) -> RoaringBitmap {
    let (mut deleted, mut skipped) = (deleted.iter().peekable(), 0_u32);
    let rows = numbers.iter().map(|number| {
        while deleted.next_if(|row| *row <= number + skipped).is_some() {
            skipped += 1;
        }
        number + skipped
    });
    rows.collect::<RoaringBitmap>()
}

impl TableProvider for SampledTable {
    fn schema(&self) -> SchemaRef {
        self.source.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        self.source.supports_filters_pushdown(filters)
    }

    forward_async!(SampledTable::plan_scan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}
