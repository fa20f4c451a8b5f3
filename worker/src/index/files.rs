//! The files that the index knows of, and which rows of the loaded ones are masked.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use hashbrown::HashMap;
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::keys::Layout;
use super::load::Reach;
use crate::table::{Add, Table, file_name, vector};

/// Never given out twice, so the entries of a file that has gone stay dead.
pub type FileId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: FileId,
    pub row: u32,
}

/// The table that a file belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Rows,
    Deletes,
}

/// A live file, whether or not its keys are loaded.
pub struct Noted {
    pub add: Arc<Add>,
    pub reach: Reach,
    pub id: Option<FileId>,
    pub needed_ms: i64,
}

pub struct Loaded {
    origin: Origin,
    pub add: Arc<Add>,
    pub rows: u32,
    pub mask: RoaringBitmap,
    /// The mask again, as one bit for each row, which is quicker to test. Empty while no row is masked.
    bits: Vec<u64>,
}

#[derive(Default)]
pub struct Files {
    pub noted: BTreeMap<(Origin, String), Noted>,
    loaded: HashMap<FileId, Loaded>,
    last_id: FileId,
    followed: Vec<Origin>,
}

impl Files {
    pub fn get(&self, id: FileId) -> Option<&Loaded> {
        self.loaded.get(&id)
    }

    #[inline]
    pub fn origin_of_live(&self, place: Place) -> Option<Origin> {
        let file = self.loaded.get(&place.file)?;
        let word = file.bits.get(place.row as usize / 64).copied().unwrap_or(0);
        (word >> (place.row % 64) & 1 == 0).then_some(file.origin)
    }

    pub fn live_rows(&self) -> usize {
        self.loaded.values().map(|file| file.rows as usize - file.mask.len() as usize).sum()
    }

    pub fn bytes(&self) -> usize {
        self.loaded.values().map(|file| file.bits.len() * 8 + file.mask.serialized_size()).sum()
    }

    /// After an error the next call starts over, since the changes that this one took are lost.
    pub async fn follow(&mut self, origin: Origin, table: &mut Table, layout: &Layout) -> Result<()> {
        let mut touched = table.take_touched();
        if !self.followed.contains(&origin) {
            touched.extend(table.snapshot().files.keys().cloned());
            touched.extend(self.noted.keys().filter(|(of, _)| *of == origin).map(|(_, name)| name.clone()));
        }
        self.followed.retain(|followed| *followed != origin);

        let mut remasked = Vec::new();
        for name in touched {
            let (now, key) = (table.snapshot().files.get(&name), (origin, name));
            let before = self.noted.remove(&key);
            let id = before.as_ref().and_then(|noted| noted.id);
            let Some(add) = now else {
                id.and_then(|id| self.loaded.remove(&id));
                continue;
            };
            if let Some(file) = id.and_then(|id| self.loaded.get_mut(&id)) {
                if file.add.deletion_vector == add.deletion_vector {
                    file.add = add.clone();
                } else {
                    remasked.push((key.clone(), add.clone()));
                }
            }
            let noted = before.unwrap_or_else(|| Noted {
                add: add.clone(),
                reach: Reach::of(origin, add, layout),
                id,
                needed_ms: 0,
            });
            self.noted.insert(key, Noted { add: add.clone(), ..noted });
        }

        let masks = vector::read(table.store(), &remasked.iter().map(|(_, add)| add.clone()).collect_vec()).await?;
        for ((key, add), mask) in remasked.into_iter().zip(masks) {
            match self.noted[&key].id {
                Some(id) if self.loaded[&id].mask.is_subset(&mask) && !layout.has_whole_files() => {
                    self.mask(id, add, mask)
                }
                // Rows have come back whose entries may have been dropped, or the few rows that have one may be gone.
                _ => self.unload(&key),
            }
        }
        self.followed.push(origin);
        Ok(())
    }

    /// `mask` holds at least the rows that were masked before.
    pub fn mask(&mut self, id: FileId, add: Arc<Add>, mask: RoaringBitmap) {
        let Some(file) = self.loaded.get_mut(&id) else { return };
        for row in (&mask - &file.mask).range(..file.rows) {
            file.bits.resize((file.rows as usize).div_ceil(64), 0);
            file.bits[row as usize / 64] |= 1 << (row % 64);
        }
        (file.add, file.mask) = (add, mask);
    }

    /// Counts a file as loaded. Its entries must be inserted before the next look-up.
    pub fn adopt(&mut self, origin: Origin, add: &Arc<Add>, rows: u32, layout: &Layout, now_ms: i64) -> Result<FileId> {
        let (id, key) = (
            self.last_id.checked_add(1).context("the index has run out of file numbers")?,
            (origin, file_name(&add.path)),
        );
        self.unload(&key);
        self.last_id = id;
        self.loaded.insert(id, Loaded { origin, add: add.clone(), rows, mask: RoaringBitmap::new(), bits: Vec::new() });
        self.noted.insert(
            key,
            Noted { add: add.clone(), reach: Reach::of(origin, add, layout), id: Some(id), needed_ms: now_ms },
        );
        Ok(id)
    }

    pub fn unload(&mut self, key: &(Origin, String)) {
        if let Some(id) = self.noted.get_mut(key).and_then(|noted| noted.id.take()) {
            self.loaded.remove(&id);
        }
    }
}
