//! Maps Lance's stored types to the ones that SQL sees.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;
use lance_arrow::json::{convert_lance_json_to_arrow, has_json_fields, lance_json_to_arrow_json};
use lance_arrow::{ARROW_EXT_META_KEY, ARROW_EXT_NAME_KEY, BLOB_META_KEY};
use lance_core::datatypes::{Field as LanceField, LANCE_UNENFORCED_PRIMARY_KEY};

/// A column that Lance computes for each row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SystemColumn {
    RowId,
    RowAddress,
    CreatedAtVersion,
    UpdatedAtVersion,
}

impl SystemColumn {
    pub(crate) const ALL: [Self; 4] = [
        Self::RowId,
        Self::RowAddress,
        Self::CreatedAtVersion,
        Self::UpdatedAtVersion,
    ];

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|column| column.name() == name)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::RowId => lance_core::ROW_ID,
            Self::RowAddress => lance_core::ROW_ADDR,
            Self::CreatedAtVersion => lance_core::ROW_CREATED_AT_VERSION,
            Self::UpdatedAtVersion => lance_core::ROW_LAST_UPDATED_AT_VERSION,
        }
    }

    pub(crate) fn field(self) -> Field {
        Field::new(self.name(), DataType::UInt64, true)
    }
}

/// A top-level column as SQL sees it: JSON as text, a blob as its bytes, strings as views.
pub(crate) fn sql_field(stored: &LanceField, string_views: bool) -> Field {
    let mut field = sql_type(stored, string_views);
    // A table that is created from a query must not inherit this table's key or layout.
    let is_of_table = |key: &str| {
        key.starts_with("datafusion-lance:") || key.starts_with(LANCE_UNENFORCED_PRIMARY_KEY)
    };
    field.metadata_mut().retain(|key, _| !is_of_table(key));
    // DataFusion would pass a comment on to the values that are computed from the column.
    field.metadata_mut().remove(crate::options::COMMENT_KEY);
    field
}

fn sql_type(stored: &LanceField, string_views: bool) -> Field {
    if stored.is_blob_v2() {
        let mut metadata = stored.metadata.clone();
        metadata.remove(ARROW_EXT_NAME_KEY);
        metadata.remove(ARROW_EXT_META_KEY);
        // Lance's mark for bytes that are blobs, so a table made from this column has blobs too.
        metadata.insert(BLOB_META_KEY.to_owned(), "true".to_owned());
        return Field::new(&stored.name, DataType::LargeBinary, stored.nullable)
            .with_metadata(metadata);
    }
    // A blob inside a struct or list reads as its descriptor, not as its bytes.
    let mut stored = stored.clone();
    stored.unload_blobs_recursive();
    let field = lance_json_to_arrow_json(&Field::from(&stored));
    match field.data_type() {
        DataType::Utf8 | DataType::LargeUtf8 if string_views => {
            field.with_data_type(DataType::Utf8View)
        }
        _ => field,
    }
}

/// Converts an array that Lance read as `stored` to the type that SQL sees.
pub(crate) fn to_sql_array(stored: &Field, array: ArrayRef, wanted: &DataType) -> Result<ArrayRef> {
    let array = if has_json_fields(stored) {
        // The types differ if a struct also has a blob, which is read as its descriptor.
        let read = stored.clone().with_data_type(array.data_type().clone());
        let schema = Arc::new(Schema::new(vec![read.with_nullable(true)]));
        let text = convert_lance_json_to_arrow(&RecordBatch::try_new(schema, vec![array])?)?;
        Arc::clone(text.column(0))
    } else {
        array
    };
    if array.data_type() == wanted {
        return Ok(array);
    }
    Ok(cast(&array, wanted)?)
}

/// The struct field at `path`. A value is NULL if any struct around it is NULL.
pub(crate) fn child_at(array: &ArrayRef, path: &[String]) -> Result<ArrayRef> {
    let mut array = Arc::clone(array);
    for name in path {
        let child = array
            .as_struct_opt()
            .and_then(|parent| parent.column_by_name(name))
            .ok_or_else(|| internal_datafusion_err!("no field {name} in {}", array.data_type()))?;
        array = if array.null_count() == 0 || child.data_type().is_null() {
            Arc::clone(child)
        } else {
            let nulls = NullBuffer::union(array.nulls(), child.nulls());
            make_array(child.to_data().into_builder().nulls(nulls).build()?)
        };
    }
    Ok(array)
}

/// Whether Lance stores the fields of this struct together, so that one cannot be read alone.
pub(crate) fn is_indivisible(field: &Field) -> bool {
    use lance_arrow::FieldExt;
    field.is_packed_struct() || field.is_blob()
}
