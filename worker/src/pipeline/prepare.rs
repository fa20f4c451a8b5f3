//! Turns a chunk of records into rows and dead letters. It needs only the plan, so chunks go to all cores.

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch};
use hashbrown::HashMap;
use itertools::Itertools;

use super::columns::KafkaColumn;
use super::plan::Plan;
use super::rows::{Decoded, decode};
use super::screen::screen;
use crate::config::OnError;
use crate::decode::{Rejection, UnknownFields};
use crate::index::{Encoder, Keys};
use crate::outbox::dead_letters;
use crate::source::{Chunk, Span, timestamps};
use crate::strategy::{Outcome, Tally};
use crate::table::{PartitionValues, partition};

/// Rows in the table's columns.
pub struct Rows {
    pub batch: RecordBatch,
    pub keys: Option<Keys>,
    /// The rows of each table partition. Empty for a table that has none.
    pub groups: Vec<(PartitionValues, Vec<u32>)>,
}

pub struct Prepared {
    pub span: Span,
    pub records: usize,
    pub oldest_ms: Option<i64>,
    /// The upserts and the deletes.
    pub rows: Rows,
    /// The offset of each row, where a row is a delete.
    pub offsets: Option<ArrayRef>,
    /// The event time of each row, where there is a lookback.
    pub event_times: Option<ArrayRef>,
    pub dead_letters: Option<RecordBatch>,
    /// In a chunk that has been read before, the identities of the records that are not dead letters now.
    pub passed: Option<RecordBatch>,
    /// The outcomes of the records that are not among the rows.
    pub tally: Tally,
    pub unknown_fields: UnknownFields,
    /// Under `on_error = "fail"`, what is wrong with the record at which the span ends.
    pub failure: Option<Rejection>,
}

impl Prepared {
    pub fn bytes(&self) -> usize {
        let Rows { batch, keys, groups } = &self.rows;
        let batches = [batch].into_iter().chain(&self.dead_letters).chain(&self.passed);
        batches.map(RecordBatch::get_array_memory_size).sum::<usize>()
            + keys.as_ref().map_or(0, Keys::bytes)
            + 256 * groups.len()
    }
}

pub fn prepare(plan: &Plan, mut chunk: Chunk, was_read_before: bool) -> Result<Prepared> {
    let Decoded { rows, records, deletes, rejected, unknown_fields, .. } = screen(plan, decode(plan, &chunk)?)?;
    if let (OnError::Fail, Some((record, rejection))) = (plan.on_error, rejected.first()) {
        chunk.cut_at(chunk.record(*record).offset);
        return Ok(Prepared { failure: Some(rejection.clone()), ..prepare(plan, chunk, was_read_before)? });
    }
    let mut tally = Tally::default();
    tally[Outcome::DeadLetter] = rejected.len() as u64;
    tally[Outcome::Filtered] = (chunk.len() - records.len() - rejected.len()) as u64;
    let (mut rows, has_deletes) = (Rows::of(plan, rows)?, deletes.count_set_bits() > 0);
    if let (Some(layout), Some(keys), true) = (&plan.layout, &mut rows.keys, has_deletes) {
        keys.mark_deletes(layout, &rows.batch, &deletes, &timestamps(records.iter().map(|&at| chunk.record(at))));
    }
    let event_times = || {
        plan.event_time
            .map_or_else(|| KafkaColumn::Timestamp.values(&chunk, &records), |at| rows.batch.column(at).clone())
    };
    let passed =
        || (0..chunk.len()).filter(|at| rejected.binary_search_by_key(at, |(at, _)| *at).is_err()).collect_vec();
    Ok(Prepared {
        records: chunk.len(),
        oldest_ms: chunk.records().find_map(|record| record.timestamp_ms),
        offsets: has_deletes.then(|| KafkaColumn::Offset.values(&chunk, &records)),
        event_times: plan.lookback.map(|_| event_times()),
        dead_letters: (!rejected.is_empty()).then(|| dead_letters::rows(&chunk, &rejected)).transpose()?,
        passed: was_read_before.then(|| dead_letters::identity_rows(&chunk, &passed())).transpose()?,
        span: chunk.span.clone(),
        rows,
        tally,
        unknown_fields,
        failure: None,
    })
}

impl Rows {
    pub fn of(plan: &Plan, batch: RecordBatch) -> Result<Self> {
        let keys = plan.layout.as_ref().map(|layout| Keys::of(layout, &batch)).transpose()?;
        Ok(Self { keys, groups: groups(plan, &batch)?, batch })
    }
}

fn groups(plan: &Plan, rows: &RecordBatch) -> Result<Vec<(PartitionValues, Vec<u32>)>> {
    let mut groups: Vec<(PartitionValues, Vec<u32>)> = Vec::new();
    if plan.partition_by.is_empty() {
        return Ok(groups);
    }
    let encoder = Encoder::new(rows, &plan.partition_by)?;
    let (mut numbers, mut bytes) = (HashMap::<Vec<u8>, usize>::new(), Vec::new());
    for row in 0..rows.num_rows() {
        encoder.encode(row, &mut bytes);
        let number = *numbers.entry_ref(bytes.as_slice()).or_insert(groups.len());
        if number == groups.len() {
            let value = |&column: &usize| {
                anyhow::Ok((plan.name_of(column).to_owned(), partition::format(rows.column(column), row)?))
            };
            groups.push((plan.partition_by.iter().map(value).try_collect()?, Vec::new()));
        }
        groups[number].1.push(row as u32);
    }
    Ok(groups)
}
