//! The real binary on librdkafka's embedded broker. These tests need nothing installed.
#![cfg(test)]

mod commands;
mod demo;
mod run;
mod stage;
