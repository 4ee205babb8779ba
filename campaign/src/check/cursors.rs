//! Checks that no cursor moves backwards, or to an offset that no client set it to.

use std::collections::HashSet;

use super::{RunningMax, Violations};
use crate::history::{Entry, Event, PARTITIONS};

pub fn check(history: &[Entry], found: &mut Violations) {
    let mut returned_values = <[RunningMax; PARTITIONS]>::default();
    let mut requested = HashSet::new();
    for entry in history {
        match entry.event {
            Event::Setting(partition, offset) => {
                requested.insert((partition, offset));
            }
            Event::Cursor { partition, set, value } => {
                // A call must return at least what any earlier call returned, and a set at least its own offset.
                let least = returned_values[partition].before(entry.began).max(set.unwrap_or(0));
                if value < least {
                    found.add("cursor went back", entry, format_args!("it had reached {least}"));
                } else if value > 0 && !requested.contains(&(partition, value)) {
                    found.add("cursor jumped", entry, "no one set it there");
                }
                returned_values[partition].observe(entry.ended, value);
            }
            _ => {}
        }
    }
}
