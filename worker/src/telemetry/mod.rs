//! What operators see: metrics, probes and logs.

mod http;
mod logs;
mod metrics;

pub use http::serve;
pub use logs::start_logging;
pub use metrics::{Metrics, Stage, State, Telemetry};
