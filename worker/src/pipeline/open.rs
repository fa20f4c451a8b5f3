//! Makes the table ready for the first batch: creates or widens it, and stores where reading starts.

use std::time::Duration;

use anyhow::{Context as _, Result};
use arrow::datatypes::Fields;
use itertools::Itertools;
use tracing::{info, warn};

use super::claim::{claim, first_offsets};
use super::columns::KafkaColumn;
use super::plan::{Plan, Source};
use super::shape::shape;
use super::{Context, sample, stops};
use crate::config::{PipelineConfig, to_ddl};
use crate::host::Host;
use crate::outbox::Tables;
use crate::source::Offsets;
use crate::table::{Outcome, Snapshot, Table};
use crate::telemetry::State;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);

/// Finds the faults that show without a connection.
pub fn check(config: &PipelineConfig, host: &Host) -> Result<()> {
    let Some(message) = &config.schema else { return Ok(()) };
    let (_, definition) = shape(config, message, &Snapshot::absent(), host)?;
    Plan::new(config, message, definition, 0).map(drop)
}

/// None where `until_end` finds neither a schema nor a record.
pub async fn open(context: &Context, until_end: bool) -> Result<Option<(Plan, Tables)>> {
    let Context { config, host, .. } = context;
    context.table.check_conditional_puts().await?;
    context.state.check_conditional_puts().await?;
    let mut tables = Tables::open(&context.table, &context.state).await?;
    let (mut resolved, mut attempt) = (None, 0);
    loop {
        let message = match &config.schema {
            Some(schema) => Some(schema.clone()),
            None => stored_or_inferred(context, &tables.main, &mut resolved).await?,
        };
        match message {
            Some(message) => {
                let snapshot = tables.main.snapshot();
                let shaped = shape(config, &message, snapshot, host);
                let (mut draft, definition) = shaped.with_context(|| format!("cannot write to {}", config.table))?;
                let plan = Plan::new(config, &message, definition, host.random())?;
                stops::check_table(context, &tables)?;
                let topics = context.cluster.topics(&config.topics).await?;
                draft.txns = claim(context, snapshot, &topics, resolved.as_ref()).await?;
                if draft.is_empty() {
                    warn_of_unfilled_columns(&plan);
                    return Ok(Some((plan, tables)));
                }
                let creates = !snapshot.exists();
                match tables.main.commit(draft).await? {
                    Outcome::Landed if creates => info!("created {}", config.table),
                    Outcome::Landed => {}
                    Outcome::Lost | Outcome::Unknown => tables.main.give_way(attempt).await,
                }
                attempt += 1;
            }
            None if until_end => {
                warn!(
                    "no table was created, and `start` was not stored: there is no `schema`, and no record to infer one from"
                );
                return Ok(None);
            }
            None => {
                context.metrics.set_state(State::Waiting);
                tokio::time::sleep(SAMPLE_INTERVAL).await;
            }
        }
        tables.catch_up().await?;
    }
}

async fn stored_or_inferred(
    context: &Context,
    table: &Table,
    resolved: &mut Option<Offsets>,
) -> Result<Option<Fields>> {
    if table.snapshot().exists() {
        let fields = table.definition()?.fields;
        return Ok(Some(fields.iter().filter(|field| KafkaColumn::named(field.name()).is_none()).cloned().collect()));
    }
    let topics = context.cluster.topics(&context.config.topics).await?;
    let starts = first_offsets(context, table.snapshot(), &topics, resolved.as_ref()).await?;
    let fields = sample::infer(context, &starts).await?;
    match &fields {
        Some(fields) => info!("inferred from the records at hand; to pin it, set schema = {:?}", to_ddl(fields)),
        None if resolved.is_none() => {
            info!("waiting for a record in {} to infer the schema from", context.config.topics.join(", "))
        }
        None => {}
    }
    resolved.get_or_insert(starts);
    Ok(fields)
}

fn warn_of_unfilled_columns(plan: &Plan) {
    let unfilled = plan
        .sources
        .iter()
        .positions(|source| *source == Source::Nothing)
        .map(|column| plan.name_of(column))
        .collect_vec();
    if !unfilled.is_empty() {
        warn!(
            "`schema` lacks the table's columns {unfilled:?}, so they are null in every row that is added or updated"
        );
    }
}
