//! Whatever an operator does, each job finishes in its key's order and leaves its output. A seek and a drain mean what they say.

use std::collections::{HashMap, HashSet};

use super::{Freezes, Violations};
use crate::history::{Entry, Event, Job, Micros, key_of};

#[derive(Default)]
struct Jobs {
    /// Each with the time when it was acknowledged, in that order.
    queued: Vec<(Micros, u64)>,
    /// For each, the acknowledged one of its key before it.
    earlier: HashMap<u64, u64>,
    /// Those that have been acked or rejected.
    decided: HashSet<u64>,
    outputs: HashSet<u64>,
    drained: HashSet<u64>,
    last_started: Option<Micros>,
}

impl Jobs {
    fn first_missing(&self, queued_before: Micros, from: &HashSet<u64>) -> Option<u64> {
        let due = self.queued.iter().take_while(|(at, _)| *at < queued_before);
        due.map(|(_, id)| *id).find(|id| !from.contains(id))
    }
}

pub fn check(history: &[Entry], freezes: &Freezes, found: &mut Violations) {
    let events = || {
        history.iter().filter_map(|entry| if let Event::Job(job) = &entry.event { Some((entry, job)) } else { None })
    };
    // A job can run before its writer has heard that it was written.
    let (mut jobs, mut latest_of_key) = (Jobs::default(), HashMap::new());
    for (entry, job) in events() {
        let Job::Queued(ids) = job else { continue };
        for id in ids.clone() {
            jobs.queued.push((entry.ended, id));
            jobs.earlier.extend(latest_of_key.insert(key_of(id), id).map(|earlier| (id, earlier)));
        }
    }
    for (entry, job) in events() {
        match job {
            Job::Queued(_) => {}
            Job::Started(pool, _) if freezes.excuse(*pool, entry.ended) => {}
            Job::Started(..) => jobs.last_started = Some(entry.ended),
            Job::Acked(ids) => {
                for id in ids {
                    if let Some(earlier) = jobs.earlier.get(id).filter(|earlier| !jobs.decided.contains(earlier)) {
                        found.add("skipped record", entry, format_args!("{earlier}, of its key, had not finished"));
                    }
                    jobs.decided.insert(*id);
                }
            }
            Job::Rejected(id) => _ = jobs.decided.insert(*id),
            Job::Stilled if jobs.last_started > Some(entry.began) => {
                found.add("ran after a seek", entry, "a job started")
            }
            Job::Stilled => {}
            Job::Outputs(ids) => jobs.outputs.extend(ids),
            Job::Settled => {
                if let Some(id) = jobs.first_missing(entry.began, &jobs.outputs) {
                    found.add("lost job", entry, format_args!("{id} has no output"));
                }
            }
            Job::RanInDrain(id) => _ = jobs.drained.insert(*id),
            Job::Drained => {
                if let Some(id) = jobs.first_missing(entry.began, &jobs.drained) {
                    found.add("unfinished drain", entry, format_args!("{id} had not run"));
                }
            }
        }
    }
}
