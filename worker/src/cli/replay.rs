//! `lakeweir replay`.

use anyhow::Result;
use itertools::Itertools;
use tracing::Instrument;

use super::arguments::OneTable;
use super::consent::Consent;
use super::output::Output;
use super::progress;
use super::setup::Setup;
use crate::pipeline::explain;
use crate::prose::counted;
use crate::repair::{Replayed, replay};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    table: OneTable,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: Output,
}

pub async fn execute(arguments: Arguments) -> Result<()> {
    let Arguments { table, consent, output } = arguments;
    let setup = Setup::load(&table.config.path)?;
    let (context, span) = setup.open(table.pipeline).await?;
    let work = async {
        let Replayed { passed, failed, first_error, .. } =
            replay(&context, false, &progress::bar("dead letters")).await?;
        eprintln!("{} now.", counted(passed, "dead letter passes", "dead letters pass"));
        if let Some(error) = first_error {
            eprintln!("{} kept. The first: {error}", counted(failed, "still fails, and is", "still fail, and are"));
        }
        eprintln!("Each that passes will be applied once, and then removed.");
        eprintln!("The offsets are kept, and nothing is read from the topics.");
        if !(if passed == 0 { consent.without_asking() } else { consent }).is_given()? {
            return Ok(());
        }
        let done = replay(&context, true, &progress::bar("dead letters")).await?;
        let outcomes = done.tally.counts().map(|(outcome, count)| (outcome.into(), count));
        output
            .print_counts(&[("replayed", done.passed), ("kept", done.failed)].into_iter().chain(outcomes).collect_vec())
    };
    work.instrument(span).await.map_err(|error| explain(&context, error))
}
