//! Narrows an access plan to the rows that a filter on `_rowid` or `_rowaddr` can match.
//!
//! Like an index, this only proposes rows: the scan still evaluates every filter.

use std::ops::Range;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, Operator};
use lance::dataset::rowids::load_row_id_sequence;
use lance_select::{RowAddrMask, RowAddrTreeMap};
use lance_table::format::{Fragment, RowIdMeta};

use super::access::AccessPlan;
use super::plan::ScanPlan;
use crate::error::At;
use crate::table::SystemColumn;

/// Sorted, disjoint ranges. They are wide enough for the successor of any literal.
type Ids = Vec<Range<i128>>;

pub(super) async fn narrow(
    plan: &ScanPlan,
    filters: &[Expr],
    access: &mut AccessPlan,
) -> Result<()> {
    for column in [SystemColumn::RowAddress, SystemColumn::RowId] {
        let name = column.name();
        let allowed = filters.iter().filter_map(|filter| allowed(filter, name));
        let Some(ids) = allowed.reduce(|a, b| both(&a, &b)) else {
            continue;
        };
        if plan.dataset.schema().field(name).is_some() {
            continue;
        }
        let is_stable =
            column == SystemColumn::RowId && plan.dataset.manifest.uses_stable_row_ids();
        for part in &mut access.0 {
            let fragment = plan.fragment(part.position);
            let rows = if !is_stable {
                let first = i128::from(fragment.id) << 32;
                let own = within(&ids, first..first + (1 << 32));
                own.map(|run| run.start - first..run.end - first).collect()
            } else if plan.verifier.is_some() && fragment.row_id_meta == Some(RowIdMeta::Column) {
                // Lance would read these row ids from a data file without verifying them.
                continue;
            } else {
                rows_with_stable_ids(plan, fragment, &ids).await?
            };
            let known = part.ranges.iter();
            let kept = known.flat_map(|known| within(&rows, known.start.into()..known.end.into()));
            part.ranges = kept.map(|run| run.start as u32..run.end as u32).collect();
        }
        access.0.retain(|part| !part.ranges.is_empty());
    }
    Ok(())
}

async fn rows_with_stable_ids(plan: &ScanPlan, fragment: &Fragment, ids: &Ids) -> Result<Ids> {
    let sequence = Box::pin(load_row_id_sequence(&plan.dataset, fragment)).await;
    let sequence = sequence.at(plan.dataset.uri())?;
    let Some(span) = sequence.row_id_range() else {
        return Ok(Ids::new());
    };
    let mut wanted = RowAddrTreeMap::new();
    for run in within(ids, i128::from(*span.start())..i128::from(*span.end()) + 1) {
        wanted.insert_range(run.start as u64..=(run.end - 1) as u64);
    }
    let rows = sequence.mask_to_offset_ranges(&RowAddrMask::from_allowed(wanted));
    let rows = rows.into_iter().map(|run| run.start.into()..run.end.into());
    Ok(either(rows.collect()))
}

/// The values of the column `name` for which `filter` may be true. `None` if any may do.
fn allowed(filter: &Expr, name: &str) -> Option<Ids> {
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::And => {
                let sides = [left, right].map(|side| allowed(side, name));
                sides.into_iter().flatten().reduce(|a, b| both(&a, &b))
            }
            Operator::Or => Some(either(
                [allowed(left, name)?, allowed(right, name)?].concat(),
            )),
            _ if is_column(left, name) => compared(*op, integer(right)?),
            _ if is_column(right, name) => compared(op.swap()?, integer(left)?),
            _ => None,
        },
        Expr::InList(list) if !list.negated && is_column(&list.expr, name) => {
            let ids = list.list.iter().map(|id| integer(id).map(|id| id..id + 1));
            ids.collect::<Option<_>>().map(either)
        }
        _ => None,
    }
}

fn compared(op: Operator, id: i128) -> Option<Ids> {
    let run = match op {
        Operator::Eq => id..id + 1,
        Operator::Lt => i128::MIN..id,
        Operator::LtEq => i128::MIN..id + 1,
        Operator::Gt => id + 1..i128::MAX,
        Operator::GtEq => id..i128::MAX,
        _ => return None,
    };
    Some(vec![run])
}

/// DataFusion compares an unsigned with a signed integer as decimals.
fn is_column(expr: &Expr, name: &str) -> bool {
    match expr {
        Expr::Column(column) => column.name == name,
        Expr::Cast(Cast { expr, field }) => {
            matches!(field.data_type(), DataType::Decimal128(20.., 0)) && is_column(expr, name)
        }
        _ => false,
    }
}

fn integer(expr: &Expr) -> Option<i128> {
    match expr.as_literal()? {
        ScalarValue::UInt64(Some(id)) => Some((*id).into()),
        // Every id compares with the bounds as it does with anything beyond them.
        ScalarValue::Decimal128(Some(id), _, 0) => Some((*id).clamp(-1, 1 << 64)),
        _ => None,
    }
}

/// The parts of `ids` that lie in `window`.
fn within(ids: &Ids, window: Range<i128>) -> impl Iterator<Item = Range<i128>> {
    let first = ids.partition_point(|run| run.end <= window.start);
    let touched = ids[first..].iter();
    let touched = touched.take_while(move |run| run.start < window.end);
    touched.map(move |run| run.start.max(window.start)..run.end.min(window.end))
}

fn both(a: &Ids, b: &Ids) -> Ids {
    a.iter().flat_map(|run| within(b, run.clone())).collect()
}

/// Sorts `runs` and joins those that touch.
fn either(mut runs: Vec<Range<i128>>) -> Ids {
    runs.retain(|run| !run.is_empty());
    runs.sort_unstable_by_key(|run| run.start);
    runs.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    runs
}
