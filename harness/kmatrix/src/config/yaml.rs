//! All use of `serde_yaml`, which is archived upstream.
//!
//! Files go straight into typed structs. A detour through `Value` would turn 5.10 into 5.1 and
//! lose the line numbers.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde::{Deserialize, Deserializer, Serialize};

use crate::error::{unknown, usage};

const MAX_BYTES: usize = 4 << 20;
/// The YAML scanner slows quadratically with open brackets.
const MAX_NESTING: usize = 200;
/// Raised for a bare number or truth value where a list may stand: its spelling is lost by then.
pub const NEEDS_QUOTES: &str = "put this value in quotes";

pub struct Document {
    name: String,
    text: String,
}

/// A step from a mapping or a list to one of its values.
#[derive(Clone, Debug)]
pub enum Step {
    Key(String),
    Index(usize),
}

impl From<&str> for Step {
    fn from(key: &str) -> Self {
        Self::Key(key.into())
    }
}

impl From<usize> for Step {
    fn from(index: usize) -> Self {
        Self::Index(index)
    }
}

impl Document {
    pub fn new(name: impl fmt::Display, text: &str) -> Result<Self> {
        if text.len() > MAX_BYTES {
            return Err(usage!(
                "{name}: larger than the limit of {} MiB",
                MAX_BYTES >> 20
            ));
        }
        let mut depth = 0_usize;
        for byte in text.bytes() {
            depth = (depth + usize::from(b"[{".contains(&byte)))
                .saturating_sub(usize::from(b"]}".contains(&byte)));
            if depth > MAX_NESTING {
                return Err(usage!(
                    "{name}: nested deeper than the limit of {MAX_NESTING}"
                ));
            }
        }
        Ok(Self {
            name: name.to_string(),
            // YAML reads line ends so too, and its positions must fit this text.
            text: (text.trim_start_matches('\u{feff}'))
                .replace("\r\n", "\n")
                .replace('\r', "\n"),
        })
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text =
            std::fs::read_to_string(path).map_err(|error| usage!("{}: {error}", path.display()))?;
        Self::new(path.display(), &text)
    }

    /// Parses a file that starts with `format: 1`.
    pub fn parse<T: DeserializeOwned>(&mut self) -> Result<T> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        loop {
            let error = match serde_yaml::from_str(&self.text) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            if !self.respell(&error) {
                // A newer format explains any other complaint.
                return Err(match serde_yaml::from_str(&self.text) {
                    Ok(Versioned { format: 2.. }) => {
                        self.error_at(&["format".into()], super::NEWER_FORMAT)
                    }
                    _ => self.explain(&error),
                });
            }
        }
    }

    /// Rewrites the word that `error` points at if its meaning is plain: a key in another letter
    /// case, or a bare value.
    fn respell(&mut self, error: &serde_yaml::Error) -> bool {
        let Some(start) = error
            .location()
            .and_then(|at| self.offset(at.line(), at.column()))
        else {
            return false;
        };
        let rest = &self.text[start..];
        let message = error.to_string();
        let (length, word) = if let Some((key, known)) = unknown_key(&message) {
            let plain = key.to_lowercase().replace('-', "_");
            if !rest.starts_with(key) || !known.contains(&plain.as_str()) {
                return false;
            }
            (key.len(), plain)
        } else if message.contains(NEEDS_QUOTES) {
            let length = rest
                .find(|c: char| !c.is_ascii_alphanumeric() && !".+-".contains(c))
                .unwrap_or(rest.len());
            (length, format!("\"{}\"", &rest[..length]))
        } else {
            return false;
        };
        self.text.replace_range(start..start + length, &word);
        length > 0
    }

    fn offset(&self, line: usize, column: usize) -> Option<usize> {
        let start: usize = self
            .text
            .split_inclusive('\n')
            .take(line - 1)
            .map(str::len)
            .sum();
        Some(start + self.text[start..].char_indices().nth(column - 1)?.0)
    }

    fn explain(&self, error: &serde_yaml::Error) -> anyhow::Error {
        let mut message = error.to_string();
        let line = error.location().map_or(1, |at| {
            message = message.replace(
                &format!(" at line {} column {}", at.line(), at.column()),
                "",
            );
            at.line()
        });
        if let Some((key, known)) = unknown_key(&message) {
            message = unknown("key", key, known);
        }
        let text = self.text.lines().nth(line - 1).unwrap_or_default();
        if text.trim_start_matches(' ').starts_with('\t') {
            message = "the line is indented with a tab, and YAML wants spaces".into();
        } else if text.contains('\u{a0}') {
            message += "; the line has a no-break space, which is not a space to YAML";
        }
        usage!("{}:{line}: {message}", self.name)
    }

    /// An error that names the line of the value at `path`.
    pub fn error_at(&self, path: &[Step], message: impl fmt::Display) -> anyhow::Error {
        let line = (0..=path.len()).rev().find_map(|length| {
            let deserializer = serde_yaml::Deserializer::from_str(&self.text);
            Some(
                Seek(&path[..length])
                    .deserialize(deserializer)
                    .err()?
                    .location()?
                    .line(),
            )
        });
        usage!("{}:{}: {message}", self.name, line.unwrap_or(1))
    }
}

/// Takes serde's message about an unknown field apart.
fn unknown_key(message: &str) -> Option<(&str, Vec<&str>)> {
    let (_, rest) = message.split_once("unknown field ")?;
    let mut quoted = rest.split('`').skip(1).step_by(2);
    Some((quoted.next()?, quoted.collect()))
}

pub fn to_text(value: &impl Serialize) -> Result<String> {
    Ok(serde_yaml::to_string(value)?)
}

/// Walks to a value and fails there, since only errors carry a position.
struct Seek<'a>(&'a [Step]);

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a mapping or a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let [Step::Key(wanted), rest @ ..] = self.0 else {
            return Err(de::Error::custom("here"));
        };
        while let Some(key) = map.next_key::<String>()? {
            if key == *wanted {
                map.next_value_seed(Seek(rest))?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let [Step::Index(wanted), rest @ ..] = self.0 else {
            return Err(de::Error::custom("here"));
        };
        for _ in 0..*wanted {
            list.next_element::<IgnoredAny>()?;
        }
        list.next_element_seed(Seek(rest))?;
        while list.next_element::<IgnoredAny>()?.is_some() {}
        Ok(())
    }
}
