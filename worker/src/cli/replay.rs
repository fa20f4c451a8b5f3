//! `lakeweir replay`.

use anyhow::Result;
use itertools::Itertools;
use tracing::Instrument;

use super::consent::Consent;
use super::output::Output;
use super::progress;
use super::setup::{ConfigFile, Setup};
use crate::pipeline::explain;
use crate::repair::{Replayed, replay};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigFile,
    /// Needed where the file has several
    pipeline: Option<String>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: Output,
}

pub async fn execute(arguments: Arguments) -> Result<()> {
    let Arguments { config, pipeline, consent, output } = arguments;
    let setup = Setup::load(config)?;
    let (context, span) = setup.connect(setup.pipeline(pipeline)?, 1)?;
    let work = async {
        let Replayed { passed, failed, first_error, .. } =
            replay(&context, false, &progress::bar("dead letters")).await?;
        eprintln!("{passed} dead letters pass now. Each will be applied once, and then removed.");
        if let Some(error) = first_error {
            eprintln!("{failed} still fail, and are kept. The first: {error}");
        }
        eprintln!("The offsets are kept, and nothing is read from the topics.");
        if !consent.is_given()? {
            return Ok(());
        }
        let done = replay(&context, true, &progress::bar("dead letters")).await?;
        let outcomes = done.tally.counts().map(|(outcome, count)| (outcome.into(), count));
        output
            .print_counts(&[("replayed", done.passed), ("kept", done.failed)].into_iter().chain(outcomes).collect_vec())
    };
    work.instrument(span).await.map_err(|error| explain(&context, error))
}
