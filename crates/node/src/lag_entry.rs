//! Builds the entries of a lag report. Each says how far behind one consumer is in one partition, and why.

use weirgate_api::text::count;
use weirgate_api::{Consumer, ConsumerKind, Error, Lag, LagStatus};
use weirgate_log::Usage;

/// Returns an entry, for partition 0, of a consumer that could not be asked.
pub fn of_failure(stream: &str, kind: ConsumerKind, name: &str, status: LagStatus, error: &Error) -> Lag {
    let consumer = Some(Consumer { kind: kind.into(), name: name.into(), position: 0 });
    Lag { stream: stream.into(), consumer, status: status.into(), reason: error.to_string(), ..Lag::default() }
}

/// Returns a copy of an entry for each of these partitions.
pub fn in_each(partitions: impl IntoIterator<Item = u32>, lag: Lag) -> Vec<Lag> {
    partitions.into_iter().map(|partition| Lag { partition, ..lag.clone() }).collect()
}

/// Returns an entry, with no status and no pace yet, of a consumer that has finished all before its position.
pub fn of_position(stream: &str, partition: u32, consumer: Consumer, usage: Usage) -> Lag {
    let Usage { bounds, expiring_before, unseen, .. } = usage;
    let position = consumer.position;
    let end = bounds.end + unseen;
    Lag {
        stream: stream.into(),
        partition,
        consumer: Some(consumer),
        end,
        lag: end.saturating_sub(position),
        lost: bounds.start.saturating_sub(position),
        at_risk: expiring_before.saturating_sub(position.max(bounds.start)),
        ..Lag::default()
    }
}

/// Sets an entry's status and its reason, and adds to the reason the warnings that every kind of consumer can have.
///
/// `uncommitted` is the number of offsets that an open transaction holds back.
pub fn conclude(mut lag: Lag, status: LagStatus, reason: String, uncommitted: u64) -> Lag {
    let mut reasons = Vec::new();
    if !reason.is_empty() {
        reasons.push(reason);
    }
    // A consumer that a loss has stopped says so in its own reason.
    if lag.lost > 0 && status != LagStatus::Stopped {
        let lost = count(lag.lost, "offset");
        reasons.push(match lag.consumer.as_ref().map(Consumer::kind) {
            Some(ConsumerKind::Table) => format!("it lost {lost}, to retention, compaction or damage"),
            _ => format!("retention overtook it, and it lost {lost}"),
        });
    }
    if lag.at_risk > 0 {
        reasons.push(format!("retention will soon remove {}", count(lag.at_risk, "unfinished record")));
    }
    if uncommitted > 0 {
        reasons.push(format!("an open transaction holds back {}", count(uncommitted, "offset")));
    }
    lag.reason = reasons.join("; ");
    lag.set_status(status);
    match (status, &mut lag.pace) {
        (LagStatus::NoReaders | LagStatus::Paused | LagStatus::Stopped, pace) => *pace = None,
        // It cannot catch up until an operator acts.
        (LagStatus::Held, Some(pace)) => pace.catch_up_ms = None,
        _ => {}
    }
    lag
}
