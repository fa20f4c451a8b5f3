//! `snapshot`: a key has a row for each version, which is valid until the next version or delete.

use std::collections::{BTreeMap, BTreeSet};

use super::{Change, Held, Outcome, Record, Row, Stamp, Verdict, Written};

struct Version {
    row: Row,
    valid_to: Option<u64>,
    /// Whether the table's rows for this time, if it has any, no longer do.
    has_changed: bool,
}

struct History {
    versions: BTreeMap<u64, Version>,
    deletes: BTreeSet<u64>,
}

pub fn snapshot<'a>(
    held: impl Iterator<Item = Held<'a>> + Clone,
    records: impl Iterator<Item = Record<'a>>,
    verdict: &mut Verdict,
) {
    let rows = held.clone().filter(|held| held.is_row);
    let version = |row: Held| Version { row: Row::Held(row.at), valid_to: row.facts.valid_to(), has_changed: false };
    let mut history = History {
        versions: rows.clone().map(|row| (row.facts.time(), version(row))).collect(),
        deletes: held.filter(|held| !held.is_row).map(|delete| delete.facts.time()).collect(),
    };
    for record in records {
        let outcome = match record.change {
            Change::Upsert => history.add(record.facts.time(), Row::Record(record.at)),
            Change::Delete { has_version, sent } => {
                let own_time = has_version.then(|| record.facts.time());
                let twin = own_time.and_then(|time| history.versions.get(&time));
                if twin.is_some_and(|twin| twin.valid_to.is_some()) {
                    Outcome::Duplicate
                } else {
                    let after_newest = history.versions.last_key_value().map(|(time, _)| time.saturating_add(1));
                    let time = own_time.filter(|_| twin.is_none()).or(sent.max(after_newest));
                    time.inspect(|&time| history.delete(time));
                    verdict.remembers.push((record.at, time.map(|time| time.to_be_bytes().to_vec())));
                    Outcome::Deleted
                }
            }
        };
        verdict.tally[outcome] += 1;
    }
    verdict.removes.extend(rows.filter(|row| history.versions[&row.facts.time()].has_changed).map(|row| row.at));
    for Version { row, valid_to, .. } in history.versions.into_values().filter(|version| version.has_changed) {
        verdict.writes.push(Written { stamp: valid_to.map_or(Stamp::Plain, Stamp::ValidTo), ..Written::of(row) });
    }
}

impl History {
    fn add(&mut self, time: u64, row: Row) -> Outcome {
        if let Some(twin) = self.versions.get_mut(&time) {
            (twin.row, twin.has_changed) = (row, true);
            return Outcome::Updated;
        }
        let next_version = self.versions.range(time..).next().map(|(time, _)| *time);
        let next_delete = self.deletes.range(time.saturating_add(1)..).next().copied();
        self.close_before(time);
        let valid_to = next_version.into_iter().chain(next_delete).min();
        self.versions.insert(time, Version { row, valid_to, has_changed: true });
        Outcome::Inserted
    }

    fn delete(&mut self, time: u64) {
        self.deletes.insert(time);
        self.close_before(time);
    }

    fn close_before(&mut self, time: u64) {
        let before = self.versions.range_mut(..time).next_back().map(|(_, version)| version);
        if let Some(version) = before.filter(|version| version.valid_to.is_none_or(|valid_to| valid_to > time)) {
            (version.valid_to, version.has_changed) = (Some(time), true);
        }
    }
}
