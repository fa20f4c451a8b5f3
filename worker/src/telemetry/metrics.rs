//! The Prometheus metrics. No label carries the content of a record.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use prometheus::{
    Counter, CounterVec, Gauge, GaugeVec, Histogram, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec,
    Registry, TextEncoder, exponential_buckets, histogram_opts, opts,
};
use strum::{IntoStaticStr, VariantArray};

use crate::source::Partition;
use crate::strategy::{Outcome, Tally};

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Starting,
    Running,
    /// For a broker, a store or a registry.
    Waiting,
    Stopped,
}

#[derive(Clone, Copy, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    Decode,
    Index,
    Resolve,
    Write,
    Commit,
    Maintenance,
}

struct Families {
    records: IntCounterVec,
    late_records: IntCounterVec,
    unknown_fields: IntCounterVec,
    lag_records: IntGaugeVec,
    lag_seconds: GaugeVec,
    last_commit: GaugeVec,
    state: IntGaugeVec,
    stage_seconds: CounterVec,
    retries: IntCounterVec,
    commit_duration: HistogramVec,
    written_bytes: IntCounterVec,
    index_bytes: IntGaugeVec,
}

/// The metrics of the process.
#[derive(Clone)]
pub struct Telemetry {
    registry: Registry,
    families: Arc<Families>,
    pipelines: Arc<Mutex<Vec<Metrics>>>,
}

impl Telemetry {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        macro_rules! family {
            ($options:expr $(, $label:literal)*) => {{
                let family = prometheus::core::MetricVec::clone(&$options(&["pipeline", "topic" $(, $label)*])?);
                registry.register(Box::new(family.clone()))?;
                family
            }};
        }
        let counter = |name, help| move |labels| IntCounterVec::new(opts!(name, help), labels);
        let gauge = |name, help| move |labels| IntGaugeVec::new(opts!(name, help), labels);
        let seconds = |name, help| move |labels| GaugeVec::new(opts!(name, help), labels);
        let seconds_total = |name, help| move |labels| CounterVec::new(opts!(name, help), labels);
        let histogram = |name: &'static str, help: &'static str| {
            move |labels| HistogramVec::new(histogram_opts!(name, help, exponential_buckets(0.005, 2.0, 16)?), labels)
        };
        let families = Families {
            records: family!(counter("lakeweir_records_total", "Records whose commit has landed."), "outcome"),
            late_records: family!(counter("lakeweir_late_records_total", "Records later than the lookback.")),
            unknown_fields: family!(counter("lakeweir_unknown_fields_total", "Fields left out for want of a column.")),
            lag_records: family!(gauge("lakeweir_lag_records", "Offsets not yet in the table."), "partition"),
            lag_seconds: family!(seconds("lakeweir_lag_seconds", "Age of the oldest record not yet in the table.")),
            last_commit: family!(seconds("lakeweir_last_commit_timestamp_seconds", "When a batch last landed.")),
            state: family!(gauge("lakeweir_pipeline_state", "1 for the state that the pipeline is in."), "state"),
            stage_seconds: family!(seconds_total("lakeweir_stage_seconds_total", "Time spent in each stage."), "stage"),
            retries: family!(counter("lakeweir_retries_total", "Requests that had to be repeated."), "dependency"),
            commit_duration: family!(histogram("lakeweir_commit_duration_seconds", "From a full batch to its commit.")),
            written_bytes: family!(counter("lakeweir_written_bytes_total", "Bytes sent to the store.")),
            index_bytes: family!(gauge("lakeweir_index_bytes", "Memory that the key index holds.")),
        };
        Ok(Self { registry, families: Arc::new(families), pipelines: Arc::default() })
    }

    pub fn pipeline(&self, name: &str) -> Metrics {
        let metrics = Metrics::new(&self.families, name, "");
        self.pipelines.lock().push(metrics.clone());
        metrics
    }

    pub fn render(&self) -> prometheus::Result<String> {
        let mut families = self.registry.gather();
        for metric in families.iter_mut().flat_map(|family| family.mut_metric()) {
            let labels = metric.take_label().into_iter().filter(|label| !label.value().is_empty()).collect();
            metric.set_label(labels);
        }
        TextEncoder::new().encode_to_string(&families)
    }

    pub fn is_ready(&self) -> bool {
        self.pipelines.lock().iter().all(|metrics| metrics.condition.lock().state != State::Starting)
    }
}

/// The metrics of one pipeline.
#[derive(Clone)]
pub struct Metrics(Arc<PipelineMetrics>);

pub struct PipelineMetrics {
    name: String,
    /// Empty, except for a table of a `{topic}` pipeline.
    topic: String,
    families: Arc<Families>,
    condition: Mutex<Condition>,
    pub late_records: IntCounter,
    pub unknown_fields: IntCounter,
    pub lag_seconds: Gauge,
    pub last_commit: Gauge,
    pub commit_duration: Histogram,
    pub written_bytes: IntCounter,
    pub index_bytes: IntGauge,
}

struct Condition {
    state: State,
    outages: usize,
}

impl Deref for Metrics {
    type Target = PipelineMetrics;

    fn deref(&self) -> &PipelineMetrics {
        &self.0
    }
}

impl Metrics {
    fn new(all: &Arc<Families>, name: &str, topic: &str) -> Self {
        let metrics = Metrics(Arc::new(PipelineMetrics {
            name: name.into(),
            topic: topic.into(),
            families: all.clone(),
            condition: Mutex::new(Condition { state: State::Starting, outages: 0 }),
            late_records: all.late_records.with_label_values(&[name, topic]),
            unknown_fields: all.unknown_fields.with_label_values(&[name, topic]),
            lag_seconds: all.lag_seconds.with_label_values(&[name, topic]),
            last_commit: all.last_commit.with_label_values(&[name, topic]),
            commit_duration: all.commit_duration.with_label_values(&[name, topic]),
            written_bytes: all.written_bytes.with_label_values(&[name, topic]),
            index_bytes: all.index_bytes.with_label_values(&[name, topic]),
        }));
        // A series that starts at zero lets `rate` see its first step.
        metrics.count(&Tally::default());
        metrics.set_state(State::Starting);
        Stage::VARIANTS.iter().for_each(|&stage| drop(metrics.stage_counter(stage)));
        ["kafka", "store", "registry", "commit"].iter().for_each(|dependency| drop(metrics.retries(dependency)));
        metrics
    }

    /// Those of one table of a `{topic}` pipeline. Readiness does not wait for it.
    pub fn for_topic(&self, topic: &str) -> Self {
        Self::new(&self.families, &self.name, topic)
    }

    pub fn count(&self, tally: &Tally) {
        Outcome::VARIANTS.iter().for_each(|&outcome| self.records(outcome).inc_by(tally[outcome]));
    }

    pub fn records(&self, outcome: Outcome) -> IntCounter {
        self.families.records.with_label_values(&[self.name.as_str(), &self.topic, outcome.into()])
    }

    pub fn retries(&self, dependency: &str) -> IntCounter {
        self.families.retries.with_label_values(&[self.name.as_str(), &self.topic, dependency])
    }

    /// None for a partition that this worker no longer reads.
    pub fn set_lag(&self, partition: &Partition, records: Option<i64>) {
        let labels = [self.name.as_str(), &partition.topic, &partition.number.to_string()];
        match records {
            Some(records) => self.families.lag_records.with_label_values(&labels).set(records),
            None => drop(self.families.lag_records.remove_label_values(&labels)),
        }
    }

    pub fn set_state(&self, state: State) {
        self.change(|condition| condition.state = state);
    }

    /// Counts a retry. The pipeline is waiting for as long as the result lives.
    pub fn retry(&self, dependency: &str) -> Outage {
        self.retries(dependency).inc();
        self.change(|condition| condition.outages += 1);
        Outage(self.clone())
    }

    /// The stage lasts for as long as the result lives.
    pub fn time(&self, stage: Stage) -> Stopwatch {
        Stopwatch(self.stage_counter(stage), Instant::now())
    }

    fn stage_counter(&self, stage: Stage) -> Counter {
        self.families.stage_seconds.with_label_values(&[self.name.as_str(), &self.topic, stage.into()])
    }

    fn change(&self, change: impl FnOnce(&mut Condition)) {
        let mut condition = self.condition.lock();
        change(&mut condition);
        let is_waiting = condition.outages > 0 && condition.state != State::Stopped;
        let shown = if is_waiting { State::Waiting } else { condition.state };
        for state in State::VARIANTS {
            self.families
                .state
                .with_label_values(&[self.name.as_str(), &self.topic, state.into()])
                .set((*state == shown).into());
        }
    }
}

pub struct Outage(Metrics);

impl Drop for Outage {
    fn drop(&mut self) {
        self.0.change(|condition| condition.outages -= 1);
    }
}

pub struct Stopwatch(Counter, Instant);

impl Drop for Stopwatch {
    fn drop(&mut self) {
        self.0.inc_by(self.1.elapsed().as_secs_f64());
    }
}
