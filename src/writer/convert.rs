//! Converts incoming batches to a table's stored types, or fails if that would change a value.
//!
//! Columns and struct fields are matched by name, and a missing one is NULL. A value that would
//! not read back as it was given is an error that names its column.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, GenericListArray, LargeBinaryArray, MapArray,
    OffsetSizeTrait, RecordBatch, StructArray, make_array, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use arrow::error::ArrowError;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, plan_err};
use lance_arrow::FieldExt;
use lance_arrow::json::{has_json_fields, is_json_field};
use lance_file::version::ConcreteFileVersion;

use super::packed::packable;
use crate::table::{DESCRIPTOR_ONLY, child_at, is_blob_descriptor, json};
use crate::transaction::Target;

/// Keeps a converted column well within the 32-bit offsets of Utf8 and Binary.
const MAX_COLUMN_BYTES: usize = 1 << 30;

#[derive(Debug)]
pub(crate) struct Converter {
    schema: SchemaRef,
    /// For each stored column, its position in the input.
    sources: Vec<Option<usize>>,
    input_names: Vec<String>,
    version: ConcreteFileVersion,
}

impl Converter {
    /// Converts rows of `input` to the types of the table that `target` writes to.
    pub(crate) fn for_target(target: &Target, input: &Schema) -> Result<Self> {
        Self::new(input, Arc::clone(target.schema()), target.file_version)
    }

    /// Fails if the columns of `input` do not fit `schema`. Lance's system columns are ignored.
    pub(crate) fn new(
        input: &Schema,
        schema: SchemaRef,
        version: ConcreteFileVersion,
    ) -> Result<Self> {
        let mut sources = vec![None; schema.fields().len()];
        for (position, field) in input.fields().iter().enumerate() {
            let name = field.name();
            match schema.index_of(name) {
                Ok(column) if sources[column].replace(position).is_none() => {}
                Ok(_) => return plan_err!("column \"{name}\" is given twice"),
                Err(_) if lance_core::is_system_column(name) => {}
                Err(_) => return plan_err!("the table has no column \"{name}\""),
            }
        }
        for (field, source) in schema.fields().iter().zip(&sources) {
            let name = field.name();
            let Some(source) = source else {
                if field.is_nullable() {
                    continue;
                }
                return plan_err!("column \"{name}\" is NOT NULL and needs a value");
            };
            let empty = arrow::array::new_empty_array(input.field(*source).data_type());
            if let Err(error) = convert(&empty, field) {
                return plan_err!("cannot write column \"{name}\": {}", reason(error));
            }
        }
        Ok(Self {
            schema,
            sources,
            input_names: input
                .fields()
                .iter()
                .map(|field| field.name().clone())
                .collect(),
            version,
        })
    }

    /// Leaves string views unconverted in the `Utf8` columns for which `may_wait` is true. The caller
    /// converts them later, as part of a copy that it makes anyway.
    pub(super) fn keeping_views(self, input: &Schema, may_wait: impl Fn(usize) -> bool) -> Self {
        let fields = self.schema.fields().iter().zip(&self.sources).enumerate();
        let fields = fields.map(|(column, (field, source))| {
            let given = source.map(|source| input.field(source).data_type());
            match (given, field.data_type()) {
                (Some(DataType::Utf8View), DataType::Utf8) if may_wait(column) => {
                    Arc::new(Field::clone(field).with_data_type(DataType::Utf8View))
                }
                _ => Arc::clone(field),
            }
        });
        let metadata = self.schema.metadata.clone();
        let schema = Arc::new(Schema::new_with_metadata(Vec::from_iter(fields), metadata));
        Self { schema, ..self }
    }

    pub(crate) fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The rows of `batch` in stored types: one batch, or several if one could not hold them.
    pub(crate) fn convert(&self, batch: &RecordBatch) -> Result<Vec<RecordBatch>> {
        let rows = batch.num_rows();
        if !batch
            .schema_ref()
            .fields()
            .iter()
            .map(|field| field.name())
            .eq(&self.input_names)
        {
            return plan_err!("all batches of a write must have the same columns");
        }
        if rows > 1
            && batch
                .columns()
                .iter()
                .any(|c| view_bytes(c) > MAX_COLUMN_BYTES)
        {
            let mut halves = self.convert(&batch.slice(0, rows / 2))?;
            halves.extend(self.convert(&batch.slice(rows / 2, rows - rows / 2))?);
            return Ok(halves);
        }
        let fields = self.schema.fields().iter().zip(&self.sources);
        let columns = fields.map(|(field, source)| {
            let column = match source {
                Some(source) => convert(batch.column(*source), field),
                None => Ok(new_null_array(field.data_type(), rows)),
            };
            let column = column.and_then(|column| self.checked(column, field));
            column.map_err(|error| cannot_write(field, error))
        });
        let columns = columns.collect::<Result<_>>()?;
        Ok(vec![RecordBatch::try_new(
            Arc::clone(&self.schema),
            columns,
        )?])
    }

    fn checked(&self, column: ArrayRef, field: &Field) -> Result<ArrayRef, ArrowError> {
        if !field.is_nullable() && column.logical_null_count() > 0 {
            return refuse("it is NOT NULL, and a value is NULL".to_owned());
        }
        if matches!(
            self.version,
            ConcreteFileVersion::V1 | ConcreteFileVersion::V2_0
        ) && let Some(lost) = lost_in(self.version, &column, field.is_nullable())
        {
            let version = self.version;
            return refuse(format!(
                "files of data_storage_version {version} cannot hold {lost}"
            ));
        }
        packable(column, field)
    }
}

/// One column in the type of `field`. It is not checked for NULLs.
pub(super) fn convert_column(array: &ArrayRef, field: &Field) -> Result<ArrayRef> {
    convert(array, field).map_err(|error| cannot_write(field, error))
}

fn cannot_write(field: &Field, error: ArrowError) -> DataFusionError {
    let name = field.name();
    exec_datafusion_err!("cannot write column \"{name}\": {}", reason(error))
}

fn view_bytes(column: &ArrayRef) -> usize {
    match column.data_type() {
        DataType::Utf8View => column.as_string_view().total_buffer_bytes_used(),
        DataType::BinaryView => column.as_binary_view().total_buffer_bytes_used(),
        _ => 0,
    }
}

/// Names a kind of value in `array` that files of `version` would store as another value.
fn lost_in(version: ConcreteFileVersion, array: &ArrayRef, nullable: bool) -> Option<&'static str> {
    let legacy = version == ConcreteFileVersion::V1;
    let has_nulls = array.null_count() > 0;
    match array.data_type() {
        DataType::Struct(_) if has_nulls => return Some("a NULL struct"),
        DataType::Dictionary(..) if legacy => return Some("new values of a dictionary"),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Binary | DataType::LargeBinary => {
            let empty = || {
                let bytes = cast(array, &DataType::LargeBinary).ok()?;
                let mut values = bytes.as_binary::<i64>().iter().flatten();
                values
                    .any(<[u8]>::is_empty)
                    .then_some("an empty value in a nullable column")
            };
            return if legacy && nullable { empty() } else { None };
        }
        _ if legacy && has_nulls => return Some("NULL in this type"),
        _ => {}
    }
    let children = array.to_data().child_data().to_vec();
    (children.into_iter()).find_map(|child| lost_in(version, &make_array(child), true))
}

fn convert(array: &ArrayRef, field: &Field) -> Result<ArrayRef, ArrowError> {
    use DataType::*;
    let (from, to) = (array.data_type(), field.data_type());
    if from == to {
        return Ok(Arc::clone(array));
    }
    match (from, to) {
        (Null, _) => Ok(new_null_array(to, array.len())),
        (RunEndEncoded(_, values), _) => convert(&cast(array, values.data_type())?, field),
        (Dictionary(..), Dictionary(..)) if family(from).is_some_and(|f| Some(f) == family(to)) => {
            cast(array, to)
        }
        (Dictionary(_, values), _) => convert(&cast(array, values)?, field),
        (_, Dictionary(_, values)) => {
            let plain = Field::new("", DataType::clone(values), true);
            cast(&convert(array, &plain)?, to)
        }
        (Utf8 | LargeUtf8 | Utf8View, _) if is_json_field(field) => {
            let texts = cast(array, &Utf8View)?;
            let texts = texts.as_string_view().iter();
            let stored = texts.map(|text| text.map(json::encode).transpose());
            let stored: LargeBinaryArray = stored.collect::<Result<_, _>>().or_else(refuse)?;
            Ok(Arc::new(stored))
        }
        (Binary | LargeBinary | BinaryView, Struct(fields)) if field.is_blob_v2() => {
            let data = Field::new("data", from.clone(), true);
            let (columns, nulls) = (vec![Arc::clone(array)], array.nulls().cloned());
            let blobs = StructArray::try_new(vec![data].into(), columns, nulls)?;
            Ok(Arc::new(convert_struct(&blobs, fields)?))
        }
        (Struct(_), Struct(_)) if field.is_blob_v2() && is_blob_descriptor(from) => {
            match array.null_count() == array.len() {
                true => Ok(new_null_array(to, array.len())),
                false => refuse(DESCRIPTOR_ONLY.to_owned()),
            }
        }
        (Struct(_), Struct(fields)) => Ok(Arc::new(convert_struct(array.as_struct(), fields)?)),
        (Map(..), Map(entries, sorted)) => convert_map(array.as_map(), entries, *sorted),
        (
            List(item)
            | LargeList(item)
            | ListView(item)
            | LargeListView(item)
            | FixedSizeList(item, _),
            List(to_item) | LargeList(to_item) | FixedSizeList(to_item, _),
        ) => {
            let item = Arc::new(Field::clone(item).with_nullable(true));
            match to {
                List(_) => convert_list::<i32>(&cast(array, &List(item))?, to_item),
                FixedSizeList(_, size) => {
                    let lists = cast(array, &FixedSizeList(item, *size))?;
                    let lists = lists.as_fixed_size_list();
                    let (values, nulls) =
                        (convert(lists.values(), to_item)?, lists.nulls().cloned());
                    let lists =
                        FixedSizeListArray::try_new(Arc::clone(to_item), *size, values, nulls);
                    Ok(Arc::new(lists?))
                }
                _ => convert_list::<i64>(&cast(array, &LargeList(item))?, to_item),
            }
        }
        _ => match family(from).filter(|_| family(from) == family(to)) {
            Some(Family::Text | Family::Bytes) => cast(array, to),
            Some(_) => {
                let converted = cast(array, to)?;
                if cast(&converted, from).is_ok_and(|back| &back == array) {
                    return Ok(converted);
                }
                refuse(format!(
                    "a value of type {from} would change when stored as {to}"
                ))
            }
            None => refuse(format!("values of type {from} do not fit type {to}")),
        },
    }
}

fn convert_struct(array: &StructArray, fields: &Fields) -> Result<StructArray, ArrowError> {
    for (position, given) in array.fields().iter().enumerate() {
        let name = given.name();
        if fields.find(name).is_none() {
            return refuse(format!("it has no field \"{name}\""));
        }
        if array
            .fields()
            .find(name)
            .is_some_and(|(first, _)| first != position)
        {
            return refuse(format!("field \"{name}\" is given twice"));
        }
    }
    let columns = fields
        .iter()
        .map(|field| match array.column_by_name(field.name()) {
            // The text under a NULL struct need not be JSON.
            Some(_) if field.is_nullable() && has_json_fields(field) => {
                let parent: ArrayRef = Arc::new(array.clone());
                convert(&child_at(&parent, &[field.name().clone()])?, field)
            }
            Some(column) => convert(column, field),
            None => Ok(new_null_array(field.data_type(), array.len())),
        });
    let (columns, nulls) = (columns.collect::<Result<_, _>>()?, array.nulls().cloned());
    StructArray::try_new_with_length(fields.clone(), columns, nulls, array.len())
}

fn convert_list<O: OffsetSizeTrait>(
    lists: &ArrayRef,
    item: &FieldRef,
) -> Result<ArrayRef, ArrowError> {
    let lists = lists.as_list::<O>();
    let (offsets, nulls) = (lists.offsets().clone(), lists.nulls().cloned());
    let values = convert(lists.values(), item)?;
    Ok(Arc::new(GenericListArray::try_new(
        Arc::clone(item),
        offsets,
        values,
        nulls,
    )?))
}

/// Keys and values are matched by position, because writers name them differently.
fn convert_map(maps: &MapArray, entries: &FieldRef, sorted: bool) -> Result<ArrayRef, ArrowError> {
    let DataType::Struct(fields) = entries.data_type() else {
        return refuse("its entries are not pairs".to_owned());
    };
    let columns = maps.entries().columns().iter().zip(fields);
    let columns = columns.map(|(column, field)| convert(column, field));
    let pairs = StructArray::try_new(fields.clone(), columns.collect::<Result<_, _>>()?, None)?;
    let (offsets, nulls) = (maps.offsets().clone(), maps.nulls().cloned());
    Ok(Arc::new(MapArray::try_new(
        Arc::clone(entries),
        offsets,
        pairs,
        nulls,
        sorted,
    )?))
}

/// A value is converted only to another type of its family.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Text,
    Bytes,
    Number,
    Date,
    Time,
    Instant,
    WallClock,
    Duration,
}

fn family(data_type: &DataType) -> Option<Family> {
    use DataType::*;
    Some(match data_type {
        Dictionary(_, values) => {
            family(values).filter(|f| matches!(f, Family::Text | Family::Bytes))?
        }
        Utf8 | LargeUtf8 | Utf8View => Family::Text,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Family::Bytes,
        Date32 | Date64 => Family::Date,
        Time32(_) | Time64(_) => Family::Time,
        Timestamp(_, Some(_)) => Family::Instant,
        Timestamp(_, None) => Family::WallClock,
        Duration(_) => Family::Duration,
        other if other.is_numeric() => Family::Number,
        _ => return None,
    })
}

/// Fails on a value that does not fit, where Arrow's default cast gives NULL.
fn cast(array: &dyn Array, to: &DataType) -> Result<ArrayRef, ArrowError> {
    let options = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    cast_with_options(array, to, &options)
}

fn refuse<T>(why: String) -> Result<T, ArrowError> {
    Err(ArrowError::CastError(why))
}

fn reason(error: ArrowError) -> String {
    match error {
        ArrowError::CastError(why) | ArrowError::InvalidArgumentError(why) => why,
        other => other.to_string(),
    }
}
