//! Sets up librdkafka's clients, and passes on what they report.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientConfig, ClientContext, TopicPartitionList};
use tokio::sync::watch;
use tracing::{Span, debug, warn};

use crate::config::KafkaConfig;
use crate::source::Partition;

/// A client that cannot connect reports it many times a second.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

pub type Client = BaseConsumer<Context>;

/// Gives librdkafka's reason where it would not take the property.
pub fn check_property(key: &str, value: &str) -> Result<(), String> {
    match ClientConfig::new().set(key, value).create_native_config() {
        Ok(_) => Ok(()),
        Err(KafkaError::ClientConfig(_, reason, ..)) => Err(reason),
        Err(_) => Err("holds a NUL character".into()),
    }
}

pub struct Settings {
    pub brokers: String,
    group: String,
    shared: ClientConfig,
}

impl Settings {
    pub fn new(config: &KafkaConfig, pipeline: &str, fetched_bytes: usize) -> Self {
        // A response is inflated whole before the queue's limit counts it, and JSON can grow fortyfold.
        let response_bytes = (fetched_bytes / 16).max(128 << 10).to_string();
        let mut shared = ClientConfig::new();
        if !config.properties.contains_key("message.max.bytes") && !config.properties.contains_key("fetch.max.bytes") {
            shared.set("fetch.max.bytes", &response_bytes).set("message.max.bytes", &response_bytes);
        }
        shared
            .set("client.id", "lakeweir")
            .set("session.timeout.ms", "10000")
            .set("heartbeat.interval.ms", "1000")
            .set("topic.metadata.refresh.interval.ms", "10000")
            .set("reconnect.backoff.max.ms", "2000")
            .set("fetch.wait.max.ms", "100")
            .set("fetch.queue.backoff.ms", "10")
            .set("queued.max.messages.kbytes", (fetched_bytes / 1024).to_string())
            .set("queued.min.messages", (fetched_bytes / 512).to_string())
            .set("enable.metrics.push", "false");
        for (key, value) in &config.properties {
            shared.set(key, value.expose());
        }
        shared
            .set("bootstrap.servers", &config.brokers)
            .set("enable.auto.commit", "false")
            .set("enable.auto.offset.store", "false")
            .set("auto.offset.reset", "error")
            .set("isolation.level", "read_committed")
            .set("enable.partition.eof", "true")
            .set("allow.auto.create.topics", "false")
            .set("partition.assignment.strategy", "cooperative-sticky")
            .set_log_level(if config.properties.contains_key("debug") {
                RDKafkaLogLevel::Debug
            } else {
                RDKafkaLogLevel::Warning
            });
        Self { brokers: config.brokers.clone(), group: format!("{}.{pipeline}", config.group_id), shared }
    }

    pub fn for_questions(&self) -> Result<Client> {
        create(self.shared.clone().remove("group.instance.id"), watch::Sender::default())
    }

    /// It never subscribes, but librdkafka assigns partitions only to a client that names a group.
    pub fn for_reading(&self) -> Result<Client> {
        create(self.shared.clone().remove("group.instance.id").set("group.id", &self.group), watch::Sender::default())
    }

    pub fn for_membership(&self, assigned: watch::Sender<BTreeSet<Partition>>) -> Result<Client> {
        create(self.shared.clone().set("group.id", &self.group), assigned)
    }
}

fn create(config: &ClientConfig, assigned: watch::Sender<BTreeSet<Partition>>) -> Result<Client> {
    let context =
        Context { span: Span::current(), last_complaint: Mutex::new(None), assigned, informant: Mutex::new(None) };
    config.create_with_context(context).context("cannot set up the Kafka client from kafka.properties")
}

pub struct Context {
    span: Span,
    last_complaint: Mutex<Option<Instant>>,
    assigned: watch::Sender<BTreeSet<Partition>>,
    /// The broker that answered the last request of the admin API.
    pub informant: Mutex<Option<i32>>,
}

impl Context {
    pub fn complain(&self, reason: &str) {
        let mut last = self.last_complaint.lock();
        if last.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL) {
            *last = Some(Instant::now());
            warn!(parent: &self.span, "Kafka: {}; retrying", without_quotation(reason));
        }
    }
}

/// librdkafka quotes the rest of a `sasl.oauthbearer.config` that it cannot read, and that may be a secret.
fn without_quotation(report: &str) -> &str {
    report.split_once(" beginning at: ").map_or(report, |(before, _)| before)
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        debug!(parent: &self.span, "librdkafka {facility}: {}", without_quotation(message));
    }

    fn error(&self, _: KafkaError, reason: &str) {
        self.complain(reason);
    }
}

impl ConsumerContext for Context {
    /// Notes the change, and gives librdkafka nothing to fetch.
    fn rebalance(&self, client: &Client, event: RDKafkaRespErr, list: &mut TopicPartitionList) {
        let elements = list.elements();
        let changed = elements.iter().map(|element| Partition::new(element.topic(), element.partition()));
        let nothing = TopicPartitionList::new();
        let acknowledged = if event == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            self.assigned.send_modify(|assigned| assigned.extend(changed));
            client.incremental_assign(&nothing)
        } else {
            let revoked: BTreeSet<_> = changed.collect();
            self.assigned.send_modify(|assigned| assigned.retain(|partition| !revoked.contains(partition)));
            client.incremental_unassign(&nothing)
        };
        if let Err(error) = acknowledged {
            debug!(parent: &self.span, "cannot acknowledge a rebalance: {error}");
        }
    }
}

/// Leaves the group, if the client is in one, more promptly than dropping it does.
pub fn close(client: Client) {
    if client.close_queue().is_ok() {
        while !client.closed() {
            client.poll(Duration::from_millis(1));
        }
    }
}
