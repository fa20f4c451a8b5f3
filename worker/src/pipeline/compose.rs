//! Puts together the rows that keep old values. Only this reads the rows that a commit replaces.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use arrow::array::{ArrayRef, BooleanArray, RecordBatch, TimestampMicrosecondArray};
use arrow::compute::interleave;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::Context;
use super::binding::Source;
use super::plan::Plan;
use super::prepare::{Prepared, Rows};
use crate::index::{Donor, FileId, Index, Recipe, Resolution, signed};
use crate::strategy::Stamp;
use crate::table::Scan;

/// A batch, and a row in it.
type Place = (usize, usize);

/// The batches that rows are taken from: the chunks' own, and then those that were read from files.
struct Donors {
    batches: Vec<RecordBatch>,
    /// For each file, the numbers of the rows that were read, and where each now is.
    files: BTreeMap<FileId, (Vec<u32>, Vec<Place>)>,
}

/// Finds for each column that a patch lacks the newest earlier row that has it.
pub fn follow_patches(plan: &Plan, chunks: &[Prepared], resolution: &mut Resolution) {
    let lacking = |donor| match donor {
        Donor::Chunk { chunk, row } => chunks[chunk as usize].patches.get(&row).map_or(&[][..], |(columns, _)| columns),
        Donor::File { .. } => &[],
    };
    for recipe in &mut resolution.recipes {
        for &column in lacking(recipe.row).iter().filter(|column| !plan.kept.contains(column)) {
            let mut earlier = std::iter::successors(Some(recipe.row), |donor| resolution.patched.get(donor).copied());
            recipe.fills.extend(earlier.find(|donor| !lacking(*donor).contains(&column)).map(|donor| (column, donor)));
        }
    }
}

pub async fn compose(
    context: &Context,
    plan: &Plan,
    index: &Index,
    chunks: &[Prepared],
    recipes: &[Recipe],
) -> Result<Vec<Rows>> {
    let mut wanted = BTreeMap::<FileId, Vec<u32>>::new();
    for recipe in recipes {
        let fills = recipe.fills.iter().map(|(_, donor)| *donor);
        for donor in fills.chain([recipe.row]).chain((!plan.kept.is_empty()).then_some(recipe.base)) {
            if let Donor::File { file, row } = donor {
                wanted.entry(file).or_default().push(row);
            }
        }
    }
    let reads = wanted.into_iter().map(|(file, rows)| read(context, plan, index, file, rows)).collect_vec();
    let mut donors =
        Donors { batches: chunks.iter().map(|chunk| chunk.rows.batch.clone()).collect(), files: BTreeMap::new() };
    for (file, rows, batches) in stream::iter(reads).buffered(context.host.cores()).try_collect::<Vec<_>>().await? {
        let numbered = (donors.batches.len()..).zip(&batches);
        let places = numbered.flat_map(|(at, batch)| (0..batch.num_rows()).map(move |row| (at, row))).collect();
        donors.files.insert(file, (rows, places));
        donors.batches.extend(batches);
    }
    let (host, pieces) = (&context.host, recipes.chunks(32 << 10).collect());
    host.block(|| host.try_map(pieces, |recipes| Rows::of(plan, donors.combine(plan, recipes)?)))
}

async fn read(
    context: &Context,
    plan: &Plan,
    index: &Index,
    file: FileId,
    mut rows: Vec<u32>,
) -> Result<(FileId, Vec<u32>, Vec<RecordBatch>)> {
    rows.sort_unstable();
    rows.dedup();
    let (add, ..) = index.file(file).context("the index has lost a file")?;
    let batches = Scan::open(&context.table, add, &plan.definition.rows).await?.take(&rows).await?;
    Ok((file, rows, batches))
}

impl Donors {
    fn combine(&self, plan: &Plan, recipes: &[Recipe]) -> Result<RecordBatch> {
        let rows = recipes.iter().map(|recipe| self.place(recipe.row)).collect_vec();
        let bases =
            recipes.iter().filter(|_| !plan.kept.is_empty()).map(|recipe| self.place(recipe.base)).collect_vec();
        let fills = recipes.iter().enumerate();
        let fills =
            fills.flat_map(|(row, recipe)| recipe.fills.iter().map(move |&(column, donor)| (column, (row, donor))));
        let fills = fills.into_group_map();
        let stamps = || recipes.iter().map(|recipe| recipe.stamp);
        let column = |(at, source): (usize, &Source)| -> Result<ArrayRef> {
            Ok(match source {
                Source::Deleted => {
                    Arc::new(stamps().map(|stamp| Some(stamp == Stamp::Deleted)).collect::<BooleanArray>())
                }
                Source::ValidTo => {
                    let ends =
                        stamps().map(|stamp| if let Stamp::ValidTo(time) = stamp { Some(signed(time)) } else { None });
                    let data_type = plan.definition.fields[at].data_type().clone();
                    Arc::new(ends.collect::<TimestampMicrosecondArray>().with_data_type(data_type))
                }
                _ => {
                    let values = self.batches.iter().map(|batch| batch.column(at).as_ref()).collect_vec();
                    let mut places = Cow::from(if plan.kept.contains(&at) { &bases } else { &rows });
                    for &(row, donor) in fills.get(&at).into_iter().flatten() {
                        places.to_mut()[row] = self.place(donor);
                    }
                    interleave(&values, &places)?
                }
            })
        };
        Ok(RecordBatch::try_new(
            plan.definition.rows.clone(),
            plan.sources.iter().enumerate().map(column).try_collect()?,
        )?)
    }

    fn place(&self, donor: Donor) -> Place {
        match donor {
            Donor::Chunk { chunk, row } => (chunk as usize, row as usize),
            Donor::File { file, row } => {
                let (rows, places) = &self.files[&file];
                places[rows.partition_point(|&other| other < row)]
            }
        }
    }
}
