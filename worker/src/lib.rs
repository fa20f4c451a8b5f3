//! Keeps Delta Lake tables in step with Kafka topics.
