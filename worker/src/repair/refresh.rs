//! Rebuilds a table, or some of its partitions, from the topic, and swaps the result in with one commit.
//!
//! The rebuild lives in a folder of `state_location` until it has drawn level with the table's offsets. If workers
//! keep moving those, it asks them to hold their commits for a moment. The hold only saves time: the swap lands only
//! on a version whose offsets are the rebuild's.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::Progress;
use super::coverage::{Coverage, Stretch};
use super::drift::compare;
use super::rebuild::Rebuild;
use super::selection::Selection;
use super::swap::Swap;
use crate::config::to_ddl;
use crate::host::millis;
use crate::outbox::{Tables, dead_letters};
use crate::pipeline::input::Input;
use crate::pipeline::ledger::{GENERATION, HOLD, REPLAYS};
use crate::pipeline::plan::Plan;
use crate::pipeline::shape::reshape;
use crate::pipeline::{Context, open, stops};
use crate::table::{Draft, Metadata, Missing, Outcome, Protocol, Snapshot, Store, Upheaval, Version, stats};

const FOLDER: &str = "refresh";
/// A rebuild that nothing has been written to for this long was left by a refresh that was killed.
const ABANDONED_MS: i64 = 24 * 3_600_000;
const SHORTEST_HOLD: Duration = Duration::from_secs(5);
const MISSING_FILE_TRIES: u32 = 5;

pub struct Refresh<'a> {
    context: &'a Context,
    tables: Tables,
    input: Input,
    /// What the table will be.
    shape: (Protocol, Metadata),
    planned_on: Basis,
    selection: Selection,
    discards_history: bool,
    keeps_old_values: bool,
    /// What it keeps, resets and reads again.
    pub description: Vec<String>,
}

pub struct Refreshed {
    pub version: Version,
    pub rows_before: u64,
    pub rows: u64,
    pub dead_letters: u64,
}

/// What a refresh cannot follow if it changes.
#[derive(PartialEq)]
struct Basis(Protocol, Metadata, Option<i64>, Option<Upheaval>);

impl Basis {
    fn of(tables: &Tables) -> Self {
        let snapshot = tables.main.snapshot();
        Self(snapshot.protocol.clone(), snapshot.metadata.clone(), snapshot.txn(GENERATION), tables.main.upheaval())
    }
}

impl<'a> Refresh<'a> {
    /// Changes nothing. `sql` chooses table partitions.
    pub async fn plan(context: &'a Context, sql: Option<&str>, discards_history: bool) -> Result<Self> {
        let Context { config, host, .. } = context;
        let tables = Tables::open(&context.table, &context.state).await?;
        let (snapshot, input) = (tables.main.snapshot(), open::existing_input(context, &tables.main).await?);
        let (plan, draft) = match sql {
            Some(_) => open::plan(context, &tables, &input, None).await?,
            None => {
                [&tables.dead_letters, &tables.deletes].iter().try_for_each(|side| side.check(snapshot))?;
                let (draft, definition) = reshape(config, &input, snapshot, host)?;
                (Plan::new(config, &input, definition, 0)?, draft)
            }
        };
        ensure!(
            !plan.definition.append_only,
            "the table is append-only (delta.appendOnly), so its rows cannot be replaced"
        );
        let (selection, shape) = (Selection::new(sql, &plan.definition)?, draft.shape_after(snapshot));
        let (planned_on, keeps_old_values, description) = (Basis::of(&tables), !plan.kept.is_empty(), Vec::new());
        let mut refresh = Self {
            context,
            tables,
            input,
            shape,
            planned_on,
            selection,
            discards_history,
            keeps_old_values,
            description,
        };
        refresh.description = refresh.describe(&plan).await?;
        Ok(refresh)
    }

    async fn describe(&self, plan: &Plan) -> Result<Vec<String>> {
        let (snapshot, before) = (self.tables.main.snapshot(), self.tables.main.definition()?);
        let (stretch, files) = (Stretch::of(self.context, snapshot).await?, self.selection.files(snapshot)?);
        let lost = self.check_history(&stretch, &stretch.full_coverage(self.context, snapshot)).await?;
        let mut lines = vec![
            format!("{} offsets of {} will be read again.", stretch.len(), stretch.topics.keys().join(", ")),
            format!(
                "{} rows in {} of the table's {} files will be replaced, in one commit.",
                stats::live_rows(&files),
                files.len(),
                snapshot.files.len()
            ),
        ];
        lines.extend((lost > 0).then(|| format!("{lost} rows that the topics no longer hold will be lost.")));
        if before.fields != plan.definition.fields {
            lines.push(format!("The columns will be {}.", to_ddl(&plan.definition.fields)));
        }
        if before.partition_by != plan.definition.partition_by {
            lines.push(format!("The partition columns will be [{}].", plan.definition.partition_by.join(", ")));
        }
        lines.push(
            match self.selection.is_whole() {
                true => {
                    "Dead letters and remembered deletes are worked out anew. Workers with other settings will stop."
                }
                false => "Other partitions, dead letters and remembered deletes are kept.",
            }
            .into(),
        );
        lines.push(match self.context.ledger.offsets_of(snapshot, &stretch.topics) == stretch.goal {
            true => "The offsets are kept.".into(),
            false => format!(
                "The offsets will be {}.",
                stretch.goal.iter().map(|(of, offset)| format!("{of}={offset}")).join(" ")
            ),
        });
        Ok(lines)
    }

    pub async fn apply(mut self, progress: Progress<'_>) -> Result<Refreshed> {
        let context = self.context;
        context.table.check_conditional_puts().await?;
        let (rebuilds, name) = (context.state.child(FOLDER), context.host.uuid().to_string());
        let refreshed = self.rebuild_and_swap(&rebuilds.child(&name), progress).await;
        if let Err(error) = clean_up(&rebuilds, &name).await {
            warn!("cannot delete the rebuild, which a later refresh will: {error:#}");
        }
        refreshed
    }

    async fn rebuild_and_swap(&mut self, folder: &Store, progress: Progress<'_>) -> Result<Refreshed> {
        let context = self.context;
        let mut rebuild = Rebuild::start(context, folder, &self.input, self.shape.clone()).await?;
        let (mut swap, mut last_round, mut misses) = (Swap::default(), Duration::MAX, 0);
        for round in 0.. {
            let started = Instant::now();
            match self.round(&mut rebuild, &mut swap, round == misses, progress).await {
                Ok(Some(refreshed)) => return Ok(refreshed),
                Ok(None) => {}
                Err(error) if error.is::<Missing>() && misses < MISSING_FILE_TRIES => misses += 1,
                Err(error) => return Err(error),
            }
            let took = started.elapsed();
            debug!("the table moved on during round {round} of the refresh, which took {took:?}");
            // The first rounds gain on the workers without their help.
            if took < SHORTEST_HOLD || took > last_round / 2 {
                self.hold((4 * took).max(SHORTEST_HOLD)).await?;
            }
            last_round = took;
        }
        bail!("the table never stood still")
    }

    /// Draws level with the table, and swaps unless its offsets have moved meanwhile.
    async fn round(
        &mut self,
        rebuild: &mut Rebuild,
        swap: &mut Swap,
        is_first: bool,
        progress: Progress<'_>,
    ) -> Result<Option<Refreshed>> {
        let context = self.context;
        self.catch_up().await?;
        let level = self.tables.main.snapshot().clone();
        let stretch = Stretch::of(context, &level).await?;
        rebuild.advance(&stretch, progress).await?;
        // Later rounds meet only rows whose records they read.
        if is_first {
            self.check_history(&stretch, &rebuild.coverage).await?;
        }
        if !self.selection.is_whole() {
            self.check_part(&level, rebuild).await?;
        }
        for attempt in 0.. {
            let rebuilt = rebuild.tables().await;
            let mut draft =
                swap.draft(context, &mut self.tables, &rebuilt, &self.selection, &stretch, &rebuild.coverage).await?;
            let snapshot = self.tables.main.snapshot();
            draft.protocol = Some(self.shape.0.clone()).filter(|protocol| *protocol != snapshot.protocol);
            draft.metadata = Some(self.shape.1.clone()).filter(|metadata| *metadata != snapshot.metadata);
            let refreshed = Refreshed {
                version: snapshot.version + 1,
                rows_before: stats::live_rows(&self.selection.files(snapshot)?),
                rows: stats::live_rows(&draft.adds),
                dead_letters: stats::live_rows(rebuilt.dead_letters.table.snapshot().files.values()),
            };
            match self.tables.main.commit(draft).await? {
                Outcome::Landed => {
                    self.tables.publish().await?;
                    return Ok(Some(refreshed));
                }
                Outcome::Lost => self.tables.main.give_way(attempt).await,
                Outcome::Unknown => {
                    bail!("the refresh slept while the log was cleaned up; `lakeweir status` shows whether it landed")
                }
            }
            self.catch_up().await?;
            if !stands_level(context, &level, self.tables.main.snapshot()) {
                break;
            }
        }
        Ok(None)
    }

    async fn catch_up(&mut self) -> Result<()> {
        self.tables.catch_up().await?;
        let is_unchanged = Basis::of(&self.tables) == self.planned_on;
        ensure!(
            is_unchanged,
            "the table's definition or offsets were changed meanwhile, and nothing was swapped; try again"
        );
        self.tables.publish().await
    }

    async fn hold(&mut self, length: Duration) -> Result<()> {
        // A commit would hide an upheaval, which has stopped the workers anyway.
        if self.tables.main.upheaval().is_some() {
            return Ok(());
        }
        for attempt in 0.. {
            self.catch_up().await?;
            let draft = Draft { txns: [(HOLD.into(), millis(length))].into(), ..Draft::new("REFRESH HOLD") };
            if self.tables.main.commit(draft).await? == Outcome::Landed {
                break;
            }
            self.tables.main.give_way(attempt).await;
        }
        Ok(())
    }

    /// Gives the number of rows that will be lost.
    async fn check_history(&self, stretch: &Stretch, coverage: &Coverage) -> Result<u64> {
        let files = self.selection.files(self.tables.main.snapshot())?;
        let lost = coverage.count_uncovered(&self.context.table, &files).await?;
        let way_out = "Nothing was changed. To refresh all the same, add --discard-history";
        if !self.discards_history {
            ensure!(lost == 0, "{lost} rows would be lost, since the topics do not hold their records. {way_out}");
            ensure!(
                !(self.keeps_old_values && stretch.is_cut_short),
                "the columns that updates leave could change, since the topics no longer hold their first records. {way_out}"
            );
        }
        Ok(lost)
    }

    /// A part can be swapped only if no key or record would then be in two places, or in none.
    async fn check_part(&self, level: &Snapshot, rebuild: &Rebuild) -> Result<()> {
        let whole = stops::refresh_command(self.context);
        let astride = compare(self.context, level, rebuild, &self.selection).await?;
        if let Some(first) = astride.keys.first() {
            bail!(
                "{} keys differ both inside and outside these partitions, such as {}. Nothing was changed. Widen --where to \
                 take in {}, or run {whole}",
                astride.count,
                serde_json::to_string(&first.key)?,
                astride.selection.as_deref().unwrap_or("all their rows")
            );
        }
        let ours = dead_letters::known(&self.tables.dead_letters.table, |letter| rebuild.coverage.has(letter)).await?;
        let differing = ours
            .symmetric_difference(&dead_letters::known(&rebuild.tables().await.dead_letters.table, |_| true).await?)
            .count();
        ensure!(
            differing == 0,
            "{differing} records are dead letters only in the table or only in the rebuild. Nothing was changed. Run \
             `lakeweir replay {}` first if they pass now, and otherwise {whole}",
            self.context.selector
        );
        Ok(())
    }
}

/// Whether no record has been applied since `level`.
fn stands_level(context: &Context, level: &Snapshot, now: &Snapshot) -> bool {
    let replays = |snapshot: &Snapshot| snapshot.txn(REPLAYS);
    context.ledger.offsets(level) == context.ledger.offsets(now) && replays(level) == replays(now)
}

async fn clean_up(rebuilds: &Store, own: &str) -> Result<()> {
    let (listing, now_ms) = (rebuilds.list("", "").await?, rebuilds.host().now_ms());
    let name = |key: &str| key.split('/').next().unwrap_or_default().to_owned();
    for files in listing.chunk_by(|a, b| name(&a.key) == name(&b.key)) {
        if name(&files[0].key) == own || files.iter().all(|file| now_ms - file.modified_ms > ABANDONED_MS) {
            rebuilds.child(&name(&files[0].key)).delete_all().await?;
        }
    }
    Ok(())
}
