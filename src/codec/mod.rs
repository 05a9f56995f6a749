//! Lance's tables and plan nodes as bytes, for `datafusion-proto` and Ballista.
//!
//! Bytes name a table by its URI and version, and never hold its manifest or credentials. Codecs
//! are synchronous, so what they decode is a stand-in that opens the table when it is first used.
//! Whatever is not ours goes to an inner codec.

mod access;
mod deferred;
mod logical;
mod physical;
mod scan;
mod search;
mod source;
mod table;

use arrow::datatypes::Schema;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::config::ExtensionOptions;
use datafusion::error::{DataFusionError, Result};
use datafusion_proto::protobuf;
use prost::Message;

pub use logical::LanceLogicalCodec;
pub use physical::LancePhysicalCodec;

use crate::LanceOptions;

/// No protobuf message starts with a zero, so an inner codec's bytes cannot be taken for ours.
const MAGIC: &[u8] = b"\0lance";
const FORMAT_VERSION: u8 = 1;

/// The byte after the format version, which says what follows.
mod kind {
    pub(super) const SCAN: u8 = 1;
    pub(super) const SEARCH: u8 = 2;
    pub(super) const WRITE: u8 = 3;
    pub(super) const TABLE: u8 = 4;
    pub(super) const WRITE_TARGET: u8 = 5;
    pub(super) const DECIMAL_ARITHMETIC: u8 = 6;
    pub(super) const JOIN_KEYS: u8 = 7;
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [MAGIC, &[FORMAT_VERSION, kind], body].concat()
}

/// The kind and the body, or `None` for bytes that are not ours.
fn unframe(bytes: &[u8]) -> Result<Option<(u8, &[u8])>> {
    match bytes.strip_prefix(MAGIC) {
        None => Ok(None),
        Some([FORMAT_VERSION, kind, body @ ..]) => Ok(Some((*kind, body))),
        Some(_) => exec_err!("this plan was serialised by another release of datafusion-lance"),
    }
}

fn damaged(cause: impl std::fmt::Display) -> DataFusionError {
    exec_datafusion_err!("a serialised Lance plan is damaged: {cause}")
}

fn decode<M: Message + Default>(body: &[u8]) -> Result<M> {
    M::decode(body).map_err(damaged)
}

fn schema_to_wire(schema: &Schema) -> Result<protobuf::Schema> {
    Ok(schema.try_into()?)
}

fn schema_from_wire(schema: &protobuf::Schema) -> Result<Schema> {
    Ok(schema.try_into()?)
}

#[derive(Clone, Message)]
struct OptionsMessage {
    #[prost(btree_map = "string, string", tag = "1")]
    values: std::collections::BTreeMap<String, String>,
}

impl OptionsMessage {
    fn new(options: &LanceOptions) -> Self {
        let entries = options.entries().into_iter();
        let values = entries.filter_map(|entry| Some((entry.key, entry.value?)));
        let values = values.collect();
        Self { values }
    }

    fn read(&self) -> Result<LanceOptions> {
        let mut options = LanceOptions::default();
        for (key, value) in &self.values {
            options.set(key, value)?;
        }
        Ok(options)
    }
}

/// The methods for functions, which the logical and the physical trait spell alike.
macro_rules! pass_functions_to_inner {
    () => {
        super::pass_functions_to_inner!(try_encode_udf, try_decode_udf, ScalarUDF);
        super::pass_functions_to_inner!(try_encode_udaf, try_decode_udaf, AggregateUDF);
        super::pass_functions_to_inner!(try_encode_udwf, try_decode_udwf, WindowUDF);
    };
    ($encode:ident, $decode:ident, $function:ty) => {
        fn $encode(&self, function: &$function, buf: &mut Vec<u8>) -> Result<()> {
            self.inner.$encode(function, buf)
        }

        fn $decode(&self, name: &str, buf: &[u8]) -> Result<Arc<$function>> {
            self.inner.$decode(name, buf)
        }
    };
}
use pass_functions_to_inner;
