//! The commit that creates the table, or gives an existing one what the pipeline needs.

use anyhow::{Result, bail};
use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use itertools::Itertools;
use strum::VariantArray;

use super::columns::KafkaColumn;
use super::plan::column_of;
use crate::config::{PipelineConfig, Strategy, UpdateMode, type_to_ddl};
use crate::host::Host;
use crate::table::features::{DELETION_VECTORS, TIMESTAMP_NTZ, has_timestamp_ntz};
use crate::table::{
    Definition, Draft, ENABLE_VECTORS, FILE_RETENTION, LOG_RETENTION, Metadata, Protocol, Snapshot, find, partition,
};

/// Each commit of a merge table leaves a tombstone for every file that it touches, so these are short.
const MERGE_RETENTION: [(&str, &str); 2] = [(FILE_RETENTION, "interval 6 hours"), (LOG_RETENTION, "interval 1 days")];

/// Gives the commit, which is empty where nothing must change, and what the table is after it.
pub fn shape(
    config: &PipelineConfig,
    message: &Fields,
    snapshot: &Snapshot,
    host: &Host,
) -> Result<(Draft, Definition)> {
    if let Some(field) = message.iter().find(|field| KafkaColumn::named(field.name()).is_some()) {
        bail!(
            config.fault("schema", format!("`{}` is filled from Kafka, not from the message; remove it", field.name()))
        );
    }
    if snapshot.exists() { alter(config, message, snapshot) } else { create(config, message, host) }
}

fn create(config: &PipelineConfig, message: &Fields, host: &Host) -> Result<(Draft, Definition)> {
    let fields: Fields =
        message.iter().cloned().chain(KafkaColumn::VARIANTS.iter().map(|column| column.field().into())).collect();
    let mut partition_by = Vec::new();
    for name in &config.partition_by {
        let field = &fields[column_of(config, "partition_by", name, &fields)?];
        if !partition::can_partition_by(field.data_type()) {
            bail!(config.fault(
                "partition_by",
                format!("`{name}` is {}; choose a plainer column", type_to_ddl(field.data_type()))
            ));
        }
        partition_by.push(field.name().clone());
    }
    let mut metadata = Metadata::new(&fields, &partition_by, config.table_properties.clone(), host)?;
    if config.strategy == Strategy::Merge {
        let vectors = (config.update_mode != Some(UpdateMode::Rewrite)).then_some((ENABLE_VECTORS, "true"));
        for (key, value) in MERGE_RETENTION.into_iter().chain(vectors) {
            if metadata.property(key).is_none() {
                metadata.configuration.insert(key.into(), Some(value.into()));
            }
        }
    }
    if config.update_mode == Some(UpdateMode::DeletionVectors) && !metadata.is_on(ENABLE_VECTORS) {
        bail!(config.fault("table_properties", format!("{ENABLE_VECTORS} contradicts `update_mode`; remove one")));
    }
    let protocol = Protocol::oldest_for(&metadata, &fields);
    let definition =
        Definition::of(&protocol, &metadata).map_err(|error| config.fault("table_properties", format!("{error:#}")))?;
    Ok((Draft { protocol: Some(protocol), metadata: Some(metadata), ..Draft::new("CREATE TABLE") }, definition))
}

fn alter(config: &PipelineConfig, message: &Fields, snapshot: &Snapshot) -> Result<(Draft, Definition)> {
    let (mut protocol, mut metadata) = (snapshot.protocol.clone(), snapshot.metadata.clone());
    let before = Definition::of(&protocol, &metadata)?;
    let lower = |names: &[String]| names.iter().map(|name| name.to_lowercase()).collect_vec();
    if !config.partition_by.is_empty() && lower(&config.partition_by) != lower(&before.partition_by) {
        let message =
            format!("the table is partitioned by [{}]; write that, or use a new table", before.partition_by.join(", "));
        bail!(config.fault("partition_by", message));
    }
    let mut gained: Vec<FieldRef> = Vec::new();
    for field in message {
        match find(&before.fields, field.name()).map(|at| before.fields[at].data_type()) {
            None => gained.push(Field::clone(field).with_nullable(true).into()),
            Some(stored) if spelling(stored) == spelling(field.data_type()) => {}
            Some(stored) => {
                let (name, stored, wanted) = (field.name(), type_to_ddl(stored), type_to_ddl(field.data_type()));
                let fix = "a type changes only by a refresh into a new table";
                bail!(config.fault("schema", format!("`{name}` is {wanted}, but {stored} in the table; {fix}")));
            }
        }
    }
    let gained = Fields::from(gained);
    if has_timestamp_ntz(&gained) && !protocol.has(TIMESTAMP_NTZ) {
        bail!(config.fault(
            "schema",
            format!("TIMESTAMP_NTZ needs the table feature {TIMESTAMP_NTZ}; add it, or use TIMESTAMP")
        ));
    }
    if !gained.is_empty() {
        metadata.add_columns(&gained)?;
    }
    if config.update_mode == Some(UpdateMode::DeletionVectors) && !before.deletion_vectors {
        protocol.add(DELETION_VECTORS);
        metadata.configuration.retain(|key, _| !key.eq_ignore_ascii_case(ENABLE_VECTORS));
        metadata.configuration.insert(ENABLE_VECTORS.into(), Some("true".into()));
    }
    let definition = Definition::of(&protocol, &metadata)?;
    let draft = Draft {
        protocol: Some(protocol).filter(|protocol| *protocol != snapshot.protocol),
        metadata: Some(metadata).filter(|metadata| *metadata != snapshot.metadata),
        ..Draft::new(if gained.is_empty() { "SET TBLPROPERTIES" } else { "ADD COLUMNS" })
    };
    Ok((draft, definition))
}

/// The same for types that differ only in letter case, or in what may be null.
fn spelling(data_type: &DataType) -> String {
    type_to_ddl(data_type).to_lowercase().replace(" not null", "")
}
