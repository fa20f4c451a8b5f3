//! Has the schemas that a chunk's records name at hand before they are decoded.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::Context;
use super::plan::Plan;
use super::prepare::{Prepared, prepare};
use crate::config::Messages;
use crate::decode::{Writers, schema_ids};
use crate::source::Chunk;
use crate::telemetry::Stage;

/// Waits out an outage of the registry.
pub async fn fetch(context: &Context, chunks: &[Chunk]) -> Result<Writers> {
    let Some(registry) = &context.registry else { return Ok(None) };
    registry.writers(&ids(&context.config.messages, chunks), &context.metrics).await.map(Some)
}

/// The work starts at once, unless the registry has to be asked.
pub fn start_preparing(
    context: &Arc<Context>,
    plan: &Arc<Plan>,
    chunk: Chunk,
    was_read_before: bool,
) -> BoxFuture<'static, Result<Vec<Prepared>>> {
    let cached = match &context.registry {
        Some(registry) => registry.cached(&ids(&context.config.messages, std::slice::from_ref(&chunk))).map(Some),
        None => Some(None),
    };
    let (host, plan, metrics) = (context.host.clone(), plan.clone(), context.metrics.clone());
    let spawn = move |chunk, writers: Writers| {
        host.spawn(move || {
            let _decoding = metrics.time(Stage::Decode);
            prepare(&plan, chunk, &writers, was_read_before)
        })
    };
    if let Some(writers) = cached {
        return spawn(chunk, writers).boxed();
    }
    let context = context.clone();
    async move {
        let writers = fetch(&context, std::slice::from_ref(&chunk)).await?;
        spawn(chunk, writers).await
    }
    .boxed()
}

fn ids(messages: &Messages, chunks: &[Chunk]) -> BTreeSet<u32> {
    let mut ids = BTreeSet::new();
    for record in chunks.iter().flat_map(Chunk::records) {
        ids.extend(schema_ids(messages, record.key, record.value));
    }
    ids
}
