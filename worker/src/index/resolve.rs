//! Looks a batch's keys up, a shard at a time, and lets the strategy decide on each. The index is left as it was.

use std::collections::BTreeMap;

use anyhow::Result;
use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use itertools::Itertools;

use super::Index;
use super::files::{FileId, Origin, Place};
use super::keys::Keys;
use super::run::{Entry, Hash, Run};
use super::shard::{self, SHARDS, Shard};
use crate::strategy::{Known, Outcome, Seen, Tally, merge};

const PREFETCH_ENTRIES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Dedup,
    Merge,
}

/// A delete that took effect.
#[derive(Clone, PartialEq)]
pub struct Remembered {
    pub chunk: usize,
    pub row: usize,
    pub version: Option<Vec<u8>>,
    pub(super) hash: Hash,
}

#[derive(Default)]
pub struct Resolution {
    /// For each chunk, the rows that are added.
    pub keep: Vec<BooleanBuffer>,
    /// The rows that go from each file.
    pub masks: BTreeMap<FileId, Vec<u32>>,
    pub remembered: Vec<Remembered>,
    pub tally: Tally,
    /// For each shard, the entries of the added rows, with their chunk in place of a file.
    pub(super) kept: Vec<Run>,
}

/// The part of a [`Resolution`] that one shard gives.
struct Decided {
    kept: Run,
    masked: Vec<Place>,
    remembered: Vec<Remembered>,
    tally: Tally,
}

impl Index {
    /// The records of a key are applied in the order of the chunks, and then of their rows.
    pub fn resolve(&self, rule: Rule, chunks: &[&Keys]) -> Result<Resolution> {
        let rows: usize = chunks.iter().map(|keys| keys.run.len()).sum();
        let mut batches = (0..SHARDS).map(|_| self.layout.new_run()).collect_vec();
        batches.iter_mut().for_each(|batch| batch.reserve(rows / SHARDS * 9 / 8));
        for (file, Keys { run, .. }) in (0..).zip(chunks) {
            for entry in run.entries() {
                batches[shard::of(entry.hash)].push(entry.hash, Place { file, ..entry.place }, run.version(entry));
            }
        }
        let work = self.shards.iter().zip(batches).collect();
        let decided = self.host.try_map(work, |(shard, batch)| self.decide(rule, shard, batch, chunks))?;

        let mut resolution = Resolution::default();
        let mut keep = chunks.iter().map(|keys| unset_bits(keys.run.len())).collect_vec();
        for Decided { kept, masked, remembered, tally } in decided {
            kept.entries()
                .iter()
                .for_each(|entry| keep[entry.place.file as usize].set_bit(entry.place.row as usize, true));
            for of_one_file in masked.chunk_by(|a, b| a.file == b.file) {
                resolution
                    .masks
                    .entry(of_one_file[0].file)
                    .or_default()
                    .extend(of_one_file.iter().map(|place| place.row));
            }
            resolution.kept.push(kept);
            resolution.remembered.extend(remembered);
            resolution.tally += tally;
        }
        resolution.keep = keep.iter_mut().map(BooleanBufferBuilder::finish).collect();
        Ok(resolution)
    }

    fn decide(&self, rule: Rule, shard: &Shard, mut batch: Run, chunks: &[&Keys]) -> Result<Decided> {
        batch.sort();
        let mut decided = Decided {
            kept: self.layout.new_run(),
            masked: Vec::new(),
            remembered: Vec::new(),
            tally: Tally::default(),
        };
        decided.kept.reserve(batch.len());
        let (mut found, mut seen) = (self.layout.new_run(), Seen::default());
        let (mut done, mut prefetched) = (0, 0);
        for records in batch.entries().chunk_by(|a, b| a.hash == b.hash) {
            if done >= prefetched {
                prefetched = batch.len().min(done + PREFETCH_ENTRIES);
                shard.prefetch(&batch.entries()[done..prefetched]);
            }
            done += records.len();
            shard.find(records[0].hash, &mut found)?;
            match rule {
                Rule::Dedup => self.dedup_key(records, &batch, &found, &mut seen, &mut decided),
                Rule::Merge => self.merge_key(records, &batch, &found, chunks, &mut decided),
            }
        }
        decided.masked.sort_unstable_by_key(|place| place.file);
        Ok(decided)
    }

    fn dedup_key(&self, records: &[Entry], batch: &Run, found: &Run, seen: &mut Seen, decided: &mut Decided) {
        let time = |entry: &Entry| u64::from_be_bytes(entry.version);
        seen.start(found.entries().iter().filter(|entry| self.files.origin_of_live(entry.place).is_some()).map(time));
        for record in records {
            let outcome = seen.offer(time(record), self.layout.lookback.unwrap_or(u64::MAX));
            decided.tally[outcome] += 1;
            if outcome == Outcome::Inserted {
                decided.kept.copy(record, batch);
            }
        }
    }

    fn merge_key(&self, records: &[Entry], batch: &Run, found: &Run, chunks: &[&Keys], decided: &mut Decided) {
        let (mut known, masked_before) = (Known { row: None, deleted: None }, decided.masked.len());
        for entry in found.entries() {
            match self.files.origin_of_live(entry.place) {
                Some(Origin::Rows) => {
                    known.row = known.row.max(Some(found.version(entry)));
                    decided.masked.push(entry.place);
                }
                Some(Origin::Deletes) => known.deleted = known.deleted.max(Some(found.version(entry))),
                None => {}
            }
        }
        let changes = records
            .iter()
            .map(|record| chunks[record.place.file as usize].change(record.place.row, batch.version(record)));
        let verdict = merge(known, changes, &mut decided.tally);
        if !verdict.removes {
            decided.masked.truncate(masked_before);
        }
        if let Some(at) = verdict.adds {
            decided.kept.copy(&records[at], batch);
        }
        if let Some((at, version)) = verdict.remembers {
            let Entry { hash, place, .. } = records[at];
            let version = version.filter(|_| self.layout.has_versions()).map(<[u8]>::to_vec);
            decided.remembered.push(Remembered { chunk: place.file as usize, row: place.row as usize, version, hash });
        }
    }
}

fn unset_bits(count: usize) -> BooleanBufferBuilder {
    let mut bits = BooleanBufferBuilder::new(count);
    bits.append_n(count, false);
    bits
}
