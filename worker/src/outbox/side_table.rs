//! One side table, and the chain of main-table commits that feeds it.
//!
//! A commit with a [`Delivery`] notes it in `commitInfo.lakeweir.outbox.<name>`, beside the version of the last such
//! commit, and sets the txn `lakeweir:outbox/<name>` to its own version. So the unpublished files can be found from
//! any snapshot, even one that was loaded from a checkpoint.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use arrow::datatypes::Fields;
use serde::{Deserialize, Serialize};

use super::withdrawal::withdraw;
use crate::table::log::Entry;
use crate::table::{
    Add, Definition, Draft, Encoded, FILE_RETENTION, LOG_RETENTION, Metadata, Missing, Outcome, Protocol, Snapshot,
    Store, Table, Version,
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
    #[error("{0} has commits that the table lacks, so the table was put back from a copy")]
    Ahead(String),
}

/// What one commit of the main table does to a side table, in the order of the fields.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Delivery {
    /// Every row goes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub clears: bool,
    /// The dead letters that this file names go.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub withdraws: Option<Arc<Add>>,
    pub files: Vec<Arc<Add>>,
}

#[derive(Serialize, Deserialize)]
struct Link {
    previous: Version,
    delivery: Delivery,
}

impl Delivery {
    pub fn of(file: Option<Arc<Add>>) -> Self {
        Self { files: file.into_iter().collect(), ..Self::default() }
    }

    fn removes(&self) -> bool {
        self.clears || self.withdraws.is_some()
    }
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

    pub fn announce(&self, delivery: Delivery, main: &Snapshot, draft: &mut Draft) -> Result<()> {
        if delivery.files.is_empty() && !delivery.removes() {
            return Ok(());
        }
        let link = serde_json::to_value(Link { previous: self.head(main), delivery })?;
        draft.notes.entry("outbox").or_insert_with(|| serde_json::json!({}))[self.name] = link;
        draft.txns.insert(self.head_id(), main.version + 1);
        Ok(())
    }

    /// `main` must have been read after this table.
    pub fn check(&self, main: &Snapshot) -> Result<(), StateFault> {
        self.check_owner(main)?;
        if self.published() > self.head(main) {
            return Err(StateFault::Ahead(self.table.store().url().to_string()));
        }
        Ok(())
    }

    fn check_owner(&self, main: &Snapshot) -> Result<(), StateFault> {
        let side = self.table.snapshot();
        if side.exists() && side.metadata.property(OWNER) != Some(&main.metadata.id) {
            return Err(StateFault::Foreign(self.table.store().url().to_string()));
        }
        Ok(())
    }

    /// Fails where [`Self::publish`] would find files gone, and writes nothing.
    pub async fn check_unpublished(&self, main: &Table) -> Result<()> {
        let store = self.table.store();
        // If the side table has moved on, a worker has published them meanwhile.
        if self.unpublished(main, self.head(main.snapshot())).await?.is_none()
            && Table::open(store.clone()).await?.snapshot().version == self.table.snapshot().version
        {
            return Err(StateFault::Gone(store.url().to_string()).into());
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
            if self.published() >= head {
                break;
            }
            // The chain may also be gone because another worker has published it and cleaned the log meanwhile.
            let Some(draft) = self.next_draft(main, head).await? else {
                if broken_at.replace(self.table.snapshot().version) == Some(self.table.snapshot().version) {
                    return Err(StateFault::Gone(self.table.store().url().to_string()).into());
                }
                continue;
            };
            if self.table.commit(draft).await? != Outcome::Landed {
                self.table.give_way(attempt).await;
                attempt += 1;
            }
        }
        Ok(())
    }

    /// Gives up what a [`StateFault`] speaks of: the rows of another table, the files that are gone, or the mark.
    pub async fn start_over(&mut self, main: &Snapshot) -> Result<()> {
        loop {
            self.table.catch_up().await?;
            let (side, now_ms) = (self.table.snapshot(), self.table.store().host().now_ms());
            let mut draft = self.draft("DELETE", main)?;
            draft.txns.insert(PUBLISHED.into(), self.head(main));
            if self.check_owner(main).is_err() {
                draft.removes = side.removals(now_ms);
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

    /// Publishes as much as one commit can: a delivery that removes rows needs all earlier ones in the table.
    async fn next_draft(&self, main: &Table, head: Version) -> Result<Option<Draft>> {
        let Some(deliveries) = self.unpublished(main, head).await? else { return Ok(None) };
        let (mut draft, now_ms) = (self.draft("WRITE", main.snapshot())?, main.store().host().now_ms());
        let fitting =
            deliveries.into_iter().enumerate().take_while(|(at, (_, delivery))| *at == 0 || !delivery.removes());
        for (_, (version, Delivery { clears, withdraws, files })) in fitting {
            if clears {
                draft.removes = self.table.snapshot().removals(now_ms);
            } else if let Some(list) = withdraws {
                match withdraw(&self.table, &self.definition, &list, &mut draft).await {
                    Err(error) if error.is::<Missing>() => return Ok(None),
                    withdrawn => withdrawn?,
                }
            }
            draft.adds.extend(files);
            draft.txns.insert(PUBLISHED.into(), version);
        }
        Ok(Some(draft))
    }

    /// In the order of the log. None where a part of the chain is gone.
    async fn unpublished(&self, main: &Table, head: Version) -> Result<Option<Vec<(Version, Delivery)>>> {
        let (mut deliveries, mut version, store) = (Vec::new(), head, self.table.store());
        while version > self.published() {
            let Some(entry) = Entry::read(main.store(), version).await? else { return Ok(None) };
            let note = &entry.info()["lakeweir"]["outbox"][self.name];
            if note.is_null() {
                return Ok(None);
            }
            let link = Link::deserialize(note)
                .with_context(|| format!("version {version} of {} is damaged", main.store().url()))?;
            for file in link.delivery.files.iter().chain(&link.delivery.withdraws) {
                if store.head(&store.key_of(&file.path)?).await?.is_none() {
                    return Ok(None);
                }
            }
            deliveries.push((version, link.delivery));
            version = link.previous.min(version - 1);
        }
        deliveries.reverse();
        Ok(Some(deliveries))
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
