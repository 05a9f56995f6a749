//! Where the files of a dataset are. Lance 14 keeps `Dataset::data_file_dir` and its kin private.

use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use lance::Dataset;
use lance_io::object_store::ObjectStore;
use lance_object_store::path::Path;
use lance_table::format::{BasePath, DataFile};

use crate::error::{At, without_credentials};

/// The folder of the base with this id, or of the dataset itself.
pub(crate) fn base_root(dataset: &Dataset, base_id: Option<u32>) -> Result<Path> {
    match base(dataset, base_id)? {
        Some(base) => (base.extract_path(dataset.session().store_registry())).at(&base.path),
        None => Ok(dataset.branch_location().path),
    }
}

/// A folder such as `data` in a base. A base that is not a dataset's root holds its files directly.
pub(crate) fn base_folder(dataset: &Dataset, base_id: Option<u32>, name: &str) -> Result<Path> {
    let root = base_root(dataset, base_id)?;
    Ok(match base(dataset, base_id)? {
        Some(base) if !base.is_dataset_root => root,
        _ => root.join(name),
    })
}

pub(crate) fn data_file_path(dataset: &Dataset, file: &DataFile) -> Result<Path> {
    Ok(base_folder(dataset, file.base_id, "data")?.join(file.path.as_str()))
}

/// The path `relative`, which may have several parts, under `root`.
pub(crate) fn join_relative(root: &Path, relative: &str) -> Result<Path> {
    let relative = Path::parse(relative).map_err(|error| exec_datafusion_err!("{error}"))?;
    Ok(root.parts().chain(relative.parts()).collect())
}

/// The inverse of [`join_relative`]. `None` if `path` is not under `root`.
pub(crate) fn relative_to(root: &Path, path: &Path) -> Option<String> {
    Some(path.prefix_match(root)?.collect::<Path>().into())
}

/// The paths of an object store have no leading slash, which a local file's name needs.
pub(crate) fn display_path(store: &ObjectStore, path: &Path) -> String {
    match store.has_direct_local_paths() {
        true => lance_io::local::to_local_path(path),
        false => path.to_string(),
    }
}

fn base(dataset: &Dataset, base_id: Option<u32>) -> Result<Option<&BasePath>> {
    let Some(id) = base_id else {
        return Ok(None);
    };
    match dataset.manifest.base_paths.get(&id) {
        Some(base) => Ok(Some(base)),
        None => Err(exec_datafusion_err!(
            "{} has a file in base {id}, which its manifest does not list",
            without_credentials(dataset.uri())
        )),
    }
}
