//! The rows of the dead-letter table.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{
    ArrayRef, AsArray, BinaryArray, BooleanArray, Int32Array, Int64Array, ListArray, RecordBatch, StringArray,
    StructArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Field, Fields, Int32Type, Int64Type, Schema, TimeUnit, TimestampMicrosecondType};
use itertools::{Itertools, izip};

use crate::decode::Rejection;
use crate::source::{Chunk, timestamps};
use crate::table::{Table, read_live_rows};

pub const NAME: &str = "dead_letters";

fn header_fields() -> Fields {
    vec![Field::new("key", DataType::Utf8, true), Field::new("value", DataType::Binary, true)].into()
}

fn header() -> Field {
    Field::new_struct("element", header_fields(), true)
}

pub fn fields() -> Fields {
    let columns = [
        ("topic", DataType::Utf8),
        ("partition", DataType::Int32),
        ("offset", DataType::Int64),
        ("timestamp", DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))),
        ("key", DataType::Binary),
        ("value", DataType::Binary),
        ("headers", DataType::List(header().into())),
        ("reason", DataType::Utf8),
        ("error", DataType::Utf8),
    ];
    columns.into_iter().map(|(name, data_type)| Field::new(name, data_type, true)).collect()
}

/// `rejected` names records of `chunk` by their position.
pub fn rows(chunk: &Chunk, rejected: &[(usize, Rejection)]) -> Result<RecordBatch> {
    let records = || rejected.iter().map(|(at, _)| chunk.record(*at));
    let headers = || rejected.iter().flat_map(|(at, _)| chunk.headers(*at));
    let names = headers().map(|(name, _)| Some(String::from_utf8_lossy(name))).collect::<StringArray>();
    let values: BinaryArray = headers().map(|(_, value)| value).collect();
    let pairs = StructArray::try_new(header_fields(), vec![Arc::new(names), Arc::new(values)], None)?;
    let ends = OffsetBuffer::from_lengths(rejected.iter().map(|(at, _)| chunk.headers(*at).count()));
    let columns: Vec<ArrayRef> = vec![
        Arc::new(StringArray::new_repeated(&chunk.span.partition.topic, rejected.len())),
        Arc::new(Int32Array::from_value(chunk.span.partition.number, rejected.len())),
        Arc::new(Int64Array::from_iter_values(records().map(|record| record.offset))),
        Arc::new(timestamps(records())),
        Arc::new(records().map(|record| record.key).collect::<BinaryArray>()),
        Arc::new(records().map(|record| record.value).collect::<BinaryArray>()),
        Arc::new(ListArray::try_new(header().into(), ends, Arc::new(pairs), None)?),
        Arc::new(StringArray::from_iter_values(rejected.iter().map(|(_, rejection)| <&str>::from(rejection.reason)))),
        Arc::new(StringArray::from_iter_values(rejected.iter().map(|(_, rejection)| &rejection.error))),
    ];
    Ok(RecordBatch::try_new(Schema::new(fields()).into(), columns)?)
}

/// Drops the letters that `table` has already, as it may after the offsets were set back.
pub async fn without_known(letters: &[RecordBatch], table: &Table) -> Result<Vec<RecordBatch>> {
    let mut new: HashSet<_> = letters.iter().flat_map(identities).collect();
    let columns = Schema::new(&fields()[..4]).into();
    read_live_rows(table, &columns, |known| {
        identities(&known).for_each(|identity| _ = new.remove(&identity));
    })
    .await?;
    let is_new = |letters| identities(letters).map(|identity| new.contains(&identity)).collect_vec();
    Ok(letters
        .iter()
        .map(|letters| filter_record_batch(letters, &BooleanArray::from(is_new(letters))))
        .try_collect()?)
}

/// The timestamp tells a record from the one that had its offset before the topic was created anew.
fn identities(letters: &RecordBatch) -> impl Iterator<Item = (Option<String>, Option<i32>, Option<i64>, Option<i64>)> {
    izip!(
        letters.column(0).as_string::<i32>().iter().map(|topic| topic.map(String::from)),
        letters.column(1).as_primitive::<Int32Type>(),
        letters.column(2).as_primitive::<Int64Type>(),
        letters.column(3).as_primitive::<TimestampMicrosecondType>(),
    )
}
