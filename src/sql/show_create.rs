//! `SHOW CREATE TABLE` on a Lance table: the statement that makes an empty table like it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use datafusion::common::{not_impl_err, plan_datafusion_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, ShowCreateObject};
use datafusion::sql::sqlparser::keywords::ALL_KEYWORDS;
use lance::Dataset;
use lance_arrow::json::lance_json_to_arrow_json;
use lance_core::datatypes::Field as LanceField;
use lance_table::io::commit::ManifestNamingScheme;

use super::columns::edit_metadata;
use super::expressions;
use super::metadata::SCHEMA_METADATA;
use crate::error::without_credentials;
use crate::options::{self, COMMENT_KEY};
use crate::table::{Layout, blob_field, sql_field};
use crate::{LanceTableProvider, TableVersion, catalog};

/// Keywords that are common as names, and mean nothing else where a name can stand.
const HARMLESS_KEYWORDS: [&str; 3] = ["id", "name", "value"];

/// The result of `statement`, if it is `SHOW CREATE TABLE` of a Lance table. Its columns are those
/// that DataFusion gives for other tables.
pub(super) async fn run(
    state: &SessionState,
    statement: &Statement,
) -> Result<Option<RecordBatch>> {
    let Statement::Statement(statement) = statement else {
        return Ok(None);
    };
    let ast::Statement::ShowCreate {
        obj_type: ShowCreateObject::Table,
        obj_name,
    } = &**statement
    else {
        return Ok(None);
    };
    let name = expressions::table_name(state, obj_name.clone())?;
    catalog::find_schema(state, &name).await?;
    let (mut table, name) = match catalog::branches::split(state, &name) {
        // CREATE TABLE makes no branch, so the statement has the name of the branch's table.
        Some((owner, _)) => (catalog::table(state, &name).await?, owner),
        None => {
            let schema = state.schema_for_ref(name.clone())?;
            let Some(found) = schema.table(name.table()).await? else {
                let shown = without_credentials(&name.to_string());
                return Err(plan_datafusion_err!("table '{shown}' not found"));
            };
            match found.downcast_ref::<LanceTableProvider>() {
                Some(table) => (table.clone(), name.clone()),
                None => return Ok(None),
            }
        }
    };
    if !table.table().is_pinned() {
        table = table.at_version(TableVersion::Latest).await?;
    }

    let defaults = &state.config_options().catalog;
    let shown = without_credentials(name.table());
    // CREATE TABLE takes no path, so such a table is named after its folder.
    let own_name = match catalog::is_path(name.table()) {
        true => {
            let folder = shown.trim_end_matches('/').rsplit('/').next();
            folder.unwrap_or_default().trim_end_matches(".lance")
        }
        false => name.table(),
    };
    let parts = [name.catalog(), name.schema(), Some(own_name)];
    let parts: Vec<_> = parts.into_iter().flatten().map(identifier).collect();
    let definition = create_statement(&parts.join("."), table.table().opened())?;
    let text = |value: &str| -> ArrayRef { Arc::new(StringArray::from(vec![value])) };
    let catalog = name.catalog().unwrap_or(&defaults.default_catalog);
    let schema = name.schema().unwrap_or(&defaults.default_schema);
    Ok(Some(RecordBatch::try_from_iter([
        ("table_catalog", text(catalog)),
        ("table_schema", text(schema)),
        ("table_name", text(&shown)),
        ("definition", text(&definition)),
    ])?))
}

fn create_statement(name: &str, dataset: &Dataset) -> Result<String> {
    let stored = dataset.schema();
    let mut columns = (stored.fields.iter().map(column)).collect::<Result<Vec<_>>>()?;
    // A key inside a struct is part of that field's metadata.
    let key = stored.unenforced_primary_key().into_iter();
    let key = key.filter(|field| field.parent_id < 0);
    let key: Vec<_> = key.map(|field| identifier(&field.name)).collect();
    columns.extend(clause("PRIMARY KEY", &key));

    let schema = Schema::from(stored);
    let layout = Layout::of(&schema)?;
    let order = layout.order.iter().map(|(column, by)| {
        let direction = if by.descending { " DESC" } else { "" };
        let nulls = if by.nulls_first { "FIRST" } else { "LAST" };
        let column = identifier(schema.field(*column).name());
        format!("{column}{direction} NULLS {nulls}")
    });
    let mut properties = options::properties(dataset.config());
    let comment = properties.remove(COMMENT_KEY);
    let properties = properties.iter();
    let properties = properties.map(|(key, value)| format!("{} = {}", string(key), string(value)));

    let clauses = [
        clause(&format!("CREATE TABLE {name}"), &columns),
        clause("PARTITIONED BY", &partition_terms(&layout, &schema)),
        clause("WITH ORDER", &Vec::from_iter(order)),
        comment.map(|text| format!("COMMENT {}", string(&text))),
        clause("WITH", &creation_options(dataset)),
        clause("TBLPROPERTIES", &Vec::from_iter(properties)),
    ];
    Ok(Vec::from_iter(clauses.into_iter().flatten()).join(" "))
}

fn clause(head: &str, items: &[String]) -> Option<String> {
    (!items.is_empty()).then(|| format!("{head} ({})", items.join(", ")))
}

fn partition_terms(layout: &Layout, schema: &Schema) -> Vec<String> {
    let name = |column: usize| identifier(schema.field(column).name());
    let terms = layout.terms().map(|(column, by)| by.term(name(column)));
    terms.collect()
}

/// The options that cannot change later, where they are not the default.
fn creation_options(dataset: &Dataset) -> Vec<String> {
    let (manifest, mut options) = (dataset.manifest(), Vec::new());
    let version = manifest.data_storage_format.lance_file_format();
    if version != lance_file::version::stable_file_version() {
        options.push(format!("data_storage_version = '{version}'"));
    }
    if manifest.uses_stable_row_ids() {
        options.push("enable_stable_row_ids = true".to_owned());
    }
    if dataset.manifest_location().naming_scheme == ManifestNamingScheme::V1 {
        options.push("enable_v2_manifest_paths = false".to_owned());
    }
    // The other bases are the tables that this one was cloned or branched from.
    let bases = (manifest.base_paths.values()).filter(|base| !base.is_dataset_root);
    let bases = bases.map(|base| {
        let name = (base.name.clone()).unwrap_or_else(|| format!("base{}", base.id));
        (
            base.id,
            format!("{name}={}", without_credentials(&base.path)),
        )
    });
    let bases = Vec::from_iter(BTreeMap::from_iter(bases).into_values());
    if !bases.is_empty() {
        options.push(format!("initial_bases = {}", string(&bases.join(", "))));
    }
    if !dataset.schema().metadata.is_empty() {
        let metadata = json(&dataset.schema().metadata);
        options.push(format!("{SCHEMA_METADATA} = {metadata}"));
    }
    options
}

fn column(stored: &LanceField) -> Result<String> {
    let mut field = sql_field(stored, false);
    if !stored.is_blob() {
        // SQL reads a blob inside a struct as its descriptor, which is not what defines it.
        let defined = lance_json_to_arrow_json(&Field::from(stored));
        field.set_data_type(defined.data_type().clone());
    }
    let marked = take_marked_type(&mut field);
    let mut options = Vec::new();
    let field = edit_metadata(&field, "", &mut |option, metadata| {
        if !metadata.is_empty() {
            let option = match option.contains('.') {
                true => identifier(&option),
                false => option,
            };
            options.push(format!("{option} = {}", json(&std::mem::take(metadata))));
        }
    });
    let data_type = match marked.or_else(|| sql_type(field.data_type())) {
        Some(spelled) => spelled,
        None => arrow_type(&field)?,
    };
    let parts = [
        Some(identifier(field.name())),
        Some(data_type),
        (!field.is_nullable()).then(|| "NOT NULL".to_owned()),
        (stored.metadata.get(COMMENT_KEY)).map(|text| format!("COMMENT {}", string(text))),
        clause("OPTIONS", &options),
    ];
    Ok(Vec::from_iter(parts.into_iter().flatten()).join(" "))
}

/// `JSON` or `BLOB`, if `field` is one. The metadata that the name stands for is removed.
fn take_marked_type(field: &mut Field) -> Option<String> {
    let types = [
        ("JSON", crate::table::json::field("")),
        ("BLOB", blob_field("")),
    ];
    let (name, marked) = types.into_iter().find(|(_, marked)| {
        let mut marks = marked.metadata().iter();
        marked.data_type() == field.data_type()
            && marks
                .all(|(key, value)| field.metadata().get(key).map_or("", String::as_str) == value)
    })?;
    (field.metadata_mut()).retain(|key, _| !marked.metadata().contains_key(key));
    Some(name.to_owned())
}

/// The SQL type that is stored as exactly `data_type`, whatever the session's settings.
fn sql_type(data_type: &DataType) -> Option<String> {
    use DataType::*;
    let inner = |field: &Field| sql_type(field.data_type()).filter(|_| field.is_nullable());
    let item = |field: &Field| inner(field).filter(|_| field.name() == "item");
    let name = match data_type {
        Boolean => "BOOLEAN",
        Int8 => "TINYINT",
        Int16 => "SMALLINT",
        Int32 => "INT",
        Int64 => "BIGINT",
        UInt8 => "TINYINT UNSIGNED",
        UInt16 => "SMALLINT UNSIGNED",
        UInt32 => "INT UNSIGNED",
        UInt64 => "BIGINT UNSIGNED",
        Float32 => "FLOAT",
        Float64 => "DOUBLE",
        Utf8 => "TEXT",
        Binary => "BYTEA",
        Date32 => "DATE",
        Time64(TimeUnit::Nanosecond) => "TIME",
        Timestamp(TimeUnit::Second, None) => "TIMESTAMP(0)",
        Timestamp(TimeUnit::Millisecond, None) => "TIMESTAMP(3)",
        Timestamp(TimeUnit::Microsecond, None) => "TIMESTAMP(6)",
        Timestamp(TimeUnit::Nanosecond, None) => "TIMESTAMP",
        Decimal128(precision, scale @ 0..) | Decimal256(precision @ 39.., scale @ 0..) => {
            return Some(format!("DECIMAL({precision}, {scale})"));
        }
        List(field) => return Some(format!("{}[]", item(field)?)),
        FixedSizeList(field, size) => return Some(format!("{}[{size}]", item(field)?)),
        Struct(fields) => {
            let fields = fields.iter();
            let fields = fields.map(|f| Some(format!("{} {}", identifier(f.name()), inner(f)?)));
            let fields = fields.collect::<Option<Vec<_>>>()?.join(", ");
            // sqlparser 0.62 takes `>>` for one token, and loses count before a `[]`.
            let space = if fields.ends_with('>') { " " } else { "" };
            return Some(format!("STRUCT<{fields}{space}>"));
        }
        _ => return None,
    };
    Some(name.to_owned())
}

fn arrow_type(field: &Field) -> Result<String> {
    let text = field.data_type().to_string();
    // `DataType::from_str` of Arrow 58 does not undo the escapes in a field's name.
    if text.parse::<DataType>().ok().as_ref() != Some(field.data_type()) {
        let name = field.name();
        return not_impl_err!("the type of column \"{name}\" cannot be written in SQL: {text}");
    }
    Ok(format!("ARROW({})", string(&text)))
}

// The `Display` of sqlparser 0.62 leaves a doubled quote as it is, which changes the value.
fn identifier(name: &str) -> String {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    let is_keyword = ALL_KEYWORDS.contains(&name.to_ascii_uppercase().as_str());
    let is_bare = name.starts_with(|c: char| is_plain(c) && !c.is_ascii_digit())
        && name.chars().all(is_plain)
        && (!is_keyword || HARMLESS_KEYWORDS.contains(&name));
    match is_bare {
        true => name.to_owned(),
        false => format!("\"{}\"", name.replace('"', "\"\"")),
    }
}

fn string(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

fn json(metadata: &HashMap<String, String>) -> String {
    let entries = BTreeMap::from_iter(metadata).into_iter();
    let entries = entries.map(|(key, value)| (key.clone(), serde_json::Value::from(value.clone())));
    string(&serde_json::Value::Object(entries.collect()).to_string())
}
