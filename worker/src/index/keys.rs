//! The hashed keys and the versions of a chunk's rows.

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::SchemaRef;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::encoding::{Encoder, is_narrow};
use super::files::Place;
use super::run::{Hash, Run};
use crate::strategy::Change;

/// Which columns of a table are indexed, and how.
#[derive(Clone)]
pub struct Layout {
    pub rows: SchemaRef,
    pub key: Vec<usize>,
    /// `order_by`, or the event time for `dedup` with a lookback.
    pub version: Vec<usize>,
    /// The partition columns that are part of the key. A file counts only for keys that share its values.
    pub partition_key: Vec<usize>,
    /// For `dedup`, in microseconds. A file counts only for records this close to its event times.
    pub lookback: Option<u64>,
    /// The column `_kafka_partition`, under `keys_stay_in_partition`.
    pub kafka_partition: Option<usize>,
    /// Remembered deletes count only if they were written under these settings.
    pub settings: i64,
    /// Chosen by chance at each start, so that no input can be made to collide.
    pub seed: u64,
}

impl Layout {
    pub fn has_versions(&self) -> bool {
        !self.version.is_empty()
    }

    pub(super) fn hash(&self, key: &[u8]) -> Hash {
        let hash = xxh3_128_with_seed(key, self.seed);
        [(hash >> 64) as u64, hash as u64]
    }

    pub(super) fn new_run(&self) -> Run {
        Run::new(self.is_wide())
    }

    fn is_wide(&self) -> bool {
        self.version.len() > 1 || self.version.iter().any(|&column| !is_narrow(self.rows.field(column).data_type()))
    }

    /// Gives `take` the number, the hash and the version of each row that `wanted` passes.
    pub(super) fn for_each(
        &self,
        (keys, versions): (&Encoder, &Encoder),
        wanted: impl Iterator<Item = usize>,
        mut take: impl FnMut(usize, Hash, &[u8]),
    ) {
        let (is_wide, mut bytes) = (self.is_wide(), Vec::new());
        for row in wanted {
            keys.encode(row, &mut bytes);
            let hash = self.hash(&bytes);
            if is_wide {
                versions.encode(row, &mut bytes);
                take(row, hash, &bytes);
            } else {
                take(row, hash, &versions.narrow(row));
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Upsert,
    Delete,
    DeleteWithoutVersion,
}

pub struct Keys {
    /// One entry for each row, in order.
    pub(super) run: Run,
    /// Empty where no row is a delete.
    kinds: Vec<Kind>,
}

impl Keys {
    pub fn of(layout: &Layout, rows: &RecordBatch, deletes: &BooleanBuffer) -> Result<Self> {
        let (keys, versions) = (Encoder::new(rows, &layout.key)?, Encoder::new(rows, &layout.version)?);
        let mut run = layout.new_run();
        run.reserve(rows.num_rows());
        layout.for_each((&keys, &versions), 0..rows.num_rows(), |row, hash, version| {
            run.push(hash, Place { file: 0, row: row as u32 }, version);
        });
        let mut kinds = Vec::new();
        for row in deletes.set_indices() {
            kinds.resize(rows.num_rows(), Kind::Upsert);
            let has_version = layout.has_versions() && !versions.has_null(row);
            kinds[row] = if has_version { Kind::Delete } else { Kind::DeleteWithoutVersion };
        }
        Ok(Self { run, kinds })
    }

    pub fn bytes(&self) -> usize {
        self.run.bytes() + self.kinds.len()
    }

    pub(super) fn change<V>(&self, row: u32, version: V) -> Change<V> {
        match self.kinds.get(row as usize) {
            None | Some(Kind::Upsert) => Change::Upsert(version),
            Some(Kind::Delete) => Change::Delete(Some(version)),
            Some(Kind::DeleteWithoutVersion) => Change::Delete(None),
        }
    }
}
