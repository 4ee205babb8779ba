//! Checks that failing records do not starve new ones.
//!
//! While workers are free, a record that has not been tried, and whose key is free, must start soon, however many
//! other records have failed. The campaign writes such records, which it calls probes, after each round.

use std::collections::HashMap;

use super::Violations;
use crate::history::{Entry, Event, Micros};

/// A probe must start within this time of its write.
///
/// The limit allows for two cores that also run the brokers. The dispatcher's simulation has a far tighter one.
pub const START_WITHIN: Micros = 10_000_000;

pub fn check(history: &[Entry], found: &mut Violations) {
    let mut first_starts = HashMap::new();
    for entry in history {
        if let Event::ProbeStarted(id) = entry.event {
            first_starts.entry(id).or_insert(entry.ended);
        }
    }
    // A probe that has not started is judged by how long it had waited when the history ended.
    let history_end = history.last().map_or(0, |entry| entry.ended);
    for entry in history {
        let Event::Probed(ids) = &entry.event else { continue };
        let deadline = entry.ended + START_WITHIN;
        let is_late = |id: &u64| *first_starts.get(id).unwrap_or(&history_end) > deadline;
        if let Some(id) = ids.clone().find(is_late) {
            found.add("untried record waited", entry, format_args!("{id} did not start in time"));
        }
    }
}
