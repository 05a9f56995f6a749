//! `lance_versions`, `lance_history`, `lance_tags` and `lance_fragments`. Their columns are fixed,
//! so the table is looked up only when the query runs.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, ListArray, MapBuilder, RecordBatch, StringArray, StringBuilder, StructArray,
    TimestampNanosecondArray, UInt64Array,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use chrono::{DateTime, Utc};
use datafusion::catalog::{Session, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use lance::Dataset;
use lance::dataset::refs::MAIN_BRANCH;

use super::arguments::Arguments;
use super::session_state;
use crate::error::{At, without_credentials};
use crate::forward::forward_async;
use crate::sql::{expressions, stack_guard};
use crate::table::fragment_sizes;
use crate::{LanceTableProvider, TableVersion, catalog, history};

const UTC: &str = "+00:00";

#[derive(Clone, Copy, Debug)]
pub(super) enum Listing {
    Versions,
    History,
    Tags,
    Fragments,
}

impl Listing {
    pub(super) const ALL: [Self; 4] = [Self::Versions, Self::History, Self::Tags, Self::Fragments];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Versions => "lance_versions",
            Self::History => "lance_history",
            Self::Tags => "lance_tags",
            Self::Fragments => "lance_fragments",
        }
    }

    fn schema(self) -> SchemaRef {
        let number = |name| Field::new(name, DataType::UInt64, true);
        let time = |name| {
            Field::new(
                name,
                DataType::Timestamp(TimeUnit::Nanosecond, Some(UTC.into())),
                true,
            )
        };
        let list = |name, fields| {
            Field::new_list(
                name,
                Field::new_list_field(DataType::Struct(fields), true),
                true,
            )
        };
        Arc::new(Schema::new(match self {
            Self::Versions => vec![
                number("version"),
                time("timestamp"),
                number("num_rows"),
                number("num_fragments"),
            ],
            Self::History => vec![
                number("version"),
                time("timestamp"),
                Field::new("operation", DataType::Utf8, true),
                number("rows_added"),
                number("rows_removed"),
                Field::new_map(
                    "properties",
                    "entries",
                    Field::new("keys", DataType::Utf8, false),
                    Field::new("values", DataType::Utf8, true),
                    false,
                    true,
                ),
            ],
            Self::Tags => vec![
                Field::new("name", DataType::Utf8, true),
                number("version"),
                time("created_at"),
                Field::new("branch", DataType::Utf8, true),
            ],
            Self::Fragments => vec![
                number("fragment_id"),
                number("num_rows"),
                number("num_bytes"),
                list("row_ranges", range_fields()),
                list("bounds", bound_fields()),
            ],
        }))
    }
}

fn range_fields() -> Fields {
    ["start", "end"]
        .map(|name| Field::new(name, DataType::UInt64, true))
        .into_iter()
        .collect()
}

fn bound_fields() -> Fields {
    ["column", "min", "max"]
        .map(|name| Field::new(name, DataType::Utf8, true))
        .into_iter()
        .collect()
}

impl TableFunctionImpl for Listing {
    fn call_with_args(&self, call: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let parameters: &[_] = match self {
            Self::Fragments => &["table", "filter", "columns", "limit"],
            Self::Versions | Self::History | Self::Tags => &["table"],
        };
        let given = Arguments::bind(self.name(), parameters, 1, call.exprs())?;
        let state = session_state(call.session()).ok();
        let view = state.filter(|state| catalog::view_scope(state).is_some());
        Ok(Arc::new(ListingTable {
            view: view.cloned(),
            listing: *self,
            table: given.required_text("table")?,
            filter: given.text("filter")?,
            columns: given.texts("columns")?,
            limit: given.count("limit")?,
        }))
    }
}

/// The name of the table that `provider` lists, if it is one of these functions.
pub(in crate::sql) fn listed_table(provider: &dyn TableProvider) -> Option<String> {
    Some(provider.downcast_ref::<ListingTable>()?.table.clone())
}

struct ListingTable {
    /// In a persistent view, the session in which the table's name is to be looked up.
    view: Option<SessionState>,
    listing: Listing,
    table: String,
    filter: Option<String>,
    columns: Option<Vec<String>>,
    limit: Option<usize>,
}

impl std::fmt::Debug for ListingTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}({})",
            self.listing.name(),
            without_credentials(&self.table)
        )
    }
}

impl TableProvider for ListingTable {
    fn schema(&self) -> SchemaRef {
        self.listing.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    forward_async!(ListingTable::plan as scan<'a, 'b, 'c>(
        session: &'a dyn Session,
        projection: Option<&'b Vec<usize>>,
        filters: &'c [Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>>);
}

fn numbers(values: impl Iterator<Item = impl Into<Option<u64>>>) -> ArrayRef {
    Arc::new(values.map(Into::into).collect::<UInt64Array>())
}

fn texts(values: impl Iterator<Item = Option<String>>) -> ArrayRef {
    Arc::new(values.collect::<StringArray>())
}

fn times(values: impl Iterator<Item = Option<DateTime<Utc>>>) -> ArrayRef {
    let nanoseconds: TimestampNanosecondArray =
        values.map(|time| time?.timestamp_nanos_opt()).collect();
    Arc::new(nanoseconds.with_timezone(UTC))
}

fn lists(
    lengths: impl Iterator<Item = usize>,
    fields: Fields,
    columns: Vec<ArrayRef>,
) -> Result<ArrayRef> {
    let item = Field::new_list_field(DataType::Struct(fields.clone()), true);
    let items = Arc::new(StructArray::try_new(fields, columns, None)?);
    Ok(Arc::new(ListArray::try_new(
        item.into(),
        OffsetBuffer::from_lengths(lengths),
        items,
        None,
    )?))
}

async fn versions(dataset: &Dataset) -> Result<Vec<ArrayRef>> {
    let versions = dataset.versions().await.at(dataset.uri())?;
    let total = |key: &str| -> Vec<Option<u64>> {
        let texts = versions.iter().map(|version| version.metadata.get(key));
        texts.map(|text| text?.parse::<u64>().ok()).collect()
    };
    let (mut rows, fragments) = (total("total_rows"), total("total_fragments"));
    // The manifests of early writers, which come first, have no row counts or wrong ones.
    for (version, rows) in versions.iter().zip(&mut rows) {
        let old = Box::pin(dataset.checkout_version(version.version)).await;
        let old = Arc::new(old.at(dataset.uri())?);
        if old.manifest().writer_version.is_some() {
            break;
        }
        let sizes = fragment_sizes(&old).await?.into_iter();
        *rows = Some(sizes.map(|size| u64::from(size.rows - size.deleted)).sum());
    }
    Ok(vec![
        numbers(versions.iter().map(|version| version.version)),
        times(versions.iter().map(|version| Some(version.timestamp))),
        numbers(rows.into_iter()),
        numbers(fragments.into_iter()),
    ])
}

/// The result of `DESCRIBE HISTORY`.
pub(in crate::sql) async fn describe_history(
    dataset: &Arc<Dataset>,
    limit: Option<usize>,
) -> Result<RecordBatch> {
    let commits = Box::pin(history::commits(dataset, limit)).await?;
    let mut properties = MapBuilder::new(None, StringBuilder::new(), StringBuilder::new());
    for commit in &commits {
        for (key, value) in &commit.properties {
            properties.keys().append_value(key);
            properties.values().append_value(value);
        }
        properties.append(true)?;
    }
    let columns = vec![
        numbers(commits.iter().map(|commit| commit.version)),
        times(commits.iter().map(|commit| Some(commit.timestamp))),
        texts(commits.iter().map(|commit| commit.operation.clone())),
        numbers(commits.iter().map(|commit| commit.rows_added)),
        numbers(commits.iter().map(|commit| commit.rows_removed)),
        Arc::new(properties.finish()),
    ];
    Ok(RecordBatch::try_new(Listing::History.schema(), columns)?)
}

async fn tags(dataset: &Dataset) -> Result<Vec<ArrayRef>> {
    let mut tags = dataset.tags().fetch_tags().await.at(dataset.uri())?;
    tags.sort_by(|(a, _), (b, _)| a.cmp(b));
    Ok(vec![
        texts(tags.iter().map(|(name, _)| Some(name.clone()))),
        numbers(tags.iter().map(|(_, tag)| tag.version)),
        times(tags.iter().map(|(_, tag)| tag.created_at)),
        texts(
            (tags.iter())
                .map(|(_, tag)| Some(tag.branch.as_deref().unwrap_or(MAIN_BRANCH).to_owned())),
        ),
    ])
}

impl ListingTable {
    async fn plan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let state = session_state(session)?;
        let table =
            catalog::table_from_text(self.view.as_ref().unwrap_or(state), &self.table).await?;
        let columns = match self.listing {
            Listing::Versions => versions(table.table().opened()).await?,
            Listing::History => {
                let table = match table.table().is_pinned() {
                    true => table,
                    false => table.at_version(TableVersion::Latest).await?,
                };
                let rows = describe_history(table.table().opened(), limit).await?;
                rows.columns().to_vec()
            }
            Listing::Tags => tags(table.table().opened()).await?,
            Listing::Fragments => {
                // A level of an expression takes at least two characters.
                let depth = self.filter.as_ref().map_or(0, |filter| filter.len() / 2);
                stack_guard::on_stack(depth, Box::pin(self.fragments(state, &table))).await?
            }
        };
        let rows = RecordBatch::try_new(self.schema(), columns)?;
        Ok(MemorySourceConfig::try_new_exec(
            &[vec![rows]],
            self.schema(),
            projection.cloned(),
        )?)
    }

    async fn fragments(
        &self,
        state: &SessionState,
        table: &LanceTableProvider,
    ) -> Result<Vec<ArrayRef>> {
        let schema = table.schema();
        let filters = match &self.filter {
            Some(text) => split_conjunction_owned(expressions::from_text(
                state,
                text,
                &DFSchema::try_from(Arc::clone(&schema))?,
            )?),
            None => Vec::new(),
        };
        let position = |name: &String| schema.index_of(name);
        let projection = self
            .columns
            .as_ref()
            .map(|names| names.iter().map(position).collect::<Result<Vec<_>, _>>());
        let tasks = table
            .scan_tasks(
                state,
                projection.transpose()?.as_ref(),
                &filters,
                self.limit,
            )
            .await?;
        let tasks = tasks.tasks();

        let ranges = || tasks.iter().flat_map(|task| task.row_ranges());
        let ranges = vec![
            numbers(ranges().map(|range| range.start)),
            numbers(ranges().map(|range| range.end)),
        ];
        let bounds = || tasks.iter().flat_map(|task| task.bounds());
        let bounds = vec![
            texts(bounds().map(|(column, ..)| Some(column.clone()))),
            texts(bounds().map(|(_, min, _)| shown(min))),
            texts(bounds().map(|(.., max)| shown(max))),
        ];
        Ok(vec![
            numbers(tasks.iter().map(|task| task.fragment_id())),
            numbers(tasks.iter().map(|task| task.num_rows())),
            numbers(tasks.iter().map(|task| task.num_bytes())),
            lists(
                tasks.iter().map(|task| task.row_ranges().len()),
                range_fields(),
                ranges,
            )?,
            lists(
                tasks.iter().map(|task| task.bounds().len()),
                bound_fields(),
                bounds,
            )?,
        ])
    }
}

/// A bound as a query would print it.
fn shown(value: &ScalarValue) -> Option<String> {
    let array = value.to_array().ok().filter(|_| !value.is_null())?;
    arrow::util::display::array_value_to_string(&array, 0).ok()
}
