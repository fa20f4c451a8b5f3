//! What a pipeline keeps in its table's `txn` actions, which outlast checkpoints. These ids are a stored format.

use std::collections::BTreeMap;

use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use crate::config::PipelineConfig;
use crate::source::{Offsets, Partition};
use crate::table::Snapshot;

/// The fingerprint of the settings that decide results.
pub const SETTINGS: &str = "lakeweir:settings";
/// Raised whenever offsets are set by hand, so that running workers start over from them.
pub const GENERATION: &str = "lakeweir:generation";

pub type Txns = BTreeMap<String, i64>;

/// What is kept for each partition, beside its offset.
#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Fact {
    /// The offset at which ingestion began.
    First,
    /// The leader epoch of the record before the offset, or -1.
    Epoch,
    /// When the partition was last read to its end, in milliseconds.
    CaughtUp,
    /// Tombstones before this offset may have expired, and the user has accepted that.
    Accepted,
    /// The newest event time, in microseconds.
    Watermark,
    /// Records before this offset have been read once before.
    Reread,
}

/// Where reading goes on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub offset: i64,
    pub epoch: Option<i32>,
    pub caught_up_ms: i64,
    pub accepted: i64,
}

/// Names the entries of one Kafka cluster.
pub struct Ledger {
    pub cluster: String,
}

impl Ledger {
    /// Its value is the next offset to read.
    pub fn offset_id(&self, partition: &Partition) -> String {
        format!("lakeweir/{}/{}/{}", self.cluster, partition.topic, partition.number)
    }

    pub fn fact_id(&self, fact: Fact, partition: &Partition) -> String {
        format!("lakeweir:{fact}/{}/{}/{}", self.cluster, partition.topic, partition.number)
    }

    pub fn topic_id(&self, topic: &str) -> String {
        format!("lakeweir:topic-id/{}/{topic}", self.cluster)
    }

    /// It is there once `start` has been resolved for this name or pattern.
    pub fn started_id(&self, item: &str) -> String {
        format!("lakeweir:started/{}/{item}", self.cluster)
    }

    pub fn offset(&self, snapshot: &Snapshot, partition: &Partition) -> Option<i64> {
        snapshot.txn(&self.offset_id(partition))
    }

    pub fn fact(&self, snapshot: &Snapshot, fact: Fact, partition: &Partition) -> Option<i64> {
        snapshot.txn(&self.fact_id(fact, partition))
    }

    pub fn position(&self, snapshot: &Snapshot, partition: &Partition) -> Option<Position> {
        let fact = |fact| self.fact(snapshot, fact, partition);
        Some(Position {
            offset: self.offset(snapshot, partition)?,
            epoch: fact(Fact::Epoch).and_then(|epoch| i32::try_from(epoch).ok()).filter(|epoch| *epoch >= 0),
            caught_up_ms: fact(Fact::CaughtUp).unwrap_or(0),
            accepted: fact(Fact::Accepted).unwrap_or(0),
        })
    }

    pub fn offsets(&self, snapshot: &Snapshot) -> Offsets {
        let offset = |(id, offset): (&str, i64)| {
            let (topic, number) = id.rsplit_once('/')?;
            Some((Partition::new(topic, number.parse().ok()?), offset))
        };
        snapshot.txns_under(&format!("lakeweir/{}/", self.cluster)).filter_map(offset).collect()
    }

    /// The name under which the table knows this very topic from another `kafka.name`.
    pub fn other_cluster_with(&self, snapshot: &Snapshot, topic: &str, id: i64) -> Option<String> {
        let known = snapshot.txns_under("lakeweir:topic-id/").filter(|(_, known)| *known == id);
        let mut clusters = known.filter_map(|(rest, _)| rest.strip_suffix(topic)?.strip_suffix('/'));
        clusters.find(|cluster| *cluster != self.cluster).map(String::from)
    }
}

pub fn has_offsets(snapshot: &Snapshot) -> bool {
    snapshot.txns_under("lakeweir/").chain(snapshot.txns_under("lakeweir:started/")).next().is_some()
}

/// The order of the key's columns and the letter case of names decide nothing.
pub fn fingerprint(config: &PipelineConfig) -> i64 {
    let key = config.unique_key.iter().map(|name| name.to_lowercase()).sorted().join("\0");
    let order = config.order_by.iter().map(|name| name.to_lowercase()).join("\0");
    (xxh3_64(format!("{}\n{key}\n{order}", config.strategy).as_bytes()) >> 1).cast_signed()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::fixture::pipeline;

    #[test]
    fn the_stored_ids_stay_as_they_are() {
        let (ledger, partition) = (Ledger { cluster: "eu".into() }, Partition::new("orders", 3));
        assert_eq!(ledger.offset_id(&partition), "lakeweir/eu/orders/3");
        assert_eq!(ledger.topic_id("orders"), "lakeweir:topic-id/eu/orders");
        assert_eq!(ledger.started_id("^o"), "lakeweir:started/eu/^o");
        let facts = [Fact::First, Fact::Epoch, Fact::CaughtUp, Fact::Accepted, Fact::Watermark, Fact::Reread];
        for (fact, name) in facts.into_iter().zip(["first", "epoch", "caught-up", "accepted", "watermark", "reread"]) {
            assert_eq!(ledger.fact_id(fact, &partition), format!("lakeweir:{name}/eu/orders/3"));
        }
    }

    #[test]
    fn the_fingerprint_stays_as_it_is_and_follows_only_what_decides_results() {
        let of = |keys| fingerprint(&pipeline(keys).unwrap());
        let stored = (xxh3_64(b"merge\na\0b\nx\0y") >> 1).cast_signed();
        assert_eq!(of("unique_key: [a, b], order_by: [x, y]"), stored);
        assert_eq!(of("unique_key: [B, a], order_by: [X, y], commit_interval: 1s"), stored);
        assert_ne!(of("unique_key: [a, b], order_by: [y, x]"), stored);
    }
}
