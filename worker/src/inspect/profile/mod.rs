//! What a sample of a topic suggests for its pipeline: the format, the schema, a key and a version.

mod columns;
mod groups;
mod key;
mod message_key;
mod names;
mod schema;
#[cfg(test)]
mod tests;
mod version;

use anyhow::{Result, bail};
use arrow::datatypes::Fields;
use columns::Rows;
use itertools::Itertools;
use key::{Key, Wishes};
use version::Version;

use crate::config::{Format, Messages, Start, is_reserved, nearest};
use crate::decode::{Schema, Writers};
use crate::pipeline::{Context, sample, writers};
use crate::source::{Chunk, Partition, partitions_of};

#[derive(Default)]
pub struct Profile {
    /// How many were sampled.
    pub records: usize,
    pub messages: Messages,
    /// Empty where nothing shows a field.
    pub fields: Fields,
    /// Whether the messages' own schemas give the types.
    pub is_stated: bool,
    /// The fields whose values show no type.
    pub untyped: Vec<String>,
    /// How many of the records do not fit the format and the fields.
    pub unreadable: usize,
    pub key: Key,
    pub version: Option<Version>,
}

impl Profile {
    /// Reads the oldest and the newest records of the context's one topic.
    pub async fn of(context: &Context, key: &[String]) -> Result<Self> {
        let Context { cluster, config, .. } = context;
        let (topic, topics) = (&config.topics[0], cluster.topics(&config.topics).await?);
        if topics.is_empty() {
            let all = cluster.topics(&["^".into()]).await.unwrap_or_default();
            match nearest(topic, all.keys().map(String::as_str)) {
                Some(meant) => bail!("the topic {topic} does not exist; did you mean `{meant}`?"),
                None => bail!("the topic {topic} does not exist; create it, or correct its name or --brokers"),
            }
        }
        let chunks = oldest_and_newest(context, &partitions_of(&topics)).await?;
        // Only a pipeline that reads the keys is given their schemas.
        let mut reading_keys = context.clone();
        reading_keys.config.messages = schema::debezium(&config.messages);
        let (writers, is_raw) = (writers::fetch(&reading_keys, &chunks).await?, config.messages.format == Format::Raw);
        let latest = match &context.registry {
            Some(registry) if !is_raw => registry.latest(topic, &context.metrics).await?,
            _ => None,
        };
        let wishes = Wishes { topic, key, is_compacted: cluster.tombstone_retention(topic).await.is_some() };
        match is_raw {
            true => Ok(Self::raw(&chunks)),
            false => context.host.block(|| Self::from_sample(&chunks, &writers, latest.as_deref(), &wishes)),
        }
    }

    fn raw(chunks: &[Chunk]) -> Self {
        let messages = Messages { format: Format::Raw, ..Messages::default() };
        Self { records: chunks.iter().map(Chunk::len).sum(), messages, ..Self::default() }
    }

    fn from_sample(chunks: &[Chunk], writers: &Writers, latest: Option<&Schema>, wishes: &Wishes) -> Result<Self> {
        let pairs = sample::pairs(chunks);
        let messages = schema::messages(&pairs, writers, latest)?;
        if messages.format == Format::Raw {
            return Ok(Self::raw(chunks));
        }
        let (fields, is_stated) = schema::fields(&messages, &pairs, writers, latest)?;
        let mut rows = Rows::decode(chunks, &messages, writers, &fields)?;
        if !is_stated && let Some(refined) = schema::refined(&rows) {
            rows = Rows::decode(chunks, &messages, writers, &refined)?;
        }
        let key = match messages.is_debezium() && wishes.key.is_empty() {
            true => Key::of_debezium(&messages, &pairs, writers),
            false => Key::find(&rows, writers, wishes)?,
        };
        let version =
            key.groups.as_ref().filter(|_| !messages.is_debezium()).and_then(|groups| Version::find(&rows, groups));
        Ok(Self {
            fields: key.added.iter().cloned().chain(rows.columns.iter().map(|column| column.field.clone())).collect(),
            untyped: rows.untyped.iter().filter(|name| !is_reserved(name)).cloned().collect_vec(),
            unreadable: rows.unreadable,
            messages,
            is_stated,
            key,
            version,
            ..Self::raw(chunks)
        })
    }
}

/// Where the two samples overlap, each record is there once.
async fn oldest_and_newest(context: &Context, partitions: &[Partition]) -> Result<Vec<Chunk>> {
    let cluster = &context.cluster;
    let mut chunks = sample::read(context, &cluster.offsets(partitions, Start::Earliest).await?).await?;
    for mut chunk in sample::read(context, &cluster.offsets(partitions, Start::Latest).await?).await? {
        let of_partition = chunks.iter().filter(|other| other.span.partition == chunk.span.partition);
        let read_to = of_partition.map(|other| other.span.to).max().unwrap_or(0);
        if read_to < chunk.span.to {
            chunk.take_until(read_to.max(chunk.span.from));
            chunks.push(chunk);
        }
    }
    Ok(chunks)
}
