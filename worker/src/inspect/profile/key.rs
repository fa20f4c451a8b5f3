//! Guesses the columns that identify a row.
//!
//! Merging by a key that is too short loses rows, while appending loses none. So a key counts as likely only where the
//! records that share it look like versions of one thing, and not like a series of events.

use std::cmp::Reverse;

use anyhow::{Result, bail};
use arrow::datatypes::{DataType, FieldRef};
use itertools::Itertools;

use super::columns::{Column, Rows};
use super::groups::Groups;
use super::schema::Pair;
use super::{message_key, names, version};
use crate::config::{ConfigError, KeyFormat, Messages, nearest};
use crate::decode::{Sample, Writers};
use crate::prose::grouped;

/// The search takes keys of up to `LONGEST` of the first `CANDIDATES` columns.
const CANDIDATES: usize = 10;
const LONGEST: usize = 4;
/// More records for a key than this, on average, look like events.
const MOST_VERSIONS: usize = 10;
/// Fewer repeats than one in so many records may be chance.
const RAREST_UPDATE: usize = 50;
/// In fewer records, the id of something else may be unique by chance.
const FEWEST_UNIQUE: usize = 1000;
const SHOWN_COLUMNS: usize = 8;

pub struct Wishes<'a> {
    pub topic: &'a str,
    /// The key that the user has named, if any.
    pub key: &'a [String],
    pub is_compacted: bool,
}

#[derive(Default)]
pub struct Key {
    /// Empty where there is none.
    pub columns: Vec<String>,
    /// Those of them that only the message key has.
    pub added: Vec<FieldRef>,
    pub format: KeyFormat,
    /// False for a mere possibility.
    pub is_likely: bool,
    /// Whether Debezium implies it.
    pub is_implied: bool,
    pub evidence: String,
    pub(super) groups: Option<Groups>,
}

impl Key {
    pub(super) fn of_debezium(messages: &Messages, pairs: &[Pair], writers: &Writers) -> Self {
        let (columns, is_implied, evidence) = match Sample::new(messages, writers, pairs.to_vec()).key_names() {
            Ok(None) => (Vec::new(), true, "Debezium's first message key will name the columns of the primary key."),
            Ok(Some(names)) if !names.is_empty() => (names, true, "Debezium's message keys name this primary key."),
            _ => (Vec::new(), false, "The message keys name no primary key, so each change becomes a row."),
        };
        Self { columns, is_likely: is_implied, is_implied, evidence: evidence.into(), ..Self::default() }
    }

    pub(super) fn find(rows: &Rows, writers: &Writers, wishes: &Wishes) -> Result<Self> {
        if !wishes.key.is_empty() {
            return Self::named(rows, wishes.key);
        }
        let of_messages = match message_key::find(rows, writers) {
            Some(key) if wishes.is_compacted => {
                return Ok(key.because(rows, true, "The topic is compacted by this message key."));
            }
            Some(key) if rows.tombstones > 0 => {
                return Ok(key.because(rows, true, "Tombstones delete by this message key."));
            }
            Some(key) => {
                let is_likely = key.has_versions(rows, wishes.topic);
                let key = key.because(rows, is_likely, "It is what the message keys hold.");
                if is_likely && key.added.is_empty() {
                    return Ok(key);
                }
                Some(key)
            }
            None => None,
        };
        let keys = unique_id(rows, wishes.topic).or_else(|| search(rows, wishes.topic)).into_iter().chain(of_messages);
        Ok(keys.min_by_key(|key| !key.is_likely).unwrap_or_else(|| Self {
            evidence: match rows.len() {
                0 => "There is no record to find a key in.".into(),
                _ => "No column, nor any few together, behaves like a key in the sample.".into(),
            },
            ..Self::default()
        }))
    }

    fn named(rows: &Rows, names: &[String]) -> Result<Self> {
        if rows.columns.is_empty() {
            return Ok(Self { columns: names.to_vec(), ..Self::default() }.because(rows, true, "You named it."));
        }
        let mut columns = Vec::new();
        for name in names {
            let Some(at) = rows.position(name) else {
                let fix = nearest(name, rows.columns.iter().map(Column::name))
                    .map(|meant| format!("; did you mean `{meant}`?"))
                    .unwrap_or_default();
                bail!(ConfigError::new("--unique-key", format!("no sampled record has a field `{name}`{fix}")));
            };
            columns.push(at);
        }
        Ok(Self::of(rows, &columns).because(rows, true, "You named it."))
    }

    fn of(rows: &Rows, columns: &[usize]) -> Self {
        let names = columns.iter().map(|&at| rows.columns[at].name().into());
        Self { columns: names.collect(), groups: Some(rows.groups_by(columns)), ..Self::default() }
    }

    /// The other columns that are the same in all the records of a key.
    fn steady<'a>(&self, rows: &'a Rows) -> Vec<&'a Column> {
        let is_own = |column: &Column| self.columns.iter().any(|name| name.eq_ignore_ascii_case(column.name()));
        let groups = self.groups.as_ref().filter(|groups| groups.repeats() > 0);
        rows.columns
            .iter()
            .filter(|column| !is_own(column) && groups.is_some_and(|of| of.determine(&column.groups)))
            .collect()
    }

    fn has_versions(&self, rows: &Rows, topic: &str) -> bool {
        let Some(groups) = &self.groups else { return false };
        let clock = version::candidates(rows).into_iter().find(|clock| tells_apart(clock, groups));
        let is_the_subject = matches!(&self.columns[..], [name] if names::is_id_of(topic, name));
        let are_few = rows.len() <= MOST_VERSIONS * groups.count;
        let steady = self.steady(rows).iter().filter(|column| column.groups.count > 1).count();
        match clock {
            Some(clock) if names::is_version(clock.name()) => groups.repeats() > 0 || self.added.is_empty(),
            _ if groups.repeats() == 0 => self.added.is_empty() && (is_the_subject || rows.len() >= FEWEST_UNIQUE),
            Some(_) => are_few && (is_the_subject || steady >= 2),
            None => is_the_subject && version::candidates(rows).iter().all(|clock| groups.determine(&clock.groups)),
        }
    }

    fn because(self, rows: &Rows, is_likely: bool, reason: &str) -> Self {
        let mut evidence = reason.to_owned();
        if let Some(groups) = self.groups.as_ref().filter(|groups| groups.count > 0) {
            evidence += &match groups.repeats() {
                0 => format!(" No two of the {} distinct records share it.", grouped(rows.len())),
                _ => format!(" The {} distinct records have {} keys.", grouped(rows.len()), grouped(groups.count)),
            };
        }
        let steady = self.steady(rows).into_iter().take(SHOWN_COLUMNS).map(Column::name).join(", ");
        if !steady.is_empty() {
            evidence += &format!(
                "\nNever changing within a key: {steady}. Add any of them that tells rows apart beyond the sample."
            );
        }
        if !is_likely {
            evidence += "\nBut records that share it may be separate events, not versions of one row.";
        }
        Self { is_likely, evidence, ..self }
    }
}

/// Whether nearly all the records of a key differ in `clock`.
fn tells_apart(clock: &Column, key: &Groups) -> bool {
    10 * key.split(&clock.groups).repeats() <= key.repeats()
}

fn id_rank(topic: &str, column: &Column) -> usize {
    usize::from(names::is_id(column.name())) + usize::from(names::is_id_of(topic, column.name()))
}

/// Merging by it takes out only what was sent twice.
fn unique_id(rows: &Rows, topic: &str) -> Option<Key> {
    let is_one = |column: &Column| column.is_plain() && names::is_id(column.name()) && column.groups.repeats() == 0;
    let at = rows.columns.iter().positions(is_one).min_by_key(|&at| Reverse(id_rank(topic, &rows.columns[at])))?;
    let is_shown = rows.len() >= FEWEST_UNIQUE || (rows.len() > 0 && names::is_id_of(topic, rows.columns[at].name()));
    is_shown.then(|| Key::of(rows, &[at]).because(rows, true, "It is named like an id, and is never null."))
}

/// The columns under which a clock tells the records apart, and the most other columns stand still.
fn search(rows: &Rows, topic: &str) -> Option<Key> {
    let clocks = version::candidates(rows);
    let could_be_part = |column: &Column| {
        let (name, kind) = (column.name(), column.field.data_type());
        let is_measure = kind.is_floating() || matches!(kind, DataType::Boolean | DataType::Timestamp(..));
        let changes = names::is_state(name) || clocks.iter().any(|clock| clock.name() == name);
        column.is_plain() && column.groups.count > 1 && !is_measure && !changes
    };
    let rank = |at: usize| id_rank(topic, &rows.columns[at]);
    let candidates = rows.columns.iter().positions(could_be_part).sorted_by_key(|&at| Reverse(rank(at)));
    let candidates = candidates.take(CANDIDATES).sorted().collect_vec();
    let (mut found, mut unextended) = (Vec::new(), vec![(Vec::<usize>::new(), rows.groups_by(&[]))]);
    while let Some((start, coarse)) = unextended.pop() {
        for &at in candidates.iter().filter(|&&at| start.last().is_none_or(|&last| at > last)) {
            let (columns, groups) = ([&start[..], &[at]].concat(), coarse.split(&rows.columns[at].groups));
            let is_named = columns.len() == 1 && rank(at) > 0;
            if groups.count == coarse.count
                || groups.repeats() < if is_named { 1 } else { rows.len().div_ceil(RAREST_UPDATE).max(3) }
            {
                continue;
            }
            let is_steady = |column: &&Column| column.groups.count > 1 && groups.determine(&column.groups);
            let steady = rows.columns.iter().filter(is_steady).count() - columns.len();
            let has_clock = || clocks.iter().take(3).any(|clock| tells_apart(clock, &groups));
            if (is_named || steady > 0) && (rank(at) == 2 || has_clock()) {
                let names: usize = columns.iter().map(|&at| rank(at)).sum();
                found.push(((Reverse(steady), columns.len(), Reverse(names), Reverse(groups.count)), columns.clone()));
            }
            if columns.len() < LONGEST {
                unextended.push((columns, groups));
            }
        }
    }
    let key = Key::of(rows, &found.into_iter().min()?.1);
    let is_likely = key.has_versions(rows, topic);
    Some(key.because(rows, is_likely, "This is a guess from the values."))
}
