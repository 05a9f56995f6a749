//! Creates, lists, updates and drops Lance's indexes.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray, UInt64Array};
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use lance::Dataset;
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance_core::datatypes::format_field_path;
use lance_index::IndexType;
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::optimize::OptimizeOptions;
use lance_table::format::IndexMetadata;

use super::dry_run::DryRun;
use super::index_change::{DropIndex, NewSegments};
use super::index_kinds;
use super::stale_rows::{has_stale_rows, stale_indexes};
use crate::error::At;
use crate::options::{LanceOptions, StatementOptions};
use crate::transaction::{Target, WriteTransaction};

/// Whether the dataset has an index of that name. Lance's own bookkeeping does not count.
pub(crate) async fn exists(dataset: &Dataset, name: &str) -> Result<bool> {
    let found = dataset.load_indices_by_name(name).await.at(dataset.uri())?;
    Ok(found
        .iter()
        .any(|index| !lance_index::is_system_index(index)))
}

/// What `CREATE INDEX` asks for.
pub(crate) struct IndexDefinition {
    pub(crate) name: Option<String>,
    pub(crate) or_replace: bool,
    pub(crate) if_not_exists: bool,
    /// A column, then the fields inside it.
    pub(crate) column: Vec<String>,
    pub(crate) kind: Option<String>,
    pub(crate) options: StatementOptions,
}

pub(crate) async fn create(
    dataset: &Arc<Dataset>,
    session: &LanceOptions,
    index: IndexDefinition,
) -> Result<()> {
    let path = index.column;
    let column = format_field_path(&path.iter().map(String::as_str).collect::<Vec<_>>());
    if dataset.schema().field(&column).is_none() {
        return plan_err!("the table has no column '{}'", path.join("."));
    }
    let kind = index.kind.as_deref().unwrap_or("BTREE");
    let (index_type, parameters) =
        index_kinds::parameters(kind, dataset.schema(), &column, index.options)?;

    let name = index
        .name
        .unwrap_or_else(|| format!("{}_idx", path.join("_")));
    if name.is_empty() || name.starts_with("__lance") {
        return plan_err!("'{name}' cannot name an index");
    }
    if !index.or_replace && exists(dataset, &name).await? {
        return match index.if_not_exists {
            true => Ok(()),
            false => plan_err!("index '{name}' already exists"),
        };
    }
    let transaction = begin(dataset, session).await?;
    let staged = async {
        let (mut segments, mut run) = (
            NewSegments::on(dataset).await?,
            DryRun::on(dataset, None).await?,
        );
        let (columns, name, parameters) = ([column.as_str()], Some(name), parameters.as_ref());
        let created =
            run.dataset
                .create_index(&columns, index_type, name, parameters, index.or_replace);
        let context = || format!("cannot build an index of kind {kind} on '{column}'");
        created
            .await
            .at(dataset.uri())
            .map_err(|error| error.context(context()))?;
        segments.add(&run, transaction.staged_files()).await?;
        Ok(segments)
    };
    let staged = staged.await;
    transaction.commit(staged).await.map(|_| ())
}

async fn begin(dataset: &Arc<Dataset>, session: &LanceOptions) -> Result<WriteTransaction> {
    let target = Target::for_change(Arc::clone(dataset), session, true).await?;
    Ok(WriteTransaction::begin(&target))
}

pub(crate) async fn drop(
    dataset: &Arc<Dataset>,
    session: &LanceOptions,
    name: &str,
    if_exists: bool,
) -> Result<()> {
    match exists(dataset, name).await? {
        true => {
            let transaction = begin(dataset, session).await?;
            transaction.commit(Ok(DropIndex(name))).await.map(|_| ())
        }
        false if if_exists => Ok(()),
        false => plan_err!("index '{name}' does not exist"),
    }
}

/// Adds the rows that were written since to one index, or to all.
pub(crate) async fn optimize(
    dataset: &Arc<Dataset>,
    session: &LanceOptions,
    name: Option<String>,
    mut options: StatementOptions,
) -> Result<()> {
    let mode = options.text("mode").map(|mode| mode.to_ascii_lowercase());
    options.finish("OPTIMIZE of an index")?;
    let how = match mode.as_deref() {
        None => OptimizeOptions::new(),
        Some("append") => OptimizeOptions::append(),
        Some("merge") => {
            OptimizeOptions::merge(dataset.load_indices().await.at(dataset.uri())?.len())
        }
        Some("retrain") => OptimizeOptions::retrain(),
        Some(other) => {
            return plan_err!("option mode must be append, merge or retrain, not '{other}'");
        }
    };
    let uri = dataset.uri();
    let mut indexes = dataset.load_indices().await.at(uri)?.to_vec();
    indexes.retain(|index| {
        !lance_index::is_system_index(index) && name.as_ref().is_none_or(|name| index.name == *name)
    });
    if let Some(name) = name.filter(|_| indexes.is_empty()) {
        return plan_err!("index '{name}' does not exist");
    }
    indexes.sort_by(|a, b| a.name.cmp(&b.name));
    indexes.dedup_by(|a, b| a.name == b.name);

    let transaction = begin(dataset, session).await?;
    let staged = async {
        let (mut segments, mut names) = (NewSegments::on(dataset).await?, Vec::new());
        let mut stale = Vec::new();
        for index in indexes {
            let Some(column) = field_of_a_struct(dataset, &index) else {
                match has_stale_rows(dataset, &index.name).await? {
                    true => stale.push(index.name),
                    false => names.push(index.name),
                }
                continue;
            };
            let mut run = DryRun::on(dataset, None).await?;
            Box::pin(rebuild(&mut run.dataset, index, &column))
                .await
                .at(uri)?;
            segments.add(&run, transaction.staged_files()).await?;
        }
        let mut merge_all = OptimizeOptions::merge(dataset.load_indices().await.at(uri)?.len());
        merge_all.retrain = how.retrain;
        for (names, how) in [(names, how), (stale, merge_all)] {
            if names.is_empty() {
                continue;
            }
            let (mut run, how) = (DryRun::on(dataset, None).await?, how.index_names(names));
            run.dataset.optimize_indices(&how).await.at(uri)?;
            segments.add(&run, transaction.staged_files()).await?;
        }
        Ok(segments)
    };
    let staged = staged.await;
    transaction.commit(staged).await.map(|_| ())
}

/// Updates the indexes that hold old values of a rewritten column. False if there are none.
pub(super) async fn drop_old_values(
    dataset: &Arc<Dataset>,
    session: &LanceOptions,
) -> Result<bool> {
    let stale = stale_indexes(dataset).await?;
    for name in &stale {
        let (name, options) = (Some(name.clone()), StatementOptions::default());
        Box::pin(optimize(dataset, session, name, options)).await?;
    }
    Ok(!stale.is_empty())
}

/// The path of what `index` covers, if it is a scalar index on a field of a struct. When Lance starts
/// a new segment of such an index, it looks for the field among the top-level columns.
fn field_of_a_struct(dataset: &Dataset, index: &IndexMetadata) -> Option<String> {
    let (schema, id) = (dataset.schema(), *index.fields.first()?);
    let kind = &index.index_details.as_ref()?.type_url;
    let is_scalar =
        !kind.ends_with("VectorIndexDetails") && !kind.ends_with("InvertedIndexDetails");
    let is_nested = schema.fields.iter().all(|column| column.id != id);
    schema
        .field_path(id)
        .ok()
        .filter(|_| is_scalar && is_nested)
}

async fn rebuild(dataset: &mut Dataset, index: IndexMetadata, column: &str) -> lance::Result<()> {
    if dataset.unindexed_fragments(&index.name).await?.is_empty() {
        return Ok(());
    }
    let opened = dataset.open_scalar_index(column, &index.uuid, &NoOpMetricsCollector);
    let parameters = opened.await?.derive_index_params()?;
    let (columns, name) = ([column], Some(index.name));
    let created = dataset.create_index(&columns, IndexType::Scalar, name, &parameters, true);
    created.await?;
    Ok(())
}

pub(crate) async fn show(dataset: &Dataset) -> Result<RecordBatch> {
    let uri = dataset.uri();
    let mut indexes = dataset.describe_indices(None).await.at(uri)?;
    indexes.retain(|index| !index.metadata().iter().any(lance_index::is_system_index));
    indexes.sort_by(|a, b| a.name().cmp(b.name()));

    let mut live_rows = Vec::new();
    for fragment in dataset.get_fragments() {
        let id = u32::try_from(fragment.id())
            .map_err(|_| plan_datafusion_err!("fragment id {} is too large", fragment.id()))?;
        live_rows.push((id, fragment.count_rows(None).await.at(uri)? as u64));
    }
    let rows = |is_indexed: bool| -> ArrayRef {
        let counts = indexes.iter().map(|index| {
            let covered = index
                .metadata()
                .iter()
                .filter_map(|segment| segment.fragment_bitmap.as_ref());
            let counted = live_rows
                .iter()
                .filter(|(id, _)| covered.clone().any(|ids| ids.contains(*id)) == is_indexed);
            counted.map(|(_, rows)| rows).sum::<u64>()
        });
        Arc::new(UInt64Array::from_iter_values(counts))
    };
    let columns = indexes.iter().map(|index| {
        let field = i32::try_from(*index.field_ids().first()?).ok()?;
        let path = dataset.schema().field_ancestry_by_id(field)?;
        Some(
            path.iter()
                .map(|field| field.name.as_str())
                .collect::<Vec<_>>()
                .join("."),
        )
    });
    let kinds = indexes
        .iter()
        .map(|index| index_kinds::sql_name(index.index_type()));
    Ok(RecordBatch::try_from_iter([
        (
            "name",
            Arc::new(StringArray::from_iter_values(
                indexes.iter().map(|index| index.name()),
            )) as ArrayRef,
        ),
        ("kind", Arc::new(StringArray::from_iter_values(kinds))),
        ("column", Arc::new(columns.collect::<StringArray>())),
        ("indexed_rows", rows(true)),
        ("unindexed_rows", rows(false)),
    ])?)
}
