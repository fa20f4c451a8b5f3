//! Compares the tables, as they are at one moment, with the model at the table's own offsets.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use arrow::json::WriterBuilder;
use arrow::json::writer::JsonArray;
use itertools::Itertools;
use serde_json::Value;

use super::broker::TOPIC;
use super::bucket::{STATE, TABLE};
use super::model;
use super::scenario::{Event, Key};
use super::world::World;
use crate::outbox::dead_letters;
use crate::source::Partition;
use crate::strategy::Tally;
use crate::table::{Table, read_live_rows};

/// A record's partition and offset.
type Position = (i64, i64);

/// Dead letters may trail the table, unless `is_settled`.
pub async fn audit(world: &World, is_settled: bool) {
    let observer = world.observer();
    let table = Table::open(observer(TABLE)).await.unwrap();
    let letters = Table::open(observer(STATE).child(dead_letters::NAME)).await.unwrap();
    let (offsets, rows, letters) = (world.ledger().offsets(table.snapshot()), rows(&table).await, rows(&letters).await);

    let (records, scenario) = (world.records.lock(), &world.scenario);
    for (partition, announced) in &records.announced {
        assert!(Some(announced) <= offsets.get(partition), "the group's offset of {partition} is ahead of the table's");
    }
    let mut counted = BTreeMap::<Position, &Event>::new();
    for (number, log) in (0..).zip(&records.partitions) {
        let end = offsets.get(&Partition::new(TOPIC, number)).copied().unwrap_or(0);
        counted.extend(log.events.range(..end).map(|(&offset, event)| ((number.into(), offset), event)));
    }

    let mut found = BTreeMap::<Key, Vec<i64>>::new();
    for mut row in rows {
        let at = position(&row, "_kafka_");
        let event = counted.get(&at).unwrap_or_else(|| panic!("the row {row} lies past the table's offsets"));
        row.as_object_mut().unwrap().retain(|column, _| !column.starts_with("_kafka_"));
        assert_eq!(row, event.row(), "a row differs from its record");
        found.entry(event.key).or_default().push(event.serial);
    }
    let mut by_key = BTreeMap::<Key, BTreeMap<i64, Vec<&Event>>>::new();
    for ((partition, _), event) in &counted {
        by_key.entry(event.key).or_default().entry(*partition).or_default().push(event);
    }
    let mut expected = Tally::default();
    for (key, partitions) in by_key {
        let partitions = partitions.into_values().collect_vec();
        let serials = found.remove(&key).unwrap_or_default().into_iter().sorted().collect_vec();
        let possible = model::possible_rows(scenario, &partitions);
        assert!(
            possible.contains(&serials),
            "{key:?} has the rows {serials:?}, not one of {possible:?}: {partitions:?}"
        );
        expected += model::outcomes(scenario, &partitions.concat());
    }
    if is_settled {
        let landed = world.contents.lock().landed;
        assert_eq!(landed.total(), expected.total(), "not every record has one outcome");
        assert!(scenario.spreads_keys || landed == expected, "the outcomes are {landed}, not {expected}");
    }

    let letters = letters.iter().map(|letter| position(letter, "")).sorted().collect_vec();
    let mut bad = counted.iter().filter(|(_, event)| model::is_dead_letter(scenario, event)).map(|(at, _)| *at);
    match is_settled {
        true => assert_eq!(letters, bad.collect_vec(), "the dead letters differ"),
        false => assert!(letters.iter().all(|at| bad.contains(at)), "a dead letter is wrong or doubled: {letters:?}"),
    }
}

fn position(row: &Value, prefix: &str) -> Position {
    ["partition", "offset"].map(|column| row[format!("{prefix}{column}")].as_i64().unwrap()).into()
}

async fn rows(table: &Table) -> Vec<Value> {
    if !table.snapshot().exists() {
        return Vec::new();
    }
    let mut json = WriterBuilder::new().with_explicit_nulls(true).build::<_, JsonArray>(Vec::new());
    let write = |batch: RecordBatch| json.write(&batch).unwrap();
    read_live_rows(table, &table.definition().unwrap().rows, write).await.unwrap();
    json.finish().unwrap();
    serde_json::from_slice(&json.into_inner()).unwrap()
}
