//! Formats groups as text for people. Their JSON is in `weirgate_wording::json`.

use weirgate_api::text::{count, cut, duration, number, printable};
use weirgate_api::{Condition, Group, GroupPartition, KeyState, KeyStatus, Seek};
use weirgate_wording::Named;

use crate::output::table;

/// `group show` lists at most this many partitions that have a problem, and only counts the rest.
const PARTITIONS_SHOWN: usize = 10;
/// In the table of keys, an error is cut to this length.
const ERROR_BYTES_SHOWN: usize = 100;

/// Returns the group's main settings on one line.
pub fn settings(group: &Group) -> String {
    let settings = group.settings.clone().unwrap_or_default();
    let attempts = match settings.attempts() {
        0 => "unlimited attempts".into(),
        attempts => format!("{}, then {}", count(attempts.into(), "attempt"), settings.on_failure().name()),
    };
    let order = settings.order().name();
    let backoff = duration(settings.backoff_ms());
    let lease = duration(settings.lease_ms());
    format!("order {order}; {attempts}; backoff {backoff}; lease {lease}")
}

/// Returns the table that `group list` prints.
pub fn list(groups: &[Group]) -> String {
    table(["STREAM", "GROUP", "ORDER", ">LAG", ">HELD", ">DEAD", ">READERS", ""], groups.iter().map(group_row))
}

fn group_row(group: &Group) -> [String; 8] {
    let progress = group.progress.unwrap_or_default();
    let order = group.settings.clone().unwrap_or_default().order();
    let note = if group.paused {
        "paused"
    } else {
        partitions_with_problems(group).first().map_or("", |partition| partition.condition().name())
    };
    [
        group.stream.clone(),
        group.group.clone(),
        order.name().into(),
        number(progress.lag),
        number(progress.held),
        number(progress.dead),
        number(group.readers.into()),
        note.into(),
    ]
}

/// Returns the text of `group show`: labelled lines, the keys that wait, and what to do about a held key.
pub fn status(group: &Group) -> String {
    let mut text = format!("group {} of stream {}\n", group.group, group.stream);
    push_summary(&mut text, group);
    push_unusual_counts(&mut text, group);
    push_mirror(&mut text, group);
    push_problems(&mut text, group);
    if !group.top_keys.is_empty() {
        text += &format!("\n{}", keys(&group.top_keys));
    }
    if let Some(held) = group.top_keys.iter().find(|key| key.state() == KeyState::Held) {
        let names = stream_and_group(group);
        let selector = if held.key.is_some() { "--key KEY" } else { "--partition P --offset N" };
        text += &format!("\nTo run a held record again:  weirgate group retry {names} {selector}\n");
        text += &format!("To make it a dead letter:    weirgate group skip {names} {selector}\n");
    }
    text
}

/// Appends one labelled line of `group show`. A line with an empty label continues the line above it.
fn push_line(text: &mut String, label: &str, value: String) {
    text.push_str(&format!("  {label:<11} {value}\n"));
}

/// Appends the lines that every group has.
fn push_summary(text: &mut String, group: &Group) {
    let progress = group.progress.unwrap_or_default();
    push_line(text, "settings", settings(group));
    push_line(text, "readers", number(group.readers.into()));

    let oldest = match group.oldest_age_ms {
        Some(age_ms) => format!("; the oldest is {} old", duration(age_ms.next_multiple_of(1000))),
        None => String::new(),
    };
    let lag = format!(
        "{} ({} runnable, {} running){oldest}",
        number(progress.lag),
        number(progress.runnable),
        number(progress.running)
    );
    push_line(text, "lag", lag);

    let key_counts = format!(
        "{} runnable, {} held, {} waiting to retry",
        number(progress.runnable_keys),
        number(progress.held),
        number(progress.delayed)
    );
    push_line(text, "keys", key_counts);
    push_line(text, "dead", format!("{} in {}", count(progress.dead, "letter"), dead_letter_stream(group)));
}

/// Appends a line for each of the counts that are shown only if they are above zero.
fn push_unusual_counts(text: &mut String, group: &Group) {
    let progress = group.progress.unwrap_or_default();
    if progress.redriven > 0 {
        push_line(text, "redriven", format!("{} not finished yet", count(progress.redriven, "record")));
    }
    if progress.lost > 0 {
        push_line(text, "lost", format!("{} were removed before they were finished", count(progress.lost, "offset")));
    }
    if progress.at_risk > 0 {
        let records = count(progress.at_risk, "unfinished record");
        push_line(text, "at risk", format!("retention will soon remove {records}"));
    }
    if progress.dropped > 0 {
        push_line(text, "dropped", format!("{}, with no dead letter", count(progress.dropped, "record")));
    }
    let uncommitted: u64 = group.partitions.iter().map(|partition| partition.uncommitted).sum();
    if uncommitted > 0 {
        push_line(text, "held back", format!("{}, by an open transaction", count(uncommitted, "offset")));
    }
}

/// Appends the Kafka consumer group that the group's progress is mirrored to, and why that mirror is behind, if it is.
fn push_mirror(text: &mut String, group: &Group) {
    if let Some(kafka_group) = group.settings.as_ref().and_then(|settings| settings.kafka_group.as_ref()) {
        push_line(text, "mirror", format!("Kafka group {}", printable(kafka_group.as_bytes())));
    }
    if let Some(error) = mirror_error(group) {
        push_line(text, "", format!("it is behind: {}", printable(error.as_bytes())));
    }
}

/// Appends what may keep the group from moving: a pause, its last error, and the conditions of its partitions.
fn push_problems(text: &mut String, group: &Group) {
    if group.paused {
        push_line(text, "paused", format!("`weirgate group resume {}` lets it go on", stream_and_group(group)));
    }
    if !group.last_error.is_empty() {
        push_line(text, "last error", printable(group.last_error.as_bytes()));
    }
    let partitions = partitions_with_problems(group);
    for partition in partitions.iter().take(PARTITIONS_SHOWN) {
        let label = partition.condition().name();
        push_line(text, label, format!("partition {}: {}", partition.partition, partition.reason));
    }
    if partitions.len() > PARTITIONS_SHOWN {
        push_line(text, "", format!("and {} more; --format json lists all", partitions.len() - PARTITIONS_SHOWN));
    }
}

/// Returns the two names as `weirgate group` takes them, for a command that the text suggests.
fn stream_and_group(group: &Group) -> String {
    format!("{} {}", group.stream, group.group)
}

fn dead_letter_stream(group: &Group) -> &str {
    group.settings.as_ref().map_or("", |settings| settings.dead_letter())
}

fn partitions_with_problems(group: &Group) -> Vec<&GroupPartition> {
    group.partitions.iter().filter(|partition| partition.condition() != Condition::Ok).collect()
}

/// Returns the error of the first partition whose floor cannot be mirrored to Kafka, if there is such a partition.
fn mirror_error(group: &Group) -> Option<&str> {
    group.partitions.iter().map(|partition| partition.mirror_error.as_str()).find(|error| !error.is_empty())
}

/// Returns a warning for each thing that deleting the group would leave undone.
pub fn deletion_warnings(group: &Group) -> Vec<String> {
    let mut warnings = Vec::new();
    let dead_letters = group.progress.unwrap_or_default().dead;
    if dead_letters > 0 {
        warnings.push(format!(
            "{} in {} cannot be redriven once the group is gone",
            count(dead_letters, "dead letter"),
            dead_letter_stream(group)
        ));
    }
    if let Some(error) = mirror_error(group) {
        warnings.push(format!("its mirror is behind: {error}"));
    }
    warnings
}

/// Returns a table of keys, each with its first unfinished record and that record's state.
pub fn keys(keys: &[KeyStatus]) -> String {
    table(["KEY", ">PARTITION", ">OFFSET", ">WAITING", ">FAILED", "STATE", "ERROR"], keys.iter().map(key_row))
}

fn key_row(key: &KeyStatus) -> [String; 7] {
    // A server of release 0.1.0 gives only the bytes.
    let name = key.key_text.as_ref().map(String::as_bytes).or(key.key.as_deref()).map_or("(none)".into(), printable);
    let state = match key.retry_in_ms {
        Some(wait_ms) => format!("{}, next try in {}", key.state().name(), duration(wait_ms.next_multiple_of(1000))),
        None => key.state().name().into(),
    };
    let mut error = printable(cut(&key.error, ERROR_BYTES_SHOWN).as_bytes());
    if key.error.len() > ERROR_BYTES_SHOWN {
        error += "...";
    }
    [
        name,
        key.partition.to_string(),
        key.offset.to_string(),
        number(key.waiting),
        key.attempt.to_string(),
        state,
        error,
    ]
}

/// Returns a table of what a seek does in each partition, for `group seek` and `table seek`.
///
/// `repeated_heading` is the heading of the column that counts the finished offsets which will be processed again.
pub fn seeks(seeks: &[Seek], repeated_heading: &str, dry_run: bool) -> String {
    let row = |seek: &Seek| {
        [
            seek.partition.to_string(),
            seek.from.to_string(),
            seek.to.to_string(),
            number(seek.skipped),
            number(seek.repeated),
        ]
    };
    let mut text = table([">PARTITION", ">FROM", ">TO", ">SKIPPED", repeated_heading], seeks.iter().map(row));
    if dry_run {
        text += "Nothing was changed.";
    }
    text
}
