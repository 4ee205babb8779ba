//! No cursor goes back, or to where no one set it.

use std::collections::HashSet;

use super::{Rising, Violations};
use crate::history::{Entry, Event, PARTITIONS};

pub fn check(history: &[Entry], found: &mut Violations) {
    let (mut seen, mut asked) = (<[Rising; PARTITIONS]>::default(), HashSet::new());
    for entry in history {
        match entry.event {
            Event::Setting(partition, offset) => _ = asked.insert((partition, offset)),
            Event::Cursor { partition, set, value } => {
                let least = seen[partition].before(entry.began).max(set.unwrap_or(0));
                if value < least {
                    found.add("cursor went back", entry, format_args!("it had reached {least}"));
                } else if value > 0 && !asked.contains(&(partition, value)) {
                    found.add("cursor jumped", entry, "no one set it there");
                }
                seen[partition].reach(entry.ended, value);
            }
            _ => {}
        }
    }
}
