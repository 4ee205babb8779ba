//! Says how fresh an answer turned out to be.

use std::time::{Duration, Instant};

use weirgate_api::{Freshness, Mark};

use super::Queries;
use crate::clock::time_of_day;
use crate::tables::consistency::ReadConsistency;
use crate::tables::router::{TableRead, TableShare};

fn millis_rounded_up(time: Duration) -> u64 {
    time.as_micros().div_ceil(1000) as u64
}

impl Queries {
    /// Describes the tables of one answer together. Each figure is that of the table that is worst by it.
    pub(super) fn describe_freshness<T>(&self, consistency: &ReadConsistency, reads: &[TableRead<T>]) -> Freshness {
        let mut freshness = Freshness { lag: Some(0), ..Freshness::default() };
        let mut mark = Mark::default();
        let mut complete_as_of = Some(Instant::now());
        let mut is_complete = true;
        let mut nodes = Vec::new();
        for TableRead { def, proven, shares } in reads {
            // A query can read one table twice, through an alias and by its name. What it lacks is counted once.
            let is_first_read = !freshness.tables.contains(&def.name);
            if is_first_read {
                freshness.tables.push(def.name.clone());
            }
            for TableShare { node, result, .. } in shares {
                for position in result.positions.iter().filter(|position| position.offset > 0) {
                    mark.add(&def.stream, def.stream_id(), position.partition, position.offset - 1);
                }
                if !nodes.contains(node) {
                    nodes.push(*node);
                }
                freshness.newest_record = freshness.newest_record.max(result.newest);
                // A node of release 0.1.0 does not count rejects, so its share is not known to be complete.
                is_complete &= result.missing == 0 && result.rejected == Some(0);
                if is_first_read {
                    freshness.missing += result.missing;
                    freshness.rejected += result.rejected();
                }
            }
            // If a figure is not known of one table, it is not known of the answer.
            complete_as_of = complete_as_of.zip(proven.complete_as_of).map(|(one, other)| one.min(other));
            freshness.lag = freshness.lag.zip(proven.lag).map(|(one, other)| one.max(other));
            freshness.uncommitted = freshness.uncommitted.max(proven.uncommitted);
        }
        if reads.is_empty() {
            nodes.push(self.cluster.me.id());
        }
        freshness.nodes = nodes.into_iter().map(|node| self.cluster.name_of(node)).collect();
        freshness.nodes.sort_unstable();
        freshness.mark = mark.to_string();
        freshness.complete = Some(is_complete);
        if let Some(time) = complete_as_of {
            freshness.staleness_ms = Some(millis_rounded_up(consistency.asked_at.saturating_duration_since(time)));
            freshness.complete_as_of = Some(time_of_day() - millis_rounded_up(time.elapsed()) as i64);
        }
        freshness
    }
}
