//! Checks a group's settings, and merges them with those that it has.

use std::ops::RangeInclusive;

use weirgate_api::{Error, GroupSettings, OnFailure, OnLoss, Order, limits, text};

use crate::catalog::GroupDef;
use crate::error::Result;

const LEASES_MS: RangeInclusive<u64> = 500..=3_600_000;
const BACKOFFS_MS: RangeInclusive<u64> = 0..=86_400_000;
const IN_FLIGHT: RangeInclusive<u64> = 1..=10_000_000;
/// Redrive looks in this many of the streams that a group has written dead letters to.
const MAX_DEAD_LETTER_STREAMS: usize = 16;

/// Fails if `value` is given and is outside `allowed`. `show` prints the bounds for the error.
fn check(name: &str, value: Option<u64>, allowed: RangeInclusive<u64>, show: fn(u64) -> String) -> Result<()> {
    match value {
        Some(value) if !allowed.contains(&value) => {
            Err(Error::invalid(format!("{name} must be from {} to {}", show(*allowed.start()), show(*allowed.end()))))
        }
        _ => Ok(()),
    }
}

/// Applies the settings that are given. Those never given stay unset, and so follow their defaults.
pub fn apply(def: &mut GroupDef, given: GroupSettings, group: &str, has_kafka_groups: bool) -> Result<()> {
    match &given.kafka_group {
        Some(_) if !has_kafka_groups => return Err(Error::invalid("--kafka-group is a setting only on Kafka")),
        Some(name) => limits::check_kafka_group(name)?,
        None => {}
    }
    check("the lease", given.lease_ms, LEASES_MS, text::duration)?;
    check("the backoff", given.backoff_ms, BACKOFFS_MS, text::duration)?;
    check("the limit on records in flight", given.partition_in_flight, IN_FLIGHT, text::number)?;
    if Order::try_from(given.order).is_err()
        || OnFailure::try_from(given.on_failure).is_err()
        || OnLoss::try_from(given.on_loss).is_err()
    {
        return Err(Error::invalid("the server does not know that order, on-failure or on-loss; upgrade it"));
    }
    // Merging the encoded message overwrites exactly the fields that are set in it.
    prost::Message::merge(&mut def.settings, &*prost::Message::encode_to_vec(&given))
        .map_err(|error| Error::invalid(error.to_string()))?;

    let dead_letter = def.configured_dead_letter_stream(group);
    limits::check_stream_name(&dead_letter)
        .map_err(|error| Error::invalid(format!("{error}; name the stream for dead letters with --dead-letter")))?;
    if dead_letter == def.stream {
        return Err(Error::invalid(
            "dead letters cannot go to the group's own stream; name another with --dead-letter",
        ));
    }
    def.dead_letter_streams.retain(|earlier| *earlier != dead_letter);
    def.dead_letter_streams.push(dead_letter);
    let excess = def.dead_letter_streams.len().saturating_sub(MAX_DEAD_LETTER_STREAMS);
    def.dead_letter_streams.drain(..excess);
    Ok(())
}

/// Returns `Some` if the `given` settings would let a group lose records that it keeps now. The text says what the
/// group would then do, for use in an error.
pub fn change_that_can_lose_records(def: &GroupDef, given: &GroupSettings, group: &str) -> Option<&'static str> {
    let now = def.resolved_settings();
    // An `attempts` of 0 means that there is no limit.
    let is_fewer = |attempts: u32| attempts > 0 && (now.attempts == 0 || attempts < now.attempts);
    let drops_more = match now.on_failure {
        OnFailure::Skip => {
            matches!(given.on_failure(), OnFailure::Skip | OnFailure::Unspecified)
                && given.attempts.is_some_and(is_fewer)
        }
        _ => given.on_failure() == OnFailure::Skip,
    };
    if drops_more {
        Some("skip more of the records that fail")
    } else if now.on_loss == OnLoss::Stop && given.on_loss() == OnLoss::Continue {
        Some("go on past a loss")
    } else if given.dead_letter.as_ref().is_some_and(|stream| *stream != def.configured_dead_letter_stream(group)) {
        Some("write its dead letters elsewhere")
    } else {
        None
    }
}

/// Returns a group's settings, with every default filled in.
pub fn in_effect(def: &GroupDef, kafka_group: Option<String>) -> GroupSettings {
    let settings = def.resolved_settings();
    GroupSettings {
        order: settings.order.into(),
        attempts: Some(settings.attempts),
        backoff_ms: Some(settings.backoff),
        lease_ms: Some(settings.lease),
        on_failure: settings.on_failure.into(),
        dead_letter: Some(def.dead_letter_stream().into()),
        on_loss: settings.on_loss.into(),
        partition_in_flight: Some(settings.in_flight),
        kafka_group,
    }
}
