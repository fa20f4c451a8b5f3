//! One pipeline's settings, complete and free of contradictions.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use arrow::datatypes::Fields;
use url::Url;

use super::settings::Settings;
use super::{
    ConfigError, EpochUnits, Format, Messages, OnDelete, OnError, Start, Strategy, Thresholds, UpdateMode, location,
    parse_ddl,
};
use crate::decode::fields_of_file;

const DEFAULT_COMMIT_INTERVAL: Duration = Duration::from_secs(10);
const DEFAULT_COMMIT_ROWS: usize = 1_000_000;
const DEFAULT_COMMIT_BYTES: usize = 256 << 20;
const RAW_FIELDS: &str = "key BINARY, value BINARY, headers ARRAY<STRUCT<key: STRING, value: BINARY>>";

/// What to read, where to write it and how.
#[derive(Clone, Debug, PartialEq)]
pub struct PipelineConfig {
    pub name: String,
    /// Names, and regular expressions that start with `^`. Never empty.
    pub topics: Vec<String>,
    /// Absolute, with no slash at the end.
    pub table: Url,
    /// In the same form as `table`, and outside every table of the file.
    pub state_location: Url,
    /// Whether this is one topic's table of a pipeline that has `{topic}`.
    pub is_from_template: bool,
    pub strategy: Strategy,
    /// Empty under `append` and `insert_overwrite`, and otherwise only until an implied key is known.
    pub unique_key: Vec<String>,
    /// Whether the key is that of Debezium's messages.
    pub implies_key: bool,
    pub messages: Messages,
    /// Empty where the last record applied wins.
    pub order_by: Vec<String>,
    /// `None` stands for the Kafka timestamp.
    pub event_time: Option<String>,
    /// `None` sets no limit.
    pub lookback: Option<Duration>,
    pub partition_by: Vec<String>,
    /// `None` leaves it to the existing table or to inference.
    pub schema: Option<Fields>,
    pub epoch_unit: EpochUnits,
    /// A SQL predicate, not yet parsed.
    pub delete_when: Option<String>,
    /// A SQL query, not yet parsed.
    pub transform: Option<String>,
    /// `None` where an update sets all but `merge_exclude_columns`.
    pub merge_update_columns: Option<Vec<String>>,
    pub merge_exclude_columns: Vec<String>,
    pub on_delete: OnDelete,
    pub row_key: Vec<String>,
    pub verify: Thresholds,
    pub on_error: OnError,
    /// `None` where it is not written, which matters to a table that has rows but no offsets.
    pub start: Option<Start>,
    /// `None` leaves it to the table.
    pub update_mode: Option<UpdateMode>,
    pub table_properties: BTreeMap<String, String>,
    pub keys_stay_in_partition: bool,
    pub commit_interval: Duration,
    pub commit_max_rows: usize,
    pub commit_max_bytes: usize,
}

impl PipelineConfig {
    /// An error about one of this pipeline's keys.
    pub fn fault(&self, key: &str, message: impl Display) -> ConfigError {
        fault(&self.name, key, message)
    }

    /// The setting that says which rows belong together, and its columns.
    pub fn key(&self) -> (&'static str, &[String]) {
        match self.strategy {
            Strategy::InsertOverwrite => ("partition_by", &self.partition_by),
            _ => ("unique_key", &self.unique_key),
        }
    }

    /// Completes `settings` with the built-in defaults.
    pub(super) fn resolve(name: &str, settings: Settings) -> Result<Self, ConfigError> {
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-' | '.')) {
            let message =
                "the name becomes part of a consumer group's; use letters, digits, dots, dashes or underscores";
            return Err(ConfigError::new(format!("pipelines.{name}"), message));
        }
        let strategy = settings.strategy();
        let topics = settings.topics.ok_or_else(|| fault(name, "topics", "is required; name the topics to read"))?;
        let table = settings.table.ok_or_else(|| fault(name, "table", "is required; write the table's path or URL"))?;
        let state_location = settings.state_location.or_else(|| location::beside(&table)).ok_or_else(|| {
            fault(name, "state_location", "is required for a table that fills its bucket; name a place in another")
        })?;
        let messages = settings.messages.resolve().map_err(|(key, message)| fault(name, key, message))?;
        let schema = match (settings.schema, &messages.schema_file, messages.format) {
            (Some(_), _, Format::Raw) => {
                return Err(fault(name, "schema", "would be ignored under format = \"raw\"; remove it"));
            }
            (None, _, Format::Raw) => parse_ddl(RAW_FIELDS).ok(),
            (None, Some(file), _) if messages.key_columns.is_empty() => {
                Some(fields_of_file(file, &messages).map_err(|message| fault(name, "schema_file", message))?)
            }
            (schema, ..) => schema,
        };
        let unique_key = settings.unique_key.unwrap_or_default();
        let pipeline = Self {
            is_from_template: false,
            implies_key: messages.is_debezium() && strategy.uses("unique_key") && unique_key.is_empty(),
            messages,
            name: name.to_owned(),
            topics,
            table,
            state_location,
            strategy,
            unique_key,
            order_by: settings.order_by.unwrap_or_default(),
            event_time: settings.event_time,
            lookback: settings.lookback,
            partition_by: settings.partition_by.unwrap_or_default(),
            schema,
            epoch_unit: settings.epoch_unit.unwrap_or_default(),
            delete_when: settings.delete_when,
            transform: settings.transform,
            merge_update_columns: settings.merge_update_columns,
            merge_exclude_columns: settings.merge_exclude_columns.unwrap_or_default(),
            on_delete: settings.on_delete.unwrap_or(OnDelete::Remove),
            row_key: settings.row_key.unwrap_or_default(),
            verify: settings.verify.unwrap_or_default(),
            on_error: settings.on_error.unwrap_or(OnError::DeadLetter),
            start: settings.start,
            update_mode: settings.update_mode,
            table_properties: settings.table_properties.unwrap_or_default(),
            keys_stay_in_partition: settings.keys_stay_in_partition.unwrap_or(false),
            commit_interval: settings.commit_interval.unwrap_or(DEFAULT_COMMIT_INTERVAL),
            commit_max_rows: settings.commit_max_rows.unwrap_or(DEFAULT_COMMIT_ROWS),
            commit_max_bytes: settings.commit_max_bytes.unwrap_or(DEFAULT_COMMIT_BYTES),
        };
        pipeline.check_fit()?;
        pipeline.check_template()?;
        Ok(pipeline)
    }
}

fn fault(pipeline: &str, key: &str, message: impl Display) -> ConfigError {
    ConfigError::new(format!("pipelines.{pipeline}.{key}"), message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::fixture::{assert_refused, pipeline, pipelines};

    #[test]
    fn topics_and_a_table_are_enough() {
        let p = pipeline("").unwrap();
        assert_eq!(p.table.as_str(), "file:///etc/lakeweir/t");
        assert_eq!(p.state_location.as_str(), "file:///etc/lakeweir/t_lakeweir");
        assert_eq!(
            (p.strategy, p.on_error, p.start, p.update_mode),
            (Strategy::Append, OnError::DeadLetter, None, None)
        );
        assert_eq!((p.commit_interval.as_secs(), p.commit_max_rows, p.commit_max_bytes), (10, 1_000_000, 268_435_456));
    }

    #[test]
    fn topics_and_a_table_are_required() {
        assert_refused(pipelines("p: {table: t}"), "pipelines.p.topics", "required");
        assert_refused(pipelines("p: {topics: t}"), "pipelines.p.table", "required");
    }

    #[test]
    fn a_table_that_fills_its_bucket_needs_a_state_location() {
        assert_refused(pipelines("p: {topics: t, table: 's3://lake/'}"), "pipelines.p.state_location", "required");
    }

    #[test]
    fn a_key_implies_merge() {
        assert_eq!(pipeline("unique_key: id").unwrap().strategy, Strategy::Merge);
    }

    #[test]
    fn append_takes_a_lookback_to_count_late_records_by() {
        let p = pipeline("event_time: at, lookback: 1m, keys_stay_in_partition: false").unwrap();
        assert_eq!((p.event_time.as_deref(), p.lookback), (Some("at"), Some(Duration::from_secs(60))));
    }

    #[test]
    fn a_name_has_no_spaces_or_slashes() {
        assert_refused(pipelines("a b: {topics: t, table: t}"), "pipelines.a b", "letters");
        assert_refused(pipelines("a/b: {topics: t, table: t}"), "pipelines.a/b", "letters");
    }

    #[test]
    fn a_fault_names_the_pipeline_and_the_key() {
        assert_eq!(pipeline("").unwrap().fault("order_by", "no column").to_string(), "pipelines.p.order_by: no column");
    }
}
