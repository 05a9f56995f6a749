//! Infers the type of a JSON value, and merges the types of many values.
//!
//! Arrow's own inference sorts the keys, and rounds large integers to floats.

use std::fmt;

use arrow::datatypes::{DataType, Field, Fields};
use indexmap::IndexMap;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

/// Above this, a 64-bit float does not hold every integer.
const MAX_EXACT_IN_FLOAT: u64 = 1 << 53;

#[derive(Debug, Default, Clone)]
pub(super) enum JsonType {
    #[default]
    Null,
    Boolean,
    Integer,
    LargeInteger,
    Float,
    Text,
    /// Plain values of several types, or large integers beside floats. They are read as text.
    Scalars,
    List(Box<JsonType>),
    Object(IndexMap<String, JsonType>),
    /// Two of list, object and scalar, which no Arrow type holds together.
    Mixed,
}

impl JsonType {
    pub(super) fn merge(&mut self, other: Self) {
        use JsonType::*;
        *self = match (std::mem::take(self), other) {
            (Null, json_type) | (json_type, Null) => json_type,
            (List(mut item), List(other)) => {
                item.merge(*other);
                List(item)
            }
            (Object(mut fields), Object(others)) => {
                for (name, other) in others {
                    fields.entry(name).or_default().merge(other);
                }
                Object(fields)
            }
            (List(_) | Object(_) | Mixed, _) | (_, List(_) | Object(_) | Mixed) => Mixed,
            (Boolean, Boolean) => Boolean,
            (Integer, Integer) => Integer,
            (Integer | LargeInteger, Integer | LargeInteger) => LargeInteger,
            (Integer | Float, Integer | Float) => Float,
            (Text, Text) => Text,
            _ => Scalars,
        };
    }

    /// Whether this is an object with that field.
    pub(super) fn has_field(&self, name: &str) -> bool {
        matches!(self, Self::Object(fields) if fields.contains_key(name))
    }

    /// The paths of the fields that are text only because their values differ in type.
    pub(super) fn scalar_mixes(&self) -> Vec<Vec<String>> {
        match self {
            Self::Scalars => vec![Vec::new()],
            Self::List(item) => item.scalar_mixes(),
            Self::Object(fields) => {
                let mut paths = Vec::new();
                for (name, field) in fields {
                    for mut path in field.scalar_mixes() {
                        path.insert(0, name.clone());
                        paths.push(path);
                    }
                }
                paths
            }
            _ => Vec::new(),
        }
    }

    /// The fields of an object, or the path of one that has no single type.
    pub(super) fn fields(&self) -> Result<Fields, String> {
        let Self::Object(fields) = self else {
            return Ok(Fields::empty());
        };
        let field = |(name, json_type): (&String, &Self)| match json_type.data_type() {
            Ok(data_type) => Ok(Field::new(name, data_type, true)),
            Err(inner) if inner.is_empty() => Err(format!("{name:?}")),
            Err(inner) => Err(format!("{name:?}.{inner}")),
        };
        fields.iter().map(field).collect()
    }

    fn data_type(&self) -> Result<DataType, String> {
        Ok(match self {
            // A field that was always null is text, so that values can be added to it later.
            Self::Null | Self::Text | Self::Scalars => DataType::Utf8,
            Self::Boolean => DataType::Boolean,
            Self::Integer | Self::LargeInteger => DataType::Int64,
            Self::Float => DataType::Float64,
            Self::List(item) => DataType::new_list(item.data_type()?, true),
            Self::Object(_) => DataType::Struct(self.fields()?),
            Self::Mixed => return Err(String::new()),
        })
    }
}

impl<'de> Deserialize<'de> for JsonType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TypeVisitor)
    }
}

struct TypeVisitor;

impl<'de> Visitor<'de> for TypeVisitor {
    type Value = JsonType;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<JsonType, E> {
        Ok(JsonType::Null)
    }

    fn visit_bool<E>(self, _: bool) -> Result<JsonType, E> {
        Ok(JsonType::Boolean)
    }

    fn visit_i64<E>(self, value: i64) -> Result<JsonType, E> {
        Ok(match value.unsigned_abs() {
            ..=MAX_EXACT_IN_FLOAT => JsonType::Integer,
            _ => JsonType::LargeInteger,
        })
    }

    fn visit_u64<E: serde::de::Error>(self, value: u64) -> Result<JsonType, E> {
        i64::try_from(value).map_or(Ok(JsonType::Text), |value| self.visit_i64(value))
    }

    fn visit_f64<E>(self, _: f64) -> Result<JsonType, E> {
        Ok(JsonType::Float)
    }

    fn visit_str<E>(self, _: &str) -> Result<JsonType, E> {
        Ok(JsonType::Text)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<JsonType, A::Error> {
        let mut json_type = JsonType::Null;
        while let Some(item) = items.next_element()? {
            json_type.merge(item);
        }
        Ok(JsonType::List(Box::new(json_type)))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<JsonType, A::Error> {
        let mut fields = IndexMap::<String, JsonType>::new();
        while let Some((name, value)) = entries.next_entry()? {
            fields.entry(name).or_default().merge(value);
        }
        Ok(JsonType::Object(fields))
    }
}
