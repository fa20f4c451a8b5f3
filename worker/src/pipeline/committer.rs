//! Commits a batch: checks the offsets, resolves the keys, writes the files and puts the log entry, until it lands.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arrow::buffer::BooleanBuffer;
use itertools::Itertools;
use serde_json::{Map, Value};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::{debug, info};

use super::batch::Batch;
use super::claim::claim;
use super::ledger::{Fact, GENERATION, Position};
use super::plan::Plan;
use super::prepare::Prepared;
use super::stage::{self, Added};
use super::{Context, stops};
use crate::config::Start;
use crate::index::{Index, Landed, Need, Origin, Resolution, Rule};
use crate::outbox::{Tables, dead_letters};
use crate::source::{Partition, Topics, partitions_of};
use crate::strategy::{self, Tally};
use crate::table::{Add, Draft, Metadata, Missing, Outcome, Protocol, Snapshot};
use crate::telemetry::Stage;

/// A file may be missing because our snapshot is old. It is an error once newer snapshots miss files too.
const MISSING_FILE_TRIES: u32 = 5;

/// With an empty batch, a job only looks at the table and the topics.
pub struct Job {
    pub batch: Batch,
    pub assigned: BTreeSet<Partition>,
    /// The assigned partitions that are not being read yet.
    pub unread: Vec<Partition>,
}

pub struct Report {
    pub topics: Topics,
    /// Where the table is, for every partition of the topics.
    pub positions: BTreeMap<Partition, Position>,
    /// The unread partitions that may be read from their position.
    pub cleared: BTreeMap<Partition, Clearance>,
}

pub struct Clearance {
    pub end: i64,
    /// Set where tombstones matter and can expire.
    pub tombstone_retention: Option<Duration>,
}

pub struct Committer {
    context: Arc<Context>,
    plan: Arc<Plan>,
    tables: Arc<Mutex<Tables>>,
    index: Option<Index>,
    /// What the plan was made for.
    planned_on: (Protocol, Metadata, Option<i64>),
}

/// Files that the next attempt can use again, unless vacuum has run or the batch has changed.
#[derive(Default)]
struct Staged {
    barrier: i64,
    rows: Option<(Vec<BooleanBuffer>, Added)>,
    dead_letters: Option<Option<Arc<Add>>>,
}

impl Committer {
    pub fn new(context: &Arc<Context>, plan: &Arc<Plan>, tables: Tables) -> Self {
        let snapshot = tables.main.snapshot();
        Self {
            planned_on: (snapshot.protocol.clone(), snapshot.metadata.clone(), snapshot.txn(GENERATION)),
            index: plan.keyed.as_ref().map(|(_, layout)| Index::new(layout.clone(), &context.budget, &context.host)),
            context: context.clone(),
            plan: plan.clone(),
            tables: Arc::new(Mutex::new(tables)),
        }
    }

    pub fn tables(&self) -> Arc<Mutex<Tables>> {
        self.tables.clone()
    }

    /// None where the plan no longer fits the table.
    pub async fn run(&mut self, job: Job) -> Result<Option<Report>> {
        let (context, tables) = (self.context.clone(), self.tables.clone());
        let Context { cluster, ledger, .. } = &*context;
        // Asked after the batch was read, so that records of a topic which was created anew never pass.
        let topics = cluster.topics(&context.config.topics).await?;
        // The first offsets are taken before the table's, and the ends after, so that no race looks like a loss.
        let firsts = cluster.offsets(&job.unread, Start::Earliest).await?;
        let positions: BTreeMap<_, _> = {
            let mut tables = tables.lock().await;
            if !self.commit(&mut tables, job.batch, &job.assigned, &topics).await? {
                return Ok(None);
            }
            tables.publish().await?;
            let position =
                |partition| Some((Partition::clone(&partition), ledger.position(tables.main.snapshot(), &partition)?));
            partitions_of(&topics).into_iter().filter_map(position).collect()
        };
        let ends = cluster.offsets(&job.unread, Start::Latest).await?;
        let bounds = |partition| {
            Some((partition, positions.get(partition)?.offset, (*firsts.get(partition)?, *ends.get(partition)?)))
        };
        let bounds = job.unread.iter().filter_map(bounds).collect_vec();
        stops::check_bounds(&context, bounds.iter().copied())?;

        let mut cleared = BTreeMap::new();
        for of_topic in bounds.chunk_by(|a, b| a.0.topic == b.0.topic) {
            let tombstone_retention = match self.plan.keyed {
                Some((Rule::Merge, _)) => cluster.tombstone_retention(&of_topic[0].0.topic).await,
                _ => None,
            };
            cleared.extend(
                of_topic
                    .iter()
                    .map(|&(partition, _, (_, end))| (partition.clone(), Clearance { end, tombstone_retention })),
            );
        }
        Ok(Some(Report { topics, positions, cleared }))
    }

    /// Returns false where the plan no longer fits the table.
    async fn commit(
        &mut self,
        tables: &mut Tables,
        mut batch: Batch,
        assigned: &BTreeSet<Partition>,
        topics: &Topics,
    ) -> Result<bool> {
        let context = self.context.clone();
        let (started, mut staged, mut conflicts, mut misses) = (Instant::now(), Staged::default(), 0, 0);
        loop {
            tables.main.catch_up().await?;
            let snapshot = tables.main.snapshot();
            if !self.fits(snapshot) {
                return Ok(false);
            }
            stops::check_table(&context, tables)?;
            let txns = claim(&context, snapshot, topics, None).await?;
            if !txns.is_empty() {
                let _seen_on_the_next_turn =
                    tables.main.commit(Draft { txns, ..Draft::new("STREAMING UPDATE") }).await?;
                continue;
            }
            if batch.fence(&context.ledger, snapshot) || staged.barrier != tables.main.vacuum_barrier() {
                staged = Staged { barrier: tables.main.vacuum_barrier(), ..Staged::default() };
            }
            if batch.is_empty() {
                return Ok(true);
            }
            match self.attempt(tables, &batch, assigned, &mut staged).await {
                Ok(Some(tally)) => {
                    let (version, took) = (tables.main.snapshot().version, started.elapsed());
                    info!("committed version {version} in {} ms: records={} {tally}", took.as_millis(), tally.total());
                    context.metrics.commit_duration.observe(took.as_secs_f64());
                    context.metrics.last_commit.set(context.host.now_ms() as f64 / 1000.0);
                    return Ok(true);
                }
                Ok(None) => {
                    debug!("another writer took version {}", tables.main.snapshot().version + 1);
                    context.metrics.retries("commit").inc();
                    tables.main.give_way(conflicts).await;
                    conflicts += 1;
                }
                Err(error) if error.is::<Missing>() && misses < MISSING_FILE_TRIES => {
                    tables.catch_up().await?;
                    misses += 1;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn fits(&self, snapshot: &Snapshot) -> bool {
        let (protocol, metadata, generation) = &self.planned_on;
        (protocol, metadata, *generation) == (&snapshot.protocol, &snapshot.metadata, snapshot.txn(GENERATION))
    }

    /// Gives the outcomes if the commit landed. Otherwise neither the index nor the counters have a trace of it.
    async fn attempt(
        &mut self,
        tables: &mut Tables,
        batch: &Batch,
        assigned: &BTreeSet<Partition>,
        staged: &mut Staged,
    ) -> Result<Option<Tally>> {
        let (context, plan, chunks) = (&*self.context.clone(), &*self.plan.clone(), batch.chunks());
        let resolution = self.resolve(tables, chunks, assigned).await?;
        let mut tally = resolution.tally;
        chunks.iter().for_each(|chunk| tally += chunk.tally);

        let writing = context.metrics.time(Stage::Write);
        let (txns, late) =
            batch.progress(&context.ledger, tables.main.snapshot(), plan.lookback, context.host.now_ms());
        let mut draft = Draft { txns, ..Draft::new("STREAMING UPDATE") };
        let counts = tally.counts().map(|(outcome, count)| (outcome.to_string(), count.into()));
        draft.notes.insert("outcomes".into(), Value::Object(Map::from_iter(counts)));

        let (_, added) = match staged.rows.take().filter(|(keep, _)| *keep == resolution.keep) {
            Some(rows) => staged.rows.insert(rows),
            None => staged
                .rows
                .insert((resolution.keep.clone(), stage::add_rows(context, plan, chunks, &resolution.keep).await?)),
        };
        draft.adds.extend(added.files.iter().map(|(add, _)| add.clone()));
        if staged.dead_letters.is_none() {
            staged.dead_letters = Some(stage_dead_letters(context, tables, chunks).await?);
        }
        let (mut masked, mut deletes) = (Vec::new(), None);
        if let (Some(index), Some((Rule::Merge, layout))) = (&self.index, &plan.keyed) {
            masked = stage::remove_rows(context, plan, index, &resolution, &mut draft).await?;
            deletes = tables.deletes.stage(&[stage::delete_rows(layout, chunks, &resolution.remembered)?]).await?;
        }
        for (side, file) in
            [(&tables.dead_letters, staged.dead_letters.iter().flatten().next()), (&tables.deletes, deletes.as_ref())]
        {
            file.map(|file| side.announce(file, tables.main.snapshot(), &mut draft)).transpose()?;
        }
        drop(writing);

        let committing = context.metrics.time(Stage::Commit);
        if tables.main.commit(draft).await? != Outcome::Landed {
            return Ok(None);
        }
        drop(committing);
        context.metrics.count(&tally);
        context.metrics.late_records.inc_by(late);
        context.metrics.unknown_fields.inc_by(chunks.iter().map(|chunk| chunk.unknown_fields.count).sum());
        if let Some(index) = &mut self.index {
            let _indexing = context.metrics.time(Stage::Index);
            index.adopt(resolution, Landed { files: &added.files, places: &added.places, masked, deletes })?;
            context.metrics.index_bytes.set(index.bytes() as i64);
        }
        Ok(Some(tally))
    }

    async fn resolve(
        &mut self,
        tables: &mut Tables,
        chunks: &[Prepared],
        assigned: &BTreeSet<Partition>,
    ) -> Result<Resolution> {
        let (Some(index), Some((rule, layout))) = (&mut self.index, &self.plan.keyed) else {
            let mut resolution = Resolution::default();
            resolution.tally[strategy::Outcome::Inserted] =
                chunks.iter().map(|chunk| chunk.rows.num_rows() as u64).sum();
            return Ok(resolution);
        };
        let Context { host, metrics, .. } = &*self.context;
        let indexing = metrics.time(Stage::Index);
        index.follow(Origin::Rows, &mut tables.main).await?;
        if *rule == Rule::Merge && layout.has_versions() {
            tables.deletes.publish(&tables.main).await?;
            index.follow(Origin::Deletes, &mut tables.deletes.table).await?;
        }
        let need = Need {
            keys: chunks.iter().filter_map(|chunk| chunk.keys.as_ref()).collect(),
            partitions: chunks.iter().flat_map(|chunk| &chunk.groups).map(|(values, _)| values).collect(),
            kafka_partitions: assigned
                .iter()
                .chain(chunks.iter().map(|chunk| &chunk.span.partition))
                .map(|of| of.number)
                .collect(),
        };
        index.load(&need, [tables.main.store(), tables.deletes.table.store()]).await?;
        drop(indexing);
        let _resolving = metrics.time(Stage::Resolve);
        host.block(|| index.resolve(*rule, &need.keys))
    }
}

async fn stage_dead_letters(context: &Context, tables: &mut Tables, chunks: &[Prepared]) -> Result<Option<Arc<Add>>> {
    let mut letters = chunks.iter().filter_map(|chunk| chunk.dead_letters.clone()).collect_vec();
    let reread = |chunk: &Prepared| context.ledger.fact(tables.main.snapshot(), Fact::Reread, &chunk.span.partition);
    if chunks.iter().any(|chunk| chunk.dead_letters.is_some() && Some(chunk.span.from) < reread(chunk)) {
        tables.dead_letters.publish(&tables.main).await?;
        letters = dead_letters::without_known(&letters, &tables.dead_letters.table).await?;
    }
    tables.dead_letters.stage(&letters).await
}
