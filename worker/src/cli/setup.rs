//! From the configuration file to pipelines that are wired to the real world.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use itertools::Itertools;
use tracing::{Instrument, Span, error_span};
use url::Url;

use super::Usage;
use crate::budget::Budget;
use crate::config::{Config, PipelineConfig};
use crate::host::Host;
use crate::pipeline::ledger::Ledger;
use crate::pipeline::{Context, implied_key};
use crate::registry::Registry;
use crate::source::{Kafka, matcher};
use crate::table::Store;
use crate::telemetry::{Metrics, Telemetry};

#[derive(clap::Args)]
pub struct ConfigFile {
    /// The configuration, in TOML or YAML
    #[arg(short = 'c', long = "config", value_name = "FILE", default_value = "lakeweir.toml")]
    pub path: PathBuf,
}

pub struct Setup {
    path: PathBuf,
    pub config: Config,
    pub host: Host,
    pub telemetry: Telemetry,
    registry: Option<Arc<Registry>>,
}

impl Setup {
    pub fn load(file: ConfigFile) -> Result<Self> {
        let config = Config::load(&file.path)?;
        crate::allocator::fit_to(crate::budget::limit(&config.worker));
        let host = Host::real();
        let registry =
            config.registry.as_ref().map(|registry| Registry::new(registry, &host)).transpose()?.map(Arc::new);
        Ok(Self { config, path: file.path, host, registry, telemetry: Telemetry::new()? })
    }

    /// All of them, where none is named. `PIPELINE/TOPIC` names one table of a `{topic}` pipeline.
    pub fn pipelines(&self, names: &[String]) -> Result<Vec<PipelineConfig>> {
        let all = &self.config.pipelines;
        let named = |title: &String| {
            let (name, topic) =
                title.split_once('/').map_or((title.as_str(), None), |(name, topic)| (name, Some(topic)));
            match (all.iter().find(|pipeline| pipeline.name == name), topic) {
                (Some(pipeline), None) => Ok(pipeline.clone()),
                (Some(pipeline), Some(topic)) if pipeline.is_template() && takes(pipeline, topic) => {
                    Ok(pipeline.for_topic(topic)?)
                }
                _ => bail!(Usage(format!("there is no pipeline `{title}`; choose among {}", self.names()))),
            }
        };
        if names.is_empty() { Ok(all.clone()) } else { names.iter().unique().map(named).collect() }
    }

    /// One that has one table.
    pub fn pipeline(&self, name: Option<String>) -> Result<PipelineConfig> {
        match self.pipelines(name.as_slice())?.into_iter().exactly_one() {
            Ok(only) if only.is_template() => {
                bail!(Usage(format!("{0} has a table for each topic; name one as {0}/TOPIC", only.name)))
            }
            Ok(only) => Ok(only),
            Err(_) => bail!(Usage(format!("name one of the pipelines: {}", self.names()))),
        }
    }

    /// For a command on one table, with its key known.
    pub async fn open(&self, name: Option<String>) -> Result<(Arc<Context>, Span)> {
        self.open_with(name, async |context| implied_key::settle(context, &mut None).await).await
    }

    pub async fn open_with(
        &self,
        name: Option<String>,
        settle: impl AsyncFnOnce(&Context) -> Result<Option<Context>>,
    ) -> Result<(Arc<Context>, Span)> {
        let (context, span) = self.connect(&self.pipeline(name)?, 1)?;
        let settled = settle(&context).instrument(span.clone()).await?;
        Ok((settled.context("there is no `unique_key`, and no record to take one from yet")?.into(), span))
    }

    pub fn names(&self) -> String {
        self.config
            .pipelines
            .iter()
            .map(|pipeline| format!("{}{}", pipeline.name, if pipeline.is_template() { "/TOPIC" } else { "" }))
            .join(", ")
    }

    pub fn store(&self, url: &Url, metrics: &Metrics) -> Result<Store> {
        Store::open(url, &self.config.storage, &self.host, metrics)
    }

    /// `pipelines` is how many share the process's memory. The span names the pipeline in logs.
    pub fn connect(&self, pipeline: &PipelineConfig, pipelines: usize) -> Result<(Arc<Context>, Span)> {
        let span = error_span!("pipeline", name = pipeline.title());
        let (budget, metrics) = (Budget::new(&self.config.worker, pipelines), self.telemetry.pipeline(&pipeline.name));
        let (table, state) = (self.store(&pipeline.table, &metrics)?, self.store(&pipeline.state_location, &metrics)?);
        let kafka =
            span.in_scope(|| Kafka::connect(&self.config.kafka, &pipeline.name, budget.fetched, &self.host, &metrics))?;
        let context = Context {
            config: pipeline.clone(),
            ledger: Ledger { cluster: self.config.kafka.name.clone() },
            cluster: Arc::new(kafka),
            table,
            state,
            host: self.host.clone(),
            metrics,
            registry: self.registry.clone(),
            budget: if pipeline.is_template() { budget.shared_out() } else { budget },
            selector: self.selector(pipeline)?,
        };
        Ok((Arc::new(context), span))
    }

    fn selector(&self, pipeline: &PipelineConfig) -> Result<String> {
        Ok(shlex::try_join(["-c", &self.path.to_string_lossy(), &pipeline.title()])?)
    }
}

pub fn takes(pipeline: &PipelineConfig, topic: &str) -> bool {
    pipeline.topics.iter().any(|item| matcher(item)(topic))
}
