//! Groups, for people.

use weirgate_api::text::{count, cut, duration, number, printable};
use weirgate_api::{Condition, Group, KeyState, KeyStatus, Seek};
use weirgate_wording::Named;

use crate::output::table;

/// Partitions with something to report, beyond these, are only counted.
const PARTITIONS_SHOWN: usize = 10;

pub fn settings(group: &Group) -> String {
    let settings = group.settings.clone().unwrap_or_default();
    let attempts = match settings.attempts() {
        0 => "unlimited attempts".into(),
        attempts => format!("{}, then {}", count(attempts.into(), "attempt"), settings.on_failure().name()),
    };
    let (order, backoff, lease) =
        (settings.order().name(), duration(settings.backoff_ms()), duration(settings.lease_ms()));
    format!("order {order}; {attempts}; backoff {backoff}; lease {lease}")
}

pub fn list(groups: &[Group]) -> String {
    let row = |group: &Group| {
        let (progress, order) =
            (group.progress.unwrap_or_default(), group.settings.clone().unwrap_or_default().order().name());
        let troubled = group
            .partitions
            .iter()
            .map(|partition| partition.condition())
            .find(|condition| *condition != Condition::Ok);
        let note = if group.paused { "paused" } else { troubled.map_or("", Named::name) };
        let [lag, held, dead, readers] = [progress.lag, progress.held, progress.dead, group.readers.into()].map(number);
        [group.stream.clone(), group.group.clone(), order.into(), lag, held, dead, readers, note.into()]
    };
    table(["STREAM", "GROUP", "ORDER", ">LAG", ">HELD", ">DEAD", ">READERS", ""], groups.iter().map(row))
}

pub fn status(group: &Group) -> String {
    let (progress, names) = (group.progress.unwrap_or_default(), format!("{} {}", group.stream, group.group));
    let oldest = group
        .oldest_age_ms
        .map(|age| format!("; the oldest is {} old", duration(age.next_multiple_of(1000))))
        .unwrap_or_default();
    let dead_letters = group.settings.as_ref().map_or("", |settings| settings.dead_letter());
    let mut facts = vec![
        ("settings", settings(group)),
        ("readers", number(group.readers.into())),
        (
            "lag",
            format!(
                "{} ({} runnable, {} running){oldest}",
                number(progress.lag),
                number(progress.runnable),
                number(progress.running)
            ),
        ),
        (
            "keys",
            format!(
                "{} runnable, {} held, {} waiting to retry",
                number(progress.runnable_keys),
                number(progress.held),
                number(progress.delayed)
            ),
        ),
        ("dead", format!("{} in {dead_letters}", count(progress.dead, "letter"))),
    ];
    facts.extend(
        (progress.redriven > 0)
            .then(|| ("redriven", format!("{} not finished yet", count(progress.redriven, "record")))),
    );
    facts.extend(
        (progress.lost > 0)
            .then(|| ("lost", format!("{} were removed before they were finished", count(progress.lost, "offset")))),
    );
    facts.extend(
        (progress.at_risk > 0).then(|| {
            ("at risk", format!("retention will soon remove {}", count(progress.at_risk, "unfinished record")))
        }),
    );
    facts.extend(
        (progress.dropped > 0)
            .then(|| ("dropped", format!("{}, with no dead letter", count(progress.dropped, "record")))),
    );
    let uncommitted = group.partitions.iter().map(|partition| partition.uncommitted).sum();
    facts.extend(
        (uncommitted > 0).then(|| ("held back", format!("{}, by an open transaction", count(uncommitted, "offset")))),
    );
    let mirror = group.settings.as_ref().and_then(|settings| settings.kafka_group.as_ref());
    facts.extend(mirror.map(|name| ("mirror", format!("Kafka group {}", printable(name.as_bytes())))));
    let unmirrored = group.partitions.iter().find(|partition| !partition.mirror_error.is_empty());
    facts.extend(
        unmirrored.map(|partition| ("", format!("it is behind: {}", printable(partition.mirror_error.as_bytes())))),
    );
    facts.extend(group.paused.then(|| ("paused", format!("`weirgate group resume {names}` lets it go on"))));
    facts.extend((!group.last_error.is_empty()).then(|| ("last error", printable(group.last_error.as_bytes()))));
    let troubled: Vec<_> = group.partitions.iter().filter(|partition| partition.condition() != Condition::Ok).collect();
    for partition in troubled.iter().take(PARTITIONS_SHOWN) {
        facts.push((partition.condition().name(), format!("partition {}: {}", partition.partition, partition.reason)));
    }
    facts.extend(
        (troubled.len() > PARTITIONS_SHOWN)
            .then(|| ("", format!("and {} more; --format json lists all", troubled.len() - PARTITIONS_SHOWN))),
    );

    let mut text = format!("group {} of stream {}\n", group.group, group.stream);
    text.extend(facts.into_iter().map(|(name, fact)| format!("  {name:<11} {fact}\n")));
    if !group.top_keys.is_empty() {
        text += &format!("\n{}", keys(&group.top_keys));
    }
    if let Some(held) = group.top_keys.iter().find(|key| key.state() == KeyState::Held) {
        let which = if held.key.is_some() { "--key KEY" } else { "--partition P --offset N" };
        text += &format!("\nTo run a held record again:  weirgate group retry {names} {which}\n");
        text += &format!("To make it a dead letter:    weirgate group skip {names} {which}\n");
    }
    text
}

/// What deleting it would leave undone.
pub fn losses(group: &Group) -> impl Iterator<Item = String> {
    let (dead, letters) = (
        group.progress.unwrap_or_default().dead,
        group.settings.as_ref().map_or("", |settings| settings.dead_letter()),
    );
    let unmirrored = group.partitions.iter().find(|partition| !partition.mirror_error.is_empty());
    let dead = (dead > 0)
        .then(|| format!("{} in {letters} cannot be redriven once the group is gone", count(dead, "dead letter")));
    dead.into_iter().chain(unmirrored.map(|partition| format!("its mirror is behind: {}", partition.mirror_error)))
}

pub fn keys(keys: &[KeyStatus]) -> String {
    let row = |key: &KeyStatus| {
        let state = match key.retry_in_ms {
            Some(wait) => format!("{}, next try in {}", key.state().name(), duration(wait.next_multiple_of(1000))),
            None => key.state().name().into(),
        };
        let name = key.key.as_deref().map_or("(none)".into(), printable);
        let error = printable(cut(&key.error, 100).as_bytes()) + if key.error.len() > 100 { "..." } else { "" };
        [
            name,
            key.partition.to_string(),
            key.offset.to_string(),
            number(key.waiting),
            key.attempt.to_string(),
            state,
            error,
        ]
    };
    table(["KEY", ">PARTITION", ">OFFSET", ">WAITING", ">FAILED", "STATE", "ERROR"], keys.iter().map(row))
}

/// `again` heads the offsets that are repeated.
pub fn seeks(seeks: &[Seek], again: &str, dry_run: bool) -> String {
    let row = |seek: &Seek| {
        [
            seek.partition.to_string(),
            seek.from.to_string(),
            seek.to.to_string(),
            number(seek.skipped),
            number(seek.repeated),
        ]
    };
    let table = table([">PARTITION", ">FROM", ">TO", ">SKIPPED", again], seeks.iter().map(row));
    if dry_run { table + "Nothing was changed." } else { table }
}
