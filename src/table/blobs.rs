//! The forms that a blob of a 2.2 table takes.
//!
//! A file stores a descriptor, which says where the bytes are. A writer takes the bytes, or the URI
//! of an external object. SQL sees the bytes of a blob column, and the descriptor of a nested blob.

use std::sync::Arc;

use arrow::array::{Array, AsArray, StructArray};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, UInt8Type};
use lance_arrow::{BLOB_META_KEY, FieldExt};
use lance_core::datatypes::{
    BLOB_V2_LOGICAL_FIELDS, BlobKind, BlobV2Layout, Field as LanceField, Schema as LanceSchema,
};

pub(crate) const DESCRIPTOR_ONLY: &str = "SQL has only the descriptor of a blob inside a struct or \
     list, so it cannot copy that blob; leave the column out";

/// A field of the SQL type `BLOB`.
pub(crate) fn blob_field(name: &str) -> Field {
    let mark = (BLOB_META_KEY.to_owned(), "true".to_owned());
    Field::new(name, DataType::LargeBinary, true).with_metadata([mark].into())
}

/// Whether `field` is a 2.2 blob or has one inside. Older blobs are plain bytes to a writer.
pub(crate) fn holds_blobs(field: &LanceField) -> bool {
    field.is_blob_v2() || field.children.iter().any(holds_blobs)
}

pub(crate) fn is_blob_descriptor(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Struct(fields)
        if BlobV2Layout::classify(fields) == Some(BlobV2Layout::Descriptor))
}

/// Whether a blob is a reference to an external object.
pub(crate) fn is_reference(descriptors: &StructArray, row: usize) -> bool {
    let kinds = descriptors.column_by_name("kind");
    let kinds = kinds.and_then(|kinds| kinds.as_primitive_opt::<UInt8Type>());
    descriptors.is_valid(row)
        && kinds.is_some_and(|kinds| kinds.value(row) == BlobKind::External as u8)
}

/// The types that a table's files are written from. Every blob has a `position` and a `size`, which
/// a reference to a part of an object needs and the stored schema may lack.
pub(crate) fn write_schema(stored: &LanceSchema) -> Schema {
    let schema = Schema::from(stored);
    if !stored.fields.iter().any(holds_blobs) {
        return schema;
    }
    let fields: Vec<_> = schema.fields.iter().map(with_blob_ranges).collect();
    Schema::new_with_metadata(fields, schema.metadata)
}

fn with_blob_ranges(field: &FieldRef) -> FieldRef {
    use DataType::*;
    let data_type = match field.data_type() {
        Struct(_) if field.is_blob_v2() => Struct(BLOB_V2_LOGICAL_FIELDS.clone()),
        Struct(fields) => Struct(fields.iter().map(with_blob_ranges).collect()),
        List(item) => List(with_blob_ranges(item)),
        LargeList(item) => LargeList(with_blob_ranges(item)),
        _ => return Arc::clone(field),
    };
    Arc::new(Field::clone(field).with_data_type(data_type))
}
