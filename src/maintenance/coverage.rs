//! Which indexes cover which fragments, as far as that limits what OPTIMIZE may join.

use datafusion::common::Result;
use lance::Dataset;
use lance::dataset::optimize::CompactionOptions;
use lance::index::DatasetIndexInternalExt;
use lance_index::is_system_index;
use lance_index::metrics::NoOpMetricsCollector;
use lance_table::format::Fragment;
use lance_table::io::manifest::read_manifest_indexes;
use roaring::RoaringBitmap;

use super::index_change::indexes_of;
use crate::error::At;

pub(super) struct Coverage {
    /// Lance's own bookkeeping counts here.
    pub(super) has_indexes: bool,
    /// The fragments of each index segment.
    segments: Vec<RoaringBitmap>,
    /// The fragments of the segments that would have to be remapped, and that Lance cannot open.
    fixed: RoaringBitmap,
}

impl Coverage {
    pub(super) async fn of(dataset: &Dataset, options: &CompactionOptions) -> Result<Self> {
        let (uri, usable) = (dataset.uri(), indexes_of(dataset).await?);
        // Unlike `load_indices`, this also gives the indexes of a newer release of Lance.
        let store = dataset.object_store(None).await.at(uri)?;
        let stored = read_manifest_indexes(&store, dataset.manifest_location(), &dataset.manifest);
        let stored = Box::pin(stored).await.at(uri)?;
        let remaps = !dataset.manifest.uses_stable_row_ids() && !options.defer_index_remap;
        let mut coverage = Self {
            has_indexes: !stored.is_empty(),
            segments: vec![],
            fixed: RoaringBitmap::new(),
        };
        for index in stored.into_iter().filter(|index| !is_system_index(index)) {
            if let Some(usable) = usable.iter().find(|usable| usable.uuid == index.uuid) {
                coverage.segments.extend(usable.fragment_bitmap.clone());
                continue;
            }
            let all = || {
                dataset
                    .fragments()
                    .iter()
                    .map(|fragment| fragment.id as u32)
                    .collect()
            };
            let mut fragments = index.fragment_bitmap.unwrap_or_else(all);
            if let Some(moves) = dataset
                .open_frag_reuse_index(&NoOpMetricsCollector)
                .await
                .at(uri)?
            {
                moves.remap_fragment_bitmap(&mut fragments).at(uri)?;
            }
            if remaps {
                coverage.fixed |= &fragments;
            }
            coverage.segments.push(fragments);
        }
        Ok(coverage)
    }

    pub(super) fn can_move(&self, fragment: &Fragment) -> bool {
        !self.fixed.contains(fragment.id as u32)
    }

    /// Only fragments for which this is equal may be joined.
    pub(super) fn segments_over(&self, fragment: &Fragment) -> Vec<bool> {
        let segments = self.segments.iter();
        segments
            .map(|ids| ids.contains(fragment.id as u32))
            .collect()
    }
}
