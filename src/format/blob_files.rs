//! Finds the files that hold large blobs. The manifest does not list them: only the descriptors in
//! a data file do.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, UInt8Type, UInt32Type, UInt64Type};
use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::fragment::{FileFragment, FragReadConfig};
use lance_core::datatypes::{BlobKind, Field};
use lance_core::utils::blob::blob_path;
use lance_object_store::path::Path;
use lance_table::format::{DataFile, Fragment};

use super::paths::{base_folder, base_root, join_relative, relative_to};
use crate::error::At;

const BATCH_ROWS: u32 = 8192;

/// A file of blobs that belongs to the table. External blobs do not.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct BlobFile {
    pub(crate) base: Option<u32>,
    /// Relative to the root of the base.
    pub(crate) path: String,
}

impl BlobFile {
    pub(crate) fn full_path(&self, dataset: &Dataset) -> Result<Path> {
        join_relative(&base_root(dataset, self.base)?, &self.path)
    }
}

/// The blob files that the live rows of `file` refer to, each with the end of its last blob.
pub(crate) async fn blob_files(
    dataset: &Arc<Dataset>,
    fragment: &Fragment,
    file: &DataFile,
) -> Result<BTreeMap<BlobFile, u64>> {
    let field_ids = blob_field_ids(dataset, file);
    if field_ids.is_empty() {
        return Ok(BTreeMap::new());
    }
    let columns = dataset.schema().project_by_ids(&field_ids, true);
    let mut projection = columns.clone();
    for field in &mut projection.fields {
        field.unload_blobs_recursive();
    }
    let mut found = References {
        file,
        root: base_root(dataset, file.base_id)?,
        folder: base_folder(dataset, file.base_id, "data")?,
        ends: BTreeMap::new(),
    };
    let name = format!("{}, data file {}", dataset.uri(), file.path);
    let fragment = FileFragment::new(Arc::clone(dataset), fragment.clone());
    let reader = Box::pin(fragment.open(&projection, FragReadConfig::default()));
    let reader = reader.await.at(&name)?;
    let mut batches = reader.read_all(BATCH_ROWS).await.at(&name)?.buffered(2);
    while let Some(batch) = batches.try_next().await.at(&name)? {
        for (field, array) in columns.fields.iter().zip(batch.columns()) {
            found.visit(field, array.as_ref()).ok_or_else(|| {
                internal_datafusion_err!("Lance gave unknown blob descriptors for {}", field.name)
            })?;
        }
    }
    Ok(found.ends)
}

fn blob_field_ids(dataset: &Dataset, file: &DataFile) -> Vec<i32> {
    let fields = dataset.schema().fields_pre_order();
    let blobs = fields.filter(|field| field.is_blob_v2() && file.fields.contains(&field.id));
    blobs.map(|field| field.id).collect()
}

struct References<'a> {
    file: &'a DataFile,
    root: Path,
    folder: Path,
    ends: BTreeMap<BlobFile, u64>,
}

impl References<'_> {
    fn visit(&mut self, field: &Field, array: &dyn Array) -> Option<()> {
        if field.is_blob_v2() {
            return self.add(array);
        }
        let items: &dyn Array = match array.data_type() {
            DataType::Struct(_) => {
                for child in &field.children {
                    let values = array.as_struct().column_by_name(&child.name)?;
                    self.visit(child, values.as_ref())?;
                }
                return Some(());
            }
            DataType::List(_) => array.as_list::<i32>().values().as_ref(),
            DataType::LargeList(_) => array.as_list::<i64>().values().as_ref(),
            DataType::Map(..) => array.as_map().entries(),
            DataType::FixedSizeList(..) if !field.children.is_empty() => {
                array.as_fixed_size_list().values().as_ref()
            }
            _ => return Some(()),
        };
        self.visit(field.children.first()?, items)
    }

    fn add(&mut self, descriptors: &dyn Array) -> Option<()> {
        let [kinds, positions, sizes, ids, uris] = descriptors.as_struct_opt()?.columns() else {
            return None;
        };
        let kinds = kinds.as_primitive_opt::<UInt8Type>()?;
        let positions = positions.as_primitive_opt::<UInt64Type>()?;
        let sizes = sizes.as_primitive_opt::<UInt64Type>()?;
        let ids = ids.as_primitive_opt::<UInt32Type>()?;
        let uris = uris.as_string_opt::<i32>()?;
        let name = self.file.path.rsplit('/').next()?;
        let key = name.strip_suffix(".lance").unwrap_or(name);
        for row in (0..kinds.len()).filter(|row| descriptors.is_valid(*row) && kinds.is_valid(*row))
        {
            let kind = BlobKind::try_from(kinds.value(row)).ok()?;
            let (base, path) = match kind {
                BlobKind::Inline | BlobKind::External => continue,
                BlobKind::Packed | BlobKind::Dedicated => {
                    let path = blob_path(&self.folder, key, ids.value(row));
                    (self.file.base_id, relative_to(&self.root, &path)?)
                }
                BlobKind::Managed => (self.file.base_id, uris.value(row).to_owned()),
                BlobKind::ManagedWithBase => (Some(ids.value(row)), uris.value(row).to_owned()),
            };
            let start = match kind {
                BlobKind::Dedicated => 0,
                _ => positions.value(row),
            };
            let end = self.ends.entry(BlobFile { base, path }).or_default();
            *end = start.saturating_add(sizes.value(row)).max(*end);
        }
        Some(())
    }
}
