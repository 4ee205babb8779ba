//! Checks the two groups of the main stream.
//!
//! No record may be skipped, and no floor may move backwards. In key order, two workers may not have one key at the
//! same time, and a key may go back only as far as its first record whose ack is not confirmed.

use std::collections::HashMap;

use super::log::AuditedLog;
use super::{Freezes, RunningMax, Violations};
use crate::history::{Entry, Event, Group, Micros, PARTITIONS, Positions, Run, RunStep, key_of};

/// What the history has shown of one group so far.
#[derive(Default)]
struct GroupProgress {
    /// The incarnations of pools that have acked each record, by the record's partition and offset.
    acked_by: HashMap<(usize, u64), Vec<u64>>,
    /// Every record before these offsets has been acked. They are brought up to date only when floors are checked.
    acked_to: Positions,
    /// The floors that nodes have reported.
    floors: [RunningMax; PARTITIONS],
}

/// What the history has shown so far of one key in the ordered group.
#[derive(Default)]
struct KeyProgress {
    holder: Option<Holder>,
    /// The acks of the key's records before this offset are known to have been confirmed.
    confirmed_to: u64,
}

/// The run of a key that started last, leaving out the runs that a freeze excuses.
#[derive(Clone, Copy)]
struct Holder {
    run: Run,
    since: Micros,
}

struct GroupChecker<'a> {
    log: &'a AuditedLog,
    freezes: &'a Freezes,
    groups: HashMap<Group, GroupProgress>,
    keys: HashMap<u64, KeyProgress>,
}

pub fn check(history: &[Entry], freezes: &Freezes, log: &AuditedLog, found: &mut Violations) {
    let mut checker = GroupChecker { log, freezes, groups: HashMap::new(), keys: HashMap::new() };
    for entry in history {
        match entry.event {
            Event::Floors(group, floors) => checker.check_floors(entry, group, floors, found),
            Event::Ran(run, step) => checker.check_step(entry, run, step, found),
            _ => {}
        }
    }
}

impl GroupChecker<'_> {
    /// Checks that no floor has passed a record that was never acked, or is lower than an earlier report of it.
    fn check_floors(&mut self, entry: &Entry, group: Group, floors: Positions, found: &mut Violations) {
        let progress = self.groups.entry(group).or_default();
        for (partition, floor) in floors.into_iter().enumerate() {
            while progress.acked_by.contains_key(&(partition, progress.acked_to[partition])) {
                progress.acked_to[partition] += 1;
            }
            let first_unacked = progress.acked_to[partition];
            if floor > first_unacked {
                found.add("skipped record", entry, format_args!("{partition}:{first_unacked} was never acked"));
            }
            let earlier = progress.floors[partition].before(entry.began);
            if floor < earlier {
                found.add("floor went back", entry, format_args!("that of {partition} had reached {earlier}"));
            }
            progress.floors[partition].observe(entry.ended, floor);
        }
    }

    /// Checks one step that a worker took with a record.
    fn check_step(&mut self, entry: &Entry, run: Run, step: RunStep, found: &mut Violations) {
        let is_excused = self.freezes.excuses(run.pool, entry.ended);
        let progress = self.groups.entry(run.group).or_default();
        if step == RunStep::Ack {
            progress.acked_by.entry((run.partition, run.offset)).or_default().push(run.pool);
        }
        if step == RunStep::Start && !is_excused {
            let floor = progress.floors[run.partition].before(entry.began);
            if run.offset < floor {
                found.add("confirmed record ran again", entry, "the floor had passed it");
            }
        }
        if run.group == Group::Unordered {
            return;
        }

        let key = self.keys.entry(key_of(run.id)).or_default();
        if step == RunStep::Start {
            if !is_excused {
                key.hand_to(entry, run, found);
            }
            key.check_previous_was_acked(entry, run, self.log, progress, found);
        } else if !is_excused {
            key.check_no_later_holder(entry, found);
        }
    }
}

impl KeyProgress {
    /// Makes `run` the key's holder, and checks that its record's ack had not been confirmed already.
    fn hand_to(&mut self, entry: &Entry, run: Run, found: &mut Violations) {
        self.holder = Some(Holder { run, since: entry.began });
        if run.offset < self.confirmed_to {
            found.add("confirmed record ran again", entry, "its key had gone on with another reader");
        }
    }

    /// `entry` shows a run that is still at work. Checks that no other run of its key has started since that run began.
    fn check_no_later_holder(&self, entry: &Entry, found: &mut Violations) {
        if let Some(Holder { run, since }) = self.holder
            && since > entry.began
        {
            found.add("key in two hands", entry, format_args!("it had gone to ({run:?}, {since})"));
        }
    }

    /// Checks that the key's record before that of `run` has been acked. If another reader acked it, this notes that
    /// the ack has been confirmed.
    fn check_previous_was_acked(
        &mut self,
        entry: &Entry,
        run: Run,
        log: &AuditedLog,
        group: &GroupProgress,
        found: &mut Violations,
    ) {
        let mut earlier_ids = log.ids[run.partition].iter().take(run.offset as usize);
        let Some(previous) = earlier_ids.rposition(|id| key_of(*id) == key_of(run.id)) else { return };
        let previous = previous as u64;
        let Some(acking_pools) = group.acked_by.get(&(run.partition, previous)) else {
            found.add("skipped record", entry, format_args!("{previous}, of its key, was never acked"));
            return;
        };
        // A key goes to another reader only once its last ack is confirmed.
        let has_changed_reader = !acking_pools.contains(&run.pool);
        if has_changed_reader {
            self.confirmed_to = self.confirmed_to.max(previous + 1);
        }
    }
}
