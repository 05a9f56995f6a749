//! Drops the metadata that no longer fits a field's type.
//!
//! In DataFusion 54 a cast keeps the metadata of its input. Stored, that gives a column such as an
//! integer that claims to be JSON, and PyArrow refuses to open the table.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use lance_arrow::json::{ARROW_JSON_EXT_NAME, JSON_EXT_NAME};
use lance_arrow::{ARROW_EXT_META_KEY, ARROW_EXT_NAME_KEY, BLOB_META_KEY, BLOB_V2_EXT_NAME};
use lance_file::version::ConcreteFileVersion::{self, V1, V2_0, V2_1};
use serde::Deserialize;

const PACKED_KEYS: [&str; 2] = ["packed", "lance-encoding:packed"];

/// Removes an extension type or an encoding that `field` cannot have in files of `version`.
pub(super) fn drop_unfit_metadata(field: &mut Field, version: ConcreteFileVersion) {
    if fits_known_extension(field) == Some(false) {
        drop_extension(field);
    }
    let is_bytes = matches!(field.data_type(), DataType::Binary | DataType::LargeBinary);
    if is_bytes && version != V1 && field.metadata().contains_key(BLOB_META_KEY) {
        field.set_data_type(DataType::LargeBinary);
    } else if field.extension_type_name() != Some(BLOB_V2_EXT_NAME) {
        drop_blob_encoding(field);
    }
    if !can_be_packed(field.data_type(), version) {
        (field.metadata_mut()).retain(|key, _| !PACKED_KEYS.contains(&key.as_str()));
    }
}

/// Makes a column of bytes an ordinary one.
pub(super) fn drop_blob_encoding(field: &mut Field) {
    // The keys of the size thresholds start with the same text.
    (field.metadata_mut()).retain(|key, _| !key.starts_with(BLOB_META_KEY));
}

fn drop_extension(field: &mut Field) {
    field.metadata_mut().remove(ARROW_EXT_NAME_KEY);
    field.metadata_mut().remove(ARROW_EXT_META_KEY);
}

/// Whether the field has the storage type of its extension. `None` if that is unknown.
fn fits_known_extension(field: &Field) -> Option<bool> {
    use DataType::*;
    let storage = field.data_type();
    Some(match field.extension_type_name()? {
        ARROW_JSON_EXT_NAME => matches!(storage, Utf8 | LargeUtf8 | Utf8View),
        JSON_EXT_NAME => matches!(storage, LargeBinary),
        BLOB_V2_EXT_NAME => matches!(storage, Struct(_)),
        "arrow.uuid" => matches!(storage, FixedSizeBinary(16)),
        "arrow.bool8" => matches!(storage, Int8),
        "lance.bfloat16" => matches!(storage, FixedSizeBinary(2)),
        "arrow.fixed_shape_tensor" => {
            matches!(storage, FixedSizeList(_, size) if tensor_size(field) == Some(*size))
        }
        _ => return None,
    })
}

fn tensor_size(field: &Field) -> Option<i32> {
    #[derive(Deserialize)]
    struct Tensor {
        shape: Vec<i32>,
    }
    let tensor: Tensor = serde_json::from_str(field.extension_type_metadata()?).ok()?;
    tensor.shape.into_iter().try_fold(1, i32::checked_mul)
}

/// Lance 14 writes a packed struct with a boolean field, and cannot read it back.
fn can_be_packed(data_type: &DataType, version: ConcreteFileVersion) -> bool {
    use DataType::*;
    let Struct(fields) = data_type else {
        return false;
    };
    fields.iter().all(|field| match field.data_type() {
        Utf8 | LargeUtf8 | Binary | LargeBinary => !matches!(version, V1 | V2_0 | V2_1),
        FixedSizeList(item, _) => item.data_type().is_primitive(),
        FixedSizeBinary(_) => true,
        other => other.is_primitive(),
    })
}

/// `schema`, the result of `query`, without the extension types that a cast has moved to another
/// storage type. For an application's own extension, only the query's tables say which type is right.
pub(crate) fn without_cast_extensions(
    schema: &SchemaRef,
    query: &LogicalPlan,
) -> Result<SchemaRef> {
    let is_unknown = |field: &Field| {
        field.extension_type_name().is_some() && fits_known_extension(field).is_none()
    };
    if !schema.fields().iter().any(|field| is_unknown(field)) {
        return Ok(Arc::clone(schema));
    }
    let mut storage_types = HashMap::<String, Vec<DataType>>::new();
    query.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            for field in scan.source.schema().flattened_fields() {
                if let Some(name) = field.extension_type_name() {
                    let types = storage_types.entry(name.to_owned()).or_default();
                    types.push(field.data_type().clone());
                }
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let fields = schema.fields().iter().map(|field| {
        let mut field = Field::clone(field);
        let name = field.extension_type_name().filter(|_| is_unknown(&field));
        let types = name.and_then(|name| storage_types.get(name));
        if types.is_some_and(|types| !types.iter().any(|t| t.equals_datatype(field.data_type()))) {
            drop_extension(&mut field);
        }
        field
    });
    let fields: Vec<_> = fields.collect();
    let metadata = schema.metadata().clone();
    Ok(Arc::new(Schema::new_with_metadata(fields, metadata)))
}
