//! Checks the answers to queries and lookups.
//!
//! An answer must include each record up to its mark exactly once. It must also be as fresh as its caller asked, and
//! as fresh as it claims to be.

use std::collections::BTreeSet;

use super::log::AuditedLog;
use super::{RunningMax, Violations};
use crate::history::{Answer, Bound, Entry, Event, Micros, PARTITIONS, Positions, Rows, WriteOutcome, key_of};

/// A node judges `--max-lag` by partition ends that may be up to this old.
const MAX_AGE_OF_ENDS_MS: u64 = 1000;
/// Each staleness is extended by this much, to allow for its rounding to milliseconds.
const ROUNDING_MS: u64 = 1;

pub fn check(history: &[Entry], log: &AuditedLog, found: &mut Violations) {
    let id_sums = log.ids.each_ref().map(|ids| running_sums(ids));
    let mut acknowledged = AcknowledgedEnds::default();
    for entry in history {
        match &entry.event {
            Event::Wrote(_, WriteOutcome::Acknowledged(mark)) => acknowledged.observe(entry.ended, mark),
            Event::Answer(answer) => {
                let expected = expected_rows(answer, log, &id_sums);
                if expected.as_ref() != Some(&answer.rows) {
                    found.add("wrong rows", entry, format_args!("the log up to its mark gives {expected:?}"));
                }
                let required = required_mark(answer, entry.began, &acknowledged);
                if answer.mark.iter().zip(required).any(|(reached, required)| *reached < required) {
                    found.add("stale answer", entry, format_args!("it had to reach {required:?}"));
                }
            }
            _ => {}
        }
    }
}

/// Tracks how far writes had been acknowledged in each partition, at each time.
#[derive(Default)]
struct AcknowledgedEnds {
    partitions: [RunningMax; PARTITIONS],
}

impl AcknowledgedEnds {
    fn observe(&mut self, at: Micros, mark: &Positions) {
        for (end, position) in self.partitions.iter_mut().zip(mark) {
            end.observe(at, *position);
        }
    }

    /// Returns the ends that had been acknowledged `age_ms` before `time`.
    fn as_of(&self, time: Micros, age_ms: u64) -> Positions {
        let age: Micros = (age_ms + ROUNDING_MS).saturating_mul(1000);
        self.partitions.each_ref().map(|end| end.before(time.saturating_sub(age)))
    }
}

/// Returns a list whose item `n` is the sum of the first `n` ids.
fn running_sums(ids: &[u64]) -> Vec<u64> {
    let mut sums = vec![0];
    let mut sum = 0;
    for id in ids {
        sum += id;
        sums.push(sum);
    }
    sums
}

/// Returns the rows that the log gives up to the answer's mark, or `None` if the mark is beyond the log's end.
fn expected_rows(answer: &Answer, log: &AuditedLog, id_sums: &[Vec<u64>; PARTITIONS]) -> Option<Rows> {
    let mut ids_up_to_mark: Vec<&[u64]> = Vec::new();
    for (ids, position) in log.ids.iter().zip(answer.mark) {
        ids_up_to_mark.push(ids.get(..position as usize)?);
    }
    match &answer.rows {
        Rows::Totals(_) => {
            let total = |partition: usize| {
                let rows = answer.mark[partition];
                (rows, id_sums[partition][rows as usize])
            };
            Some(Rows::Totals(std::array::from_fn(total)))
        }
        Rows::Latest(rows) => {
            // Each key is expected only once, so that an answer which repeats a key does not match.
            let mut seen_keys = BTreeSet::new();
            let mut expected = Vec::new();
            for &(key, _) in rows {
                let is_new = seen_keys.insert(key);
                if is_new {
                    expected.push((key, latest_id_of_key(&ids_up_to_mark, key)));
                }
            }
            Some(Rows::Latest(expected))
        }
    }
}

/// Returns the id of the last record that has `key`, if any has. All records of a key are in the same partition.
fn latest_id_of_key(ids_by_partition: &[&[u64]], key: u64) -> Option<u64> {
    ids_by_partition.iter().find_map(|ids| ids.iter().rfind(|id| key_of(**id) == key)).copied()
}

/// Returns the lowest mark that satisfies both the caller's bound and the staleness that the answer claims.
fn required_mark(answer: &Answer, asked_at: Micros, acknowledged: &AcknowledgedEnds) -> Positions {
    let asked = match answer.bound {
        Bound::StalenessMs(staleness_ms) => acknowledged.as_of(asked_at, staleness_ms),
        Bound::MaxLag(lag) => acknowledged.as_of(asked_at, MAX_AGE_OF_ENDS_MS).map(|end| end.saturating_sub(lag)),
        Bound::After(mark) => mark,
        Bound::Any => Positions::default(),
    };
    let claimed = match answer.staleness_ms {
        Some(staleness_ms) => acknowledged.as_of(asked_at, staleness_ms),
        None => Positions::default(),
    };
    std::array::from_fn(|partition| asked[partition].max(claimed[partition]))
}
