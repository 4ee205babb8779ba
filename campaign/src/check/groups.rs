//! No record is skipped, no key is in two hands, and a key goes back only to its first unconfirmed record.

use std::collections::HashMap;

use super::log::Log;
use super::{Freezes, Rising, Violations};
use crate::history::{Entry, Event, Group, Micros, PARTITIONS, Positions, Run, Step, key_of};

#[derive(Default)]
struct Progress {
    /// The pools that have acked each record.
    acked_by: HashMap<(usize, u64), Vec<u64>>,
    /// All before these offsets has been acked.
    acked_to: Positions,
    floors: [Rising; PARTITIONS],
}

#[derive(Default)]
struct Key {
    /// The run that started last, and when.
    holder: Option<(Run, Micros)>,
    confirmed_to: u64,
}

struct Judge<'a> {
    log: &'a Log,
    groups: HashMap<Group, Progress>,
    keys: HashMap<u64, Key>,
}

pub fn check(history: &[Entry], freezes: &Freezes, log: &Log, found: &mut Violations) {
    let mut judge = Judge { log, groups: HashMap::new(), keys: HashMap::new() };
    for entry in history {
        match entry.event {
            Event::Floors(group, floors) => judge.floors(entry, group, floors, found),
            Event::Ran(run, step) => judge.step(entry, run, step, freezes.excuse(run.pool, entry.ended), found),
            _ => {}
        }
    }
}

impl Judge<'_> {
    fn floors(&mut self, entry: &Entry, group: Group, floors: Positions, found: &mut Violations) {
        let Progress { acked_by, acked_to, floors: seen } = self.groups.entry(group).or_default();
        for (partition, floor) in floors.into_iter().enumerate() {
            while acked_by.contains_key(&(partition, acked_to[partition])) {
                acked_to[partition] += 1;
            }
            if floor > acked_to[partition] {
                let skipped = acked_to[partition];
                found.add("skipped record", entry, format_args!("{partition}:{skipped} was never acked"));
            }
            let earlier = seen[partition].before(entry.began);
            if floor < earlier {
                found.add("floor went back", entry, format_args!("that of {partition} had reached {earlier}"));
            }
            seen[partition].reach(entry.ended, floor);
        }
    }

    fn step(&mut self, entry: &Entry, run: Run, step: Step, may_be_late: bool, found: &mut Violations) {
        let progress = self.groups.entry(run.group).or_default();
        if step == Step::Ack {
            progress.acked_by.entry((run.partition, run.offset)).or_default().push(run.pool);
        }
        if step == Step::Start && !may_be_late && run.offset < progress.floors[run.partition].before(entry.began) {
            found.add("confirmed record ran again", entry, "the floor had passed it");
        }
        if run.group == Group::Unordered {
            return;
        }
        let key = self.keys.entry(key_of(run.id)).or_default();
        if step != Step::Start {
            if let Some(rival) = key.holder.filter(|(_, since)| *since > entry.began && !may_be_late) {
                found.add("key in two hands", entry, format_args!("it had gone to {rival:?}"));
            }
            return;
        }
        if !may_be_late {
            key.holder = Some((run, entry.began));
            if run.offset < key.confirmed_to {
                found.add("confirmed record ran again", entry, "its key had gone on with another reader");
            }
        }
        let earlier = self.log.ids[run.partition].iter().take(run.offset as usize);
        let Some(before) = earlier.clone().rposition(|id| key_of(*id) == key_of(run.id)) else { return };
        match progress.acked_by.get(&(run.partition, before as u64)) {
            None => found.add("skipped record", entry, format_args!("{before}, of its key, was never acked")),
            // Another reader gets the key only once the ack is confirmed.
            Some(pools) if !pools.contains(&run.pool) => key.confirmed_to = key.confirmed_to.max(before as u64 + 1),
            Some(_) => {}
        }
    }
}
