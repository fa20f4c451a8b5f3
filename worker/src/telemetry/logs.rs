//! Logs, on standard error.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::EnvFilter;

/// `LAKEWEIR_LOG` takes a level or a filter, and overrides `level`.
pub fn start_logging(level: &str) {
    // librdkafka's reports reach the log as ours. The wrapper's own only say that a closed client was closed again.
    let default = || EnvFilter::new(format!("error,rdkafka=off,lakeweir={level}"));
    let filter = EnvFilter::try_from_env("LAKEWEIR_LOG").unwrap_or_else(|_| default());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).log_internal_errors(false);
    logs.with_ansi(stderr().is_terminal()).with_writer(stderr).init();
}
