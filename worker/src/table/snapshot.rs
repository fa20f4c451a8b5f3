//! The state of a table at one version.

use std::collections::BTreeMap;
use std::sync::Arc;

use percent_encoding::percent_decode_str;

use super::action::{Action, Add, Metadata, Protocol, Remove, Txn, Vector, Version};

#[derive(Clone, Debug)]
pub struct Snapshot {
    /// -1 where the table does not exist.
    pub version: Version,
    pub protocol: Protocol,
    pub metadata: Metadata,
    /// The live files, by [`file_name`].
    pub files: BTreeMap<String, Arc<Add>>,
    pub txns: BTreeMap<String, Txn>,
    /// By file name and vector id. Only checkpoints and vacuum need these, so only they load them.
    pub tombstones: Option<BTreeMap<(String, String), Remove>>,
}

/// Writers differ in what they escape, so files are told apart by their decoded paths.
pub fn file_name(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().into_owned()
}

impl Snapshot {
    pub fn absent() -> Self {
        Self {
            version: -1,
            protocol: Protocol::default(),
            metadata: Metadata::default(),
            files: BTreeMap::new(),
            txns: BTreeMap::new(),
            tombstones: None,
        }
    }

    /// Of the live files.
    pub fn adds(&self) -> Vec<Arc<Add>> {
        self.files.values().cloned().collect()
    }

    /// What empties the table.
    pub fn removals(&self, now_ms: i64) -> Vec<Remove> {
        self.files.values().map(|add| add.removal(now_ms, true)).collect()
    }

    pub fn exists(&self) -> bool {
        self.version >= 0
    }

    pub fn txn(&self, app_id: &str) -> Option<i64> {
        self.txns.get(app_id).map(|txn| txn.version)
    }

    /// The rest of each id that starts with `prefix`, and its value.
    pub fn txns_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, i64)> {
        let from_prefix = self.txns.range(prefix.to_owned()..);
        from_prefix.map_while(move |(id, txn)| Some((id.strip_prefix(prefix)?, txn.version)))
    }

    /// Applies actions of one version, in any order, and reports the name of each file that they touch.
    pub fn apply(&mut self, version: Version, actions: Vec<Action>, mut touched: impl FnMut(&str)) {
        self.version = version;
        for action in actions {
            if let Some(protocol) = action.protocol {
                self.protocol = protocol;
            }
            if let Some(metadata) = action.meta_data {
                self.metadata = metadata;
            }
            if let Some(txn) = action.txn {
                self.txns.insert(txn.app_id.clone(), txn);
            }
            if let Some(remove) = action.remove {
                let (name, vector) = (file_name(&remove.path), Vector::id(remove.deletion_vector.as_ref()));
                if self.files.get(&name).is_some_and(|add| Vector::id(add.deletion_vector.as_ref()) == vector) {
                    self.files.remove(&name);
                    touched(&name);
                }
                if let Some(tombstones) = &mut self.tombstones {
                    tombstones.insert((name, vector), remove);
                }
            }
            if let Some(add) = action.add {
                let name = file_name(&add.path);
                if let Some(tombstones) = &mut self.tombstones {
                    tombstones.remove(&(name.clone(), Vector::id(add.deletion_vector.as_ref())));
                }
                touched(&name);
                self.files.insert(name, add);
            }
        }
    }
}
