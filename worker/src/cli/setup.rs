//! From the configuration file to pipelines that are wired to the real world.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use itertools::Itertools;
use tracing::{Span, error_span};
use url::Url;

use super::Usage;
use crate::budget::Budget;
use crate::config::{Config, PipelineConfig};
use crate::host::Host;
use crate::pipeline::Context;
use crate::pipeline::ledger::Ledger;
use crate::source::Kafka;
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
}

impl Setup {
    pub fn load(file: ConfigFile) -> Result<Self> {
        let config = Config::load(&file.path)?;
        crate::allocator::fit_to(crate::budget::limit(&config.worker));
        Ok(Self { config, path: file.path, host: Host::real(), telemetry: Telemetry::new()? })
    }

    /// All of them, where none is named.
    pub fn pipelines(&self, names: &[String]) -> Result<Vec<&PipelineConfig>> {
        let all = &self.config.pipelines;
        if let Some(unknown) = names.iter().find(|name| all.iter().all(|pipeline| pipeline.name != **name)) {
            bail!(Usage(format!("there is no pipeline `{unknown}`; choose among {}", self.names())));
        }
        Ok(all.iter().filter(|pipeline| names.is_empty() || names.contains(&pipeline.name)).collect())
    }

    pub fn pipeline(&self, name: Option<String>) -> Result<&PipelineConfig> {
        match self.pipelines(name.as_slice())?[..] {
            [only] => Ok(only),
            _ => bail!(Usage(format!("name one of the pipelines: {}", self.names()))),
        }
    }

    pub fn names(&self) -> String {
        self.config.pipelines.iter().map(|pipeline| &pipeline.name).join(", ")
    }

    pub fn store(&self, url: &Url, metrics: &Metrics) -> Result<Store> {
        Store::open(url, &self.config.storage, &self.host, metrics)
    }

    /// `pipelines` is how many share the process's memory. The span names the pipeline in logs.
    pub fn connect(&self, pipeline: &PipelineConfig, pipelines: usize) -> Result<(Arc<Context>, Span)> {
        let span = error_span!("pipeline", name = pipeline.name);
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
            budget,
            selector: self.selector(pipeline)?,
        };
        Ok((Arc::new(context), span))
    }

    fn selector(&self, pipeline: &PipelineConfig) -> Result<String> {
        Ok(shlex::try_join(["-c", &self.path.to_string_lossy(), &pipeline.name])?)
    }
}
