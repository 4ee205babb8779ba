//! While workers are free, a record that has not been tried, and whose key is free, starts soon, however many have failed.

use std::collections::HashMap;

use super::Violations;
use crate::history::{Entry, Event, Micros};

/// It allows for two cores that also carry the brokers. The dispatcher's simulation has a far tighter bound.
pub const START_WITHIN: Micros = 10_000_000;

pub fn check(history: &[Entry], found: &mut Violations) {
    let (mut started, now) = (HashMap::new(), history.last().map_or(0, |entry| entry.ended));
    for entry in history {
        if let Event::ProbeStarted(id) = entry.event {
            started.entry(id).or_insert(entry.ended);
        }
    }
    for entry in history {
        let Event::Probed(ids) = &entry.event else { continue };
        let is_late = |id: &u64| *started.get(id).unwrap_or(&now) > entry.ended + START_WITHIN;
        if let Some(id) = ids.clone().find(is_late) {
            found.add("untried record waited", entry, format_args!("{id} did not start in time"));
        }
    }
}
