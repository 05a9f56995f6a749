//! Plans a scan of one version. It opens no data file, unless the manifest lacks row counts.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::plan_datafusion_err;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use lance::Dataset;
use lance_table::format::Fragment;
use roaring::RoaringBitmap;

use super::access::{AccessPlan, FragmentRanges};
use super::spec::{BLOB_SIZE, ScanSpec};
use super::{index, row_ids};
use crate::error::At;
use crate::format::checksum::Verifier;
use crate::format::decode::{MetadataCache, ReadColumn};
use crate::stats::{
    ChecksumCache, ColumnStats, Facts, FragmentStats, Outcomes, Predicate, StatsCache, Zone,
};
use crate::table::{FragmentSize, QueryGuard, StoredColumn, SystemColumn, fragment_sizes};

/// What the scans of one table keep between queries.
#[derive(Debug, Default)]
pub(crate) struct ScanCaches {
    stats: StatsCache,
    /// Apart from `stats`, which scans may have learned from damaged bytes.
    verified_stats: StatsCache,
    pub(crate) checksums: ChecksumCache,
    pub(super) metadata: Arc<MetadataCache>,
}

#[derive(Debug, Clone)]
pub(crate) struct ScanPlan {
    pub(crate) dataset: Arc<Dataset>,
    /// The version was asked for, so a write that reads it does not depend on later ones.
    pub(crate) is_pinned: bool,
    /// The table is on a local disk, not on an object store.
    pub(super) is_local: bool,
    pub(crate) query: QueryGuard,
    /// The filters as the provider got them. A change checks newer rows against them.
    pub(crate) logical_filters: Arc<[Expr]>,
    pub(crate) spec: ScanSpec,
    pub(crate) access: Arc<AccessPlan>,
    /// Statistics show that every row of `access` passes the filters.
    pub(crate) all_rows_match: bool,
    /// `access` is a sample, so reading more rows than it has would change the result.
    pub(crate) sample: Option<super::SampleSize>,
    /// The names of the indexes that narrowed `access`.
    pub(super) indexes: Vec<String>,
    /// Listed only if the options allow an approximate search.
    pub(crate) vector_indexes: Vec<crate::table::VectorIndex>,
    pub(super) sizes: Arc<[FragmentSize]>,
    pub(super) caches: Arc<ScanCaches>,
    /// Set if the scan verifies checksums.
    pub(super) verifier: Option<Arc<Verifier>>,
    /// One for each of `spec.columns`.
    pub(super) columns: Arc<[ReadColumn]>,
    /// By field id.
    stats: Arc<HashMap<i32, FragmentStats>>,
}

impl ScanPlan {
    /// `filters` are the logical form of the spec's, for the indexes.
    pub(crate) async fn new(
        dataset: Arc<Dataset>,
        caches: Arc<ScanCaches>,
        spec: ScanSpec,
        filters: &[Expr],
        fragment_ids: Option<&RoaringBitmap>,
    ) -> Result<Self> {
        let mut plan = Self::without_rows(dataset, caches, spec).await?;
        let mut access = AccessPlan::whole(&plan.sizes, |position| {
            fragment_ids.is_none_or(|ids| ids.contains(plan.fragment(position).id as u32))
        });
        if !plan.spec.filters.is_empty() {
            row_ids::narrow(&plan, filters, &mut access).await?;
            plan.all_rows_match = plan.prune(&mut access);
        }
        if !plan.all_rows_match && plan.spec.options.use_scalar_indexes {
            plan.indexes = index::narrow(&plan, filters, &mut access).await;
        }
        if let Some(limit) = plan.spec.limit.filter(|_| plan.all_rows_match) {
            access.keep_first(limit, &plan.sizes);
        }
        if plan.spec.options.approximate_search {
            plan.vector_indexes = Box::pin(crate::table::VectorIndex::all(&plan.dataset)).await?;
        }
        plan.access = Arc::new(access);
        Ok(plan)
    }

    /// A plan whose `access` is still to be filled in.
    pub(crate) async fn without_rows(
        dataset: Arc<Dataset>,
        caches: Arc<ScanCaches>,
        spec: ScanSpec,
    ) -> Result<Self> {
        let sizes = fragment_sizes(&dataset).await?;
        let columns = resolve(&dataset, &spec)?;
        let (verifier, stats_cache) = match spec.options.verify_checksums {
            true => (
                Some(caches.checksums.verifier(&dataset).await?),
                &caches.verified_stats,
            ),
            false => (None, &caches.stats),
        };
        let mut stats = HashMap::new();
        if spec.options.use_statistics {
            // With every field below a struct, since the optimizer may still pick one out.
            let tops = columns
                .iter()
                .filter_map(ReadColumn::stored)
                .filter(|column| column.path.len() == 1);
            let leaves: Vec<_> = tops
                .flat_map(|top| StoredColumn::leaves(&top.field))
                .collect();
            let loaded = stats_cache.load(&dataset, &sizes, &leaves).await;
            stats.extend(leaves.iter().map(|leaf| leaf.field.id).zip(loaded));
        }
        let store = dataset.object_store(None).await.at(dataset.uri())?;
        Ok(Self {
            all_rows_match: spec.filters.is_empty(),
            is_local: store.has_direct_local_paths(),
            dataset,
            is_pinned: false,
            query: QueryGuard::default(),
            logical_filters: Arc::default(),
            spec,
            access: Arc::default(),
            sample: None,
            indexes: Vec::new(),
            vector_indexes: Vec::new(),
            sizes: sizes.into(),
            caches,
            verifier,
            columns,
            stats: Arc::new(stats),
        })
    }

    /// Whether this version has every row of `access`, which came from another process.
    pub(crate) fn has_rows(&self, access: &AccessPlan) -> bool {
        access.0.iter().all(|fragment| {
            let (size, last) = (self.sizes.get(fragment.position), fragment.ranges.last());
            size.zip(last)
                .is_some_and(|(size, last)| last.end <= size.rows)
        })
    }

    /// The same rows for a spec that differs only in its columns.
    pub(super) fn with_columns_of(&self, spec: ScanSpec) -> Result<Self> {
        Ok(Self {
            columns: resolve(&self.dataset, &spec)?,
            spec,
            ..self.clone()
        })
    }

    pub(super) fn fragment(&self, position: usize) -> &Fragment {
        &self.dataset.fragments()[position]
    }

    /// The share of the fragment's data files that `rows` of its rows stand for.
    pub(super) fn bytes_of(&self, position: usize, rows: u64) -> u64 {
        let files = self.fragment(position).files.iter();
        let bytes: u128 = files
            .filter_map(|file| file.file_size_bytes.get())
            .map(|size| u128::from(size.get()))
            .sum();
        (bytes * u128::from(rows) / u128::from(self.sizes[position].rows.max(1))) as u64
    }

    pub(super) fn stats(&self, column: usize, position: usize) -> Option<&ColumnStats> {
        let field_id = self.columns.get(column)?.stored()?.field.id;
        self.stats.get(&field_id)?[position].as_deref()
    }

    /// What `predicate` can give in one zone of a fragment, or in all of it.
    pub(super) fn outcomes(
        &self,
        predicate: &Predicate,
        position: usize,
        zone: Option<u32>,
    ) -> Outcomes {
        predicate.outcomes(&|column| {
            let stats = self.stats(column, position)?;
            let zone = zone.map_or_else(|| stats.whole(), |zone| stats.zone(zone))?;
            Some(Facts {
                zone,
                bucket: stats.bucket,
            })
        })
    }

    /// `column` over the zones that `fragments` touch, if all of them are known.
    pub(super) fn summary(&self, column: usize, fragments: &[FragmentRanges]) -> Option<Zone> {
        let mut all = Zone::default();
        for fragment in fragments {
            let stats = self.stats(column, fragment.position)?;
            if self.is_whole(fragment) {
                all.include(stats.whole()?);
            } else {
                all.include(&Zone::union(
                    fragment.zones().into_iter().map(|zone| stats.zone(zone)),
                )?);
            }
        }
        Some(all)
    }

    pub(super) fn is_whole(&self, fragment: &FragmentRanges) -> bool {
        fragment.rows() == u64::from(self.sizes[fragment.position].rows)
    }

    pub(super) fn predicate(&self) -> Predicate {
        let schema = self.spec.read_schema();
        Predicate::all(
            self.spec
                .filters
                .iter()
                .map(|filter| Predicate::of(filter, &schema)),
        )
    }

    /// Drops the fragments and zones that cannot match. Returns whether all the others match whole.
    fn prune(&self, access: &mut AccessPlan) -> bool {
        let predicate = self.predicate();
        let mut all_match = true;
        access.narrow(|fragment| {
            let position = fragment.position;
            let whole = self.outcomes(&predicate, position, None);
            if !whole.may_be_true {
                fragment.ranges.clear();
            } else if !whole.is_always_true() {
                fragment.retain_zones(|zone| {
                    let outcomes = self.outcomes(&predicate, position, Some(zone));
                    all_match &= !outcomes.may_be_true || outcomes.is_always_true();
                    outcomes.may_be_true
                });
            }
        });
        all_match
    }
}

fn resolve(dataset: &Dataset, spec: &ScanSpec) -> Result<Arc<[ReadColumn]>> {
    let columns = spec.columns.iter().map(|column| {
        let field = Arc::clone(&column.field);
        if let [blob, part] = column.path.as_slice()
            && part == BLOB_SIZE
            && let Some(blob) = StoredColumn::find(dataset.schema(), std::slice::from_ref(blob))
        {
            return Ok(ReadColumn::BlobSize(blob.into(), field));
        }
        match StoredColumn::find(dataset.schema(), &column.path) {
            Some(stored) => Ok(ReadColumn::Stored(stored.into(), field)),
            None => match SystemColumn::named(&column.path.join(".")) {
                Some(system) => Ok(ReadColumn::System(system, field)),
                None => Err(plan_datafusion_err!(
                    "the table has no column \"{}\"",
                    field.name()
                )),
            },
        }
    });
    columns.collect()
}
