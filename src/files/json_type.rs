//! Infers the type of a JSON value, and merges the types of many values.
//!
//! Arrow's own inference sorts the keys, and rounds large integers to floats.

use std::fmt;

use arrow::datatypes::{DataType, Field, Fields};
use indexmap::IndexMap;
use serde::de::{Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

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

    fn merge_scalar(&mut self, other: Self) {
        if std::mem::discriminant(self) != std::mem::discriminant(&other) {
            self.merge(other);
        }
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
        let mut json_type = Self::Null;
        DeserializeSeed::deserialize(&mut json_type, deserializer)?;
        Ok(json_type)
    }
}

/// Merges the type of a value into this one. That allocates nothing unless the type changes.
impl<'de> DeserializeSeed<'de> for &mut JsonType {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut JsonType {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        self.merge_scalar(JsonType::Boolean);
        Ok(())
    }

    fn visit_i64<E>(self, value: i64) -> Result<(), E> {
        self.merge_scalar(match value.unsigned_abs() {
            ..=MAX_EXACT_IN_FLOAT => JsonType::Integer,
            _ => JsonType::LargeInteger,
        });
        Ok(())
    }

    fn visit_u64<E: serde::de::Error>(self, value: u64) -> Result<(), E> {
        match i64::try_from(value) {
            Ok(value) => self.visit_i64(value),
            // Only text keeps all its digits.
            Err(_) => self.visit_str(""),
        }
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        self.merge_scalar(JsonType::Float);
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        self.merge_scalar(JsonType::Text);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if !matches!(self, JsonType::List(_)) {
            self.merge(JsonType::List(Box::default()));
        }
        let item = match self {
            JsonType::List(item) => item.as_mut(),
            mixed => mixed,
        };
        while items.next_element_seed(&mut *item)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        if !matches!(self, JsonType::Object(_)) {
            self.merge(JsonType::Object(IndexMap::new()));
        }
        let fields = match self {
            JsonType::Object(fields) => fields,
            _ => &mut IndexMap::new(),
        };
        let mut expected = 0;
        while let Some(at) = entries.next_key_seed(FieldPosition { fields, expected })? {
            entries.next_value_seed(&mut fields[at])?;
            expected = at + 1;
        }
        Ok(())
    }
}

/// Finds a key among `fields`, or adds it. Most rows have their keys in the same order.
struct FieldPosition<'a> {
    fields: &'a mut IndexMap<String, JsonType>,
    expected: usize,
}

impl<'de> DeserializeSeed<'de> for FieldPosition<'_> {
    type Value = usize;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<usize, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for FieldPosition<'_> {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<usize, E> {
        let Self { fields, expected } = self;
        if (fields.get_index(expected)).is_some_and(|(name, _)| name == key) {
            return Ok(expected);
        }
        let known = fields.get_index_of(key);
        Ok(known.unwrap_or_else(|| fields.insert_full(key.to_owned(), JsonType::Null).0))
    }
}
