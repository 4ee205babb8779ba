//! Checks the main stream: no acknowledged record is lost, none is there twice, and what was read never changes.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use super::Violations;
use crate::history::{Entry, Event, PARTITIONS, Positions, WriteOutcome};

/// The main stream as the audits read it, which the checker takes for the truth.
#[derive(Default)]
pub struct AuditedLog {
    /// The ids of each partition's records. The stream has no gaps, so a record's index here is its offset.
    pub ids: [Vec<u64>; PARTITIONS],
    location_by_id: HashMap<u64, Location>,
}

/// Where a record is in the main stream.
#[derive(Clone, Copy)]
struct Location {
    partition: usize,
    offset: u64,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({}, {})", self.partition, self.offset)
    }
}

impl AuditedLog {
    /// Builds the log from the audits in `history`, and reports any gap, duplicate or disagreement among them.
    pub fn from_audits(history: &[Entry], found: &mut Violations) -> Self {
        let mut log = Self::default();
        for entry in history {
            if let Event::Audited(partition, records) = &entry.event {
                log.add_audited(entry, *partition, records, found);
            }
        }
        log
    }

    /// Adds the records, each an offset and an id, that an audit read from a partition.
    fn add_audited(&mut self, entry: &Entry, partition: usize, records: &[(u64, u64)], found: &mut Violations) {
        for &(offset, id) in records {
            let location = Location { partition, offset };
            let end = self.ids[partition].len() as u64;
            if offset > end {
                found.add("lost record", entry, format_args!("the audit skipped from {end}"));
                return;
            }
            if offset < end {
                // An earlier audit has read this offset too, and the two must agree.
                self.check_read(entry, location, id, found);
                continue;
            }
            self.ids[partition].push(id);
            if let Some(first) = self.location_by_id.insert(id, location) {
                found.add("doubled record", entry, format_args!("{id} is also at {first}"));
            }
        }
    }

    /// Compares what writers were told, and what the subscription and the workers read, with the audited log.
    pub fn check_writes_and_reads(&self, history: &[Entry], found: &mut Violations) {
        let mut next_to_follow = Positions::default();
        for entry in history {
            match &entry.event {
                Event::Wrote(ids, WriteOutcome::Acknowledged(mark)) => {
                    self.check_acknowledged(entry, ids.clone(), mark, found);
                }
                Event::Wrote(ids, WriteOutcome::Refused(_)) => self.check_refused(entry, ids.clone(), found),
                Event::Followed(partition, records) => {
                    for &(offset, id) in records {
                        if offset != next_to_follow[*partition] {
                            found.add("misplaced record", entry, format_args!("a reader jumped to {offset}"));
                        }
                        next_to_follow[*partition] = offset + 1;
                        self.check_read(entry, Location { partition: *partition, offset }, id, found);
                    }
                }
                Event::Ran(run, _) => {
                    let location = Location { partition: run.partition, offset: run.offset };
                    self.check_read(entry, location, run.id, found);
                }
                _ => {}
            }
        }
    }

    /// Checks that every record of an acknowledged write is in the log, in the write's order and before its mark.
    fn check_acknowledged(&self, entry: &Entry, ids: Range<u64>, mark: &Positions, found: &mut Violations) {
        let mut lowest_allowed = Positions::default();
        for id in ids {
            let Some(&location) = self.location_by_id.get(&id) else {
                found.add("lost record", entry, format_args!("{id} is not in the log"));
                continue;
            };
            let allowed = lowest_allowed[location.partition]..mark[location.partition];
            if allowed.contains(&location.offset) {
                lowest_allowed[location.partition] = location.offset + 1;
            } else {
                found.add("misplaced record", entry, format_args!("{id} is at {location}"));
            }
        }
    }

    /// Checks that no record of a refused write is in the log.
    fn check_refused(&self, entry: &Entry, mut ids: Range<u64>, found: &mut Violations) {
        if ids.any(|id| self.location_by_id.contains_key(&id)) {
            found.add("doubled record", entry, "it was written, though its writer was told to send it again");
        }
    }

    /// Checks that the log has the record with this id where a reader saw it.
    fn check_read(&self, entry: &Entry, location: Location, id: u64, found: &mut Violations) {
        let Location { partition, offset } = location;
        let audited = self.ids[partition].get(offset as usize);
        if audited != Some(&id) {
            found.add("lost record", entry, format_args!("offset {offset} had {id}, but in an audit {audited:?}"));
        }
    }
}
