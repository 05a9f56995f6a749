//! The stored rows that a statement replaces, kept up to date over the attempts of its commit.

use std::collections::HashMap;

use lance::Dataset;
use lance_table::format::Fragment;
use roaring::RoaringTreemap;

use crate::transaction::fragments_by_id;

#[derive(Default)]
pub(super) struct ReplacedRows {
    /// The fragments as they were when they were last searched.
    searched: HashMap<u64, Fragment>,
    /// The rows that were found in them.
    addresses: RoaringTreemap,
}

impl ReplacedRows {
    /// The fragments of `latest` that are new or have changed, and so have to be searched. What was
    /// found in their earlier state is forgotten.
    pub(super) fn unsearched(&mut self, latest: &Dataset) -> Vec<u64> {
        let fragments = fragments_by_id(latest);
        self.searched
            .retain(|id, searched| fragments.get(id) == Some(&&*searched));
        let kept = self.addresses.bitmaps();
        let kept = kept.filter(|(id, _)| self.searched.contains_key(&u64::from(*id)));
        self.addresses = RoaringTreemap::from_bitmaps(kept.map(|(id, rows)| (id, rows.clone())));
        let ids = fragments.into_keys();
        ids.filter(|id| !self.searched.contains_key(id)).collect()
    }

    /// Adds the rows that were `found` in the [unsearched](Self::unsearched) fragments of `latest`.
    pub(super) fn add(&mut self, latest: &Dataset, found: RoaringTreemap) {
        self.addresses |= found;
        for fragment in latest.fragments().iter() {
            let searched = self.searched.entry(fragment.id);
            searched.or_insert_with(|| fragment.clone());
        }
    }

    pub(super) fn addresses(&self) -> &RoaringTreemap {
        &self.addresses
    }
}
