//! Checks the jobs.
//!
//! Whatever the operator does, each job must finish in its key's order and leave its output. No job may start in a
//! paused group after a seek has returned, and a drain must run every job that was written before it began.

use std::collections::{HashMap, HashSet};

use super::{Freezes, Violations};
use crate::history::{Entry, Event, JobEvent, Micros, key_of};

/// All the jobs whose writes were acknowledged, anywhere in the history.
#[derive(Default)]
struct QueuedJobs {
    /// The jobs, in the order in which they were acknowledged.
    in_order: Vec<QueuedJob>,
    /// Maps a job's id to the id of the last job with the same key that was acknowledged before it.
    previous_of_key: HashMap<u64, u64>,
}

struct QueuedJob {
    id: u64,
    acknowledged_at: Micros,
}

impl QueuedJobs {
    fn from_history(history: &[Entry]) -> Self {
        let mut jobs = Self::default();
        let mut latest_of_key = HashMap::new();
        for entry in history {
            let Event::Job(JobEvent::Queued(ids)) = &entry.event else { continue };
            for id in ids.clone() {
                jobs.in_order.push(QueuedJob { id, acknowledged_at: entry.ended });
                if let Some(previous) = latest_of_key.insert(key_of(id), id) {
                    jobs.previous_of_key.insert(id, previous);
                }
            }
        }
        jobs
    }

    /// Returns the id of the first job that was acknowledged before `time` but is not among `ids`, if there is one.
    fn first_missing(&self, time: Micros, ids: &HashSet<u64>) -> Option<u64> {
        let due = self.in_order.iter().take_while(|job| job.acknowledged_at < time);
        due.map(|job| job.id).find(|id| !ids.contains(id))
    }
}

/// Follows the jobs through the history. Its sets hold the ids of jobs.
#[derive(Default)]
struct JobChecker {
    queued: QueuedJobs,
    acked_or_rejected: HashSet<u64>,
    with_output: HashSet<u64>,
    ran_in_drain: HashSet<u64>,
    /// The time at which a job last started, leaving out the starts that a freeze excuses.
    last_started: Option<Micros>,
}

pub fn check(history: &[Entry], freezes: &Freezes, found: &mut Violations) {
    // The writes are collected first, because a job can run before its writer has heard that it was written.
    let mut checker = JobChecker { queued: QueuedJobs::from_history(history), ..JobChecker::default() };
    for entry in history {
        if let Event::Job(event) = &entry.event {
            checker.check_event(entry, event, freezes, found);
        }
    }
}

impl JobChecker {
    fn check_event(&mut self, entry: &Entry, event: &JobEvent, freezes: &Freezes, found: &mut Violations) {
        match event {
            JobEvent::Queued(_) => {}
            JobEvent::Started(pool, _) => {
                if !freezes.excuses(*pool, entry.ended) {
                    self.last_started = Some(entry.ended);
                }
            }
            JobEvent::Acked(ids) => {
                for id in ids {
                    self.check_ack(entry, *id, found);
                }
            }
            JobEvent::Rejected(id) => {
                self.acked_or_rejected.insert(*id);
            }
            JobEvent::Stilled => {
                let has_started_since = self.last_started.is_some_and(|started| started > entry.began);
                if has_started_since {
                    found.add("ran after a seek", entry, "a job started");
                }
            }
            JobEvent::Outputs(ids) => self.with_output.extend(ids),
            JobEvent::Settled => {
                if let Some(id) = self.queued.first_missing(entry.began, &self.with_output) {
                    found.add("lost job", entry, format_args!("{id} has no output"));
                }
            }
            JobEvent::RanInDrain(id) => {
                self.ran_in_drain.insert(*id);
            }
            JobEvent::Drained => {
                if let Some(id) = self.queued.first_missing(entry.began, &self.ran_in_drain) {
                    found.add("unfinished drain", entry, format_args!("{id} had not run"));
                }
            }
        }
    }

    /// Notes the ack of a job, and checks that the previous job of its key had been acked or rejected.
    fn check_ack(&mut self, entry: &Entry, id: u64, found: &mut Violations) {
        if let Some(previous) = self.queued.previous_of_key.get(&id)
            && !self.acked_or_rejected.contains(previous)
        {
            found.add("skipped record", entry, format_args!("{previous}, of its key, had not finished"));
        }
        self.acked_or_rejected.insert(id);
    }
}
