//! Lists and mappings as people write them in the configuration files.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::yaml::NEEDS_QUOTES;
use crate::error::unknown;

/// A list, where one value alone may be written without brackets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> std::ops::Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct OneOrMany<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrMany<T> {
            type Value = Vec<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a list")
            }
            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list))
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                T::deserialize(StrDeserializer::new(text)).map(|value| vec![value])
            }
            fn visit_bool<E: de::Error>(self, _: bool) -> Result<Vec<T>, E> {
                Err(E::custom(NEEDS_QUOTES))
            }
            fn visit_u64<E: de::Error>(self, _: u64) -> Result<Vec<T>, E> {
                Err(E::custom(NEEDS_QUOTES))
            }
            fn visit_i64<E: de::Error>(self, _: i64) -> Result<Vec<T>, E> {
                Err(E::custom(NEEDS_QUOTES))
            }
            fn visit_f64<E: de::Error>(self, _: f64) -> Result<Vec<T>, E> {
                Err(E::custom(NEEDS_QUOTES))
            }
        }
        from.deserialize_any(OneOrMany(PhantomData)).map(Self)
    }
}

impl<T: JsonSchema> JsonSchema for List<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("ListOf{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let one = json_schema!({ "anyOf": [generator.subschema_for::<T>(), { "type": "number" }] });
        json_schema!({ "anyOf": [one, { "type": "array", "items": one }] })
    }
}

/// A mapping that keeps its order and refuses a repeated key, which would drop the first silently.
#[derive(Clone, Debug)]
pub struct Named<T>(pub Vec<(String, T)>);

impl<T> Default for Named<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Named<T> {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    pub fn get(&self, name: &str) -> Option<&T> {
        self.iter()
            .find(|(own, _)| *own == name)
            .map(|(_, value)| value)
    }

    /// The entry that a user means by `name`, under its own spelling.
    pub fn lookup(&self, kind: &str, name: &str) -> Result<(&str, &T), String> {
        (self.iter().find(|(own, _)| *own == name))
            .or_else(|| self.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)))
            .ok_or_else(|| unknown(kind, name, self.names()))
    }

    pub fn insert(&mut self, name: &str, value: T) {
        match self.0.iter_mut().find(|(own, _)| own == name) {
            Some((_, old)) => *old = value,
            None => self.0.push((name.into(), value)),
        }
    }
}

/// Checks a key inside the visitor, so that an error points at its line.
struct NewKey<'a, T>(&'a Named<T>);

impl<'de, T> de::DeserializeSeed<'de> for NewKey<'_, T> {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<String, D::Error> {
        from.deserialize_str(self)
    }
}

impl<T> Visitor<'_> for NewKey<'_, T> {
    type Value = String;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a name")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<String, E> {
        const MAX_ENTRIES: usize = 5000;
        match self.0.get(key) {
            Some(_) => Err(E::custom(format!(
                "`{key}` is given twice; rename or remove one"
            ))),
            None if self.0.0.len() == MAX_ENTRIES => Err(E::custom(format!(
                "more entries than the limit of {MAX_ENTRIES}"
            ))),
            None => Ok(key.into()),
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Named<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Entries<T>(Named<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Entries<T> {
            type Value = Named<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a mapping of names to values")
            }
            fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Named<T>, A::Error> {
                while let Some(key) = map.next_key_seed(NewKey(&self.0))? {
                    self.0.0.push((key, map.next_value()?));
                }
                Ok(self.0)
            }
        }
        from.deserialize_map(Entries(Self::default()))
    }
}

impl<T: JsonSchema> JsonSchema for Named<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("Named{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "object", "additionalProperties": generator.subschema_for::<T>() })
    }
}

/// A mapping, or the path of a file that holds it.
#[derive(Clone, Debug, JsonSchema)]
#[schemars(untagged)]
pub enum Included<T> {
    File(String),
    Inline(Named<T>),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Included<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = Included<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a file name or a mapping (to choose among known kernels, list them in a profile)")
            }
            fn visit_str<E: de::Error>(self, path: &str) -> Result<Included<T>, E> {
                Ok(Included::File(path.into()))
            }
            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Included<T>, A::Error> {
                Named::deserialize(MapAccessDeserializer::new(map)).map(Included::Inline)
            }
        }
        from.deserialize_any(Either(PhantomData))
    }
}

impl Named<super::Text> {
    pub fn pairs(&self) -> impl Iterator<Item = (String, String)> {
        self.iter()
            .map(|(name, value)| (name.into(), value.0.clone()))
    }
}
