//! The row count, size and column bounds that a scan reports to the optimizer.
//!
//! DataFusion 54 misuses bounds, even inexact ones. `project_statistics` casts them along with
//! their column, though `'10' < '9'`. `FilterExec` narrows them by interval arithmetic that rounds
//! wrongly, takes a column whose bounds meet for a constant, and so drops sorts. A scan therefore
//! reports bounds only where `rules::column_bounds` has found neither above it. Elsewhere it gives
//! the number of values between them, from which joins are estimated equally well.

use arrow::datatypes::DataType;
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, ScalarValue, Statistics};

use super::plan::ScanPlan;
use super::width::mean_width;
use crate::stats::{Bound, Zone};

/// Days since 1970 whose text has a four-digit year, and so sorts as they do.
const FOUR_DIGIT_YEARS: std::ops::RangeInclusive<Bound> =
    Bound::Int(-719_162)..=Bound::Int(2_932_896);

pub(super) fn of(plan: &ScanPlan, reports_bounds: bool) -> Statistics {
    let fragments = &plan.access.0;
    let summaries: Vec<_> = (0..plan.columns.len())
        .map(|column| plan.summary(column, fragments))
        .collect();
    let (mut live, mut is_counted, mut has_deletions) = (0.0, plan.all_rows_match, false);
    for fragment in fragments {
        let size = plan.sizes[fragment.position];
        live += fragment.rows() as f64 * f64::from(size.rows - size.deleted) / f64::from(size.rows);
        has_deletions |= size.deleted > 0;
        is_counted &= size.deleted == 0 || plan.is_whole(fragment);
    }
    if !plan.all_rows_match && plan.indexes.is_empty() {
        live = (live
            * plan
                .predicate()
                .selectivity(&|column| summaries[column].as_ref()))
        .max(1.0);
    }
    let rows = (live.round() as usize).min(plan.spec.limit.unwrap_or(usize::MAX));
    let num_rows = if is_counted {
        Precision::Exact(rows)
    } else {
        Precision::Inexact(rows)
    };

    let columns = plan.spec.output.iter().map(|column| {
        let field = &plan.spec.columns[*column].field;
        let mut statistics = ColumnStatistics::new_unknown();
        let width = mean_width(plan, *column);
        statistics.byte_size = Precision::Inexact(rows.saturating_mul(width));
        if let Some(summary) = &summaries[*column] {
            let is_exact = is_counted && !has_deletions && summary.rows == rows as u64;
            statistics.null_count = match summary.nulls {
                nulls if is_exact || nulls == 0 => Precision::Exact(nulls as usize),
                nulls => {
                    Precision::Inexact((nulls as f64 / summary.rows as f64 * rows as f64) as usize)
                }
            };
            if let Some((min, max, are_values)) = bounds(summary, field.data_type()) {
                let is_exact = is_exact && are_values;
                if is_exact && (reports_bounds || survives_casts(summary, field.data_type())) {
                    statistics.min_value = Precision::Exact(min);
                    statistics.max_value = Precision::Exact(max);
                } else if reports_bounds {
                    statistics.min_value = Precision::Inexact(min);
                    statistics.max_value = Precision::Inexact(max);
                } else {
                    statistics.distinct_count = Precision::Inexact(max_distinct(summary).min(rows));
                }
            }
        } else if !field.is_nullable() {
            statistics.null_count = Precision::Exact(0);
        }
        statistics
    });
    let column_statistics: Vec<_> = columns.collect();
    let bytes = column_statistics
        .iter()
        .filter_map(|column| column.byte_size.get_value());
    let total_byte_size =
        Precision::Inexact(bytes.fold(0, |total: usize, bytes| total.saturating_add(*bytes)));
    Statistics {
        num_rows,
        total_byte_size,
        column_statistics,
    }
}

/// The least and greatest value, and whether `min` and `max` would return just these.
fn bounds(summary: &Zone, data_type: &DataType) -> Option<(ScalarValue, ScalarValue, bool)> {
    let min_max = summary.min_max.as_ref()?;
    let (min, max) = (
        min_max.min.to_scalar(data_type)?,
        min_max.max.to_scalar(data_type)?,
    );
    // DataFusion's interval arithmetic has no place for NaN or infinity.
    let is_finite = |value: &ScalarValue| match value.cast_to(&DataType::Float64) {
        Ok(ScalarValue::Float64(Some(value))) => value.is_finite(),
        _ => false,
    };
    // Counting the values between bounds overflows if they span all 64-bit integers, as those of a
    // UNION could with just one of these.
    let is_extreme =
        min_max.min == Bound::Int(i64::MIN.into()) || min_max.max == Bound::Int(u64::MAX.into());
    let is_plain = !is_extreme && !matches!(data_type, DataType::Dictionary(..));
    (is_plain && (!data_type.is_floating() || (is_finite(&min) && is_finite(&max)))).then_some((
        min,
        max,
        min_max.exact,
    ))
}

/// An upper bound on the number of different values, NULL aside.
fn max_distinct(summary: &Zone) -> usize {
    let values = u128::from(summary.rows.saturating_sub(summary.nulls));
    let range = match summary
        .min_max
        .as_ref()
        .map(|found| (&found.min, &found.max))
    {
        Some((Bound::Int(min), Bound::Int(max))) => max.abs_diff(*min).saturating_add(1),
        _ => values,
    };
    usize::try_from(range.min(values)).unwrap_or(usize::MAX)
}

/// Whether every cast of these values keeps their order.
fn survives_casts(summary: &Zone, data_type: &DataType) -> bool {
    summary
        .min_max
        .as_ref()
        .is_some_and(|found| match data_type {
            DataType::Boolean => true,
            DataType::Date32 => {
                FOUR_DIGIT_YEARS.contains(&found.min) && FOUR_DIGIT_YEARS.contains(&found.max)
            }
            _ => found.min == found.max,
        })
}
