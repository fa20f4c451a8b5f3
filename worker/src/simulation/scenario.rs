//! What a seed chooses: a pipeline's settings, and the events that its topic gets.

use std::path::Path;

use ::config::FileFormat;
use serde_json::{Value, json};

use super::broker::TOPIC;
use super::dice::Dice;
use crate::config::{Config, PipelineConfig, Strategy};

pub const EPOCH_MS: i64 = 1_800_000_000_000;
pub const LOOKBACK_SECONDS: i64 = 10;
const SCHEMA: &str = "serial BIGINT, shop STRING, item INT, revision INT, at TIMESTAMP, region STRING, gone BOOLEAN";
const SHOPS: [Option<&str>; 4] = [Some("a"), Some("A"), Some("a b/c"), None];
const ITEMS: [Option<i64>; 6] = [Some(0), Some(1), Some(2), Some(3), Some(-1), None];
const REGIONS: [Option<&str>; 3] = [Some("north"), Some("south"), None];

pub type Key = (Option<&'static str>, Option<i64>);

#[derive(Clone, Debug)]
pub struct Scenario {
    pub strategy: Strategy,
    pub order_by: &'static [&'static str],
    pub has_event_time: bool,
    pub has_lookback: bool,
    pub partition_by: &'static [&'static str],
    pub rewrites: bool,
    pub partitions: usize,
    /// Whether one key's events may go to several partitions.
    pub spreads_keys: bool,
    pub keys_stay_in_partition: bool,
    pub retention_seconds: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Upsert,
    /// It has `gone`, which `delete_when` reads.
    Delete,
    Tombstone,
    /// It is cut off, or has text for a number.
    Broken,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub serial: i64,
    pub kind: Kind,
    pub key: Key,
    /// The revision, and the event time in seconds.
    pub version: Option<(i64, i64)>,
    pub region: Option<&'static str>,
    pub sent_ms: i64,
}

impl Scenario {
    pub fn choose(strategy: Strategy, dice: &Dice) -> Self {
        let (is_merge, spreads_keys) = (strategy == Strategy::Merge, dice.percent(40));
        Self {
            strategy,
            order_by: if is_merge { dice.pick(&[&[][..], &["revision"], &["at"], &["revision", "at"]]) } else { &[] },
            has_event_time: dice.percent(60),
            has_lookback: dice.percent(60),
            partition_by: dice.pick(&[&[][..], &[], &["region"], &["shop"]]),
            rewrites: is_merge && dice.percent(20),
            partitions: 1 + dice.below(4),
            spreads_keys,
            keys_stay_in_partition: strategy != Strategy::Append && !spreads_keys && dice.percent(40),
            retention_seconds: dice.pick(&[6, 6, 20, 3600]),
        }
    }

    /// Each worker gets batch limits of its own.
    pub fn pipeline(&self, dice: &Dice) -> PipelineConfig {
        let retention = format!("interval {} seconds", self.retention_seconds);
        let mut settings = json!({
            "topics": TOPIC,
            "table": "table",
            "schema": SCHEMA,
            "strategy": self.strategy.to_string(),
            "partition_by": self.partition_by,
            "order_by": self.order_by,
            "keys_stay_in_partition": self.keys_stay_in_partition,
            "commit_interval": format!("{}ms", dice.pick(&[10, 200, 1500])),
            "commit_max_rows": dice.pick(&[1, 3, 10, 1000]),
            "table_properties": {
                "delta.deletedFileRetentionDuration": retention,
                "delta.logRetentionDuration": retention,
                "delta.checkpointInterval": "6",
            },
        });
        let optional = [
            (self.strategy != Strategy::Append, "unique_key", json!(["shop", "item"])),
            (self.strategy == Strategy::Merge, "delete_when", json!("gone")),
            (self.has_event_time, "event_time", json!("at")),
            (self.has_lookback, "lookback", json!(format!("{LOOKBACK_SECONDS}s"))),
            (self.rewrites, "update_mode", json!("rewrite")),
        ];
        optional.into_iter().filter(|(is_set, ..)| *is_set).for_each(|(_, key, value)| settings[key] = value);
        let file = json!({"kafka": {"brokers": "simulated"}, "pipelines": {"events": settings}});
        Config::parse(&file.to_string(), FileFormat::Yaml, Path::new("/"), &|_| None).unwrap().pipelines.remove(0)
    }

    /// Versions rise slowly and jump back often, so that ties, stale and late events are all common.
    pub fn event(&self, serial: i64, dice: &Dice) -> Event {
        let kind = match dice.below(100) {
            0..6 => Kind::Broken,
            6..14 => Kind::Tombstone,
            14..24 => Kind::Delete,
            _ => Kind::Upsert,
        };
        let second = |jitter: i64| EPOCH_MS / 1000 + serial / 2 - 5 * dice.within(0..=jitter);
        let has_version = dice.percent(if kind == Kind::Delete { 70 } else { 97 }) && kind != Kind::Tombstone;
        Event {
            serial,
            kind,
            key: (dice.pick(&SHOPS), dice.pick(&ITEMS)),
            version: has_version.then(|| (serial / 25 - dice.within(0..=2), second(8))),
            region: dice.pick(&REGIONS),
            sent_ms: second(3) * 1000,
        }
    }

    pub fn partition_of(&self, key: Key, partitions: usize, dice: &Dice) -> usize {
        let home = key.0.map_or(0, str::len) + key.1.map_or(7, |item| item.unsigned_abs() as usize);
        (home + if self.spreads_keys { dice.below(2) } else { 0 }) % partitions
    }
}

impl Event {
    /// The table's columns, as JSON.
    pub fn row(&self) -> Value {
        let at = self.version.and_then(|(_, second)| chrono::DateTime::from_timestamp(second, 0));
        json!({
            "serial": self.serial,
            "shop": self.key.0,
            "item": self.key.1,
            "revision": self.version.map(|(revision, _)| revision),
            "at": at.map(|at| at.format("%FT%TZ").to_string()),
            "region": self.region,
            "gone": self.kind == Kind::Delete,
        })
    }

    /// The key and the value.
    pub fn message(&self) -> (String, Option<String>) {
        let value = match self.kind {
            Kind::Upsert | Kind::Delete => Some(self.row().to_string()),
            Kind::Tombstone => None,
            Kind::Broken if self.serial % 2 == 0 => Some(self.row().to_string()[..20].into()),
            Kind::Broken => Some(json!({"serial": self.serial, "item": "many"}).to_string()),
        };
        (json!({"shop": self.key.0, "item": self.key.1}).to_string(), value)
    }
}
