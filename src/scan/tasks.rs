//! A scan's access plan, for engines that schedule their own work.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::error::Result;
use lance::dataset::fragment::FileFragment;

use super::access::FragmentRanges;
use super::plan::ScanPlan;
use crate::error::At;

/// The fragments that a scan would read in one version.
#[derive(Debug, Clone)]
pub struct ScanTasks {
    version: u64,
    tasks: Vec<ScanTask>,
}

/// What a scan would read of one fragment.
#[derive(Debug, Clone)]
pub struct ScanTask {
    fragment_id: u64,
    row_ranges: Vec<Range<u64>>,
    num_rows: u64,
    num_bytes: u64,
    bounds: Vec<(String, ScalarValue, ScalarValue)>,
}

impl ScanTasks {
    pub(crate) async fn of(plan: &ScanPlan) -> Result<Self> {
        let mut tasks = Vec::new();
        for fragment in &plan.access.0 {
            tasks.push(ScanTask::of(plan, fragment).await?);
        }
        Ok(Self {
            version: plan.dataset.version_id(),
            tasks,
        })
    }

    /// The version that the tasks belong to. Pin a provider to it before scanning them.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// In storage order.
    pub fn tasks(&self) -> &[ScanTask] {
        &self.tasks
    }
}

impl ScanTask {
    async fn of(plan: &ScanPlan, fragment: &FragmentRanges) -> Result<Self> {
        let stored = plan.fragment(fragment.position);
        let mut deleted = u64::from(plan.sizes[fragment.position].deleted);
        if deleted > 0 && !plan.is_whole(fragment) {
            let opened = FileFragment::new(Arc::clone(&plan.dataset), stored.clone());
            let deletions = opened.get_deletion_vector().await.at(plan.dataset.uri())?;
            let rows = deletions.iter().flat_map(|deletions| deletions.iter());
            deleted = rows
                .filter(|row| {
                    fragment
                        .within(*row..row.saturating_add(1))
                        .next()
                        .is_some()
                })
                .count() as u64;
        }
        let bounds = plan
            .spec
            .columns
            .iter()
            .enumerate()
            .filter_map(|(index, column)| {
                let min_max = plan
                    .summary(index, std::slice::from_ref(fragment))?
                    .min_max?;
                let value = |bound: &crate::stats::Bound| bound.to_scalar(column.field.data_type());
                Some((
                    column.field.name().clone(),
                    value(&min_max.min)?,
                    value(&min_max.max)?,
                ))
            });
        Ok(Self {
            fragment_id: stored.id,
            row_ranges: fragment
                .ranges
                .iter()
                .map(|range| range.start.into()..range.end.into())
                .collect(),
            num_rows: fragment.rows() - deleted,
            num_bytes: plan.bytes_of(fragment.position, fragment.rows()),
            bounds: bounds.collect(),
        })
    }

    /// Lance's id of the fragment, as `LanceTableProvider::with_fragments` takes it.
    pub fn fragment_id(&self) -> u64 {
        self.fragment_id
    }

    /// The physical rows that may match, deleted ones included.
    pub fn row_ranges(&self) -> &[Range<u64>] {
        &self.row_ranges
    }

    /// The rows in those ranges that are not deleted.
    pub fn num_rows(&self) -> u64 {
        self.num_rows
    }

    /// Those ranges' share of the fragment's data files, over all columns.
    pub fn num_bytes(&self) -> u64 {
        self.num_bytes
    }

    /// Name, lower bound and upper bound of each projected or filtered column that has statistics.
    pub fn bounds(&self) -> &[(String, ScalarValue, ScalarValue)] {
        &self.bounds
    }
}
