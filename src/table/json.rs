//! JSON columns: text in SQL, and JSONB in files.

use std::fmt;

use arrow::datatypes::{DataType, Field};
use lance_arrow::json::{ARROW_JSON_EXT_NAME, encode_json};
use lance_arrow::{ARROW_EXT_META_KEY, ARROW_EXT_NAME_KEY};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

/// How much of an invalid value its error shows.
const SHOWN_BYTES: usize = 40;

/// A field of the SQL type `JSON`.
pub(crate) fn field(name: &str) -> Field {
    let marks = [
        (
            ARROW_EXT_NAME_KEY.to_owned(),
            ARROW_JSON_EXT_NAME.to_owned(),
        ),
        (ARROW_EXT_META_KEY.to_owned(), String::new()),
    ];
    Field::new(name, DataType::Utf8, true).with_metadata(marks.into())
}

/// The JSONB of `text`, or why it has none.
///
/// The parser of Lance 14 recurses without a limit, and takes much that is not JSON: it stores an
/// empty text, `NaN` and `1e999` so that they read as `null`. So a strict parser goes first.
pub(crate) fn encode(text: &str) -> Result<Vec<u8>, String> {
    let invalid = |why: &dyn fmt::Display| {
        let (shown, rest) = text.split_at(text.floor_char_boundary(SHOWN_BYTES));
        let more = if rest.is_empty() { "" } else { ".." };
        format!("'{shown}{more}' is not valid JSON: {why}")
    };
    serde_json::from_str::<Valid>(text).map_err(|why| invalid(&why))?;
    encode_json(text).map_err(|why| invalid(&why))
}

/// Any value, of which nothing is kept. Serde's `IgnoredAny` checks neither depth nor numbers.
struct Valid;

impl<'de> Deserialize<'de> for Valid {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self)
    }
}

impl<'de> Visitor<'de> for Valid {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        while entries.next_entry::<Self, Self>()?.is_some() {}
        Ok(self)
    }
}
