//! Sorted runs in a scratch file. Memory holds a Bloom filter for each, and the first hash of each block.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::files::Place;
use super::run::{Entry, Hash, Run};

const ENTRY_BYTES: usize = 32;
const BLOCK_ENTRIES: usize = 64;
/// About 11 bits for each entry, which lets 2% of absent keys through to the disk.
const ENTRIES_PER_WORD: usize = 6;

/// The runs lie one after the other, and only the last is ever taken back.
pub struct Cold {
    /// It has no name, so it goes with the process.
    file: File,
    runs: Vec<ColdRun>,
}

struct ColdRun {
    start: u64,
    entries: usize,
    /// The length of the arena that follows the entries, if there is one.
    arena: Option<usize>,
    filter: Vec<u64>,
    fences: Vec<u64>,
}

impl Cold {
    pub fn new(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        Ok(Self { file: tempfile::tempfile_in(folder)?, runs: Vec::new() })
    }

    pub fn len(&self) -> usize {
        self.runs.iter().map(|run| run.entries).sum()
    }

    pub fn bytes(&self) -> usize {
        self.runs.iter().map(|run| 8 * (run.filter.len() + run.fences.len())).sum()
    }

    pub fn push(&mut self, run: &Run) -> io::Result<()> {
        let cold = ColdRun {
            start: self.runs.last().map_or(0, ColdRun::end),
            entries: run.len(),
            arena: run.arena().map(<[u8]>::len),
            filter: filter_of(run),
            fences: run.entries().iter().step_by(BLOCK_ENTRIES).map(|entry| entry.hash[0]).collect(),
        };
        let mut at = cold.start;
        for entries in run.entries().chunks(4096) {
            let words: Vec<_> = entries.iter().map(to_words).collect();
            self.file.write_all_at(words.as_flattened().as_flattened(), at)?;
            at += (entries.len() * ENTRY_BYTES) as u64;
        }
        self.file.write_all_at(run.arena().unwrap_or_default(), at)?;
        self.file.set_len(cold.end())?;
        self.runs.push(cold);
        Ok(())
    }

    /// Takes the last run back if `wanted` passes its length.
    pub fn pop_if(&mut self, wanted: impl Fn(usize) -> bool) -> io::Result<Option<Run>> {
        let Some(run) = self.runs.pop_if(|run| wanted(run.entries)) else { return Ok(None) };
        let mut entries = Vec::with_capacity(run.entries);
        for first in (0..run.entries).step_by(4096) {
            let bytes = self.read(run.entry_at(first), (run.entries - first).min(4096) * ENTRY_BYTES)?;
            entries.extend(from_bytes(&bytes));
        }
        let arena = run.arena.map(|length| self.read(run.entry_at(run.entries), length)).transpose()?;
        Ok(Some(Run::from_parts(entries, arena)))
    }

    pub fn find(&self, hash: Hash, found: &mut Run) -> io::Result<()> {
        for run in &self.runs {
            let (word, bits) = filter_bits(hash, run.filter.len());
            if run.filter[word] & bits != bits {
                continue;
            }
            let first = run.fences.partition_point(|&fence| fence < hash[0]).saturating_sub(1) * BLOCK_ENTRIES;
            let end = run.entries.min(run.fences.partition_point(|&fence| fence <= hash[0]) * BLOCK_ENTRIES);
            let blocks = self.read(run.entry_at(first), (end - first) * ENTRY_BYTES)?;
            for entry in from_bytes(&blocks).filter(|entry| entry.hash == hash) {
                if run.arena.is_some() {
                    let extent = entry.extent();
                    found.push(
                        hash,
                        entry.place,
                        &self.read(run.entry_at(run.entries) + extent.start as u64, extent.len())?,
                    );
                } else {
                    found.push(hash, entry.place, &entry.version);
                }
            }
        }
        Ok(())
    }

    fn read(&self, start: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes)
    }
}

impl ColdRun {
    fn entry_at(&self, number: usize) -> u64 {
        self.start + (number * ENTRY_BYTES) as u64
    }

    fn end(&self) -> u64 {
        self.entry_at(self.entries) + self.arena.unwrap_or(0) as u64
    }
}

fn filter_of(run: &Run) -> Vec<u64> {
    let mut filter = vec![0; run.len() / ENTRIES_PER_WORD + 1];
    for entry in run.entries() {
        let (word, bits) = filter_bits(entry.hash, filter.len());
        filter[word] |= bits;
    }
    filter
}

/// Five bits of one word. The words are in the order of the hashes, as look-ups are.
fn filter_bits(hash: Hash, words: usize) -> (usize, u64) {
    let word = (u128::from(hash[0] << super::shard::SHARD_BITS) * words as u128) >> 64;
    (word as usize, (0..5).fold(0, |bits, nth| bits | 1 << (hash[1] >> (6 * nth) & 63)))
}

fn to_words(entry: &Entry) -> [[u8; 8]; 4] {
    let place = u64::from(entry.place.file) << 32 | u64::from(entry.place.row);
    [entry.hash[0].to_le_bytes(), entry.hash[1].to_le_bytes(), place.to_le_bytes(), entry.version]
}

fn from_bytes(bytes: &[u8]) -> impl Iterator<Item = Entry> {
    bytes.as_chunks().0.as_chunks().0.iter().map(|&[high, low, place, version]| {
        let place = u64::from_le_bytes(place);
        Entry {
            hash: [high, low].map(u64::from_le_bytes),
            place: Place { file: (place >> 32) as u32, row: place as u32 },
            version,
        }
    })
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn every_entry_is_found_again_even_where_one_key_fills_several_blocks() {
        let (mut rng, folder) = (StdRng::seed_from_u64(1), tempfile::tempdir().unwrap());
        let hashes: Vec<Hash> = (0..2000).map(|_| [rng.random::<u64>() >> 7, rng.random()]).collect();
        let copies = |key: usize| if key.is_multiple_of(500) { 3 * BLOCK_ENTRIES } else { 1 };
        for wide in [false, true] {
            let mut cold = Cold::new(folder.path()).unwrap();
            for file in 0..2 {
                let mut run = Run::new(wide);
                for (key, &hash) in hashes.iter().enumerate() {
                    (0..copies(key) as u32).for_each(|row| run.push(hash, Place { file, row }, &key.to_be_bytes()));
                }
                run.sort();
                cold.push(&run).unwrap();
            }
            let taken_back = cold.pop_if(|_| true).unwrap().unwrap();
            cold.push(&taken_back).unwrap();
            for (key, &hash) in hashes.iter().enumerate() {
                let mut found = Run::new(wide);
                cold.find(hash, &mut found).unwrap();
                cold.find([hash[0], !hash[1]], &mut found).unwrap();
                assert_eq!(found.len(), 2 * copies(key));
                assert!(found.entries().iter().all(|entry| found.version(entry) == key.to_be_bytes()));
            }
        }
    }
}
