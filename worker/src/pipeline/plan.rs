//! The configuration, bound to the columns of one table.

use anyhow::{Context as _, Result, bail};
use arrow::datatypes::{DataType, FieldRef, Fields};
use itertools::Itertools;

use super::columns::KafkaColumn;
use super::ledger;
use crate::config::{ConfigError, EpochUnits, OnError, PipelineConfig, Strategy, UpdateMode, nearest, type_to_ddl};
use crate::decode::JsonDecoder;
use crate::index::{Layout, Rule, can_compare};
use crate::table::{Definition, find};
use crate::transform::Predicate;

/// What fills a column of the table.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Message(usize),
    Kafka(KafkaColumn),
    Nothing,
}

/// Columns are named by their position in the table.
pub struct Plan {
    pub definition: Definition,
    /// The message's fields, each with the type of its column.
    pub message: Fields,
    pub epoch_unit: EpochUnits,
    pub sources: Vec<Source>,
    pub partition_by: Vec<usize>,
    pub not_null: Vec<usize>,
    /// `order_by` and `event_time`, which only a delete may leave null.
    pub required: Vec<usize>,
    pub event_time: Option<usize>,
    /// In microseconds.
    pub lookback: Option<u64>,
    /// None under `append`.
    pub keyed: Option<(Rule, Layout)>,
    pub delete_when: Option<Predicate>,
    /// Each with its name and its SQL.
    pub constraints: Vec<(String, Predicate)>,
    pub on_error: OnError,
    pub update_mode: UpdateMode,
}

impl Plan {
    /// `definition` has a column for each field of `message`.
    pub fn new(config: &PipelineConfig, message: &Fields, definition: Definition, seed: u64) -> Result<Self> {
        let fields = &definition.fields;
        let sources: Vec<_> = fields.iter().map(|field| source_of(field, message)).try_collect()?;
        let columns = Columns { config, fields, sources: &sources };
        let order_by = columns.comparable("order_by", &config.order_by)?;
        let event_time = columns.event_time()?;
        let lookback = config.lookback.map(|lookback| u64::try_from(lookback.as_micros()).unwrap_or(u64::MAX));
        let partition_by = definition.partition_by.iter().filter_map(|name| find(fields, name)).collect_vec();

        let keyed = match config.strategy {
            Strategy::Append => None,
            Strategy::Dedup if lookback.is_none() => Some((Rule::Dedup, Vec::new())),
            Strategy::Dedup => Some((
                Rule::Dedup,
                vec![event_time.map_or_else(|| columns.kafka("lookback", KafkaColumn::Timestamp), Ok)?],
            )),
            Strategy::Merge if definition.append_only => {
                bail!("the table is append-only (delta.appendOnly), so `merge` cannot update it")
            }
            Strategy::Merge => Some((Rule::Merge, order_by.clone())),
        };
        let mut key = columns.comparable("unique_key", &config.unique_key)?;
        key.sort_by_key(|&column| fields[column].name().to_lowercase());
        let kafka_partition =
            config.keys_stay_in_partition.then(|| columns.kafka("keys_stay_in_partition", KafkaColumn::Partition));
        let kafka_partition = kafka_partition.transpose()?;
        let keyed = keyed.map(|(rule, version)| {
            // Two floats may be one key and still name two table partitions.
            let narrows = |column: &usize| key.contains(column) && !fields[*column].data_type().is_floating();
            let partition_key = partition_by.iter().copied().filter(narrows).collect();
            let (rows, settings) = (definition.rows.clone(), ledger::fingerprint(config));
            let lookback = lookback.filter(|_| rule == Rule::Dedup);
            (rule, Layout { rows, key, version, partition_key, lookback, kafka_partition, settings, seed })
        });
        let versions = keyed.iter().flat_map(|(_, layout)| &layout.version).copied();

        let is_not_null = |(field, source): (&FieldRef, &Source)| {
            !field.is_nullable() || matches!(source, Source::Message(at) if !message[*at].is_nullable())
        };
        let typed = |field: &FieldRef| find(fields, field.name()).map(|column| fields[column].clone());
        let not_null = fields.iter().zip(&sources).positions(is_not_null).collect();
        let message: Fields = message.iter().filter_map(typed).collect();
        JsonDecoder::new(&message, &config.epoch_unit, 0).context("a column has a type that JSON cannot fill")?;
        let constraint = |(name, sql): &(String, String)| {
            let predicate = Predicate::new(sql, &definition.rows);
            anyhow::Ok((
                format!("{name} ({sql})"),
                predicate.with_context(|| format!("cannot enforce the table's constraint {name}"))?,
            ))
        };
        let delete_when = config.delete_when.as_ref().map(|sql| Predicate::new(sql, &definition.rows));
        let uses_vectors = definition.deletion_vectors && config.update_mode != Some(UpdateMode::Rewrite);
        Ok(Self {
            message,
            epoch_unit: config.epoch_unit.clone(),
            partition_by,
            not_null,
            required: versions.chain(event_time).unique().collect(),
            event_time,
            lookback,
            keyed,
            delete_when: delete_when.transpose().map_err(|error| config.fault("delete_when", error))?,
            constraints: definition.constraints.iter().map(constraint).try_collect()?,
            on_error: config.on_error,
            update_mode: if uses_vectors { UpdateMode::DeletionVectors } else { UpdateMode::Rewrite },
            sources,
            definition,
        })
    }

    pub fn name_of(&self, column: usize) -> &str {
        self.definition.fields[column].name()
    }

    pub fn key(&self) -> &[usize] {
        self.keyed.as_ref().map_or(&[], |(_, layout)| &layout.key)
    }
}

/// The column that the setting `key` names.
pub fn column_of(config: &PipelineConfig, key: &str, name: &str, fields: &Fields) -> Result<usize, ConfigError> {
    find(fields, name).ok_or_else(|| {
        let names = || fields.iter().map(|field| field.name().as_str());
        let fix = nearest(name, names())
            .map_or_else(|| format!("there are {}", names().join(", ")), |meant| format!("did you mean `{meant}`?"));
        config.fault(key, format!("`{name}` is not a column; {fix}"))
    })
}

fn source_of(field: &FieldRef, message: &Fields) -> Result<Source> {
    let name = field.name();
    Ok(match (find(message, name), KafkaColumn::named(name)) {
        (Some(at), _) => Source::Message(at),
        (None, Some(column)) if column.field().data_type() == field.data_type() => Source::Kafka(column),
        (None, Some(column)) => {
            bail!("the table's column {name} must be {}; rename it", type_to_ddl(column.field().data_type()))
        }
        (None, None) if field.is_nullable() => Source::Nothing,
        (None, None) => bail!("the table's column {name} is NOT NULL, and nothing fills it; add it to `schema`"),
    })
}

struct Columns<'a> {
    config: &'a PipelineConfig,
    fields: &'a Fields,
    sources: &'a [Source],
}

impl Columns<'_> {
    fn typed(
        &self,
        key: &str,
        name: &str,
        fits: impl Fn(&DataType) -> bool,
        wanted: &str,
    ) -> Result<usize, ConfigError> {
        let column = column_of(self.config, key, name, self.fields)?;
        let data_type = self.fields[column].data_type();
        if self.sources[column] == Source::Nothing {
            return Err(self.config.fault(key, format!("nothing fills `{name}`; add it to `schema`")));
        }
        if !fits(data_type) {
            return Err(self.config.fault(key, format!("`{name}` is {}; name {wanted}", type_to_ddl(data_type))));
        }
        Ok(column)
    }

    fn comparable(&self, key: &str, names: &[String]) -> Result<Vec<usize>, ConfigError> {
        names.iter().map(|name| self.typed(key, name, can_compare, "a column that holds one value")).collect()
    }

    fn event_time(&self) -> Result<Option<usize>, ConfigError> {
        let is_timestamp = |data_type: &DataType| matches!(data_type, DataType::Timestamp(..));
        self.config
            .event_time
            .as_ref()
            .map(|name| self.typed("event_time", name, is_timestamp, "a TIMESTAMP column"))
            .transpose()
    }

    fn kafka(&self, key: &str, column: KafkaColumn) -> Result<usize, ConfigError> {
        let lacking =
            || self.config.fault(key, format!("needs the column {}, which the table lacks; add it", column.name()));
        find(self.fields, column.name()).ok_or_else(lacking)
    }
}
