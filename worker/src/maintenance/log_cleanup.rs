//! Deletes the log files that lie before an expired checkpoint.

use anyhow::Result;

use super::{Maintenance, Which};
use crate::host::millis;
use crate::table::{Definition, LAST_COMMIT, log};

impl Maintenance {
    pub(super) async fn clean_log(&self, which: Which, definition: &Definition) -> Result<usize> {
        let Some(retention) = definition.log_retention else { return Ok(0) };
        let (store, keep_from) = {
            let mut tables = self.tables.lock().await;
            // Entries that name unpublished side files must stay, as must those that a start has yet to inspect.
            tables.publish().await?;
            let table = which.of(&mut tables);
            (table.store().clone(), table.snapshot().txn(LAST_COMMIT).unwrap_or(0))
        };
        let cutoff_ms = store.host().now_ms().saturating_sub(millis(retention));
        let listing = store.list(log::FOLDER, "").await?;
        let checkpoints = log::whole_checkpoints(&listing);
        let mut expired = checkpoints.range(..=keep_from).filter(|(_, parts)| parts[0].modified_ms < cutoff_ms);
        let Some((&oldest_kept, _)) = expired.next_back() else { return Ok(0) };
        let mut deleted = 0;
        // One at a time and oldest first: a writer takes an entry that exists as proof that no later one has gone.
        for file in
            listing.iter().filter(|file| log::split_key(&file.key).is_some_and(|(version, _)| version < oldest_kept))
        {
            store.delete(&file.key).await?;
            deleted += 1;
        }
        Ok(deleted)
    }
}
