//! The cases in which going on would lose or repeat data. Each message names the way out.

use anyhow::{Error, Result, anyhow, bail};
use itertools::Itertools;

use super::Context;
use super::ledger::{self, SETTINGS};
use crate::outbox::{StateFault, Tables};
use crate::source::{Offsets, Partition, Topics};
use crate::table::{Table, Upheaval};

fn command(context: &Context, flags: &str) -> String {
    format!("`lakeweir offsets {} {flags}`", context.selector)
}

fn set_command(context: &Context, offsets: &Offsets) -> String {
    command(context, &offsets.iter().map(|(partition, offset)| format!("--set {partition}={offset}")).join(" "))
}

pub fn check_table(context: &Context, tables: &Tables) -> Result<()> {
    check_state(context, tables)?;
    if tables.main.snapshot().txn(SETTINGS).is_some_and(|settings| settings != ledger::fingerprint(&context.config)) {
        bail!(
            "strategy, unique_key or order_by differ from those that filled the table, so its rows may not be what the \
             new ones would give. Put the old ones back, use a new table, or apply the new ones from here on with {}",
            command(context, "--keep")
        );
    }
    Ok(())
}

/// Whether the offsets and the side tables still describe the table's rows.
pub fn check_state(context: &Context, tables: &Tables) -> Result<()> {
    let snapshot = tables.main.snapshot();
    check_upheaval(context, &tables.main)?;
    if snapshot.exists() {
        tables.dead_letters.check_owner(snapshot)?;
        tables.deletes.check_owner(snapshot)?;
    }
    Ok(())
}

/// Any commit of ours would hide an upheaval, so this comes before each.
pub fn check_upheaval(context: &Context, table: &Table) -> Result<()> {
    let keep_or_reread = || {
        let (keep, again) = (command(context, "--keep"), command(context, "--to earliest"));
        format!("Go on from the offsets as they are with {keep}, or read the topics again with {again}")
    };
    match table.upheaval() {
        None => Ok(()),
        Some(Upheaval::Restored { at, to }) => bail!(
            "version {at} restored the table's rows but not its offsets, so records would be missing. Read them again with \
             {}, or leave them out with {}",
            command(context, &format!("--from-version {}", to.map_or("RESTORED_VERSION".into(), |to| to.to_string()))),
            command(context, "--keep")
        ),
        Some(Upheaval::Replaced { at }) => {
            bail!("version {at} replaced the table's rows but not its offsets. {}", keep_or_reread())
        }
        Some(Upheaval::Unseen { at }) => bail!(
            "version {at} was cleaned out of the log before any worker saw it, and may have restored or replaced the table. {}",
            keep_or_reread()
        ),
    }
}

/// Adds the way out to an error from a module that does not know it.
pub fn explain(context: &Context, error: Error) -> Error {
    match error.downcast_ref::<StateFault>() {
        Some(fault) => {
            anyhow!("{fault}. Correct state_location, or give that state up with {}", command(context, "--keep"))
        }
        None => error,
    }
}

pub fn check_topics_exist(context: &Context, topics: &Topics) -> Result<()> {
    match context.missing_topics(topics)[..] {
        [] => Ok(()),
        ref missing => bail!("the topic {} does not exist; create it, or correct `topics`", missing.join(", ")),
    }
}

/// `offsets` pairs the table's offset with the first that Kafka holds and the end.
pub fn check_bounds<'a>(
    context: &Context,
    offsets: impl Iterator<Item = (&'a Partition, i64, (i64, i64))>,
) -> Result<()> {
    let outside = offsets.filter(|(_, offset, (first, end))| !(first..=end).contains(&offset)).collect_vec();
    let Some((partition, offset, (first, end))) = outside.first() else { return Ok(()) };
    let nearest =
        outside.iter().map(|&(partition, offset, (first, end))| (partition.clone(), offset.min(end).max(first)));
    let command = set_command(context, &nearest.collect());
    if offset < first {
        bail!(
            "Kafka has deleted offsets {offset} to {} of {partition} before they were read. Accept the loss with {command}",
            first - 1
        );
    }
    bail!(
        "{partition} was truncated: it ends at offset {end}, and the table is at {offset}. Go on from its end with {command}"
    )
}

pub fn diverged(context: &Context, partition: &Partition, offset: i64, truncated_at: i64) -> Error {
    let resume = if truncated_at < 0 { offset } else { truncated_at };
    anyhow!(
        "{partition} was truncated: the broker no longer has the records that the table holds up to offset {offset}. Read \
         what has taken their place with {}",
        set_command(context, &[(partition.clone(), resume)].into())
    )
}

pub fn recreated(context: &Context, topic: &str, first_offsets: &Offsets) -> Error {
    anyhow!(
        "the topic {topic} was created anew, so the table's offsets are not its own. Read it from its beginning with {}",
        set_command(context, first_offsets)
    )
}

pub fn renamed_cluster(context: &Context, topic: &str, old_name: &str) -> Error {
    anyhow!(
        "the table has the offsets of {topic} under kafka.name {old_name:?}, and would get its records twice. Put that name \
         back, or say where to go on with {}",
        command(context, "--to latest")
    )
}

pub fn repartitioned(topic: &str) -> Error {
    anyhow!(
        "the topic {topic} has gained partitions, so its keys have moved. Remove `keys_stay_in_partition`, and start again"
    )
}

pub fn rows_without_offsets(context: &Context) -> Error {
    anyhow!(
        "the table has rows but no offsets, so it is not known which records it holds. Set `start`, or run {} or {}",
        command(context, "--to earliest"),
        command(context, "--to latest")
    )
}

pub fn expired_tombstones(context: &Context, partition: &Partition) -> Error {
    anyhow!(
        "{partition} was compacted while it went unread for longer than its delete.retention.ms, so tombstones may have \
         expired and left deleted rows in the table. Fill a new table, or accept that with {}",
        command(context, "--keep")
    )
}
