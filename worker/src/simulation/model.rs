//! The promise, as plainly as it can be written: what one key's events do, applied one at a time.
//!
//! It shares no logic with `strategy` or `index`.

use std::collections::{BTreeMap, BTreeSet};

use super::scenario::{Event, Kind, LOOKBACK_SECONDS, Scenario};
use crate::config::Strategy;
use crate::strategy::{Outcome, Tally};

/// What the table holds for one key.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Held {
    /// By serial, each row's version or, under `dedup`, its time.
    rows: BTreeMap<i64, Vec<i64>>,
    deleted_at: Option<Vec<i64>>,
}

pub fn is_dead_letter(scenario: &Scenario, event: &Event) -> bool {
    let is_merge = scenario.strategy == Strategy::Merge;
    let lacks_key = scenario.strategy != Strategy::Append && event.key == (None, None);
    let lacks_version = event.version.is_none() && (scenario.has_event_time || !scenario.order_by.is_empty());
    match event.kind {
        Kind::Broken => true,
        Kind::Tombstone => is_merge && lacks_key,
        Kind::Delete if is_merge => lacks_key,
        Kind::Delete | Kind::Upsert => lacks_key || lacks_version,
    }
}

/// The outcomes of one key's events, where they all lie in one partition.
pub fn outcomes(scenario: &Scenario, events: &[&Event]) -> Tally {
    let (mut held, mut tally) = (Held::default(), Tally::default());
    events.iter().for_each(|event| tally[apply(scenario, &mut held, event)] += 1);
    tally
}

/// The serials of one key's rows, for every interleaving of its partitions.
pub fn possible_rows(scenario: &Scenario, partitions: &[Vec<&Event>]) -> BTreeSet<Vec<i64>> {
    let mut reached = BTreeSet::from([(vec![0; partitions.len()], Held::default())]);
    for _ in partitions.iter().flatten() {
        let mut next = BTreeSet::new();
        for (taken, held) in &reached {
            for (partition, events) in partitions.iter().enumerate() {
                let Some(event) = events.get(taken[partition]) else { continue };
                let (mut taken, mut held) = (taken.clone(), held.clone());
                taken[partition] += 1;
                apply(scenario, &mut held, event);
                next.insert((taken, held));
            }
        }
        reached = next;
    }
    reached.into_iter().map(|(_, held)| held.rows.into_keys().collect()).collect()
}

fn apply(scenario: &Scenario, held: &mut Held, event: &Event) -> Outcome {
    match scenario.strategy {
        _ if is_dead_letter(scenario, event) => Outcome::DeadLetter,
        Strategy::Merge => merge(scenario, held, event),
        _ if event.kind == Kind::Tombstone => Outcome::Filtered,
        Strategy::Append => {
            held.rows.insert(event.serial, Vec::new());
            Outcome::Inserted
        }
        Strategy::Dedup => {
            let time = if scenario.has_event_time { event.version.unwrap().1 } else { event.sent_ms / 1000 };
            if held.rows.values().any(|row| !scenario.has_lookback || (row[0] - time).abs() <= LOOKBACK_SECONDS) {
                return Outcome::Duplicate;
            }
            held.rows.insert(event.serial, vec![time]);
            Outcome::Inserted
        }
    }
}

fn merge(scenario: &Scenario, held: &mut Held, event: &Event) -> Outcome {
    let part = |column: &&str| event.version.map(|(revision, at)| if *column == "at" { at } else { revision });
    let version: Option<Vec<i64>> = scenario.order_by.iter().map(part).collect();
    let newest = held.rows.values().next().or(held.deleted_at.as_ref());
    if version.as_ref().zip(newest).is_some_and(|(version, newest)| version < newest) {
        return Outcome::Stale;
    }
    let removed = held.rows.pop_first().map(|(_, version)| version);
    if event.kind != Kind::Upsert {
        held.deleted_at = version.or(removed).or(held.deleted_at.take());
        return Outcome::Deleted;
    }
    held.rows.insert(event.serial, version.unwrap());
    if removed.is_some() { Outcome::Updated } else { Outcome::Inserted }
}
