//! Estimates how many bytes a column takes in memory, which decides the build side of a join.

use arrow::datatypes::DataType;
use lance_core::datatypes::Field as LanceField;
use lance_table::format::DataFile;

use super::plan::ScanPlan;

/// A string's view, or a list's offset and validity.
const VALUE_OVERHEAD: u64 = 16;
/// Files are compressed, so their size tells little about values that are shorter than this.
const MIN_WIDTH_FROM_FILE: u64 = 32;

/// The mean bytes of one of the scan's values of `column`.
pub(super) fn mean_width(plan: &ScanPlan, column: usize) -> usize {
    let fixed = fixed_width(plan.spec.columns[column].field.data_type());
    let width = fixed.unwrap_or_else(|| {
        let fragments = plan.access.0.iter();
        let bytes = fragments.map(|fragment| {
            u128::from(width_in_fragment(plan, column, fragment.position))
                * u128::from(fragment.rows())
        });
        (bytes.sum::<u128>() / u128::from(plan.access.rows().max(1))) as u64
    });
    usize::try_from(width).unwrap_or(usize::MAX)
}

/// About the bytes that it takes to write a value of `column` in the fragment at `position`.
pub(super) fn stored_width(plan: &ScanPlan, column: usize, position: usize) -> u64 {
    let zone = plan.stats(column, position).and_then(|stats| stats.whole());
    match fixed_width(plan.spec.columns[column].field.data_type()) {
        Some(width) => width,
        None if zone.is_some_and(|zone| !zone.has_values()) => 1,
        None => width_in_fragment(plan, column, position),
    }
}

/// From the column's statistics if they have its size, and otherwise from its data files.
fn width_in_fragment(plan: &ScanPlan, column: usize, position: usize) -> u64 {
    let rows = u64::from(plan.sizes[position].rows.max(1));
    if let Some(stats) = plan
        .stats(column, position)
        .filter(|stats| stats.value_bytes > 0)
    {
        return (stats.value_bytes / rows).saturating_add(VALUE_OVERHEAD);
    }
    let Some(stored) = plan.columns[column].stored() else {
        return MIN_WIDTH_FROM_FILE;
    };
    let files = plan.fragment(position).files.iter();
    let own = files.filter(|file| stored.family.iter().any(|id| file.fields.contains(id)));
    own.map(|file| variable_width(plan, file, rows))
        .fold(MIN_WIDTH_FROM_FILE, u64::max)
}

/// The bytes of a row of `file` that its fixed-width columns leave, shared equally by the others.
fn variable_width(plan: &ScanPlan, file: &DataFile, rows: u64) -> u64 {
    let mut left = file.file_size_bytes.get().map_or(0, u64::from) / rows;
    let mut variable_columns = 0;
    let fields = plan.dataset.schema().fields.iter();
    for field in fields.filter(|field| is_in(field, file)) {
        match fixed_width(&field.data_type()) {
            Some(width) => left = left.saturating_sub(width),
            None => variable_columns += 1,
        }
    }
    left / u64::max(variable_columns, 1)
}

fn is_in(field: &LanceField, file: &DataFile) -> bool {
    file.fields.contains(&field.id) || field.children.iter().any(|child| is_in(child, file))
}

fn fixed_width(data_type: &DataType) -> Option<u64> {
    match data_type {
        DataType::Null | DataType::Boolean => Some(1),
        DataType::FixedSizeBinary(bytes) => u64::try_from(*bytes).ok(),
        DataType::FixedSizeList(item, items) => {
            fixed_width(item.data_type())?.checked_mul(u64::try_from(*items).ok()?)
        }
        DataType::Struct(fields) => fields.iter().try_fold(0, |total: u64, field| {
            total.checked_add(fixed_width(field.data_type())?)
        }),
        other => other.primitive_width().map(|width| width as u64),
    }
}
