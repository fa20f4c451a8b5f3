//! The schema registry. A schema's id never changes its meaning, so each is fetched and compiled once.

mod client;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use client::{Client, Refusal};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::OnceCell;

use crate::config::RegistryConfig;
use crate::decode::{Reason, Rejection, Schema, Source, Writer, compile};
use crate::host::Host;
use crate::telemetry::Metrics;

const REQUESTS_AT_ONCE: usize = 8;
const MAX_REFERENCES: usize = 1000;

pub struct Registry {
    client: Client,
    known: Mutex<BTreeMap<u32, Arc<OnceCell<Writer>>>>,
}

/// An answer that is not kept, since the registry may have another later.
enum Miss {
    Absent(Rejection),
    Failed(anyhow::Error),
}

impl Registry {
    pub fn new(config: &RegistryConfig, host: &Host) -> Result<Self> {
        Ok(Self { client: Client::new(config, host)?, known: Mutex::default() })
    }

    /// None unless all are at hand.
    pub fn cached(&self, ids: &BTreeSet<u32>) -> Option<BTreeMap<u32, Writer>> {
        let known = self.known.lock();
        ids.iter().map(|id| Some((*id, known.get(id)?.get()?.clone()))).collect()
    }

    pub async fn writers(&self, ids: &BTreeSet<u32>, metrics: &Metrics) -> Result<BTreeMap<u32, Writer>> {
        let fetches = ids.iter().map(|&id| async move { Ok((id, self.writer(id, metrics).await?)) }).collect_vec();
        stream::iter(fetches).buffer_unordered(REQUESTS_AT_ONCE).try_collect().await
    }

    /// The newest schema of a topic's values, where its subject has the usual name and may be read.
    pub async fn latest(&self, topic: &str, metrics: &Metrics) -> Result<Option<Arc<Schema>>> {
        let subject = format!("{topic}-value");
        let answer = match self.client.get(&["subjects", &subject, "versions", "latest"], None, metrics).await {
            Err(error) if error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.status != 401) => None,
            answer => answer?,
        };
        match answer.and_then(|answer| u32::try_from(answer["id"].as_u64()?).ok()) {
            Some(id) => Ok(self.writer(id, metrics).await?.ok()),
            None => Ok(None),
        }
    }

    async fn writer(&self, id: u32, metrics: &Metrics) -> Result<Writer> {
        let cell = self.known.lock().entry(id).or_default().clone();
        match cell.get_or_try_init(|| self.fetch(id, metrics)).await {
            Ok(writer) => Ok(writer.clone()),
            Err(Miss::Failed(error)) => Err(error),
            Err(Miss::Absent(rejection)) => {
                self.known.lock().remove(&id);
                Ok(Err(rejection))
            }
        }
    }

    async fn fetch(&self, id: u32, metrics: &Metrics) -> Result<Writer, Miss> {
        let rejection = |reason, problem: &str| Rejection {
            reason,
            error: format!("written with the schema {id}, {problem}; mend that, and run `lakeweir replay`"),
        };
        let absent = |problem: &str| Miss::Absent(rejection(Reason::UnknownSchema, problem));
        let answer = match i32::try_from(id) {
            Ok(id) => {
                self.client.get(&["schemas", "ids", &id.to_string()], None, metrics).await.map_err(Miss::Failed)?
            }
            Err(_) => None,
        };
        let root = answer.ok_or_else(|| absent("which the registry does not know"))?;
        let schema_type = root["schemaType"].as_str().unwrap_or("AVRO").to_owned();

        // Depth first, so that each schema follows those that it refers to.
        let (mut sources, mut seen) = (Vec::new(), BTreeSet::new());
        let mut path: Vec<(String, Value, usize)> = vec![(format!("schema-{id}.proto"), root, 0)];
        while let Some((name, answer, next)) = path.pop() {
            let reference = answer["references"][next].clone();
            let Some((other, subject)) = reference["name"].as_str().zip(reference["subject"].as_str()) else {
                sources.push(Source { name, text: answer["schema"].as_str().unwrap_or_default().into() });
                continue;
            };
            path.push((name, answer, next + 1));
            if seen.len() < MAX_REFERENCES && seen.insert(other.to_owned()) {
                let version = Some(reference["version"].to_string()).filter(|version| version != "-1");
                let place = ["subjects", subject, "versions", version.as_deref().unwrap_or("latest")];
                let answer = self.client.get(&place, Some("deleted=true"), metrics).await.map_err(Miss::Failed)?;
                let gone = || absent(&format!("whose reference {other:?} the registry lacks"));
                path.push((other.into(), answer.ok_or_else(gone)?, 0));
            }
        }
        let compiled = tokio::task::block_in_place(|| compile(&schema_type, &sources));
        Ok(compiled
            .map(Arc::new)
            .map_err(|fault| rejection(Reason::InvalidSchema, &format!("which cannot be used: {fault}"))))
    }
}
