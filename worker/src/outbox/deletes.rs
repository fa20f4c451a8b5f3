//! The rows of the table of remembered deletes. Keys and versions are in the index's encoding.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, BinaryArray, Int32Array, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Fields, Schema};

use crate::source::Partition;

pub const NAME: &str = "deletes";

pub struct Delete<'a> {
    pub key: Vec<u8>,
    pub version: Option<&'a [u8]>,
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
    ];
    columns.into_iter().map(|(name, data_type)| Field::new(name, data_type, true)).collect()
}

/// The key, the version and the settings.
pub fn indexed_columns() -> Schema {
    Schema::new(&fields()[..3])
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
    ];
    Ok(RecordBatch::try_new(Schema::new(fields()).into(), columns)?)
}
