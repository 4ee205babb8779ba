//! A file as programs see it, and as the disk has it.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;

/// A disk writes this much whole, or not at all.
const SECTOR: usize = 512;

#[derive(Default)]
pub struct File {
    cached: Vec<u8>,
    durable: Vec<u8>,
    /// The sectors that the next sync writes.
    dirty: BTreeSet<usize>,
}

impl File {
    pub fn len(&self) -> usize {
        self.cached.len()
    }

    pub fn read(&self, at: usize, len: usize) -> &[u8] {
        &self.cached[at.min(self.len())..(at + len).min(self.len())]
    }

    pub fn write(&mut self, at: usize, bytes: &[u8]) {
        self.resize(self.len().max(at + bytes.len()));
        self.cached[at..at + bytes.len()].copy_from_slice(bytes);
        self.soil(at..at + bytes.len());
    }

    pub fn resize(&mut self, len: usize) {
        self.soil(self.len()..len);
        self.cached.resize(len, 0);
    }

    fn soil(&mut self, bytes: Range<usize>) {
        if !bytes.is_empty() {
            self.dirty.extend(bytes.start / SECTOR..bytes.end.div_ceil(SECTOR));
        }
    }

    pub fn sync(&mut self) {
        self.write_back(self.len(), || true);
    }

    /// As Linux does, it takes what it could not write for written. So a later sync succeeds, and leaves it out.
    pub fn fail_to_sync(&mut self, random: &mut Rng) {
        let share = [0.0, 0.5, 0.9, 1.0][random.usize(..4)];
        let (old, new) = (self.durable.len(), self.len());
        // A disk gives a file its length a page at a time.
        let between = (random.usize(old.min(new)..=old.max(new)) / SECTOR * SECTOR).max(old.min(new));
        let len = [old, new, new, between][random.usize(..4)];
        self.write_back(len, || random.f64() < share);
    }

    pub fn lose_power(&mut self, random: &mut Rng) {
        if !self.dirty.is_empty() || self.cached != self.durable {
            self.fail_to_sync(random);
            self.cached.clone_from(&self.durable);
        }
    }

    fn write_back(&mut self, len: usize, mut lands: impl FnMut() -> bool) {
        self.durable.resize(len, 0);
        for sector in std::mem::take(&mut self.dirty).into_iter().filter(|_| lands()) {
            let end = ((sector + 1) * SECTOR).min(len).min(self.len());
            let bytes = (sector * SECTOR).min(end)..end;
            self.durable[bytes.clone()].copy_from_slice(&self.cached[bytes]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What can be left of a synced sector of ones, and two more of twos, as the first byte of each sector.
    fn outcomes(then: impl Fn(&mut File, &mut Rng)) -> BTreeSet<Vec<u8>> {
        let outcome = |seed| {
            let (mut file, mut random) = (File::default(), Rng::with_seed(seed));
            file.write(0, &[1; SECTOR]);
            file.sync();
            file.write(SECTOR, &[2; 2 * SECTOR]);
            then(&mut file, &mut random);
            file.lose_power(&mut random);
            file.cached.iter().step_by(SECTOR).copied().collect()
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
