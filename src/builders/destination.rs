//! Where a write from Rust goes.

use std::sync::Arc;

use lance::Dataset;
use lance::dataset::WriteDestination;

/// A URI, an object-store path, an `Arc<Dataset>` or a [`WriteDestination`], by way of `From`.
///
/// Lance's own type takes only the paths of its release of `object_store`, which is not
/// DataFusion's. As in Lance, a path stands for its text, which has no leading slash.
#[derive(Clone)]
pub struct Destination<'a>(pub(crate) WriteDestination<'a>);

impl std::fmt::Debug for Destination<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // A dataset prints its store's options, which may hold credentials.
        f.write_str(&crate::error::without_credentials(&self.0.uri()))
    }
}

macro_rules! from_what_lance_takes {
    ($($source:ty),+) => {$(
        impl<'a> From<$source> for Destination<'a> {
            fn from(source: $source) -> Self {
                Self(source.into())
            }
        }
    )+};
}

from_what_lance_takes!(
    &'a str,
    &'a String,
    &'a lance_object_store::path::Path,
    Arc<Dataset>
);

impl<'a> From<WriteDestination<'a>> for Destination<'a> {
    fn from(destination: WriteDestination<'a>) -> Self {
        Self(destination)
    }
}

impl<'a> From<&'a object_store::path::Path> for Destination<'a> {
    fn from(path: &'a object_store::path::Path) -> Self {
        Self(WriteDestination::Uri(path.as_ref()))
    }
}
