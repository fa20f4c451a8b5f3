//! Runs dead letters through the pipeline again. Those that pass leave their table in the commit that applies them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::Schema;
use itertools::Itertools;

use super::Progress;
use crate::config::{OnError, OnTruncate};
use crate::outbox::Tables;
use crate::outbox::dead_letters::{self, Identity};
use crate::pipeline::batch::Batch;
use crate::pipeline::columns::KafkaColumn;
use crate::pipeline::committer::{Commit, Committer};
use crate::pipeline::fields::{Growth, existing_input};
use crate::pipeline::ledger::Fact;
use crate::pipeline::plan::Plan;
use crate::pipeline::prepare::{Prepared, prepare};
use crate::pipeline::{Context, open, stops, writers};
use crate::source::{Chunk, Offsets, Span, matcher};
use crate::strategy::{Outcome, Rule, Tally};
use crate::table::{Missing, read_files, stats};

#[derive(Default)]
pub struct Replayed {
    pub passed: u64,
    pub failed: u64,
    /// Why the first of those that fail does.
    pub first_error: Option<String>,
    /// The outcomes of those that passed. Empty in a dry run.
    pub tally: Tally,
}

/// With `applies` false, it only finds out which letters would pass.
pub async fn replay(real: &Context, applies: bool, progress: Progress<'_>) -> Result<Replayed> {
    let mut context = real.clone();
    context.config.on_error = OnError::DeadLetter;
    // A truncate that comes late would take the rows that followed it.
    context.config.messages.on_truncate = OnTruncate::Ignore;
    let (context, mut replayed, mut after, mut growth) = (Arc::new(context), Replayed::default(), None, None);
    loop {
        let planned = plan(&context, applies, growth.as_ref()).await?;
        match replay_after(&context, planned, applies, &mut after, &mut replayed, progress).await {
            Ok(()) => return Ok(replayed),
            Err(error) => growth = Some(error.downcast()?),
        }
    }
}

/// Ends with a [`Growth`] at a letter that has new fields.
async fn replay_after(
    context: &Arc<Context>,
    (plan, tables): (Arc<Plan>, Tables),
    applies: bool,
    after: &mut Option<Identity>,
    replayed: &mut Replayed,
    progress: Progress<'_>,
) -> Result<()> {
    // A letter at or past the table's offset is about to be read from the topic again.
    let mut below = context.ledger.offsets(tables.main.snapshot());
    below.retain(|partition, _| context.config.topics.iter().any(|item| matcher(item)(&partition.topic)));
    let total = stats::live_rows(tables.dead_letters.table.snapshot().files.values());
    let mut committer = Committer::new(context, &plan, tables);
    let (tables, topics) = (committer.tables(), context.cluster.topics(&context.config.topics).await?);
    let mut tables = tables.lock().await;
    let mut misses = 0;
    loop {
        tables.catch_up().await?;
        if applies {
            tables.publish().await?;
        }
        let letters = match next_letters(context, &tables, after.as_ref(), &below).await {
            Err(error) if error.is::<Missing>() && misses < Missing::RETRIES => {
                misses += 1;
                continue;
            }
            letters => letters?,
        };
        let Some((last, _)) = letters.last_key_value() else { return Ok(()) };
        let batch = prepare_all(context, &plan, &tables, &letters).await?;
        let failures = batch.chunks().iter().filter_map(|chunk| chunk.dead_letters.clone()).collect_vec();
        let mut failed: usize = failures.iter().map(RecordBatch::num_rows).sum();
        if applies && failed < letters.len() {
            match committer.commit(&mut tables, batch, &BTreeSet::new(), &topics).await? {
                Commit::Landed(tally) => {
                    failed = tally[Outcome::DeadLetter] as usize;
                    replayed.tally += tally;
                }
                Commit::Nothing => continue,
                Commit::TableChanged => bail!("the table's definition or offsets were changed meanwhile; replay again"),
            }
        }
        replayed.tally[Outcome::DeadLetter] = 0;
        replayed.passed += (letters.len() - failed) as u64;
        replayed.failed += failed as u64;
        replayed.first_error =
            replayed.first_error.take().or(failures.iter().flat_map(dead_letters::errors).next().map(String::from));
        progress(replayed.passed + replayed.failed, total);
        *after = Some(last.clone());
    }
}

async fn plan(context: &Context, applies: bool, growth: Option<&Growth>) -> Result<(Arc<Plan>, Tables)> {
    let tables = Tables::open(&context.table, &context.state).await?;
    let input = match growth {
        Some(growth) => growth.input(context)?,
        None => existing_input(context, &tables.main).await?,
    };
    let (mut plan, tables) = match applies {
        true => open::open(context, true, Some(&tables.main.snapshot().metadata.id), growth, &mut None)
            .await?
            .context("there is no `schema`")?,
        false => (open::plan(context, &tables, &input, None).await?.0, tables),
    };
    let position =
        [KafkaColumn::Topic, KafkaColumn::Partition, KafkaColumn::Offset].map(|column| plan.kafka_column(column));
    if let Some(layout) = plan.layout.as_mut().filter(|layout| layout.rule != Rule::Dedup) {
        let [Some(topic), Some(partition), Some(offset)] = position else {
            bail!(
                "replay needs _kafka_topic, _kafka_partition and _kafka_offset to keep newer rows; add those columns"
            );
        };
        layout.position = Some([topic, partition, offset]);
    }
    Ok((plan.into(), tables))
}

/// As many of the letters that follow `after` as one batch holds, each as a batch and its row there.
async fn next_letters(
    context: &Context,
    tables: &Tables,
    after: Option<&Identity>,
    below: &Offsets,
) -> Result<BTreeMap<Identity, (Arc<RecordBatch>, usize)>> {
    let table = &tables.dead_letters.table;
    let files = table.snapshot().adds();
    let is_due = |letter: &Identity| Some(letter) > after && Some(&letter.offset) < below.get(&letter.partition);
    let (schema, mut sizes, mut bytes) = (Schema::new(dead_letters::fields()).into(), BTreeMap::new(), 0);
    let (most, most_bytes) = (context.config.commit_max_rows, context.budget.batch / 2);
    // Once a letter has had to make room, no later one may take its place.
    let mut first_left_out: Option<Identity> = None;
    read_files(table.store(), &files, &schema, |_, letters| {
        for (row, letter) in dead_letters::identities(&letters).enumerate().filter(|(_, letter)| is_due(letter)) {
            if first_left_out.as_ref().is_none_or(|first| letter < *first) {
                let size = dead_letters::size(&letters, row);
                bytes += size - sizes.insert(letter, size).unwrap_or(0).min(size);
            }
            while (sizes.len() > most || (bytes > most_bytes && sizes.len() > 1))
                && let Some((last, size)) = sizes.pop_last()
            {
                (first_left_out, bytes) = (Some(last), bytes.saturating_sub(size));
            }
        }
        Ok(())
    })
    .await?;
    let mut chosen = BTreeMap::new();
    read_files(table.store(), &files, &schema, |_, letters| {
        let rows = (0..)
            .zip(dead_letters::identities(&letters))
            .filter(|(_, letter)| sizes.contains_key(letter))
            .collect_vec();
        let taken =
            Arc::new(take_record_batch(&letters, &UInt32Array::from_iter_values(rows.iter().map(|(row, _)| *row)))?);
        chosen.extend(rows.into_iter().enumerate().map(|(row, (_, letter))| (letter, (taken.clone(), row))));
        Ok(())
    })
    .await?;
    Ok(chosen)
}

async fn prepare_all(
    context: &Context,
    plan: &Plan,
    tables: &Tables,
    letters: &BTreeMap<Identity, (Arc<RecordBatch>, usize)>,
) -> Result<Batch> {
    let (letters, (_, chunk_records), mut chunks) = (letters.iter().collect_vec(), plan.chunking(context), Vec::new());
    for part in letters.chunk_by(|a, b| a.0.partition == b.0.partition).flat_map(|all| all.chunks(chunk_records)) {
        let (partition, from) = (part[0].0.partition.clone(), part[0].0.offset);
        let mut chunk = Chunk::new(Span { partition, lease: 0, from, to: from, epoch: None, caught_up_ms: None });
        part.iter().for_each(|(letter, (batch, row))| dead_letters::push_record(batch, *row, letter, &mut chunk));
        chunks.push(chunk);
    }
    let (host, snapshot, writers) = (&context.host, tables.main.snapshot(), writers::fetch(context, &chunks).await?);
    let mut batch = Batch::of_dead_letters(snapshot);
    for chunk in &mut chunks {
        let truncated = context.ledger.fact(snapshot, Fact::Truncated, &chunk.span.partition).unwrap_or(0);
        let undone = chunk.take_until(truncated.clamp(chunk.span.from, chunk.span.to));
        batch.push(Prepared::stale(plan, undone)?);
    }
    let pieces = host.block(|| host.try_map(chunks, |chunk| prepare(plan, chunk, &writers, true)))?;
    for mut piece in pieces.into_iter().flatten() {
        if let Some(obstacle) = piece.obstacle.take() {
            return Err(stops::at_obstacle(context, &piece.span.partition, piece.span.to, obstacle));
        }
        batch.push(piece);
    }
    Ok(batch)
}
