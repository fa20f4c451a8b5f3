//! Wires the stages of one pipeline together, and owns its start, its retries and its end.

mod batch;
mod claim;
mod columns;
mod committer;
mod context;
mod cursor;
mod ingest;
pub mod ledger;
mod open;
mod plan;
mod prepare;
pub mod reposition;
mod sample;
mod shape;
mod stage;
mod stops;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub use context::Context;
use ingest::{End, Ingest};
pub use open::check;
pub use stops::{check_state, check_upheaval, explain};
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::config::Start;
use crate::source::{Membership, Offsets, partitions_of};
use crate::table::Snapshot;
use crate::telemetry::State;

const LEAVING_PATIENCE: Duration = Duration::from_secs(3);

/// Ingests until `stop`, or with `until_end` until the table holds all that the topics hold now.
pub async fn run(context: Arc<Context>, until_end: bool, stop: CancellationToken) -> Result<()> {
    let result = async {
        let mut membership = context.cluster.join()?;
        let result = ingest(&context, &mut membership, until_end, &stop).await;
        drop(membership.orders);
        let _left_or_not = tokio::time::timeout(LEAVING_PATIENCE, membership.left).await;
        result
    };
    let result = result.await.map_err(|error| stops::explain(&context, error));
    context.metrics.set_state(State::Stopped);
    result
}

async fn ingest(
    context: &Arc<Context>,
    membership: &mut Membership,
    until_end: bool,
    stop: &CancellationToken,
) -> Result<()> {
    let goal = match until_end {
        true => stop.run_until_cancelled(ends(context)).await.transpose()?,
        false => None,
    };
    loop {
        let opened = stop.run_until_cancelled(open::open(context, until_end)).await.transpose()?;
        let Some((plan, tables)) = opened.flatten() else { return Ok(()) };
        stop.run_until_cancelled(check_ends(context, tables.main.snapshot())).await.transpose()?;
        context.metrics.set_state(State::Running);
        match Ingest::new(context, plan, tables, membership, goal.as_ref())?.run(stop).await? {
            End::Done => return Ok(()),
            End::TableChanged => info!("the table's definition or offsets were changed; going on from them"),
        }
    }
}

/// `--until-end` may leave before it has been given a partition, and must not take a truncated one for a finished one.
async fn check_ends(context: &Context, snapshot: &Snapshot) -> Result<()> {
    let topics = context.cluster.topics(&context.config.topics).await?;
    let ends = context.cluster.offsets(&partitions_of(&topics), Start::Latest).await?;
    let bounds = ends.iter().filter_map(|(of, &end)| Some((of, context.ledger.offset(snapshot, of)?, (0, end))));
    stops::check_bounds(context, bounds)
}

async fn ends(context: &Context) -> Result<Offsets> {
    let topics = context.cluster.topics(&context.config.topics).await?;
    stops::check_topics_exist(context, &topics)?;
    context.cluster.offsets(&partitions_of(&topics), Start::Latest).await
}
