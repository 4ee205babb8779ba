//! Nothing that was acknowledged is lost, nothing is there twice, and what was read stays as it was.

use std::collections::HashMap;

use super::Violations;
use crate::history::{Entry, Event, Outcome, PARTITIONS};

/// As the audits read it. It has no gaps, so an index is an offset.
#[derive(Default)]
pub struct Log {
    pub ids: [Vec<u64>; PARTITIONS],
    places: HashMap<u64, (usize, u64)>,
}

impl Log {
    pub fn of(history: &[Entry], found: &mut Violations) -> Self {
        let mut log = Self::default();
        for entry in history {
            let Event::Audited(partition, records) = &entry.event else { continue };
            for &(offset, id) in records {
                let end = log.ids[*partition].len() as u64;
                if offset > end {
                    found.add("lost record", entry, format_args!("the audit skipped from {end}"));
                    break;
                } else if offset < end {
                    log.check_read(entry, (*partition, offset, id), found);
                } else {
                    log.ids[*partition].push(id);
                    if let Some(first) = log.places.insert(id, (*partition, offset)) {
                        found.add("doubled record", entry, format_args!("{id} is also at {first:?}"));
                    }
                }
            }
        }
        log
    }

    fn check_read(&self, entry: &Entry, (partition, offset, id): (usize, u64, u64), found: &mut Violations) {
        let kept = self.ids[partition].get(offset as usize);
        if kept != Some(&id) {
            found.add("lost record", entry, format_args!("offset {offset} had {id}, but in an audit {kept:?}"));
        }
    }

    pub fn check_writes_and_reads(&self, history: &[Entry], found: &mut Violations) {
        let mut followed = [0; PARTITIONS];
        for entry in history {
            match &entry.event {
                Event::Wrote(ids, Outcome::Acknowledged(mark)) => {
                    let mut reached = [0; PARTITIONS];
                    for id in ids.clone() {
                        match self.places.get(&id) {
                            Some(&(partition, offset)) if (reached[partition]..mark[partition]).contains(&offset) => {
                                reached[partition] = offset + 1;
                            }
                            Some(place) => found.add("misplaced record", entry, format_args!("{id} is at {place:?}")),
                            None => found.add("lost record", entry, format_args!("{id} is not in the log")),
                        }
                    }
                }
                Event::Wrote(ids, Outcome::Refused(_)) if ids.clone().any(|id| self.places.contains_key(&id)) => {
                    found.add("doubled record", entry, "it was written, though its writer was told to send it again");
                }
                Event::Followed(partition, records) => {
                    for &(offset, id) in records {
                        if std::mem::replace(&mut followed[*partition], offset + 1) != offset {
                            found.add("misplaced record", entry, format_args!("a reader jumped to {offset}"));
                        }
                        self.check_read(entry, (*partition, offset, id), found);
                    }
                }
                Event::Ran(run, _) => self.check_read(entry, (run.partition, run.offset, run.id), found),
                _ => {}
            }
        }
    }
}
