//! How much of a version has stored statistics.

use lance::Dataset;

use super::cache::StatsCache;
use crate::table::{ColumnLocation, FragmentSize, StoredColumn};

/// For each fragment, whether every column that can have statistics has them.
pub(crate) async fn covered_fragments(dataset: &Dataset, sizes: &[FragmentSize]) -> Vec<bool> {
    let tops = dataset.schema().fields.iter();
    let leaves: Vec<_> = tops.flat_map(StoredColumn::leaves).collect();
    let known = StatsCache::default().load(dataset, sizes, &leaves).await;
    let fragments = dataset.fragments().iter().enumerate();
    let covered = fragments.map(|(at, fragment)| {
        leaves.iter().zip(&known).all(|(leaf, stats)| {
            !matches!(leaf.locate(fragment), ColumnLocation::File { .. })
                || stats[at].as_ref().is_some_and(|stats| stats.is_stored)
        })
    });
    covered.collect()
}
