//! Creates, lists, updates and drops Lance's indexes.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray, UInt64Array};
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use lance::Dataset;
use lance::index::DatasetIndexExt;
use lance_core::datatypes::format_field_path;
use lance_index::optimize::OptimizeOptions;

use super::options::StatementOptions;
use super::parse::CreateIndex;
use super::{expressions, index_kinds};
use crate::error::At;
use crate::write;

/// Whether the dataset has an index of that name. Lance's own bookkeeping does not count.
pub(super) async fn exists(dataset: &Dataset, name: &str) -> Result<bool> {
    let found = dataset.load_indices_by_name(name).await.at(dataset.uri())?;
    Ok(found
        .iter()
        .any(|index| !lance_index::is_system_index(index)))
}

pub(super) async fn create(
    state: &SessionState,
    dataset: &Dataset,
    index: CreateIndex,
) -> Result<()> {
    let path: Vec<String> = index
        .column
        .into_iter()
        .map(|part| expressions::name(state, part))
        .collect();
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
    let (columns, mut writable) = ([column.as_str()], write::durable(dataset).await?);
    let created = writable.create_index(
        &columns,
        index_type,
        Some(name),
        parameters.as_ref(),
        index.or_replace,
    );
    let context = || format!("cannot build an index of kind {kind} on '{column}'");
    created
        .await
        .at(dataset.uri())
        .map_err(|error| error.context(context()))?;
    sync_new_segments(dataset, &writable).await
}

pub(super) async fn drop(dataset: &Dataset, name: &str, if_exists: bool) -> Result<()> {
    match exists(dataset, name).await? {
        true => write::durable(dataset)
            .await?
            .drop_index(name)
            .await
            .at(dataset.uri()),
        false if if_exists => Ok(()),
        false => plan_err!("index '{name}' does not exist"),
    }
}

/// Adds the rows that were written since to one index, or to all.
pub(super) async fn optimize(
    dataset: &Dataset,
    name: Option<String>,
    mut options: StatementOptions,
) -> Result<()> {
    let mode = options.text("mode").map(|mode| mode.to_ascii_lowercase());
    options.finish("OPTIMIZE of an index")?;
    let mut how = match mode.as_deref() {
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
    if let Some(name) = name {
        if !exists(dataset, &name).await? {
            return plan_err!("index '{name}' does not exist");
        }
        how = how.index_names(vec![name]);
    }
    let mut writable = write::durable(dataset).await?;
    writable.optimize_indices(&how).await.at(dataset.uri())?;
    sync_new_segments(dataset, &writable).await
}

/// Flushes the local files of the index segments that were added since `before`.
async fn sync_new_segments(before: &Dataset, after: &Dataset) -> Result<()> {
    let uri = after.uri();
    if !after
        .object_store(None)
        .await
        .at(uri)?
        .has_direct_local_paths()
    {
        return Ok(());
    }
    let old = before.load_indices().await.at(uri)?;
    for segment in after.load_indices().await.at(uri)?.iter() {
        let has_files = segment.files.as_ref().is_none_or(|files| !files.is_empty());
        if has_files && old.iter().all(|old| old.uuid != segment.uuid) {
            let folder = after.indices_dir().join(segment.uuid.to_string());
            write::sync_contents(&folder)
                .await
                .map_err(lance::Error::from)
                .at(uri)?;
            write::sync_folders_above(&folder, 1)
                .await
                .map_err(lance::Error::from)
                .at(uri)?;
        }
    }
    Ok(())
}

pub(super) async fn show(dataset: &Dataset) -> Result<RecordBatch> {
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
