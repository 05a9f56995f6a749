//! The sizes of blobs, from their descriptors.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::kernels::length::length;
use arrow::datatypes::UInt64Type;
use datafusion::common::internal_err;
use datafusion::error::Result;
use futures::FutureExt;
use lance::dataset::fragment::FileFragment;
use lance_core::datatypes::format_field_path;
use lance_table::format::Fragment;

use super::context::ReadContext;
use super::fallback::{catch_panics, row_addresses};
use super::rows::Rows;
use crate::table::{StoredColumn, is_reference};

/// `read` is what Lance gave for `rows` of `column`.
pub(super) async fn blob_sizes(
    context: &ReadContext,
    fragment: &Fragment,
    column: &StoredColumn,
    rows: &Rows,
    read: &ArrayRef,
) -> Result<ArrayRef> {
    // The oldest files have no descriptors.
    let Some(descriptors) = read.as_struct_opt() else {
        return Ok(length(read)?);
    };
    let number = |name| {
        descriptors
            .column_by_name(name)?
            .as_primitive_opt::<UInt64Type>()
    };
    let (Some(positions), Some(stored)) = (number("position"), number("size")) else {
        return internal_err!("a blob's descriptor is of type {}", read.data_type());
    };
    let is_v2 = column.field.is_blob_v2();
    let size = |row| {
        let size = (descriptors.is_valid(row) && stored.is_valid(row)).then(|| stored.value(row));
        // Before 2.2, NULL is a position without a size.
        size.filter(|size| is_v2 || *size > 0 || positions.value(row) == 0)
    };
    let mut sizes: Vec<_> = (0..descriptors.len()).map(size).collect();

    // A reference to a whole object does not record its size, so the store is asked for it.
    let mut unknown: Vec<_> = (row_addresses(fragment, rows).enumerate())
        .filter(|(row, _)| sizes[*row] == Some(0) && is_reference(descriptors, *row))
        .collect();
    if !unknown.is_empty() {
        let dataset = context.dataset_for_lance().await?;
        let ask = async {
            let opened = FileFragment::new(Arc::clone(dataset), fragment.clone());
            if let Some(deleted) = opened.get_deletion_vector().await? {
                unknown.retain(|(_, address)| !deleted.contains(*address as u32));
            }
            let addresses: Vec<_> = unknown.iter().map(|(_, address)| *address).collect();
            let path = format_field_path(&[&column.field.name]);
            dataset.take_blobs_by_addresses(&addresses, path).await
        };
        let files = catch_panics(dataset.uri(), ask.boxed()).await?;
        for ((row, _), file) in unknown.into_iter().zip(files) {
            sizes[row] = file.map(|file| file.size());
        }
    }
    let sizes = sizes.into_iter().map(|size| size.map(u64::cast_signed));
    Ok(Arc::new(sizes.collect::<Int64Array>()))
}
