//! Takes dead letters out of their table, wherever compaction has put them.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;

use super::dead_letters::{identities, identity_columns};
use crate::table::{Add, Definition, Draft, Rewrite, Scan, Table, read_files, vector};

const REWRITE_BYTES: usize = 8 << 20;

/// Puts in `draft` what removes the letters that the file `list` names.
pub async fn withdraw(table: &Table, definition: &Definition, list: &Arc<Add>, draft: &mut Draft) -> Result<()> {
    let (store, columns, mut listed) = (table.store(), identity_columns(), HashSet::new());
    read_files(store, std::slice::from_ref(list), &columns, |_, letters| {
        listed.extend(identities(&letters));
        Ok(())
    })
    .await?;
    let files = table.snapshot().adds();
    for (add, mut mask) in files.iter().zip(vector::read(store, &files).await?) {
        let (scan, masked_before) = (Scan::open(store, add, &columns).await?, mask.len());
        for row_group in 0..scan.row_groups() {
            for batch in scan.fetch(row_group).await? {
                let (first, letters) = batch?;
                mask.extend(
                    (first..).zip(identities(&letters)).filter(|(_, one)| listed.contains(one)).map(|(row, _)| row),
                );
            }
        }
        if mask.len() > masked_before {
            let rewrite = Rewrite { store, definition, cluster_by: &[], bytes: REWRITE_BYTES, data_change: true };
            draft.removes.push(add.removal(store.host().now_ms(), true));
            draft.adds.extend(rewrite.run(&[(add.clone(), mask)]).await?.files.into_iter().map(|(add, _)| add));
        }
    }
    Ok(())
}
