//! Writes the files of a batch, under fresh names. They count for nothing until a commit names them.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{filter_record_batch, interleave_record_batch};
use arrow::datatypes::Int64Type;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::Context;
use super::plan::Plan;
use super::prepare::Prepared;
use crate::config::UpdateMode;
use crate::index::{Encoder, FileId, Index, Layout, Remembered, Resolution};
use crate::outbox::deletes::{self, Delete};
use crate::table::vector::VectorWriter;
use crate::table::{Add, Draft, Encoded, PartitionValues, Rewrite};

/// Bounds the memory of a batch that spans many table partitions.
const FILES_AT_ONCE: usize = 32;

/// The new data files.
#[derive(Default)]
pub struct Added {
    /// Each with its number of rows.
    pub files: Vec<(Arc<Add>, u32)>,
    /// For each row of each chunk, its file and its row there. Empty where all rows were kept without an index.
    pub places: Vec<Vec<(u32, u32)>>,
}

/// `keep` says which rows of each chunk to write, or is empty for all.
pub async fn add_rows(context: &Context, plan: &Plan, chunks: &[Prepared], keep: &[BooleanBuffer]) -> Result<Added> {
    let places = keep.iter().map(|keep| vec![(0, 0); keep.len()]).collect();
    let mut added = Added { files: Vec::new(), places };
    if plan.partition_by.is_empty() {
        add_one_file(context, plan, chunks, keep, &mut added).await?;
    } else {
        add_partitions(context, plan, chunks, keep, &mut added).await?;
    }
    Ok(added)
}

async fn add_one_file(
    context: &Context,
    plan: &Plan,
    chunks: &[Prepared],
    keep: &[BooleanBuffer],
    added: &mut Added,
) -> Result<()> {
    let host = &context.host;
    let kept = |(at, chunk): (usize, &Prepared)| match keep.get(at) {
        Some(keep) => Ok(filter_record_batch(&chunk.rows, &BooleanArray::from(keep.clone()))?),
        None => Ok(chunk.rows.clone()),
    };
    let batches = host.block(|| host.try_map(chunks.iter().enumerate().collect(), kept))?;
    let rows = u32::try_from(batches.iter().map(RecordBatch::num_rows).sum::<usize>())?;
    if rows == 0 {
        return Ok(());
    }
    let kept_rows = keep.iter().enumerate().flat_map(|(chunk, keep)| keep.set_indices().map(move |row| (chunk, row)));
    kept_rows.zip(0..).for_each(|((chunk, row), position)| added.places[chunk][row] = (0, position));
    let file = host.block(move || Encoded::of(&plan.definition, PartitionValues::new(), &batches, host))?;
    added.files.push((file.upload(&context.table).await?, rows));
    Ok(())
}

async fn add_partitions(
    context: &Context,
    plan: &Plan,
    chunks: &[Prepared],
    keep: &[BooleanBuffer],
    added: &mut Added,
) -> Result<()> {
    let mut partitions = BTreeMap::<&PartitionValues, Vec<(usize, usize)>>::new();
    for (at, chunk) in chunks.iter().enumerate() {
        for (values, rows) in &chunk.groups {
            let kept = rows
                .iter()
                .map(|&row| (at, row as usize))
                .filter(|&(_, row)| keep.get(at).is_none_or(|keep| keep.value(row)));
            partitions.entry(values).or_default().extend(kept);
        }
    }
    let partitions = partitions.into_iter().filter(|(_, rows)| !rows.is_empty()).collect_vec();
    for (file, (_, rows)) in (0..).zip(&partitions).filter(|_| !keep.is_empty()) {
        rows.iter().zip(0..).for_each(|(&(chunk, row), position)| added.places[chunk][row] = (file, position));
    }
    let host = &context.host;
    let encode = |(values, rows): &(&PartitionValues, Vec<(usize, usize)>)| {
        let batches: Vec<_> = rows.chunks(32 << 10).map(|rows| gather(chunks, rows)).try_collect()?;
        Encoded::of(&plan.definition, (*values).clone(), &batches, host)
    };
    for partitions in partitions.chunks(FILES_AT_ONCE) {
        let files = host.block(|| host.try_map(partitions.iter().collect(), encode))?;
        let uploads = files.into_iter().map(|file| file.upload(&context.table)).collect_vec();
        let adds: Vec<_> = stream::iter(uploads).buffered(FILES_AT_ONCE).try_collect().await?;
        added.files.extend(adds.into_iter().zip(partitions).map(|(add, (_, rows))| (add, rows.len() as u32)));
    }
    Ok(())
}

/// Copies rows, which are in the order of their chunks, into one batch. Only the chunks that have one are visited.
fn gather(chunks: &[Prepared], rows: &[(usize, usize)]) -> Result<RecordBatch> {
    let by_chunk = || rows.chunk_by(|a, b| a.0 == b.0);
    let sources = by_chunk().map(|rows| &chunks[rows[0].0].rows).collect_vec();
    let picks =
        by_chunk().enumerate().flat_map(|(source, rows)| rows.iter().map(move |&(_, row)| (source, row))).collect_vec();
    Ok(interleave_record_batch(&sources, &picks)?)
}

/// Puts in `draft` what takes the replaced rows out of their files, and gives the files that got a new vector.
pub async fn remove_rows(
    context: &Context,
    plan: &Plan,
    index: &Index,
    resolution: &Resolution,
    draft: &mut Draft,
) -> Result<Vec<(FileId, Arc<Add>, RoaringBitmap)>> {
    let (host, store) = (&context.host, &context.table);
    let widened = |(&id, more): (&FileId, &Vec<u32>)| {
        let (add, rows, mask) = index.file(id).context("the index has lost a file")?;
        let more = RoaringBitmap::from_sorted_iter(more.iter().copied().sorted_unstable())?;
        Ok((id, add, rows, mask | more))
    };
    let (mut vectors, mut masked) = (VectorWriter::new(host.uuid()), Vec::new());
    for (id, add, rows, mask) in host.block(|| host.try_map(resolution.masks.iter().collect(), widened))? {
        draft.removes.push(add.removal(host.now_ms(), true));
        match plan.update_mode {
            _ if mask.len() == u64::from(rows) => {}
            UpdateMode::DeletionVectors => {
                let add = vectors.push(add, rows, &mask, true)?;
                draft.adds.push(add.clone());
                masked.push((id, add, mask));
            }
            UpdateMode::Rewrite => {
                let bytes = context.budget.compaction;
                let rewrite =
                    Rewrite { store, definition: &plan.definition, cluster_by: &[], bytes, data_change: true };
                draft.adds.extend(rewrite.run(&[(add.clone(), mask)]).await?.files.into_iter().map(|(add, _)| add));
            }
        }
    }
    vectors.upload(store).await?;
    Ok(masked)
}

/// The rows for the table of remembered deletes, in the order of `remembered`.
pub fn delete_rows(layout: &Layout, chunks: &[Prepared], remembered: &[Remembered]) -> Result<RecordBatch> {
    let encoders: Vec<_> = chunks
        .iter()
        .map(|chunk| chunk.offsets.as_ref().map(|_| Encoder::new(&chunk.rows, &layout.key)).transpose())
        .try_collect()?;
    let mut rows = Vec::with_capacity(remembered.len());
    for delete in remembered {
        let chunk = &chunks[delete.chunk];
        let (encoder, offsets) =
            encoders[delete.chunk].as_ref().zip(chunk.offsets.as_ref()).context("a delete has no offset")?;
        let mut key = Vec::new();
        encoder.encode(delete.row, &mut key);
        let offset = offsets.as_primitive::<Int64Type>().value(delete.row);
        rows.push(Delete { key, version: delete.version.as_deref(), partition: &chunk.span.partition, offset });
    }
    deletes::rows(&rows, layout.settings)
}
