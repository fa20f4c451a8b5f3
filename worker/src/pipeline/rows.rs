//! Decodes and transforms the records of a chunk into rows of the table's columns.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, BooleanArray, BooleanBufferBuilder, RecordBatch, StringArray, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{interleave, nullif};
use arrow::datatypes::DataType;
use itertools::Itertools;

use super::binding::Source;
use super::plan::Plan;
use crate::decode::{JsonDecoder, Reason, Rejection, UnknownFields};
use crate::source::Chunk;
use crate::table::conform;
use crate::transform::{Transform, Transformed};

pub struct Decoded {
    pub rows: RecordBatch,
    /// The position of each row's record in the chunk.
    pub records: Vec<usize>,
    pub deletes: BooleanBuffer,
    pub rejected: Vec<(usize, Rejection)>,
    /// Under a `transform`, the records that leave a `NOT NULL` field of the message null, each with that field.
    pub incomplete: Vec<(usize, usize)>,
    pub unknown_fields: UnknownFields,
}

/// The records that could be read, and their fields.
struct Fields {
    columns: Vec<ArrayRef>,
    records: Vec<usize>,
    tombstones: BooleanBuffer,
}

pub fn decode(plan: &Plan, chunk: &Chunk) -> Result<Decoded> {
    let mut decoder = JsonDecoder::new(&plan.message, &plan.epoch_unit, chunk.len())?;
    let key_sources = of_record(plan, plan.key()).flat_map(|field| plan.input.sources_of(field));
    let key_fields = key_sources.filter(|&field| field < plan.message.len()).unique().collect_vec();
    let (mut records, mut rejected) = (Vec::with_capacity(chunk.len()), Vec::new());
    let mut tombstones = BooleanBufferBuilder::new(chunk.len());
    for (at, record) in chunk.records().enumerate() {
        let pushed = match record.value {
            Some(value) => decoder.push_value(value),
            None if !plan.deletes => continue,
            None if key_fields.is_empty() => decoder.push_value(b"{}"),
            None => decoder.push_key(record.key, &key_fields),
        };
        match pushed {
            Ok(()) => {
                records.push(at);
                tombstones.append(record.value.is_none());
            }
            Err(rejection) => rejected.push((at, rejection)),
        }
    }
    let (unknown_fields, mut incomplete) = (decoder.unknown_fields().clone(), Vec::new());
    let mut fields = Fields { columns: decoder.finish()?, records, tombstones: tombstones.finish() };
    if let Some(transform) = &plan.input.transform {
        for (field, values) in fields.columns.iter().enumerate().filter(|(at, _)| !plan.message[*at].is_nullable()) {
            incomplete.extend(
                fields
                    .records
                    .iter()
                    .enumerate()
                    .filter(|(row, _)| values.is_null(*row))
                    .map(|(_, &record)| (record, field)),
            );
        }
        fields = transformed(plan, transform, chunk, &fields, &mut rejected)?;
    }
    let rows = as_table(plan, chunk, &fields)?;
    Ok(Decoded { rows, records: fields.records, deletes: fields.tombstones, rejected, incomplete, unknown_fields })
}

/// The fields of the input that fill these columns.
fn of_record(plan: &Plan, columns: &[usize]) -> impl Iterator<Item = usize> {
    columns
        .iter()
        .filter_map(|&column| if let Source::Record(field) = plan.sources[column] { Some(field) } else { None })
}

/// A tombstone gets only its key and, where that comes from Kafka alone, its version.
fn transformed(
    plan: &Plan,
    transform: &Transform,
    chunk: &Chunk,
    fields: &Fields,
    rejected: &mut Vec<(usize, Rejection)>,
) -> Result<Fields> {
    let source = plan.input.source(transform, &fields.columns, chunk, &fields.records)?;
    let mut all = transform.apply(&source, (!&fields.tombstones).set_indices().collect())?;
    if fields.tombstones.count_set_bits() > 0 {
        let is_from_kafka =
            |&field: &usize| transform.inputs_of(field).first().is_some_and(|&first| first >= plan.message.len());
        let versions =
            of_record(plan, plan.layout.as_ref().map_or(&[], |layout| &layout.version)).filter(is_from_kafka);
        let wanted = of_record(plan, plan.key()).chain(versions).collect_vec();
        all = in_order(all, transform.project(&source, fields.tombstones.set_indices().collect(), &wanted)?)?;
    }
    rejected.extend(all.failures.into_iter().map(|(row, cause)| {
        let error = format!("transform fails on this record, in {cause}; correct it, then run `lakeweir replay`");
        (fields.records[row], Rejection { reason: Reason::Expression, error })
    }));
    Ok(Fields {
        columns: all.columns,
        records: all.rows.iter().map(|&row| fields.records[row]).collect(),
        tombstones: all.rows.iter().map(|&row| fields.tombstones.value(row)).collect(),
    })
}

fn in_order(first: Transformed, second: Transformed) -> Result<Transformed> {
    let parts = [&first, &second];
    let picks = parts.iter().enumerate().flat_map(|(part, of)| (0..of.rows.len()).map(move |at| (part, at)));
    let picks = picks.sorted_by_key(|&(part, at)| parts[part].rows[at]).collect_vec();
    let columns = first.columns.iter().zip(&second.columns).map(|(a, b)| interleave(&[a, b], &picks)).try_collect()?;
    let rows = picks.iter().map(|&(part, at)| parts[part].rows[at]).collect();
    Ok(Transformed { columns, rows, failures: [first.failures, second.failures].concat() })
}

fn as_table(plan: &Plan, chunk: &Chunk, fields: &Fields) -> Result<RecordBatch> {
    let rows = fields.records.len();
    let column = |at: usize| -> Result<ArrayRef> {
        let data_type = plan.definition.fields[at].data_type();
        let source = if let Source::ValidFrom(original) = plan.sources[at] { original } else { at };
        Ok(match plan.sources[source] {
            Source::Record(field) => conform(&fields.columns[field], data_type)?,
            Source::Kafka(column) => column.values(chunk, &fields.records),
            Source::Deleted => Arc::new(BooleanArray::from(BooleanBuffer::new_unset(rows))),
            Source::ValidFrom(_) | Source::ValidTo | Source::Nothing => new_null_array(data_type, rows),
        })
    };
    let mut columns: Vec<_> = (0..plan.sources.len()).map(column).try_collect()?;
    // Delta reads an empty partition value as null, so it must be null to the key and the constraints too.
    for &at in plan.partition_by.iter().filter(|&&at| *plan.definition.fields[at].data_type() == DataType::Utf8) {
        columns[at] = nullif(&columns[at], &eq(&columns[at], &StringArray::new_scalar(""))?)?;
    }
    Ok(RecordBatch::try_new(plan.definition.rows.clone(), columns)?)
}
