//! Finds the offsets that go with the rows of an earlier version.

use anyhow::{Result, bail};

use super::Context;
use super::ledger::{self, Fact, Ledger};
use crate::source::Partition;
use crate::table::log::{self, Load};
use crate::table::{Snapshot, Upheaval, Version};

/// A partition that the table did not know then goes back to where its ingestion began.
pub async fn offsets_as_of(
    context: &Context,
    now: &Snapshot,
    mut version: Version,
) -> Result<Vec<(Ledger, Partition, i64)>> {
    if !(0..=now.version).contains(&version) {
        bail!("the table has no version {version}; its newest is {}", now.version);
    }
    let then = loop {
        let then = log::load(&context.table, Load { version: Some(version), tombstones: false }).await?.snapshot;
        match Upheaval::since_our_last_commit(&context.table, &then).await? {
            None => break then,
            Some(Upheaval::Restored { to: Some(to), .. }) if to < version => version = to,
            Some(_) => {
                bail!("the offsets of version {version} may not go with its rows, which were replaced; use --to")
            }
        }
    };
    let all = ledger::all_offsets(now);
    let takeovers = all.iter().filter_map(|(ledger, partition, _)| ledger.fact(now, Fact::TakenOver, partition));
    if let Some(takeover) = takeovers.max().filter(|takeover| version < *takeover) {
        bail!(
            "version {version} is from before Lakeweir took the table over, so its offsets are not known. If it holds all \
             that the former writer wrote, use --from-version {takeover}. Otherwise use --set or --to"
        );
    }
    let as_then = |(ledger, partition, _): (Ledger, Partition, i64)| {
        let offset = ledger.offset(&then, &partition).or(ledger.fact(now, Fact::First, &partition))?;
        Some((ledger, partition, offset))
    };
    Ok(all.into_iter().filter_map(as_then).collect())
}
