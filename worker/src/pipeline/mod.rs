//! Wires the stages of one pipeline together, and owns its start, its retries and its end.

pub mod batch;
mod binding;
pub mod bounds;
pub mod claim;
pub mod columns;
pub mod committer;
mod compose;
mod context;
mod cursor;
mod data_files;
mod ingest;
pub mod input;
pub mod ledger;
pub mod open;
pub mod plan;
pub mod prepare;
pub mod reposition;
mod rows;
mod sample;
mod screen;
pub mod shape;
mod stage;
pub mod stops;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
pub use context::Context;
use ingest::{End, Ingest};
pub use open::check;
use plan::Plan;
pub use stops::{check_state, check_upheaval, explain};
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::config::Start;
use crate::outbox::Tables;
use crate::source::{Membership, Offsets, partitions_of};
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
    let ingestion = async {
        let goal = match until_end {
            true => stop.run_until_cancelled(ends(context)).await.transpose()?,
            false => None,
        };
        let mut id = None;
        loop {
            let Some(opened) = stop.run_until_cancelled(open(context, until_end, id.as_deref())).await else {
                return Ok(End::Interrupted);
            };
            let Some((plan, tables)) = opened? else { return Ok(End::Done) };
            id = Some(tables.main.snapshot().metadata.id.clone());
            context.metrics.set_state(State::Running);
            match Ingest::new(context, plan, tables, membership, goal.as_ref())?.run(stop).await? {
                End::TableChanged => info!("the table's definition or offsets were changed; going on from them"),
                end => return anyhow::Ok(end),
            }
        }
    };
    let is_unfinished = matches!(ingestion.await?, End::Interrupted) && until_end;
    ensure!(!is_unfinished, "it was told to leave before it had reached the end; what it had read is committed");
    Ok(())
}

async fn open(context: &Context, until_end: bool, id: Option<&str>) -> Result<Option<(Plan, Tables)>> {
    let opened = open::open(context, until_end, id).await?;
    // `--until-end` may leave before it has been given a partition, and must not take a truncated one for finished.
    if let Some((_, tables)) = &opened {
        bounds::check_all(context, tables.main.snapshot(), &Offsets::new()).await?;
    }
    Ok(opened)
}

async fn ends(context: &Context) -> Result<Offsets> {
    let topics = context.cluster.topics(&context.config.topics).await?;
    stops::check_topics_exist(context, &topics)?;
    context.cluster.offsets(&partitions_of(&topics), Start::Latest).await
}
