//! Infers a schema from the records at hand.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail};
use arrow::datatypes::Fields;
use itertools::Itertools;

use super::Context;
use crate::config::Start;
use crate::decode::infer_schema;
use crate::source::{Offsets, ReadEvent, ReadOrder};

const SAMPLE_RECORDS: usize = 10_000;
const SAMPLE_BYTES: usize = 16 << 20;

/// Reads each partition from `starts`, or from further back where little follows. None while there is no value.
pub async fn infer(context: &Context, starts: &Offsets) -> Result<Option<Fields>> {
    let partitions = starts.keys().cloned().collect_vec();
    let firsts = context.cluster.offsets(&partitions, Start::Earliest).await?;
    let ends = context.cluster.offsets(&partitions, Start::Latest).await?;
    let share = (SAMPLE_RECORDS / starts.len().max(1)).max(10);
    let mut reader = context.cluster.reader(share)?;
    // For each partition, its end and how many more values it is to give.
    let mut wanted = BTreeMap::new();
    for (partition, &end) in &ends {
        let offset = starts[partition].min(end - share as i64).max(firsts.get(partition).copied().unwrap_or(end));
        if offset < end {
            wanted.insert(partition.clone(), (end, share));
            drop(reader.orders.send(ReadOrder::Seek { partition: partition.clone(), offset, epoch: None, lease: 0 }));
        }
    }
    let (mut chunks, mut bytes) = (Vec::new(), 0);
    while !wanted.is_empty() && bytes < SAMPLE_BYTES {
        match reader.events.recv().await.context("the Kafka reader has ended")? {
            ReadEvent::Failed(error) => return Err(error),
            ReadEvent::Lost { partition, .. } => drop(wanted.remove(&partition)),
            ReadEvent::Chunk(chunk) => {
                let partition = chunk.span.partition.clone();
                let Some((end, values)) = wanted.get_mut(&partition) else { continue };
                *values = values.saturating_sub(chunk.records().filter(|record| record.value.is_some()).count());
                if *values == 0 || chunk.span.to >= *end {
                    wanted.remove(&partition);
                    drop(reader.orders.send(ReadOrder::Stop(partition)));
                }
                bytes += chunk.bytes();
                chunks.push(chunk);
            }
        }
    }
    chunks.sort_by(|a, b| a.span.partition.cmp(&b.span.partition));
    let values = chunks.iter().flat_map(|chunk| chunk.records()).filter_map(|record| record.value).collect_vec();
    let fields = context.host.block(|| infer_schema(values.iter().copied()));
    if fields.is_empty() && !values.is_empty() {
        bail!(context.config.fault("schema", "is needed, since no record at hand is a JSON object with a field"));
    }
    Ok(Some(fields).filter(|fields| !fields.is_empty()))
}
