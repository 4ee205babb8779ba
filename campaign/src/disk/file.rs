//! A file's contents, both as programs see them and as they are on the simulated disk.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;

/// A disk writes each sector either whole or not at all.
const SECTOR_BYTES: usize = 512;
/// A failed sync picks one of these as the chance that each dirty sector is written all the same.
const WRITE_CHANCES: [f64; 4] = [0.0, 0.5, 0.9, 1.0];

#[derive(Default)]
pub struct File {
    /// The contents that programs see, as if in the page cache.
    cached: Vec<u8>,
    /// The contents that are on the disk.
    durable: Vec<u8>,
    /// The numbers of the sectors that the next sync will write.
    dirty: BTreeSet<usize>,
}

impl File {
    pub fn len(&self) -> usize {
        self.cached.len()
    }

    /// Returns `len` bytes from position `at`, or fewer if the file ends first.
    pub fn read(&self, at: usize, len: usize) -> &[u8] {
        let start = at.min(self.len());
        let end = (at + len).min(self.len());
        &self.cached[start..end]
    }

    /// Writes `bytes` at position `at`, and extends the file if it is too short.
    pub fn write(&mut self, at: usize, bytes: &[u8]) {
        let end = at + bytes.len();
        self.resize(self.len().max(end));
        self.cached[at..end].copy_from_slice(bytes);
        self.mark_dirty(at..end);
    }

    /// Truncates the file to `len` bytes, or extends it with zeros.
    pub fn resize(&mut self, len: usize) {
        self.mark_dirty(self.len()..len);
        self.cached.resize(len, 0);
    }

    fn mark_dirty(&mut self, bytes: Range<usize>) {
        if !bytes.is_empty() {
            self.dirty.extend(bytes.start / SECTOR_BYTES..bytes.end.div_ceil(SECTOR_BYTES));
        }
    }

    pub fn sync(&mut self) {
        self.write_back(self.len(), || true);
    }

    /// Writes a random part of the unsynced changes to the disk.
    ///
    /// As on Linux, the sectors that were not written count as clean afterwards. So a later sync succeeds, but does
    /// not write them.
    pub fn fail_to_sync(&mut self, random: &mut Rng) {
        let write_chance = WRITE_CHANCES[random.usize(..WRITE_CHANCES.len())];
        let len = self.len_after_failed_sync(random);
        self.write_back(len, || random.f64() < write_chance);
    }

    /// Picks the length that a failed sync leaves on the disk: the old one, the new one, or one in between.
    fn len_after_failed_sync(&self, random: &mut Rng) -> usize {
        let old = self.durable.len();
        let new = self.len();
        let shorter = old.min(new);
        let longer = old.max(new);
        // A length in between is rounded down to whole sectors, since a disk changes a file's length in whole blocks.
        let rounded = random.usize(shorter..=longer) / SECTOR_BYTES * SECTOR_BYTES;
        let between = rounded.max(shorter);
        let choices = [old, new, new, between];
        choices[random.usize(..choices.len())]
    }

    /// Keeps a random part of the unsynced changes, and loses the rest.
    pub fn lose_power(&mut self, random: &mut Rng) {
        if !self.dirty.is_empty() || self.cached != self.durable {
            self.fail_to_sync(random);
            self.cached.clone_from(&self.durable);
        }
    }

    /// Sets the length on the disk to `len`, and writes each dirty sector for which `is_written` returns true.
    fn write_back(&mut self, len: usize, mut is_written: impl FnMut() -> bool) {
        self.durable.resize(len, 0);
        for sector in std::mem::take(&mut self.dirty) {
            if is_written() {
                let end = ((sector + 1) * SECTOR_BYTES).min(len).min(self.len());
                let start = (sector * SECTOR_BYTES).min(end);
                self.durable[start..end].copy_from_slice(&self.cached[start..end]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes and syncs a sector of ones, writes two sectors of twos, calls `then`, and loses power.
    /// Returns each file that this leaves for some seed, as the first byte of each of its sectors.
    fn outcomes(then: impl Fn(&mut File, &mut Rng)) -> BTreeSet<Vec<u8>> {
        let outcome = |seed| {
            let mut file = File::default();
            let mut random = Rng::with_seed(seed);
            file.write(0, &[1; SECTOR_BYTES]);
            file.sync();
            file.write(SECTOR_BYTES, &[2; 2 * SECTOR_BYTES]);
            then(&mut file, &mut random);
            file.lose_power(&mut random);
            file.cached.iter().step_by(SECTOR_BYTES).copied().collect()
        };
        (0..2000).map(outcome).collect()
    }

    #[test]
    fn what_was_not_synced_is_dropped_torn_or_reordered() {
        let all = [&[1][..], &[1, 0], &[1, 2], &[1, 0, 0], &[1, 0, 2], &[1, 2, 0], &[1, 2, 2]];
        assert_eq!(outcomes(|_, _| ()), all.map(Vec::from).into());
        assert_eq!(outcomes(|file, _| file.sync()), [vec![1, 2, 2]].into());
    }

    #[test]
    fn a_sync_does_not_make_up_for_one_that_failed() {
        let sync_twice = |file: &mut File, random: &mut Rng| {
            file.fail_to_sync(random);
            file.sync();
        };
        assert!(outcomes(sync_twice).contains(&vec![1, 0, 0]));
    }
}
