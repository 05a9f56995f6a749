//! Reads the blobs of stored rows, at any depth, in the form that a writer takes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, LargeBinaryBuilder, LargeListArray, RecordBatch, StringBuilder,
    StructArray, UInt64Array, UInt64Builder, new_empty_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{concat, interleave};
use arrow::datatypes::{DataType, Field, UInt8Type, UInt32Type, UInt64Type};
use bytes::Bytes;
use datafusion::common::{Result, exec_err, internal_datafusion_err};
use futures::future::{BoxFuture, try_join_all};
use futures::{FutureExt, StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::fragment::FragReadConfig;
use lance::dataset::{BlobFile, ProjectionRequest, TakeBuilder, preserve_managed_descriptors};
use lance_core::datatypes::{
    BLOB_V2_LOGICAL_FIELDS, BlobKind, Field as LanceField, format_field_path,
};

use crate::error::At;
use crate::table::{holds_blobs, is_reference};

const CONCURRENT_READS: usize = 16;

pub(super) struct StoredBlobs {
    dataset: Arc<Dataset>,
}

impl StoredBlobs {
    pub(super) fn new(dataset: &Arc<Dataset>) -> Self {
        let dataset = Arc::clone(dataset);
        Self { dataset }
    }

    /// The stored values of `column`, with descriptors for its blobs.
    pub(super) async fn take(&self, column: &LanceField, addresses: &[u64]) -> Result<ArrayRef> {
        if addresses.is_empty() {
            return Ok(new_empty_array(&DataType::Null));
        }
        if has_list_of_blobs(column) {
            return self.take_from_whole_fragments(column, addresses).await;
        }
        let (dataset, uri) = (Arc::clone(&self.dataset), self.dataset.uri());
        let projection =
            ProjectionRequest::from(dataset.schema().project_by_ids(&[column.id], true));
        let plan = (projection.into_projection_plan(Arc::clone(&dataset))).at(uri)?;
        let take = TakeBuilder::try_new_from_addresses(dataset, addresses.to_vec(), Arc::new(plan));
        let rows = take.at(uri)?.execute().boxed().await.at(uri)?;
        let values = typed(rows.column_by_name(&column.name))?;
        typed((values.len() == addresses.len()).then(|| Arc::clone(values)))
    }

    /// Lance 14 panics in `DataBlockBuilder::finish` if the rows that it reads from a page of lists
    /// of blobs are all empty or NULL. Whole pages are safe, and descriptors are small.
    async fn take_from_whole_fragments(
        &self,
        column: &LanceField,
        addresses: &[u64],
    ) -> Result<ArrayRef> {
        let (mut fragments, mut positions, mut picks) =
            (Vec::<ArrayRef>::new(), HashMap::new(), vec![]);
        for address in addresses {
            let position = match positions.entry(address >> 32) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    fragments.push(self.read_fragment(column, address >> 32).await?);
                    *new.insert(fragments.len() - 1)
                }
            };
            let row = *address as u32 as usize;
            picks.push(typed(
                (row < fragments[position].len()).then_some((position, row)),
            )?);
        }
        let fragments: Vec<&dyn Array> = fragments.iter().map(AsRef::as_ref).collect();
        Ok(interleave(&fragments, &picks)?)
    }

    /// Every row of `column` in one fragment, deleted ones included.
    async fn read_fragment(&self, column: &LanceField, id: u64) -> Result<ArrayRef> {
        let uri = self.dataset.uri();
        let fragment = typed(self.dataset.get_fragment(id as usize))?;
        let mut projection = self.dataset.schema().project_by_ids(&[column.id], true);
        for field in &mut projection.fields {
            field.unload_blobs_recursive();
        }
        let config = FragReadConfig::default().with_ignore_deletions(true);
        let reader = fragment.open(&projection, config).boxed().await.at(uri)?;
        let rows = fragment.physical_rows().boxed().await.at(uri)?;
        let tasks = reader.read_all(rows as u32).boxed().await.at(uri)?;
        let batches = tasks.buffered(1).try_collect::<Vec<RecordBatch>>().boxed();
        let batches = batches.await.at(uri)?;
        let arrays: Vec<&dyn Array> = batches.iter().map(|rows| rows.column(0).as_ref()).collect();
        Ok(concat(&arrays)?)
    }

    /// Whether the stored blob is `bytes`. One that cannot be read is not: the statement may be
    /// replacing a broken reference.
    pub(super) async fn has_bytes(&self, column: &LanceField, address: u64, bytes: &[u8]) -> bool {
        let (path, addresses) = (format_field_path(&[&column.name]), [address]);
        let files: BoxFuture<'_, _> =
            Box::pin(self.dataset.take_blobs_by_addresses(&addresses, path));
        match files.await.ok().and_then(|mut files| files.pop().flatten()) {
            Some(file) if file.size() == bytes.len() as u64 => {
                file.read().await.is_ok_and(|stored| stored[..] == *bytes)
            }
            _ => false,
        }
    }

    /// `values` with each descriptor replaced by its bytes or its reference. `addresses` has the row
    /// of each value.
    pub(super) fn load<'a>(
        &'a self,
        field: &'a LanceField,
        values: ArrayRef,
        addresses: Vec<u64>,
    ) -> BoxFuture<'a, Result<ArrayRef>> {
        Box::pin(async move {
            if !holds_blobs(field) {
                return Ok(values);
            }
            if field.is_blob_v2() {
                let descriptors = typed(values.as_struct_opt())?;
                return self.load_blobs(field, descriptors, &addresses).await;
            }
            let nulls = values.nulls().cloned();
            if let Some(parent) = values.as_struct_opt() {
                let (mut fields, mut arrays) = (vec![], vec![]);
                for child in &field.children {
                    let array = typed(parent.column_by_name(&child.name).cloned())?;
                    let array = self.load(child, array, addresses.clone()).await?;
                    fields.push(Field::new(&child.name, array.data_type().clone(), true));
                    arrays.push(array);
                }
                let loaded = StructArray::try_new(fields.into(), arrays, nulls)?;
                return Ok(Arc::new(loaded) as ArrayRef);
            }
            let (lengths, items) = typed(list_items(&values))?;
            let rows = addresses.iter().zip(&lengths);
            let rows = rows.flat_map(|(address, length)| std::iter::repeat_n(*address, *length));
            let rows: Vec<u64> = rows.collect();
            let items = self
                .load(typed(field.children.first())?, items, rows)
                .await?;
            let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
            let offsets = OffsetBuffer::from_lengths(lengths);
            Ok(Arc::new(LargeListArray::try_new(item, offsets, items, nulls)?) as ArrayRef)
        })
    }

    async fn load_blobs(
        &self,
        field: &LanceField,
        descriptors: &StructArray,
        addresses: &[u64],
    ) -> Result<ArrayRef> {
        // This is Lance's only public way to locate blobs that are items of a list. It reads the
        // blobs that lie in the data file, and gives the paths of the others.
        let (id, shape) = (
            field.id.unsigned_abs(),
            Field::from(field).with_nullable(true),
        );
        let located: BoxFuture<'_, _> = Box::pin(preserve_managed_descriptors(
            &self.dataset,
            id,
            descriptors,
            addresses,
            &shape,
            None,
        ));
        let located = located.await.at(self.dataset.uri())?;
        let located = typed(located.as_struct_opt())?;
        let mut blobs = Vec::with_capacity(located.len());
        while blobs.len() < located.len() {
            let rows = blobs.len()..located.len().min(blobs.len() + CONCURRENT_READS);
            let reads = Vec::from_iter(rows.map(|row| self.read(located, row)));
            blobs.extend(try_join_all(reads).await?);
        }

        let (mut data, mut uris) = (LargeBinaryBuilder::new(), StringBuilder::new());
        let (mut positions, mut sizes) = (UInt64Builder::new(), UInt64Builder::new());
        for blob in blobs {
            let (bytes, uri, range) = match blob {
                Some(Blob::Bytes(bytes)) => (Some(bytes), None, None),
                Some(Blob::Reference(uri, range)) => (None, Some(uri), range),
                None => (None, None, None),
            };
            data.append_option(bytes);
            uris.append_option(uri);
            positions.append_option(range.map(|(position, _)| position));
            sizes.append_option(range.map(|(_, size)| size));
        }
        let arrays: Vec<ArrayRef> = vec![
            Arc::new(data.finish()),
            Arc::new(uris.finish()),
            Arc::new(positions.finish()),
            Arc::new(sizes.finish()),
        ];
        let (fields, nulls) = (BLOB_V2_LOGICAL_FIELDS.clone(), located.nulls().cloned());
        Ok(Arc::new(StructArray::try_new(fields, arrays, nulls)?))
    }

    /// One of the blobs that `preserve_managed_descriptors` has located.
    fn read<'a>(
        &'a self,
        located: &'a StructArray,
        row: usize,
    ) -> BoxFuture<'a, Result<Option<Blob>>> {
        Box::pin(async move {
            if located.is_null(row) {
                return Ok(None);
            }
            let (dataset, table) = (&self.dataset, self.dataset.uri());
            let part = |name: &str| typed(located.column_by_name(name));
            let kind = typed(part("kind")?.as_primitive_opt::<UInt8Type>())?.value(row);
            let kind = BlobKind::try_from(kind).at(table)?;
            if kind == BlobKind::Inline {
                let bytes = typed(part("data")?.as_binary_opt::<i64>())?.value(row);
                return Ok(Some(Blob::Bytes(Bytes::copy_from_slice(bytes))));
            }
            let uri = typed(part("uri")?.as_string_opt::<i32>())?.value(row);
            let position = number(
                typed(part("position")?.as_primitive_opt::<UInt64Type>())?,
                row,
            );
            let size = number(
                typed(part("blob_size")?.as_primitive_opt::<UInt64Type>())?,
                row,
            );
            let ids = typed(part("blob_id")?.as_primitive_opt::<UInt32Type>())?;
            // An external blob with base 0 has an absolute URI.
            let base_id = (ids.is_valid(row).then(|| ids.value(row)))
                .filter(|id| kind != BlobKind::External || *id != 0);
            let base = match base_id.map(|id| dataset.manifest.base_paths.get(&id)) {
                Some(None) => return exec_err!("a blob is in a base that the table does not have"),
                found => found.flatten(),
            };
            if kind == BlobKind::External {
                let uri = match base {
                    Some(base) => format!("{}/{uri}", base.path.trim_end_matches('/')),
                    None => uri.to_owned(),
                };
                return Ok(Some(Blob::Reference(
                    uri,
                    (size > 0).then_some((position, size)),
                )));
            }
            let root = match base {
                Some(base) => (base.extract_path(dataset.session().store_registry())).at(table)?,
                None => dataset.branch_location().path,
            };
            let path = uri.split('/').fold(root, |path, name| path.join(name));
            let store = dataset.object_store(base_id).await.at(table)?;
            let file = BlobFile::new_packed(store, path, position, size);
            Ok(Some(Blob::Bytes(file.read().await.at(table)?)))
        })
    }
}

enum Blob {
    Bytes(Bytes),
    /// A URI, with a position and a size unless the blob is the whole object.
    Reference(String, Option<(u64, u64)>),
}

pub(super) fn typed<T>(found: Option<T>) -> Result<T> {
    found.ok_or_else(|| internal_datafusion_err!("Lance gave blobs in an unexpected form"))
}

fn has_list_of_blobs(field: &LanceField) -> bool {
    match field.data_type() {
        DataType::Struct(_) => field.children.iter().any(has_list_of_blobs),
        _ => field.children.iter().any(holds_blobs),
    }
}

fn number(numbers: &UInt64Array, row: usize) -> u64 {
    if numbers.is_valid(row) {
        numbers.value(row)
    } else {
        0
    }
}

/// The length of each list, and the items of them all.
fn list_items(lists: &ArrayRef) -> Option<(Vec<usize>, ArrayRef)> {
    let (lengths, first, items): (Vec<usize>, usize, _) = match lists.as_list_opt::<i32>() {
        Some(lists) => {
            let offsets = lists.offsets();
            (
                offsets.lengths().collect(),
                offsets[0] as usize,
                lists.values(),
            )
        }
        None => {
            let lists = lists.as_list_opt::<i64>()?;
            let offsets = lists.offsets();
            (
                offsets.lengths().collect(),
                offsets[0] as usize,
                lists.values(),
            )
        }
    };
    let items = items.slice(first, lengths.iter().sum());
    Some((lengths, items))
}

/// The total size of the blobs in `values` that are not references.
pub(super) fn bytes_to_copy(field: &LanceField, values: &ArrayRef) -> u64 {
    let Some(parent) = values.as_struct_opt() else {
        let items = field.children.first().zip(list_items(values));
        return items.map_or(0, |(item, (_, items))| bytes_to_copy(item, &items));
    };
    if !field.is_blob_v2() {
        let children = field.children.iter().zip(parent.columns());
        let bytes = children.map(|(child, values)| bytes_to_copy(child, values));
        return bytes.fold(0, u64::saturating_add);
    }
    let sizes = parent.column_by_name("size");
    let Some(sizes) = sizes.and_then(|sizes| sizes.as_primitive_opt::<UInt64Type>()) else {
        return 0;
    };
    let copied =
        (0..parent.len()).filter(|row| parent.is_valid(*row) && !is_reference(parent, *row));
    copied
        .map(|row| sizes.value(row))
        .fold(0, u64::saturating_add)
}
