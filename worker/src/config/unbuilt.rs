//! The settings that Lakeweir defines but cannot act on yet. Each is refused, since ignoring it would give a table
//! other than the one asked for.

use self::Gap::{Items, Key, Placeholder, Words};
use super::ConfigError;
use super::entry::{Entry, not_among};
use super::section::Section;

/// How much of a key is missing.
enum Gap {
    /// Every value.
    Key,
    /// Every list but the empty one, which is the default.
    Items,
    /// Some of its words.
    Words { built: &'static [&'static str], missing: &'static [&'static str] },
    /// A value with this in it.
    Placeholder(&'static str),
}

/// The one top-level section in the table below. The others are pipeline keys.
pub(super) const REGISTRY: &str = "schema_registry";

/// Each key with its gap, and what the user can do meanwhile.
const UNBUILT: &[(&str, Gap, &str)] = &[
    (REGISTRY, Key, "remove the section, since JSON is read without a registry"),
    ("table", Placeholder("{topic}"), "write one pipeline for each table"),
    ("state_location", Placeholder("{topic}"), "write one pipeline for each table"),
    ("format", Words { built: &["json"], missing: &["avro", "protobuf", "raw"] }, "only json is read"),
    (
        "key_format",
        Words { built: &["auto"], missing: &["string", "json", "avro", "protobuf", "int32", "int64"] },
        "use auto, which reads keys that are JSON or text",
    ),
    ("key_columns", Items, "have the producer put these fields in the value"),
    ("envelope", Words { built: &["none"], missing: &["debezium"] }, "have the connector unwrap its change events"),
    ("on_truncate", Words { built: &["fail"], missing: &["apply", "ignore"] }, "remove the key"),
    ("decimal_encoding", Words { built: &["none"], missing: &["base64", "text"] }, "remove the key"),
    (
        "on_schema_change",
        Words { built: &["ignore"], missing: &["fail", "append_new_columns"] },
        "use ignore, and add new columns to `schema`",
    ),
];

/// The pipeline keys that have a gap.
pub(super) fn pipeline_keys() -> impl Iterator<Item = &'static str> {
    UNBUILT.iter().map(|(key, ..)| *key).filter(|key| *key != REGISTRY)
}

/// Refuses whatever `section` asks for that is not built.
pub(super) fn refuse(section: &Section) -> Result<(), ConfigError> {
    for (key, gap, meanwhile) in UNBUILT {
        if let Some(entry) = section.get(key)
            && let Some(what) = gap.find(key, entry)?
        {
            return Err(entry.fault(format!("`{what}` is not built yet; {meanwhile}")));
        }
    }
    Ok(())
}

impl Gap {
    /// The word to name, where `entry` falls into this gap.
    fn find(&self, key: &str, entry: &Entry) -> Result<Option<String>, ConfigError> {
        Ok(match self {
            Key => Some(key.to_owned()),
            Items => (!entry.list()?.is_empty()).then(|| key.to_owned()),
            Placeholder(placeholder) => entry.text()?.contains(placeholder).then(|| (*placeholder).to_owned()),
            Words { built, missing } => match entry.text()? {
                word if built.contains(&word.as_str()) => None,
                word if missing.contains(&word.as_str()) => Some(word),
                word => return Err(entry.fault(not_among(&word, built))),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::fixture::{assert_refused, pipeline, pipelines, with_sections};

    #[test]
    fn every_unbuilt_pipeline_setting_is_refused_also_as_a_default() {
        for (key, gap, _) in UNBUILT.iter().filter(|(key, ..)| *key != REGISTRY) {
            let values = match gap {
                Key | Items => &["x"][..],
                Words { missing, .. } => missing,
                Placeholder(placeholder) => std::slice::from_ref(placeholder),
            };
            for value in values {
                let setting = format!("{{{key}: '{value}'}}");
                assert_refused(pipelines(&format!("p: {setting}")), &format!("pipelines.p.{key}"), "not built yet");
                assert_refused(with_sections(&format!("defaults: {setting}")), &format!("defaults.{key}"), "not built");
            }
        }
    }

    #[test]
    fn the_registry_is_refused_without_showing_its_url() {
        let result = with_sections("schema_registry: {url: 'http://me:tulip@registry'}");
        assert!(!assert_refused(result, "schema_registry", "not built yet").message.contains("tulip"));
    }

    #[test]
    fn their_defaults_may_be_written_out() {
        let written = pipeline(
            "format: json, key_format: auto, key_columns: [], envelope: none, on_truncate: fail, on_delete: remove, \
             decimal_encoding: none, merge_exclude_columns: [], row_key: [], on_schema_change: ignore",
        );
        assert_eq!(written.unwrap(), pipeline("").unwrap());
    }

    #[test]
    fn a_word_that_does_not_exist_is_not_promised() {
        assert_refused(pipeline("format: jsno"), "pipelines.p.format", "not a choice (did you mean `json`?)");
    }
}
