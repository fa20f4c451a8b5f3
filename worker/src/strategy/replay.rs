//! A replayed record comes after later offsets of its partition, and must not undo them.

use super::{Change, Held, Record, Rule};

/// Whether `held` came later in the record's partition. Only a replay knows of such a case.
pub fn follows(held: &Held, record: &Record) -> bool {
    let positions = record.facts.position().zip(held.facts.position());
    positions.is_some_and(|(ours, theirs)| ours.partition == theirs.partition && ours.offset <= theirs.offset)
}

/// Whether `held` follows the record, and their versions leave open which of the two is to win.
pub fn is_overtaken(rule: Rule, record: &Record, held: &Held) -> bool {
    let Some(theirs) = held.facts.position().filter(|_| follows(held, record)) else { return false };
    let Some(version) = record.version() else { return true };
    let ties = version == held.facts.version();
    let are_two_rows = held.is_row && record.change == Change::Upsert;
    match rule {
        Rule::Dedup => false,
        // Nothing is undone in a history, except by taking a version's place.
        Rule::Snapshot => ties && held.is_row,
        Rule::Group if are_two_rows => ties && record.facts.twin().is_some_and(|twin| Some(twin) == held.facts.twin()),
        Rule::Group | Rule::Merge { .. } => ties || theirs.is_unversioned,
    }
}
