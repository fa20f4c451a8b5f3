//! Consecutive records of one partition, in one buffer.

use std::ops::Range;

use arrow::array::TimestampMicrosecondArray;

use super::Partition;

/// The end of the year 9999, which is as far as Delta's timestamps reach.
const LAST_MS: i64 = 253_402_300_799_999;

/// The offsets `[from, to)` of a partition. Each `from` is the last `to`, whatever gaps Kafka leaves.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub partition: Partition,
    /// Tells this reading of the partition from earlier ones.
    pub lease: u64,
    pub from: i64,
    pub to: i64,
    /// The leader epoch of the last record.
    pub epoch: Option<i32>,
    /// When the reader last found nothing left to read, if it has.
    pub caught_up_ms: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Record<'a> {
    pub offset: i64,
    pub timestamp_ms: Option<i64>,
    pub key: Option<&'a [u8]>,
    /// None in a tombstone.
    pub value: Option<&'a [u8]>,
}

/// The Kafka timestamps, as a column.
pub fn timestamps<'a>(records: impl Iterator<Item = Record<'a>>) -> TimestampMicrosecondArray {
    let micros = records.map(|record| record.timestamp_ms.filter(|ms| *ms <= LAST_MS).map(|ms| ms * 1000));
    micros.collect::<TimestampMicrosecondArray>().with_timezone("UTC")
}

type Bytes = Option<Range<usize>>;

struct Slot {
    offset: i64,
    timestamp_ms: Option<i64>,
    key: Bytes,
    value: Bytes,
}

struct Header {
    record: usize,
    name: Bytes,
    value: Bytes,
}

pub struct Chunk {
    pub span: Span,
    slots: Vec<Slot>,
    headers: Vec<Header>,
    bytes: Vec<u8>,
}

impl Chunk {
    pub fn new(span: Span) -> Self {
        Self { span, slots: Vec::new(), headers: Vec::new(), bytes: Vec::new() }
    }

    /// An empty chunk that starts where this one ends, with room for as much as this one holds.
    pub fn successor(&self) -> Self {
        let span = Span { from: self.span.to, ..self.span.clone() };
        Self { slots: Vec::with_capacity(self.len()), bytes: Vec::with_capacity(self.bytes()), ..Self::new(span) }
    }

    pub fn push(&mut self, record: Record) {
        let (key, value) = (self.keep(record.key), self.keep(record.value));
        self.slots.push(Slot { offset: record.offset, timestamp_ms: record.timestamp_ms, key, value });
        self.span.to = record.offset + 1;
    }

    /// Adds a header to the last record.
    pub fn push_header(&mut self, name: &[u8], value: Option<&[u8]>) {
        let header = Header { record: self.len() - 1, name: self.keep(Some(name)), value: self.keep(value) };
        self.headers.push(header);
    }

    /// Ends the chunk just before one of its records.
    pub fn cut_before(&mut self, record: usize) {
        self.span = Span { to: self.slots[record].offset, epoch: None, caught_up_ms: None, ..self.span.clone() };
        self.slots.truncate(record);
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Whether some offset of the span, from `offset` on, has no record, as after compaction.
    pub fn has_gaps_from(&self, offset: i64) -> bool {
        let records = self.len() - self.slots.partition_point(|slot| slot.offset < offset);
        self.span.to - self.span.from.max(offset) > records as i64
    }

    pub fn record(&self, at: usize) -> Record<'_> {
        let Slot { offset, timestamp_ms, key, value } = &self.slots[at];
        Record { offset: *offset, timestamp_ms: *timestamp_ms, key: self.get(key), value: self.get(value) }
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        (0..self.len()).map(|at| self.record(at))
    }

    pub fn headers(&self, record: usize) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        let from_first = &self.headers[self.headers.partition_point(|header| header.record < record)..];
        let own = from_first.iter().take_while(move |header| header.record == record);
        own.map(|header| (self.get(&header.name).unwrap_or_default(), self.get(&header.value)))
    }

    fn keep(&mut self, bytes: Option<&[u8]>) -> Bytes {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes?);
        Some(start..self.bytes.len())
    }

    fn get(&self, bytes: &Bytes) -> Option<&[u8]> {
        bytes.clone().map(|range| &self.bytes[range])
    }
}
