//! A write as plain data: all that another process needs to stage files for it or to commit them.
//!
//! It holds no credentials and no manifest.

use std::collections::HashMap;

use datafusion::common::{Result, exec_datafusion_err, exec_err};
use lance_core::datatypes::Schema;
use lance_file::datatypes::{Fields, FieldsWithMeta};
use prost::Message;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::options::Settings;
use crate::table::ReadVersion;

const MAGIC: &[u8; 4] = b"DFLW";
const FORMAT_VERSION: u8 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mode {
    /// Makes a table that must not exist.
    Create,
    /// Adds rows, making the table if there is none.
    Append,
    /// Replaces the rows and the definition, making the table if there is none.
    Redefine,
    /// Replaces the rows and keeps the definition.
    Overwrite,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct WriteSpec {
    /// Names this write in the table's history, so that a repeated commit finds it.
    pub(crate) id: String,
    pub(crate) uri: String,
    pub(crate) mode: Mode,
    /// The version that the write was planned on. `None` if there was no table.
    #[serde(rename = "basis")]
    pub(crate) read_version: Option<ReadVersion>,
    /// What is written was computed from the table.
    pub(crate) reads_target: bool,
    /// The schema of the staged files, with their field ids.
    #[serde(
        serialize_with = "serialize_schema",
        deserialize_with = "deserialize_schema"
    )]
    pub(crate) schema: Schema,
    /// How many of the last columns of `schema` the write adds to the table.
    #[serde(default)]
    pub(crate) new_columns: usize,
    pub(crate) settings: Settings,
}

pub(crate) fn new_id() -> String {
    uuid::Uuid::new_v4().hyphenated().to_string()
}

/// Magic, format version, checksum, JSON.
pub(crate) fn to_bytes(value: &impl Serialize) -> Result<Vec<u8>> {
    let body = serde_json::to_vec(value).map_err(|error| exec_datafusion_err!("{error}"))?;
    let checksum = crc32fast::hash(&body).to_le_bytes();
    Ok([MAGIC.as_slice(), &[FORMAT_VERSION], &checksum, &body].concat())
}

pub(crate) fn from_bytes<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    let header = bytes
        .strip_prefix(MAGIC)
        .and_then(<[u8]>::split_first_chunk::<5>);
    let Some(([version, checksum @ ..], body)) = header else {
        return exec_err!("these bytes are not a serialised {what}");
    };
    if *version != FORMAT_VERSION {
        return exec_err!(
            "this {what} has format {version}, and this release reads {FORMAT_VERSION}"
        );
    }
    if crc32fast::hash(body).to_le_bytes() != *checksum {
        return exec_err!("this serialised {what} is damaged");
    }
    serde_json::from_slice(body)
        .map_err(|error| exec_datafusion_err!("cannot read a {what}: {error}"))
}

#[derive(Message)]
struct SchemaMessage {
    #[prost(message, repeated, tag = "1")]
    fields: Vec<lance_file::format::pb::Field>,
    #[prost(map = "string, bytes", tag = "2")]
    metadata: HashMap<String, Vec<u8>>,
}

fn serialize_schema<S: Serializer>(schema: &Schema, serializer: S) -> Result<S::Ok, S::Error> {
    let FieldsWithMeta { fields, metadata } = schema.into();
    let fields = fields.0;
    serializer.serialize_bytes(&SchemaMessage { fields, metadata }.encode_to_vec())
}

fn deserialize_schema<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Schema, D::Error> {
    let bytes = Vec::<u8>::deserialize(deserializer)?;
    let message = SchemaMessage::decode(bytes.as_slice()).map_err(D::Error::custom)?;
    let (fields, metadata) = (Fields(message.fields), message.metadata);
    Schema::try_from(FieldsWithMeta { fields, metadata }).map_err(D::Error::custom)
}
