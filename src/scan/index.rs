//! Narrows an access plan with the dataset's scalar indexes.
//!
//! An index only proposes rows: the scan still evaluates every filter. It must not lose any, so it
//! is given only conditions that it is known to answer as DataFusion does, and it is trusted only
//! for fragments that it covers and that no overlay has changed.

use std::collections::{BTreeMap, HashMap};

use arrow::array::Array;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, lit};
use futures::FutureExt;
use futures::future::BoxFuture;
use lance::dataset::rowids::load_row_id_sequence;
use lance::index::DatasetIndexInternalExt;
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::scalar::expression::{ScalarIndexExpr, ScalarIndexSearch, apply_scalar_indices};
use lance_select::{RowAddrSelection, RowAddrTreeMap};
use lance_table::format::RowIdMeta;
use roaring::RoaringBitmap;

use super::access::AccessPlan;
use super::plan::ScanPlan;
use super::spec::columns_of;
use crate::stats::{Predicate, ZONE_ROWS};

/// Looking rows up is slower than scanning for them when it finds more than this share.
const MAX_SELECTIVITY: f64 = 0.05;

/// Candidate rows by the position of their fragment. A fragment that is missing may match anywhere.
type Candidates = HashMap<usize, RoaringBitmap>;

/// Returns the names of the indexes used. An index that cannot be read is left out.
pub(super) async fn narrow(
    plan: &ScanPlan,
    filters: &[Expr],
    access: &mut AccessPlan,
) -> Vec<String> {
    if plan.dataset.manifest.index_section.is_none() || access.rows() <= ZONE_ROWS.into() {
        return Vec::new();
    }
    let mut used = Vec::new();
    for condition in conditions(plan, filters) {
        let mut search = Search {
            plan,
            access,
            used: Vec::new(),
        };
        let found = std::panic::AssertUnwindSafe(search.condition(condition))
            .catch_unwind()
            .await;
        match found {
            Ok(Ok(candidates)) => {
                used.extend(search.used);
                access.narrow(|fragment| {
                    if let Some(rows) = candidates.get(&fragment.position) {
                        fragment.retain_rows(rows);
                    }
                });
            }
            Ok(Err(error)) => log::warn!("scanning without an index: {error}"),
            Err(_) => log::warn!("scanning without a damaged index"),
        }
    }
    used.sort();
    used.dedup();
    used
}

/// The filters that an index may be asked and that are worth asking, joined by column.
fn conditions(plan: &ScanPlan, filters: &[Expr]) -> Vec<Expr> {
    let mut by_columns = BTreeMap::<_, Vec<_>>::new();
    for condition in filters
        .iter()
        .flat_map(split_conjunction)
        .filter_map(|f| for_index(plan, f))
    {
        let mut names: Vec<_> = condition
            .column_refs()
            .iter()
            .map(|column| column.name.clone())
            .collect();
        names.sort();
        by_columns.entry(names).or_default().push(condition);
    }
    let selective = by_columns
        .into_iter()
        .filter(|(names, _)| !keeps_many(plan, names));
    selective
        .filter_map(|(_, conditions)| conjunction(conditions))
        .collect()
}

/// Whether statistics show that the filters on this one column keep a large share of the table.
fn keeps_many(plan: &ScanPlan, names: &[String]) -> bool {
    let Some(column) = plan
        .spec
        .columns
        .iter()
        .position(|column| column.path == names)
    else {
        return false;
    };
    let data_type = plan.spec.columns[column].field.data_type();
    let everything = AccessPlan::whole(&plan.sizes, |_| true);
    let Some(summary) = plan.summary(column, &everything.0) else {
        return false;
    };
    let schema = plan.spec.read_schema();
    let filters = plan
        .spec
        .filters
        .iter()
        .filter(|filter| columns_of(filter) == [column]);
    let predicate = Predicate::all(filters.map(|filter| Predicate::of(filter, &schema)));
    data_type.is_primitive() && predicate.selectivity(&|_| Some(&summary)) > MAX_SELECTIVITY
}

/// A condition in stored types that every row matching `filter` meets. Negations are left out
/// because indexes lose NULLs under them; floats because of NaN and -0.0; dictionaries because
/// zone maps misorder them.
fn for_index(plan: &ScanPlan, filter: &Expr) -> Option<Expr> {
    let stored_type = |expr: &Expr| {
        let field = plan
            .dataset
            .schema()
            .fields
            .iter()
            .find(|f| Some(&f.name) == expr.try_as_col().map(|c| &c.name))?;
        let is_plain = !field.is_blob() && !lance_arrow::json::has_json_fields(&field.into());
        Some(field.data_type())
            .filter(|data_type| is_plain && !matches!(data_type, DataType::Dictionary(..)))
    };
    let value_for = |column: &Expr, value: &Expr| {
        let (data_type, value) = (stored_type(column)?, value.as_literal()?);
        let is_exact = !data_type.is_floating() && !data_type.is_nested() && !value.is_null();
        let same_type = value.data_type() == data_type
            || (data_type.is_string() && value.data_type().is_string());
        (is_exact && same_type).then(|| value.cast_to(&data_type).ok().map(lit))?
    };
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::And => conjunction(
                [left, right]
                    .into_iter()
                    .filter_map(|side| for_index(plan, side)),
            ),
            Operator::Or => Some(for_index(plan, left)?.or(for_index(plan, right)?)),
            Operator::Eq | Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq => {
                let value = Box::new(value_for(left, right)?);
                Some(Expr::BinaryExpr(BinaryExpr::new(left.clone(), *op, value)))
            }
            _ => None,
        },
        Expr::InList(list) if !list.negated => {
            let values = list.list.iter().map(|value| value_for(&list.expr, value));
            Some(
                list.expr
                    .as_ref()
                    .clone()
                    .in_list(values.collect::<Option<_>>()?, false),
            )
        }
        Expr::Column(_) => Some(filter.clone().eq(value_for(filter, &lit(true))?)),
        Expr::IsNull(column) if !stored_type(column)?.is_nested() => Some(filter.clone()),
        Expr::Like(like)
            if !like.negated && !like.case_insensitive && like.escape_char.is_none() =>
        {
            let pattern = value_for(&like.expr, &like.pattern)?;
            let has_escape = pattern.as_literal()?.try_as_str()??.contains('\\');
            (!has_escape).then(|| like.expr.as_ref().clone().like(pattern))
        }
        Expr::ScalarFunction(call) => match (call.name(), &call.args[..]) {
            ("contains", [column, text]) => Some(
                call.func
                    .call(vec![column.clone(), value_for(column, text)?]),
            ),
            ("array_has" | "array_has_any" | "array_has_all", [column, labels]) => {
                let (DataType::List(item) | DataType::LargeList(item)) = stored_type(column)?
                else {
                    return None;
                };
                (!item.data_type().is_floating() && are_labels(labels.as_literal()?))
                    .then(|| filter.clone())
            }
            _ => None,
        },
        _ => None,
    }
}

fn are_labels(value: &ScalarValue) -> bool {
    match value {
        ScalarValue::List(list) => {
            !value.is_null() && !list.value(0).is_empty() && list.value(0).null_count() == 0
        }
        value => !value.is_null() && !value.data_type().is_nested(),
    }
}

struct Search<'a> {
    plan: &'a ScanPlan,
    access: &'a AccessPlan,
    used: Vec<String>,
}

impl Search<'_> {
    async fn condition(&mut self, condition: Expr) -> lance::Result<Candidates> {
        let indexes = self.plan.dataset.scalar_index_info().await?;
        match apply_scalar_indices(condition, &indexes)?.scalar_query {
            Some(query) => self.query(&query).await,
            None => Ok(Candidates::new()),
        }
    }

    fn query<'a>(
        &'a mut self,
        query: &'a ScalarIndexExpr,
    ) -> BoxFuture<'a, lance::Result<Candidates>> {
        async move {
            Ok(match query {
                ScalarIndexExpr::Query(search) => self.look_up(query, search).await?,
                ScalarIndexExpr::Not(_) => Candidates::new(),
                ScalarIndexExpr::And(left, right) => {
                    let mut both = self.query(left).await?;
                    for (position, rows) in self.query(right).await? {
                        both.entry(position)
                            .and_modify(|known| *known &= &rows)
                            .or_insert(rows);
                    }
                    both
                }
                ScalarIndexExpr::Or(left, right) => {
                    let (left, right) = (self.query(left).await?, self.query(right).await?);
                    let either = left
                        .into_iter()
                        .filter_map(|(at, rows)| Some((at, rows | right.get(&at)?)));
                    either.collect()
                }
            })
        }
        .boxed()
    }

    async fn look_up(
        &mut self,
        query: &ScalarIndexExpr,
        search: &ScalarIndexSearch,
    ) -> lance::Result<Candidates> {
        let dataset = self.plan.dataset.as_ref();
        let mut candidates = Candidates::new();
        let Some(covered) = &search.fragment_bitmap else {
            return Ok(candidates);
        };
        let found = query.evaluate(dataset, &NoOpMetricsCollector).await?.upper;
        let Some(allowed) = found.allow_list() else {
            return Ok(candidates);
        };
        for position in self.access.0.iter().map(|fragment| fragment.position) {
            let fragment = self.plan.fragment(position);
            if !covered.contains(fragment.id as u32) || !fragment.overlays.is_empty() {
                continue;
            }
            // Lance would read these row ids from a data file without verifying them.
            if self.plan.verifier.is_some()
                && matches!(fragment.row_id_meta, Some(RowIdMeta::Column))
            {
                continue;
            }
            let rows = if dataset.manifest.uses_stable_row_ids() {
                let ranges = load_row_id_sequence(dataset, fragment)
                    .await?
                    .mask_to_offset_ranges(&found);
                Some(ranges.into_iter().flatten().map(|row| row as u32).collect())
            } else {
                rows_in(allowed, fragment.id as u32)
            };
            candidates.extend(rows.map(|rows| (position, rows)));
        }
        self.used.push(search.index_name.clone());
        Ok(candidates)
    }
}

/// `None` for all of them.
fn rows_in(addresses: &RowAddrTreeMap, fragment_id: u32) -> Option<RoaringBitmap> {
    match addresses.get(&fragment_id) {
        None => Some(RoaringBitmap::new()),
        Some(RowAddrSelection::Partial(rows)) => Some(rows.clone()),
        Some(RowAddrSelection::Full) => None,
    }
}
