//! One side table, and the chain of main-table commits that feeds it.
//!
//! A commit with a side file notes it in `commitInfo.lakeweir.outbox.<name>`, beside the version of the last such
//! commit, and sets the txn `lakeweir:outbox/<name>` to its own version. So the unpublished files can be found from
//! any snapshot, even one that was loaded from a checkpoint.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use arrow::datatypes::Fields;
use serde::{Deserialize, Serialize};

use crate::table::log::Entry;
use crate::table::{
    Add, Definition, Draft, Encoded, FILE_RETENTION, LOG_RETENTION, Metadata, Outcome, Protocol, Snapshot, Store,
    Table, Version,
};

/// The version of the main table up to which the side table is complete.
const PUBLISHED: &str = "lakeweir:published";
/// The property that holds the id of the main table.
const OWNER: &str = "lakeweir.table";

/// The side table does not go with the main table.
#[derive(Debug, thiserror::Error)]
pub enum StateFault {
    #[error("{0} belongs to another table, so this one has been replaced")]
    Foreign(String),
    #[error("{0} lacks files that the table has committed, so it was deleted or state_location has changed")]
    Gone(String),
}

#[derive(Serialize, Deserialize)]
struct Link {
    previous: Version,
    file: Arc<Add>,
}

pub struct SideTable {
    name: &'static str,
    definition: Definition,
    pub table: Table,
}

impl SideTable {
    pub(super) async fn open(state: &Store, name: &'static str, fields: Fields) -> Result<Self> {
        let metadata = Metadata::new(&fields, &[], [].into(), state.host())?;
        let definition = Definition::of(&Protocol::oldest_for(&metadata, &fields), &metadata)?;
        Ok(Self { name, definition, table: Table::open(state.child(name)).await? })
    }

    /// Writes a file that counts only once [`Self::announce`] has put it in a commit which lands.
    pub async fn stage(&self, batches: &[RecordBatch]) -> Result<Option<Arc<Add>>> {
        if batches.iter().all(|batch| batch.num_rows() == 0) {
            return Ok(None);
        }
        let store = self.table.store();
        let file = store.host().block(|| Encoded::of(&self.definition, [].into(), batches, store.host()))?;
        Ok(Some(file.upload(store).await?))
    }

    pub fn announce(&self, file: &Arc<Add>, main: &Snapshot, draft: &mut Draft) -> Result<()> {
        let link = serde_json::to_value(Link { previous: self.head(main), file: file.clone() })?;
        draft.notes.entry("outbox").or_insert_with(|| serde_json::json!({}))[self.name] = link;
        draft.txns.insert(self.head_id(), main.version + 1);
        Ok(())
    }

    pub fn check_owner(&self, main: &Snapshot) -> Result<(), StateFault> {
        let side = self.table.snapshot();
        if side.exists() && side.metadata.property(OWNER) != Some(&main.metadata.id) {
            return Err(StateFault::Foreign(self.table.store().url().to_string()));
        }
        Ok(())
    }

    /// Makes no request where there is nothing to publish.
    pub async fn publish(&mut self, main: &Table) -> Result<()> {
        let head = self.head(main.snapshot());
        let (mut attempt, mut broken_at) = (0, None);
        while self.published() < head {
            self.table.catch_up().await?;
            self.check_owner(main.snapshot())?;
            let published = self.published();
            if published >= head {
                break;
            }
            // The chain may also be gone because another worker has published it and cleaned the log meanwhile.
            let Some(files) = self.unpublished(main, head).await? else {
                if broken_at.replace(published) == Some(published) {
                    return Err(StateFault::Gone(self.table.store().url().to_string()).into());
                }
                continue;
            };
            let mut draft = Draft { adds: files, ..self.draft("WRITE", main.snapshot())? };
            draft.txns.insert(PUBLISHED.into(), head);
            if self.table.commit(draft).await? != Outcome::Landed {
                self.table.give_way(attempt).await;
                attempt += 1;
            }
        }
        Ok(())
    }

    /// Gives up what a [`StateFault`] speaks of: the rows of another table, or the files that are gone.
    pub async fn start_over(&mut self, main: &Snapshot) -> Result<()> {
        loop {
            self.table.catch_up().await?;
            let (side, now_ms) = (self.table.snapshot(), self.table.store().host().now_ms());
            let mut draft = self.draft("DELETE", main)?;
            draft.txns.insert(PUBLISHED.into(), self.head(main));
            if self.check_owner(main).is_err() {
                draft.removes = side.files.values().map(|add| add.removal(now_ms, true)).collect();
                draft
                    .metadata
                    .insert(side.metadata.clone())
                    .configuration
                    .insert(OWNER.into(), Some(main.metadata.id.clone()));
            }
            if self.table.commit(draft).await? == Outcome::Landed {
                return Ok(());
            }
        }
    }

    /// In the order of the log. None where a part of the chain is gone.
    async fn unpublished(&self, main: &Table, head: Version) -> Result<Option<Vec<Arc<Add>>>> {
        let (mut files, mut version, store) = (Vec::new(), head, self.table.store());
        while version > self.published() {
            let Some(entry) = Entry::read(main.store(), version).await? else { return Ok(None) };
            let note = &entry.info()["lakeweir"]["outbox"][self.name];
            if note.is_null() {
                return Ok(None);
            }
            let link = Link::deserialize(note)
                .with_context(|| format!("version {version} of {} is damaged", main.store().url()))?;
            if store.head(&store.key_of(&link.file.path)?).await?.is_none() {
                return Ok(None);
            }
            files.push(link.file);
            version = link.previous.min(version - 1);
        }
        files.reverse();
        Ok(Some(files))
    }

    /// It creates the side table if need be, with the main table's retention.
    fn draft(&self, operation: &'static str, main: &Snapshot) -> Result<Draft> {
        let mut draft = Draft::new(operation);
        if !self.table.snapshot().exists() {
            let inherited =
                [FILE_RETENTION, LOG_RETENTION].into_iter().filter_map(|key| Some((key, main.metadata.property(key)?)));
            let properties =
                inherited.chain([(OWNER, main.metadata.id.as_str())]).map(|(key, value)| (key.into(), value.into()));
            let metadata =
                Metadata::new(&self.definition.fields, &[], properties.collect(), self.table.store().host())?;
            draft.protocol = Some(Protocol::oldest_for(&metadata, &self.definition.fields));
            draft.metadata = Some(metadata);
        }
        Ok(draft)
    }

    fn published(&self) -> Version {
        self.table.snapshot().txn(PUBLISHED).unwrap_or(-1)
    }

    fn head(&self, main: &Snapshot) -> Version {
        main.txn(&self.head_id()).unwrap_or(-1)
    }

    fn head_id(&self) -> String {
        format!("lakeweir:outbox/{}", self.name)
    }
}
