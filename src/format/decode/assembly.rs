//! Reads a column from the file columns of its leaves: one for a flat value or a list of them, and
//! several for a struct.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, StructArray, new_empty_array};
use arrow::compute::concat;
use arrow::datatypes::{DataType, Fields};
use datafusion::error::Result;
use futures::future::{BoxFuture, try_join_all};
use lance_core::datatypes::Field;
use lance_table::format::DataFile;

use super::column::{PageReader, cached_layout};
use super::context::MetadataCache;
use super::file::{Fetched, FileReader};
use super::page::Decoded;
use super::rows::Rows;
use crate::table::StoredColumn;

pub(super) enum ColumnReader {
    Leaf(PageReader),
    /// None of its rows is NULL.
    Struct(Fields, Vec<ColumnReader>),
}

/// A data file that has all of a column.
pub(super) struct ColumnFile<'a> {
    pub(super) stored: &'a DataFile,
    pub(super) reader: Arc<FileReader>,
    pub(super) cache: &'a MetadataCache,
    pub(super) rows: u32,
}

impl ColumnReader {
    /// `None` if Lance has to read some part of `field`.
    pub(super) fn open<'a>(
        file: &'a ColumnFile<'a>,
        field: &'a Field,
        data_type: &'a DataType,
    ) -> BoxFuture<'a, Result<Option<Self>>> {
        Box::pin(async move {
            let leaf = match (data_type, &field.children[..]) {
                _ if field.is_blob() || field.is_packed_struct() => return Ok(None),
                (DataType::Struct(fields), children) => {
                    let pairs = children.iter().zip(fields);
                    let pairs = pairs.filter(|(child, own)| child.name == *own.name());
                    let opens = pairs.map(|(child, own)| Self::open(file, child, own.data_type()));
                    let opened = try_join_all(Vec::from_iter(opens)).await?.into_iter();
                    let opened = opened.flatten().filter(Self::has_no_null_parent);
                    let opened = Vec::from_iter(opened);
                    let is_whole = !opened.is_empty()
                        && opened.len() == fields.len()
                        && opened.len() == children.len();
                    return Ok(is_whole.then(|| Self::Struct(fields.clone(), opened)));
                }
                (DataType::List(_) | DataType::LargeList(_), [item]) => item,
                _ => field,
            };
            let is_flat = leaf.children.is_empty() && !leaf.is_blob();
            let Some(slot) = StoredColumn::slot_of(leaf.id, file.stored).filter(|_| is_flat) else {
                return Ok(None);
            };
            let layout = cached_layout(file.cache, &file.reader, slot).await?;
            let reader = Arc::clone(&file.reader);
            Ok(PageReader::new(reader, slot, layout, data_type, file.rows)?.map(Self::Leaf))
        })
    }

    fn has_no_null_parent(&self) -> bool {
        self.leaves().iter().all(|leaf| leaf.has_no_null_parent())
    }

    fn leaves(&self) -> Vec<&PageReader> {
        match self {
            Self::Leaf(reader) => vec![reader],
            Self::Struct(_, children) => children.iter().flat_map(Self::leaves).collect(),
        }
    }

    pub(super) fn stored_bytes(&self) -> u64 {
        self.leaves().iter().map(|leaf| leaf.stored_bytes()).sum()
    }

    /// The parts of the file that hold `rows`.
    pub(super) async fn ranges(
        &self,
        rows: &Rows,
        cache: &MetadataCache,
    ) -> Result<Vec<Range<u64>>> {
        let mut loads = Vec::new();
        for leaf in self.leaves() {
            loads.push(leaf.ranges(rows, cache));
        }
        Ok(try_join_all(loads).await?.into_iter().flatten().collect())
    }

    /// `rows`, page by page, from the bytes of their [`Self::ranges`].
    pub(super) fn decode(&self, rows: &Rows, fetched: &Fetched) -> Result<Vec<Decoded>> {
        let (fields, children) = match self {
            Self::Leaf(reader) => return reader.decode(rows, fetched),
            Self::Struct(fields, children) => (fields, children),
        };
        let arrays = (children.iter().zip(fields))
            .map(|(child, field)| joined(child.decode(rows, fetched)?, field.data_type()));
        let array = StructArray::try_new(fields.clone(), arrays.collect::<Result<_>>()?, None)?;
        Ok(vec![Decoded::Plain(Arc::new(array))])
    }
}

/// The values of `pages` as one array.
pub(super) fn joined(pages: Vec<Decoded>, data_type: &DataType) -> Result<ArrayRef> {
    let arrays = pages.into_iter().map(Decoded::into_array);
    match &arrays.collect::<Result<Vec<_>>>()?[..] {
        [] => Ok(new_empty_array(data_type)),
        [array] => Ok(Arc::clone(array)),
        arrays => Ok(concat(&Vec::from_iter(arrays.iter().map(AsRef::as_ref)))?),
    }
}
