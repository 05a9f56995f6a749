//! The scan's line in `EXPLAIN`.

use std::fmt;

use datafusion::physical_expr::conjunction_opt;
use datafusion::physical_plan::{DisplayFormatType, PlanProperties};

use super::dynamic::{DynamicFilter, Origin};
use super::join_keys::KeyFilter;
use super::plan::ScanPlan;
use crate::error::without_credentials;

pub(super) fn write(
    plan: &ScanPlan,
    dynamic: &[DynamicFilter],
    key_filters: &[KeyFilter],
    properties: &PlanProperties,
    format: DisplayFormatType,
    f: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    let spec = &plan.spec;
    let list = |items: Vec<String>| format!("[{}]", items.join(", "));
    let name = |column: usize| spec.columns[column].field.name().clone();
    let columns = spec.output.iter().copied().map(name);
    let keys = Vec::from_iter(key_filters.iter().map(|filter| name(filter.column)));
    let used = dynamic
        .iter()
        .filter(|filter| filter.origin != Origin::Unknown);
    let dynamic: Vec<_> = used.map(|filter| filter.expr.to_string()).collect();
    let orders = properties.equivalence_properties().oeq_class();
    let items = [
        ("table", Some(without_credentials(plan.dataset.uri()))),
        ("version", Some(plan.dataset.version_id().to_string())),
        ("columns", Some(list(columns.collect()))),
        (
            "filter",
            conjunction_opt(spec.filters.iter().cloned()).map(|filter| filter.to_string()),
        ),
        (
            "dynamic_filters",
            (!dynamic.is_empty()).then(|| list(dynamic)),
        ),
        ("join_keys", (!keys.is_empty()).then(|| list(keys))),
        (
            "indexes",
            (!plan.indexes.is_empty()).then(|| list(plan.indexes.clone())),
        ),
        ("sample", plan.sample.map(|size| size.to_string())),
        ("limit", spec.limit.map(|limit| limit.to_string())),
        (
            "fragments",
            Some(format!("{}/{}", plan.access.0.len(), plan.sizes.len())),
        ),
        (
            "partitions",
            Some(properties.partitioning.partition_count().to_string()),
        ),
        ("order", orders.first().map(|order| format!("[{order}]"))),
    ];
    let items = items
        .into_iter()
        .filter_map(|(name, value)| Some(format!("{name}={}", value?)));
    let items: Vec<_> = items.collect();
    match format {
        DisplayFormatType::TreeRender => f.write_str(&items.join("\n")),
        DisplayFormatType::Default | DisplayFormatType::Verbose => {
            write!(f, "LanceScanExec: {}", items.join(", "))
        }
    }
}
