//! Settings as a field of the service's own, in any format that serde reads.

use serde::de::{Deserialize, Deserializer, Error as _};
use serde_json::Value as Json;

use super::value::Value;
use super::{Config, ConfigBuilder, file, named};
use crate::Result;

/// As [`Config::load`], variables included. The format's own error gives the place.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (table, mut builder) = (Table::deserialize(deserializer)?, Self::builder());
        assign_all(&mut builder, "", &table)
            .and_then(|()| builder.env().build())
            .map_err(D::Error::custom)
    }
}

/// Named workers are numbered in the order they are written, which a map would lose.
struct Table(Vec<(String, Entry)>);

#[derive(serde::Deserialize)]
#[serde(untagged)]
enum Entry {
    Table(Table),
    Other(Json),
}

impl<'de> Deserialize<'de> for Table {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> serde::de::Visitor<'de> for Table {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a table of Sidelane's settings")
    }

    fn visit_map<A: serde::de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

fn assign_all(builder: &mut ConfigBuilder, prefix: &str, table: &Table) -> Result<()> {
    let text = |value: &Json| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    table.0.iter().try_for_each(|(name, entry)| match (format!("{prefix}{name}"), entry) {
        (key, Entry::Table(inner)) if prefix == named::PREFIX => {
            named::find_or_add(&mut builder.settings.named, name);
            assign_all(builder, &format!("{key}."), inner)
        }
        (key, Entry::Table(inner)) if !inner.0.is_empty() || file::is_table(&key) => {
            assign_all(builder, &format!("{key}."), inner)
        }
        (key, Entry::Table(_)) => builder.assign(&key, &Value::One("<table>".to_owned())),
        (key, Entry::Other(Json::Array(items))) => {
            builder.assign(&key, &Value::List(items.iter().map(text).collect()))
        }
        (key, Entry::Other(value)) => builder.assign(&key, &Value::One(text(value))),
    })
}
