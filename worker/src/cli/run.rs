//! `lakeweir run`.

use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use itertools::Itertools;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error, info};

use super::Usage;
use super::arguments::ConfigFile;
use super::setup::Setup;
use crate::{budget, pipeline, telemetry};

/// Just inside the 30 seconds that Kubernetes grants by default.
const GRACE: Duration = Duration::from_secs(25);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigFile,
    /// The pipelines to run [default: all]
    pipeline: Vec<String>,
    /// Leave once the tables hold all that the topics hold now
    #[arg(long)]
    until_end: bool,
}

pub async fn execute(arguments: Arguments) -> Result<()> {
    let signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let setup = Setup::load(&arguments.config.path)?;
    let pipelines = setup.pipelines(&arguments.pipeline)?;
    if let Some(one) = pipelines.iter().find(|pipeline| pipeline.is_from_template) {
        bail!(Usage(format!("the tables of {0} run together; name {0} alone", one.name)));
    }
    pipelines.iter().try_for_each(|config| pipeline::check(config, &setup.host))?;
    let contexts: Vec<_> = pipelines.iter().map(|config| setup.connect(config, pipelines.len())).try_collect()?;
    if let Some(address) = setup.config.http {
        telemetry::serve(address, setup.telemetry.clone(), budget::limit(&setup.config.worker)).await?;
    }

    let (stop, mut running) = (CancellationToken::new(), JoinSet::new());
    for (context, span) in contexts {
        let name = context.config.name.clone();
        let run = pipeline::run(context, arguments.until_end, stop.clone()).instrument(span);
        running
            .spawn(async move { run.await.map_err(|error| error.context(format!("the pipeline {name} has stopped"))) });
    }
    supervise(running, &stop, signals, arguments.until_end).await
}

/// Waits for all the pipelines to end. A first signal tells them to, and a second does not wait.
async fn supervise(
    mut running: JoinSet<Result<()>>,
    stop: &CancellationToken,
    signals: [Signal; 2],
    until_end: bool,
) -> Result<()> {
    let [mut terminate, mut interrupt] = signals;
    let out_of_grace = async {
        stop.cancelled().await;
        tokio::time::sleep(GRACE).await;
    };
    let mut out_of_grace = std::pin::pin!(out_of_grace);
    let mut failure: Option<Error> = None;
    loop {
        let signalled = async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        };
        tokio::select! {
            ended = running.join_next() => match ended.map(|ended| ended?) {
                None => return failure.map_or(Ok(()), Err),
                Some(Ok(())) => {}
                Some(Err(error)) if running.is_empty() => failure = Some(error),
                Some(Err(error)) => {
                    error!("{error:#}");
                    failure = Some(anyhow!("a pipeline has stopped; the log above says why"));
                }
            },
            () = signalled => {
                if stop.is_cancelled() {
                    bail!("left at the second signal; what was not committed will be read again");
                }
                info!("committing what has been read, and leaving");
                stop.cancel();
                failure = failure.filter(|_| until_end);
            }
            () = &mut out_of_grace => bail!("the last commit took too long; what was not committed will be read again"),
        }
    }
}
