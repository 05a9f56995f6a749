//! How large a file a store can take.

use lance_io::object_store::ObjectStore;
use lance_io::object_writer::initial_upload_size;

/// S3 and its kin allow 10,000 parts. The rest is for the pages that a file gains as it is closed.
const MAX_PARTS: usize = 8_000;

/// The size at which a writer must start a new file in `store`, if `wanted` is more than that.
///
/// Lance makes the parts of an upload ever larger, except where all must have one size. Cloudflare
/// R2 requires that, and a store that is registered with DataFusion may be R2.
pub(crate) fn max_file_bytes(store: &ObjectStore, wanted: usize) -> usize {
    match store.use_constant_size_upload_parts {
        true => wanted.min(MAX_PARTS.saturating_mul(initial_upload_size())),
        false => wanted,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_fits_in_the_parts_of_one_upload() {
        let mut store = ObjectStore::memory();
        assert_eq!(max_file_bytes(&store, 90 << 30), 90 << 30);

        store.use_constant_size_upload_parts = true;
        assert!(max_file_bytes(&store, usize::MAX) / initial_upload_size() < 10_000);
        assert_eq!(max_file_bytes(&store, 30 << 30), 30 << 30);
    }
}
