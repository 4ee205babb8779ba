//! Tells an outage from bad records, so that it does not use up every record's attempts.

use crate::{Millis, Set};

/// This many different records failing with no success between is an outage.
pub const FAILURES: usize = 16;
/// Probes are a backoff apart, and no more than this.
const LONGEST_GAP: Millis = 1000;

#[derive(Default)]
pub struct Outage {
    is_on: bool,
    /// Until it is on, the records that have failed since the last success.
    failed: Set<u64>,
    pub failed_probes: u64,
    probe: Option<Probe>,
    next_probe_at: Millis,
    probes: u64,
    /// The failed record that was let go of, to be the next probe.
    pub candidate: Option<u64>,
}

struct Probe {
    offset: u64,
    is_charged: bool,
}

impl Outage {
    pub fn new(is_on: bool) -> Self {
        Self { is_on, ..Self::default() }
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    /// Notes a failure, and says whether the record is charged for it.
    pub fn fail(&mut self, now: Millis, offset: u64, backoff: Millis) -> bool {
        if !self.is_on() {
            self.failed.insert(offset);
            self.is_on = self.failed.len() >= FAILURES;
            return true;
        }
        let probe = self.probe.take_if(|probe| probe.offset == offset);
        if probe.is_some() {
            self.failed_probes += 1;
            self.next_probe_at = now + backoff.min(LONGEST_GAP);
        }
        probe.is_some_and(|probe| probe.is_charged)
    }

    /// These came back without telling whether the outage goes on.
    pub fn came_back(&mut self, offsets: &crate::offsets::Offsets) {
        self.probe.take_if(|probe| offsets.contains(probe.offset));
    }

    pub fn next_probe_at(&self) -> Option<Millis> {
        (self.is_on() && self.probe.is_none()).then_some(self.next_probe_at)
    }

    /// Takes the newest and the oldest in turn, so that a stretch of bad records is soon told from an outage.
    pub fn choose<T: Ord>(&self, records: impl Iterator<Item = T>) -> Option<T> {
        if self.probes.is_multiple_of(2) { records.max() } else { records.min() }
    }

    pub fn probe_with(&mut self, offset: u64, is_charged: bool) {
        self.probe = Some(Probe { offset, is_charged });
        self.probes += 1;
    }
}
