//! Turns a position that a user gives, such as `start` or `10m`, into offsets. Every kind of consumer uses this.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;

use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use weirgate_api::{Error, Position, Reason, text};
use weirgate_ids::Offset;
use weirgate_log::{Bounds, PartitionId, StreamInfo};

use super::NodeLog;
use crate::clock::time_of_day;
use crate::error::{Result, from_log};

/// This is the offset that a position stands for in one partition. It goes between nodes as JSON.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ResolvedPosition {
    pub partition: u32,
    pub offset: Offset,
    /// The partition's bounds when the offset was found.
    pub bounds: Bounds,
    /// Whether the user gave this very offset, so that no other will do.
    pub is_exact: bool,
}

impl ResolvedPosition {
    /// Refuses an exact offset that is outside its partition, or before `least`.
    pub fn check(&self, partition: &PartitionId, least: Offset) -> Result<()> {
        let start = self.bounds.start.max(least);
        if self.is_exact && !(start..=self.bounds.end).contains(&self.offset) {
            return Err(outside(partition, self.offset, Bounds { start, end: self.bounds.end.max(start) }));
        }
        Ok(())
    }
}

/// Returns the one partition that a request names, or all of the stream's if it names none.
pub fn partitions(stream: &StreamInfo, only: Option<u32>) -> Result<Range<u32>> {
    let count = stream.layout.partitions;
    match only {
        None => Ok(0..count),
        Some(index) if index < count => Ok(index..index + 1),
        Some(index) => {
            Err(from_log(weirgate_log::Error::NoSuchPartition { stream: stream.name.to_string(), index, count }))
        }
    }
}

/// Refuses an offset as the start of a new consumer of several partitions. `command` is `group` or `table`.
pub fn check_start(stream: &StreamInfo, position: &str, command: &str) -> Result<()> {
    if stream.layout.partitions > 1 && matches!(position.parse(), Ok(Position::Offset(_))) {
        return Err(Error::invalid(format!(
            "an offset belongs to one partition; make the {command}, then move it with `weirgate {command} seek --partition`"
        )));
    }
    Ok(())
}

/// Refuses a seek that has no position.
pub fn require(position: &str) -> Result<()> {
    if position.is_empty() { Err(Error::invalid("say where to seek to, such as start or end")) } else { Ok(()) }
}

/// Refuses a request that names no partition of a stream that has several. `what` is the thing that needs one.
pub fn require_partition(stream: &StreamInfo, only: Option<u32>, what: &str) -> Result<()> {
    let count = stream.layout.partitions;
    if only.is_none() && count > 1 {
        let name = &stream.name;
        let message = format!("stream {name} has {count} partitions, so {what} needs a partition (--partition)");
        return Err(Error::invalid(message));
    }
    Ok(())
}

/// Returns the error for an offset that a user gave, and that the partition does not have.
pub fn outside(partition: &PartitionId, offset: impl Display, Bounds { start, end }: Bounds) -> Error {
    let removed = if start > 0 { format!(", whose records before {start} were removed") } else { String::new() };
    let message = format!("offset {offset} is outside {partition}{removed}; give one from {start} to {end}");
    Error::new(Reason::OffsetOutOfRange, message)
}

/// Returns the error for a reader whose next offset the log no longer has. `cursor` is empty if the reader has none.
///
/// Only the bound that `next` is beyond is used.
pub fn out_of_reach(cursor: &str, partition: &PartitionId, next: Offset, Bounds { start, end }: Bounds) -> Error {
    let cause = if next < start {
        let lost = text::count(start - next, "offset");
        format!("retention overtook the reader: {partition} now starts at offset {start}, so {lost} were lost")
    } else {
        format!("{partition} has gone back to offset {end}, from {next} or more")
    };
    let next_step = if cursor.is_empty() {
        "read on with --from".into()
    } else {
        let PartitionId { stream, index, .. } = partition;
        format!("to go on: weirgate cursor seek {stream} {cursor} --to start --partition {index}")
    };
    Error::new(Reason::OffsetOutOfRange, format!("{cause}; {next_step}"))
}

impl NodeLog {
    /// Finds the offset that `position` stands for, in the partition `only` or else in each.
    pub async fn resolve(
        &self,
        stream: &StreamInfo,
        only: Option<u32>,
        position: &str,
    ) -> Result<Vec<ResolvedPosition>> {
        let positions = self.resolve_unchecked(stream, only, position).await?;
        for resolved in &positions {
            resolved.check(&stream.partition(resolved.partition), 0)?;
        }
        Ok(positions)
    }

    /// Does the same as [`Self::resolve`], but lets an exact offset lie outside its partition.
    pub async fn resolve_unchecked(
        &self,
        stream: &StreamInfo,
        only: Option<u32>,
        position: &str,
    ) -> Result<Vec<ResolvedPosition>> {
        let position = &position.parse()?;
        let now = time_of_day();
        if let Position::Offset(_) = position {
            require_partition(stream, only, "an offset")?;
        }
        let committed = &match position {
            Position::KafkaGroup(name) => self.offsets_to_take_over(stream, name).await?,
            _ => BTreeMap::new(),
        };
        let resolve_in = |index| async move {
            let partition = stream.partition(index);
            let bounds @ Bounds { start, end } = self.engine.bounds(&partition).await?;
            let offset = match *position {
                Position::Start => start,
                Position::BeforeEnd(count) => end.saturating_sub(count).max(start),
                Position::Time(time) => self.engine.offset_at(&partition, time).await?.min(end),
                Position::Ago(age) => {
                    let time = now.saturating_sub_unsigned(text::millis(age));
                    self.engine.offset_at(&partition, time).await?.min(end)
                }
                Position::Offset(offset) => offset,
                // An offset that is before the start stays there, so that the consumer reports the loss.
                Position::KafkaGroup(_) => committed.get(&index).map_or(start, |offset| end.min(*offset)),
            };
            Ok(ResolvedPosition { partition: index, offset, bounds, is_exact: matches!(position, Position::Offset(_)) })
        };
        let resolving = futures::stream::iter(partitions(stream, only)?).map(resolve_in);
        resolving.buffered(self.partitions_at_once()).try_collect().await.map_err(from_log)
    }

    /// Returns the committed offsets of a Kafka consumer group that has stopped, by partition.
    async fn offsets_to_take_over(&self, stream: &StreamInfo, group: &str) -> Result<BTreeMap<u32, Offset>> {
        let kafka = self.engine.shared().ok_or_else(|| Error::invalid("kafka-group: is a position only on Kafka"))?;
        if kafka.has_members(group).await.map_err(from_log)? {
            let message = format!(
                "Kafka group {group} still has members, so its offsets may move; stop its consumers, and wait for them to leave"
            );
            return Err(Error::new(Reason::Stuck, message));
        }
        let offsets = kafka.offsets_of(group, stream).await.map_err(from_log)?;
        if offsets.is_empty() {
            let topic = &stream.name;
            let message =
                format!("Kafka group {group} has no offsets in topic {topic}; check its name, or give start or end");
            return Err(Error::new(Reason::NoSuchGroup, message));
        }
        Ok(offsets)
    }
}
