//! Which records a rebuild reads, and so which of a table's rows it can give again.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use itertools::Itertools;
use roaring::RoaringTreemap;
use strum::VariantArray;

use crate::config::Start;
use crate::outbox::dead_letters::{Identity, identities};
use crate::outbox::{Tables, deletes};
use crate::pipeline::claim::first_offsets;
use crate::pipeline::columns::KafkaColumn;
use crate::pipeline::ledger::{Fact, Ledger, SETTINGS, all_offsets};
use crate::pipeline::{Context, stops};
use crate::source::{Chunk, Offsets, Partition, Topics, partitions_of};
use crate::table::{Add, Snapshot, Store, read_files, read_live_rows};

/// The offsets that a rebuild reads.
pub struct Stretch {
    pub topics: Topics,
    pub starts: Offsets,
    /// The table's offsets or, where those mean nothing in the topic as it is now, its ends.
    pub goal: Offsets,
    pub ends: Offsets,
    /// Whether Kafka has deleted records that the table has read, or compacts them.
    pub lacks_records: bool,
}

#[derive(Default)]
pub struct Coverage(BTreeMap<Partition, Read>);

#[derive(Default)]
struct Read {
    offsets: RoaringTreemap,
    /// A row from before this has its offset from an earlier topic of the same name.
    oldest_ms: Option<i64>,
}

impl Stretch {
    pub async fn of(context: &Context, snapshot: &Snapshot) -> Result<Self> {
        let Context { cluster, ledger, config, .. } = context;
        let topics = cluster.topics(&config.topics).await?;
        stops::check_topics_exist(context, &topics)?;
        let partitions = partitions_of(&topics);
        let firsts = cluster.offsets(&partitions, Start::Earliest).await?;
        let ends = cluster.offsets(&partitions, Start::Latest).await?;
        let (stored, unknown) =
            (ledger.offsets_of(snapshot, &topics), first_offsets(context, snapshot, &topics, None).await?);
        let (mut starts, mut goal, mut lacks_records) = (Offsets::new(), Offsets::new(), false);
        for topic in topics.keys() {
            lacks_records |= cluster.tombstone_retention(topic).await.is_some();
        }
        for (partition, &end) in &ends {
            let first = firsts.get(partition).copied().unwrap_or(end);
            let offset = stored.get(partition).copied();
            let offset =
                offset.filter(|offset| *offset <= end && !ledger.is_recreated(snapshot, &partition.topic, &topics));
            let began = match offset {
                Some(_) => ledger.fact(snapshot, Fact::First, partition),
                None => unknown.get(partition).copied(),
            };
            let start = began.unwrap_or(first).max(first);
            // A partition that is new to a running pipeline holds nothing of its table.
            let unread = if stored.is_empty() || stored.contains_key(partition) { end } else { start };
            lacks_records |= began.is_some_and(|began| began < first);
            starts.insert(partition.clone(), start);
            goal.insert(partition.clone(), offset.unwrap_or(unread).max(start));
        }
        Ok(Self { topics, starts, goal, ends, lacks_records })
    }

    /// The partitions of other topics that the table has read from, each with the offset at which that began.
    pub fn others(&self, snapshot: &Snapshot) -> Vec<(Ledger, Partition, i64)> {
        let begun = |(ledger, partition, offset): (Ledger, Partition, i64)| {
            let first = ledger.fact(snapshot, Fact::First, &partition).filter(|first| *first < offset)?;
            (!self.topics.contains_key(&*partition.topic)).then_some((ledger, partition, first))
        };
        all_offsets(snapshot).into_iter().filter_map(begun).collect()
    }

    /// Gaps count too.
    pub fn len(&self) -> u64 {
        self.goal.iter().map(|(partition, goal)| goal.abs_diff(self.starts[partition])).sum()
    }

    /// What a rebuild covers if no offset is a gap.
    pub fn full_coverage(&self, context: &Context, snapshot: &Snapshot) -> Coverage {
        let mut coverage = Coverage::default();
        for (partition, goal) in
            self.goal.iter().filter(|(of, _)| !context.ledger.is_recreated(snapshot, &of.topic, &self.topics))
        {
            let offsets = &mut coverage.0.entry(partition.clone()).or_default().offsets;
            offsets.insert_range(self.starts[partition].cast_unsigned()..goal.cast_unsigned());
        }
        coverage
    }
}

/// The columns that say which record a row came from.
pub fn origin_columns() -> SchemaRef {
    Arc::new(Schema::new(KafkaColumn::VARIANTS.iter().map(|column| column.field()).collect::<Vec<_>>()))
}

impl Coverage {
    pub fn add(&mut self, chunk: &Chunk) {
        let read = self.0.entry(chunk.span.partition.clone()).or_default();
        read.offsets.extend(chunk.records().map(|record| record.offset.cast_unsigned()));
        read.oldest_ms = chunk.records().filter_map(|record| record.timestamp_ms).chain(read.oldest_ms).min();
    }

    pub fn remove(&mut self, record: &Identity) {
        self.0.get_mut(&record.partition).map(|read| read.offsets.remove(record.offset.cast_unsigned()));
    }

    pub fn has(&self, record: &Identity) -> bool {
        self.0.get(&record.partition).is_some_and(|read| {
            read.offsets.contains(record.offset.cast_unsigned())
                && record.timestamp_ms.is_none_or(|ms| Some(ms) >= read.oldest_ms)
        })
    }

    /// For each row of a batch that starts with [`origin_columns`], whether its record is covered.
    pub fn of_rows(&self, rows: &RecordBatch) -> impl Iterator<Item = bool> {
        identities(rows).map(|record| self.has(&record))
    }

    /// Gives `take` the key of each remembered delete whose record is not covered, and whether it has a version.
    pub async fn uncovered_deletes(&self, tables: &Tables, mut take: impl FnMut(&[u8], bool)) -> Result<()> {
        let settings = tables.main.snapshot().txn(SETTINGS).unwrap_or_default();
        // The side table may be newer than this snapshot of the main one.
        let ends =
            all_offsets(tables.main.snapshot()).into_iter().map(|(_, of, end)| (of, end)).into_grouping_map().max();
        let sift = |rows| {
            for (key, has_version, partition, offset) in deletes::read(&rows, settings) {
                if Some(&offset) < ends.get(&partition)
                    && !self.has(&Identity { partition, offset, timestamp_ms: None })
                {
                    take(key, has_version);
                }
            }
        };
        read_live_rows(&tables.deletes.table, &Schema::new(deletes::fields()).into(), sift).await
    }

    pub async fn count_uncovered(&self, store: &Store, files: &[Arc<Add>]) -> Result<u64> {
        let mut count = 0;
        read_files(store, files, &origin_columns(), |_, rows| {
            count += self.of_rows(&rows).filter(|is_covered| !is_covered).count() as u64;
            Ok(())
        })
        .await?;
        Ok(count)
    }
}
