//! Sets a table's offsets by hand, which is also how each stop is lifted.

use anyhow::{Context as _, Result, bail, ensure};

use super::claim::{begin_at, first_offsets, identities};
use super::ledger::{self, Fact, GENERATION, SETTINGS, Txns};
use super::shape::shape;
use super::{Context, stops};
use crate::config::Start;
use crate::outbox::{StateFault, Tables};
use crate::source::{Offsets, Partition, Topics, partitions_of};
use crate::table::log::{self, Load};
use crate::table::{Draft, Outcome, Snapshot, Upheaval, Version};

pub enum Target {
    To(Start),
    /// The other partitions keep their offsets.
    Exactly(Offsets),
    AsOf(Version),
    Keep,
}

/// What setting the offsets would do.
pub struct Reposition {
    tables: Tables,
    topics: Topics,
    /// The new offset of every partition of the topics.
    pub offsets: Offsets,
    /// The partitions whose offsets were asked for, as opposed to kept.
    chosen: Offsets,
    ends: Offsets,
    /// What the command would accept, beside the offsets.
    pub accepts: Vec<String>,
    upheaval: Option<Upheaval>,
}

impl Reposition {
    pub async fn plan(context: &Context, target: Target) -> Result<Self> {
        let Context { cluster, ledger, config, .. } = context;
        let tables = Tables::open(&context.table, &context.state).await?;
        let snapshot = tables.main.snapshot();
        ensure!(
            snapshot.exists() || config.schema.is_some(),
            "there is no table yet, and no `schema` to create it from; set `start`"
        );
        let topics = cluster.topics(&config.topics).await?;
        let partitions = partitions_of(&topics);
        let chosen = match target {
            Target::To(start) => cluster.offsets(&partitions, start).await?,
            Target::Exactly(offsets) => offsets,
            Target::AsOf(version) => offsets_as_of(context, snapshot, version, &partitions).await?,
            Target::Keep => Offsets::new(),
        };
        let (firsts, ends) =
            (cluster.offsets(&partitions, Start::Earliest).await?, cluster.offsets(&partitions, Start::Latest).await?);
        for (partition, offset) in &chosen {
            let (first, end) = firsts
                .get(partition)
                .zip(ends.get(partition))
                .with_context(|| format!("the pipeline reads no {partition}"))?;
            ensure!(
                (first..=end).contains(&offset),
                "{partition} holds offsets {first} to {end}, not {offset}; choose among those"
            );
        }
        let is_unknown = config.start.is_none() && !snapshot.files.is_empty() && !ledger::has_offsets(snapshot);
        if is_unknown && chosen.len() < partitions.len() {
            return Err(stops::rows_without_offsets(context));
        }
        let mut offsets = first_offsets(context, snapshot, &topics, None).await?;
        offsets.extend(
            partitions.iter().filter_map(|partition| Some((partition.clone(), ledger.offset(snapshot, partition)?))),
        );
        offsets.extend(chosen.clone());

        let mut accepts = Vec::new();
        let upheaval = tables.main.upheaval();
        accepts.extend(upheaval.map(|_| "The table's rows are accepted as they were restored or replaced.".to_owned()));
        if snapshot.txn(SETTINGS).is_some_and(|settings| settings != ledger::fingerprint(config)) {
            accepts.push(
                "The new strategy, unique_key and order_by hold from here on. Remembered deletes are forgotten.".into(),
            );
        }
        let foreign =
            [&tables.dead_letters, &tables.deletes].into_iter().filter(|side| side.check_owner(snapshot).is_err());
        accepts.extend(
            foreign.map(|side| format!("{} belongs to another table, and is emptied.", side.table.store().url())),
        );
        Ok(Self { tables, topics, offsets, chosen, ends, accepts, upheaval })
    }

    pub fn snapshot(&self) -> &Snapshot {
        self.tables.main.snapshot()
    }

    /// Running workers drop what they have read, and go on from the new offsets.
    pub async fn apply(mut self, context: &Context) -> Result<Version> {
        context.table.check_conditional_puts().await?;
        for attempt in 0.. {
            self.tables.catch_up().await?;
            ensure!(
                self.tables.main.upheaval() == self.upheaval,
                "the table was restored or replaced meanwhile; look again"
            );
            let snapshot = self.tables.main.snapshot();
            let draft = match &context.config.schema {
                Some(schema) if !snapshot.exists() => shape(&context.config, schema, snapshot, &context.host)?.0,
                _ => self.tables.main.definition().map(|_| Draft::new("SET OFFSETS"))?,
            };
            let txns = self.txns(context, snapshot);
            match self.tables.main.commit(Draft { txns, ..draft }).await? {
                Outcome::Landed => break,
                Outcome::Lost | Outcome::Unknown => self.tables.main.give_way(attempt).await,
            }
        }
        let Tables { main, dead_letters, deletes } = &mut self.tables;
        for side in [dead_letters, deletes] {
            let published = async {
                side.check_owner(main.snapshot())?;
                side.publish(main).await
            };
            match published.await {
                Err(error) if error.is::<StateFault>() => side.start_over(main.snapshot()).await?,
                published => published?,
            }
        }
        Ok(main.snapshot().version)
    }

    fn txns(&self, context: &Context, snapshot: &Snapshot) -> Txns {
        let ledger = &context.ledger;
        // A topic that was created anew stays a stop until each of its offsets has been chosen.
        let is_settled = |name: &String, partitions| {
            snapshot.txn(&ledger.topic_id(name)).is_none()
                || (0..partitions).all(|number| self.chosen.contains_key(&Partition::new(name, number)))
        };
        let settled = self.topics.iter().filter(|(name, topic)| is_settled(name, topic.partitions));
        let mut txns = identities(context, &settled.map(|(name, topic)| (name.clone(), *topic)).collect());
        txns.insert(GENERATION.into(), snapshot.txn(GENERATION).unwrap_or(0) + 1);
        for (partition, &offset) in &self.offsets {
            let mut facts = vec![
                (Fact::CaughtUp, context.host.now_ms()),
                (Fact::Accepted, self.ends.get(partition).copied().unwrap_or(0)),
            ];
            let stored = |fact| ledger.fact(snapshot, fact, partition);
            match ledger.offset(snapshot, partition) {
                None => txns.extend(begin_at(context, partition, offset)),
                Some(before) if self.chosen.contains_key(partition) => {
                    txns.insert(ledger.offset_id(partition), offset);
                    let (first, reread) = (stored(Fact::First).unwrap_or(offset), stored(Fact::Reread).unwrap_or(0));
                    facts.extend([
                        (Fact::Epoch, -1),
                        (Fact::First, first.min(offset)),
                        (Fact::Reread, reread.max(before)),
                    ]);
                }
                Some(_) => {}
            }
            txns.extend(facts.into_iter().map(|(fact, value)| (ledger.fact_id(fact, partition), value)));
        }
        // Partitions that a new topic lacks must be read from their beginning if it gains them.
        for gone in ledger.offsets(snapshot).keys().filter(|partition| !self.offsets.contains_key(partition)) {
            if txns.contains_key(&ledger.topic_id(&gone.topic)) {
                txns.extend([(ledger.offset_id(gone), 0), (ledger.fact_id(Fact::Epoch, gone), -1)]);
            }
        }
        txns
    }
}

/// A partition that the table did not know then goes back to where its ingestion began.
async fn offsets_as_of(
    context: &Context,
    now: &Snapshot,
    version: Version,
    partitions: &[Partition],
) -> Result<Offsets> {
    if !(0..=now.version).contains(&version) {
        bail!("the table has no version {version}; its newest is {}", now.version);
    }
    let then = log::load(&context.table, Load { version: Some(version), tombstones: false }).await?.snapshot;
    let offset =
        |partition| context.ledger.offset(&then, partition).or(context.ledger.fact(now, Fact::First, partition));
    Ok(partitions.iter().filter_map(|partition| Some((partition.clone(), offset(partition)?))).collect())
}
