//! Turns a chunk of records into rows and dead letters. It needs only the plan, so chunks go to all cores.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, BooleanBufferBuilder, RecordBatch, StringArray, new_null_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{filter, filter_record_batch, nullif};
use arrow::datatypes::DataType;
use hashbrown::HashMap;
use itertools::Itertools;

use super::columns::KafkaColumn;
use super::plan::{Plan, Source};
use crate::config::OnError;
use crate::decode::{JsonDecoder, Reason, Rejection, UnknownFields};
use crate::index::{Encoder, Keys, Rule};
use crate::outbox::dead_letters;
use crate::source::{Chunk, Span};
use crate::strategy::{Outcome, Tally};
use crate::table::{PartitionValues, partition};

pub struct Prepared {
    pub span: Span,
    pub records: usize,
    pub oldest_ms: Option<i64>,
    /// The upserts and the deletes, in the table's columns.
    pub rows: RecordBatch,
    pub keys: Option<Keys>,
    /// The offset of each row, where a row is a delete.
    pub offsets: Option<ArrayRef>,
    /// The event time of each row, where there is a lookback.
    pub event_times: Option<ArrayRef>,
    /// The rows of each table partition. Empty for a table that has none.
    pub groups: Vec<(PartitionValues, Vec<u32>)>,
    pub dead_letters: Option<RecordBatch>,
    /// The outcomes of the records that are not among the rows.
    pub tally: Tally,
    pub unknown_fields: UnknownFields,
    /// Under `on_error = "fail"`, what is wrong with the record at which the span ends.
    pub failure: Option<Rejection>,
}

impl Prepared {
    pub fn bytes(&self) -> usize {
        let batches = [&self.rows].into_iter().chain(&self.dead_letters).map(RecordBatch::get_array_memory_size);
        batches.sum::<usize>() + self.keys.as_ref().map_or(0, Keys::bytes) + 256 * self.groups.len()
    }
}

/// Rows, each with the position of its record in the chunk.
struct Decoded {
    rows: RecordBatch,
    records: Vec<usize>,
    deletes: BooleanBuffer,
    rejected: Vec<(usize, Rejection)>,
    unknown_fields: UnknownFields,
}

pub fn prepare(plan: &Plan, mut chunk: Chunk) -> Result<Prepared> {
    let Decoded { rows, records, deletes, rejected, unknown_fields } = screen(plan, decode(plan, &chunk)?)?;
    if let (OnError::Fail, Some((record, rejection))) = (plan.on_error, rejected.first()) {
        chunk.cut_before(*record);
        return Ok(Prepared { failure: Some(rejection.clone()), ..prepare(plan, chunk)? });
    }
    let mut tally = Tally::default();
    tally[Outcome::DeadLetter] = rejected.len() as u64;
    tally[Outcome::Filtered] = (chunk.len() - records.len() - rejected.len()) as u64;
    let event_times = || {
        plan.event_time.map_or_else(|| KafkaColumn::Timestamp.values(&chunk, &records), |at| rows.column(at).clone())
    };
    Ok(Prepared {
        records: chunk.len(),
        oldest_ms: chunk.records().find_map(|record| record.timestamp_ms),
        keys: plan.keyed.as_ref().map(|(_, layout)| Keys::of(layout, &rows, &deletes)).transpose()?,
        offsets: (deletes.count_set_bits() > 0).then(|| KafkaColumn::Offset.values(&chunk, &records)),
        event_times: plan.lookback.map(|_| event_times()),
        groups: groups(plan, &rows)?,
        dead_letters: (!rejected.is_empty()).then(|| dead_letters::rows(&chunk, &rejected)).transpose()?,
        span: chunk.span.clone(),
        rows,
        tally,
        unknown_fields,
        failure: None,
    })
}

fn decode(plan: &Plan, chunk: &Chunk) -> Result<Decoded> {
    let mut decoder = JsonDecoder::new(&plan.message, &plan.epoch_unit, chunk.len())?;
    let in_message =
        |&column: &usize| if let Source::Message(field) = plan.sources[column] { Some(field) } else { None };
    let key_fields = plan.key().iter().filter_map(in_message).collect_vec();
    let takes_tombstones = matches!(plan.keyed, Some((Rule::Merge, _)));
    let (mut records, mut rejected) = (Vec::with_capacity(chunk.len()), Vec::new());
    let mut deletes = BooleanBufferBuilder::new(chunk.len());
    for (at, record) in chunk.records().enumerate() {
        let pushed = match record.value {
            Some(value) => decoder.push_value(value),
            None if takes_tombstones => decoder.push_key(record.key, &key_fields),
            None => continue,
        };
        match pushed {
            Ok(()) => {
                records.push(at);
                deletes.append(record.value.is_none());
            }
            Err(rejection) => rejected.push((at, rejection)),
        }
    }
    let unknown_fields = decoder.unknown_fields().clone();
    let fields = decoder.finish()?;
    let column = |(source, field): (&Source, &Arc<arrow::datatypes::Field>)| match *source {
        Source::Message(at) => fields[at].clone(),
        Source::Kafka(column) => column.values(chunk, &records),
        Source::Nothing => new_null_array(field.data_type(), records.len()),
    };
    let mut columns = plan.sources.iter().zip(&plan.definition.fields).map(column).collect_vec();
    // Delta reads an empty partition value as null, so it must be null to the key and the constraints too.
    for &at in plan.partition_by.iter().filter(|&&at| *plan.definition.fields[at].data_type() == DataType::Utf8) {
        columns[at] = nullif(&columns[at], &eq(&columns[at], &StringArray::new_scalar(""))?)?;
    }
    let rows = RecordBatch::try_new(plan.definition.rows.clone(), columns)?;
    Ok(Decoded { rows, records, deletes: deletes.finish(), rejected, unknown_fields })
}

/// Marks what `delete_when` finds, and takes out the rows that break a rule.
fn screen(plan: &Plan, mut decoded: Decoded) -> Result<Decoded> {
    let mut faults = BTreeMap::new();
    let mut reject = |row, reason, error: &dyn Fn() -> String| {
        faults.entry(row).or_insert_with(|| Rejection { reason, error: error() });
    };
    let rows = &decoded.rows;
    if let Some(delete_when) = &plan.delete_when {
        let verdicts = delete_when.test(rows);
        for (row, cause) in verdicts.failures.iter().filter(|(row, _)| !decoded.deletes.value(*row)) {
            reject(*row, Reason::Expression, &|| {
                format!("delete_when fails on this record: {cause}; correct the one or the other")
            });
        }
        decoded.deletes = &decoded.deletes | &verdicts.holds;
    }
    let upserts = !&decoded.deletes;
    let nulls = |column: usize| rows.column(column).nulls().map(|nulls| !nulls.inner());
    let null_keys: Option<Vec<_>> = plan.key().iter().map(|&column| nulls(column)).collect();
    for row in null_keys.into_iter().flatten().reduce(|a, b| &a & &b).iter().flat_map(BooleanBuffer::set_indices) {
        let names = || plan.key().iter().map(|&column| plan.name_of(column)).join(", ");
        reject(row, Reason::NullKey, &|| {
            format!("the key ({}) is null or missing; send it with every record", names())
        });
    }
    let rules = [
        (&plan.not_null, Reason::NullValue, "is NOT NULL"),
        (&plan.required, Reason::NullVersion, "orders or times the record"),
    ];
    for (columns, reason, role) in rules {
        for &column in columns {
            for row in nulls(column).map(|nulls| &nulls & &upserts).iter().flat_map(BooleanBuffer::set_indices) {
                reject(row, reason, &|| {
                    format!("column {} {role}, and is null or missing; send a value", plan.name_of(column))
                });
            }
        }
    }
    for (name, constraint) in &plan.constraints {
        for row in (&!&constraint.test(rows).holds & &upserts).set_indices() {
            reject(row, Reason::Constraint, &|| {
                format!("the row breaks the table's constraint {name}; correct the record")
            });
        }
    }
    if !faults.is_empty() {
        let sound = BooleanArray::from(BooleanBuffer::collect_bool(rows.num_rows(), |row| !faults.contains_key(&row)));
        decoded.rows = filter_record_batch(rows, &sound)?;
        decoded.deletes = filter(&BooleanArray::from(decoded.deletes), &sound)?.as_boolean().values().clone();
        decoded.rejected.extend(faults.into_iter().map(|(row, rejection)| (decoded.records[row], rejection)));
        decoded.rejected.sort_by_key(|(record, _)| *record);
        decoded.records = sound.values().set_indices().map(|row| decoded.records[row]).collect();
    }
    Ok(decoded)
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
