//! Encodes a data file on all cores, keeping the order of its rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use bytes::Bytes;
use itertools::Itertools;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves};
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;

use super::action::{Add, PartitionValues};
use super::definition::Definition;
use super::store::Store;
use super::{partition, stats};
use crate::host::Host;

const ROW_GROUP_ROWS: usize = 512 << 10;
const ROW_GROUP_BYTES: usize = 128 << 20;
/// A column with more distinct values than fit here gains little from a dictionary, and is slow to hash.
const DICTIONARY_BYTES: usize = 128 << 10;

pub struct FileWriter {
    host: Host,
    /// The columns that the file stores, and where each is in the table.
    schema: SchemaRef,
    positions: Vec<usize>,
    writer: SerializedFileWriter<Vec<u8>>,
    with_nan: BTreeSet<usize>,
    key: String,
    partition_values: PartitionValues,
}

/// A data file that is yet to be uploaded.
pub struct Encoded {
    key: String,
    bytes: Bytes,
    pub add: Add,
}

impl FileWriter {
    pub fn new(definition: &Definition, partition_values: PartitionValues, host: &Host) -> Result<Self> {
        let is_stored = |name: &String| !definition.partition_by.contains(name);
        let positions = definition.fields.iter().positions(|field| is_stored(field.name())).collect_vec();
        let schema = Arc::new(Schema::new(definition.fields.clone()).project(&positions)?);
        let (writer, _) = open(schema.clone())?;
        let folder = partition::folder(&definition.partition_by, &partition_values);
        let key = partition::data_file_key(&folder, host);
        Ok(Self { host: host.clone(), schema, positions, writer, with_nan: BTreeSet::new(), key, partition_values })
    }

    pub fn bytes(&self) -> usize {
        self.writer.bytes_written()
    }

    /// Adds batches of all the table's columns, as one or more row groups.
    pub fn write(&mut self, batches: &[RecordBatch]) -> Result<()> {
        let (mut start, mut rows, mut bytes) = (0, 0, 0);
        for (at, batch) in batches.iter().enumerate() {
            rows += batch.num_rows();
            bytes += batch.get_array_memory_size();
            if rows >= ROW_GROUP_ROWS || bytes >= ROW_GROUP_BYTES || (rows > 0 && at + 1 == batches.len()) {
                self.write_row_group(&batches[start..=at])?;
                (start, rows, bytes) = (at + 1, 0, 0);
            }
        }
        Ok(())
    }

    fn write_row_group(&mut self, batches: &[RecordBatch]) -> Result<()> {
        let encoded = self.host.try_map((0..self.positions.len()).collect(), |column| {
            // A leaf's writer starts at about 70 KB, so each is made only once a core is free for its column.
            let mut writers = open(self.schema.project(&[column])?.into())?.1.create_column_writers(0)?;
            let mut has_nan = false;
            for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
                let array = batch.column(self.positions[column]);
                has_nan |= stats::has_nan(array);
                for (writer, leaf) in writers.iter_mut().zip(compute_leaves(self.schema.field(column), array)?) {
                    writer.write(&leaf)?;
                }
            }
            let mut chunks: Vec<ArrowColumnChunk> = writers.into_iter().map(|writer| writer.close()).try_collect()?;
            // The bounds leave NaN out, and readers that take it for the greatest number would skip its row.
            for closed in chunks.iter_mut().filter(|_| has_nan).map(ArrowColumnChunk::close_mut) {
                closed.metadata = closed.metadata.clone().into_builder().clear_statistics().build()?;
            }
            Ok((chunks, has_nan))
        })?;
        let mut row_group = self.writer.next_row_group()?;
        for (column, (chunks, has_nan)) in encoded.into_iter().enumerate() {
            self.with_nan.extend(has_nan.then_some(column));
            chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut row_group))?;
        }
        row_group.close()?;
        Ok(())
    }

    pub fn finish(mut self, data_change: bool) -> Result<Encoded> {
        let metadata = self.writer.finish()?;
        let bytes = Bytes::from(std::mem::take(self.writer.inner_mut()));
        let add = Add {
            path: partition::uri(&self.key),
            partition_values: self.partition_values,
            size: bytes.len() as u64,
            modification_time: self.host.now_ms(),
            data_change,
            stats: Some(stats::collect(&self.schema, &metadata, &self.with_nan)?),
            ..Add::default()
        };
        Ok(Encoded { key: self.key, bytes, add })
    }
}

fn open(schema: SchemaRef) -> Result<(SerializedFileWriter<Vec<u8>>, ArrowRowGroupWriterFactory)> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_dictionary_page_size_limit(DICTIONARY_BYTES)
        .set_column_dictionary_enabled("_kafka_offset".into(), false)
        .set_write_batch_size(8192)
        .build();
    let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    Ok(ArrowWriter::try_new_with_options(Vec::new(), schema, options)?.into_serialized_writer()?)
}

impl Encoded {
    pub fn of(definition: &Definition, values: PartitionValues, batches: &[RecordBatch], host: &Host) -> Result<Self> {
        let mut writer = FileWriter::new(definition, values, host)?;
        writer.write(batches)?;
        writer.finish(true)
    }

    pub async fn upload(self, store: &Store) -> Result<Arc<Add>> {
        store.put(&self.key, self.bytes).await?;
        Ok(self.add.into())
    }
}
