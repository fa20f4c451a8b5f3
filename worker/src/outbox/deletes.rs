//! The rows of the table of remembered deletes. Keys and versions are in the index's encoding.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, AsArray, BinaryArray, BooleanArray, Int32Array, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Fields, Int32Type, Int64Type, Schema};

use crate::source::Partition;

pub const NAME: &str = "deletes";

// Positions in `fields`.
pub const KEY: usize = 0;
pub const VERSION: usize = 1;
pub const SETTINGS: usize = 2;
pub const POSITION: [usize; 3] = [3, 4, 5];
pub const IS_OWN_VERSION: usize = 6;

pub struct Delete<'a> {
    pub key: Vec<u8>,
    pub version: Option<&'a [u8]>,
    /// As opposed to that of the row which it removed.
    pub is_own_version: bool,
    pub partition: &'a Partition,
    pub offset: i64,
}

pub fn fields() -> Fields {
    let columns = [
        ("key", DataType::Binary),
        ("version", DataType::Binary),
        ("settings", DataType::Int64),
        ("topic", DataType::Utf8),
        ("partition", DataType::Int32),
        ("offset", DataType::Int64),
        ("is_own_version", DataType::Boolean),
    ];
    columns.into_iter().map(|(name, data_type)| Field::new(name, data_type, true)).collect()
}

/// `settings` is the fingerprint of the settings that gave the keys and versions their meaning.
pub fn rows(deletes: &[Delete], settings: i64) -> Result<RecordBatch> {
    let columns: Vec<ArrayRef> = vec![
        Arc::new(BinaryArray::from_iter_values(deletes.iter().map(|delete| &delete.key))),
        Arc::new(deletes.iter().map(|delete| delete.version).collect::<BinaryArray>()),
        Arc::new(Int64Array::from_value(settings, deletes.len())),
        Arc::new(StringArray::from_iter_values(deletes.iter().map(|delete| &delete.partition.topic))),
        Arc::new(Int32Array::from_iter_values(deletes.iter().map(|delete| delete.partition.number))),
        Arc::new(Int64Array::from_iter_values(deletes.iter().map(|delete| delete.offset))),
        Arc::new(deletes.iter().map(|delete| Some(delete.is_own_version)).collect::<BooleanArray>()),
    ];
    Ok(RecordBatch::try_new(Schema::new(fields()).into(), columns)?)
}

/// The key of each delete that counts under `settings`, whether it has a version, and where its record was.
pub fn read(rows: &RecordBatch, settings: i64) -> impl Iterator<Item = (&[u8], bool, Partition, i64)> {
    let [topics, numbers, offsets] = POSITION.map(|column| rows.column(column));
    let counts = move |&row: &usize| rows.column(SETTINGS).as_primitive::<Int64Type>().value(row) == settings;
    (0..rows.num_rows()).filter(counts).map(move |row| {
        let number = numbers.as_primitive::<Int32Type>().value(row);
        (
            rows.column(KEY).as_binary::<i32>().value(row),
            rows.column(VERSION).is_valid(row),
            Partition::new(topics.as_string::<i32>().value(row), number),
            offsets.as_primitive::<Int64Type>().value(row),
        )
    })
}
