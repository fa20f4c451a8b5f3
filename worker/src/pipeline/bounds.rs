//! Checks that Kafka still holds the table's offsets.

use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use tokio::time::timeout;

use super::ledger::Position;
use super::{Context, stops};
use crate::config::Start;
use crate::source::{Offsets, Partition, ReadEvent, ReadOrder, partitions_of};
use crate::table::Snapshot;

const CUT_PATIENCE: Duration = Duration::from_secs(10);

/// The first offsets are to be taken before the table's, and the ends after, so that no race looks like a loss.
pub struct Bounds {
    pub partition: Partition,
    pub position: Position,
    pub first: i64,
    pub end: i64,
}

pub async fn check(context: &Context, all: &[Bounds]) -> Result<()> {
    let deleted = all.iter().filter(|bounds| bounds.position.offset < bounds.first).collect_vec();
    if let Some(Bounds { partition, position, first, .. }) = deleted.first() {
        let firsts = deleted.iter().map(|bounds| (bounds.partition.clone(), bounds.first)).collect();
        return Err(stops::deleted_unread(context, partition, position.offset..*first, &firsts));
    }
    let Some(bounds) = all.iter().find(|bounds| bounds.position.offset > bounds.end) else { return Ok(()) };
    let Bounds { partition, position, end, .. } = bounds;
    Err(match timeout(CUT_PATIENCE, find_cut(context, bounds)).await.ok().flatten() {
        Some(cut) => stops::diverged(context, partition, position.offset, cut),
        None => stops::shortened(context, partition, position.offset, *end),
    })
}

/// Checks every partition. `firsts` may be empty, which leaves only the ends to check.
pub async fn check_all(context: &Context, snapshot: &Snapshot, firsts: &Offsets) -> Result<()> {
    let topics = context.cluster.topics(&context.config.topics).await?;
    let ends = context.cluster.offsets(&partitions_of(&topics), Start::Latest).await?;
    let bounds = |(partition, end): (Partition, i64)| {
        let (position, first) = (context.ledger.position(snapshot, &partition)?, firsts.get(&partition).copied());
        Some(Bounds { partition, position, first: first.unwrap_or(0), end })
    };
    check(context, &ends.into_iter().filter_map(bounds).collect_vec()).await
}

/// Producers may have added records since the cut. The broker tells where it was to a reader that knows its epoch.
async fn find_cut(context: &Context, bounds: &Bounds) -> Option<i64> {
    let (partition, offset, epoch) = (bounds.partition.clone(), bounds.end, bounds.position.epoch);
    let mut reader = epoch.and_then(|_| context.cluster.reader(1).ok())?;
    reader.orders.send(ReadOrder::Seek { partition, offset, epoch, lease: 0 }).ok()?;
    loop {
        match reader.events.recv().await? {
            ReadEvent::Lost { truncated_at, .. } => return truncated_at.filter(|cut| (0..=bounds.end).contains(cut)),
            ReadEvent::Chunk(_) => {}
            ReadEvent::Failed(_) => return None,
        }
    }
}
