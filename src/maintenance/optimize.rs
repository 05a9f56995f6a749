//! OPTIMIZE: chooses which fragments are rewritten together.
//!
//! Only fragments of one partition and bucket are joined, and only those that the same indexes
//! cover. Rows are concatenated and not sorted, so on a sorted table fragments that do not
//! overlap are joined in the order of their keys.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::datatypes::{UInt32Type, UInt64Type};
use arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::{Column, Result, not_impl_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr;
use futures::TryStreamExt;
use lance::Dataset;
use lance::dataset::optimize::{CompactionMetrics, CompactionOptions};
use lance_core::ROW_ADDR;
use lance_table::format::Fragment;

use super::check::check_files;
use super::clone::indexes::copy_inherited;
use super::cluster::{Clustering, cluster};
use super::compaction::{Group, compact};
use super::copy::RowCopier;
use super::coverage::Coverage;
use super::indexes::drop_old_values;
use super::selection::selected_fragments;
use crate::error::Error;
use crate::options::{parsed, positive};
use crate::scan::ScanSource;
use crate::table::{Layout, fragment_sizes, has_narrow_dictionary, max_file_bytes};
use crate::transaction::{Target, latest_of_same_table};

/// How often groups are chosen, if other writers keep changing some of them.
const ROUNDS: usize = 3;

/// The options that have a meaning when rows are clustered.
const CLUSTERING_OPTIONS: [&str; 2] = ["target_rows_per_fragment", "max_bytes_per_file"];

/// What an OPTIMIZE asks for.
pub(crate) struct Optimization {
    /// Only fragments with a row for which this is true are rewritten.
    pub(crate) filter: Option<Expr>,
    pub(crate) clustering: Option<Clustering>,
    pub(crate) options: HashMap<String, String>,
}

/// A fragment that is small, or has many deleted rows.
struct Candidate<'a> {
    fragment: &'a Fragment,
    rows: usize,
    /// Worth rewriting even alone.
    has_many_deletions: bool,
    /// Candidates with no other fragment between them share this number.
    stretch: usize,
    keys: LayoutBounds,
}

/// What a fragment's rows hold in the layout's columns, in Arrow's row format.
#[derive(Default, Clone)]
struct LayoutBounds {
    partition: Option<Bounds>,
    order: Option<Bounds>,
    bucket: Option<u32>,
}

type Bounds = (Vec<u8>, Vec<u8>);

/// Compacts or clusters the table, which must have been opened at its latest version, and returns one
/// row that counts what was removed and added.
pub(crate) async fn optimize(
    state: &SessionState,
    source: &ScanSource,
    request: &Optimization,
) -> Result<RecordBatch> {
    source.table().check_writable()?;
    let mut dataset = Arc::clone(source.table().opened());
    let mut metrics = CompactionMetrics::default();
    for round in 1..=ROUNDS {
        match Box::pin(optimize_once(state, source, &dataset, request)).await {
            Ok((committed, is_complete)) => {
                metrics += committed;
                if is_complete {
                    break;
                }
            }
            Err(error) if !Error::is_conflict(&error) || round == ROUNDS => return Err(error),
            Err(_) => {}
        }
        dataset = latest_of_same_table(&dataset).await?;
    }
    let count = |count: usize| Arc::new(UInt64Array::from(vec![count as u64])) as ArrayRef;
    Ok(RecordBatch::try_from_iter([
        ("fragments_removed", count(metrics.fragments_removed)),
        ("fragments_added", count(metrics.fragments_added)),
        ("files_removed", count(metrics.files_removed)),
        ("files_added", count(metrics.files_added)),
    ])?)
}

/// Returns what was committed, and whether that was all that had been planned.
async fn optimize_once(
    state: &SessionState,
    source: &ScanSource,
    dataset: &Arc<Dataset>,
    request: &Optimization,
) -> Result<(CompactionMetrics, bool)> {
    let target = Target::for_change(Arc::clone(dataset), &source.options(state), true).await?;
    let mut fields = target.schema().fields().iter();
    if let Some(field) = fields.find(|field| has_narrow_dictionary(field.data_type())) {
        return not_impl_err!(
            "OPTIMIZE could make column \"{}\" unreadable, as its dictionary has keys of fewer than \
             32 bits; copy the table with CREATE OR REPLACE TABLE instead",
            field.name()
        );
    }
    let options = compaction_options(&request.options, &target, state)?;
    let (table, filter) = (source.pinned_to(dataset), request.filter.as_ref());
    if let Some(clustering) = &request.clustering {
        let given = request.options.keys();
        if let Some(key) = given
            .filter(|key| !CLUSTERING_OPTIONS.contains(&key.as_str()))
            .min()
        {
            return plan_err!("option '{key}' does not apply with ORDER BY or ZORDER BY");
        }
        return match Box::pin(cluster(state, table, filter, clustering, &options)).await {
            Ok(metrics) => Ok((metrics, true)),
            Err(error) => Err(target.explain(error).await),
        };
    }
    if !options.defer_index_remap && Box::pin(copy_inherited(&target, dataset)).await? {
        return Ok((CompactionMetrics::default(), false));
    }
    if options.defer_index_remap && dataset.manifest.uses_stable_row_ids() {
        return plan_err!(
            "defer_index_remap cannot be used on a table with stable row ids: release builds of \
             Lance could not open the result"
        );
    }
    let planned = async {
        let coverage = Coverage::of(dataset, &options).await?;
        let selected = selected_fragments(state, table, filter).await?;
        let selected = HashSet::from_iter(selected.iter().map(|fragment| fragment.id));
        let mut candidates = candidates(dataset, &selected, &options, &coverage).await?;
        if *target.layout() != Layout::default() && !candidates.is_empty() {
            read_keys(state, source, dataset, &target, &mut candidates).await?;
        }
        let groups = groups(dataset, target.layout(), candidates, &options, &coverage);
        // The new files get new checksums, which would hide the damage.
        if source.options(state).verify_checksums {
            let copied = Vec::from_iter(groups.iter().flat_map(|group| group.fragments.clone()));
            check_files(dataset, &copied, &[]).await?;
        }
        let copier = RowCopier::new(state, source, dataset, &target, &coverage, &options);
        Ok((groups, copier))
    };
    let planned: Result<(Vec<Group>, _)> = planned.await;
    match planned {
        Ok((groups, _)) if groups.is_empty() => Ok((CompactionMetrics::default(), true)),
        Ok((groups, copier)) => match drop_old_values(dataset, &source.options(state)).await? {
            // The indexes now cover other fragments, so the groups are chosen again.
            true => Ok((CompactionMetrics::default(), false)),
            false => compact(&target, dataset, &groups, &options, copier.as_ref()).await,
        },
        Err(error) => Err(target.explain(error).await),
    }
}

fn compaction_options(
    given: &HashMap<String, String>,
    target: &Target,
    state: &SessionState,
) -> Result<CompactionOptions> {
    let mut options = CompactionOptions {
        target_rows_per_fragment: target.settings().max_rows_per_file,
        num_threads: Some(state.config().target_partitions().max(1)),
        ..CompactionOptions::default()
    };
    for (key, value) in given {
        let flag = || parsed::<bool>(key, &value.to_ascii_lowercase(), "true or false");
        match key.as_str() {
            "target_rows_per_fragment" => {
                options.target_rows_per_fragment = positive(key, value)?.min(1 << 31)
            }
            "max_rows_per_group" => options.max_rows_per_group = positive(key, value)?,
            "max_bytes_per_file" => options.max_bytes_per_file = Some(positive(key, value)?),
            "batch_size" => options.batch_size = Some(positive(key, value)?.min(1 << 20)),
            "num_threads" => options.num_threads = Some(positive(key, value)?),
            "materialize_deletions" => options.materialize_deletions = flag()?,
            "defer_index_remap" => options.defer_index_remap = flag()?,
            "materialize_deletions_threshold" => {
                match parsed(key, value, "a fraction from 0 to 1")? {
                    fraction @ 0.0..=1.0 => options.materialize_deletions_threshold = fraction,
                    _ => {
                        return plan_err!(
                            "option '{key}' takes a fraction from 0 to 1, not '{value}'"
                        );
                    }
                }
            }
            _ => {
                return plan_err!(
                    "unknown option '{key}' for OPTIMIZE; the options are target_rows_per_fragment, \
                     max_rows_per_group, max_bytes_per_file, batch_size, num_threads, \
                     materialize_deletions, materialize_deletions_threshold and defer_index_remap"
                );
            }
        }
    }
    let wanted = options
        .max_bytes_per_file
        .unwrap_or(target.params.max_bytes_per_file);
    options.max_bytes_per_file = Some(max_file_bytes(&target.location.store, wanted));
    Ok(options)
}

async fn candidates<'a>(
    dataset: &'a Arc<Dataset>,
    selected: &HashSet<u64>,
    options: &CompactionOptions,
    coverage: &Coverage,
) -> Result<Vec<Candidate<'a>>> {
    let (mut candidates, mut stretch) = (vec![], 0);
    for (fragment, size) in dataset
        .fragments()
        .iter()
        .zip(fragment_sizes(dataset).await?)
    {
        let (physical, rows) = (size.rows as usize, (size.rows - size.deleted) as usize);
        let deleted = (physical - rows) as f32 / physical.max(1) as f32;
        let has_many_deletions =
            options.materialize_deletions && deleted > options.materialize_deletions_threshold;
        let is_wanted = has_many_deletions || physical < options.target_rows_per_fragment;
        if is_wanted && selected.contains(&fragment.id) && coverage.can_move(fragment) {
            candidates.push(Candidate {
                fragment,
                rows,
                has_many_deletions,
                stretch,
                keys: LayoutBounds::default(),
            });
        } else {
            stretch += 1;
        }
    }
    Ok(candidates)
}

/// Reads the keys from the rows themselves, since other tools append without regard to the layout.
async fn read_keys(
    state: &SessionState,
    source: &ScanSource,
    dataset: &Arc<Dataset>,
    target: &Target,
    candidates: &mut [Candidate<'_>],
) -> Result<()> {
    let ids = Vec::from_iter(candidates.iter().map(|candidate| candidate.fragment.id));
    let pinned = source
        .pinned_to(dataset)
        .with_fragments(ids)
        .with_system_columns(&[ROW_ADDR])?;
    let (layout, columns) = target.layout().projected();
    let names = columns
        .iter()
        .map(|column| target.schema().field(*column).name().as_str());
    let names = names
        .chain([ROW_ADDR])
        .map(|name| Expr::Column(Column::new_unqualified(name)));
    let mut batches = pinned.query(state, names.collect(), None).await?;
    let mut found: HashMap<u64, LayoutBounds> = HashMap::new();
    while let Some(batch) = batches.try_next().await? {
        let partition_keys = layout.keys(&batch)?;
        let buckets = partition_keys.first().filter(|_| layout.bucket.is_some());
        let buckets = buckets.and_then(|buckets| buckets.as_primitive_opt::<UInt32Type>());
        let partitions = to_rows(partition_keys.iter().map(|key| (key, Default::default())))?;
        let orders = to_rows(
            layout
                .order
                .iter()
                .map(|(column, options)| (batch.column(*column), *options)),
        )?;
        let addresses = batch
            .column(columns.len())
            .as_primitive::<UInt64Type>()
            .values();
        let mut start = 0;
        for run in addresses.chunk_by(|left, right| left >> 32 == right >> 32) {
            let (keys, rows) = (
                found.entry(run[0] >> 32).or_default(),
                start..start + run.len(),
            );
            keys.bucket = buckets.map(|buckets| buckets.value(start));
            widen(&mut keys.partition, partitions.as_ref(), rows.clone());
            widen(&mut keys.order, orders.as_ref(), rows);
            start += run.len();
        }
    }
    for candidate in candidates {
        candidate.keys = found.remove(&candidate.fragment.id).unwrap_or_default();
    }
    Ok(())
}

fn to_rows<'a>(
    columns: impl Iterator<Item = (&'a ArrayRef, arrow::compute::SortOptions)>,
) -> Result<Option<Rows>> {
    let field = |(array, options): (&ArrayRef, _)| {
        (
            SortField::new_with_options(array.data_type().clone(), options),
            Arc::clone(array),
        )
    };
    let (fields, arrays): (Vec<_>, Vec<_>) = columns.map(field).unzip();
    if fields.is_empty() || !RowConverter::supports_fields(&fields) {
        return Ok(None);
    }
    Ok(Some(RowConverter::new(fields)?.convert_columns(&arrays)?))
}

fn widen(bounds: &mut Option<Bounds>, keys: Option<&Rows>, rows: std::ops::Range<usize>) {
    for key in keys
        .into_iter()
        .flat_map(|keys| rows.clone().map(|row| keys.row(row).data()))
    {
        let (least, greatest) = bounds.get_or_insert_with(|| (key.to_vec(), key.to_vec()));
        if key < least.as_slice() {
            key.clone_into(least);
        } else if key > greatest.as_slice() {
            key.clone_into(greatest);
        }
    }
}

fn groups(
    dataset: &Dataset,
    layout: &Layout,
    candidates: Vec<Candidate<'_>>,
    options: &CompactionOptions,
    coverage: &Coverage,
) -> Vec<Group> {
    let mut alike = BTreeMap::<_, Vec<Candidate<'_>>>::new();
    for mut candidate in candidates {
        let covered = coverage.segments_over(candidate.fragment);
        let partition = match candidate.keys.partition.take() {
            Some((least, greatest)) if least == greatest => Some(least),
            // Fragments that mix partitions are joined only with each other.
            Some(_) => {
                candidate.keys.bucket = None;
                None
            }
            // A key that cannot be compared might be any partition's.
            None if layout.is_partitioned() => Some(candidate.fragment.id.to_le_bytes().into()),
            None => None,
        };
        let stretch = if layout.is_partitioned() {
            0
        } else {
            candidate.stretch
        };
        alike
            .entry((stretch, partition, covered))
            .or_default()
            .push(candidate);
    }
    // Lance moves indexes and row ids on the premise that rows keep their order.
    let may_reorder = !coverage.has_indexes
        && !dataset.manifest.uses_stable_row_ids()
        && !options.defer_index_remap;
    let mut chains: Vec<_> = alike
        .into_values()
        .flat_map(|alike| ordered_chains(alike, may_reorder))
        .collect();
    chains.sort_by_key(|chain| chain.iter().map(|candidate| candidate.fragment.id).min());
    let mut groups = vec![];
    for chain in &chains {
        let mut rows = 0;
        let fills_a_fragment = |candidate: &Candidate<'_>| {
            rows += candidate.rows;
            rows >= options.target_rows_per_fragment && std::mem::take(&mut rows) > 0
        };
        for group in chain.split_inclusive(fills_a_fragment) {
            if group.len() > 1 || group[0].has_many_deletions {
                let fragments = group.iter().map(|candidate| candidate.fragment.clone());
                groups.push(Group {
                    fragments: fragments.collect(),
                    bucket: group[0].keys.bucket,
                });
            }
        }
    }
    groups
}

/// Arranges `candidates` in lists that stay sorted when joined, unless some of them overlap.
fn ordered_chains(
    mut candidates: Vec<Candidate<'_>>,
    may_reorder: bool,
) -> Vec<Vec<Candidate<'_>>> {
    let mut bounds: Vec<_> = candidates
        .iter()
        .filter_map(|candidate| candidate.keys.order.as_ref())
        .collect();
    bounds.sort();
    if bounds.len() < candidates.len() || bounds.windows(2).any(|pair| pair[0].1 > pair[1].0) {
        return vec![candidates];
    }
    if may_reorder {
        candidates.sort_by(|left, right| left.keys.order.cmp(&right.keys.order));
    }
    let mut chains: Vec<Vec<Candidate<'_>>> = vec![];
    for candidate in candidates {
        let precedes = |last: &Candidate<'_>| last.keys.order <= candidate.keys.order;
        match chains
            .iter_mut()
            .find(|chain| chain.last().is_some_and(precedes))
        {
            Some(chain) => chain.push(candidate),
            None => chains.push(vec![candidate]),
        }
    }
    chains
}
