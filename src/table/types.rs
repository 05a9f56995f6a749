//! Which type a new column is stored as.
//!
//! Lance commits some types that it cannot read back, and panics on others. Each is replaced by a
//! type that holds the same values, or refused by name before anything is written.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, plan_datafusion_err};
use lance_arrow::FieldExt;
use lance_core::datatypes::LANCE_FIELD_ID_KEY;
use lance_file::version::ConcreteFileVersion::{self, V1, V2_0, V2_1};

use super::blobs::{DESCRIPTOR_ONLY, is_blob_descriptor};
use super::field_metadata::drop_unfit_metadata;

/// The top-level field that stores `field` in files of `version`.
pub(crate) fn storable_field(field: &Field, version: ConcreteFileVersion) -> Result<Field> {
    let name = field.name();
    let stored = if lance_core::is_system_column(name) {
        Err("Lance reserves that name".to_owned())
    } else if name.contains('.') {
        Err("a column's name cannot contain a dot; rename it with AS".to_owned())
    } else {
        storable(field, version)
    };
    stored.map_err(|why| plan_datafusion_err!("cannot store column \"{name}\": {why}"))
}

fn storable(field: &Field, version: ConcreteFileVersion) -> Result<Field, String> {
    if field.name().is_empty() || field.name().contains('`') {
        return Err("a name cannot be empty or contain a backtick; rename it with AS".to_owned());
    }
    if field.is_blob() && is_blob_descriptor(field.data_type()) {
        return Err(DESCRIPTOR_ONLY.to_owned());
    }
    let data_type = storable_type(field.data_type(), version)?;
    let nullable = field.is_nullable() || data_type.is_null();
    let mut field = field
        .clone()
        .with_data_type(data_type)
        .with_nullable(nullable);
    // A field id in the input belongs to the table that the rows were read from.
    field.metadata_mut().remove(LANCE_FIELD_ID_KEY);
    drop_unfit_metadata(&mut field, version);
    Ok(field)
}

fn storable_type(data_type: &DataType, version: ConcreteFileVersion) -> Result<DataType, String> {
    use DataType::*;
    let child = |field: &FieldRef| storable(field, version).map(Arc::new);
    let item = |field: &FieldRef| match field.name().as_str() {
        "" => child(&Arc::new(Field::clone(field).with_name("item"))),
        _ => child(field),
    };
    Ok(match data_type {
        Utf8View => Utf8,
        BinaryView | FixedSizeBinary(0) => Binary,
        Decimal32(precision, scale) | Decimal64(precision, scale) => Decimal128(*precision, *scale),
        RunEndEncoded(_, values) => storable_type(values.data_type(), version)?,
        Dictionary(key, values) => match storable_type(values, version)? {
            values @ (Utf8 | LargeUtf8 | Binary | LargeBinary) if version != V1 => {
                // The batches of one file can hold more values than an 8-bit or 16-bit key counts.
                let key = if is_narrow(key) {
                    Int32
                } else {
                    DataType::clone(key)
                };
                Dictionary(Box::new(key), Box::new(values))
            }
            values => values,
        },
        List(field) | ListView(field) => List(item(field)?),
        LargeList(field) | LargeListView(field) => LargeList(item(field)?),
        FixedSizeList(field, size) => {
            let field = item(field)?;
            let fits = match field.data_type() {
                Struct(_) => !matches!(version, V1 | V2_0 | V2_1),
                other => is_fixed_width(other),
            };
            if fits && *size > 0 {
                FixedSizeList(field, *size)
            } else {
                List(field)
            }
        }
        Struct(fields) => {
            let mut names = HashSet::new();
            if let Some(twice) = fields.iter().find(|field| !names.insert(field.name())) {
                return Err(format!("it has two fields named \"{}\"", twice.name()));
            }
            if fields.is_empty() {
                return Err("it has a struct without fields".to_owned());
            }
            Struct(fields.iter().map(child).collect::<Result<_, _>>()?)
        }
        Map(..) if matches!(version, V1 | V2_0 | V2_1) => {
            return Err(format!("maps need data_storage_version 2.2, not {version}"));
        }
        Map(entries, _) => Map(child(entries)?, false),
        Interval(_) | Union(..) => return Err(format!("Lance has no type for {data_type}")),
        other => other.clone(),
    })
}

fn is_fixed_width(data_type: &DataType) -> bool {
    match data_type {
        DataType::FixedSizeList(item, _) => is_fixed_width(item.data_type()),
        DataType::Boolean | DataType::FixedSizeBinary(_) => true,
        other => other.is_primitive(),
    }
}

fn is_narrow(key: &DataType) -> bool {
    key.primitive_width().is_some_and(|bytes| bytes < 4)
}

/// Whether a column has a dictionary with keys of 8 or 16 bits. Only other tools create those.
pub(crate) fn has_narrow_dictionary(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        Dictionary(key, _) => is_narrow(key),
        List(item) | LargeList(item) | FixedSizeList(item, _) | Map(item, _) => {
            has_narrow_dictionary(item.data_type())
        }
        Struct(fields) => fields.iter().any(|f| has_narrow_dictionary(f.data_type())),
        _ => false,
    }
}
