//! Reads and writes classic checkpoints.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::json::writer::LineDelimited;
use arrow::json::{ReaderBuilder, WriterBuilder};
use itertools::Itertools;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::Compression;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::properties::WriterProperties;
use serde_json::json;

use super::action::{self, Action, Add, Remove, Version};
use super::log::{FOLDER, LAST_CHECKPOINT};
use super::parquet_file::ParquetFile;
use super::snapshot::Snapshot;
use super::store::{Listed, Store};

pub async fn read(store: &Store, part: &Listed, version: Version, snapshot: &mut Snapshot) -> Result<()> {
    let file = ParquetFile::open(store, &part.key, part.size).await?;
    let known = schema();
    let with_tombstones = snapshot.tombstones.is_some();
    let is_wanted = |path: &[String]| {
        let Ok(DataType::Struct(fields)) = known.field_with_name(&path[0]).map(Field::data_type) else { return false };
        (with_tombstones || path[0] != "remove") && path.get(1).is_some_and(|name| fields.find(name).is_some())
    };
    let columns = file.parquet_schema().columns().iter().positions(|column| is_wanted(column.path().parts()));
    let projection = ProjectionMask::leaves(file.parquet_schema(), columns);
    for (number, group) in file.row_groups().iter().enumerate() {
        if !with_tombstones && holds_only_tombstones(group) {
            continue;
        }
        let batches = file.fetch(number, projection.clone(), None).await?;
        let replay = || {
            for batch in batches {
                let mut json = WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
                json.write(&batch?)?;
                snapshot.apply(version, action::parse(&json.into_inner())?, |_| {});
            }
            anyhow::Ok(())
        };
        store.host().block(replay).with_context(|| format!("cannot read {}/{}", store.url(), part.key))?;
    }
    Ok(())
}

fn holds_only_tombstones(group: &RowGroupMetaData) -> bool {
    let path = group.columns().iter().find(|column| column.column_path().parts() == ["remove", "path"]);
    path.and_then(|column| column.statistics()?.null_count_opt()) == Some(0)
}

/// Writes a snapshot that was loaded with its tombstones, less those from before `expired_ms`, and gives the
/// number of its actions.
pub async fn write(store: &Store, snapshot: Snapshot, expired_ms: i64) -> Result<usize> {
    let version = snapshot.version;
    let (bytes, size) = store.host().spawn(move || encode(snapshot, expired_ms)).await?;
    let _either_way = store.create(&format!("{FOLDER}/{version:020}.checkpoint.parquet"), bytes.into()).await?;
    store.put(LAST_CHECKPOINT, json!({"version": version, "size": size}).to_string()).await?;
    Ok(usize::try_from(size)?)
}

fn encode(snapshot: Snapshot, expired_ms: i64) -> Result<(Vec<u8>, i64)> {
    let none = Action::default;
    let head = [
        Action { protocol: Some(snapshot.protocol), ..none() },
        Action { meta_data: Some(snapshot.metadata), ..none() },
    ];
    let txns = snapshot.txns.into_values().map(|txn| Action { txn: Some(txn), ..none() });
    let adds = snapshot.files.into_values().map(|add| Add { data_change: false, ..Arc::unwrap_or_clone(add) });
    let mut live = head.into_iter().chain(txns).chain(adds.map(|add| Action { add: Some(add.into()), ..none() }));
    let tombstones = snapshot.tombstones.context("a checkpoint needs the tombstones")?.into_values();
    let mut tombstones = tombstones
        .filter(|remove| remove.deletion_timestamp.unwrap_or(0) >= expired_ms)
        .map(|remove| Action { remove: Some(Remove { data_change: false, ..remove }), ..none() });

    let schema = Arc::new(schema());
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options)?;
    let mut decoder = ReaderBuilder::new(schema).build_decoder()?;
    // Tombstones get row groups of their own, which readers can skip.
    for actions in [&mut live as &mut dyn Iterator<Item = Action>, &mut tombstones] {
        for slice in &actions.chunks(1024) {
            decoder.serialize(&slice.collect_vec())?;
            if let Some(batch) = decoder.flush()? {
                writer.write(&batch)?;
            }
        }
        writer.flush()?;
    }
    let rows = writer.flushed_row_groups().iter().map(RowGroupMetaData::num_rows).sum();
    Ok((writer.into_inner()?, rows))
}

fn schema() -> Schema {
    let text = |name| Field::new(name, DataType::Utf8, true);
    let int = |name| Field::new(name, DataType::Int32, true);
    let long = |name| Field::new(name, DataType::Int64, true);
    let flag = |name| Field::new(name, DataType::Boolean, true);
    let list = |name| Field::new_list(name, text("element"), true);
    let map = |name| Field::new_map(name, "key_value", text("key").with_nullable(false), text("value"), false, true);
    let group = |name, fields: &[Field]| Field::new_struct(name, fields.to_vec(), true);
    let vector = || {
        let place =
            [text("storageType"), text("pathOrInlineDv"), int("offset"), int("sizeInBytes"), long("cardinality")];
        group("deletionVector", &place)
    };
    Schema::new(vec![
        group("txn", &[text("appId"), long("version"), long("lastUpdated")]),
        group(
            "add",
            &[
                text("path"),
                map("partitionValues"),
                long("size"),
                long("modificationTime"),
                flag("dataChange"),
                text("stats"),
                map("tags"),
                vector(),
            ],
        ),
        group(
            "remove",
            &[
                text("path"),
                long("deletionTimestamp"),
                flag("dataChange"),
                flag("extendedFileMetadata"),
                map("partitionValues"),
                long("size"),
                vector(),
            ],
        ),
        group(
            "metaData",
            &[
                text("id"),
                text("name"),
                text("description"),
                group("format", &[text("provider"), map("options")]),
                text("schemaString"),
                list("partitionColumns"),
                long("createdTime"),
                map("configuration"),
            ],
        ),
        group(
            "protocol",
            &[int("minReaderVersion"), int("minWriterVersion"), list("readerFeatures"), list("writerFeatures")],
        ),
    ])
}
